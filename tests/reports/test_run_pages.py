"""Reports on folders of runs, on branches and experiments, and while runs train."""

import signal
import time
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from planting import plant, plant_sweep

from nanochat_jax.reports import live
from nanochat_jax.reports.curves import loss_figure
from nanochat_jax.reports.page import RELOAD
from nanochat_jax.reports.series import experiment_figure, score_figure
from nanochat_jax.reports.snapshots import open_runs
from nanochat_jax.runs import scores
from nanochat_jax.runs.folder import Run, claim_run

PARENT = {"run": "base", "step": 8, "tokens": 800, "flops": 5600}


def opened(*sources):
    return open_runs(sources)[0]


def plant_score(run, name, step, value, examples=10):
    score = scores.Score(name, value, 0.01, 0.25, examples, 10, 0)
    scores.save(run, score, {"step": step, "limit": examples, "fingerprint": "f"})


@pytest.fixture
def script(monkeypatch):
    """Actions, of which the watcher does one in place of each sleep. Its clock gains 10 s."""
    actions, now = [], [0.0]

    def sleep(_):
        now[0] += 10
        if actions:
            actions.pop(0)()

    clock = SimpleNamespace(sleep=sleep, monotonic=lambda: now[0], time=time.time)
    monkeypatch.setattr(live, "time", clock)
    return actions


def test_a_folder_of_runs_is_one_page(tmp_path, cli):
    root = tmp_path / "runs"
    plant(root / "a/base")
    plant(root / "b/base", done=6)
    (plant(root / "broken") / "metrics.jsonl").write_text("{\n")
    plant_sweep(root / "sweep")
    assert cli("report", root, "--formats")[:2] == (0, f"{root / 'report.html'}\n")
    page = (root / "report.html").read_text()
    assert all(text in page for text in ("<td>a/base<", "b/base, sweep/runs/002 (", "6 of 10"))
    assert "broken is left out" in page and RELOAD not in page
    assert list(opened(root / "a", root / "b", root / "a/base")) == [
        str(root / "a/base"),
        str(root / "b/base"),
    ]
    (tmp_path / "empty").mkdir()
    assert cli("report", tmp_path / "empty")[0] == cli("report", root / "broken")[0] == 2


def test_a_branch_goes_on_from_its_parent_and_fine_tuning_does_not(tmp_path):
    plant(tmp_path / "branch", parent=PARENT, cost=11)
    plant(tmp_path / "chat", parent=PARENT, stage="sft")
    by_tokens, by_flops, _ = loss_figure(opened(tmp_path)).axes
    assert by_tokens.get_xlabel() == "tokens"
    own = 100 * np.arange(1, 11)
    np.testing.assert_allclose(by_tokens.lines[0].get_xdata(), 800 + own)
    np.testing.assert_allclose(by_flops.lines[0].get_xdata(), 5600 + 11 * own)
    np.testing.assert_allclose(by_flops.lines[1].get_xdata(), [5600 + 4400, 5600 + 8800])
    np.testing.assert_allclose(by_flops.lines[2].get_xdata(), 7 * own)


def test_each_value_of_an_experiment_gets_a_panel(tmp_path, cli):
    def logged(step):
        return {"experiment/balance": -step} | ({"experiment/$rare": 2.0} if step == 3 else {})

    plant(tmp_path / "plain")
    assert experiment_figure(opened(tmp_path)) is None
    plant(tmp_path / "moe", extra=logged)
    balance, rare = experiment_figure(opened(tmp_path)).axes
    assert (balance.get_title(), rare.get_title()) == ("balance", "$rare")
    assert balance.lines[0].get_xydata().tolist() == [[n, -n] for n in range(1, 11)]
    assert rare.lines[0].get_xydata().tolist() == [[3, 2]]
    assert cli("report", tmp_path, "--formats", "svg")[0] == 0
    assert (tmp_path / "report-figures/experiment.svg").exists()


def test_scores_are_drawn_over_steps_or_tokens_and_only_like_with_like(tmp_path):
    base = plant(tmp_path / "base")
    plant_score(base, "core/copa", 4, 0.4)
    assert score_figure(opened(base)) is None
    plant_score(base, "core/copa", 10, 0.6)
    plant_score(base, "core/copa", 8, 0.9, examples=2)
    for step in (4, 8, 10):
        plant_score(base, "core/piqa", step, 0.25)
    mean, copa, _ = score_figure(opened(base)).axes
    assert copa.lines[0].get_xydata().tolist() == [[4, 0.4], [10, 0.6]]
    np.testing.assert_allclose(mean.lines[0].get_xydata(), [[4, 0.1], [10, 0.35 / 1.5]])

    plant_score(plant(tmp_path / "branch", parent=PARENT), "core/copa", 5, 0.7)
    _, copa, _ = score_figure(opened(tmp_path)).axes
    assert [list(line.get_xdata()) for line in copa.lines[:2]] == [[400, 1000], [1300]]


@pytest.mark.slow
def test_a_live_page_follows_one_run_after_another_and_then_stands(tmp_path, cli, script):
    root, pages, locks = tmp_path / "runs", [], ExitStack()

    def start(name):
        return lambda: locks.enter_context(claim_run(plant(root / name, done=6)))

    def look():
        pages.append((root / "report.html").read_text())

    def step():
        Run.open(root / "first").log("train", 7, tokens=700, loss=1.0, seconds=1.0)

    script += [start("first"), look, step, look, locks.close, look, start("second"), look]
    script += [locks.close]
    status, _, messages = cli("report", root, "--live", "--formats", "svg")
    assert status == 0 and "Waiting for a run" in messages and not script
    assert all(RELOAD in page for page in pages) and "second" in pages[3]
    assert "6 of 10" in pages[0] and "7 of 10" in pages[1] and "It is training." in pages[1]
    look()
    assert RELOAD not in pages[-1] and "It is training." not in pages[-1]
    assert (root / "report-figures/loss.svg").exists()


def test_a_live_report_ends_with_a_signal_or_at_once_if_nothing_trains(tmp_path, cli, script):
    run = plant(tmp_path / "run", done=6)
    script.append(lambda: signal.raise_signal(signal.SIGTERM))
    assert cli("report", run, "--live", "--formats")[0] == 0 and script
    with claim_run(run):
        assert cli("report", run, "--live")[0] == 128 + signal.SIGTERM
    page = (run / "report.html").read_text()
    assert "It is training." in page and "reloads" not in page and RELOAD not in page


def test_a_live_sweep_shows_its_curves_and_then_its_fit(tmp_path, cli, script):
    sweep = plant_sweep(tmp_path / "sweep")
    pages, locks = [], ExitStack()
    locks.enter_context(claim_run(sweep / "runs/002"))
    script += [lambda: pages.append((sweep / "report.html").read_text()), locks.close]
    assert cli("report", sweep, "--live", "--formats")[0] == 0
    assert "Figure: loss" in pages[0] and "<h2>Runs</h2>" in (sweep / "report.html").read_text()
    assert cli("report", sweep / "results.csv", "--live")[0] == 2

"""`compare`, from the command line. Most tests plant each run's loss, and train nothing."""

import json
import math

import numpy as np
import pytest
from experimenting import example, written
from helpers import TINY_FLAGS, plant_result

import nanochat_jax
from nanochat_jax.config import PretrainConfig, settings
from nanochat_jax.data.store import PreparedData
from nanochat_jax.reports import comparison, report
from nanochat_jax.scaling import ledger, trial
from nanochat_jax.scaling.folder import Sweep
from nanochat_jax.training.recipe import horizon_and_batch

TOKENS = 40 * 512
KEYS = {"verdict", "difference", "interval", "seeds", "speedup", "reason"}
NO_BACKOUT = ["--changes", "model.backout=false"]  # which leaves the FLOPs as they are


@pytest.fixture
def compare(data, tmp_path, cli):
    def run(*flags, workers=0):
        where = ["--data", data, "--out", tmp_path / "ledger", "--workers", workers]
        status, output, errors = cli(
            "compare", *flags, *where, *TINY_FLAGS, "--train.tokens", TOKENS, "--json"
        )
        assert status == 0, errors
        assert json.loads(output).keys() >= KEYS
        return json.loads(output)

    return run


@pytest.fixture
def plant(monkeypatch):
    """Losses fall as tokens^-0.2, and a model without backout gets `worth(config)` times those."""

    def planting(worth, noise=1e-3, best_rate=1.0):
        def run_points(sweep, planner, pending, workers):
            for point in (sweep.points[index] for index in pending):
                config = planner.job(point)["config"]
                is_idea = not config["model"]["backout"]
                tokens = point.tokens / TOKENS * (worth(config) if is_idea else 1)
                mistuned = math.log2(config["train"]["group_lr"]["all"] / best_rate)
                luck = np.random.default_rng([point.seed, is_idea]).normal(0, noise)
                bpb = 2 * tokens**-0.2 + 0.05 * mistuned**2 + luck
                plant_result(sweep, point, bpb * math.log(2))
                ran.append(config | {"is_idea": is_idea})

        ran = []
        monkeypatch.setattr(trial, "run_points", run_points)
        monkeypatch.setattr(comparison, "write_comparison", lambda *_: None)  # for the time
        return ran

    return planting


def test_a_planted_gain_is_found_with_its_speedup_at_the_best_rate(compare, plant):
    plant(lambda _: 1.5, best_rate=4.0)
    found = compare(*NO_BACKOUT)
    truth = 2 * 1.5**-0.2 - 2
    assert found["verdict"] == "better" and found["seeds"] < 6
    assert found["interval"][0] < truth < found["interval"][1] < 0
    assert found["speedup"] == pytest.approx(1.5, rel=0.01)
    assert found["speedup_interval"][0] < 1.5 < found["speedup_interval"][1]
    for side in (found["baseline"], found["idea"]):
        assert side["rate"] == 4.0 and [rate for rate, _ in side["search"]] == [0.5, 1, 2, 4, 8]


def test_the_ledger_keeps_losers_and_reuses_the_baseline(compare, plant, tmp_path):
    ran = plant(lambda config: 1.5 if config["model"]["rope"] else 0.7)
    first = compare(*NO_BACKOUT)
    ran.clear()
    again = compare(*NO_BACKOUT)
    assert not ran and again["trial"] == 1 and again["interval"] == first["interval"]
    loser = compare(*NO_BACKOUT, "model.rope=false", "--name", "<b>no RoPE</b>")
    assert loser["verdict"] == "worse" and ran and all(run["is_idea"] for run in ran)
    assert [entry["verdict"] for entry in ledger.entries(tmp_path / "ledger")] == [
        "better",
        "worse",
    ]
    page = report.report([tmp_path / "ledger"], formats=()).read_text()
    assert "&lt;b&gt;no RoPE" in page and f"{first['difference']:+.4f}" in page and "<img" in page


def test_only_a_confirmation_reads_the_sealed_text_and_it_takes_new_seeds(compare, plant):
    ran = plant(lambda config: 1.5 if config["monitor"]["val_half"] == "first" else 0.8)
    assert compare(*NO_BACKOUT)["verdict"] == "better"
    assert {run["monitor"]["val_half"] for run in ran} == {"first"}
    seeds = {run["seed"] for run in ran}
    ran.clear()
    found = compare(*NO_BACKOUT, "--confirm")
    assert found["verdict"] == "worse" and found["sealed"] and not found["warnings"]
    assert seeds.isdisjoint(run["seed"] for run in ran)
    assert "sealed text has" in compare(*NO_BACKOUT, "model.rope=false", "--confirm")["warnings"][0]


def test_a_gain_that_shrinks_or_flips_is_said_to(compare, plant):
    def worth(config):
        if config["train"]["tokens"] > TOKENS:
            return 0.7
        return 1.2 if config["model"]["width"] > 32 else 1.8

    plant(worth)
    found = compare(*NO_BACKOUT, "--larger", "2x64")
    assert found["verdict"] == "better" and "shrinks at the size 2x64" in found["reason"]
    assert found["repeats"][0]["idea"]["tokens"] == TOKENS
    found = compare(*NO_BACKOUT, "--longer", 3)
    assert found["verdict"] == "undecided" and "flips at 3 times" in found["reason"]


def test_a_costlier_idea_gets_fewer_tokens_and_noise_spends_the_budget(compare, plant):
    plant(lambda _: 1, noise=0.2)
    found = compare(*NO_BACKOUT, "model.mlp_ratio=8", "--seeds", 3, "--no-tune", "--no-speedup")
    assert found["verdict"] == "undecided" and found["seeds"] == 3 and found["speedup"] is None
    assert found["idea"]["tokens"] < 0.8 * TOKENS
    assert found["idea"]["flops"] == pytest.approx(found["baseline"]["flops"], rel=0.04)


def test_an_idea_gets_the_baselines_batch_unless_it_is_about_the_batch(plant, data, tmp_path):
    def batches(**changes):
        ran = plant(lambda _: 1.5)
        nanochat_jax.compare(
            None, data, tmp_path / str(len(list(tmp_path.iterdir()))), workers=0, tune=False,
            speedup=False, changes={"model": {"backout": False, "mlp_ratio": 32}} | changes,
            model={"depth": 2, "width": 32, "context": 64}, train={"tokens": 1_000_000},
        )  # fmt: skip
        configs = [
            (run["is_idea"], settings.override(PretrainConfig(), run_of(run))) for run in ran
        ]
        return {is_idea: horizon_and_batch(c.model, c.train)[1] for is_idea, c in configs}

    def run_of(run):
        return {"model": run["model"] | {"options": {}}, "train": run["train"]}

    same, doubled = batches(), batches(train={"batch_scale": 4})
    assert same[True] == same[False] == doubled[False]
    assert doubled[True] == pytest.approx(4 * same[False], rel=0.3)


def test_python_takes_the_commands_settings_and_a_preset_as_the_idea(plant, data, tmp_path):
    ran = plant(lambda _: 1.5)
    model = {"depth": 2, "width": 32, "context": 64}
    found = nanochat_jax.compare(
        None, data, tmp_path, changes={"preset": "2025"}, workers=0, tune=False, model=model,
        train={"tokens": TOKENS, "batch_tokens": 512},
    )  # fmt: skip
    assert found["verdict"] == "better" and found["name"] == "preset=2025"
    assert {run["model"]["rope_base"] for run in ran if run["is_idea"]} == {10_000}


def test_a_model_that_peeks_is_invalid_and_never_trains(compare, tmp_path):
    found = compare(written(tmp_path, call="y = y + jnp.roll(x, -1, axis=1)"))
    assert found["verdict"] == "invalid" and "sees the tokens from" in found["reason"]
    assert found["difference"] is None and not list(tmp_path.rglob("run.json"))
    assert [entry["verdict"] for entry in ledger.entries(tmp_path / "ledger")] == ["invalid"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Name an experiment's file"),
        (["missing.py"], "missing.py is not a file"),
        (["--changes", "train.steps=9"], "can't set train.steps"),
        (["--changes", "model.smeer=false"], "model.smear"),
        (["--changes", "model.smear=true"], "the baseline itself"),
        (["--changes", "model.smear=false", "idea.py"], "before --changes"),
        (["--changes", "preset=fats"], "fast"),
        ([example("convolution"), "--options.tap", 2], "tap"),
    ],
)
def test_a_mistake_is_refused_before_there_is_a_folder(data, tmp_path, cli, flags, message):
    status, _, errors = cli("compare", *flags, "--data", data, "--out", tmp_path / "x", *TINY_FLAGS)
    assert status == 2 and message in errors and not (tmp_path / "x").exists()


@pytest.mark.processes
def test_real_runs_by_time_in_workers(compare, data, tmp_path):
    crippled = written(tmp_path, "def schedule(progress, options):\n    return 0.02")
    found = compare(crippled, "--by", "time", "--no-tune", workers=2)
    assert found["verdict"] == "worse" and found["speedup"] < 1
    sweep = Sweep.open(tmp_path / "ledger" / found["sweep"])
    # The loss is that of the first half of the held-out documents, and no more.
    [point] = [p for p in sweep.points if (p.seed, p.tokens) == (1, TOKENS) and "base" in p.variant]
    held_out = PreparedData.open(data).val.half(False)
    assert 0 < len(held_out.tokens) < len(PreparedData.open(data).val.tokens)
    assert sweep.result(point)["val_documents"] == len(held_out.offsets) - 1
    assert found["pairs"][0][0] == sweep.result(point)["val_bpb"]

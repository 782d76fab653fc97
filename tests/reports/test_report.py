import base64
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import BUDGETS, isoflop_rows, law, write_csv

from nanochat_jax.config.commands import FitOptions
from nanochat_jax.reports import glyphs, style
from nanochat_jax.reports.curves import loss_figure
from nanochat_jax.reports.probes import draw_attention
from nanochat_jax.reports.scaling import figures
from nanochat_jax.runs.folder import Run
from nanochat_jax.scaling.fit.analysis import analyse

HOSTILE = "<script>$\\x_{$</script>"


def test_a_study_is_one_page_that_needs_nothing_else_and_no_jax(tmp_path):
    write_csv(tmp_path / "runs.csv", isoflop_rows())
    script = """import sys; sys.modules["jax"] = None
from nanochat_jax.cli.main import main; main(["report", "runs.csv", "--bootstrap", "50"])"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"runs.html\n"
    page = (tmp_path / "runs.html").read_text()
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(links) == 4 and all(b"<svg" in base64.b64decode(x.split(",")[1]) for x in links)
    assert "<script" not in page and "0.571 [0.571, 0.571]" in page
    names = ("isoflop", "frontier", "residuals", "forecast")
    files = {path.name: path.read_bytes() for path in (tmp_path / "runs-figures").iterdir()}
    assert set(files) == {f"{name}.{kind}" for name in names for kind in ("png", "svg")}
    assert files["isoflop.png"].startswith(b"\x89PNG")


def test_the_figures_hold_the_runs_and_the_fit(tmp_path):
    rows = isoflop_rows()
    drawn = figures(analyse(write_csv(tmp_path / "runs.csv", rows), FitOptions(bootstrap=50)))
    dots = [
        line.get_xydata() for line in drawn["isoflop"].axes[0].lines if line.get_marker() == "o"
    ]
    assert len(dots) == len(BUDGETS)
    np.testing.assert_allclose(np.vstack(dots), [(row["params"], row["loss"]) for row in rows])
    frontier = drawn["frontier"].axes[0]
    line = next(line for line in frontier.lines if line.get_label().startswith("L(N, D)"))
    assert np.polyfit(*np.log(line.get_data()), 1)[0] == pytest.approx(4 / 7, abs=1e-3)
    assert len(frontier.collections) >= 2  # the bands
    assert np.abs(drawn["residuals"].axes[0].lines[1].get_ydata()).max() < 1e-3


def test_a_variants_name_stays_text(tmp_path, cli):
    rows = [
        {"variant": name, "seed": seed, "params": n, "tokens": 1e9, "loss": law(n, 1e9) + seed / 50}
        for name in ("base", HOSTILE)
        for seed in range(2)
        for n in (1e6, 1e7, 1e8, 1e9)
    ]
    path = write_csv(tmp_path / "runs.csv", rows)
    assert cli("report", path, "--out", tmp_path, "--formats", "pdf", "--bootstrap", 20)[0] == 0
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;$\\x_{$" in page
    names = {path.name for path in (tmp_path / "report-figures").iterdir()}
    assert names == {"ablation.pdf", "law.pdf", "residuals.pdf", "forecast.pdf"}


@pytest.fixture
def only_matplotlibs_fonts(monkeypatch):
    """STIX comes with matplotlib. It has the 𝒜 that DejaVu lacks, and no Chinese."""
    monkeypatch.setattr(glyphs, "_installed_families", lambda: ["STIXGeneral"])
    glyphs._family_with.cache_clear()


@pytest.mark.filterwarnings("error")
def test_a_name_in_any_script_stays_readable(tmp_path, cli, caplog, only_matplotlibs_fonts):
    rows = [
        {"variant": name, "seed": seed, "params": 1e6, "tokens": 1e9, "loss": 3 + seed / 50}
        for name in ("基线", "学习率", "_𝒜 $1$", "学" * 99)
        for seed in range(2)
    ]
    path = write_csv(tmp_path / "runs.csv", rows)
    assert cli("report", path, "--out", tmp_path, "--formats", "png", "svg", "pdf")[0] == 0
    svg = (tmp_path / "report-figures/ablation.svg").read_text(encoding="utf-8")
    assert all(text in svg for text in (">学习率<", ">_𝒜 $1$<", "difference from 基线"))
    assert (style.label("学习"), style.label("𝒜")) == ("\\u5b66\\u4e60", "𝒜")
    draw_attention({"blocks.0": np.ones((1, 2, 2))}, ["学", "$"], tmp_path / "map.png")
    assert not caplog.records


def test_a_leading_underscore_hides_no_run_from_the_legend(base):
    (legend,) = loss_figure({"_first": Run.open(base), "second": Run.open(base)}).legends
    assert [text.get_text() for text in legend.get_texts()] == ["_first", "second"]


def test_runs_get_curves_scores_and_samples(base, tmp_path, cli):
    begun = Run.open(shutil.copytree(base, tmp_path / "begun"))
    (begun.folder / "result.json").unlink()
    begun.keep_metrics(lambda record: record["step"] <= 30)
    begun.log("val", 30, val_loss=3.25, sample=HOSTILE)
    assert cli("report", base, begun.folder, "--out", tmp_path / "both.html")[0] == 0
    page, result = (tmp_path / "both.html").read_text(), Run.open(base).result()
    assert f"{result['val_bpb']:.4f}" in page and "30 of 60" in page
    assert "<pre>&lt;script&gt;" in page and "<script" not in page

    figure = loss_figure({"base": Run.open(base), "begun": begun})
    ends = [axes.lines[1].get_xydata()[-1] for axes in figure.axes]
    expected = [(result[key], result["val_loss"]) for key in ("steps", "flops", "train_seconds")]
    np.testing.assert_allclose(ends, expected)
    assert figure.axes[1].lines[3].get_xydata().tolist() == [[result["flops"] / 2, 3.25]]


def test_a_report_replaces_only_a_report(base, tmp_path, cli):
    (tmp_path / "mine.html").write_text("my page")
    status, _, errors = cli("report", base, "--out", tmp_path / "mine.html")
    assert status == 2 and "isn't a report" in errors
    assert (tmp_path / "mine.html").read_text() == "my page"
    assert [cli("report", base, "--out", tmp_path, "--formats")[0] for _ in range(2)] == [0, 0]

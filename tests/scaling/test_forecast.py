"""The one forecast: its form, its interval and its warnings."""

import numpy as np
import pytest
from helpers import BUDGETS, benchmark, isoflop_rows, law, warned, write_csv

from nanochat_jax.config.commands import FitOptions
from nanochat_jax.reports import laws
from nanochat_jax.scaling.fit.analysis import analyse

SIZES, HORIZONS = np.geomspace(1e6, 1e9, 5), np.geomspace(1e8, 1e11, 5)


def grid(truth=law):
    return [{"params": n, "tokens": d, "loss": truth(n, d)} for n in SIZES for d in HORIZONS]


def lowest_loss(flops):
    sizes = np.geomspace(1e6, 1e13, 5000)
    return law(sizes, flops / 6 / sizes).min()


def width(forecast):
    low, high = forecast["interval"]
    return (high - low) / forecast["loss"]


def coupled(params, tokens):
    return 1.5 + ((1e8 / params) ** 0.8 + 3e9 / tokens) ** 0.3


@pytest.mark.parametrize(
    ("truth", "forms"),
    [(law, ("additive", "additive, unweighted", "coupled")), (coupled, ("coupled",))],
)
def test_the_back_test_finds_the_true_form(fitted, truth, forms):
    result = fitted(grid(truth), predict=(1e10, 1e12))
    forecast = result["forecast"]
    assert forecast["form"] in forms and forecast["reach"] == pytest.approx(100)
    assert forecast["loss"] == pytest.approx(truth(1e10, 1e12), rel=1e-4)
    misses = {rival["form"]: rival["miss"] for rival in forecast["rivals"]}
    assert misses[forecast["form"]] < 1e-4 < misses["tied"] and forecast["warnings"] == []
    is_additive_right = result["prediction"]["loss"] == pytest.approx(forecast["loss"], rel=1e-3)
    assert is_additive_right == (truth is law)  # that key stays the additive law's


def test_runs_far_from_the_frontier_spoil_the_old_law_and_not_the_forecast(fitted):
    rows = isoflop_rows()
    for index, row in enumerate(rows):
        if index % 7 > 4:  # the largest models, whose few steps train them badly
            row["loss"] *= 1 + 0.6 * (BUDGETS[0] / row["budget"]) ** 0.1
    result, truth = fitted(rows, optimal=3e23), lowest_loss(3e23)
    assert result["forecast"]["loss"] == pytest.approx(truth, rel=0.004)
    assert result["forecast"]["flops"] == 3e23
    assert result["optimal"]["parametric"]["loss"] > 1.1 * truth
    assert warned(result, "The forms disagree: L(N, D) gives 2.10")


def test_the_interval_grows_with_the_distance_even_without_noise(fitted):
    widths = [width(fitted(isoflop_rows(), optimal=1e21 * 10**k)["forecast"]) for k in range(4)]
    assert widths[0] < 0.01 and widths == sorted(widths) and widths[-1] > 0.04


def test_intervals_hold_laws_of_other_forms_and_are_not_vast(tmp_path):
    planted = benchmark("planted_laws")
    outcomes = [planted.forecast_outcome(seed, tmp_path / "a.csv", 100) for seed in range(24)]
    assert np.mean([outcome.held for outcome in outcomes]) >= 0.87
    assert np.median([outcome.width for outcome in outcomes]) < 0.04


def test_a_distance_that_the_runs_cannot_support_is_warned_of(fitted):
    rows = [row for row in isoflop_rows() if row["budget"] <= 1e19]
    assert not warned(fitted(rows, optimal=1e21), "can't support")
    assert warned(fitted(rows, optimal=1e24), "span 100 times in compute, and it lies 1e+05 times")
    assert warned(fitted(rows, predict=(1e7, 1e13)), "1M tokens per parameter")


def test_forms_that_tie_and_disagree_are_warned_of(fitted):
    rng = np.random.default_rng(5)
    rows = [r | {"loss": r["loss"] * rng.normal(1, 0.02)} for r in isoflop_rows()[:21]]
    result = fitted(rows, optimal=1e23)
    best, second = result["forecast"]["rivals"][:2]
    assert second["miss"] < 1.5 * best["miss"] and abs(second["loss"] / best["loss"] - 1) > 0.02
    assert warned(result, "The forms disagree: those that these runs can't tell apart")


def test_a_law_that_every_form_misses_is_warned_of(fitted):
    rows = [r | {"loss": r["loss"] * (0.8 if r["budget"] > 5e19 else 1)} for r in isoflop_rows()]
    assert warned(fitted(rows, optimal=1e22), "No form passes the back-test")


def test_few_runs_give_an_unchecked_forecast_and_fewer_give_none(fitted):
    rows = [grid()[index] for index in (0, 4, 7, 12, 24)]
    result = fitted(rows, predict=(1e10, 1e12))
    assert result["forecast"]["form"] == "tied" and warned(result, "too few to back-test")
    assert fitted(rows[:4], predict=(1e10, 1e12))["forecast"] is None


@pytest.mark.parametrize("ratio", [20, None])
def test_runs_along_one_line_get_a_law_of_compute(fitted, ratio):
    def truth(n, d):
        return 1.7 + 400 / n**0.3 + 900 / d**0.3

    def run(n):
        return {"params": n, "tokens": (d := ratio * n if ratio else 1e9), "loss": truth(n, d)}

    rows, target = [run(n) for n in np.geomspace(1e6, 1e9, 10)], run(1e10)
    forecast = fitted(rows, optimal=6 * 1e10 * target["tokens"])["forecast"]
    assert forecast["form"].startswith("compute")
    assert {key: forecast[key] for key in target} == pytest.approx(target, rel=1e-3)
    if ratio:  # the runs say nothing of another shape
        other = fitted(rows, predict=(1e9, 2e12))
        assert warned(other, "unlike any") and width(other["forecast"]) > 3 * width(forecast)


def test_scarce_data_makes_the_best_run_larger_and_shorter(fitted):
    free = fitted(isoflop_rows(), optimal=1e22)["forecast"]
    scarce = fitted(isoflop_rows(), optimal=1e22, available=free["tokens"] / 4)["forecast"]
    assert scarce["params"] == pytest.approx(4 * free["params"])
    assert scarce["loss"] == pytest.approx(law(scarce["params"], scarce["tokens"]), rel=1e-3)


def test_a_run_beyond_the_available_tokens_is_warned_of(fitted):
    assert warned(fitted(grid(), predict=(1e9, 2e10), available=1e9), "takes 20 epochs")


def test_the_text_and_the_figure_show_the_forecast(tmp_path, cli):
    path = write_csv(tmp_path / "runs.csv", grid())
    _, output, _ = cli("fit", path, "--predict", "1e10", "1e12", "--bootstrap", 20)
    assert f"Forecast: loss {law(1e10, 1e12):.4f} [" in output and output.count("chosen") == 1
    analysis = analyse(path, FitOptions(predict=(1e10, 1e12), bootstrap=0))
    *_, star = laws.figures(analysis)["forecast"].axes[0].lines
    assert list(star.get_xydata()[0]) == pytest.approx([6e22, law(1e10, 1e12)], rel=1e-4)

import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import BUDGETS, benchmark, isoflop_rows, law, warned, write_csv
from scipy import optimize, special, stats

from nanochat_jax.config.commands import FitOptions
from nanochat_jax.scaling.fit.result import fit

TRUTH = {"E": 1.7, "A": 400, "B": 1500, "alpha": 0.3, "beta": 0.4}
BEST_EXPONENT = 0.4 / 0.7
SIZES, HORIZONS = np.geomspace(1e6, 1e9, 6), np.geomspace(1e8, 1e11, 6)
GRID = [{"params": n, "tokens": d, "loss": law(n, d)} for n in SIZES for d in HORIZONS]


def noisy(rows, size=0.005):
    rng = np.random.default_rng(0)
    return [row | {"loss": row["loss"] * np.exp(rng.normal(0, size))} for row in rows]


def best_size(flops):
    def loss(log_n):
        return law(np.exp(log_n), flops / 6 / np.exp(log_n))

    return np.exp(optimize.minimize_scalar(loss, bounds=(5, 30)).x)


def test_a_planted_law_comes_back(fitted):
    result = fitted(GRID, predict=(1e10, 1e12), optimal=1e22)
    assert {name: result[name] for name in TRUTH} == pytest.approx(TRUTH, rel=1e-4)
    assert result["prediction"]["loss"] == pytest.approx(law(1e10, 1e12), rel=1e-5)
    best = result["optimal"]["parametric"]
    assert best["params"] == pytest.approx(best_size(1e22), rel=1e-3)
    assert 6 * best["params"] * best["tokens"] == pytest.approx(1e22)
    assert result["holdout"]["largest_error"] < 1e-5 and result["warnings"] == []


def test_the_fit_is_scipys_minimum_of_the_summed_huber_loss(fitted):
    rows = noisy(GRID)
    params, tokens, losses = np.array([list(row.values()) for row in rows]).T

    def objective(theta):
        e, a, b, alpha, beta = theta
        predicted = np.exp(e) + np.exp(a) / params**alpha + np.exp(b) / tokens**beta
        return special.huber(1e-3, np.log(predicted / losses)).sum()

    start = [*np.log([1.7, 400, 1500]), 0.3, 0.4]
    theirs, ours = optimize.minimize(objective, start, method="BFGS"), fitted(rows)
    assert ours["objective"] == pytest.approx(theirs.fun, rel=1e-4)
    assert [ours["alpha"], ours["beta"]] == pytest.approx(theirs.x[3:], abs=1e-3)


def test_a_wild_run_hardly_moves_the_law(fitted):
    result = fitted([*GRID, GRID[14] | {"loss": 9.0}])
    assert result["alpha"] == pytest.approx(0.3, abs=0.005)


def test_tied_exponents_are_one(fitted):
    rows = [r | {"loss": 2 + 300 / r["params"] ** 0.35 + 900 / r["tokens"] ** 0.35} for r in GRID]
    result = fitted(noisy(rows), tied=True)
    assert result["alpha"] == result["beta"] == pytest.approx(0.35, abs=0.02)


@pytest.mark.parametrize(
    ("fixed", "names"), [("tokens", ("A", "alpha")), ("params", ("B", "beta"))]
)
def test_one_variable_gets_a_law_with_a_floor(fitted, fixed, names):
    rows = [row for row in GRID if row[fixed] == GRID[0][fixed]]
    result = fitted(rows, predict=(5e9, 5e11))
    floor = law(np.inf, 1e8) if fixed == "tokens" else law(1e6, np.inf)
    assert [result[n] for n in ("E", *names)] == pytest.approx(
        [floor, *map(TRUTH.get, names)], 1e-3
    )
    assert {result[name] for name in TRUTH.keys() - {"E", *names}} == {None}
    assert warned(result, "so the prediction is for that")


@pytest.mark.parametrize("minima", ["akima", "parabola"])
def test_isoflop_minima_give_the_planted_exponent(fitted, minima):
    result = fitted(isoflop_rows(), minima=minima)
    sizes = [minimum["params"] for minimum in result["minima"]]
    assert sizes == pytest.approx([best_size(budget) for budget in BUDGETS], rel=0.08)
    assert result["frontiers"]["isoflop"]["a"] == pytest.approx(BEST_EXPONENT, abs=0.01)
    flops, best = result["optimal"]["flops"], result["optimal"]["isoflop"]
    assert flops == pytest.approx(3 * BUDGETS[-1])
    size = best_size(flops)
    assert best["loss"] == pytest.approx(law(size, flops / 6 / size), rel=0.002)


def test_the_envelope_of_training_curves_gives_the_planted_exponent(fitted):
    rows = [
        {"name": f"run {n:.0f}", "params": n, "tokens": d, "loss": law(n, d)}
        for n in np.geomspace(1e6, 1e10, 25)
        for d in np.geomspace(1e7, 1e12, 30)
    ]
    result = fitted(rows, run="name")
    assert result["runs"] == 25
    assert result["frontiers"]["envelope"]["a"] == pytest.approx(BEST_EXPONENT, abs=0.015)


def test_each_way_of_counting_gets_its_own_exponent(fitted):
    rows = [row | {"flops": row["budget"], "root": row["params"] ** 0.5} for row in isoflop_rows()]
    plain, root = fitted(rows, other_counts=("root",))["conventions"]
    assert (plain["counted"], root["counted"]) == ("the column params", "the column root")
    exponents = [convention["frontiers"]["isoflop"]["a"] for convention in (plain, root)]
    assert exponents == pytest.approx([BEST_EXPONENT, BEST_EXPONENT / 2], abs=0.01)


def test_the_hold_out_shows_a_law_that_bends(fitted):
    rows = [
        r | {"loss": r["loss"] * (1.05 if r["budget"] == BUDGETS[-1] else 1)}
        for r in isoflop_rows()
    ]
    held = fitted(rows)["holdout"]
    assert (held["runs"], held["bias"]) == (7, pytest.approx(1 / 1.05 - 1, abs=1e-4))


def test_an_unbracketed_minimum_is_named_and_left_out(fitted):
    rows = [r for r in isoflop_rows() if r["budget"] > 1e17 or r["params"] < 0.8 * best_size(1e17)]
    result = fitted(rows)
    assert [m["bracketed"] for m in result["minima"]] == [False, True, True, True, True]
    assert warned(result, "at 1e+17 FLOPs isn't bracketed: the largest")
    assert result["frontiers"]["isoflop"]["a"] == pytest.approx(BEST_EXPONENT, abs=0.01)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_too_few_points_give_no_law(fitted, count):
    result = fitted(GRID[::7][:count], predict=(1e9, 1e9))
    assert result["alpha"] is result["prediction"] is None and warned(result, "Too few points")


def test_sizes_and_horizons_that_move_together_are_warned_of(fitted):
    sizes = np.geomspace(1e6, 1e9, 12)
    rows = [{"params": n, "tokens": 20 * n, "loss": law(n, 20 * n)} for n in sizes]
    assert warned(fitted(noisy(rows)), "can't tell the coefficients apart")


def test_intervals_cover_the_truth_and_are_no_wider_than_they_must_be():
    for design in ((6, 6), (8, 1)):
        shares = list(benchmark("coverage").coverage(50, *design, draws=100).values())
        assert min(shares) >= 0.86 and 0.9 <= np.mean(shares) <= 0.99


def variant_rows(name, losses, **shared):
    shared = {"variant": name, "params": 1e5, "tokens": 1e6} | shared
    return [shared | {"seed": seed, "loss": loss} for seed, loss in enumerate(losses)]


def test_differences_are_paired_by_seed_as_in_a_t_test(fitted):
    losses = {
        "base": [2.0, 2.2, 2.4],
        "good": [1.99, 2.189, 2.388],
        "bad": [2.1, 2.31, 2.5],
        "same": [2.01, 2.18, 2.405],
        "lone": [1.5],
    }
    rows = [row for name in losses for row in variant_rows(name, losses[name])]
    variants = fitted(rows)["ablation"]["variants"]
    verdicts = ["better", "worse", "within seed noise", "one seed can't tell"]
    assert [variant["verdict"] for variant in variants] == verdicts
    for variant in variants[:3]:
        test = stats.ttest_rel(losses[variant["variant"]], losses["base"])
        assert variant["interval"] == pytest.approx(list(test.confidence_interval()))
    assert fitted(rows, baseline="bad")["ablation"]["variants"][0]["verdict"] == "better"


def test_runs_whose_seeds_do_not_pair_up_get_welchs_interval(fitted):
    base, other = [2.0, 2.02, 2.01, 2.05], [1.9, 1.91, 1.95]
    rows = [row | {"seed": ""} for row in variant_rows("a", base) + variant_rows("b", other)]
    expected = stats.ttest_ind(other, base, equal_var=False).confidence_interval()
    assert fitted(rows)["ablation"]["variants"][0]["interval"] == pytest.approx(list(expected))


def test_variants_with_other_validation_texts_get_no_verdict(fitted):
    rows = variant_rows("a", [2, 2.1], val_bytes=100) + variant_rows("b", [1, 1.1], val_bytes=90)
    assert fitted(rows)["ablation"]["variants"][0]["verdict"] == "validated on other text"


def test_budgets_may_be_labels_or_partly_blank_or_loose(fitted):
    rows = isoflop_rows()
    labelled = [row | {"budget": 1 + BUDGETS.index(row["budget"])} for row in rows]
    for table in (labelled, [rows[0] | {"budget": ""}, *rows[1:]]):
        minima = fitted(table)["minima"]
        assert [m["flops"] for m in minima] == pytest.approx(BUDGETS)
        assert [m["runs"] for m in minima] == [7] * 5
    loose = [
        r | {"budget": "", "tokens": r["tokens"] * (1 + i % 7 / 50)} for i, r in enumerate(rows)
    ]
    assert warned(fitted(loose), "pass --budgets 1.06e+17")
    assert len(fitted(loose, budgets=tuple(BUDGETS))["minima"]) == 5


def test_the_multiplier_is_the_compute_that_a_variant_saves(fitted):
    rows = []
    for name, gain in (("base", 1), ("fast", 1.5)):
        for tokens in (1e6, 3e6, 1e7):
            losses = [level * (gain * tokens) ** -0.1 for level in (10, 10.1, 10.2)]
            rows += variant_rows(name, losses, tokens=tokens)
    multiplier = fitted(rows[1:])["ablation"]["variants"][0]["multiplier"]
    assert [multiplier["value"], *multiplier["interval"]] == pytest.approx([1.5] * 3)
    assert not multiplier["extrapolated"]


def test_flags_choose_columns_and_rows_and_need_no_jax(tmp_path):
    rows = [
        {"Size": r["params"], "Cost": 6 * r["params"] * r["tokens"], "L": r["loss"] * k, "set": k}
        for r in GRID
        for k in (1, 2)
    ]
    arguments = ["fit", str(write_csv(tmp_path / "runs.csv", rows)), "--json", "--where", "set=1"]
    arguments += ["--params", "Size", "--flops", "Cost", "--loss", "L", "--drop-highest", "2"]
    script = f"""import sys; sys.modules["jax"] = None
from nanochat_jax.cli.main import main; main({arguments})"""
    result = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert (result["runs"], result["B"]) == (34, pytest.approx(1500, rel=1e-4))


def test_the_text_shows_the_law_and_the_prediction(tmp_path, cli):
    path = write_csv(tmp_path / "runs.csv", GRID)
    _, output, _ = cli("fit", path, "--predict", "1e10", "1e12", "--bootstrap", 20)
    assert "0.3 [0.3, 0.3]" in output and f"L = {law(1e10, 1e12):.4f} [" in output


def test_rows_without_a_loss_are_counted(fitted):
    result = fitted([GRID[0] | {"loss": "nan"}, GRID[1] | {"loss": ""}, *GRID[2:]])
    assert result["runs"] == 34 and warned(result, "Left out 2 of the rows for a missing value")


def test_chinchillas_coefficients(published):
    options = FitOptions(params="Model Size", flops="Training FLOP", drop_highest=5)
    result = fit(published / "chinchilla.csv", options)
    expected = {"E": 1.8172, "A": 477.8, "B": 2143, "alpha": 0.3473, "beta": 0.3672}
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=5e-4)
    ends = {"E": [1.769, 1.871], "alpha": [0.317, 0.373], "beta": [0.331, 0.415]}
    assert all(result["intervals"][name] == pytest.approx(ends[name], abs=0.008) for name in ends)


def test_porians_exponents(published):
    path = published / "porian-isoflop.csv"
    studies = dict.fromkeys(
        row["experiment"] for row in csv.DictReader(path.read_text().splitlines())
    )
    fits = [fit(path, FitOptions(where=(f"experiment={name}",), bootstrap=0)) for name in studies]
    exponents = [result["frontiers"]["isoflop"]["a"] for result in fits]
    assert exponents == pytest.approx([0.835, 0.706, 0.602, 0.571, 0.497], abs=0.02)


def test_the_published_answers_of_the_other_laws(published):
    checks = benchmark("published_laws")
    overtraining = checks.overtraining(published)
    assert overtraining["E"] == pytest.approx(1.837, abs=5e-4)
    assert overtraining["loss misses"] == pytest.approx([0.00710, 0.00732], abs=1e-5)
    assert overtraining["error misses"] == pytest.approx([0.0364, 0.0005], abs=1e-4)

    repeats = checks.repeats(published, draws=50)
    objectives = [repeats["published objective"], repeats["objective"]]
    assert objectives == pytest.approx([0.0158259, 0.0158047], abs=1e-7)
    assert repeats["R_D from"][0] < 15.388 < repeats["R_D"] < repeats["R_D from"][1]

    olmo = checks.olmo(published, draws=100)
    assert olmo["additive law"] == pytest.approx(0.7502, abs=1e-4)
    assert olmo["accuracy from"][0] < olmo["measured accuracy"] < olmo["accuracy from"][1]

    mixtures = checks.mixtures(published)
    assert mixtures["Spearman at 1m"] > 0.98 and mixtures["Spearman at 60m"] > 0.98


def test_forecasts_of_published_runs_beat_the_additive_law(published):
    cases = benchmark("published_laws").hidden_runs(published, draws=100)
    assert sum(case["held"] for case in cases) >= len(cases) - 1
    misses = [np.mean([abs(case[key]) for case in cases]) for key in ("miss", "additive miss")]
    assert misses[0] < 0.02 < misses[1]

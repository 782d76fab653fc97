"""The laws for the settings, the mixture, repeated data and a task's score, on planted truths."""

import itertools
import json

import numpy as np
import pytest
from helpers import benchmark, law, warned, write_csv

from nanochat_jax.errors import UserError

RATES, BATCHES = 1e-3 * 2.0 ** np.arange(-3, 5), 2.0 ** np.arange(13, 21)


def best_settings(params, tokens):
    return 2e-3 * (params / 1e7) ** -0.4 * (tokens / 1e9) ** 0.2, 1e5 * (tokens / 1e9) ** 0.5


def settings_rows(rates=RATES, batches=BATCHES, sizes=(1e6, 1e7, 1e8), horizons=(2e8, 1e9, 5e9)):
    rows = []
    for n, d, lr, batch in itertools.product(sizes, horizons, rates, batches):
        u, v = np.log(np.divide((lr, batch), best_settings(n, d)))
        loss = law(n, d) * np.exp(0.01 * u * u + 0.005 * v * v - 0.005 * u * v)
        rows.append({"params": n, "tokens": d, "lr": lr, "batch_tokens": batch, "loss": loss})
    return rows


def recommended(result):
    return [result["recommendation"][name] for name in ("lr", "batch_tokens")]


def test_the_settings_come_back_and_the_loss_is_of_the_best_runs(fitted):
    result = fitted(settings_rows(), law="hyperparameters", predict=(1e9, 1e11))
    assert recommended(result) == pytest.approx(best_settings(1e9, 1e11), rel=0.01)
    laws = result["hyperparameters"]
    exponents = [laws[name][key] for name in ("lr", "batch_tokens") for key in "ab"]
    assert exponents == pytest.approx([-0.4, 0.2, 0, 0.5], abs=0.005)
    assert result["runs"] == 9 and not warned(result, "edge")
    assert result["forecast"]["loss"] == pytest.approx(law(1e9, 1e11), rel=0.01)


@pytest.mark.parametrize(
    "mark", [{"loss": "nan"}, {"loss": 50}, {"loss": "diverged"}, {"status": "diverged"}]
)
def test_diverged_runs_are_counted_and_bend_nothing(fitted, mark):
    rows = [row | {"status": "finished"} for row in settings_rows()]
    lost = [row for row in rows if row["lr"] > 4 * best_settings(row["params"], row["tokens"])[0]]
    for row in lost:
        row.update(mark)
    result = fitted(rows, law="hyperparameters", predict=(1e9, 1e11))
    assert recommended(result) == pytest.approx(best_settings(1e9, 1e11), rel=0.02)
    assert warned(result, f"{len(lost)} of the runs diverged")


def test_an_optimum_at_the_edge_is_only_a_bound(fitted):
    result = fitted(settings_rows(rates=RATES[:6]), law="hyperparameters", predict=(1e9, 1e11))
    edges = [optimum["edges"]["lr"] for optimum in result["hyperparameters"]["optima"]]
    assert edges == [None, "highest", "highest", *[None] * 6]
    assert warned(result, "edge of the grid, as the highest tried, at N = 1M")
    assert recommended(result) == pytest.approx(best_settings(1e9, 1e11), rel=0.05)


@pytest.mark.parametrize("batches", [BATCHES[:2], BATCHES[-2:] * 4])
def test_two_values_are_always_an_edge_and_edges_alone_give_no_interval(fitted, batches):
    result = fitted(settings_rows(batches=batches), law="hyperparameters")
    edge = "highest" if batches[0] < 1e4 else "lowest"
    assert {o["edges"]["batch_tokens"] for o in result["hyperparameters"]["optima"]} == {edge}
    assert "batch_tokens" not in result["recommendation"]["intervals"]
    assert warned(result, "Too few grids hold their best batch size")


def test_more_seeds_make_no_cell_the_best_and_a_diverged_seed_spoils_one(fitted):
    rows = settings_rows(sizes=[1e7], horizons=[1e8, 3e8, 1e9, 3e9, 1e10])
    best = min((row for row in rows if row["tokens"] == 1e10), key=lambda row: row["loss"])
    laws = [
        fitted(table, law="hyperparameters")["E"]
        for table in (rows, [*rows, rows[-1]], [*rows, best | {"loss": "nan"}])
    ]
    assert laws[0] == laws[1] != laws[2]
    assert warned(fitted(rows), "--law hyperparameters takes the best")


def test_a_loss_that_falls_until_it_diverges_gives_the_last_stable_rate(fitted):
    rows = settings_rows(sizes=[1e6], horizons=[1e9])
    rows = [row | {"loss": ""} if row["lr"] > 1e-3 else row for row in rows]
    result = fitted(rows, law="hyperparameters")
    assert recommended(result)[0] == pytest.approx(1e-3)
    assert warned(result, "last before a divergence") and warned(result, "one size and horizon")


def test_rates_alone_and_sizes_along_one_line(fitted):
    rows = []
    for n in (1e6, 1e7, 1e8):
        rows += settings_rows(batches=[best_settings(n, 20 * n)[1]], sizes=[n], horizons=[20 * n])
    result = fitted(rows, law="hyperparameters", predict=(1e9, 2e10))
    assert recommended(result) == pytest.approx(best_settings(1e9, 2e10), rel=0.01)
    assert warned(result, "more than one batch size") and warned(result, "don't vary apart")
    rows = [{key: row[key] for key in row if key != "batch_tokens"} for row in rows]
    result = fitted(rows, law="hyperparameters", predict=(1e9, 2e10))
    assert recommended(result) == [pytest.approx(best_settings(1e9, 2e10)[0], rel=0.01), None]


def test_noisy_grids_cost_little_at_ten_times_the_size(tmp_path):
    planted = benchmark("planted_laws")
    assert max(planted.settings_cost(seed, tmp_path / "a.csv") for seed in range(6)) < 0.002


def pooled_loss(web, code, math):
    """Of none of the fitted forms. The best mixture has all three sets."""
    return 2 + 0.5 * np.exp(-3 * web - code) + 0.3 * np.exp(-4 * code - math) + 0.1 / (0.3 + math)


def mixture_rows(count=40, seed=0):
    weights = np.random.default_rng(seed).dirichlet(np.ones(3), count)
    names = "w_web", "w_code", "w_math"
    return [dict(zip(names, w, strict=True)) | {"loss": pooled_loss(*w)} for w in weights]


def test_the_best_mixture_is_found_inside_and_others_are_predicted(fitted, tmp_path):
    others = mixture_rows(20, seed=1)
    # In another order, in percent, and without a loss.
    table = [{key: 100 * row[key] for key in ("w_math", "w_web", "w_code")} for row in others]
    result = fitted(mixture_rows(), law="mixture", candidates=write_csv(tmp_path / "c.csv", table))
    assert result["predictions"] == pytest.approx([row["loss"] for row in others], rel=0.006)
    best = result["recommendation"]
    lowest = pooled_loss(*np.random.default_rng(0).dirichlet(np.ones(3), 10**5).T).min()
    assert pooled_loss(**best) < 1.001 * lowest and sum(best.values()) == pytest.approx(1)
    gain = pooled_loss(**best) - pooled_loss(1 / 3, 1 / 3, 1 / 3)
    assert result["mixture"]["against_uniform"] == pytest.approx(gain, abs=0.003)


def test_each_sets_own_loss_shows_that_a_small_one_needs_some_weight(fitted):
    def own_losses(web, code, math):
        return 2 + 0.3 / (0.01 + np.array([web, code, math])) ** 0.3 - 0.2 * web

    shares, rng = np.array([0.7, 0.26, 0.04]), np.random.default_rng(0)
    rows = mixture_rows(16)
    for row in rows:
        own = own_losses(row["w_web"], row["w_code"], row["w_math"]) * rng.normal(1, 0.001, 3)
        row.update(loss=shares @ own, loss_web=own[0], loss_code=own[1], loss_math=own[2])
    result = fitted(rows, law="mixture")
    others = rng.dirichlet(np.ones(3), 10**4)
    within = others[others[:, 0] <= max(row["w_web"] for row in rows)]
    lowest = min(shares @ own_losses(*w) for w in within)
    assert "set by set" in result["mixture"]["forms"]
    assert shares @ own_losses(**result["recommendation"]) < 1.001 * lowest


def test_a_recommendation_stays_within_the_weights_that_were_tried(fitted):
    rows = [row for row in mixture_rows(200) if row["w_web"] < 0.15]
    result = fitted(rows, law="mixture")
    assert result["recommendation"]["web"] == pytest.approx(max(r["w_web"] for r in rows), abs=1e-4)
    assert warned(result, "The best weight of web is at the edge")


def test_a_set_that_no_run_has_is_not_predicted(fitted, tmp_path):
    rows = [row | {"w_law": 0} for row in mixture_rows()]
    result = fitted(rows, law="mixture")
    assert (result["recommendation"]["law"], result["mixture"]["against_uniform"]) == (0, None)
    assert warned(result, "No run trained on law")
    with pytest.raises(UserError, match="can't be predicted"):
        fitted(
            rows, law="mixture", candidates=write_csv(tmp_path / "c.csv", [rows[0] | {"w_law": 1}])
        )


def test_mixtures_of_another_size_are_left_out_and_noise_is_no_law(fitted):
    rng = np.random.default_rng(0)
    rows = [
        row | {"params": 1e6 if index < 30 else 1e7, "tokens": 1e8, "loss": rng.normal(3, 0.01)}
        for index, row in enumerate(mixture_rows())
    ]
    result = fitted(rows, law="mixture")
    assert warned(result, "Left out 10 runs") and warned(result, "ranks held-out mixtures poorly")


def repeats_rows(sizes=(1e7, 1e8, 1e9)):
    rows = []
    for n, unique, epochs in itertools.product(sizes, (1e8, 1e9), (1, 2, 8, 32, 128)):
        rows.append({"params": n, "tokens": unique * epochs, "unique_tokens": unique})
        rows[-1]["loss"] = repeated_loss(n, unique * epochs, unique)
    return rows


def repeated_loss(params, tokens, unique):
    fresh = unique * (1 + 12 * (1 - np.exp(-(tokens / unique - 1) / 12)))
    useful = min(params, (500 / 1500) ** (1 / 0.35) * unique)
    useful *= 1 + 4 * (1 - np.exp(-(params / useful - 1) / 4))
    return 1.8 + 500 / useful**0.35 + 1500 / fresh**0.35


def test_the_worth_of_an_epoch_comes_back(fitted):
    result = fitted(repeats_rows(), law="repeats", predict=(2e9, 4e10), available=2e9)
    found, truth = (
        result["repeats"],
        {"E": 1.8, "A": 500, "B": 1500, "alpha": 0.35, "R_D": 12, "R_N": 4},
    )
    assert {name: found[name] for name in truth} == pytest.approx(truth, rel=1e-3)
    fourth = next(worth for worth in found["worth"] if worth["epochs"] == 4)
    assert fourth["last"] == pytest.approx(12 * (np.exp(-2 / 12) - np.exp(-3 / 12)), rel=1e-3)
    assert result["forecast"]["loss"] == pytest.approx(repeated_loss(2e9, 4e10, 2e9), rel=1e-4)


def test_the_best_run_on_scarce_data_and_a_law_for_one_size(fitted):
    best = fitted(repeats_rows(), law="repeats", optimal=1e20, available=1e9)["forecast"]
    lowest = min(repeated_loss(n, 1e20 / 6 / n, 1e9) for n in np.geomspace(1e7, 1e10, 500))
    assert best["loss"] == pytest.approx(lowest, rel=1e-4)
    rows = repeats_rows(sizes=[1e6])
    one = fitted(rows, law="repeats", hold=("alpha=0.35",))["repeats"]
    assert (one["R_D"], one["alpha"], one["R_N"]) == (pytest.approx(12, rel=1e-3), 0.35, None)


def test_a_forecast_of_repeats_says_what_the_runs_do_not_show(fitted):
    result = fitted(repeats_rows(sizes=[1e6]), law="repeats", predict=(1e9, 1e10), available=1e6)
    assert result["forecast"]["params"] == 1e6 and warned(result, "not for 1e+09")
    assert warned(result, "1e+04 epochs, far more")
    assert warned(fitted(repeats_rows(), law="repeats", predict=(1e16, 1e5)), "can't support")


def task_rows():
    sizes, horizons = np.geomspace(1e7, 1e9, 4), np.geomspace(1e9, 1e11, 4)
    rows = [{"params": n, "tokens": d, "loss": law(n, d)} for n in sizes for d in horizons]
    return [row | {"error": task_error(row["loss"])} for row in rows]


def task_error(loss):
    return 0.75 / (1 + np.exp(-2 * (loss - 2.4)))


def test_a_task_is_forecast_in_two_steps(fitted):
    rows = task_rows()
    rows[0]["error"] = ""
    result = fitted(rows, law="task", predict=(1e10, 1e12))
    task, truth = result["task"], task_error(law(1e10, 1e12))
    assert task["error"] == pytest.approx(truth, abs=1e-3) and task["form"].startswith("sigmoid")
    assert warned(result, "1 of the runs have no score") and result["runs"] == 16

    rows = [row | {"right": 1 - row.pop("error")} for row in task_rows()]
    known = fitted(rows, law="task", accuracy="right", at_loss=task["loss"])["task"]
    assert known["accuracy"] == pytest.approx(1 - truth, abs=1e-3)
    assert np.ptp(known["intervals"]["error"]) < np.ptp(task["intervals"]["error"])


def test_a_task_at_chance_is_warned_of(fitted):
    rng = np.random.default_rng(0)
    rows = [row | {"error": rng.normal(0.75, 0.01)} for row in task_rows()]
    assert warned(fitted(rows, law="task"), "doesn't yet fall with the loss")


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (task_rows(), {"law": "hyperparameters"}, "no column 'lr'. Name it with --lr"),
        (task_rows(), {"law": "mixture"}, "needs a column w_NAME"),
        (mixture_rows(4), {"law": "mixture"}, "more different mixtures than 4"),
        ([mixture_rows()[0] | {"w_web": -1}], {"law": "mixture"}, "line 2: weights must be 0 or"),
        (repeats_rows()[::5], {"law": "repeats"}, "No run repeats its data"),
        (repeats_rows()[:4], {"law": "repeats"}, "Too few points"),
        (repeats_rows(), {"law": "repeats", "hold": ("gamma=1",)}, "no coefficient gamma"),
        (repeats_rows(), {"law": "repeats", "hold": ("alpha",)}, "as in alpha=0.35"),
        ([task_rows()[0] | {"error": 75}], {"law": "task"}, "Divide a percentage by 100"),
        (task_rows(), {"at_loss": 2}, "--at-loss is for --law task"),
    ],
)
def test_mistakes(fitted, rows, options, message):
    with pytest.raises(UserError, match=message):
        fitted(rows, **options)


def test_candidates_need_every_weight(fitted, tmp_path):
    for row, message in (
        ({"w_code": 1}, "same weights"),
        ({"w_code": 1, "w_math": ""}, "line 2 lacks"),
    ):
        path = write_csv(tmp_path / "c.csv", [{"w_web": 1} | row])
        with pytest.raises(UserError, match=message):
            fitted(mixture_rows(), law="mixture", candidates=path)


@pytest.mark.parametrize(
    ("name", "rows", "figures"),
    [
        ("hyperparameters", settings_rows(RATES[::2], BATCHES[::2]), {"optima", "settings"}),
        ("mixture", mixture_rows(), {"mixture", "mixture-check"}),
        ("repeats", repeats_rows(), {"repeats"}),
        ("task", task_rows(), {"task", "forecast"}),
    ],
)
def test_each_law_has_its_figures_and_the_same_keys(fitted, cli, tmp_path, name, rows, figures):
    flags = [write_csv(tmp_path / "law.csv", rows), "--law", name, "--bootstrap", 20]
    assert json.loads(cli("fit", *flags, "--json")[1]).keys() == fitted(task_rows()).keys()
    assert cli("report", *flags, "--out", tmp_path, "--formats", "svg")[0] == 0
    assert figures <= {path.stem for path in (tmp_path / "report-figures").iterdir()}

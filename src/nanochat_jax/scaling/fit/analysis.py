"""Fits whatever a table of runs can support.

`analyse` does the work, for `fit` and `report` alike, and returns the `Analysis` of findings.py.
doubts.py adds its warnings, result.py turns it into plain data, and summary.py into words.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from nanochat_jax.config.commands import FitOptions
from nanochat_jax.errors import require, suggestion
from nanochat_jax.scaling.fit import isoflop
from nanochat_jax.scaling.fit.ablation import compare
from nanochat_jax.scaling.fit.bootstrap import PowerLaw
from nanochat_jax.scaling.fit.doubts import doubts_about
from nanochat_jax.scaling.fit.envelope import fit_envelope
from nanochat_jax.scaling.fit.findings import (
    COLLINEAR,
    SAME_LEVEL,
    Analysis,
    correlation,
    count_distinct,
    count_levels,
)
from nanochat_jax.scaling.fit.forecast import Forecast, Forecaster, Target
from nanochat_jax.scaling.fit.hyperparameters import (
    best_runs,
    by_size_and_horizon,
    fit_hyperparameters,
)
from nanochat_jax.scaling.fit.law_columns import WEIGHT_PREFIX, read_candidates
from nanochat_jax.scaling.fit.mixture import fit_mixture
from nanochat_jax.scaling.fit.parametric import Law, count_unknowns, fit_law
from nanochat_jax.scaling.fit.repeats import fit_repeats
from nanochat_jax.scaling.fit.table import Row, Table, column, load_table
from nanochat_jax.scaling.fit.task import fit_task

HELD_OUT_SHARE = 0.2

Settle = Callable[[Analysis, Target], Target]


def analyse(source: Path, options: FitOptions, settle: Settle | None = None) -> Analysis:
    """Fits the law that the options name.

    `settle` may move the run to forecast, such as to the nearest model that can be built.
    """
    table = load_table(source, options)
    if table.is_searched and table.law in ("mixture", "repeats"):
        from_worst = sorted(table.rows, key=lambda row: -row.loss)
        best = {(row.variant, row.setting, row.seed): row for row in from_worst}
        table = replace(table, rows=list(best.values()))
    if table.law == "mixture":
        analysis = _analyse_mixtures(table, options)
    elif table.law == "repeats":
        analysis = _analyse_repeats(table, options)
    else:
        analysis = _analyse_losses(source, table, options, settle)
    if table.law == "task":
        _add_task(analysis)
    analysis.warnings = table.warnings + analysis.warnings
    laws = analysis.hyperparameters, analysis.mixture, analysis.repeats, analysis.task
    for part in (analysis.forecast, *laws):
        analysis.warnings += part.warnings if part else []
    return analysis


def _analyse_losses(
    source: Path, table: Table, options: FitOptions, settle: Settle | None
) -> Analysis:
    """Fits laws to the baseline's runs, and compares the other variants with the baseline."""
    if table.law == "hyperparameters" and not table.is_searched and options.baseline is None:
        # A grid's rates and batch sizes are its variants.
        rows, lost = (
            [replace(row, variant="") for row in part] for part in (table.rows, table.lost)
        )
        table = replace(table, rows=rows, lost=lost, variants=[""])
    finished = [name for name in table.variants if any(row.variant == name for row in table.rows)]
    baseline = finished[0] if options.baseline is None else options.baseline
    hint = suggestion(baseline, finished)
    require(baseline in finished, f"{source} has no finished run of {baseline!r}. {hint}")

    def of(variant: str, rows: list[Row]) -> list[Row]:
        return [row for row in rows if row.variant == variant]

    tuned, hyperparameters = table, None
    if table.law == "hyperparameters" or table.is_searched:
        tried = of(baseline, table.rows), of(baseline, table.lost)
        hyperparameters = fit_hyperparameters(*tried, options.bootstrap)
        best = [best_runs(of(name, table.rows), of(name, table.lost)) for name in finished]
        tuned = replace(table, rows=[row for rows in best for row in rows])
    rows = of(baseline, tuned.rows)

    analysis = _fit_laws(table, options, rows)
    analysis.hyperparameters = hyperparameters
    analysis.held_out = _predict_held_out(analysis)
    main_count, *other_counts = table.meanings
    analysis.conventions = {main_count: analysis.frontiers}
    for name in other_counts:
        recounted = [replace(row, params=row.counts[name]) for row in rows]
        analysis.conventions[name] = _fit_laws(table, options, recounted).frontiers
    if len(table.variants) > 1:
        analysis.ablation = compare(tuned, baseline, options.loss)
    analysis.forecast = _forecast(analysis, settle)
    analysis.warnings = doubts_about(analysis)
    return analysis


def _forecast(analysis: Analysis, settle: Settle | None) -> Forecast | None:
    """Forecasts the run of --predict, or else the best for the budget."""
    variables, options = analysis.variables, analysis.options
    if not variables:
        return None
    forecaster = Forecaster(analysis.rows, analysis.bracketed, variables, analysis.is_line)
    if options.predict:
        target: Target | None = forecaster.at(*options.predict)
    else:
        target = forecaster.best_for(analysis.budget)
    if target and options.available and not options.predict:
        target = forecaster.within(target, options.available)
    if target and settle:
        target = settle(analysis, target)
    return target and forecaster.forecast(target, options.bootstrap)


def _add_task(analysis: Analysis) -> None:
    options = analysis.options
    scored = [row for row in analysis.rows if math.isfinite(row.extra["error"])]
    if unscored := len(analysis.rows) - len(scored):
        analysis.warnings.append(
            f"{unscored} of the runs have no score, and count only for the loss."
        )
    loss = analysis.forecast.loss if analysis.forecast else None
    if options.at_loss:
        loss = np.full(1 + options.bootstrap, options.at_loss)
    if loss is not None and scored:
        errors = np.array([row.extra["error"] for row in scored])
        analysis.task = fit_task(column(scored, "loss"), errors, loss, options.bootstrap)
    if not analysis.task:
        analysis.warnings.append(
            "Too few points for a task's score: it takes four scored runs of different losses, and "
            "a forecast of the loss or --at-loss."
        )


def _analyse_mixtures(table: Table, options: FitOptions) -> Analysis:
    """Fits the runs of one size and horizon: that with the most runs, and of those the largest."""
    rows = table.rows
    if math.isfinite(rows[0].params):
        rows = max(by_size_and_horizon(rows), key=lambda group: (len(group), group[0].flops))
    analysis = Analysis(table, options, rows)
    if len(rows) < len(table.rows):
        analysis.warnings.append(
            f"Left out {len(table.rows) - len(rows)} runs: the law is of one size and horizon, "
            f"N = {rows[0].params:.4g} and D = {rows[0].tokens:.4g}. --where picks another."
        )
    if options.predict or options.optimal:
        analysis.warnings.append("A law of mixtures has no use for --predict or --optimal.")
    extra = {name: np.array([row.extra[name] for row in rows]) for name in rows[0].extra}
    weighted = [name for name in extra if name.startswith(WEIGHT_PREFIX)]
    weights = np.array([extra.pop(name) for name in weighted]).T
    names = [name.removeprefix(WEIGHT_PREFIX) for name in weighted]
    candidates = read_candidates(options.candidates, names) if options.candidates else None
    losses, by_set = column(rows, "loss"), list(extra.values())
    analysis.mixture = fit_mixture(names, weights, losses, by_set, candidates, options.bootstrap)
    return analysis


def _analyse_repeats(table: Table, options: FitOptions) -> Analysis:
    """Fits all variants as one, since each may have another amount of data."""
    analysis = Analysis(table, options, table.rows)
    law = analysis.repeats = fit_repeats(table.rows, options.held, options.bootstrap)
    available = options.available or max(row.extra["unique_tokens"] for row in table.rows)
    if options.predict:
        target = law.at(*options.predict)
    elif options.optimal:
        target = law.best_for(options.optimal, available)
    else:
        return analysis
    if options.predict and abs(target.params / options.predict[0] - 1) > SAME_LEVEL:
        analysis.warnings.append(
            f"All runs have {target.params:.3g} params, so the forecast is for that and not for "
            f"{options.predict[0]:.3g}."
        )
    analysis.forecast = law.forecast(target, available, options.bootstrap)
    return analysis


def _fit_laws(table: Table, options: FitOptions, rows: list[Row]) -> Analysis:
    """Fits the law of the loss, and the compute-optimal frontier by each approach."""
    draws = options.bootstrap
    variables = tuple(name for name in ("params", "tokens") if count_levels(rows, name) > 1)
    analysis = Analysis(table, options, rows, variables)
    analysis.law = _law_or_none(rows, variables, options, draws)
    analysis.envelope = fit_envelope(rows, draws)
    if analysis.envelope:
        analysis.frontiers["envelope"] = analysis.envelope.frontier
    if len(variables) < 2:
        return analysis

    # In a full grid of N and D, runs share a budget only by chance.
    grid_cells = count_levels(rows, "params") * count_levels(rows, "tokens")
    is_grid = grid_cells <= count_distinct(rows, variables)
    if options.budgets or not is_grid:
        analysis.profiles = isoflop.fit_profiles(rows, options)
    minima = analysis.bracketed
    if len(minima) >= 2:
        analysis.frontiers["isoflop"] = isoflop.fit_frontier(minima, draws)

    if len(minima) >= isoflop.FEWEST_MINIMA:
        flops, losses = np.array([(profile.flops, profile.best_loss[0]) for profile in minima]).T
        analysis.compute_law = fit_law([flops], losses, draws=draws)
    elif correlation(rows) > COLLINEAR:
        analysis.compute_law = _law_or_none(rows, ("flops",), options, draws)

    if analysis.law:
        costs = column(rows, "flops") / column(rows, "tokens")
        flops_per_token = PowerLaw.through(column(rows, "params"), costs[None])
        if flops_per_token.exponent[0] > 0:
            analysis.frontiers["parametric"] = analysis.law.frontier(flops_per_token)
    return analysis


def _law_or_none(
    rows: list[Row], variables: tuple[str, ...], options: FitOptions, draws: int
) -> Law | None:
    """Fits the loss against `variables`, if there are more different runs than unknowns."""
    unknowns = count_unknowns(len(variables), options.tied)
    if not variables or count_distinct(rows, variables) <= unknowns:
        return None
    values = [column(rows, name) for name in variables]
    return fit_law(values, column(rows, "loss"), options.tied, draws, options.least_squares)


def _predict_held_out(analysis: Analysis) -> list[tuple[Row, float]]:
    """Fits the law without the largest fifth of the runs, in whole budgets, and predicts them."""
    if not analysis.law:
        return []
    budgets = list(isoflop.by_budget(analysis.rows).values())
    held_out: list[Row] = []
    while len(held_out) < max(1, int(HELD_OUT_SHARE * len(analysis.rows))):
        held_out += budgets.pop()
    rest = [row for rows in budgets for row in rows]
    law = _law_or_none(rest, analysis.variables, analysis.options, draws=0)
    if not law:
        return []
    predictions = law.predict(*(column(held_out, name) for name in analysis.variables))
    return list(zip(held_out, predictions.tolist(), strict=True))

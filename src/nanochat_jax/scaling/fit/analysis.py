"""Fits whatever a table of runs can support, and warns of what it can't.

`analyse` does the work, for `fit` and `report` alike. result.py turns its `Analysis` into
plain data, and summary.py into words.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nanochat_jax.config.commands import FitOptions
from nanochat_jax.errors import require, suggestion
from nanochat_jax.scaling.fit import isoflop
from nanochat_jax.scaling.fit.ablation import compare
from nanochat_jax.scaling.fit.bootstrap import Frontier, PowerLaw, group_close, interval
from nanochat_jax.scaling.fit.envelope import Envelope, fit_envelope
from nanochat_jax.scaling.fit.forecast import DISAGREEMENT, Forecast, Forecaster, Target
from nanochat_jax.scaling.fit.hyperparameters import (
    Hyperparameters,
    best_runs,
    by_size_and_horizon,
    fit_hyperparameters,
)
from nanochat_jax.scaling.fit.law_columns import WEIGHT_PREFIX, read_candidates
from nanochat_jax.scaling.fit.mixture import MixtureLaw, fit_mixture
from nanochat_jax.scaling.fit.parametric import (
    EXPONENTS,
    Law,
    count_unknowns,
    fit_law,
)
from nanochat_jax.scaling.fit.regression import POINTS_PER_UNKNOWN
from nanochat_jax.scaling.fit.repeats import RepeatsLaw, fit_repeats
from nanochat_jax.scaling.fit.table import Row, Table, column, load_table
from nanochat_jax.scaling.fit.task import TaskLaw, fit_task

# Sizes or horizons this close count as one, since horizons are rounded to whole batches.
SAME_LEVEL = 0.05
COLLINEAR = 0.999  # the correlation of log N and log D above which they can't be told apart
HELD_OUT_SHARE = 0.2
FEWEST_MINIMA = 4  # for a law of the best loss against FLOPs
BEYOND_LARGEST = 3  # by default, laws are extrapolated to this many times the largest run

Settle = Callable[["Analysis", Target], Target]


@dataclass
class Analysis:
    """All that was fitted. What the runs can't support stays None or empty."""

    table: Table
    options: FitOptions
    rows: list[Row]  # the baseline's
    variables: tuple[str, ...] = ()  # those of "params" and "tokens" that vary
    law: Law | None = None  # the loss against those variables
    compute_law: Law | None = None  # the best loss against FLOPs
    profiles: list[isoflop.Profile] = field(default_factory=list)
    envelope: Envelope | None = None
    frontiers: dict[str, Frontier] = field(default_factory=dict)  # by approach
    held_out: list[tuple[Row, float]] = field(default_factory=list)  # with the loss predicted
    # The frontiers again, for each column that counts N.
    conventions: dict[str, dict[str, Frontier]] = field(default_factory=dict)
    ablation: dict[str, Any] | None = None
    forecast: Forecast | None = None
    # The one of these that --law names.
    hyperparameters: Hyperparameters | None = None
    mixture: MixtureLaw | None = None
    repeats: RepeatsLaw | None = None
    task: TaskLaw | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def bracketed(self) -> list[isoflop.Profile]:
        """The IsoFLOP curves that have runs on both sides of their minimum."""
        return [profile for profile in self.profiles if not profile.edge]

    @property
    def budget(self) -> float:
        """The FLOPs of the run to plan for."""
        largest = max(row.budget if row.budget > 0 else row.flops for row in self.rows)
        return self.options.optimal or float(BEYOND_LARGEST * largest)

    @property
    def size_and_horizon(self) -> tuple[float, float]:
        """The N and D to recommend settings for: as asked, as forecast, or the largest run's."""
        if self.options.predict:
            return self.options.predict
        largest = max(self.rows, key=lambda row: row.flops)
        run = self.forecast.target if self.forecast else largest
        return run.params, run.tokens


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
    analysis.warnings = _law_warnings(analysis) + _frontier_warnings(analysis)
    analysis.warnings += _flag_warnings(analysis) + _rival_warnings(analysis)
    return analysis


def _forecast(analysis: Analysis, settle: Settle | None) -> Forecast | None:
    """Forecasts the run of --predict, or else the best for the budget."""
    variables, options = analysis.variables, analysis.options
    if not variables:
        return None
    forecaster = Forecaster(analysis.rows, analysis.bracketed, variables, _is_line(analysis))
    target = (
        forecaster.at(*options.predict) if options.predict else forecaster.best_for(analysis.budget)
    )
    if target and options.available and not options.predict:
        target = forecaster.within(target, options.available)
    if target and settle:
        target = settle(analysis, target)
    return target and forecaster.forecast(target, options.bootstrap)


def _is_line(analysis: Analysis) -> bool:
    """Whether the runs lie along one line, so that the effects of N and D can't be told apart."""
    return len(analysis.variables) < 2 or abs(_correlation(analysis.rows)) > COLLINEAR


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
    variables = tuple(name for name in ("params", "tokens") if _count_levels(rows, name) > 1)
    analysis = Analysis(table, options, rows, variables)
    analysis.law = _law_or_none(rows, variables, options, draws)
    analysis.envelope = fit_envelope(rows, draws)
    if analysis.envelope:
        analysis.frontiers["envelope"] = analysis.envelope.frontier
    if len(variables) < 2:
        return analysis

    # In a full grid of N and D, runs share a budget only by chance.
    grid_cells = _count_levels(rows, "params") * _count_levels(rows, "tokens")
    is_grid = grid_cells <= _count_distinct(rows, variables)
    if options.budgets or not is_grid:
        analysis.profiles = isoflop.fit_profiles(rows, options)
    minima = analysis.bracketed
    if len(minima) >= 2:
        analysis.frontiers["isoflop"] = isoflop.fit_frontier(minima, draws)

    if len(minima) >= FEWEST_MINIMA:
        flops, losses = np.array([(profile.flops, profile.best_loss[0]) for profile in minima]).T
        analysis.compute_law = fit_law([flops], losses, draws=draws)
    elif _correlation(rows) > COLLINEAR:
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
    if not variables or _count_distinct(rows, variables) <= unknowns:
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


def _law_warnings(analysis: Analysis) -> list[str]:
    """Returns the reasons to doubt the law of the loss, or why there is none."""
    variables = analysis.variables
    distinct = _count_distinct(analysis.rows, variables)
    unknowns = count_unknowns(max(1, len(variables)), analysis.options.tied)
    warnings = []
    if analysis.table.synthetic:
        warnings.append(
            "These runs trained on synthetic stories, which say little about real text."
        )
    if not analysis.law:
        if variables or not analysis.ablation:
            warnings.append(
                f"Too few points for a law: it has {unknowns} unknowns, so it needs at least "
                f"{unknowns + 1} different runs, and there are {distinct}."
            )
            if analysis.forecast:
                warnings[-1] += " The forecast takes a form with fewer."
        return warnings
    if distinct < POINTS_PER_UNKNOWN * unknowns:
        warnings.append(
            f"There are few points: {distinct} different runs for {unknowns} unknowns. The "
            "coefficients' intervals assume that the form is right and that the noise is normal."
        )
    if not analysis.held_out:
        warnings.append("Too few points to hold out the largest runs, so the law is unchecked.")
    if reason := _why_unidentified(analysis, analysis.law):
        warnings.append(f"The data can't tell the coefficients apart: {reason}")
    return warnings


def _why_unidentified(analysis: Analysis, law: Law) -> str | None:
    """Returns why other coefficients would fit the runs as well, or None if none would."""
    tied = analysis.options.tied
    if len(analysis.variables) == 2 and abs(_correlation(analysis.rows)) > COLLINEAR:
        return "N and D move together. Add runs with other tokens per parameter, or other budgets."
    for name in analysis.variables:
        if _count_levels(analysis.rows, name) < 3 and not tied:
            return f"{name} takes only two values. Add a third."
    if law.at_bound():
        return f"an exponent ran to the end of its range, {EXPONENTS[0]} to {EXPONENTS[1]}."

    cure = "Widen the range of the runs"
    if len(law.terms) == 2 and not tied:
        cure += ", or try --tied"
    exponents = [("an exponent", -term.exponent) for term in law.terms]
    for name, samples in [("the floor", law.floor), *exponents]:
        ends = interval(samples)
        if ends and ends[1] < 1e-3:
            return f"{name} ran to 0. {cure}."
        if ends and (ends[1] > 3 * ends[0] or samples[0] < 1e-3):
            return f"{name} could be anything from {ends[0]:.2g} to {ends[1]:.2g}. {cure}."
    return None


def _frontier_warnings(analysis: Analysis) -> list[str]:
    """Returns the reasons to doubt the IsoFLOP curves and the frontiers."""
    profiles = analysis.profiles
    warnings = []
    for profile in profiles:
        if profile.edge:
            warnings.append(
                f"The minimum at {profile.flops:.3g} FLOPs isn't bracketed: the {profile.edge} "
                "size is the best. That budget is left out of the IsoFLOP frontier."
            )
    strays = len(analysis.rows) - sum(len(profile.rows) for profile in profiles)
    if profiles and strays:
        warnings.append(
            f"{strays} of the runs are on no IsoFLOP curve, which takes "
            f"{isoflop.FEWEST_SIZES} sizes at one budget."
        )
    if not (profiles or _is_line(analysis)):
        budgets = " ".join(f"{budget:.3g}" for budget in isoflop.loose_budgets(analysis.rows))
        if budgets:
            warnings.append(
                f"No IsoFLOP curves were found. If these are some, pass --budgets {budgets}."
            )
    for name, frontier in analysis.frontiers.items():
        if not 0 < frontier.params.exponent[0] < 1:
            warnings.append(f"The {name} exponent is outside 0 to 1, so don't rely on it.")
    if profiles and len(analysis.bracketed) < FEWEST_MINIMA:
        warnings.append(
            f"Too few bracketed budgets for a sound IsoFLOP frontier: {len(analysis.bracketed)}. "
            f"A line takes 2, an interval 3, and a law for the best loss {FEWEST_MINIMA}."
        )
    return warnings


def _flag_warnings(analysis: Analysis) -> list[str]:
    """Returns what --predict and --optimal ask for that the runs can't give."""
    options = analysis.options
    warnings = []
    if options.predict and analysis.law and len(analysis.variables) == 1:
        fixed = "tokens" if analysis.variables == ("params",) else "params"
        asked = dict(zip(("params", "tokens"), options.predict, strict=True))[fixed]
        actual = getattr(analysis.rows[0], fixed)
        if abs(asked / actual - 1) > SAME_LEVEL:
            warnings.append(
                f"All runs have about {actual:.3g} {fixed}, so the prediction is "
                f"for that and not for {asked:.3g}."
            )
    forecast, is_line = analysis.forecast, _is_line(analysis)
    if options.optimal and is_line:
        warnings.append("The best N and D for a budget take runs that vary both, and apart.")
        if forecast and not options.predict:
            warnings[-1] += " The forecast is for the run that continues these."
    if forecast and options.available and forecast.target.tokens > 1.001 * options.available:
        warnings.append(
            f"The run takes {forecast.target.tokens / options.available:,.3g} epochs of the "
            "--available tokens, and the forecast is for new data. See --law repeats."
        )
    return warnings


def _rival_warnings(analysis: Analysis) -> list[str]:
    """Names the classic fits whose loss for the run that is forecast lies far from the forecast."""
    if not (forecast := analysis.forecast):
        return []
    target, losses = forecast.target._asdict(), {}
    is_for_budget = not (analysis.options.predict or analysis.options.available)
    if analysis.law and is_for_budget and (frontier := analysis.frontiers.get("parametric")):
        best = frontier.params(target["flops"]), frontier.tokens(target["flops"])
        losses["L(N, D)"] = analysis.law(*best)[0]
    elif analysis.law:
        losses["L(N, D)"] = analysis.law(*(target[name] for name in analysis.variables))[0]
    if analysis.compute_law and is_for_budget:
        losses["the law of compute"] = analysis.compute_law(target["flops"])[0]
    return [
        f"The forms disagree: {name} gives {loss:.4f}, which is {loss / forecast.loss[0] - 1:+.1%} "
        "from the forecast. Go by the forecast."
        for name, loss in losses.items()
        if abs(loss / forecast.loss[0] - 1) > DISAGREEMENT
    ]


def _count_levels(rows: list[Row], name: str) -> int:
    """Counts the clearly different values that one variable takes."""
    return int(group_close(column(rows, name), SAME_LEVEL).max()) + 1


def _count_distinct(rows: list[Row], variables: tuple[str, ...]) -> int:
    """Counts the runs, taking those that differ in none of `variables` as one."""
    return len({tuple(getattr(row, name) for name in variables) for row in rows})


def _correlation(rows: list[Row]) -> float:
    """Returns the correlation of log N and log D."""
    return float(np.corrcoef(np.log([column(rows, "params"), column(rows, "tokens")]))[0, 1])

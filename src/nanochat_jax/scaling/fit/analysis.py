"""Fits whatever a table of runs can support, and warns of what it can't.

`analyse` does the work, for `fit` and `report` alike. `as_result` turns its `Analysis` into the
plain data that `fit --json` prints, whose keys docs/fitting.md lists.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nanochat_jax.config.commands import FitOptions
from nanochat_jax.errors import require, suggestion
from nanochat_jax.scaling.fit import isoflop
from nanochat_jax.scaling.fit.ablation import compare
from nanochat_jax.scaling.fit.bootstrap import Frontier, PowerLaw, group_close, interval, summarise
from nanochat_jax.scaling.fit.envelope import Envelope, fit_envelope
from nanochat_jax.scaling.fit.parametric import (
    EXPONENTS,
    POINTS_PER_UNKNOWN,
    Law,
    count_unknowns,
    fit_law,
)
from nanochat_jax.scaling.fit.table import Row, Table, column, load_table

APPROACHES = ("envelope", "isoflop", "parametric")
COEFFICIENT_NAMES = {"params": ("A", "alpha"), "tokens": ("B", "beta")}
# Sizes or horizons this close count as one, since horizons are rounded to whole batches.
SAME_LEVEL = 0.05
COLLINEAR = 0.999  # the correlation of log N and log D above which they can't be told apart
HELD_OUT_SHARE = 0.2
FEWEST_MINIMA = 4  # for a law of the best loss against FLOPs
BEYOND_LARGEST = 3  # by default, laws are extrapolated to this many times the largest run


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
    warnings: list[str] = field(default_factory=list)

    @property
    def bracketed(self) -> list[isoflop.Profile]:
        """The IsoFLOP curves that have runs on both sides of their minimum."""
        return [profile for profile in self.profiles if not profile.edge]


def fit(source: Path, options: FitOptions | None = None) -> dict[str, Any]:
    """Fits a sweep's folder or a CSV. What the runs can't support is None, with a warning."""
    return as_result(analyse(source, options or FitOptions()))


def analyse(source: Path, options: FitOptions) -> Analysis:
    """Fits laws to the baseline's runs, and compares the other variants with the baseline."""
    table = load_table(source, options)
    finished = [name for name in table.variants if any(row.variant == name for row in table.rows)]
    baseline = finished[0] if options.baseline is None else options.baseline
    hint = suggestion(baseline, finished)
    require(baseline in finished, f"{source} has no finished run of {baseline!r}. {hint}")
    rows = [row for row in table.rows if row.variant == baseline]

    analysis = _fit_laws(table, options, rows)
    analysis.held_out = _predict_held_out(analysis)
    main_count, *other_counts = table.meanings
    analysis.conventions = {main_count: analysis.frontiers}
    for name in other_counts:
        recounted = [replace(row, params=row.counts[name]) for row in rows]
        analysis.conventions[name] = _fit_laws(table, options, recounted).frontiers
    if len(table.variants) > 1:
        analysis.ablation = compare(table, baseline, options.loss)
    analysis.warnings = table.warnings + _law_warnings(analysis) + _frontier_warnings(analysis)
    analysis.warnings += _flag_warnings(analysis)
    return analysis


def _fit_laws(table: Table, options: FitOptions, rows: list[Row]) -> Analysis:
    """Fits the law of the loss, and the compute-optimal frontier by each approach."""
    draws = options.bootstrap
    variables = tuple(name for name in ("params", "tokens") if _count_levels(rows, name) > 1)
    analysis = Analysis(table, options, rows, variables)
    analysis.law = _law_or_none(rows, variables, options.tied, draws)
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
        analysis.compute_law = _law_or_none(rows, ("flops",), tied=False, draws=draws)

    if analysis.law:
        costs = column(rows, "flops") / column(rows, "tokens")
        flops_per_token = PowerLaw.through(column(rows, "params"), costs[None])
        if flops_per_token.exponent[0] > 0:
            analysis.frontiers["parametric"] = analysis.law.frontier(flops_per_token)
    return analysis


def _law_or_none(rows: list[Row], variables: tuple[str, ...], tied: bool, draws: int) -> Law | None:
    """Fits the loss against `variables`, if there are more different runs than unknowns."""
    if not variables or _count_distinct(rows, variables) <= count_unknowns(len(variables), tied):
        return None
    return fit_law([column(rows, name) for name in variables], column(rows, "loss"), tied, draws)


def _predict_held_out(analysis: Analysis) -> list[tuple[Row, float]]:
    """Fits the law without the largest fifth of the runs, in whole budgets, and predicts them."""
    if not analysis.law:
        return []
    budgets = list(isoflop.by_budget(analysis.rows).values())
    held_out: list[Row] = []
    while len(held_out) < max(1, int(HELD_OUT_SHARE * len(analysis.rows))):
        held_out += budgets.pop()
    rest = [row for rows in budgets for row in rows]
    law = _law_or_none(rest, analysis.variables, analysis.options.tied, draws=0)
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
        return warnings
    if distinct < POINTS_PER_UNKNOWN * unknowns:
        warnings.append(
            f"There are few points: {distinct} different runs for {unknowns} unknowns. The "
            "intervals assume that the law's form is right and that the noise is normal."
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
    if len(analysis.variables) == 2 and not profiles:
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
    if options.optimal and not analysis.frontiers:
        warnings.append("The best N and D for a budget take runs that vary both.")
    return warnings


def _count_levels(rows: list[Row], name: str) -> int:
    """Counts the clearly different values that one variable takes."""
    return int(group_close(column(rows, name), SAME_LEVEL).max()) + 1


def _count_distinct(rows: list[Row], variables: tuple[str, ...]) -> int:
    """Counts the runs, taking those that differ in none of `variables` as one."""
    return len({tuple(getattr(row, name) for name in variables) for row in rows})


def _correlation(rows: list[Row]) -> float:
    """Returns the correlation of log N and log D."""
    return float(np.corrcoef(np.log([column(rows, "params"), column(rows, "tokens")]))[0, 1])


def as_result(analysis: Analysis) -> dict[str, Any]:
    """Returns the analysis as plain data, in which every key is always there."""
    law = analysis.law
    coefficients = dict.fromkeys(("E", "A", "B", "alpha", "beta"))
    if law:
        coefficients["E"] = law.floor
        for variable, term in zip(analysis.variables, law.terms, strict=True):
            scale_name, exponent_name = COEFFICIENT_NAMES[variable]
            coefficients[scale_name] = term(1)
            coefficients[exponent_name] = -term.exponent
    conventions = [
        {"column": name, "counted": analysis.table.meanings[name], "frontiers": _frontiers(fits)}
        for name, fits in analysis.conventions.items()
    ]
    return {
        "runs": len(analysis.rows),
        "counted": analysis.table.counted,
        **summarise(**coefficients),
        "objective": law.objective if law else None,
        "prediction": _prediction(analysis),
        "holdout": _holdout(analysis.held_out),
        "frontiers": _frontiers(analysis.frontiers),
        "minima": [_minimum(profile) for profile in analysis.profiles],
        "compute_law": _compute_law(analysis.compute_law),
        "optimal": _optimal(analysis),
        "conventions": conventions,
        "ablation": analysis.ablation,
        "synthetic": analysis.table.synthetic,
        "warnings": analysis.warnings,
    }


def _prediction(analysis: Analysis) -> dict[str, Any] | None:
    if not (analysis.law and analysis.options.predict):
        return None
    asked = dict(zip(("params", "tokens"), analysis.options.predict, strict=True))
    loss = analysis.law(*(asked[name] for name in analysis.variables))
    return asked | {"loss": float(loss[0]), "interval": interval(loss)}


def _holdout(held_out: list[tuple[Row, float]]) -> dict[str, Any] | None:
    if not held_out:
        return None
    errors = np.array([predicted / row.loss - 1 for row, predicted in held_out])
    return {
        "runs": len(errors),
        "from_flops": min(row.flops for row, _ in held_out),
        "mean_error": float(np.abs(errors).mean()),
        "largest_error": float(np.abs(errors).max()),
        "bias": float(errors.mean()),
    }


def _frontiers(frontiers: dict[str, Frontier]) -> dict[str, Any]:
    return {name: frontiers[name].summary() if name in frontiers else None for name in APPROACHES}


def _minimum(profile: isoflop.Profile) -> dict[str, Any]:
    return {
        "flops": profile.flops,
        "runs": len(profile.rows),
        "bracketed": not profile.edge,
        **summarise(params=profile.best_params, tokens=profile.best_tokens, loss=profile.best_loss),
    }


def _compute_law(law: Law | None) -> dict[str, Any] | None:
    if not law:
        return None
    (term,) = law.terms
    return summarise(E=law.floor, K=term(1), gamma=-term.exponent)


def _optimal(analysis: Analysis) -> dict[str, Any] | None:
    """Returns the compute-optimal N and D for one budget, by each approach."""
    if not analysis.frontiers:
        return None
    largest = max(row.budget if row.budget > 0 else row.flops for row in analysis.rows)
    flops = analysis.options.optimal or float(BEYOND_LARGEST * largest)
    optimal: dict[str, Any] = {"flops": flops} | dict.fromkeys(APPROACHES)
    for name, frontier in analysis.frontiers.items():
        params, tokens = frontier.params(flops), frontier.tokens(flops)
        loss = None
        if name == "parametric" and analysis.law:
            loss = analysis.law(params, tokens)
        elif name == "isoflop" and analysis.compute_law:
            loss = analysis.compute_law(flops)
        optimal[name] = summarise(params=params, tokens=tokens, loss=loss)
    return optimal

"""Fits whatever a table of runs can support, and says what it can't."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nanochat_jax.errors import require, suggestion
from nanochat_jax.scaling.fit import isoflop
from nanochat_jax.scaling.fit.ablation import compare
from nanochat_jax.scaling.fit.bootstrap import Frontier, PowerLaw, group_close, interval, summarise
from nanochat_jax.scaling.fit.envelope import Envelope, envelope
from nanochat_jax.scaling.fit.options import FitOptions
from nanochat_jax.scaling.fit.parametric import (
    EXPONENTS,
    POINTS_PER_UNKNOWN,
    Law,
    fit_law,
    unknowns,
)
from nanochat_jax.scaling.fit.table import Row, Table, column, load_table

SAME = 0.05  # sizes or horizons this close are one, since horizons are rounded to whole batches
COLLINEAR = 0.999
HELD_OUT_SHARE = 0.2
FEWEST_MINIMA = 4


@dataclass
class Analysis:
    table: Table
    options: FitOptions
    rows: list[Row]  # the baseline's
    variables: tuple[str, ...] = ()  # those of "params" and "tokens" that vary
    law: Law | None = None
    compute_law: Law | None = None  # the best loss against FLOPs
    profiles: list[isoflop.Profile] = field(default_factory=list)
    envelope: Envelope | None = None
    frontiers: dict[str, Frontier] = field(default_factory=dict)
    held_out: list[tuple[Row, float]] = field(default_factory=list)  # with the loss predicted
    conventions: dict[str, dict[str, Frontier]] = field(default_factory=dict)
    ablation: dict[str, Any] | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def bracketed(self) -> list[isoflop.Profile]:
        return [profile for profile in self.profiles if not profile.edge]


def analyse(source: Path, options: FitOptions) -> Analysis:
    table = load_table(source, options)
    finished = [name for name in table.variants if any(row.variant == name for row in table.rows)]
    baseline = finished[0] if options.baseline is None else options.baseline
    hint = suggestion(baseline, finished)
    require(baseline in finished, f"{source} has no finished run of {baseline!r}. {hint}")
    rows = [row for row in table.rows if row.variant == baseline]
    found = _fit(table, options, rows)
    found.held_out = _hold_out(found)
    found.conventions = {next(iter(table.meanings)): found.frontiers}
    for name in list(table.meanings)[1:]:
        recounted = [replace(row, params=row.counts[name]) for row in rows]
        found.conventions[name] = _fit(table, options, recounted).frontiers
    if len(table.variants) > 1:
        found.ablation = compare(table, baseline, options.loss)
    found.warnings = table.warnings + _doubts(found)
    return found


def _fit(table: Table, options: FitOptions, rows: list[Row]) -> Analysis:
    found, draws = Analysis(table, options, rows), options.bootstrap
    found.variables = tuple(name for name in ("params", "tokens") if _levels(rows, name) > 1)
    found.law = _law(rows, found.variables, options.tied, draws)
    found.envelope = envelope(rows, draws)
    if found.envelope:
        found.frontiers["envelope"] = found.envelope.frontier
    if len(found.variables) < 2:
        return found

    # In a full grid of N and D, runs share a budget only by chance.
    is_grid = _levels(rows, "params") * _levels(rows, "tokens") <= _distinct(rows, found.variables)
    if options.budgets or not is_grid:
        found.profiles = isoflop.profiles(rows, options)
    minima = found.bracketed
    if len(minima) >= 2:
        found.frontiers["isoflop"] = isoflop.frontier(minima, draws)
    if len(minima) >= FEWEST_MINIMA:
        flops, losses = np.array([(p.flops, p.best_loss[0]) for p in minima]).T
        found.compute_law = fit_law([flops], losses, draws=draws)
    elif _correlation(rows) > COLLINEAR:
        found.compute_law = _law(rows, ("flops",), False, draws)
    if found.law:
        costs = column(rows, "flops") / column(rows, "tokens")
        flops_per_token = PowerLaw.through(column(rows, "params"), costs[None])
        if flops_per_token.exponent[0] > 0:
            found.frontiers["parametric"] = found.law.frontier(flops_per_token)
    return found


def _law(rows: list[Row], variables: tuple[str, ...], tied: bool, draws: int) -> Law | None:
    if not variables or _distinct(rows, variables) <= unknowns(len(variables), tied):
        return None
    return fit_law([column(rows, name) for name in variables], column(rows, "loss"), tied, draws)


def _hold_out(found: Analysis) -> list[tuple[Row, float]]:
    """Fits the law without the largest fifth of the runs, in whole budgets, and predicts them."""
    if not found.law:
        return []
    groups, held = list(isoflop.by_budget(found.rows).values()), list[Row]()
    while len(held) < max(1, int(HELD_OUT_SHARE * len(found.rows))):
        held += groups.pop()
    rest = [row for group in groups for row in group]
    law = _law(rest, found.variables, found.options.tied, 0) if rest else None
    if not law:
        return []
    guesses = law.best_guess(*(column(held, name) for name in found.variables))
    return list(zip(held, guesses.tolist(), strict=True))


def _doubts(found: Analysis) -> list[str]:
    rows, variables, law, doubts = found.rows, found.variables, found.law, []
    distinct = _distinct(rows, variables)
    needed = unknowns(max(1, len(variables)), found.options.tied)
    if found.table.synthetic:
        doubts.append("These runs trained on synthetic stories, which say little about real text.")
    if not law and (variables or not found.ablation):
        doubts.append(
            f"Too few points for a law: it has {needed} unknowns, so it needs at least "
            f"{needed + 1} different runs, and there are {distinct}."
        )
    if law and distinct < POINTS_PER_UNKNOWN * needed:
        doubts.append(
            f"There are few points: {distinct} different runs for {needed} unknowns. The intervals "
            "assume that the law's form is right and that the noise is normal."
        )
    if law and not found.held_out:
        doubts.append("Too few points to hold out the largest runs, so the law is unchecked.")
    if law and (reason := _why_unidentified(found, law)):
        doubts.append(f"The data can't tell the coefficients apart: {reason}")
    for profile in found.profiles:
        if profile.edge:
            doubts.append(
                f"The minimum at {profile.flops:.3g} FLOPs isn't bracketed: the {profile.edge} "
                "size is the best. That budget is left out of the IsoFLOP frontier."
            )
    if found.profiles and (alone := len(rows) - sum(len(p.rows) for p in found.profiles)):
        doubts.append(
            f"{alone} of the runs are on no IsoFLOP curve, which takes "
            f"{isoflop.FEWEST_SIZES} sizes at one budget."
        )
    if len(variables) == 2 and not found.profiles and (loose := isoflop.loose_budgets(rows)):
        budgets = " ".join(f"{budget:.3g}" for budget in loose)
        doubts.append(f"No IsoFLOP curves were found. If these are some, pass --budgets {budgets}.")
    for name, frontier in found.frontiers.items():
        if not 0 < frontier.params.exponent[0] < 1:
            doubts.append(f"The {name} exponent is outside 0 to 1, so don't rely on it.")
    if found.profiles and len(found.bracketed) < FEWEST_MINIMA:
        doubts.append(
            f"Too few bracketed budgets for a sound IsoFLOP frontier: {len(found.bracketed)}. "
            f"A line takes 2, an interval 3, and a law for the best loss {FEWEST_MINIMA}."
        )
    if found.options.predict and law and len(variables) == 1:
        fixed, place = ("tokens", 1) if variables == ("params",) else ("params", 0)
        if abs(found.options.predict[place] / getattr(rows[0], fixed) - 1) > SAME:
            doubts.append(
                f"All runs have about {getattr(rows[0], fixed):.3g} {fixed}, so the prediction is "
                f"for that and not for {found.options.predict[place]:.3g}."
            )
    if found.options.optimal and not found.frontiers:
        doubts.append("The best N and D for a budget take runs that vary both.")
    return doubts


def _why_unidentified(found: Analysis, law: Law) -> str | None:
    if len(found.variables) == 2 and abs(_correlation(found.rows)) > COLLINEAR:
        return "N and D move together. Add runs with other tokens per parameter, or other budgets."
    for name in found.variables:
        if _levels(found.rows, name) < 3 and not found.options.tied:
            return f"{name} takes only two values. Add a third."
    if law.at_bound():
        return f"an exponent ran to the end of its range, {EXPONENTS[0]} to {EXPONENTS[1]}."
    samples = [("the floor", law.floor)] + [("an exponent", -t.exponent) for t in law.terms]
    for name, values in samples:
        if (ends := interval(values)) and (ends[1] > 3 * ends[0] or values[0] < 1e-3):
            cure = "Widen the range of the runs" + ", or try --tied" * (
                len(law.terms) == 2 and not found.options.tied
            )
            return f"{name} could be anything from {ends[0]:.2g} to {ends[1]:.2g}. {cure}."
    return None


def _levels(rows: list[Row], name: str) -> int:
    return int(group_close(column(rows, name), SAME).max()) + 1


def _distinct(rows: list[Row], variables: tuple[str, ...]) -> int:
    return len({tuple(getattr(row, name) for name in variables) for row in rows})


def _correlation(rows: list[Row]) -> float:
    return float(np.corrcoef(np.log([column(rows, "params"), column(rows, "tokens")]))[0, 1])


# `fit`: an analysis as plain data. docs/fitting.md lists the keys.

APPROACHES = ("envelope", "isoflop", "parametric")
NAMES = {"params": ("A", "alpha"), "tokens": ("B", "beta")}
BEYOND_LARGEST = 3


def fit(source: Path, options: FitOptions | None = None) -> dict[str, Any]:
    """Fits a sweep's folder or a CSV. What the runs can't support is None, with a warning."""
    return as_result(analyse(source, options or FitOptions()))


def as_result(found: Analysis) -> dict[str, Any]:
    law, meanings = found.law, found.table.meanings
    coefficients = dict.fromkeys(("E", "A", "B", "alpha", "beta"))
    if law:
        coefficients["E"] = law.floor
        for variable, term in zip(found.variables, law.terms, strict=True):
            coefficients |= dict(zip(NAMES[variable], (term(1), -term.exponent), strict=True))
    return {
        "runs": len(found.rows),
        "counted": next(iter(meanings.values())),
        **summarise(**coefficients),
        "objective": law.objective if law else None,
        "prediction": _prediction(found),
        "holdout": _holdout(found),
        "frontiers": _frontiers(found.frontiers),
        "minima": [
            {"flops": p.flops, "runs": len(p.rows), "bracketed": not p.edge}
            | summarise(params=p.best_params, tokens=p.best_tokens, loss=p.best_loss)
            for p in found.profiles
        ],
        "compute_law": _compute_law(found),
        "optimal": _optimal(found),
        "conventions": [
            {"column": name, "counted": meanings[name], "frontiers": _frontiers(frontiers)}
            for name, frontiers in found.conventions.items()
        ],
        "ablation": found.ablation,
        "synthetic": found.table.synthetic,
        "warnings": found.warnings,
    }


def _frontiers(frontiers: dict[str, Any]) -> dict[str, Any]:
    return {name: frontiers[name].summary() if name in frontiers else None for name in APPROACHES}


def _prediction(found: Analysis) -> dict[str, Any] | None:
    if not (found.law and found.options.predict):
        return None
    asked = dict(zip(("params", "tokens"), found.options.predict, strict=True))
    loss = found.law(*(asked[name] for name in found.variables))
    return asked | {"loss": float(loss[0]), "interval": interval(loss)}


def _holdout(found: Analysis) -> dict[str, Any] | None:
    if not found.held_out:
        return None
    errors = np.array([guess / row.loss - 1 for row, guess in found.held_out])
    return {
        "runs": len(errors),
        "from_flops": min(row.flops for row, _ in found.held_out),
        "mean_error": float(np.abs(errors).mean()),
        "largest_error": float(np.abs(errors).max()),
        "bias": float(errors.mean()),
    }


def _compute_law(found: Analysis) -> dict[str, Any] | None:
    if not (law := found.compute_law):
        return None
    return summarise(E=law.floor, K=law.terms[0](1), gamma=-law.terms[0].exponent)


def _optimal(found: Analysis) -> dict[str, Any] | None:
    if not found.frontiers:
        return None
    largest = max(np.nan_to_num(row.budget) or row.flops for row in found.rows)
    flops = found.options.optimal or float(BEYOND_LARGEST * largest)
    best: dict[str, Any] = {"flops": flops} | dict.fromkeys(APPROACHES)
    for name, frontier in found.frontiers.items():
        params, tokens, loss = frontier.params(flops), frontier.tokens(flops), None
        if name == "parametric" and found.law:
            loss = found.law(params, tokens)
        elif name == "isoflop" and found.compute_law:
            loss = found.compute_law(flops)
        best[name] = summarise(params=params, tokens=tokens, loss=loss)
    return best

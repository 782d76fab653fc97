"""Turns an analysis into the data that `fit --json` prints. docs/fitting.md lists its keys."""

from pathlib import Path
from typing import Any

import numpy as np

from nanochat_jax.config.commands import FitOptions
from nanochat_jax.scaling.fit import isoflop
from nanochat_jax.scaling.fit.analysis import analyse
from nanochat_jax.scaling.fit.bootstrap import Frontier, interval, summarise
from nanochat_jax.scaling.fit.findings import Analysis
from nanochat_jax.scaling.fit.parametric import Law
from nanochat_jax.scaling.fit.table import Row

APPROACHES = ("envelope", "isoflop", "parametric")
COEFFICIENT_NAMES = {"params": ("A", "alpha"), "tokens": ("B", "beta")}


def fit(source: Path, options: FitOptions | None = None) -> dict[str, Any]:
    """Fits a sweep's folder or a CSV. What the runs can't support is None, with a warning."""
    return as_result(analyse(source, options or FitOptions()))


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
        "law": analysis.table.law,
        "forecast": analysis.forecast and analysis.forecast.result(),
        "recommendation": _recommendation(analysis),
        "predictions": analysis.mixture and analysis.mixture.predictions,
        "hyperparameters": analysis.hyperparameters and analysis.hyperparameters.result(),
        "mixture": analysis.mixture and analysis.mixture.result(),
        "repeats": analysis.repeats and analysis.repeats.result(),
        "task": analysis.task and analysis.task.result(),
        "synthetic": analysis.table.synthetic,
        "warnings": analysis.warnings,
    }


def _recommendation(analysis: Analysis) -> dict[str, Any] | None:
    if analysis.mixture:
        return analysis.mixture.recommendation
    if analysis.hyperparameters:
        return analysis.hyperparameters.recommendation(*analysis.size_and_horizon)
    return None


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
    flops = analysis.budget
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

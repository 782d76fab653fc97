"""`fit`: an analysis as plain data. docs/fitting.md lists the keys."""

from pathlib import Path
from typing import Any

import numpy as np

from nanochat_jax.scaling.fit.analysis import Analysis, analyse
from nanochat_jax.scaling.fit.bootstrap import interval, summarise
from nanochat_jax.scaling.fit.options import FitOptions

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

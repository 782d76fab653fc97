"""A law for data mixtures: the loss against the weights of the data sets, at one size and horizon.

The rival forms are smooth, and all but the last are convex in the weights, so that they have one
optimum and stay sensible far from the runs. Cross-validation chooses among them.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import optimize, stats

from nanochat_jax.errors import UserError
from nanochat_jax.scaling.fit.bootstrap import Samples, Values, interval
from nanochat_jax.scaling.fit.cells import Section, written
from nanochat_jax.scaling.fit.huber import Design, LogSumExp
from nanochat_jax.scaling.fit.regression import Unknown, regress

OFFSET = (
    0.01  # added to a weight under a power, since a set that is absent still costs a finite loss
)
DELTA = 0.01  # of the Huber loss
FOLDS = 5
MOST_DRAWS = 200  # a law of many sets has many unknowns
MOST_UNKNOWNS = 40  # of the forms that have one for each pair of sets
POOR_RANKING = 0.7

FLOOR = Unknown(-12, 1, starts=(-0.3,))
SLOPE = Unknown(-30, 30, starts=(-1.4,))
SHARE = Unknown(-15, 3, starts=(-4,))
POWER = Unknown(0, 3, starts=(0.05,))
RATE = Unknown(0, 100, starts=(3,))

Weights = Float[np.ndarray, "mixtures sets"]
Columns = Float[np.ndarray, "mixtures unknowns"]


class TooFewRuns(UserError):
    """No form can be fitted and checked."""


class Form(NamedTuple):
    """L is a sum of terms, and the log of each is linear in its own unknowns."""

    formula: str
    terms: Callable[[Weights], list[tuple[Columns, list[Unknown]]]]

    def design(self, weights: Weights) -> Design:
        blocks = [columns for columns, _ in self.terms(weights)]
        ends = np.cumsum([block.shape[1] for block in blocks])
        design = np.zeros((len(weights), len(blocks), ends[-1]))
        for term, (block, end) in enumerate(zip(blocks, ends, strict=True)):
            design[:, term, end - block.shape[1] : end] = block
        return design

    def unknowns(self, weights: Weights) -> list[Unknown]:
        return [unknown for _, unknowns in self.terms(weights) for unknown in unknowns]


def _floor(w: Weights) -> tuple[Columns, list[Unknown]]:
    return np.ones((len(w), 1)), [FLOOR]


def _each_set(values: Weights, unknown: Unknown) -> list[tuple[Columns, list[Unknown]]]:
    return [(np.column_stack([np.ones(len(x)), -x]), [SHARE, unknown]) for x in values.T]


def _with_transfer(w: Weights, has_power: bool) -> list[tuple[Columns, list[Unknown]]]:
    """A term for each set, which its own weight lowers most at first, and the others may too."""
    terms = []
    for own, weight in enumerate(w.T):
        columns = w
        unknowns = [Unknown(-60, 3, (-5 if i == own else -2,)) for i in range(w.shape[1])]
        if has_power:
            columns, unknowns = np.column_stack([w, -np.log(weight + OFFSET)]), [*unknowns, POWER]
        terms.append((columns, unknowns))
    return terms


def _products(w: Weights) -> tuple[Columns, list[Unknown]]:
    pairs = list(itertools.combinations_with_replacement(w.T, 2))
    return np.column_stack([a * b for a, b in pairs]), [Unknown(-30, 30, (0,))] * len(pairs)


FORMS = {
    # The usual data mixing law. Alone, it always prefers a single set.
    "exponential": Form("E + exp(t·w)", lambda w: [_floor(w), (w, [SLOPE] * w.shape[1])]),
    "diminishing returns": Form(
        f"E + exp(t·w) / Π (wᵢ + {OFFSET})^sᵢ",
        lambda w: [
            _floor(w),
            (np.hstack([w, -np.log(w + OFFSET)]), [SLOPE] * w.shape[1] + [POWER] * w.shape[1]),
        ],
    ),
    "sum of powers": Form(
        f"E + Σ Aᵢ/(wᵢ + {OFFSET})^sᵢ", lambda w: [_floor(w), *_each_set(np.log(w + OFFSET), POWER)]
    ),
    "sum of exponentials": Form("E + Σ Aᵢ exp(−tᵢwᵢ)", lambda w: [_floor(w), *_each_set(w, RATE)]),
    "transfer": Form("E + Σ exp(tᵢ·w)", lambda w: [_floor(w), *_with_transfer(w, False)]),
    "transfer and powers": Form(
        f"E + Σ exp(tᵢ·w)/(wᵢ + {OFFSET})^sᵢ", lambda w: [_floor(w), *_with_transfer(w, True)]
    ),
    "quadratic": Form("exp(Σ bᵢⱼwᵢwⱼ)", lambda w: [_products(w)]),
}


class Rival(NamedTuple):
    name: str
    held_out: Values  # each run's loss, as predicted without it
    miss: float  # the root mean square, as a share of the loss
    spearman: float


@dataclass(frozen=True)
class MixtureLaw:
    names: list[str]  # of the sets
    weights: Weights
    losses: Values
    rivals: list[Rival]  # the best first
    predict: Callable[[Weights], Float[np.ndarray, "samples mixtures"]]
    best: Float[np.ndarray, "sets"]
    candidates: Weights | None
    warnings: list[str]

    @property
    def recommendation(self) -> dict[str, float]:
        return dict(zip(self.names, self.best.tolist(), strict=True))

    @property
    def predictions(self) -> list[float] | None:
        return None if self.candidates is None else self.predict(self.candidates)[0].tolist()

    def against_uniform(self) -> tuple[Samples, Samples]:
        """Returns the loss of the recommended mixture, and that minus the uniform one's."""
        uniform = np.full_like(self.best, 1 / len(self.best))
        best, other = self.predict(np.array([self.best, uniform])).T
        return best, best - other

    def result(self) -> dict[str, Any]:
        loss, difference = self.against_uniform()
        rivals = [{"form": r.name, "miss": r.miss, "spearman": r.spearman} for r in self.rivals]
        return {
            "form": self.rivals[0].name,
            "loss": float(loss[0]),
            "against_uniform": float(difference[0]),
            "intervals": {"loss": interval(loss), "against_uniform": interval(difference)},
            "rivals": rivals,
        }

    def sections(self) -> list[Section]:
        loss, difference = self.against_uniform()
        best = [["set", "weight", "lowest tried", "highest tried"]]
        for name, weight, tried in zip(self.names, self.best, self.weights.T, strict=True):
            best.append([name, *(f"{share:.3f}" for share in (weight, tried.min(), tried.max()))])
        text = (
            f"At the runs' own size, its loss should be {written(loss, '.4f')}, which is "
            f"{written(difference, '+.4f')} from that of equal weights."
        )
        forms = [["form", "L =", "miss", "Spearman"]]
        for rival in self.rivals:
            figures = [f"{rival.miss:.2%}", f"{rival.spearman:.3f}"]
            forms.append([rival.name, FORMS[rival.name].formula, *figures])
        note = (
            "Each run is predicted by a fit without it (cross-validation). The first form is used."
        )
        sections = [
            Section("mixture", "The recommended mixture", text, best),
            Section("mixture-forms", "The loss against the weights w", note, forms),
        ]
        if self.candidates is not None:
            table = [["candidate", "loss"]]
            for number, samples in enumerate(self.predict(self.candidates).T, 1):
                table.append([str(number), written(samples, ".4f")])
            sections.append(Section("candidates", "The candidates, in their order", "", table))
        return sections


def fit_mixture(
    names: list[str], weights: Weights, losses: Values, candidates: Weights | None, draws: int
) -> MixtureLaw:
    """Fits the loss against weights whose rows add up to 1, and finds the best mixture."""
    _, mixture_of_run = np.unique(weights.round(6), axis=0, return_inverse=True)
    mixtures = mixture_of_run.max() + 1
    folds = mixture_of_run.ravel() % min(mixtures, FOLDS if mixtures > 30 else 2 * FOLDS)
    fewest_visible = mixtures - math.ceil(mixtures / (folds.max() + 1))
    rivals = []
    for name, form in FORMS.items():
        unknowns = len(form.unknowns(weights))
        if unknowns < fewest_visible and unknowns <= max(MOST_UNKNOWNS, 2 * len(names) + 1):
            held_out = np.empty(len(losses))
            for fold in np.unique(folds):
                predict = _fit(form, weights, losses, folds != fold, 0)
                held_out[folds == fold] = predict(weights[folds == fold])[0]
            miss = math.sqrt(np.mean(np.log(held_out / losses) ** 2))
            ranks = (
                np.corrcoef(stats.rankdata([held_out, losses], axis=1))[0, 1]
                if np.ptp(losses)
                else 0
            )
            rivals.append(Rival(name, held_out, miss, float(ranks)))
    if not rivals:
        raise TooFewRuns(
            f"{mixtures} different mixtures are too few for a law of {len(names)} sets. "
            f"Train {4 * len(names)} or more, as `sweep --mixtures` does."
        )
    rivals.sort(key=lambda rival: rival.miss)
    everything = np.ones(len(losses), bool)
    predict = _fit(FORMS[rivals[0].name], weights, losses, everything, min(draws, MOST_DRAWS))
    best = _best_mixture(_fit(FORMS[rivals[0].name], weights, losses, everything, 0), weights)
    warnings = _warnings(names, weights, rivals[0], best, candidates)
    return MixtureLaw(names, weights, losses, rivals, predict, best, candidates, warnings)


def _fit(
    form: Form, weights: Weights, losses: Values, visible: Bool[np.ndarray, "points"], draws: int
) -> Callable[[Weights], Float[np.ndarray, "samples mixtures"]]:
    level = np.log(losses[visible]).mean()
    model = LogSumExp(form.design(weights[visible]))
    fit = regress(model, np.log(losses[visible]) - level, form.unknowns(weights), draws, DELTA)
    return lambda mixtures: np.exp(level + LogSumExp(form.design(mixtures))(fit.thetas))


def _best_mixture(
    predict: Callable[[Weights], Float[np.ndarray, "samples mixtures"]], tried: Weights
) -> Float[np.ndarray, "sets"]:
    """Minimises the loss, with each weight inside the range that was tried."""
    bounds = optimize.Bounds(tried.min(0), tried.max(0))
    searches = [
        optimize.minimize(
            lambda mixture: math.log(predict(mixture[None])[0, 0]),
            start,
            method="SLSQP",
            bounds=bounds,
            constraints=optimize.LinearConstraint(np.ones(len(start)), 1, 1),
            options={"ftol": 1e-12, "maxiter": 300},
        )
        for start in (tried.mean(0), tried[predict(tried)[0].argmin()])
    ]
    best = np.maximum(0, min(searches, key=lambda search: search.fun).x.round(6))
    return best / best.sum()


def _warnings(
    names: list[str],
    tried: Weights,
    winner: Rival,
    best: Float[np.ndarray, "sets"],
    candidates: Weights | None,
) -> list[str]:
    warnings = []
    low, high = tried.min(0), tried.max(0)
    if winner.spearman < POOR_RANKING:
        warnings.append(
            f"The law ranks held-out mixtures poorly, with a Spearman correlation of "
            f"{winner.spearman:.2f}. The weights may matter less than the noise. Add runs or seeds."
        )
    is_pressed = ((best > high - 1e-4) & (high < 0.99)) | ((best < low + 1e-4) & (low > 0.01))
    if pressed := [
        name for name, flag in zip(names, is_pressed & (high > low), strict=True) if flag
    ]:
        warnings.append(
            f"The best weight of {', '.join(pressed)} is at the edge of those that were tried, and "
            "the recommendation stays inside. Add mixtures beyond it."
        )
    others = tried if candidates is None else candidates
    if outside := ((others < low - 0.01) | (others > high + 0.01)).any(1).sum():
        warnings.append(
            f"{outside} of the candidates have a weight outside the range that was tried, so "
            "their losses are extrapolated."
        )
    return warnings

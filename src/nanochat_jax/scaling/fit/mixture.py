"""A law for data mixtures: the loss against the weights of the data sets, at one size and horizon.

The rival forms are smooth. All but the quadratic are convex in the weights, so that they have one
optimum and stay sensible far from the runs. The law is the mean of those that cross-validate best.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import optimize, stats

from nanochat_jax.errors import UserError, require
from nanochat_jax.scaling.fit.backtest import TIE
from nanochat_jax.scaling.fit.bootstrap import Samples, Values, summarise
from nanochat_jax.scaling.fit.cells import Section, written
from nanochat_jax.scaling.fit.huber import Design, LogSumExp
from nanochat_jax.scaling.fit.regression import Unknown, regress

OFFSET = 0.01  # added to a weight under a power, since an absent set's loss is still finite
DELTA = 0.01  # of the Huber loss
FOLDS = 5
MOST_DRAWS = 200  # a law of many sets has many unknowns
MOST_UNKNOWNS = 40  # of the forms that have one for each pair of sets
POOR_RANKING = 0.7
SET_BY_SET, SET_FORM = "set by set", "diminishing returns"
POOLED = 1e-3  # how nearly the loss must be a weighted sum of the sets' own

FLOOR = Unknown(-12, 1, starts=(-0.3,))
SLOPE = Unknown(-30, 30, starts=(-1.4,))
SHARE = Unknown(-15, 3, starts=(-4,))
POWER = Unknown(0, 3, starts=(0.05,))
RATE = Unknown(0, 100, starts=(3,))

Weights = Float[np.ndarray, "mixtures sets"]
Columns = Float[np.ndarray, "mixtures unknowns"]
Visible = Bool[np.ndarray, "points"]
Predictor = Callable[[Weights], Float[np.ndarray, "samples mixtures"]]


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
    miss: float  # on average, as a share of the loss
    spearman: float


@dataclass(frozen=True)
class MixtureLaw:
    names: list[str]  # of the sets
    weights: Weights
    losses: Values
    rivals: list[Rival]  # the best first
    used: list[Rival]  # those that tie with it, whose mean is the law
    predict: Predictor
    best: Float[np.ndarray, "sets"]
    candidates: Weights | None
    warnings: list[str]

    @property
    def recommendation(self) -> dict[str, float]:
        return dict(zip(self.names, self.best.tolist(), strict=True))

    @property
    def predictions(self) -> list[float] | None:
        return None if self.candidates is None else self.predict(self.candidates)[0].tolist()

    @property
    def best_loss(self) -> Samples:
        return self.predict(self.best[None])[:, 0]

    @property
    def against_uniform(self) -> Samples | None:
        """The best loss minus that of equal weights, if those are within what was tried."""
        uniform = np.full((1, len(self.best)), 1 / len(self.best))
        if _outside(uniform, self.weights):
            return None
        return self.best_loss - self.predict(uniform)[:, 0]

    def result(self) -> dict[str, Any]:
        rivals = [{"form": r.name, "miss": r.miss, "spearman": r.spearman} for r in self.rivals]
        estimates = summarise(loss=self.best_loss, against_uniform=self.against_uniform)
        return estimates | {"forms": [rival.name for rival in self.used], "rivals": rivals}

    def sections(self) -> list[Section]:
        best = [["set", "weight", "lowest tried", "highest tried"]]
        for name, weight, tried in zip(self.names, self.best, self.weights.T, strict=True):
            best.append([name, *(f"{share:.3f}" for share in (weight, tried.min(), tried.max()))])
        text = f"At the runs' own size, its loss should be {written(self.best_loss, '.4f')}."
        if (difference := self.against_uniform) is not None:
            text += f" That is {written(difference, '+.4f')} from the loss of equal weights."
        forms = [["form", "L =", "miss", "Spearman", ""]]
        for place, rival in enumerate(self.rivals):
            mark = "used" if place < len(self.used) else ""
            figures = [f"{rival.miss:.2%}", f"{rival.spearman:.3f}", mark]
            form = FORMS.get(rival.name)
            formula = form.formula if form else f"Σ each set's own law of {SET_FORM}"
            forms.append([rival.name, formula, *figures])
        note = "The misses are by cross-validation. The law is the mean of the forms that are used."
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
    names: list[str],
    weights: Weights,
    losses: Values,
    by_set: list[Values],
    candidates: Weights | None,
    draws: int,
) -> MixtureLaw:
    """Fits the loss against weights whose rows add up to 1, and finds the best mixture.

    `by_set` has the loss on each set's own text, if the table has that.
    """
    if candidates is not None:
        for name, tried, asked in zip(names, weights.T, candidates.T, strict=True):
            require(
                tried.any() or not asked.any(),
                f"No run trained on {name}, so a candidate that does can't be predicted. "
                "Add such runs, or leave those candidates out.",
            )
    _, mixture_of_run = np.unique(weights.round(6), axis=0, return_inverse=True)
    mixtures = mixture_of_run.max() + 1
    folds = mixture_of_run.ravel() % min(mixtures, FOLDS if mixtures > 30 else 2 * FOLDS)
    fewest_visible = mixtures - math.ceil(mixtures / (folds.max() + 1))
    most_unknowns = min(fewest_visible - 1, max(MOST_UNKNOWNS, 2 * len(names) + 1))
    fitters: dict[str, Callable[[Visible, int], Predictor]] = {
        name: functools.partial(_fit, form, weights, losses)
        for name, form in FORMS.items()
        if len(form.unknowns(weights)) <= most_unknowns
    }
    if SET_FORM in fitters and (parts := _parts_of(losses, by_set)):
        fitters[SET_BY_SET] = functools.partial(_fit_parts, weights, parts)
    rivals = []
    for name, fit in fitters.items():
        held_out = np.empty(len(losses))
        for fold in np.unique(folds):
            held_out[folds == fold] = fit(folds != fold, 0)(weights[folds == fold])[0]
        ranks = stats.rankdata([held_out, losses], axis=1)
        spearman = float(np.corrcoef(ranks)[0, 1]) if np.ptp(ranks, axis=1).all() else 0.0
        rivals.append(Rival(name, held_out, float(np.mean(abs(held_out / losses - 1))), spearman))
    if not rivals:
        raise TooFewRuns(
            f"A law of {len(names)} sets takes more different mixtures than {mixtures}. "
            f"Train {4 * len(names)} or more, as `sweep --mixtures` does."
        )
    rivals.sort(key=lambda rival: rival.miss)
    used = [rival for rival in rivals if rival.miss <= TIE * rivals[0].miss]

    def mean_of_used(draws: int) -> Predictor:
        """Forms that predict alike may still have optima far apart. Their mean is the safer law."""
        laws = [fitters[rival.name](np.ones(len(losses), bool), draws) for rival in used]
        return lambda mixtures: np.mean([law(mixtures) for law in laws], axis=0)

    predict, best = mean_of_used(min(draws, MOST_DRAWS)), _best_mixture(mean_of_used(0), weights)
    warnings = _warnings(names, weights, rivals[0], best, candidates)
    return MixtureLaw(names, weights, losses, rivals, used, predict, best, candidates, warnings)


def _parts_of(losses: Values, by_set: list[Values]) -> list[Values]:
    """Returns each set's part of the loss, if that is a weighted sum of several sets' own."""
    if not by_set or not (np.array(by_set) > 0).all():
        return []
    shares, residual = optimize.nnls(np.transpose(by_set), losses)
    parts = [share * own for share, own in zip(shares, by_set, strict=True) if share > 1e-6]
    return parts if len(parts) > 1 and residual < POOLED * np.linalg.norm(losses) else []


def _fit_parts(weights: Weights, parts: list[Values], visible: Visible, draws: int) -> Predictor:
    """A small set's steep loss near a weight of 0 shows in its own part, and hardly in the sum."""
    laws = [_fit(FORMS[SET_FORM], weights, part, visible, draws) for part in parts]
    return lambda mixtures: np.sum([law(mixtures) for law in laws], axis=0)


def _fit(form: Form, weights: Weights, losses: Values, visible: Visible, draws: int) -> Predictor:
    level = np.log(losses[visible]).mean()
    model = LogSumExp(form.design(weights[visible]))
    fit = regress(model, np.log(losses[visible]) - level, form.unknowns(weights), draws, DELTA)
    return lambda mixtures: np.exp(level + LogSumExp(form.design(mixtures))(fit.thetas))


def _best_mixture(predict: Predictor, tried: Weights) -> Float[np.ndarray, "sets"]:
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
    if untried := [name for name, most in zip(names, high, strict=True) if not most]:
        warnings.append(f"No run trained on {', '.join(untried)}, so the law says nothing of that.")
    if candidates is not None and (outside := _outside(candidates, tried)):
        warnings.append(
            f"{outside} of the candidates have a weight outside the range that was tried, so "
            "their losses are extrapolated."
        )
    return warnings


def _outside(mixtures: Weights, tried: Weights) -> int:
    """Counts the mixtures that have some weight outside the range that was tried."""
    is_outside = (mixtures < tried.min(0) - 0.01) | (mixtures > tried.max(0) + 0.01)
    return int(is_outside.any(1).sum())

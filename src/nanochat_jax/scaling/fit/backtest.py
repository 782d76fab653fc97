"""Chooses among rival forms of a law by a back-test, and says how far off the winner may be.

A back-test hides the largest runs, fits each form to the rest, and compares its predictions with
what was hidden. A bootstrap knows only noise. The interval here adds the error of a wrong form: the
winner's misses carried to the target's distance, and the disagreement of the forms that did well.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from nanochat_jax.scaling.fit.bootstrap import Samples, Values

HIDDEN_SHARES = (0.15, 0.35, 0.5)  # of the runs' span, in each round
SAME_SCALE = 0.01  # of that span. The runs of one budget are hidden together
FEWEST_VISIBLE = 6
TIE = 1.5  # a form that misses by up to this many times the best can't be told from it
EXACT = 1e-5  # a smaller miss is rounding
# These were set on planted laws and published runs: see planted_laws.py in benchmarks.
DRIFT_SHARE = 0.5  # the misses hold noise too, which the bootstrap has already
UNSEEN_SHARE = 0.04  # of the predicted change, for a bend that begins beyond the runs
UNTESTED_SHARE = 0.12  # the same, where there are too few runs for a back-test

Inputs = Float[np.ndarray, "variables #samples points"]
Predictor = Callable[[Inputs], Float[np.ndarray, "samples points"]]
# Fits a form to the runs that are marked, with so many draws. None: they are too few for it.
Fitter = Callable[[Bool[np.ndarray, "points"], int], Predictor | None]


class Evidence(NamedTuple):
    """The runs that the forms compete on."""

    inputs: Inputs
    measured: Values
    scale: Values  # how large each run is. Distances are differences in it
    likeness: Values  # to the target, from 0 to 1. A run's miss counts by that much


class Miss(NamedTuple):
    distance: float
    bias: float  # the mean of predicted minus measured
    size: float  # between the size of that mean and the mean of the sizes, which has more noise


@dataclass(frozen=True)
class Rival:
    name: str
    predict: Predictor  # fitted to all the runs
    estimate: float  # at the target
    misses: list[Miss]  # in each round of the back-test that had enough runs for it
    drift: float | None  # its miss for each unit of distance. None: it took no round


@dataclass(frozen=True)
class Verdict:
    winner: Rival
    rivals: list[Rival]  # from the best back-test to the worst
    contenders: list[Rival]  # those that tie with the best
    samples: Samples

    @property
    def disagreement(self) -> float:
        """The gap between the contenders' highest and lowest estimate."""
        return float(np.ptp([rival.estimate for rival in self.contenders]))


def contest(
    fitters: Mapping[str, Fitter],
    runs: Evidence,
    target: Inputs,
    distance: float,
    least_drift: float,
    draws: int,
) -> Verdict | None:
    """Returns the best form's estimate for one target, or None if the runs are too few for any.

    The order of `fitters` decides where a back-test can't: the first is trusted most.
    `least_drift` is the error for each unit of distance that even a perfect back-test leaves.
    """
    everything = np.ones(len(runs.measured), bool)
    fitted = {name: fit(everything, 0) for name, fit in fitters.items()}
    predictors = {name: predict for name, predict in fitted.items() if predict}
    if not predictors:
        return None
    rounds = _back_test({name: fitters[name] for name in predictors}, runs)
    rivals = []
    for name, predict in predictors.items():
        misses = [by_form[name] for by_form in rounds if name in by_form]
        estimate = float(predict(target[:, :1])[0, 0])
        rivals.append(Rival(name, predict, estimate, misses, _drift(name, rounds)))
    rivals.sort(key=lambda rival: rival.drift or math.inf)

    best = rivals[0].drift
    if best:
        trust = np.array([(best / (rival.drift or math.inf)) ** 2 for rival in rivals])
        contenders = [rival for rival in rivals if (rival.drift or math.inf) <= TIE * best]
        # Among those, the one nearest to all the others is the least likely to be far off.
        consensus = np.average([rival.estimate for rival in rivals], weights=trust)
        winner = min(contenders, key=lambda rival: abs(rival.estimate - consensus))
    else:
        trust, contenders, winner = np.ones(len(rivals)), rivals, rivals[0]

    bootstrapped = fitters[winner.name](everything, draws)
    assert bootstrapped
    samples = bootstrapped(target)[:, 0]
    gaps = np.array([rival.estimate - winner.estimate for rival in rivals])
    change = max(0, runs.measured.min() - winner.estimate)
    errors = [
        _scatter(winner, runs),
        DRIFT_SHARE * (winner.drift or 0) * distance,
        math.sqrt(np.average(gaps**2, weights=trust)),
        (UNSEEN_SHARE if best else UNTESTED_SHARE) * change,
        least_drift * distance,
    ]
    noise = np.random.default_rng(1).standard_normal(len(samples) - 1)
    samples[1:] += math.hypot(*errors) * noise
    return Verdict(winner, rivals, contenders, samples)


def _back_test(fitters: dict[str, Fitter], runs: Evidence) -> list[dict[str, Miss]]:
    """Returns the rounds, each with the miss of every form that its runs are enough for."""
    rounds = []
    counts_tried, span = set(), np.ptp(runs.scale)
    for share in HIDDEN_SHARES:
        least_hidden = runs.scale[runs.scale >= runs.scale.max() - share * span].min()
        visible = runs.scale < least_hidden - SAME_SCALE * span
        if visible.sum() in counts_tried or visible.sum() < FEWEST_VISIBLE:
            continue
        counts_tried.add(visible.sum())
        distances = runs.scale[~visible] - runs.scale[visible].max()
        weights = runs.likeness[~visible] * distances
        misses = {}
        for name, fit in fitters.items():
            if predict := fit(visible, 0):
                errors = predict(runs.inputs[..., ~visible])[0] - runs.measured[~visible]
                distance, bias, size = np.average([distances, errors, abs(errors)], 1, weights)
                misses[name] = Miss(distance, bias, (abs(bias) + size) / 2)
        if misses:
            rounds.append(misses)
    return rounds


def _drift(name: str, rounds: list[dict[str, Miss]]) -> float | None:
    """In a later round whose runs are too few for it, a form gets the median miss of the others."""
    if not rounds or name not in rounds[0]:
        return None
    misses = [by_form.get(name) or np.median(list(by_form.values()), axis=0) for by_form in rounds]
    distance, _, size = np.array(misses).sum(0)
    return max(EXACT, float(size / distance))


def _scatter(rival: Rival, runs: Evidence) -> float:
    """Returns the standard deviation of one run like the target about the law."""
    residuals = rival.predict(runs.inputs)[0] - runs.measured
    weights = runs.likeness * (runs.scale >= np.median(runs.scale))
    return math.sqrt(math.pi / 2) * float(np.average(abs(residuals), weights=weights))

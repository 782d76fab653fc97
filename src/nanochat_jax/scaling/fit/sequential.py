"""The statistics of `compare`: the best learning rate, a verdict and a speed-up.

`compare` looks at its runs after every pair of seeds, and stops when the answer is clear. An
ordinary 95% interval would then call one idle idea in four better or worse. So it takes repeated
confidence intervals (Jennison and Turnbull 1989): each is so much wider that all of them together
hold the truth 95% of the time, however early or late the looking ends.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.interpolate import make_interp_spline

from nanochat_jax.config import round_up
from nanochat_jax.config.commands import FEWEST_SEEDS
from nanochat_jax.scaling.fit.ablation import mean_and_interval

Verdict = Literal["better", "worse", "same", "undecided", "invalid"]

# Pocock's constant level, for looks at up to MOST_SEEDS pairs. The tests simulate it.
CONFIDENCE_OF_A_LOOK = 0.9945
FIRST_RATES = (-1, 0, 1)  # as powers of 2, of the recipe's learning rates
FURTHEST_RATE = 4


Pair = tuple[float, float]  # the baseline's loss and the idea's, at one seed
Run = tuple[int, int, float]  # its side (1 is the idea), its pair's number, and its rate


class Evidence(NamedTuple):
    verdict: Verdict
    difference: float  # the idea's loss minus the baseline's
    interval: list[float] | None
    noise: float | None  # the standard deviation of a run's loss over the seeds


def judge(baseline: Sequence[float], idea: Sequence[float]) -> Evidence:
    """Judges losses that are paired by seed. "same" means: within a change of seed."""
    difference, interval = mean_and_interval(np.subtract(idea, baseline), CONFIDENCE_OF_A_LOOK)
    if interval is None or len(baseline) < FEWEST_SEEDS:  # two differences can agree by luck
        return Evidence("undecided", difference, None, None)
    noise = float(np.std(baseline, ddof=1))
    low, high = interval
    verdict: Verdict = "undecided"
    if high < 0:
        verdict = "better"
    elif low > 0:
        verdict = "worse"
    elif -noise <= low and high <= noise:
        verdict = "same"
    return Evidence(verdict, difference, interval, noise)


def add_pairs(
    train: Callable[[list[Run]], list[float]],
    rates: list[float],
    most: int,
    at_once: int = 1,
    say: Callable[[str], None] = lambda _: None,
) -> tuple[list[Pair], list[float]]:
    """Adds pairs until the verdict is clear, or a run diverges. Returns them, and the sides' rates.

    `train` gives each run's loss, and is asked for the same runs again. An unlucky search could
    pass for an effect. So a side that is about to lose also tries the other's rate, and takes it
    if it does better there.
    """
    rates, count = list(rates), 1
    while True:
        trained = min(most, round_up(count, at_once))
        losses = train([(side, pair, rates[side]) for pair in range(trained) for side in (0, 1)])
        pairs = list(zip(losses[::2], losses[1::2], strict=True))[:count]
        is_stable = np.isfinite(pairs[-1])
        if is_stable.all():
            verdict, difference, _, _ = judge(*zip(*pairs, strict=True))
            say(f"At pair {count} the difference is {difference:+.4f} bits per byte: {verdict}.")
            loser = {"better": 0, "worse": 1}.get(verdict)
        else:
            loser = int(is_stable[0])
        if loser is not None and rates[0] != rates[1]:
            say(f"Trying the {('baseline', 'idea')[loser]} at the other side's learning rate.")
            retried = train([(loser, pair, rates[1 - loser]) for pair in range(count)])
            if sum(retried) < sum(pair[loser] for pair in pairs):
                rates[loser] = rates[1 - loser]
                continue
        if not is_stable.all() or verdict != "undecided" or count == most:
            return pairs, rates
        count += 1


def tuning_seeds(budget: int) -> int:
    """Many pairs would detect the luck of a search on one seed, and take it for an effect."""
    return math.ceil((budget / 12) ** 2)


def rates_to_try(losses: Mapping[int, float]) -> list[int]:
    """Grows the search until its best rate lies inside. A run that diverged has infinite loss."""
    if not losses:
        return list(FIRST_RATES)
    best = min(sorted(losses), key=losses.__getitem__)
    if math.isfinite(losses[best]) and len(set(losses.values())) == 1:
        return []  # the rate changes nothing
    neighbours = (best - 1, best + 1) if math.isfinite(losses[best]) else (best - 1,)
    return [rate for rate in neighbours if rate not in losses and abs(rate) <= FURTHEST_RATE]


def best_rate(losses: Mapping[int, float]) -> float:
    """Returns the lowest point of a parabola through the best three, to a quarter of a step.

    The best run's own rate would be a draw between two near ones, which could pass for an effect.
    """
    best = min(sorted(losses, key=abs), key=losses.__getitem__)
    below, here, above = (losses.get(best + step, math.inf) for step in (-1, 0, 1))
    if math.isinf(above) and best + 1 in losses:  # keep away from where it diverges
        return best - 0.5
    bend = below - 2 * here + above
    if not 0 < bend < math.inf:
        return best
    return round(4 * (best + (below - above) / (2 * bend))) / 4


def speedup(
    evidence: Evidence, curves: Sequence[Mapping[float, float]]
) -> tuple[float | None, list[float] | None]:
    """Returns how many times the compute the baseline needs for the idea's loss, and an interval.

    Each curve has one seed's losses of the baseline, by their multiple of the compute. The interval
    takes the ends of the difference's, each by the curve that puts it furthest out.
    """
    if not curves or not all(map(_falls, curves)):
        return None, None
    mean = {scale: float(np.mean([curve[scale] for curve in curves])) for scale in curves[0]}
    value = _compute_for(evidence.difference, mean)
    if evidence.interval is None:
        return value, None
    ends = [_compute_for(end, curve) for end in evidence.interval for curve in curves]
    return value, [min(ends), max(ends)]


def _falls(curve: Mapping[float, float]) -> bool:
    losses = np.array([curve[scale] for scale in sorted(curve)])
    return len(losses) > 1 and bool(np.isfinite(losses).all() and (np.diff(losses) < 0).all())


def _compute_for(difference: float, curve: Mapping[float, float]) -> float:
    """Reads the curve in log-log, and goes on straight beyond its ends."""
    scales = sorted(curve)
    log_losses = np.log([curve[scale] for scale in scales])
    wanted = math.log(max(curve[1] + difference, 1e-9))
    log_scale = make_interp_spline(-log_losses, np.log(scales), k=1)(-wanted)
    return float(np.exp(np.clip(log_scale, -20, 20)))

"""The rule of `compare`, on simulated runs: the search for a rate, then pairs until it is clear."""

import math
from collections import Counter

import numpy as np
import pytest

from nanochat_jax.config.commands import MOST_SEEDS, CompareOptions
from nanochat_jax.scaling.fit.sequential import (
    Evidence,
    best_rate,
    judge,
    rates_to_try,
    speedup,
    tuning_seeds,
)


def search(loss_at):
    losses = {}
    while rates := rates_to_try(losses):
        losses |= {rate: loss_at(rate) for rate in rates}
    return losses


def verdicts(gain, budget, bend, count):
    """The seed noise is 1, and pairing removes none. Twice the best rate costs `bend`."""
    rng, found = np.random.default_rng(0), Counter()
    for _ in range(count):
        best, sides = rng.uniform(-1, 1), []
        for mean in (0, -gain):
            noise = tuning_seeds(budget) ** -0.5
            losses = search(lambda r, b=best, s=noise: bend * (r - b) ** 2 + rng.normal(0, s))
            rate = best_rate(losses)
            sides.append(mean + bend * (rate - best) ** 2 + rng.normal(size=budget))
        looks = (judge(sides[0][:n], sides[1][:n]).verdict for n in range(2, budget + 1))
        found[next((verdict for verdict in looks if verdict != "undecided"), "undecided")] += 1
    return {verdict: found[verdict] / count for verdict in ("better", "worse", "same", "undecided")}


@pytest.mark.parametrize(("budget", "bend"), [(12, 0.3), (12, 1), (12, 5), (MOST_SEEDS, 1)])
def test_an_idle_idea_is_rarely_called_better_or_worse(budget, bend):
    shares = verdicts(0, budget, bend, 2000)
    assert 0.01 < shares["better"] + shares["worse"] <= 0.05


@pytest.mark.parametrize("bend", [0.3, 1, 5])
def test_a_gain_of_twice_the_seed_noise_is_found(bend):
    assert verdicts(2, CompareOptions.seeds, bend, 1000)["better"] >= 0.8


def test_equal_runs_are_the_same_after_two_pairs():
    assert [judge(runs, runs).verdict for runs in ([1.0], [1.0, 1.1])] == ["undecided", "same"]


def test_the_search_grows_until_its_best_is_inside():
    losses = search(lambda rate: (rate - 2.3) ** 2)
    assert sorted(losses) == [-1, 0, 1, 2, 3] and best_rate(losses) == 2.25
    assert best_rate(search(lambda rate: -rate if rate < -1 else math.inf)) == -2.5
    assert sorted(search(lambda _: math.inf)) == [-4, -3, -2, -1, 0, 1]


def test_the_speedup_of_a_power_law():
    curve = {scale: scale**-0.2 for scale in (0.5, 1, 2)}
    gains = [factor**-0.2 - 1 for factor in (3, 1.5, 1.2)]
    value, ends = speedup(Evidence("better", gains[1], gains[::2], 0), [curve, curve])
    assert [value, *ends] == pytest.approx([1.5, 1.2, 3])
    assert speedup(Evidence("better", -0.1, None, 0), [{1: 1.0, 2: 1.0}]) == (None, None)

"""The rule of `compare`, on simulated runs: the search for a rate, then pairs until it is clear."""

import functools
import math
from collections import Counter

import numpy as np
import pytest

from nanochat_jax.config.commands import FEWEST_SEEDS, MOST_SEEDS, CompareOptions
from nanochat_jax.scaling.fit.sequential import (
    Evidence,
    add_pairs,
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


def verdicts(gain, budget, bend, count, blow_ups=0.0):
    """The seed noise is 1, and pairing removes none. Twice the best rate costs `bend`.

    A share `blow_ups` of the search's runs end far too high, which misleads it.
    """
    rng, found = np.random.default_rng(0), Counter()
    for _ in range(count):
        best, noise = rng.uniform(-1, 1), tuning_seeds(budget) ** -0.5

        def tried(rate, best=best, noise=noise):
            return bend * (rate - best) ** 2 + rng.normal(0, noise) + 30 * (rng.random() < blow_ups)

        @functools.cache
        def loss(side, pair, rate, best=best):
            return bend * (rate - best) ** 2 - side * gain + rng.normal()

        rates = [best_rate(search(tried)) for _ in range(2)]
        pairs, _ = add_pairs(lambda runs: [loss(*run) for run in runs], rates, budget)
        found[judge(*zip(*pairs, strict=True)).verdict] += 1
    return {verdict: found[verdict] / count for verdict in ("better", "worse", "same", "undecided")}


@pytest.mark.parametrize(("budget", "bend"), [(12, 0.3), (12, 1), (12, 5), (MOST_SEEDS, 1)])
def test_an_idle_idea_is_rarely_called_better_or_worse(budget, bend):
    shares = verdicts(0, budget, bend, 2000)
    assert 0 < shares["better"] + shares["worse"] <= 0.05


def test_the_looks_of_the_largest_budget_use_up_nearly_all_of_the_five_percent():
    """That is the worst case: at equal rates, no loser gets a second chance."""
    draws = np.random.default_rng(0).normal(size=(50_000, MOST_SEEDS))
    is_false = np.zeros(len(draws), bool)
    for n in range(FEWEST_SEEDS, MOST_SEEDS + 1):
        # The interval's reach for a standard deviation of 1 is the same for any runs.
        runs = draws[0, :n] / draws[0, :n].std(ddof=1)
        evidence = judge(np.zeros(n), runs)
        reach = evidence.interval[1] - evidence.difference
        is_false |= np.abs(draws[:, :n].mean(1)) > reach * draws[:, :n].std(1, ddof=1)
    assert 0.04 < is_false.mean() <= 0.05


@pytest.mark.parametrize("bend", [0.3, 1, 5])
def test_a_gain_of_twice_the_seed_noise_is_found(bend):
    assert verdicts(2, CompareOptions.seeds, bend, 1000)["better"] >= 0.8


def test_a_search_that_was_misled_does_not_pass_for_an_effect():
    shares = verdicts(0, 12, 5, 1000, blow_ups=0.2)
    assert shares["better"] + shares["worse"] <= 0.05


def test_an_idea_that_diverges_at_its_own_rate_gets_the_baselines():
    def train(runs):
        return [math.inf if rate > 0 else 2 - side + pair / 100 for side, pair, rate in runs]

    pairs, rates = add_pairs(train, [0, 1], 12)
    assert rates == [0, 0] and judge(*zip(*pairs, strict=True)).verdict == "better"
    assert add_pairs(train, [1, 1], 12) == ([(math.inf, math.inf)], [1, 1])


def test_equal_runs_are_the_same_after_three_pairs():
    runs = [1.0, 1.1, 1.2]
    assert [judge(runs[:n], runs[:n]).verdict for n in (1, 2, 3)] == ["undecided"] * 2 + ["same"]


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

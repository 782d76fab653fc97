"""The RL loss against NumPy, in float64 and with its gradient derived by hand."""

import functools

import jax
import numpy as np
import pytest
from helpers import log_softmax, plan_of, random_params

from nanochat_jax.config import GrpoConfig, ModelConfig
from nanochat_jax.config.settings import rl_preset
from nanochat_jax.evals.chat import pass_at
from nanochat_jax.model.kernels import PLAIN
from nanochat_jax.model.params import bind
from nanochat_jax.training.grpo import grpo_loss
from nanochat_jax.training.rollouts import Rollouts, group_advantages, score_rows
from nanochat_jax.training.step import loss_and_grads

CONFIG = ModelConfig(depth=3, width=16, heads=2, context=12).resolve(20)
PARAMS = random_params(CONFIG)
RNG = np.random.default_rng(0)
INPUTS, TOKENS = RNG.integers(0, 20, (2, 6, 12))
COUNTS = RNG.random((6, 12)) < np.linspace(0.2, 0.9, 6)[:, None]
TARGETS = np.where(COUNTS, TOKENS, -1)
ADVANTAGES = np.array([1.5, -0.5, -1.0, 0.0, 0.7, -0.7])


@jax.jit
def logits_and_pull_back(cotangent):
    def logits_of(params):
        model = bind(CONFIG, params)
        return model.logits(model(INPUTS)[0])

    logits, pull_back = jax.vjp(logits_of, PARAMS)
    return logits, pull_back(cotangent)[0]


def policy(temperature):
    logits = np.float64(logits_and_pull_back(np.zeros((6, 12, 20), "f"))[0])
    everything = log_softmax(logits / temperature)
    return everything, np.take_along_axis(everything, TOKENS[..., None], 2)[..., 0]


def assert_matches(grpo, temperature, sampled, reference, value, slopes):
    """`slopes` are the derivatives by each target's log-probability."""
    batch = Rollouts(INPUTS, TARGETS, ADVANTAGES, sampled, reference)
    measure = jax.jit(loss_and_grads, static_argnums=(0, 1))
    loss = functools.partial(grpo_loss, grpo, temperature)
    tallies, grads = measure(plan_of(CONFIG, 2), loss, PARAMS, {}, batch)
    by_logit = slopes[..., None] * (np.eye(20)[TOKENS] - np.exp(policy(temperature)[0]))
    expected = logits_and_pull_back(np.float32(by_logit / temperature))[1]
    assert float(tallies["loss"]) == pytest.approx(value, abs=1e-5)
    for name, grad in grads.items():
        assert np.linalg.norm(grad - expected[name]) < 1e-4 * np.linalg.norm(expected[name]), name
    return tallies


def test_grpo_proper():
    _, logprobs = policy(0.7)
    sampled, reference = logprobs + np.random.default_rng(1).normal(0, 0.3, (2, 6, 12))
    total, slopes, clipped = 0.0, np.zeros((6, 12)), []
    for row, column in zip(*np.nonzero(COUNTS), strict=True):
        at, advantage = (row, column), ADVANTAGES[row]
        ratio, back = np.exp(logprobs[at] - sampled[at]), np.exp(reference[at] - logprobs[at])
        total -= min(ratio * advantage, min(max(ratio, 0.8), 1.2) * advantage)
        total += 0.1 * (back - np.log(back) - 1)
        is_held = (advantage > 0 and ratio > 1.2) or (advantage < 0 and ratio < 0.8)
        slopes[at] = (0 if is_held else -ratio * advantage) + 0.1 * (1 - back)
        clipped += [np.sign(advantage)] * int(is_held)
    assert set(clipped) == {-1, 1}
    count, grpo = COUNTS.sum(), GrpoConfig(kl=0.1)
    tallies = assert_matches(grpo, 0.7, sampled, reference, total / count, slopes / count)
    assert float(tallies["clipped"]) == pytest.approx(len(clipped) / count)


def test_upstreams_form_has_the_gradient_of_reinforce():
    _, logprobs = policy(1.0)
    slopes = -ADVANTAGES[:, None] * COUNTS / COUNTS.sum()
    assert_matches(rl_preset("nanochat").grpo, 1.0, logprobs, logprobs - 1, slopes.sum(), slopes)


def test_log_probabilities_and_entropy():
    everything, logprobs = policy(0.7)
    found = score_rows(CONFIG, PLAIN, 0.7, PARAMS, (INPUTS[None], TARGETS[None]))
    np.testing.assert_allclose(found[0][0], logprobs * COUNTS, atol=1e-5)
    np.testing.assert_allclose(found[1][0], -(np.exp(everything) * everything).sum(2), atol=1e-5)


def test_advantages_are_relative_to_the_group_and_zero_where_all_are_equal():
    rewards = np.array([[1, 0, 0], [0.1, 0.1, 0.1], [0, 0, 0]])
    np.testing.assert_allclose(group_advantages(rewards, False)[0], [2 / 3, -1 / 3, -1 / 3])
    np.testing.assert_allclose(
        group_advantages(rewards, True)[0], np.array([2, -1, -1]) / np.sqrt(2)
    )
    assert (
        not group_advantages(rewards, True)[1:].any()
        and not group_advantages(rewards, False)[1:].any()
    )


def test_pass_at_k():
    rewards = np.array([[1, 0, 0.9, 0], [0, 0, 0, 0], [1, 2, 1, 0]])
    assert pass_at(1, rewards).tolist() == [0.25, 0, 0.75]
    assert pass_at(2, rewards).tolist() == [0.5, 0, 1]

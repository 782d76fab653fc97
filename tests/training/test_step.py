from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from helpers import plan_of, random_params

from nanochat_jax.config import ModelConfig, TrainConfig
from nanochat_jax.data.packing import NO_TARGET, Batch
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.objective import next_token_loss
from nanochat_jax.training import parallel
from nanochat_jax.training.optim import build_optimizer
from nanochat_jax.training.plan import TrainState
from nanochat_jax.training.recipe import pretraining_schedule
from nanochat_jax.training.step import loss_and_grads, make_step

CONFIG = ModelConfig(depth=1, width=16, heads=2, context=100).resolve(50)
TWO_ROWS = plan_of(CONFIG, 2)


@jax.jit(static_argnums=0)
def measure(plan, batch):
    return loss_and_grads(plan, next_token_loss, random_params(CONFIG), {}, batch)


def rows_with(*target_counts):
    inputs, targets = np.random.default_rng(0).integers(0, 50, (2, 3, 100))[:, : len(target_counts)]
    return inputs, np.where(np.arange(100) < np.c_[list(target_counts)], targets, NO_TARGET)


@pytest.mark.parametrize("counts", [(1, 100), (1, 100, 0)], ids=["1 and 100", "and one of padding"])
def test_micro_batches_give_the_gradient_of_one_batch_of_101(counts):
    whole = measure(TWO_ROWS, Batch(*rows_with(1, 100)))
    split = measure(plan_of(CONFIG, 1), Batch(*rows_with(*counts)))
    assert whole[0]["targets"] == split[0]["targets"] == 101
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), whole, split)


def test_a_gpus_remat_changes_no_gradient_with_some_weights_frozen():
    weights, batch = random_params(CONFIG), Batch(*rows_with(50, 100))
    frozen = {name: weights[name] for name in weights if ".mlp." in name}
    trained = {name: weights[name] for name in weights if name not in frozen}
    plan = plan_of(CONFIG, 2, Compute(platform="gpu"), remat=True)
    _, grads = jax.jit(lambda: loss_and_grads(plan, next_token_loss, trained, frozen, batch))()
    _, expected = measure(TWO_ROWS, batch)
    assert frozen and grads.keys() == trained.keys()
    for name, grad in grads.items():
        np.testing.assert_allclose(grad, expected[name], atol=1e-5, err_msg=name)


def test_rounding_a_gpus_matrices_once_changes_no_gradient(monkeypatch):
    weights, batch = random_params(CONFIG), Batch(*rows_with(50, 100))
    plan = plan_of(CONFIG, 1, Compute("bfloat16", "gpu"))

    def gradients():
        return jax.jit(lambda w: loss_and_grads(plan, next_token_loss, w, {}, batch)[1])(weights)

    grads = gradients()
    monkeypatch.setattr(parallel, "_with_matrices_rounded", lambda _, shards: shards)
    for name, expected in gradients().items():
        assert grads[name].dtype == "float32"
        assert np.linalg.norm(grads[name] - expected) < 0.02 * np.linalg.norm(expected), name


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step_without_targets_leaves_finite_weights_and_consumes_the_old_ones(dtype):
    plan, params = plan_of(CONFIG, 1, Compute(dtype)), random_params(CONFIG)
    step = make_step(plan, next_token_loss)
    old = TrainState(params, jax.jit(plan.optimizer.init)(params))
    schedule = pretraining_schedule(CONFIG, TrainConfig(steps=5)).at(0)
    new, metrics = step(old, Batch(*rows_with(0)), schedule, {})
    assert (metrics["loss"], metrics["grad_norm"], metrics["targets"]) == (0, 0, 0)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(new))
    assert {leaf.dtype.name for leaf in new.params.values()} == {"float32"}
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(old))


def test_the_baseline_is_plain_adamw():
    recipe = pretraining_schedule(CONFIG, TrainConfig(steps=5, optimizer="adamw"))
    recipe, params = replace(recipe, scalars_wait=False), random_params(CONFIG)
    in_layers = {name: name.startswith("blocks") for name in params}
    theirs = optax.adamw(0.003, 0.9, 0.95, 1e-10, weight_decay=0.1, mask=in_layers)
    ours = build_optimizer("adamw", "float32")
    our_state, their_state = ours.init(params), theirs.init(params)
    for seed in (1, 2, 3):
        grads = random_params(CONFIG, seed)
        actual, our_state = jax.jit(ours.update)(grads, our_state, params, **recipe.at(0))
        expected, their_state = jax.jit(theirs.update)(grads, their_state, params)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-8), actual, expected)

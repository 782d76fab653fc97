"""We compute what upstream nanochat computes."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import plan_of, relative_error
from reference import CASE, CONFIG, DIAL, FORWARD, TRAINING, ours, schedule, weights

from nanochat_jax.config import ModelConfig, TrainConfig
from nanochat_jax.data.packing import Batch
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.model.objective import next_token_loss
from nanochat_jax.model.params import bind, param_shapes, parameter_counts, scaling_parameters
from nanochat_jax.training.plan import TrainState
from nanochat_jax.training.recipe import pretraining_schedule
from nanochat_jax.training.step import loss_and_grads, make_step


def upstream_counts(config):
    counts = parameter_counts(config)
    return {
        "wte": counts["embedding"],
        "value_embeds": counts["value_tables"],
        "lm_head": counts["head"],
        "transformer_matrices": counts["matrices"],
        "scalars": counts["resid_scales"] + counts["x0_scales"] + counts["smear_backout"],
        "total": counts.total(),
    }


def test_shapes_counts_and_flops():
    shapes = {name: shape.shape for name, shape in param_shapes(CONFIG).items()}
    assert shapes == {name: weight.shape for name, weight in weights().items()}
    assert upstream_counts(CONFIG) == CASE["parameters"]
    assert flops_per_token(CONFIG) == CASE["flops_per_token"]
    assert [CONFIG.window(layer) for layer in range(4)] == CASE["window_per_layer"]


def test_logits():
    @jax.jit
    def forward(params, ids):
        model = bind(CONFIG, params)
        return model.logits(model(ids)[0])

    logits = forward(weights(), FORWARD["inputs"])
    np.testing.assert_allclose(logits, FORWARD["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("remat", [False, True])
def test_loss_and_every_gradient(remat):
    measure = jax.jit(loss_and_grads, static_argnums=(0, 1))
    batch = Batch(FORWARD["inputs"], FORWARD["targets"])
    plan = plan_of(CONFIG, len(batch.inputs), remat=remat)
    means, grads = measure(plan, next_token_loss, weights(), {}, batch)
    assert means["targets"] == (FORWARD["targets"] >= 0).sum() < FORWARD["targets"].size
    assert float(means["loss"]) == pytest.approx(FORWARD["loss"][0], abs=1e-4)
    expected = ours(FORWARD, "grad/")
    assert grads.keys() == expected.keys()
    for name in expected:
        assert relative_error(grads[name], expected[name]) < 1e-4, name


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_twenty_steps_of_training(micro_batches):
    plan = plan_of(CONFIG, len(TRAINING["batches"][0]) // micro_batches)
    step = make_step(plan, next_token_loss)
    state = TrainState(weights(), plan.optimizer.init(weights()))
    for index, expected in enumerate(CASE["steps"]):
        rows = TRAINING["batches"][index]
        state, metrics = step(state, Batch(rows[..., :-1], rows[..., 1:]), schedule(expected), {})
        assert float(metrics["loss"]) == pytest.approx(expected["loss"], abs=1e-4), index
        if index == 2:
            after = ours(TRAINING, "after_3_steps/")
            for name, before in weights().items():
                assert relative_error(state.params[name] - before, after[name] - before) < 1e-3, (
                    name
                )


def test_schedules():
    recipe = pretraining_schedule(CONFIG, TrainConfig(steps=20, warmup_steps=4, weight_decay=0.1))
    recipe = replace(recipe, momentum_warmup_steps=400)  # upstream doesn't shorten it
    for step, expected in enumerate(CASE["steps"]):
        assert recipe.lr_multiplier(step) == pytest.approx(expected["lr_multiplier"])
        assert recipe.at(step)["momentum"] == pytest.approx(expected["muon_momentum"])
        assert recipe.at(step)["weight_decay"] == pytest.approx(expected["muon_weight_decay"])


@pytest.mark.parametrize("expected", DIAL["depths"], ids=lambda row: row["depth"])
def test_depth_dial(expected):
    model = ModelConfig(depth=expected["depth"]).resolve(DIAL["vocab_size"])
    train = TrainConfig(rule="upstream")
    recipe = pretraining_schedule(model, train)
    assert (pretraining_schedule(model, TrainConfig()) == recipe) == (model.depth >= 12)
    assert (model.context, model.window_pattern) == (DIAL["sequence_len"], DIAL["window_pattern"])
    assert expected == {
        "depth": model.depth,
        "width": model.width,
        "heads": model.heads,
        "parameters": upstream_counts(model),
        "flops_per_token": flops_per_token(model),
        "tokens": train.tokens_per_parameter * scaling_parameters(model),
        "batch_tokens": recipe.batch_tokens,
        "steps": recipe.steps,
        "lr_scale": recipe.lr_scale,
        "muon_weight_decay": recipe.weight_decay,
    }

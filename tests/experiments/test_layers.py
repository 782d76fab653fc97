"""What an experiment's layers may do: tie, draw, keep state, add losses, and look back."""

import json
import signal
from dataclasses import replace

import jax
import numpy as np
import pytest
from experimenting import BARE, config_of, decodes_as_its_full_pass, model_of, written
from helpers import TINY, assert_same_bits, at_batch, plan_of

import nanochat_jax
from nanochat_jax.config import Sampling
from nanochat_jax.data.packing import Batch
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import Interrupted, UserError
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.full_passes import FullPassRunner
from nanochat_jax.inference.generation import complete
from nanochat_jax.inference.trained import TrainedModel, load
from nanochat_jax.model.cache_check import random_weights
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.model.objective import next_token_loss, with_keys
from nanochat_jax.model.params import bind, param_shapes, roles
from nanochat_jax.model.unread import unread_losses
from nanochat_jax.training.pretrain import pretrain
from nanochat_jax.training.step import loss_and_grads

SMALL = replace(TINY, **BARE)
IDS = np.random.default_rng(0).integers(256, size=(4, 17), dtype=np.int32)
BATCH = Batch(IDS[:, :-1], np.where(np.arange(16)[None] < [[16], [3], [9], [0]], IDS[:, 1:], -1))
SHARED_MLP = "self.blocks[1].mlp = self.blocks[0].mlp"


def step_of(config, params=None, rows=4, remat=False, seed=0):
    params = params or random_weights(config, np.random.default_rng(0))
    plan = plan_of(config, rows, remat=remat)
    run = jax.jit(lambda batch: loss_and_grads(plan, next_token_loss, params, {}, batch))
    return jax.device_get(run(with_keys(BATCH, seed, 0)))


def test_a_tied_weight_gets_the_gradients_of_all_its_uses(tmp_path):
    tied = model_of(written(tmp_path, model=SHARED_MLP), SMALL)
    untied, params = replace(tied, untied=True), random_weights(tied, np.random.default_rng(0))
    first, second = "blocks.0.mlp.up.kernel", "blocks.1.mlp.up.kernel"
    assert second not in params and flops_per_token(tied) == flops_per_token(SMALL.resolve(256))
    copies = {
        name: params.get(name, params[name.replace(".1.", ".0.")]) for name in param_shapes(untied)
    }
    (_, together), (_, apart) = step_of(tied, params, remat=True), step_of(untied, copies)
    np.testing.assert_allclose(together[first], apart[first] + apart[second], atol=1e-6)


def test_a_run_that_the_first_release_began_keeps_its_weights_apart(data, tmp_path, monkeypatch):
    file, out = written(tmp_path, model=SHARED_MLP), tmp_path / "run"
    at_batch(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        pretrain(data, out, config_of(file, model=BARE | {"untied": True}))
    description = json.loads((out / "run.json").read_text())
    del description["defines"], description["model"]["untied"], description["model"]["options"]
    (out / "run.json").write_text(json.dumps(description))
    pretrain(data, out, config_of(file, model=BARE))
    assert "blocks.1.mlp.up.kernel" in load(out, architecture=tmp_path / "mine.py").params


def test_draws_losses_and_buffers_dont_depend_on_micro_batches_or_remat(tmp_path):
    init = "self.drop = nnx.Dropout(0.5, rngs=rngs); self.mean = nnx.Variable(jnp.zeros(()))"
    call = (
        "y = self.drop(y); add_loss('size', (y * y).mean(-1), 0.5);"
        "log('zeros', (y == 0).mean((1, 2)));"
        "self.mean[...] = self.mean[...] + 3"
    )
    config = model_of(written(tmp_path, init=init, call=call), SMALL)
    whole, split = step_of(config), step_of(config, rows=1, remat=True)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6), whole, split)
    metrics = whole[0]
    assert 0.45 < metrics["experiment/zeros"] < 0.55 and metrics["buffer/blocks.1.mlp.mean"] == 3
    assert step_of(config, seed=1)[0]["loss"] != metrics["loss"]


def test_an_auxiliary_loss_trains_with_its_weight_and_stays_out_of_the_logged_loss(tmp_path):
    init, call = "self.knob = nnx.Param(jnp.zeros(()))", "add_loss('a', self.knob[...] ** 2, 0.25)"
    config = model_of(written(tmp_path, init=init, call=call), SMALL)
    params = random_weights(config, np.random.default_rng(0))
    knobs = np.array([params[f"blocks.{layer}.mlp.knob"] for layer in (0, 1)])
    metrics, grads = step_of(config, params)
    assert grads["blocks.0.mlp.knob"] == pytest.approx(0.5 * knobs[0])
    assert metrics["experiment/a"] == pytest.approx((knobs**2).mean())
    plain = next_token_loss(bind(SMALL.resolve(256), params), BATCH)[0]
    assert metrics["loss"] == pytest.approx(float(plain) / metrics["targets"], rel=1e-5)


def test_a_buffer_is_updated_and_saved_but_not_trained(data, tmp_path):
    init = (
        "self.steps = nnx.Variable(jnp.zeros((), jnp.int32)); "
        "self.fixed = jax.random.normal(rngs.params(), (32, 32))"
    )
    call = "self.steps[...] += 1; y = y + 0.1 * x @ self.fixed"
    file = written(tmp_path, init=init, call=call)
    with open(file, "a") as source:  # noqa: PTH123
        source.write("\ndef optimizer(options):\n    return optax.adamw(0.01, weight_decay=1.0)\n")
    config = config_of(file, model=BARE, monitor={"keep_every": 2, "probes": True, "val_every": 2})
    result = pretrain(data, tmp_path / "run", config)
    early, late = (
        load(tmp_path / "run", architecture=tmp_path / "mine.py", step=n).params for n in (2, 6)
    )
    assert (early["blocks.0.mlp.steps"], late["blocks.0.mlp.steps"]) == (2, 6)
    assert np.array_equal(early["blocks.0.mlp.fixed"], late["blocks.0.mlp.fixed"])
    nanochat_jax.export(tmp_path / "run", tmp_path / "out", format="safetensors", experiment=file)
    nanochat_jax.import_run(tmp_path / "out", tmp_path / "back", experiment=file)
    assert_same_bits(nanochat_jax.load(tmp_path / "back", experiment=file).weights, late)
    assert result["flops"] == result["tokens"] * (
        flops_per_token(SMALL.resolve(256)) + 2 * 4 * 32 * 32
    )


def test_a_role_is_declared_or_follows_from_the_name_or_the_shape(tmp_path):
    shapes = {"square": (32, 32), "stack": (4, 32, 64), "thin": (3, 32), "gain": (32,)}
    init = "; ".join(
        f"self.{name} = nnx.Param(jnp.ones({shape}))" for name, shape in shapes.items()
    )
    init += (
        "; self.told = nnx.Param(jnp.ones((32, 32)), role='head'); with_role(self.up, 'buffers')"
    )
    by_role = roles(model_of(written(tmp_path, init=init), SMALL))
    found = [by_role[f"blocks.0.mlp.{name}"] for name in (*shapes, "told", "up.kernel")]
    assert found == ["matrices", "matrices", "vectors", "resid_scales", "head", "buffers"]


@pytest.mark.parametrize(
    ("call", "more"),
    [
        ("y = super().__call__(y)", 1),
        ("unused = super().__call__(x)", 0),
        ("y = jax.lax.fori_loop(0, 3, lambda _, y: MLP.__call__(self, y), y)", 3),
        ("\n        with flops_share(0.25): y = super().__call__(y)", 0.25),
        ("y = y + jax.lax.stop_gradient(super().__call__(x))", 1 / 3),
    ],
)
def test_flops_are_those_that_are_computed(tmp_path, call, more):
    config = model_of(written(tmp_path, call=call), SMALL)
    extra = flops_per_token(config) - flops_per_token(SMALL.resolve(256))
    assert extra == pytest.approx(more * 6 * 2 * 2 * 32 * 128, abs=1)


def test_a_model_that_declares_no_state_generates_rightly_and_says_that_it_is_slow(
    tmp_path, capsys
):
    file = written(tmp_path, call="y = y + jnp.cumsum(x, 1) / 8")
    engine = decodes_as_its_full_pass(model_of(file, SMALL))
    assert isinstance(engine._runner, FullPassRunner) and "slow" in capsys.readouterr().err


def test_both_kinds_of_state_outlast_the_context(tmp_path):
    """Past the context the oldest pages are released, while a recurrence goes on."""
    call = (
        "y = y + with_previous(x, 8)[:, :-8] + "
        "recurrence(lambda s, t: (0.9 * s + t, 0.1 * s), jnp.ones_like(x[:, 0]), x)"
    )
    config = model_of(written(tmp_path, call=call), SMALL, context=36, short_window=8)
    assert not isinstance(decodes_as_its_full_pass(config, pages=12)._runner, FullPassRunner)


def test_a_loss_that_nothing_reads_is_reported_in_training(data, tmp_path):
    file = written(tmp_path, call="self.sow(nnx.Intermediate, 'spread', (y * y).mean())")
    result = pretrain(data, tmp_path / "run", config_of(file, 1, model=BARE))
    assert "blocks.0.mlp.spread as it runs, and nothing reads it" in result["warnings"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"call": "add_loss('a', y)"}, "The loss a has the shape"),
        ({"call": "jax.vmap(lambda row: log('a', row.mean()))(y)"}, "inside a jit, vmap or scan"),
        ({"call": "dropout(y.reshape(-1, 32), 0.1)"}, "rows on the first axis"),
        ({"init": "self.rngs = rngs"}, "keeps random state"),
        ({"call": "y = y + unknown"}, "mine.py, line 15: NameError"),
        ({"model": "with_role(self.head, 'haed')"}, "No optimizer trains the role 'haed'"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_no_run(data, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        pretrain(data, tmp_path / "run", config_of(written(tmp_path, **change), model=BARE))
    assert not (tmp_path / "run").exists()


def test_a_shared_layer_adds_up_its_changes_and_stays_in_reach_under_remat(tmp_path):
    file = written(
        tmp_path, "", "self.balance = nnx.Variable(0.0)", "self.balance[...] += 1", SHARED_MLP
    )
    with open(file, "a") as source:  # noqa: PTH123
        source.write("\ndef loss(model, batch, options):\n    model(batch.inputs)\n")
        source.write("    return model.blocks[1].mlp.up.kernel[...].sum()\n")
    config = model_of(file, SMALL)
    metrics, grads = step_of(config, remat=True)
    assert metrics["buffer/blocks.0.mlp.balance"] == 2 and not unread_losses(config, {})
    np.testing.assert_allclose(grads["blocks.0.mlp.up.kernel"], 1)


def test_a_model_with_absolute_positions_ends_its_text_at_the_context(tmp_path, capsys):
    source = """
    class Placed(Block):
        def __call__(self, x, token_values, positions, cache):
            return super().__call__(x + self.places(positions), token_values, positions, cache)

    class Model(GPT):
        def __init__(self, config, dtype, rngs):
            super().__init__(config, dtype, rngs)
            self.blocks[0] = Placed(config, 0, rngs)
            self.blocks[0].places = nnx.Embed(config.context, config.width, rngs=rngs)
    """
    config = model_of(written(tmp_path, source), SMALL, depth=1, context=8)
    model = TrainedModel(
        config, random_weights(config, np.random.default_rng(0)), Tokenizer.for_bytes()
    )
    [reply] = complete(Engine(model), [[1, 2, 3]], Sampling(max_tokens=20, seed=0))
    assert (len(reply.ids), reply.finish_reason) == (6, "length")
    assert "absolute positions" in capsys.readouterr().err

from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import (
    QUIET,
    TINY,
    assert_same_bits,
    curve,
    final_state,
    full_logits,
    plan_of,
    random_model,
    tiny,
)

from nanochat_jax.data.packing import NO_TARGET, Batch
from nanochat_jax.debug.inspect import activations
from nanochat_jax.errors import UserError
from nanochat_jax.model import attention, gpt, params, probes
from nanochat_jax.model.activations import named_values
from nanochat_jax.model.loss import total_nats
from nanochat_jax.model.objective import next_token_loss
from nanochat_jax.reports.probes import probe_figure
from nanochat_jax.runs.folder import Run
from nanochat_jax.training.pretrain import pretrain
from nanochat_jax.training.probes import Prober
from nanochat_jax.training.step import loss_and_grads

MODEL = random_model(replace(TINY, attention_cap=2.0, logit_cap=2.0, short_window=4))
MODEL.params["blocks.1.mlp.up.kernel"] = MODEL.params["blocks.1.mlp.up.kernel"].at[:, :16].set(0)
IDS = [247, *b"Once upon a time"]


@pytest.fixture(scope="module")
def probed(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("probed")
    pretrain(data, folder, tiny(replace(QUIET, probes=True, probe_every=25), steps=60))
    return folder


def test_probes_that_are_off_leave_the_program_as_if_they_were_not_there(monkeypatch):
    def program():
        params._skeleton.cache_clear()
        ids = np.zeros((2, 64), np.int32)
        gradient = jax.grad(
            lambda weights: total_nats(params.bind(MODEL.config, weights), ids, ids)
        )
        return jax.jit(gradient).lower(MODEL.params).as_text()

    with_probes = program()
    with monkeypatch.context() as patch:
        patch.setattr(gpt, "probe", lambda name, value, *_: value)
        patch.setattr(attention, "_probe_scores", None)
        patch.setattr(params, "name_modules", lambda model: None)
        without = program()
    params._skeleton.cache_clear()
    assert with_probes == without and "dot_general" in without


def test_probes_that_are_on_change_no_bit(base, probed):
    assert curve(probed) == curve(base)
    assert_same_bits(final_state(probed), final_state(base))
    assert [step for step, _ in curve(probed, "probes", "values")] == [1, 25, 50, 60]


def test_the_logged_gradient_norms_add_up_to_the_steps(probed):
    values = dict(curve(probed, "probes", "values"))[50]
    each = {name: values[f"{name}/grad_norm"] for name in final_state(probed).params}
    whole = dict(curve(probed, key="grad_norm"))[50]
    assert np.linalg.norm(list(each.values())) == pytest.approx(whole, 1e-4)
    layer = [norm for name, norm in each.items() if name.startswith("blocks.1.")]
    assert values["blocks.1/grad_norm"] == pytest.approx(np.linalg.norm(layer), 1e-4)


def test_activations_are_the_models_own_values():
    found, weights = activations(MODEL, IDS), jax.device_get(MODEL.params)
    np.testing.assert_allclose(
        found["logits"], full_logits(MODEL.config, MODEL.params, IDS), 0, 1e-5
    )
    up = found["blocks.1.mlp.input"] @ weights["blocks.1.mlp.up.kernel"]
    np.testing.assert_allclose(found["blocks.1.mlp.units"], np.maximum(up, 0) ** 2, 1e-4, 1e-4)
    # Layer 0 has no value embedding, so its map times its values is what the kernel gave.
    mixed = np.einsum(
        "hqk,kd->qhd", found["blocks.0.attention.map"], found["blocks.0.attention.value.output"]
    )
    np.testing.assert_allclose(
        mixed.reshape(len(IDS), -1), found["blocks.0.attention.out.input"], 0, 1e-4
    )
    assert (found["blocks.0.attention.map"][0, 10] > 0).tolist() == [
        6 <= i <= 10 for i in range(17)
    ]
    assert list(found)[:2] == ["embedding.output", "embedding.output#2"]
    assert list(activations(MODEL, "Once", "*.residual")) == [
        "blocks.0.residual",
        "blocks.1.residual",
    ]
    with pytest.raises(UserError, match=r"Did you mean blocks\.0\.residual\?"):
        activations(MODEL, "Once", "blocks.0.residuals")


def test_a_steps_probes_match_numpy_and_leave_padding_out():
    rng = np.random.default_rng(0)
    inputs, lengths = rng.integers(256, size=(4, 64), dtype=np.int32), [17, 17, 17, 0]
    targets = np.where(np.arange(64) < np.array(lengths)[:, None], inputs, NO_TARGET)
    targets[:, :5] = NO_TARGET  # a prompt is no padding
    batch, prober = Batch(inputs, targets), Prober(plan_of(MODEL.config, 2, remat=True))
    grads = jax.jit(loss_and_grads, static_argnums=(0, 1))(
        plan_of(MODEL.config, 2), next_token_loss, MODEL.params, {}, batch
    )[1]
    norms = np.array([np.linalg.norm(grads[name]) for name in sorted(grads)])
    new = MODEL.params | {"head.kernel": 1.25 * MODEL.params["head.kernel"]}
    found = prober.after_step(prober.before_step(MODEL.params, {}, batch), new, norms)["values"]

    rows = [activations(MODEL, row[:17].tolist()) for row in inputs[:3]]
    seen = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    maps = seen["blocks.1.attention.map"]
    q, k = (seen[f"blocks.1.attention.{name}.output"] for name in ("query", "key"))
    q, k = (gpt.rope(x.reshape(3, 17, -1, 16), np.arange(17)[None], 1e5) for x in (q, k))
    q, k = (
        1.2 * x / np.sqrt(np.mean(np.square(x), -1, keepdims=True)) for x in map(np.asarray, (q, k))
    )
    scores = 2 * np.tanh(np.einsum("bqhd,bkd->bhqk", q, k[:, :, 0]) / 4 / 2)
    expected = {
        "blocks.1.residual/rms": np.sqrt(np.mean(seen["blocks.1.output"] ** 2)),
        "blocks.1.attention.entropy/mean": -(maps * np.log(maps + 1e-30)).sum(-1).mean(),
        "blocks.1.attention.score/max": scores[maps > 0].max(),
        "blocks.1.attention.saturated/mean": (np.abs(scores) > 1.8).mean(-1, where=maps > 0).mean(),
        "blocks.1.attention.gate/mean": np.mean(
            3 / (1 + np.exp(-seen["blocks.1.attention.value_gate.output"]))
        ),
        "blocks.1.mlp.units/dead": (seen["blocks.1.mlp.up.output"].max((0, 1)) <= 0).mean(),
        "logits_saturated/mean": (np.abs(seen["logits"]) > 1.8).mean(),
        "blocks.1.x0_scales/value": float(MODEL.params["x0_scales"][1]),
        "embedding.table/grad_norm": np.linalg.norm(grads["embedding.table"]),
        "head.kernel/update_ratio": 0.25,
    }
    assert all(value != 0 for value in expected.values()), expected
    assert {key: found[key] for key in expected} == pytest.approx(expected, 1e-4)
    assert found["blocks.0/update_ratio"] == 0


def test_a_probe_inside_a_loop_of_the_models_own_is_refused_and_a_module_there_is_not():
    model, ids = params.bind(MODEL.config, MODEL.params), np.array([IDS])
    mlp = model.blocks[0].mlp
    model.blocks[0].mlp = nnx.data(jax.vmap(lambda x: mlp.down(mlp.up(x))))
    assert "blocks.1.mlp.up.output" in jax.eval_shape(
        lambda: dict.fromkeys(named_values(model, ids))
    )
    model.blocks[0].mlp = nnx.data(jax.vmap(lambda x: probes.probe("inner", x)))
    with pytest.raises(UserError, match=r"blocks\.0\.inner is inside a jit, vmap or scan"):
        jax.eval_shape(lambda: named_values(model, ids))


def test_the_report_draws_each_probe_for_each_layer(cli, base, probed, tmp_path):
    panels = {axes.get_title(): axes for axes in probe_figure(Run.open(probed)).axes}
    logged = [values["blocks.1.residual/rms"] for _, values in curve(probed, "probes", "values")]
    assert panels["RMS of the residual stream"].lines[1].get_ydata().tolist() == logged
    assert len(panels["update-to-weight ratio"].lines) == 2 + 2
    assert probe_figure(Run.open(base)) is None
    assert cli("report", probed, "--out", tmp_path)[0] == 0
    assert (tmp_path / "report-figures" / "probes.png").exists()

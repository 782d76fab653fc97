"""What makes training fast must change no result. Speed itself is for the benchmarks."""

import json
import os
import subprocess
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import COMMAND, TINY, TINY_FLAGS, random_params, tiny, values

from nanochat_jax.config import ModelConfig, SystemConfig
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.kernels.flash_attention import Plan, attend_rows
from nanochat_jax.model.loss import total_nats
from nanochat_jax.model.params import bind, init_params
from nanochat_jax.runtime.devices import run_once_options
from nanochat_jax.training.muon import POLAR_EXPRESS, orthogonalise
from nanochat_jax.training.parallel import Rig
from nanochat_jax.training.pretrain import pretrain
from nanochat_jax.training.setup import cpu_split


def plain_attention(q, k, v, window, cap):
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
    age = np.subtract.outer(*[np.arange(q.shape[1])] * 2)[None, None]
    scores = cap * jnp.tanh(scores / cap) if cap else scores
    weights = jax.nn.softmax(scores, where=(age >= 0) & (age <= window))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


@pytest.mark.parametrize(
    ("length", "window", "cap", "largest"),
    [
        (1, 1, 0, 5),
        (64, 64, 0, 30),
        (256, 128, 0, 30),
        (301, 102, 0, 5),  # three blocks of 101, with padding. The window reaches a third
        (301, 3, 2, 300),
        (301, 301, 0, 300),  # e to the 300 overflows
        (301, 7, 50, 300),
    ],
)
def test_attention_in_blocks_is_plain_attention(length, window, cap, largest):
    rng = np.random.default_rng(0)
    q, k, v, d_mixed = (rng.normal(size=(2, length, n, 4)).astype("f4") for n in (4, 2, 2, 4))
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) * largest**0.5 for x in (q, k))

    def with_gradients(mix):
        mixed, pull_back = jax.vjp(mix, q, k, v)
        return mixed, *pull_back(d_mixed)

    found = with_gradients(lambda *qkv: attend_rows(*qkv, window, cap, largest, "cpu"))
    expected = with_gradients(jax.jit(lambda *qkv: plain_attention(*qkv, window, cap)))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * max(1, np.abs(b).max()))


def test_attention_visits_only_the_blocks_that_it_can_see():
    short, long = (Plan(128, window, 0, True, "cpu").pairs(16) for window in (512, 2048))
    assert (len(short), len(long)) == (16 * 5 - 10, 16 * 17 // 2)


@pytest.mark.parametrize("shape", [(32, 128), (128, 32), (32, 32), (12, 2)])
@pytest.mark.parametrize("smallest", [1, 1e-3, 1e-8])
def test_muons_iteration_on_the_gram_matrix_is_the_one_on_the_singular_values(shape, smallest):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    x = left * np.geomspace(1, smallest, min(shape)) @ right
    evened = x / np.linalg.norm(x, axis=0)
    left, values, right = np.linalg.svd(evened / (1.01 * np.linalg.norm(evened)), False)
    for a, b, c in POLAR_EXPRESS:
        values = a * values + b * values**3 + c * values**5
    expected = left * (values * min(shape) ** 0.5 / np.linalg.norm(values)) @ right
    found = jax.jit(orthogonalise, static_argnums=1)(x[None].astype("f4"), "float32")[0]
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


def test_the_cpus_copies_stay_out_of_an_accelerators_program():
    config, ids = replace(TINY, rope=False).resolve(256), np.zeros((2, 64), np.int32)

    def barriers(platform):
        compute = Compute(platform=platform)
        gradient = jax.grad(lambda params: total_nats(bind(config, params, compute), ids, ids))
        return jax.jit(gradient).lower(random_params(config)).as_text().count("_barrier")

    assert barriers("gpu") == barriers("tpu") == 0 < barriers("cpu")


@pytest.mark.parametrize(
    ("depth", "rows", "asked", "cores", "devices"),
    [
        (2, 8, None, 2, 2),
        (2, 12, None, 8, 4),  # 6 wouldn't divide the width
        (2, 3, None, 2, 1),
        (2, 12, 4, 2, 1),  # 6 rows each couldn't go 4 at a time
        (2, 8, 100, 2, 1),
        (2, 2**16, None, 2, 1),  # one device might wait too long for the other
        (12, 8, None, 2, 1),
    ],
)
def test_how_many_devices_a_cpu_becomes(depth, rows, asked, cores, devices):
    model = ModelConfig(depth=depth, context=64).resolve(256)
    assert cpu_split(model, rows, 64, SystemConfig(micro_batch_rows=asked), cores) == devices


@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2, reason="one core"
)
def test_by_default_the_cores_share_the_rows_and_the_losses_are_the_same(data, tmp_path):
    def run(*command):
        unset = {key: value for key, value in os.environ.items() if key != "JAX_NUM_CPU_DEVICES"}
        words = map(str, [*COMMAND, *command, "--train.steps", 6, "--json"])
        return json.loads(subprocess.check_output(list(words), env=unset))

    split = run("pretrain", "--data", data, "--out", tmp_path / "split", *TINY_FLAGS)
    whole = pretrain(data, tmp_path / "whole", tiny(steps=6))
    assert split["devices"] > whole["devices"] == 1
    np.testing.assert_allclose(values(tmp_path / "split"), values(tmp_path / "whole"), atol=1e-5)
    assert split["val_loss"] == pytest.approx(whole["val_loss"], abs=1e-5)
    tuned = run("sft", "--init", tmp_path / "split", "--data", "spelling", "--out", tmp_path / "s")
    assert tuned["devices"] == split["devices"]


def test_new_weights_are_the_same_when_their_program_is_optimised_less(monkeypatch):
    device = jax.devices()[0]
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=3")
    assert not run_once_options(device)
    monkeypatch.delenv("XLA_FLAGS")
    assert run_once_options(device)
    model = TINY.resolve(256)
    rig = Rig.assemble(model, tiny(), "muon", (8, model.context))
    made = rig.fresh_state(lambda seed: init_params(model, seed), 3).params
    for name, expected in init_params(model, 3).items():
        np.testing.assert_allclose(made[name], expected, rtol=1e-5, atol=1e-7)

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TINY, relative_error, tiny, values

from nanochat_jax.config import SystemConfig
from nanochat_jax.errors import UserError
from nanochat_jax.model.kernels import fp8, selection
from nanochat_jax.training.pretrain import pretrain

WIDE = replace(TINY, depth=1, width=128)


def rounded(x, dtype, most):
    scale = np.abs(x).max() / np.float32(most)
    return np.float64((x / scale).astype(dtype)) * scale


@jax.jit
def all_three(x, kernel, cotangent):
    product, pull_back = jax.vjp(fp8.matmul, x, kernel)
    return product, *pull_back(cotangent)


@pytest.mark.parametrize("size", [1, 1e-9, 1e6])
def test_each_product_is_that_of_its_rounded_operands(size):
    x, kernel, cotangent = np.float32(np.random.default_rng(0).normal(size=(3, 128, 128)))
    x, cotangent = x * np.float32(size), cotangent * np.float32(size)
    a, w = (rounded(operand, jnp.float8_e4m3fn, 448) for operand in (x, kernel))
    g = rounded(cotangent, jnp.float8_e5m2, 57_344)
    exact = x @ kernel, cotangent @ kernel.T, x.T @ cotangent
    found = map(np.float64, all_three(x, kernel, cotangent))
    for product, expected, unrounded in zip(found, (a @ w, g @ w.T, a.T @ g), exact, strict=True):
        assert relative_error(product, expected) < 1e-3
        assert 0.01 < relative_error(product, np.float64(unrounded)) < 0.1


@pytest.mark.parametrize("value", [0, 2])
def test_equal_values_neither_overflow_nor_divide_by_zero(value):
    same = jnp.full((128, 128), value, jnp.bfloat16)
    for product in all_three(same, same, same):
        np.testing.assert_allclose(np.float32(product), 128 * value**2, rtol=0.01)


def test_a_run_counts_its_fp8_layers_and_follows_the_plain_one(data, tmp_path):
    for name, is_on in (("plain", False), ("fp8", True)):
        config = replace(tiny(steps=20), model=WIDE, system=SystemConfig(fp8=is_on))
        result = pretrain(data, tmp_path / name, config)
        assert result["fp8_layers"] == 5 * is_on  # query, out, up, down and the head
    found, expected = values(tmp_path / "fp8"), values(tmp_path / "plain")
    assert found != expected and found == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("model", "capability", "message"),
    [(WIDE, "8.0", "A GPU has no FP8"), (TINY, "9.0", "No matrix of this model suits")],
)
def test_refusals(model, capability, message):
    device = SimpleNamespace(platform="gpu", compute_capability=capability, device_kind="A GPU")
    with pytest.raises(UserError, match=message):
        selection.choose(model.resolve(256), SystemConfig(fp8=True), device)

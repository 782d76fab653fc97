"""bfloat16 matmuls on a CPU. Any CPU computes them, though only some are faster at it."""

import re
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import QUIET, TINY, plant_run, relative_error, tiny, values

from nanochat_jax.config import SystemConfig
from nanochat_jax.errors import UserError
from nanochat_jax.inference.trained import load
from nanochat_jax.model.kernels import cpu, selection
from nanochat_jax.runtime import hardware
from nanochat_jax.training.muon import newton_schulz
from nanochat_jax.training.pretrain import pretrain

WIDE = replace(TINY, depth=1, width=256, mlp_ratio=1)


@jax.jit
def all_three(x, kernel, cotangent):
    product, pull_back = jax.vjp(cpu.bfloat16_matmul, x, kernel)
    return product, *pull_back(cotangent)


@pytest.fixture
def cpu_with(monkeypatch):
    def pretend(speedup, instructions=True):
        monkeypatch.setattr(hardware, "cpu_has_bfloat16", lambda: instructions)
        monkeypatch.setattr(cpu, "bfloat16_speedup", lambda: speedup)

    return pretend


@pytest.mark.parametrize(("inputs", "outputs"), [(256, 512), (1024, 256)])
def test_each_product_is_that_of_its_rounded_operands(inputs, outputs):
    rng = np.random.default_rng(0)
    shapes = (512, inputs), (inputs, outputs), (512, outputs)
    x, kernel, cotangent = operands = [np.float32(rng.normal(size=shape)) for shape in shapes]
    a, w, g = (np.float64(operand.astype(jnp.bfloat16)) for operand in operands)
    exact = x @ kernel, cotangent @ kernel.T, x.T @ cotangent
    products = all_three(*operands)
    for product, expected, plain in zip(products, (a @ w, g @ w.T, a.T @ g), exact, strict=True):
        assert product.dtype == jnp.float32
        assert relative_error(np.float64(product), expected) < 1e-5
        assert 1e-3 < relative_error(np.float64(product), np.float64(plain)) < 1e-2


def test_xla_widens_none_of_the_three():
    def widened(function, *shapes):
        operands = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        text = jax.jit(function).lower(*operands).compile().as_text()
        left_operands = re.findall(r" dot\((%[\w.-]+)", text)
        return [f"{name} = f32" in text for name in left_operands]

    if widened(cpu.rounded_matmul, (512, 256), (256, 512)) == [True]:
        pytest.skip("XLA has no bfloat16 kernel for this CPU")
    assert widened(all_three, (512, 256), (256, 512), (512, 512)) == [False] * 3


def test_newton_schulz_stays_close():
    stack = np.float32(np.random.default_rng(0).normal(size=(1, 512, 256)))
    found, exact = (np.float64(newton_schulz(stack, "float32", on)) for on in (True, False))
    assert 1e-4 < relative_error(found, exact) < 0.05


@pytest.mark.parametrize(
    ("model", "system", "speedup", "instructions", "is_chosen"),
    [
        (WIDE, {}, 1.5, True, True),
        (WIDE, {}, 1.1, True, False),
        (WIDE, {}, 1.5, False, False),
        (TINY, {}, 1.5, True, False),
        (WIDE, {"dtype": "float32"}, 1.5, True, False),
        (WIDE, {"matmuls": "float32"}, 1.5, True, False),
        (WIDE, {"matmuls": "bfloat16"}, 0.5, False, True),
    ],
)
def test_the_choice(cpu_with, model, system, speedup, instructions, is_chosen):
    cpu_with(speedup, instructions)
    compute, _ = selection.choose(model.resolve(256), SystemConfig(**system), jax.devices()[0])
    assert compute.bfloat16_matmuls == is_chosen


def test_a_loaded_model_scores_with_exact_matmuls(cpu_with, tmp_path):
    cpu_with(2)
    plant_run(tmp_path / "run", WIDE)
    assert not load(tmp_path / "run", for_scoring=True).compute.bfloat16_matmuls


def test_a_narrow_model_is_refused():
    with pytest.raises(UserError, match="width of 256"):
        selection.choose(TINY.resolve(256), SystemConfig(matmuls="bfloat16"), jax.devices()[0])


def test_a_run_follows_the_exact_one_and_resumes_as_it_began(data, tmp_path, cpu_with):
    config = replace(tiny(replace(QUIET, keep_every=5), steps=10), model=WIDE)
    for name, speedup in (("exact", 1), ("rounded", 2)):
        cpu_with(speedup)
        assert pretrain(data, tmp_path / name, config)["bfloat16_matmuls"] == (name == "rounded")
    found, expected = values(tmp_path / "rounded"), values(tmp_path / "exact")
    assert found != expected and found == pytest.approx(expected, rel=0.005)

    (tmp_path / "rounded/result.json").unlink()
    shutil.rmtree(max((tmp_path / "rounded/checkpoints").glob("*10")))
    cpu_with(1)
    assert pretrain(data, tmp_path / "rounded", config)["bfloat16_matmuls"]
    assert values(tmp_path / "rounded") == found

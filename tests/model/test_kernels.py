"""Pallas kernels are interpreted here, and the CUDA and TPU programs are lowered."""

import re
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ENDLESS, TINY, TINY_FLAGS, plan_of, tiny, values
from reference import CONFIG, FORWARD, weights

from nanochat_jax.config import EngineConfig, ModelConfig, Sampling, SystemConfig, TrainConfig
from nanochat_jax.data.packing import Batch
from nanochat_jax.errors import UserError
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import complete
from nanochat_jax.model.attention import _gathered_attention, attend
from nanochat_jax.model.kernels import PLAIN, Compute, flash_attention, flash_decoding, selection
from nanochat_jax.model.kernels.selection import attention_error, decoding_error
from nanochat_jax.model.kv_cache import PADDING, LayerCache, Pages
from nanochat_jax.model.objective import next_token_loss
from nanochat_jax.model.params import bind
from nanochat_jax.training.pretrain import pretrain
from nanochat_jax.training.recipe import pretraining_schedule
from nanochat_jax.training.step import make_step

CPU = jax.devices()[0]
SMALL = TINY.resolve(256)
SHAPES = {
    "GQA and a cap": replace(SMALL, context=200, attention_cap=30),
    "three heads of 128": ModelConfig(width=384, context=256).resolve(256),
}


@pytest.fixture(autouse=True)
def _no_remembered_self_tests():
    selection._self_test.cache_clear()
    yield
    selection._self_test.cache_clear()


@pytest.mark.parametrize("shape", SHAPES)
def test_splash_gives_the_values_and_gradients_of_the_xla_path(shape):
    assert 0 < attention_error(SHAPES[shape], Compute(attention="splash")) < 1e-5


def test_splash_gives_upstreams_logits():
    @jax.jit
    def forward(params):
        model = bind(CONFIG, params, Compute(attention="splash"))
        return model.logits(model(FORWARD["inputs"])[0])

    np.testing.assert_allclose(forward(weights()), FORWARD["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("shape", "page_size"), list(zip(SHAPES, (16, 200), strict=True)))
def test_the_paged_kernel_gives_the_values_of_the_xla_path(shape, page_size):
    assert 0 < decoding_error(SHAPES[shape], Compute(decoding="paged"), page_size) < 1e-5


@pytest.mark.parametrize("reader", ["flash decoding", "gathered"])
@pytest.mark.parametrize(("window", "cap", "page_size"), [(700, 0, 16), (37, 2, 5)])
def test_a_gpus_readers_of_the_kv_cache_give_plain_attention(reader, window, cap, page_size):
    """With GQA, shuffled pages, pages that the window has left, and several turns for a part."""
    rng, positions = np.random.default_rng(0), np.array([899, 0, PADDING, 64, 515])
    q, k, v = (rng.normal(size=(5, heads, n, 8)) for heads, n in [(4, 1), (2, 960), (2, 960)])
    table = 1 + rng.permutation(5 * 960 // page_size).reshape(5, -1)
    pools = np.full((2, 1 + table.size, 2, page_size, 8), 1e4)  # it shows if the scratch page leaks
    pools[:, table] = np.reshape([k, v], (2, 5, 2, -1, page_size, 8)).swapaxes(2, 3)
    dropped = np.maximum(positions - window, 0) // page_size
    table = np.array([np.roll(row, -count) for row, count in zip(table, dropped, strict=True)])
    cache = jax.device_put(LayerCache(Pages(*pools), table, dropped))

    if reader == "gathered":
        mixed = jax.jit(_gathered_attention, static_argnums=(3, 4))(
            q, cache, positions[:, None], window, cap
        )
    else:
        mixed = flash_decoding.attend_pages(jnp.asarray(q), cache, positions, window, cap, True)
    assert np.isfinite(mixed).all()
    for row, head in np.ndindex(5, 4):
        if positions[row] != PADDING:
            seen = row, head // 2, slice(max(0, positions[row] - window), positions[row] + 1)
            scores = k[seen] @ q[row, head, 0]
            weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
            expected = weights @ v[seen] / weights.sum()
            np.testing.assert_allclose(mixed[row, head, 0], expected, atol=1e-5)


def test_a_gpu_decodes_by_xla_and_says_so_if_a_head_is_no_power_of_two():
    model = ModelConfig(depth=1, width=96, heads=2).resolve(256)
    compute, [warning] = selection.choose_decoding(model, Compute(platform="gpu"), "auto", 16)
    assert compute.decoding == "xla" and "power of two" in warning


def test_the_engine_writes_the_same_by_the_paged_kernel_past_the_context():
    prompts = [[ENDLESS.tokenizer.control.bos, *range(length)] for length in (3, 40, 150)]
    sampling = Sampling(temperature=0, max_tokens=40)
    engines = [Engine(ENDLESS, EngineConfig(3, decoding=name)) for name in ("paged", "xla")]
    paged, plain = ([r.ids for r in complete(engine, prompts, sampling)] for engine in engines)
    assert engines[0].model.compute.decoding == "paged" and paged == plain


def test_a_run_says_which_kernel_it_trains_with(data, tmp_path, capsys):
    config = tiny(steps=3)
    for name in ("xla", "splash"):
        system = SystemConfig(attention=name)
        assert pretrain(data, tmp_path / name, replace(config, system=system))["attention"] == name
        assert f"{name} attention" in capsys.readouterr().err
    np.testing.assert_allclose(values(tmp_path / "splash"), values(tmp_path / "xla"), atol=1e-5)


def plain_attention(q, k, v, window):
    return jax.nn.dot_product_attention(
        q, k, v, scale=1.0, is_causal=True, local_window_size=(window, 0)
    )


def broken(*_):
    raise RuntimeError("no driver")


def wrong_gradient(q, k, v, window, *_):
    return plain_attention(q, jax.lax.stop_gradient(k), v, window)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (broken, "RuntimeError: no driver"),
        (lambda q, k, v, window, *_: plain_attention(q, k, v, window - 1), "differed"),
        (lambda q, *_: q * jnp.nan, "differed"),
        (wrong_gradient, "differed"),
    ],
    ids=["it raises", "one key too few", "NaN", "a wrong gradient"],
)
def test_a_bad_kernel_is_replaced_with_a_warning_unless_it_was_named(monkeypatch, kernel, reason):
    monkeypatch.setattr(flash_attention, "splash", kernel)
    monkeypatch.setitem(selection.ATTENTION, "cpu", "splash")
    compute, [warning] = selection.choose(SMALL, SystemConfig(), CPU)
    assert compute.attention == "xla" and reason in warning
    with pytest.raises(UserError, match=reason):
        selection.choose(SMALL, SystemConfig(attention="splash"), CPU)


def test_a_sound_kernel_passes_its_self_test(monkeypatch):
    monkeypatch.setattr(flash_attention, "splash", lambda *inputs: plain_attention(*inputs[:4]))
    monkeypatch.setitem(selection.ATTENTION, "cpu", "splash")
    assert selection.choose(SMALL, SystemConfig(), CPU) == (Compute(attention="splash"), [])


@pytest.mark.parametrize(
    ("platform", "capability", "cap", "attention", "reason"),
    [
        ("gpu", "9.0", 0, "cudnn", ""),
        ("gpu", "9.0", 30, "xla", "no cap"),
        ("gpu", "7.5", 0, "xla", "needs bfloat16"),
        ("tpu", None, 30, "splash", ""),
        ("cpu", None, 0, "xla", ""),
    ],
)
def test_the_choice_for_each_device(platform, capability, cap, attention, reason):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    compute, warnings = selection.choose_untested(
        replace(SMALL, attention_cap=cap), SystemConfig(), device
    )
    assert compute.attention == attention and len(warnings) == bool(reason)
    assert reason in "".join(warnings)


def test_cudnn_without_a_gpu_is_refused_before_there_is_a_folder(cli, data, tmp_path):
    flags = ["--data", data, "--out", tmp_path / "run", *TINY_FLAGS, "--system.attention", "cudnn"]
    status, _, messages = cli("pretrain", *flags)
    assert status == 2 and "needs an NVIDIA GPU" in messages and not (tmp_path / "run").exists()


def test_the_memory_of_the_xla_path_grows_in_line_with_the_context():
    def temporary_bytes(length):
        def total(q, k, v):
            return attend(q, k, v, jnp.arange(length)[None], length, 0, None, PLAIN)[0].sum()

        x = jax.ShapeDtypeStruct((1, length, 2, 32), jnp.float32)
        compiled = jax.jit(jax.grad(total, (0, 1, 2))).lower(x, x, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16_384) < 9 * temporary_bytes(2048)


def lowered_step(plan, platform):
    model = plan.model
    ids = np.zeros((2 * plan.micro_batch_rows, model.context), np.int32)
    schedule = pretraining_schedule(model, TrainConfig(steps=5)).at(0)
    step = make_step(plan, next_token_loss)
    traced = step.trace(plan.state_shapes, Batch(ids, ids), schedule, {})
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_the_tpu_program_has_splash_attention_and_three_products_with_the_head():
    model = ModelConfig(depth=2, width=256, context=2048).resolve(640)
    program = lowered_step(plan_of(model, 4, Compute("bfloat16", "tpu", "splash")), "tpu")
    assert set(re.findall(r'kernel_name = "(splash_mha_[a-z]+)', program)) == {
        "splash_mha_fwd",
        "splash_mha_dkv",
    }
    assert len(re.findall(r"dot_general.*4096x640xbf16", program)) == 3  # for each of two chunks


def test_the_cuda_program_has_cudnn_attention_and_fp8_in_all_three_products(monkeypatch):
    monkeypatch.setattr(
        "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91_000
    )
    model = ModelConfig(depth=2, width=256, kv_heads=1, context=512).resolve(256)
    program = lowered_step(plan_of(model, 2, Compute("bfloat16", "gpu", "cudnn", fp8=True)), "cuda")

    calls = re.findall(r"custom_call @(__cudnn\$\w+).*sliding_window_length\\22: (\d+)", program)
    kinds = "__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"
    assert set(calls) == {(kind, keys) for kind in kinds for keys in ("129", "0")}
    products = re.findall(r"dot_general.*\(tensor<\S+x(f8\w+)>, tensor<\S+x(f8\w+)>\)", program)
    weight, gradient, layers = "f8E4M3FN", "f8E5M2", selection.fp8_layers(model)
    assert layers == 2 * 6 + 1 <= products.count((weight, weight))
    assert products.count((gradient, weight)) == products.count((weight, gradient)) == layers
    for product in re.findall(r"dot_general.*xf8E.*", program):
        assert ("HIGHEST" in product) == (gradient in product)  # only gradients sum precisely

from dataclasses import fields, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import full_logits, log_softmax, random_params

from nanochat_jax.config import ModelConfig
from nanochat_jax.model.gpt import NO_TOKEN
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.kv_cache import PADDING, LayerCache, empty_pages
from nanochat_jax.model.loss import token_nats
from nanochat_jax.model.params import bind, init_params

SMALL = ModelConfig(depth=3, width=32, heads=4, kv_heads=2, context=8, short_window=4)
IDS = np.random.default_rng(0).integers(0, 50, 12)

SWITCHES = [
    {"kv_heads": 4},
    {"window_pattern": "L"},
    {"short_window": 2},
    {"rope": False},
    {"rope_base": 10.0},
    {"norm": "layer"},
    {"norm_eps": 0.01},
    {"activation": "relu"},
    {"activation": "gelu"},
    {"mlp_ratio": 2},
    {"qk_norm": "unit"},
    {"qk_norm": "off"},
    {"qk_scale": 1.0},
    {"value_embeddings": "shared"},
    {"value_embeddings": "off"},
    {"value_gate_channels": 5},
    {"value_gate_scale": 2.0},
    {"smear": False},
    {"smear_channels": 7},
    {"backout": False},
    {"layer_scalars": False},
    {"logit_cap": 0.0},
    {"attention_cap": 1.0},
    {"vocab_multiple": 1},
]


def numpy_logits(c, params, ids):
    """The architecture once more, one token and one head at a time, in float64."""
    w = {name: np.asarray(value, np.float64) for name, value in params.items()}
    size = c.width // c.heads

    def rms(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + c.norm_eps)

    def norm(x):
        return rms(x - x.mean(-1, keepdims=True) if c.norm == "layer" else x)

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    def cap(x, bound):
        return bound * np.tanh(x / bound) if bound else x

    def query_or_key(x, t):
        if c.rope:
            turn = np.exp(-1j * t * c.rope_base ** (-np.arange(0, size, 2) / size))
            turned = (x[: size // 2] + 1j * x[size // 2 :]) * turn
            x = np.concatenate([turned.real, turned.imag])
        return {"rms": c.qk_scale * rms(x), "unit": x / np.linalg.norm(x), "off": x}[c.qk_norm]

    x = norm(w["embedding.table"][ids])
    if c.smear:
        x[1:] += (
            w["smear_scale"] * sigmoid(x[1:, : c.smear_channels] @ w["smear_gate.kernel"]) * x[:-1]
        )
    x0, outputs = x, []
    for i in range(c.depth):
        layer = {k.split(".")[3]: value for k, value in w.items() if k.startswith(f"blocks.{i}.")}
        if c.layer_scalars:
            x = w["resid_scales"][i] * x + w["x0_scales"][i] * x0
        n = norm(x)
        q, k, v = (
            (n @ layer[key]).reshape(len(ids), -1, size) for key in ("query", "key", "value")
        )
        if c.value_embeddings != "off" and i % 2 == (c.depth - 1) % 2:
            table = w[
                "value_tables.shared.table"
                if c.value_embeddings == "shared"
                else f"value_tables.layer{i}.table"
            ]
            gate = c.value_gate_scale * sigmoid(n[:, : c.value_gate_channels] @ layer["value_gate"])
            v = v + gate[..., None] * table[ids].reshape(v.shape)
        is_short = c.window_pattern[i % len(c.window_pattern)] == "S" and i < c.depth - 1
        mixed = np.zeros_like(q)
        for t, head in np.ndindex(len(ids), c.heads):
            shared = head // (c.heads // c.kv_heads)
            seen = range(max(0, t - (c.short_window if is_short else c.context)), t + 1)
            keys = np.array([query_or_key(k[s, shared], s) for s in seen])
            scores = keys @ query_or_key(q[t, head], t) / np.sqrt(size)
            scores = cap(scores * (c.qk_scale if c.qk_norm == "unit" else 1), c.attention_cap)
            mixed[t, head] = np.exp(log_softmax(scores)) @ v[seen, shared]
        x = x + mixed.reshape(x.shape) @ layer["out"]
        h = norm(x) @ layer["up"]
        gelu = h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) / 2
        x = (
            x
            + {"relu2": h.clip(0) ** 2, "relu": h.clip(0), "gelu": gelu}[c.activation]
            @ layer["down"]
        )
        outputs.append(x)
    if c.backout:
        x = x - w["backout_scale"] * outputs[c.depth // 2]
    return cap((norm(x) @ w["head.kernel"])[:, : c.vocab_size], c.logit_cap)


def test_every_setting_is_among_the_switches():
    sizes = {"depth", "width", "heads", "context", "vocab_size"}
    sizes |= {"architecture", "options", "untied", "head_size"}  # an experiment's
    assert {f.name for f in fields(ModelConfig)} - sizes == {key for s in SWITCHES for key in s}


@pytest.mark.parametrize("switch", [{}, *SWITCHES], ids=str)
def test_each_switch_computes_its_formula(switch):
    config = replace(SMALL, **switch).resolve(50)
    params = random_params(config)
    expected = numpy_logits(config, params, IDS)
    np.testing.assert_allclose(full_logits(config, params, IDS), expected, atol=2e-4)
    if switch:
        plain = SMALL.resolve(50)
        assert np.abs(numpy_logits(plain, random_params(plain), IDS) - expected).max() > 1e-3


def cached_logits(config, params, ids, chunk):
    @jax.jit
    def feed(params, cache, ids, previous_ids, positions):
        model = bind(config, params)
        hidden, cache = model(ids[None], previous_ids[None], positions[None], cache)
        return model.logits(hidden)[0], cache

    columns = np.stack([ids, [NO_TOKEN, *ids[:-1]], np.arange(len(ids))])
    columns = np.pad(columns, ((0, 0), (0, -len(ids) % chunk)), constant_values=PADDING)
    table = jnp.arange(1, -(-len(ids) // 8) + 1)[None]  # after the scratch page
    layers = empty_pages(config, table.size + 1, 8, jnp.float32)
    cache, pieces = [LayerCache(pages, table, jnp.zeros(1, jnp.int32)) for pages in layers], []
    for start in range(0, len(ids), chunk):
        logits, cache = feed(params, cache, *columns[:, start : start + chunk])
        pieces.append(logits)
    return np.concatenate(pieces)[: len(ids)]


@pytest.mark.parametrize("chunk", [1, 5])
def test_cached_decoding_equals_the_full_pass_with_window_4_and_12_tokens(chunk):
    config = SMALL.resolve(50)
    params = random_params(config)
    expected = full_logits(config, params, IDS)
    np.testing.assert_allclose(cached_logits(config, params, IDS, chunk), expected, atol=1e-4)


@pytest.mark.parametrize("chunk", [1, 48])
def test_cached_decoding_on_the_reference_weights_beyond_window_and_context(chunk):
    ids = np.concatenate([reference.FORWARD["inputs"][0], reference.TRAINING["batches"][0].ravel()])
    logits = cached_logits(reference.CONFIG, reference.weights(), ids, chunk)
    assert len(ids) > 3 * reference.CONFIG.context
    np.testing.assert_allclose(logits[:160], reference.FORWARD["logits"][0], atol=1e-4)
    expected = full_logits(reference.CONFIG, reference.weights(), ids)
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_every_parameter_has_its_documented_initial_value():
    params = init_params(ModelConfig(depth=2, width=192, heads=48).resolve(500), seed=0)
    bound = np.sqrt(3 / 192)
    exact = {"out": 0, "down": 0, "smear_scale": 0, "backout_scale": 0.2}
    exact |= {"resid_scales": [1.15, 1.05], "x0_scales": [0.2, 0.05]}
    normal = {"embedding": 0.8, "head": 0.001}
    uniform = dict.fromkeys(["query", "key", "value", "layer1"], (-bound, bound))
    uniform |= {"up": (-0.4 * bound, 0.4 * bound), "value_gate": (0, 0.02), "smear_gate": (0, 0.02)}
    for name, value in params.items():
        kind = name.split(".")[-2] if "." in name else name
        assert value.dtype == jnp.float32
        if kind in exact:
            np.testing.assert_allclose(value, exact[kind], rtol=1e-6)
        elif kind in normal:
            assert float(value.std()) == pytest.approx(normal[kind], rel=0.02)
            assert abs(value.mean()) < 0.02 * normal[kind] < abs(value).max() / 150
        else:
            low, high = uniform[kind]
            slack = 8 * (high - low) / value.size
            assert low - 1e-7 <= value.min() < low + slack and high - slack < value.max() <= high
    assert not np.array_equal(
        params["blocks.0.attention.key.kernel"], params["blocks.1.attention.key.kernel"]
    )


def test_bfloat16_computes_in_bfloat16_and_keeps_float32_weights():
    config, params, ids = reference.CONFIG, reference.weights(), reference.FORWARD["inputs"]
    hidden = jax.eval_shape(lambda p: bind(config, p, Compute("bfloat16"))(ids)[0], params)
    assert hidden.dtype == jnp.bfloat16
    grads = jax.eval_shape(
        jax.grad(lambda p: token_nats(bind(config, p, Compute("bfloat16")), ids, ids).sum()), params
    )
    assert {grad.dtype for grad in grads.values()} == {jnp.dtype("float32")}
    error = full_logits(config, params, ids[0], "bfloat16") - reference.FORWARD["logits"][0]
    assert 1e-4 < np.abs(error).mean() < 0.05

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import REPLIES, TINY, full_logits, log_softmax, random_model, write_jsonl

from nanochat_jax.config import EngineConfig, Sampling
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import complete
from nanochat_jax.inference.weights import Weights
from nanochat_jax.model.experiments import load_experiment
from nanochat_jax.model.kernels.cpu import inference_matmul
from nanochat_jax.model.layers import Prepared
from nanochat_jax.model.quantization import Quantized, dequantized, quantize
from nanochat_jax.runs import scores

RNG = np.random.default_rng(0)
KERNEL = (RNG.normal(size=(64, 40)) * np.logspace(-3, 3, 40)[None]).astype(np.float32)
KERNEL[:, 7] = 0


def test_each_output_is_rounded_on_its_own_scale_and_thin_weights_stay():
    weights = quantize({"a.kernel": KERNEL, "gate.kernel": KERNEL[:, :4], "gain": KERNEL[0]})
    assert [isinstance(weight, Quantized) for weight in weights.values()] == [True, False, False]
    assert weights["a.kernel"].values.dtype == np.int8
    error = np.abs(dequantized("a.kernel", weights["a.kernel"]) - KERNEL).max(0)
    assert (error <= np.abs(KERNEL).max(0) / 253).all()


@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_a_product_in_integers_loses_nothing_to_a_channel_that_is_far_larger(tokens):
    matrix = quantize({"a.kernel": KERNEL})["a.kernel"]
    x = RNG.normal(size=(tokens, 64)).astype(np.float32)
    x[:, 3], x[1:2] = 100, 0
    exact = x @ np.asarray(matrix.rows()).T
    rounding = (
        100 / 127 / 252 * np.linalg.norm(KERNEL, axis=0)
    )  # one digit would give 252 times this
    assert (np.abs(jax.jit(inference_matmul)(x, matrix) - exact) <= 2 * rounding[None]).all()
    on_a_gpu = Prepared(matrix, (30, 40)).multiply(x, "gpu")
    np.testing.assert_allclose(on_a_gpu, exact[:, 30:], rtol=1e-3, atol=0.1)


def test_the_engine_computes_what_the_scorer_does():
    plain = random_model(replace(TINY, width=64))
    model, prompt = plain.quantized(), list(range(40))
    sampling = Sampling(temperature=0, max_tokens=8, logprobs=0)
    [reply] = complete(Engine(model, EngineConfig(rows=1)), [prompt], sampling)
    ours = [output.logprobs.chosen for output in reply.tokens]

    def by_full_pass(params):
        logprobs = log_softmax(full_logits(model.config, params, prompt + reply.ids))
        return logprobs[np.arange(39, 39 + len(ours)), reply.ids]

    np.testing.assert_allclose(ours, by_full_pass(model.params), atol=2e-3)
    assert np.abs(ours - by_full_pass(plain.params)).max() > 5e-3


def test_the_commands_take_the_flag_and_a_runs_own_scores_stay_apart(cli, chat, tmp_path):
    int8 = "--quantize", "int8"
    assert cli("chat", chat, "--prompt", "hi", "--temperature", 0, *int8)[1] == REPLIES["hi"] + "\n"
    text = write_jsonl(tmp_path / "rounded.jsonl", [{"text": "Once upon a time there was a dog."}])
    exact, rounded = (
        json.loads(cli("eval", chat, "--tasks", "bpb", "--data", text, "--json", *flags)[1])
        for flags in ((), int8)
    )
    [exact], [rounded] = exact["scores"], rounded["scores"]
    assert 0 < abs(rounded["value"] / exact["value"] - 1) < 0.02
    [scored] = json.loads(cli("score", chat, text, "--json", *int8)[1])
    assert scored["bits_per_byte"] == pytest.approx(rounded["value"])
    assert [s.value for s in scores.saved(chat)[1] if s.name == exact["name"]] == [exact["value"]]
    assert "needs a text" in cli("eval", chat, "--tasks", "bpb", *int8)[2]


REWEIGHTED = """
from flax import nnx
from nanochat_jax.experiment import GPT, MLP

class Changed(MLP):
    def __call__(self, x):
        self.up.kernel = nnx.Param(2 * self.up.kernel[...])
        hidden = self.up(x)
        return nnx.remat(lambda layer, hidden: layer(hidden))(self.down, hidden)

class Model(GPT):
    def __init__(self, config, dtype, rngs):
        super().__init__(config, dtype, rngs)
        self.blocks[0].mlp = Changed(config, rngs)
"""


def test_the_engines_own_matrices_give_way_to_a_layer_that_changes_or_transforms_them(tmp_path):
    (tmp_path / "own.py").write_text(REWEIGHTED)
    model = random_model(load_experiment(replace(TINY, architecture=str(tmp_path / "own.py"))))
    ids = np.arange(9, dtype=np.int32)

    @jax.jit
    def by_the_engines_weights(weights):
        bound = weights.bound(model.config, model.compute)
        assert bound.head.prepared.stands_for(bound.head.kernel)
        return bound.logits(bound(ids[None])[0])[0]

    found = by_the_engines_weights(Weights.of(model.params, model.compute))
    np.testing.assert_allclose(found, full_logits(model.config, model.params, ids), atol=1e-4)

from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import TINY, full_logits, random_model

from nanochat_jax.config import Sampling
from nanochat_jax.errors import PromptTooLong, UserError
from nanochat_jax.inference import engine as engine_module
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.sampling import RowSampling, sample
from nanochat_jax.inference.text import complete

MODEL = random_model(replace(TINY, context=160, short_window=16))
BOS = MODEL.tokenizer.control.bos
# A head that gives the control tokens the logit 0, so that greedy text never ends by itself.
MODEL.params["head.kernel"] = MODEL.params["head.kernel"].at[:, BOS:].set(0)


def prompt(length):
    return [BOS, *np.random.default_rng(length).integers(0, BOS, length - 1).tolist()]


@pytest.mark.parametrize("length", [1, 64, 65, 160])
def test_greedy_text_equals_the_full_pass_across_chunks_and_past_the_context(length):
    sampling = Sampling(temperature=0, max_tokens=400 - length)
    [reply] = complete(Engine(MODEL), [prompt(length)], sampling)
    assert (len(reply.ids), reply.finish_reason) == (400 - length, "length")
    logits = full_logits(MODEL.config, MODEL.params, prompt(length) + reply.ids)[length - 1 : -1]
    chosen = logits[np.arange(len(logits)), reply.ids]
    np.testing.assert_allclose(chosen, logits.max(-1), atol=1e-4)
    assert reply.text == MODEL.tokenizer.decode(reply.ids)


def test_requests_that_share_the_engine_get_what_they_would_alone():
    requests = [
        (
            prompt(length),
            Sampling(temperature=length % 3 / 2, max_tokens=5 + length % 23, seed=length),
        )
        for length in (3, 150, 20, 70, 1, 131, 9)
    ]
    alone = [complete(Engine(MODEL), [ids], sampling)[0].ids for ids, sampling in requests]
    engine, together = Engine(MODEL, rows=3), {}
    engine.warm_up()
    compiled = engine_module._forward._cache_size()
    cancelled = engine.add(prompt(5), Sampling(temperature=0))
    for tick in range(1000):
        if tick % 2 and requests:
            together[engine.add(*requests.pop(0))] = []
        if tick == 6:
            engine.cancel(cancelled)
        for output in engine.step():
            assert output.request != cancelled or tick < 6
            if output.request != cancelled and output.token is not None:
                together[output.request].append(output.token)
    assert list(together.values()) == alone and not engine.busy
    assert engine_module._forward._cache_size() == compiled


def test_16_samples_of_flat_logits_have_independent_first_tokens():
    flat = replace(MODEL, params=MODEL.params | {"head.kernel": 0 * MODEL.params["head.kernel"]})
    sampling = Sampling(temperature=1, max_tokens=1, seed=0)
    replies = complete(Engine(flat, rows=3), [[BOS]] * 16, sampling)
    assert len({tuple(reply.ids) for reply in replies}) >= 13


@pytest.mark.parametrize(("temperature", "top_k"), [(1, 0), (0.5, 0), (2, 3), (1, 1), (1, 99)])
def test_sampling_follows_the_distribution(temperature, top_k):
    logits, draws = np.array([1, -1, 2, 0, 0.001], np.float32), 20_000
    settings = RowSampling.of([(temperature, top_k, 7)] * draws)
    tokens = jax.jit(sample)(np.tile(logits, (draws, 1)), settings, np.arange(draws))
    weights = np.exp(logits / temperature) * (logits >= np.sort(logits)[-min(top_k, 5)])
    frequencies = np.bincount(tokens, minlength=5) / draws
    np.testing.assert_allclose(frequencies, weights / weights.sum(), atol=0.012)
    assert not frequencies[weights == 0].any()


def test_prompts_that_the_device_would_mangle_are_refused():
    with pytest.raises(PromptTooLong, match="161 tokens"):
        Engine(MODEL).add(prompt(161), Sampling())
    for ids in ([], [256], [-1]):
        with pytest.raises(UserError, match="from 0 to 255"):
            Engine(MODEL).add(ids, Sampling())

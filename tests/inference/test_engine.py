import random
from collections import Counter, defaultdict
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import ENDLESS, SUM, conversation, full_logits, log_softmax, random_params

from nanochat_jax.config import EngineConfig, Sampling
from nanochat_jax.data.chat_format import chat_prompt
from nanochat_jax.data.store import PreparedData
from nanochat_jax.errors import PromptTooLong, UserError
from nanochat_jax.inference import model_runner
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import complete
from nanochat_jax.inference.tools import CALCULATOR
from nanochat_jax.inference.trained import load
from nanochat_jax.model.kernels import Compute

BOS = ENDLESS.tokenizer.control.bos
THREE_ROWS = EngineConfig(rows=3)
LONGEST = 400  # tokens in a prompt and its reply


def prompt(length):
    return [BOS, *np.random.default_rng(length).integers(0, BOS, length - 1).tolist()]


def logits_before(model, ids, reply):
    """Pads to one length, so that the full pass is compiled once for each model."""
    padded = np.pad(ids + reply, (0, LONGEST - len(ids + reply)))
    return full_logits(model.config, model.params, padded)[len(ids) - 1 :][: len(reply)]


@pytest.mark.parametrize("length", [1, 32, 33, 160])
def test_greedy_text_equals_the_full_pass_across_chunks_and_past_the_context(length):
    sampling = Sampling(temperature=0, max_tokens=LONGEST - length, logprobs=0)
    [reply] = complete(Engine(ENDLESS), [prompt(length)], sampling)
    assert (len(reply.ids), reply.finish_reason) == (LONGEST - length, "length")
    exact = log_softmax(logits_before(ENDLESS, prompt(length), reply.ids))
    np.testing.assert_allclose(exact[np.arange(len(exact)), reply.ids], exact.max(-1), atol=1e-4)
    reported = [output.logprobs.chosen for output in reply.outputs]
    np.testing.assert_allclose(reported, exact.max(-1), atol=1e-4)
    assert reply.text == ENDLESS.tokenizer.decode(reply.ids)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_mix_on_trained_weights_gives_each_request_what_it_gets_alone(
    base, data, seed, compilations
):
    model, rng = load(base), random.Random(seed)
    text = PreparedData.open(data).train.tokens[:300].tolist()
    engine = Engine(model, EngineConfig(rows=6, pages=20, page_size=8, chunk=8))
    engine.warm_up()
    compilations.clear()
    asked, got, cancelled = {}, defaultdict(list), set()
    while len(asked) < 40 or engine.busy:
        if len(asked) < 40 and rng.random() < 0.2:
            ids = [BOS, *text[rng.choice([1, 1, 90, rng.randrange(200)]) :][: rng.randrange(64)]]
            sampling = Sampling(temperature=0, max_tokens=rng.randint(1, 120), logprobs=0)
            if rng.random() < 0.4:
                knobs = {"top_k": rng.choice([0, 5, 99]), "top_p": rng.choice([1, 0.9])}
                knobs |= {"presence_penalty": rng.choice([0, 1]), "seed": rng.randrange(99)}
                sampling = replace(sampling, temperature=1, **knobs)
            asked[engine.add(ids, sampling)] = ids, sampling
        if rng.random() < 0.02 and (live := [request for request in asked if request in engine]):
            cancelled.add(victim := rng.choice(live))
            engine.cancel(victim)
        for output in engine.step():
            assert output.request not in cancelled
            got[output.request].append(output)
    totals = engine.scheduler.totals
    assert cancelled and totals.preemptions and totals.reused_tokens
    assert engine.scheduler.pool.free == 20 and not compilations

    alone = Engine(model, EngineConfig(rows=1, share_prefixes=False))
    for request, (ids, sampling) in asked.items():
        expected = complete(alone, [ids], sampling)[0].outputs
        expected = expected[: len(got[request])] if request in cancelled else expected
        assert [o.token for o in got[request]] == [o.token for o in expected]
        # A small model often picks the same token from the wrong keys. These would move.
        chosen = [[o.logprobs.chosen for o in outputs] for outputs in (got[request], expected)]
        np.testing.assert_allclose(*chosen, atol=1e-4)


def test_the_count_of_compilations_sees_one(compilations):
    jax.jit(lambda x: x + 1)(np.ones(3))
    assert compilations


def test_attention_reads_no_page_that_is_unused_or_outside_its_window():
    sampling = Sampling(temperature=0, max_tokens=30, logprobs=0)
    [expected] = complete(Engine(ENDLESS, THREE_ROWS), [prompt(100)], sampling)
    engine, outputs = Engine(ENDLESS, THREE_ROWS), []
    engine.add(prompt(100), sampling)
    while not outputs:
        outputs += engine.step()
    held = engine.scheduler.running[0].pages
    for layer, pages in enumerate(engine._runner._pages.layers):
        first = max(0, 100 - ENDLESS.config.window(layer)) // 16
        assert first == (5, 0)[layer]
        # Masking wouldn't hide a NaN, since 0 × NaN is NaN.
        poisoned = np.setdiff1d(np.arange(1, engine.layout.pages + 1), held[first:])
        engine._runner._pages.layers[layer] = pages._replace(
            values=pages.values.at[poisoned].set(np.nan)
        )
    for _ in range(11):  # to the end of the last page that it holds
        outputs += engine.step()
    assert [o.logprobs for o in outputs] == [o.logprobs for o in expected.outputs[:12]]


def test_penalties_count_what_was_generated_and_not_the_prompt():
    sampling = Sampling(temperature=0, max_tokens=60, presence_penalty=0.7, frequency_penalty=0.4)
    [reply] = complete(Engine(ENDLESS), [prompt(150)], sampling)
    assert max(Counter(reply.ids).values()) > 1
    for place, logits in enumerate(logits_before(ENDLESS, prompt(150), reply.ids)):
        counts = np.bincount(reply.ids[:place], minlength=256) if place else np.zeros(256)
        assert reply.ids[place] == (logits - 0.7 * (counts > 0) - 0.4 * counts).argmax()


def test_16_samples_of_flat_logits_have_independent_first_tokens():
    head = {"head.kernel": 0 * ENDLESS.params["head.kernel"]}
    flat, sampling = replace(ENDLESS, params=ENDLESS.params | head), Sampling(max_tokens=1, seed=0)
    replies = complete(Engine(flat, THREE_ROWS), [[BOS]] * 16, replace(sampling, top_k=0))
    assert len({tuple(reply.ids) for reply in replies}) >= 13


def test_the_model_goes_on_from_the_calculators_result(chat):
    model = load(chat)
    ids, _ = chat_prompt(conversation("sum"), model.tokenizer, 64)
    [reply] = complete(Engine(model), [ids], Sampling(temperature=0, logprobs=0), tools=CALCULATOR)
    assert reply.parts == SUM
    exact = log_softmax(logits_before(model, ids, reply.ids))
    for output, row in zip(reply.tokens, exact, strict=True):
        expected = None if output.forced else pytest.approx(row[output.token], abs=1e-4)
        assert (output.logprobs and output.logprobs.chosen) == expected


def test_bfloat16_follows_float32():
    sampling = Sampling(temperature=0, max_tokens=40, logprobs=0)
    [reply] = complete(
        Engine(replace(ENDLESS, compute=Compute("bfloat16"))), [prompt(50)], sampling
    )
    exact = log_softmax(logits_before(ENDLESS, prompt(50), reply.ids))[np.arange(40), reply.ids]
    assert np.abs([output.logprobs.chosen for output in reply.outputs] - exact).mean() < 0.1


def test_a_failed_step_ends_the_running_requests_and_keeps_those_that_wait(monkeypatch):
    engine, sampling = Engine(ENDLESS), Sampling(temperature=0, max_tokens=5)
    [expected] = complete(engine, [prompt(40)], sampling)
    running, waiting = engine.add(prompt(9), sampling), engine.add(prompt(40), sampling)
    engine.step()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(model_runner, "step_for", lambda *_: 1 / 0)
        engine.step()
    assert running not in engine and waiting in engine
    assert [output.token for _ in range(5) for output in engine.step()] == expected.ids


def test_what_the_device_would_mangle_is_refused():
    with pytest.raises(PromptTooLong, match="161 tokens"):
        Engine(ENDLESS).add(prompt(161), Sampling())
    for ids in ([], [256], [-1]):
        with pytest.raises(UserError, match="from 0 to 255"):
            Engine(ENDLESS).add(ids, Sampling())
    with pytest.raises(UserError, match="can need 11 pages"):
        Engine(ENDLESS, EngineConfig(pages=10))


def test_new_weights_replace_the_old_ones_and_their_cached_prefixes():
    other = replace(ENDLESS, params=random_params(ENDLESS.config, seed=1))
    prompts, greedy = [[ENDLESS.tokenizer.control.bos, *range(40)]], Sampling(0, max_tokens=8)
    engine = Engine(ENDLESS)
    [before] = complete(engine, prompts, greedy)
    engine.set_weights(other.params)
    [after], [expected] = (complete(one, prompts, greedy) for one in (engine, Engine(other)))
    assert after.ids == expected.ids != before.ids

"""Running ahead and a GPU's shapes and weights, all on a CPU and against its plain steps."""

import random
from dataclasses import replace

import numpy as np
import pytest
from helpers import ENDLESS, conversation, random_params

from nanochat_jax.config import EngineConfig, Sampling
from nanochat_jax.data.chat_format import chat_prompt
from nanochat_jax.inference import model_runner, step
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import complete
from nanochat_jax.inference.model_runner import ModelRunner
from nanochat_jax.inference.tools import CALCULATOR
from nanochat_jax.inference.trained import load
from nanochat_jax.model.kernels import Compute

BOS = ENDLESS.tokenizer.control.bos
GREEDY = Sampling(temperature=0, max_tokens=12, logprobs=0)


def gpu_engine(model, runs_ahead=True, **settings):
    """Runs a GPU's programs on this CPU. With one size of KV cache, the tests share them."""
    config = EngineConfig(**{"rows": 1, "pages": 48, "decoding": "xla"} | settings)
    engine = Engine(replace(model, compute=Compute(platform="gpu")), config)
    assert engine.runs_ahead
    engine.runs_ahead = runs_ahead
    return engine


def assert_same(outputs, expected):
    assert [o._replace(logprobs=None) for o in outputs] == [
        o._replace(logprobs=None) for o in expected
    ]
    # A small model often picks the same token from the wrong keys. These would move.
    chosen = [[o.logprobs.chosen for o in side if o.logprobs] for side in (outputs, expected)]
    np.testing.assert_allclose(*chosen, atol=1e-4)


def random_traffic(engine, seed, cancels):
    """Adds requests at random, and returns each one's outputs, and which were cancelled."""
    asking, timing = random.Random(seed), random.Random(seed)
    replies, cancelled = {}, set()
    prompts = [chat_prompt(conversation("sum"), engine.model.tokenizer, 64)[0]]
    prompts += [[prompts[0][0], *asking.choices(range(97, 123), k=k)] for k in (0, 7, 16, 60)]
    while len(replies) < 80 or engine.busy:
        if len(replies) < 80 and timing.random() < 0.3:
            sampling = Sampling(
                temperature=asking.choice([0, 0, 1, 5]),
                top_k=asking.choice([0, 5, 99]),
                top_p=asking.choice([1, 0.9]),
                presence_penalty=float(asking.random() < 0.1),
                max_tokens=asking.randint(1, 120),
                stop=asking.choice([(), (), ("e",)]),
                seed=asking.randrange(3),
                logprobs=asking.choice([None, 0, 0]),
            )
            if sampling.temperature > 1:  # a cut would fall among unseen tokens, whose logits tie
                sampling = replace(sampling, top_k=5 if sampling.top_k == 5 else 0, top_p=1)
            replies[
                engine.add(asking.choice([prompts[0], *prompts]), sampling, tools=CALCULATOR)
            ] = []
        if cancels and timing.random() < 0.03 and (live := [r for r in replies if r in engine]):
            cancelled.add(victim := timing.choice(live))
            engine.cancel(victim)
        for output in engine.step():
            assert output.request not in cancelled
            replies[output.request].append(output)
    return replies, cancelled


@pytest.mark.parametrize("seed", [4, 5])
def test_running_ahead_changes_no_reply_of_a_random_mix(chat, seed, compilations, events):
    model, sizes = load(chat), {"pages": 18, "page_size": 4, "chunk": 8}
    alone = Engine(model, EngineConfig(rows=1, share_prefixes=False))
    expected, _ = random_traffic(alone, seed, cancels=False)

    engine = gpu_engine(model, rows=4, **sizes)
    engine.warm_up()
    compilations.clear()
    replies, cancelled = random_traffic(engine, seed, cancels=True)
    for request, outputs in replies.items():
        assert_same(outputs, expected[request][: len(outputs) if request in cancelled else None])
    totals, every = engine.scheduler.totals, [o for reply in replies.values() for o in reply]
    assert cancelled and totals.preemptions and totals.reused_tokens and "ahead" in events
    assert any(output.forced for output in every)
    assert engine.scheduler.pool.free == 18 and not compilations


@pytest.fixture
def events(monkeypatch):
    """Lists the runner's calls: "ahead" for a pass that takes its tokens from the one before."""
    events, dispatch, wait = [], ModelRunner._dispatch, ModelRunner.wait

    def dispatched(runner, pieces, shape, needs, last=None):
        events.append("ahead" if last else "start")
        return dispatch(runner, pieces, shape, needs, last)

    def waited(*arguments):
        events.append("wait")
        return wait(*arguments)

    monkeypatch.setattr(ModelRunner, "_dispatch", dispatched)
    monkeypatch.setattr(ModelRunner, "wait", waited)
    return events


def test_each_step_is_started_before_the_last_is_waited_for_also_past_the_context(events):
    sampling = replace(GREEDY, max_tokens=200)
    [reply] = complete(gpu_engine(ENDLESS), [[BOS, 1, 2]], sampling)
    assert events == ["start", "start"] + ["ahead", "wait"] * 200  # nothing waits for the prefill
    [expected] = complete(gpu_engine(ENDLESS, runs_ahead=False), [[BOS, 1, 2]], sampling)
    assert reply == expected


def test_a_request_that_ends_or_joins_costs_the_others_no_pass(events):
    engine = gpu_engine(ENDLESS, rows=4)
    for tokens in (4, 12, 12, 12, 4):  # the last takes the place of the first
        engine.add([BOS], replace(GREEDY, max_tokens=tokens))
    while engine.busy:
        engine.step()
    assert events == ["start"] + ["ahead", "wait"] * 12


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("length", [2, 33, 150])
def test_a_repeat_from_the_prefix_cache_is_the_same_to_the_last_bit(length, samples):
    engine, prompts = gpu_engine(ENDLESS, rows=4), [[BOS, *range(length - 1)]] * samples
    sampling = Sampling(temperature=1, max_tokens=12, seed=1, logprobs=5)
    first = complete(engine, prompts, sampling)
    reused = engine.scheduler.totals.reused_tokens
    second = complete(engine, prompts, sampling)
    assert engine.scheduler.totals.reused_tokens - reused == samples * (length - 1)
    assert [(r.ids, r.logprobs) for r in first] == [(r.ids, r.logprobs) for r in second]


def test_a_request_that_is_preempted_and_back_within_a_step_is_decoded_again():
    def run(engine):
        for _ in range(2):
            engine.add([BOS], GREEDY)
        outputs, scheduler = engine.step() + engine.step(), engine.scheduler
        plan = scheduler.plan

        def preempt_and_plan():
            scheduler.waiting.append(newest := scheduler.running[-1])
            scheduler.remove(newest)
            scheduler.totals.preemptions += 1
            scheduler.pool.take()  # the page that running ahead wrote to
            scheduler.plan = plan
            return plan()

        scheduler.plan = preempt_and_plan
        return outputs + engine.step() + engine.step()

    ahead, plain = (
        gpu_engine(ENDLESS, on, rows=2, page_size=2, pages=None) for on in (True, False)
    )
    assert_same(run(ahead), run(plain))


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["_dispatch", "wait"])
def test_an_error_with_a_step_in_flight_spares_the_requests_that_wait(error, where, monkeypatch):
    def fail(*_):
        raise error

    [expected] = complete(Engine(ENDLESS), [[BOS, 5]], GREEDY)
    engine = gpu_engine(ENDLESS)
    running, waiting = engine.add([BOS], GREEDY), engine.add([BOS, 5], GREEDY)
    engine.step()
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(ModelRunner, where, fail)
        engine.step()
    assert running not in engine and waiting in engine
    outputs = [output._replace(request=0) for _ in range(13) for output in engine.step()]
    assert_same(outputs, expected.outputs)


def test_a_step_in_flight_does_not_outlive_its_weights():
    other, engine = replace(ENDLESS, params=random_params(ENDLESS.config, 1)), gpu_engine(ENDLESS)
    [before] = complete(engine, [[BOS]], GREEDY)
    engine.set_weights(other.params)
    [after], [expected] = (complete(one, [[BOS]], GREEDY) for one in (engine, Engine(other)))
    assert after.ids == expected.ids != before.ids


def test_a_gpus_engine_gives_the_same_replies_in_narrow_tables_and_wide_ones(monkeypatch):
    shapes, feed = set(), model_runner._feed

    def noted(pieces, shape, last_rows):
        shapes.add(shape)
        return feed(pieces, shape, last_rows)

    prompts = [[BOS, *range(length)] for length in (3, 40)]
    sampling, engine = replace(GREEDY, max_tokens=150), gpu_engine(ENDLESS)
    expected = complete(Engine(ENDLESS), prompts, sampling)
    monkeypatch.setattr(model_runner, "_feed", noted)
    for reply, plain in zip(complete(engine, prompts, sampling), expected, strict=True):
        assert_same(reply.outputs, plain.outputs)
    assert [len(names) for names in engine._runner._weights.matrices].count(
        3
    ) == ENDLESS.config.depth
    assert shapes == {(1, 32, 2), (4, 32, 11), (1, 1, 2), (1, 1, 11)}


def test_only_three_matrices_of_one_height_are_joined():
    heights = {"a.": (4, 4, 4), "b.": (4, 2, 4), "c.": (4, 4)}
    params = {
        layer + name: np.ones((height, 3))
        for layer in heights
        for name, height in zip(
            ("query.kernel", "key.kernel", "value.kernel"), heights[layer], strict=False
        )
    }
    matrices = step.Weights.of(params, Compute(platform="gpu")).matrices
    assert list(matrices) == [*((name,) for name in list(params)[3:]), tuple(params)[:3]]
    assert matrices[tuple(params)[:3]].shape == (9, 4)

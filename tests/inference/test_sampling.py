import jax
import numpy as np
import pytest
from helpers import log_softmax

from nanochat_jax.config import Sampling
from nanochat_jax.inference.sampling import (
    ALL_NEEDS,
    Adjustments,
    Batch,
    Needs,
    _top,
    finish,
    from_shortlist,
    pack,
    read_logprobs,
)
from nanochat_jax.inference.scheduler import Request
from nanochat_jax.inference.steering import Steering

# More tokens than the shortlist holds, so that both ways of sampling are reached.
LOGITS = np.random.default_rng(0).normal(0, 1.5, 300).astype(np.float32)
COUNTS = np.zeros(300, np.float32)
COUNTS[np.argsort(-LOGITS)[:3]] = [1, 3, 0]
PROMPT = [int(np.argsort(-LOGITS)[3]), int(LOGITS.argmin())]
DRAWS = 8000
SETTINGS = [
    Sampling(temperature=1, top_k=0),
    Sampling(temperature=0.5, top_k=0),
    Sampling(temperature=2, top_k=3),
    Sampling(temperature=1, top_k=1),
    Sampling(temperature=2, top_k=64),
    Sampling(temperature=2, top_k=65),
    Sampling(temperature=1, top_k=999),
    Sampling(temperature=1, top_k=0, top_p=0.5),
    Sampling(temperature=1, top_k=0, top_p=0),
    Sampling(temperature=1, top_k=10, top_p=0.7),
    Sampling(temperature=1.5, top_k=100, top_p=0.7),
    Sampling(temperature=0.7, top_k=5, presence_penalty=0.5, frequency_penalty=0.3),
    Sampling(temperature=0.7, top_k=0, frequency_penalty=-0.5),
    Sampling(temperature=1e-30, top_k=0),
    Sampling(temperature=0, presence_penalty=2),
    Sampling(temperature=2, top_k=0, min_p=0.3),
    Sampling(temperature=2, top_k=0, min_p=1),
    Sampling(temperature=1, top_k=20, top_p=0.9, min_p=0.2),
    Sampling(temperature=1, top_k=0, repetition_penalty=1.5),
    Sampling(temperature=1, top_k=8, repetition_penalty=0.8, presence_penalty=1),
]


shortlist = jax.jit(from_shortlist, static_argnums=1)


def request_for(wanted):
    """One whose prompt is the tokens in PROMPT, and that has sampled those in COUNTS."""
    sampled = np.repeat(np.arange(len(COUNTS)), COUNTS.astype(int)).tolist()
    steering = Steering.if_needed(wanted, None)
    for token in sampled if steering else ():
        steering.add(token)
    return Request(0, PROMPT + sampled, wanted, steering=steering)


def draw(settings, positions, seed=7, platform="cpu"):
    packed = np.array([pack(one, seed) for one in settings], np.int32)
    batch = Batch(np.tile(LOGITS, (len(settings), 1)), packed, np.asarray(positions, np.int32))
    requests = {one: request_for(one) for one in set(settings)}
    adjustments = Adjustments.neutral(*batch.logits.shape)
    for row, request in enumerate(map(requests.get, settings)):
        if request.steering:
            request.steering.fill(request.ids, *(array[row] for array in adjustments))
    needs = Needs.of(list(requests.values()))
    tokens = shortlist(batch, platform)
    return finish(batch, adjustments if needs.adjustments else None, tokens, needs, platform)


def distribution(wanted):
    logits = LOGITS.copy()
    for token in {*PROMPT, *np.flatnonzero(COUNTS)}:
        logits[token] *= wanted.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    logits = logits - wanted.presence_penalty * (COUNTS > 0) - wanted.frequency_penalty * COUNTS
    order = np.argsort(-logits)[: wanted.top_k or None]
    weights = np.exp((logits[order] - logits.max()).astype(float) / (wanted.temperature or 1e-30))
    weights = weights[: np.searchsorted(np.cumsum(weights) / weights.sum(), wanted.top_p) + 1]
    weights = weights[weights >= wanted.min_p * weights[0]]
    chances = np.zeros(len(logits))
    chances[order[: len(weights)]] = weights / weights.sum()
    return chances


@pytest.mark.parametrize("wanted", SETTINGS)
def test_sampling_follows_the_distribution(wanted):
    seen = np.bincount(draw([wanted] * DRAWS, range(DRAWS))[0], minlength=len(LOGITS))
    expected = DRAWS * distribution(wanted)
    assert not seen[expected == 0].any()
    assert (np.abs(seen - expected) <= 4 * np.sqrt(expected) + 2).all()


def test_a_row_draws_the_same_whatever_its_neighbours_ask_for():
    for position in range(5):
        together = draw(SETTINGS, [position] * len(SETTINGS))[0].tolist()
        assert together == [draw([one], [position])[0][0] for one in SETTINGS]


def test_the_next_seed_is_not_the_same_stream_one_token_on():
    wanted = [Sampling(temperature=2, top_k=0)] * 200
    first, second = (np.asarray(draw(wanted, range(200), seed)[0]) for seed in (1, 2))
    for a, b in ((first, second), (first[1:], second[:-1]), (first[:-1], second[1:])):
        assert np.mean(a == b) < 0.1


def test_a_gpus_programs_draw_what_a_cpus_draw():
    for position in range(50):
        positions = [position] * len(SETTINGS)
        expected = draw(SETTINGS, positions)[0].tolist()
        assert draw(SETTINGS, positions, platform="gpu")[0].tolist() == expected


@pytest.mark.parametrize("platform", ["gpu", "cpu"])
def test_only_a_cpus_sampling_has_a_loop_and_none_has_a_conditional(platform):
    def every_program(batch, adjustments):
        tokens = from_shortlist(batch, platform)
        return [finish(batch, adjustments, tokens, needs, platform) for needs in ALL_NEEDS]

    batch = Batch(LOGITS[None], np.array([pack(Sampling(), 0)], np.int32), np.zeros(1, np.int32))
    traced = jax.jit(every_program).trace(batch, Adjustments.neutral(1, 300))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("stablehlo.while" in text) == (platform == "cpu")
    assert "stablehlo.case" not in text and "stablehlo.if" not in text


@pytest.mark.parametrize(
    ("vocab", "platform"), [(40, "gpu"), (300, "gpu"), (5001, "gpu"), (20_001, "cpu")]
)
def test_two_short_sorts_give_top_k_even_among_equal_logits(vocab, platform):
    logits = np.random.default_rng(0).normal(0, 3, (4, vocab)).round().astype(np.float32) + 0.5
    logits[1], logits[2] = 1, np.arange(vocab)  # all equal, and all the largest in a few groups
    values, ids = jax.jit(_top, static_argnums=(1, 2))(logits, 64, platform)
    expected = np.argsort(-logits, stable=True)[:, :64]
    np.testing.assert_array_equal(ids, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(logits, expected, 1))


def test_logprobs_are_the_models_own():
    wanted = [Sampling(temperature=0.3, presence_penalty=2, logprobs=top) for top in (3, None, 0)]
    tokens, scores = draw(wanted, range(3))
    three, unasked, none = read_logprobs(scores, [3, None, 0])
    exact, likeliest = log_softmax(LOGITS), np.argsort(-LOGITS)[:3]
    assert (unasked, none.top) == (None, [])
    assert three.chosen == pytest.approx(exact[tokens[0]], abs=1e-5)
    np.testing.assert_allclose(three.top, np.column_stack([likeliest, exact[likeliest]]), atol=1e-5)


def test_rounding_never_drops_the_last_token_of_the_top_k():
    settings = Sampling(temperature=5, top_k=99)
    packed, needs = np.array([pack(settings, 0)], np.int32), Needs.of([request_for(settings)])
    last = np.argsort(-LOGITS[:256])[98]

    def sample(logits, position):
        batch = Batch(logits[None], packed, np.array([position], np.int32))
        return finish(batch, None, np.zeros(1, np.int32), needs, "cpu")[0].item()

    position = next(n for n in range(9999) if sample(LOGITS[:256], n) == last)
    shifts = np.random.default_rng(0).normal(0, 3, 2000).astype(np.float32)  # they change no rank
    assert {sample(LOGITS[:256] + shift, position) for shift in shifts} == {last}

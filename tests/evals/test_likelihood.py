import math
import random
import statistics
from dataclasses import replace

import numpy as np
import pytest
from helpers import ENDLESS, TINY, full_logits, log_softmax, random_model

from nanochat_jax.data.packing import Documents
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.evals import likelihood
from nanochat_jax.evals.chat import prompt_ids, score_chat_task
from nanochat_jax.evals.likelihood import (
    Continuation,
    Likelihood,
    bits_per_byte_error,
    score,
    validate_each,
)
from nanochat_jax.tasks.catalogue import open_task

TEXTS = ["a", "", "Café 🙂 " * 9, "x" * 200, "the cat sat " * 90, "y" * 201]
TOKENIZER = Tokenizer.train(["the cat sat Café"] * 9, 280)
MODEL = replace(random_model(replace(TINY, context=200), TOKENIZER.vocab_size), tokenizer=TOKENIZER)
BOS = TOKENIZER.control.bos
CONTEXT = ENDLESS.config.context


def nats_by_hand(ids):
    nats = []
    for start in range(0, len(ids) - 1, 200):
        window = ids[start : start + 201]
        logits = full_logits(MODEL.config, MODEL.params, (window[:-1] + [0] * 200)[:200])
        nats += list(-log_softmax(logits)[np.arange(len(window) - 1), window[1:]])
    return np.array(nats)


def logprobs_after(ids):
    padded = [*ids, *[0] * (CONTEXT - len(ids))]
    return log_softmax(full_logits(ENDLESS.config, ENDLESS.params, padded))[: len(ids)]


def validate(*arguments, **more):
    return sum(validate_each(*arguments, **more), Likelihood())


def documents(texts):
    ids = [[BOS, *TOKENIZER.encode(text)] for text in texts]
    return Documents(np.concatenate([*ids, [BOS]]), np.cumsum([0, *map(len, ids)]))


def test_score_covers_each_token_once_in_windows_that_do_not_overlap():
    for text, actual in zip(TEXTS, score(MODEL, TEXTS), strict=True):
        ids = TOKENIZER.encode(text)
        assert (actual.tokens, actual.bytes) == (len(ids), len(text.encode()))
        assert actual.nats == pytest.approx(nats_by_hand([BOS, *ids]).sum(), rel=1e-5)


def test_validation_is_the_sum_of_the_scores():
    total, expected = (
        validate(MODEL, documents(TEXTS * 3)),
        sum(score(MODEL, TEXTS * 3), Likelihood()),
    )
    assert (total.tokens, total.bytes) == (expected.tokens, 3 * len("".join(TEXTS).encode()))
    assert total.loss == pytest.approx(expected.nats / expected.tokens)
    assert total.perplexity == pytest.approx(math.exp(total.loss))
    assert total.bits_per_byte == pytest.approx(expected.nats / math.log(2) / expected.bytes)


@pytest.mark.parametrize("texts", [["z" * 5000], ["z" * 50] * 100])
def test_a_quick_validation_keeps_to_its_tokens(texts):
    assert validate(MODEL, documents(texts), most_tokens=300).tokens == 300


def test_masked_targets_and_control_tokens_are_left_out_of_bits_per_byte():
    ids = [BOS, 97, 98, 99, TOKENIZER.control.assistant_end]
    supervised = np.array([0, 0, 1, 1, 1, 0], bool)
    total = validate(MODEL, Documents(np.array([*ids, BOS]), np.array([0, 5]), supervised))
    nats = nats_by_hand(ids)
    assert total.loss == pytest.approx(nats[1:].mean(), rel=1e-5)
    assert total.bits_per_byte == pytest.approx(nats[1:3].mean() / math.log(2), rel=1e-5)


def test_the_error_of_bits_per_byte_is_that_of_a_bootstrap():
    rng = np.random.default_rng(0)
    sizes = rng.integers(10, 1000, 300)
    nats = sizes * rng.normal(1, 0.2, 300)
    documents = [Likelihood(n, s, n, s, s) for n, s in zip(nats, sizes, strict=True)]
    draws = rng.integers(300, size=(4000, 300))
    resampled = nats[draws].sum(1) / sizes[draws].sum(1) / math.log(2)
    assert bits_per_byte_error(documents, ENDLESS.config) == pytest.approx(
        (resampled.std(), 8), rel=0.05
    )


def test_continuations_in_batches_equal_each_one_alone():
    chance = random.Random(0)
    rows = [chance.choices(range(200), k=chance.randint(2, 250)) for _ in range(30)]
    rows += [[*rows[0][:-1], last] for last in range(100)]  # these share a row
    rows.append([*rows[1][:50], int(logprobs_after(rows[1][:50])[-1].argmax())])
    asked = [Continuation(row, max(1, len(row) - chance.randint(0, 9))) for row in rows[:-1]]
    asked.append(Continuation(rows[-1], len(rows[-1]) - 1))
    results = likelihood.score_continuations(ENDLESS, asked)
    for (ids, start, _), result in zip(asked, results, strict=True):
        count, inputs = len(ids) - start, ids[:-1][-CONTEXT:]
        logprobs = logprobs_after(inputs)[len(inputs) - count :]
        assert result.nats == pytest.approx(-logprobs[range(count), ids[start:]].sum(), abs=1e-3)
        assert result.is_greedy == (logprobs.argmax(1).tolist() == ids[start:])
        assert result.is_cropped == (len(ids) > CONTEXT + 1)
    assert results[-1].is_greedy and any(result.is_cropped for result in results)


def test_a_continuation_longer_than_the_context_is_scored_whole():
    found = list(likelihood.windows(Continuation(list(range(12)), 2), 4))
    assert found == [
        ([1, 2, 3, 4], [2, 3, 4, 5]),
        ([5, 6, 7, 8], [6, 7, 8, 9]),
        ([9, 10], [10, 11]),
    ]


def test_a_chat_answer_is_the_likeliest_of_the_items_letters(task_data):
    task = open_task("mmlu", task_data)
    problems, right = list(task.test()), []
    for problem in problems:
        logprobs = logprobs_after(prompt_ids(problem, ENDLESS.tokenizer))[-1]
        right.append(max("ABCD", key=lambda letter: logprobs[ord(letter)]) == problem.answer)
    result = score_chat_task(ENDLESS, task, problems)
    assert 0 < result.value == statistics.mean(right) < 1 and (result.chance, result.cropped) == (
        0.25,
        0,
    )

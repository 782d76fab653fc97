import math
from dataclasses import replace

import numpy as np
import pytest
from helpers import TINY, full_logits, log_softmax, random_model

from nanochat_jax.data.packing import Documents
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.evals.likelihood import Likelihood, score, validate_each

TEXTS = ["a", "", "Café 🙂 " * 9, "x" * 200, "the cat sat " * 90, "y" * 201]
TOKENIZER = Tokenizer.train(["the cat sat Café"] * 9, 280)
MODEL = replace(random_model(replace(TINY, context=200), TOKENIZER.vocab_size), tokenizer=TOKENIZER)
BOS = TOKENIZER.control.bos


def nats_by_hand(ids):
    nats = []
    for start in range(0, len(ids) - 1, 200):
        window = ids[start : start + 201]
        logits = full_logits(MODEL.config, MODEL.params, (window[:-1] + [0] * 200)[:200])
        nats += list(-log_softmax(logits)[np.arange(len(window) - 1), window[1:]])
    return np.array(nats)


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

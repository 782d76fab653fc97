import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanochat_jax.data import packing
from nanochat_jax.data.packing import NO_TARGET, Documents, Rows, Span, pack

BOS = 10**6


def documents_of(lengths):
    """Each text token is its own position in the stream."""
    offsets = np.cumsum([0, *lengths])
    tokens = np.arange(offsets[-1] + 1)
    tokens[offsets] = BOS
    return Documents(tokens, offsets)


def rows_of(documents, context):
    packed = pack(documents, context)
    return [list(packed.row(index)) for index in range(len(packed))]


def test_best_fit_takes_the_longest_that_fits():
    rows = rows_of([Span(0, length) for length in (2, 5, 3, 7, 4, 6, 3)], 10)
    assert [[piece.length for piece in row] for row in rows] == [[7, 3], [6, 4], [5, 3, 2]]


def test_a_long_document_goes_on_in_other_rows():
    rows = rows_of([Span(0, 25), Span(25, 4)], 10)
    assert rows == [[(0, 10)], [(10, 10)], [(20, 5), (25, 4)]]


@given(st.lists(st.integers(2, 60), min_size=1, max_size=40), st.integers(1, 32), st.integers(0, 9))
def test_an_epoch_holds_every_token_once_and_rows_are_bos_aligned(lengths, context, seed):
    documents = documents_of(lengths)
    rows = Rows(documents, context, seed)
    count = rows.rows_in_first_epoch()
    inputs, targets = rows.between(0, count)
    real = targets != NO_TARGET
    pairs = sorted(zip(inputs[real].tolist(), targets[real].tolist(), strict=True))
    assert pairs == sorted(itertools.pairwise(documents.tokens.tolist()))
    # Inside a row, a token is the target before it: the same document goes on, or a bos starts one.
    assert (inputs[:, 1:] == targets[:, :-1])[real[:, 1:]].all()
    for first in inputs[inputs[:, 0] != BOS, 0]:
        assert lengths[np.searchsorted(documents.offsets, first) - 1] > context
    assert (rows.epochs(count), rows.epochs(count + 1) > 1) == (1, True)


@pytest.fixture
def in_blocks(monkeypatch):
    monkeypatch.setattr(packing, "BLOCK_DOCUMENTS", 16)
    return documents_of(np.random.default_rng(0).integers(2, 40, 200))


def test_a_batch_is_a_function_of_seed_and_step(in_blocks):
    in_order = Rows(in_blocks, 16, seed=1)
    batches = [in_order.between(4 * step, 4 * step + 4) for step in range(200)]
    assert in_order.epochs(800) > 2
    for step in (199, 3, 120):
        np.testing.assert_array_equal(
            Rows(in_blocks, 16, seed=1).between(4 * step, 4 * step + 4), batches[step]
        )
    assert not np.array_equal(Rows(in_blocks, 16, seed=2).between(0, 4), batches[0])


def test_blocks_cover_each_epoch_once_in_a_new_order(in_blocks):
    rows = Rows(in_blocks, 16, seed=1)
    targets = rows.between(0, 3 * rows.rows_in_first_epoch()).targets.ravel()
    text, expected = (
        targets[(targets >= 0) & (targets != BOS)],
        in_blocks.tokens[in_blocks.tokens != BOS],
    )
    first, second = text[: 2 * len(expected)].reshape(2, -1)
    assert sorted(first) == sorted(second) == sorted(expected)
    assert not np.array_equal(first, second)
    assert np.ptp(first[: len(first) // 13]) > len(first) / 2  # a block samples the whole file

import json

import numpy as np
import pytest
from helpers import TINY_FLAGS, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from nanochat_jax.data.mixture import MixedRows, Mixture
from nanochat_jax.data.packing import Rows
from nanochat_jax.data.prepare import prepare
from nanochat_jax.errors import UserError


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """Three sets, each of one letter, in documents that fill a row of 16."""
    folder = tmp_path_factory.mktemp("sets")
    for letter, count in zip("abc", (40, 20, 10), strict=True):
        train = write_jsonl(folder / f"{letter}.jsonl", [{"text": letter * 15}] * count)
        val = write_jsonl(folder / f"{letter}-val.jsonl", [{"text": letter * count}])
        prepare([train], folder / letter, val=val, tokenizer="bytes")
    return folder


@given(weights=st.tuples(*[st.integers(0, 9)] * 3).filter(any), step=st.integers(0, 50))
def test_every_batch_has_the_shares_to_within_two_rows(sets, weights, step):
    mixture = Mixture.open([f"{sets / name}={w}" for name, w in zip("abc", weights, strict=True)])
    letters = MixedRows(mixture, 16, seed=0).between(30 * step, 30 * step + 30).inputs[:, 1]
    counts = [int((letters == ord(letter)).sum()) for letter in "abc"]
    assert sum(counts) == 30
    assert counts == pytest.approx([30 * w / sum(weights) for w in weights], abs=2)
    assert all(count == 0 for count, w in zip(counts, weights, strict=True) if not w)


def test_a_set_gives_its_own_rows_in_order_and_none_twice(data, sets):
    mixture = Mixture.open([f"{data}=3", f"{sets / 'a'}=1"])
    mixed = MixedRows(mixture, 16, seed=5)
    rows = np.concatenate([mixed.between(row, row + 7).inputs for row in range(0, 56, 7)])
    own = rows[(rows == ord("a")).sum(1) < 15]
    np.testing.assert_array_equal(
        own, Rows(mixture.parts[0].data.train, 16, 5).between(0, 42).inputs
    )


def test_epochs_are_those_of_the_set_that_repeats_most(sets):
    mixture = Mixture.open([sets / "a", sets / "c"])
    assert MixedRows(mixture, 16, 0).epochs(60) == mixture.passes(60 * 16) == 3


def test_only_the_ratios_of_the_weights_tell_mixtures_apart(sets):
    def fingerprint(a, b):
        return Mixture.open([f"{sets / 'a'}={a}", f"{sets / 'b'}={b}"]).fingerprint

    assert fingerprint(3, 1) == fingerprint(0.75, 0.25) != fingerprint(1, 3)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a=-1", "b"], "must be a number"),
        (["a=nan"], "must be a number"),
        (["a=0", "b=0"], "weight 0"),
        (["a", "a=2"], "twice"),
        (["a", "d=2"], "no finished prepared data"),
    ],
)
def test_bad_mixtures_are_refused(sets, names, message):
    with pytest.raises(UserError, match=message):
        Mixture.open([f"{sets}/{name}" for name in names])


def test_sets_with_different_tokenizers_are_refused(sets, tmp_path):
    prepare(["synthetic:50"], tmp_path, vocab_size=300)
    with pytest.raises(UserError, match="different tokenizers"):
        Mixture.open([sets / "a", tmp_path])


def test_validation_pools_every_set_whatever_its_weight(sets, tmp_path, cli):
    quiet = ["--train.steps", 15, "--monitor.no-samples", "--json", "--out", tmp_path]
    _, output, _ = cli("pretrain", "--data", f"{sets}/a", f"{sets}/b=0", *TINY_FLAGS, *quiet)
    result = json.loads(output)
    a, b = (result["val_sets"][name] for name in "ab")
    assert (a["val_tokens"], b["val_tokens"]) == (40, 20)
    assert a["val_loss"] < 1 < 3 < b["val_loss"]
    assert result["val_loss"] == pytest.approx((2 * a["val_loss"] + b["val_loss"]) / 3)
    status, _, errors = cli("pretrain", "--data", f"{sets}/a", f"{sets}/b", *TINY_FLAGS, *quiet)
    assert status == 2 and "data_fingerprint" in errors

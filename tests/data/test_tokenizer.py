import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanochat_jax.data.synthetic import synthetic_stories
from nanochat_jax.data.tokenizer import Control, StreamDecoder, Tokenizer
from nanochat_jax.errors import UserError

BYTES = Tokenizer.for_bytes()
BPE = Tokenizer.train([*synthetic_stories(100), "123456 你好 🙂" * 50], 600)
both = pytest.mark.parametrize("tokenizer", [BYTES, BPE], ids=["bytes", "bpe"])


def test_bytes_have_exactly_256_ids():
    assert (BYTES.vocab_size, list(BYTES.control)) == (256, list(range(0xF7, 0x100)))
    assert BYTES.encode("aé\U0010ffff") == [97, 0xC3, 0xA9, 0xF4, 0x8F, 0xBF, 0xBF]


def test_bpe_compresses_and_puts_the_control_tokens_last():
    assert (BPE.vocab_size, list(BPE.control)) == (600, list(range(591, 600)))
    story = next(synthetic_stories(1, seed=1))
    assert len(BPE.encode(story)) < len(story) / 2
    assert [BPE.decode([token]) for token in BPE.encode("123456")] == ["12", "34", "56"]


@both
@given(text=st.text())
def test_round_trip_and_byte_lengths(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert tokenizer.byte_lengths[ids].sum() == len(text.encode())


@both
def test_the_token_for_byte_0x80_counts_one_byte(tokenizer):
    assert tokenizer.byte_lengths[tokenizer.tokens.index(b"\x80")] == 1
    assert not tokenizer.byte_lengths[list(tokenizer.control)].any()


@both
def test_text_never_becomes_a_control_token(tokenizer):
    spelled = tokenizer.decode(tokenizer.control)
    assert spelled == "".join(f"<|{name}|>" for name in Control._fields)
    assert max(tokenizer.encode(spelled)) < tokenizer.control.bos


@pytest.mark.parametrize("unit", [" ", "a", "!", "\r\n", "🙂", "1", "abcdefghijk"])
def test_a_run_of_millions_loses_nothing(unit):
    text = "a" + unit * (2_000_000 // len(unit.encode())) + "b"
    tokenizer = Tokenizer.train([text], 270)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_an_emoji_split_over_tokens_streams_whole():
    decoder = StreamDecoder(BYTES)
    assert [decoder.add(token) for token in BYTES.encode("a🙂")] == ["a", "", "", "", "🙂"]


@given(st.lists(st.integers(0, 599)))
def test_streamed_pieces_join_to_the_whole_decode(ids):
    decoder = StreamDecoder(BPE)
    assert "".join(map(decoder.add, ids)) + decoder.finish() == BPE.decode(ids)


@both
def test_saved_as_versioned_json(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    assert Tokenizer.load(tmp_path).encode("Once 你好") == tokenizer.encode("Once 你好")
    stored = json.loads((tmp_path / "tokenizer.json").read_text())
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored | {"format_version": 99}))
    with pytest.raises(UserError, match=r"format version 99.*Upgrade"):
        Tokenizer.load(tmp_path)


@both
@given(texts=st.lists(st.text(" \n'sa1é\ufdd0") | st.text(" \n'sa1é"), max_size=5))
def test_texts_that_are_encoded_together_get_the_ids_that_each_gets_alone(tokenizer, texts):
    found = [ids.tolist() for ids in tokenizer.encode_many(texts)]
    assert found == [tokenizer.encode(text) for text in texts]
    assert [tokenizer.decode(ids) for ids in found] == texts

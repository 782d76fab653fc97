"""Upstream's tokenizer.pkl."""

import json
import os
import pickle
from pathlib import Path

import pytest
import tiktoken

from nanochat_jax.data.chat_format import render
from nanochat_jax.data.tokenizer import SPLIT_PATTERN, Control, Tokenizer
from nanochat_jax.data.upstream_tokenizer import find_pickle, read_pickled_tokenizer
from nanochat_jax.errors import UserError

RANKS = {bytes([n]): n for n in range(256)} | {b"th": 256, b"the": 257}


def encoding(names=Control._fields):
    control = {f"<|{name}|>": n for n, name in enumerate(names, len(RANKS))}
    return tiktoken.Encoding(
        "rustbpe", pat_str=SPLIT_PATTERN, mergeable_ranks=RANKS, special_tokens=control
    )


def test_prepare_takes_upstreams_folder(cli, tmp_path):
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "tokenizer/tokenizer.pkl").write_bytes(pickle.dumps(encoding()))
    assert cli("prepare", "synthetic:9", "--tokenizer", tmp_path, "--out", tmp_path / "d")[0] == 0
    ours, text = Tokenizer.load(tmp_path / "d"), "the thé <|bos|> 12345"
    assert ours.encode(text) == encoding().encode_ordinary(text) and ours.control.bos == 258


def test_a_pickle_that_names_anything_else_is_refused_with_nothing_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content, message in (
        (pickle.dumps(Trap()), "mkdir, which was not run"),
        (pickle.dumps(encoding())[:-40], "not a tokenizer"),
        (pickle.dumps({"a": 1}), "no tiktoken encoding"),
        (pickle.dumps(encoding(["bos"])), "control tokens"),
    ):
        (tmp_path / "tokenizer.pkl").write_bytes(content)
        with pytest.raises(UserError, match=message):
            read_pickled_tokenizer(tmp_path / "tokenizer.pkl")
    assert not (tmp_path / "ran").exists()


def test_a_conversation_renders_to_upstreams_ids_and_mask():
    if not (folder := os.environ.get("NANOCHAT_UPSTREAM_CHECKPOINT")):
        pytest.skip("NANOCHAT_UPSTREAM_CHECKPOINT names no folder with an expected.json")
    tokenizer = read_pickled_tokenizer(find_pickle(Path(folder)))
    expected = json.loads((Path(folder) / "expected.json").read_text(encoding="utf-8"))
    [talk] = expected["conversations"]
    assert render(talk["messages"], tokenizer) == (talk["ids"], talk["mask"])
    for case in expected["scores"]:
        assert tokenizer.encode(case["text"]) == case["ids"][1:]

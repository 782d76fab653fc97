"""Duplicates, and leaks from the validation text into the training text."""

import json
import shutil
import tracemalloc
from collections import Counter
from contextlib import closing
from unittest import mock

import pytest
from helpers import texts, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from nanochat_jax.data.prepare import prepare
from nanochat_jax.data.sources import Source
from nanochat_jax.data.splits import Corpus, hold_out
from nanochat_jax.data.store import SplitWriter

STORIES = [f"Story {number:03}." for number in range(300)]


def source_of(folder, documents, name="a.jsonl"):
    return write_jsonl(folder / name, [{"text": text} for text in documents])


def split(documents, dedup=False):
    with closing(Corpus([Source("a", "a", lambda: iter(documents))], None)) as corpus:
        corpus.survey(dedup)
        parts = list(corpus)
    return [[text for name, text in parts if name == wanted] for wanted in ("train", "val")], corpus


@given(st.lists(st.sampled_from(STORIES[:150]), min_size=2, max_size=400), st.booleans())
def test_its_own_split_has_no_leak_and_loses_only_duplicates(documents, dedup):
    (train, val), corpus = split(documents, dedup)
    assert train and val
    if len(set(documents)) == 1:
        return
    assert set(train).isdisjoint(val) and corpus.leaks_left == 0
    assert Counter(train + val) == Counter(set(documents) if dedup else documents)
    assert corpus.duplicates == len(documents) - len(train) - len(val)


@pytest.mark.parametrize(
    ("documents", "leaks", "held_out"),
    [
        (STORIES + STORIES[49:100:50], 2, 6),
        (STORIES[1:] * 2, 11, 10),
        ([text for story in STORIES for text in (story, "Accept cookies")], 12, 12),
    ],
    ids=["two repeat", "all repeat", "every 50th is boilerplate"],
)
def test_other_documents_take_the_place_of_leaks(cli, tmp_path, documents, leaks, held_out):
    flags = "--out", tmp_path / "d", "--tokenizer", "bytes", "--json"
    report = json.loads(cli("prepare", source_of(tmp_path, documents), *flags)[1])
    train, val = (texts(tmp_path / "d", name) for name in ("train", "val"))
    assert set(train).isdisjoint(val) and len(val) == held_out
    assert (report["documents"], report["duplicates"]) == (len(documents), 0)
    assert report["leaks"] == {"found": leaks, "left": 0}
    assert report["warnings"][0].startswith(f"{leaks} validation documents also stood")


def test_dedup_gives_the_tokens_of_the_text_without_its_repeats(cli, tmp_path):
    clean = prepare([source_of(tmp_path, STORIES)], tmp_path / "a", vocab_size=280)
    repeated = source_of(tmp_path, STORIES[:100] + STORIES + STORIES[::7], "b.jsonl")
    flags = "--out", tmp_path / "b", "--vocab-size", 280, "--json"
    report = json.loads(cli("prepare", repeated, "--dedup", *flags)[1])
    assert (report["fingerprint"], report["duplicates"]) == (clean["fingerprint"], 143)
    status, _, messages = cli("prepare", repeated, *flags)
    assert status == 2 and "dedup was True and is now False" in messages


@pytest.mark.parametrize("dedup", [False, True])
def test_a_given_split_keeps_its_documents_and_its_leaks_are_counted(tmp_path, dedup):
    val = source_of(tmp_path, STORIES[97:], "val.jsonl")
    train = source_of(tmp_path, STORIES[:100])
    report = prepare([train], tmp_path / "d", val=val, tokenizer="bytes", dedup=dedup)
    assert texts(tmp_path / "d", "val") == STORIES[97:]
    assert texts(tmp_path / "d", "train") == STORIES[: 97 if dedup else 100]
    assert report["leaks"] == {"found": 3, "left": 0 if dedup else 3}
    assert ("will flatter" in report["warnings"][0]) != dedup


def test_pythons_memory_does_not_grow_with_the_number_of_documents():
    def read():
        return (str(number % 20_000) for number in range(40_000))

    with closing(Corpus([Source("a", "a", read)], None)) as corpus:
        tracemalloc.start()
        corpus.survey(dedup=True)
        count = sum(1 for _ in corpus)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert count == corpus.duplicates == 20_000 and peak < 100_000


def test_work_from_before_dedup_resumes_by_its_own_rules(tmp_path, monkeypatch):
    (folder := tmp_path / "in").mkdir()
    (folder / "README.md").write_text("About the set.")
    source_of(folder, STORIES[1:] * 2)
    out = tmp_path / "d"

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("nanochat_jax.data.prepare._legacy_request", lambda _: mock.ANY)
        patch.setattr("nanochat_jax.data.prepare.COMMIT_CHARACTERS", 10_000)
        patch.setattr(SplitWriter, "finish", interrupt)
        prepare([folder], out, tokenizer="bytes")
    other = shutil.copytree(out, tmp_path / "other")
    anew = prepare([folder], other, tokenizer="bytes", separator="%")
    assert anew["leaks"]["left"] == 0 and "About the set." not in texts(other, "train")
    assert json.loads((out / "preparing.json").read_text())["train"]["documents"]
    report = prepare([folder], out, tokenizer="bytes")
    parts = list(hold_out(["About the set.", *STORIES[1:] * 2]))
    assert texts(out, "val") == [text for name, text, _ in parts if name == "val"]
    assert report["leaks"]["left"] == 11 and prepare([folder], out, tokenizer="bytes") == report

"""A run that the first release began resumes on the tokens that it read then."""

import json
import signal

import pytest
from helpers import QUIET, at_batch, conversation, write_jsonl

from nanochat_jax.config import FinetuneConfig, SftConfig
from nanochat_jax.data.packing import Rows
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import Interrupted, UserError
from nanochat_jax.tasks.chat_data import load_chat_data
from nanochat_jax.training.problems import load_problems
from nanochat_jax.training.sft import sft

USER, REPLY = conversation("Why?", "So.")
ODD = [
    {"messages": [USER, REPLY | {"tool_calls": [{"name": "f"}]}], "tools": ["f"]},
    {"messages": [USER, REPLY | {"reasoning_content": "Hm."}], "weight": 0.5},
    {"prompt": json.dumps([USER]), "completion": json.dumps([REPLY])},
    {"conversations": [{"from": "Human", "value": "a"}, {"from": "gpt", "value": "b"}], "train": 0},
    {"instruction": "a", "input": 7, "output": "b", "history": [["c", "d"]], "system": "e"},
    {"prompt": [USER], "completion": [REPLY], "label": False, "context": "Unseen."},
    {"question": "a", "response": [{"type": "text", "text": "b"}], "image": "a.png"},
]
RECORDS = [record | {"answer": n} for n, record in enumerate(ODD)]


def test_the_fingerprints_are_those_of_the_first_release(tmp_path):
    path, tokenizer = write_jsonl(tmp_path / "a.jsonl", RECORDS), Tokenizer.for_bytes()
    assert (
        load_chat_data([path], None, tokenizer, 128, is_legacy=True).fingerprint
        == "cdea4168129b31a9"
    )
    assert (
        load_problems(path, None, None, None, tokenizer, 128, True).fingerprint
        == "c2386c68242b42d4"
    )


def test_only_a_run_without_a_reader_version_takes_the_first_rules(base, tmp_path, monkeypatch):
    data, out = [write_jsonl(tmp_path / "a.jsonl", RECORDS)], tmp_path / "run"
    config = SftConfig(train=FinetuneConfig(steps=4), monitor=QUIET)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr("nanochat_jax.training.sft.has_legacy_reader", lambda _: True)
        at_batch(patch, 1, lambda: signal.raise_signal(signal.SIGINT), Rows)
        sft(base, data, out, config)
    with pytest.raises(UserError, match="line 1, tool 1"):
        sft(base, data, out, config)
    description = json.loads((out / "run.json").read_text())
    del description["reader_version"]
    (out / "run.json").write_text(json.dumps(description))
    assert "An earlier release began" in str(sft(base, data, out, config)["warnings"])

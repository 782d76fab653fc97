import json
import random
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import TINY, conversation

from nanochat_jax.config import Sampling
from nanochat_jax.data.chat_format import chat_prompt
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import Completion, complete
from nanochat_jax.inference.tools import CALCULATOR
from nanochat_jax.inference.trained import load
from nanochat_jax.pipelines import demo
from nanochat_jax.runs.folder import Run
from nanochat_jax.tasks.stories import Subject
from nanochat_jax.tasks.task import Problem


def test_a_sum_counts_only_if_the_calculator_gave_what_the_model_says(chat):
    model = load(chat)
    prompt = chat_prompt(conversation("sum"), model.tokenizer, 64)[0]
    [reply] = complete(Engine(model), [prompt], Sampling(temperature=0), tools=CALCULATOR)

    def saying(outputs, text):
        return Completion([*outputs, reply.outputs[0]._replace(text=text)])

    assert demo.is_calculated(saying(reply.outputs, " 42"), Problem([], "42"))
    assert not demo.is_calculated(saying(reply.outputs, " 43"), Problem([], "42"))
    assert not demo.is_calculated(saying(reply.outputs, " 43"), Problem([], "43"))
    assert not demo.is_calculated(saying([], " 42"), Problem([], "42"))


def test_the_transcript_shows_failures_as_the_rates_count_them(chat, monkeypatch):
    model = load(chat)
    subjects = [Subject("Sam", "bear"), Subject("Mia", "kite")]
    sums = [Problem(conversation("sum", "?"), answer) for answer in ("41", "42")]
    [reply] = complete(
        Engine(model),
        [chat_prompt(conversation("sum"), model.tokenizer, 64)[0]],
        Sampling(temperature=0),
        tools=CALCULATOR,
    )
    always = Completion([*reply.outputs, reply.outputs[0]._replace(text=" Mia has a kite. 42")])
    monkeypatch.setattr(
        demo, "complete", lambda _, prompts, *more, **named: [always] * len(prompts)
    )
    monkeypatch.setattr(demo.generated, "held_out", lambda *_: sums)
    report = demo._try_out(model, SimpleNamespace(held_out=subjects.copy, things=["kite"]))
    offered = [turn["user"] for turn in report["transcript"]]
    assert offered[:4] == ["Hello!", "Who are you?", "sum", "sum"]
    assert set(offered[4:]) == {subject.request() for subject in subjects}
    assert report["calculated"] == report["asked"]["both"] == 0.5


@pytest.fixture
def small_demo(monkeypatch):
    # The sizes of the speedrun's test, so that the training steps are compiled once for both.
    monkeypatch.setattr(demo, "MODEL", replace(TINY, depth=1, context=128))
    monkeypatch.setattr(demo, "BATCH_TOKENS", 512)
    monkeypatch.setattr(demo, "VOCAB_SIZE", 300)
    monkeypatch.setattr(demo, "HELD_OUT_SUMS", 10)
    monkeypatch.setattr("nanochat_jax.data.sources.SYNTHETIC_STORIES", 100)


def test_the_demo_offline_is_labelled_synthetic_and_repeats_itself(cli, tmp_path, small_demo):
    status, output, messages = cli("demo", "--out", tmp_path, "--no-serve", "--scale", 0.02)
    assert status == 0 and messages.count("Using built-in synthetic stories") == 1
    assert "you: Hello!\nmodel (trained on synthetic stories): " in output
    assert not re.search("^you: (Count|Spell)", output, re.MULTILINE)
    base, chat = (Run.open(tmp_path / name).result() for name in ("base", "chat"))
    assert base["synthetic"] and chat["synthetic"] and base["val_loss"] < np.log(300) - 1
    assert Run.open(tmp_path / "chat").model.architecture == "builtin:fast"
    assert json.loads((tmp_path / "demo.json").read_text())["synthetic"]
    assert cli("demo", "--out", tmp_path, "--no-serve", "--scale", 0.02)[:2] == (0, output)


def test_the_demo_on_text_without_names_or_things(cli, tmp_path, small_demo):
    text = "".join(random.Random(0).choices("山川日月火水木金土。", k=3000))
    (tmp_path / "own.txt").write_text(text, encoding="utf-8")
    flags = ["--out", tmp_path / "demo", "--no-serve", "--scale", 0.01]
    status, output, messages = cli("demo", "--data", tmp_path / "own.txt", *flags, "--no-fast")
    assert status == 0 and "too few recurring names" in output and "synthetic" not in messages
    assert "Repeat its --data" in cli("demo", *flags)[2]
    # As a demo that release 0.1 began, it keeps nanochat's model.
    assert cli("demo", "--data", tmp_path / "own.txt", *flags)[:2] == (0, output)
    assert Run.open(tmp_path / "demo/chat").model.architecture is None


def test_the_demo_leaves_a_folder_of_other_files_alone(cli, tmp_path):
    (tmp_path / "conversations.jsonl").write_text("mine")
    status, _, messages = cli("demo", "--out", tmp_path, "--no-serve")
    assert status == 2 and "already holds other files" in messages

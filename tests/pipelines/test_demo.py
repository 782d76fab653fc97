import json
import random

import numpy as np
import pytest
from helpers import TINY, conversation

from nanochat_jax.config import Sampling
from nanochat_jax.data import synthetic
from nanochat_jax.data.chat_format import chat_prompt
from nanochat_jax.data.packing import Documents
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import Completion, complete
from nanochat_jax.inference.trained import load
from nanochat_jax.pipelines import demo
from nanochat_jax.runs.folder import Run
from nanochat_jax.tasks import stories as skills
from nanochat_jax.tasks.stories import StoryTask, Subject, mention_rates, mentions, passages
from nanochat_jax.tasks.task import Problem

TASK = StoryTask(list(synthetic.synthetic_stories(1500)))


def test_names_and_things_are_found_in_the_text():
    nouns = " ".join(synthetic.WORDS[kind] for kind in ("thing", "animal", "place", "spot")).split()
    assert len(TASK.names) == 24 and set(TASK.names) <= {*synthetic.GIRLS, *synthetic.BOYS}
    assert len(TASK.things) > 15 and set(TASK.things) <= set(nouns)


def test_every_answer_has_what_was_asked_and_no_request_is_held_out():
    chance = random.Random(0)
    held_out = {subject.request("{}") for subject in TASK.held_out()}
    asked_pairs = set()
    for request, answer in (make(chance) for make in [TASK.story, TASK.sentence] * 1500):
        words = [word for word in TASK.names + TASK.things if f" {word}" in request]
        words = [word for word in words if mentions(request, word)]
        assert all(mentions(answer, word) for word in words)
        if len(words) == 2:
            asked_pairs.add(Subject(*words).request("{}"))
    assert len(held_out) > 30 and len(asked_pairs) > 300 and not asked_pairs & held_out


def test_a_swapped_name_keeps_its_pronouns():
    chance = random.Random(0)
    stories = [TASK.story(chance)[1] for _ in range(500)]
    girls = {name for name in TASK.names for story in stories if f"girl named {name}" in story}
    assert len(girls) > 5 and girls <= set(synthetic.GIRLS)


def test_mention_rates():
    subjects = [
        Subject("Tim", "cat"),
        Subject("Sue", "car"),
        Subject("Bo", "dog"),
        Subject("Al", "hat"),
    ]
    stories = ["Tim's cats ran.", "Sue had a carrot.", "Bob had a dog.", "Al sat."]
    assert mention_rates(subjects, stories) == {"name": 0.75, "thing": 0.5, "both": 0.25}


def test_one_long_document_becomes_passages_that_end_with_a_sentence():
    tokenizer, text = Tokenizer.for_bytes(), "One more sentence. " * 50
    ids = np.array([tokenizer.control.bos, *tokenizer.encode(text), tokenizer.control.bos])
    found = passages(Documents(ids, np.array([0, len(ids) - 1])), tokenizer, 100)
    assert " ".join(found) == text.strip()
    assert all(len(passage) <= 100 and passage.endswith(".") for passage in found)


def test_skills_answer_rightly():
    chance = random.Random(0)
    for _ in range(50):
        request, answer = (message["content"] for message in skills.counting(chance))
        last = int(request.rstrip(".?").split()[-1])
        assert answer == ", ".join(str(n + 1) for n in range(last)) + "."
    assert skills.spelling(["frog"], chance)[1]["content"] == "f r o g"


def test_a_sum_counts_only_if_the_calculator_gave_what_the_model_says(chat):
    model = load(chat)
    prompt = chat_prompt(conversation("sum"), model.tokenizer, 64)[0]
    [reply] = complete(Engine(model), [prompt], Sampling(temperature=0), tools=True)

    def saying(outputs, text):
        return Completion([*outputs, reply.outputs[0]._replace(text=text)])

    assert demo.is_calculated(saying(reply.outputs, " 42"), Problem([], "42"))
    assert not demo.is_calculated(saying(reply.outputs, " 43"), Problem([], "42"))
    assert not demo.is_calculated(saying(reply.outputs, " 43"), Problem([], "43"))
    assert not demo.is_calculated(saying([], " 42"), Problem([], "42"))


@pytest.fixture
def small_demo(monkeypatch):
    monkeypatch.setattr(demo, "MODEL", TINY)
    monkeypatch.setattr(demo, "BATCH_TOKENS", 512)
    monkeypatch.setattr(demo, "VOCAB_SIZE", 300)
    monkeypatch.setattr(demo, "HELD_OUT_SUMS", 10)
    monkeypatch.setattr("nanochat_jax.data.sources.SYNTHETIC_STORIES", 100)


def test_the_demo_offline_is_labelled_synthetic_and_repeats_itself(cli, tmp_path, small_demo):
    status, output, messages = cli("demo", "--out", tmp_path, "--no-serve", "--scale", 0.02)
    assert status == 0 and messages.count("Using built-in synthetic stories") == 1
    assert "you: Hello!\nmodel (trained on synthetic stories): " in output
    base, chat = (Run.open(tmp_path / name).result() for name in ("base", "chat"))
    assert base["synthetic"] and chat["synthetic"] and base["val_loss"] < np.log(300) - 1
    assert json.loads((tmp_path / "demo.json").read_text())["synthetic"]
    assert cli("demo", "--out", tmp_path, "--no-serve", "--scale", 0.02)[:2] == (0, output)


def test_the_demo_on_text_without_names_or_things(cli, tmp_path, small_demo):
    text = "".join(random.Random(0).choices("山川日月火水木金土。", k=3000))
    (tmp_path / "own.txt").write_text(text, encoding="utf-8")
    flags = ["--out", tmp_path / "demo", "--no-serve", "--scale", 0.01]
    status, output, messages = cli("demo", "--data", tmp_path / "own.txt", *flags)
    assert status == 0 and "too few recurring names" in output and "synthetic" not in messages
    assert "Repeat its --data" in cli("demo", *flags)[2]


def test_the_demo_leaves_a_folder_of_other_files_alone(cli, tmp_path):
    (tmp_path / "conversations.jsonl").write_text("mine")
    status, _, messages = cli("demo", "--out", tmp_path, "--no-serve")
    assert status == 2 and "already holds other files" in messages

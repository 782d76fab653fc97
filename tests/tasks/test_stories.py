import random

import numpy as np

from nanochat_jax.data import synthetic
from nanochat_jax.data.packing import Documents
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.tasks.stories import (
    StoryTask,
    Subject,
    _common_names,
    _things_by_neighbours,
    mention_rates,
    mentions,
    passages,
)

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


def test_a_sentences_thing_is_swapped_only_for_one_that_stood_between_the_same_words():
    task = StoryTask(["Hello."])
    task.things = ["owl", "cat"]
    task._things_between = _things_by_neighbours(
        ["The owl sang.", "The cat sang.", "Hi, an owl sat.", "Hi, a cat sat."], task.things
    )
    chance = random.Random(0)

    def answers(text):
        task._sentences = [[(Subject(None, "owl"), text)]]
        pairs = [task.sentence(chance) for _ in range(50)]
        for request, answer in pairs:
            assert all(mentions(answer, t) for t in task.things if mentions(request, t))
        return {answer for _, answer in pairs}

    assert answers("The owl sang twice.") == {"The owl sang twice.", "The cat sang twice."}
    assert answers("Then an owl sat.") == {"Then an owl sat."}
    assert answers("The owl sang to a cat.") == {"The owl sang to a cat."}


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


def test_names_of_equal_counts_come_in_one_order_whatever_the_hash_seed():
    names = ["Zoe", "Tim", "Sue", "Max", "Lily", "Ben", "Ann"]
    texts = [f"One day {' met '.join(names)} there."] * 50
    assert _common_names(texts) == sorted(names)

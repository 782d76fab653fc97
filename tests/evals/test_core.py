import random
from pathlib import Path

import pytest
from helpers import write_jsonl

from nanochat_jax.evals import core
from nanochat_jax.evals.core import CoreTask, Example, core_tasks
from nanochat_jax.evals.likelihood import ContinuationScore
from nanochat_jax.runs import scores


def encode(text):
    return [0, *text.encode()]


def shown(continuation):
    return bytes(continuation.ids[1 : continuation.start]).decode(), bytes(
        continuation.ids[continuation.start :]
    ).decode()


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("multiple_choice", [("Q", "a cat"), ("Q", "a dog")], [("Q: a ", "cat"), ("Q: a ", "dog")]),
        ("schema", [("A cat", "ran"), ("A dog", "ran")], [("A cat", ": ran"), ("A dog", ": ran")]),
        ("language_modeling", [("Q", "A")], [("Q:", " A")]),
    ],
)
def test_what_each_type_scores(kind, options, expected):
    task = CoreTask("t", kind, 0, ": ", 0, Path())
    scored, answer = core.continuations_of(task, [Example(options, 0)], 0, encode)
    assert list(map(shown, scored)) == expected
    assert shown(answer) == (("Q:", " a cat") if kind == "multiple_choice" else expected[0])


def test_one_example_of_a_ten_shot_task_takes_its_shots_from_the_whole_task(tmp_path):
    records = [{"context": f" q{n} ", "continuation": f"a{n}"} for n in range(50)]
    task = CoreTask(
        "t", "language_modeling", 10, " ", 0, write_jsonl(tmp_path / "t.jsonl", records)
    )
    order, seen = list(range(50)), []
    random.Random(1337).shuffle(order)

    def record(asked):
        seen[:] = asked
        return [ContinuationScore() for _ in seen]

    for limit in (1, 8):
        score = core.score_core_task(core.Scorer(encode, record), task, limit)
        index = limit - 1
        shots = random.Random(1234 + index).sample([n for n in range(50) if n != index], 10)
        expected = "\n\n".join(f"q{order[n]} a{order[n]}" for n in [*shots, index])
        assert "".join(shown(seen[-1])) == expected
        assert (score.examples, score.available) == (limit, 50)


def test_the_lowest_mean_loss_wins_and_not_the_lowest_sum(tmp_path):
    records = [{"query": "q", "choices": ["a", "bbb"], "gold": gold} for gold in (1, 1, 1, 0)]
    task = CoreTask("t", "multiple_choice", 0, " ", 0.5, write_jsonl(tmp_path / "t.jsonl", records))
    results = {"a": ContinuationScore(2.0), "bbb": ContinuationScore(3.0, is_cropped=True)}
    scorer = core.Scorer(
        encode, lambda asked: [results[shown(continuation)[1].strip()] for continuation in asked]
    )
    assert core.score_core_task(scorer, task) == scores.Score("t", 0.75, 0.25, 0.5, 4, 4, 4)


def test_the_real_bundle_has_cores_tasks(real_tasks):
    tasks = core_tasks(real_tasks)
    assert tuple(tasks) == scores.CORE_TASKS
    boolq = tasks["core/boolq"]
    assert (boolq.shots, boolq.delimiter, boolq.chance) == (10, "\nAnswer: ", 0.62)

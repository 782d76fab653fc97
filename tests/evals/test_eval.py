import json
import math
import random
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
from helpers import ENDLESS, REPLIES, full_logits, log_softmax, write_jsonl

from nanochat_jax.evals import core, likelihood
from nanochat_jax.evals.chat import prompt_ids, score_chat_task
from nanochat_jax.evals.core import CoreTask, Example, core_tasks
from nanochat_jax.evals.likelihood import Continuation, ContinuationScore, Likelihood, bits_spread
from nanochat_jax.runs import scores
from nanochat_jax.runs.folder import Run
from nanochat_jax.tasks.catalogue import open_task

CONTEXT = ENDLESS.config.context


def encode(text):
    return [0, *text.encode()]


def shown(continuation):
    return bytes(continuation.ids[1 : continuation.start]).decode(), bytes(
        continuation.ids[continuation.start :]
    ).decode()


def logprobs_after(ids):
    padded = [*ids, *[0] * (CONTEXT - len(ids))]
    return log_softmax(full_logits(ENDLESS.config, ENDLESS.params, padded))[: len(ids)]


def test_continuations_in_batches_equal_each_one_alone():
    chance = random.Random(0)
    rows = [chance.choices(range(200), k=chance.randint(2, 250)) for _ in range(30)]
    rows += [[*rows[0][:-1], last] for last in range(100)]  # these share a row
    rows.append([*rows[1][:50], int(logprobs_after(rows[1][:50])[-1].argmax())])
    asked = [Continuation(row, max(1, len(row) - chance.randint(0, 9))) for row in rows[:-1]]
    asked.append(Continuation(rows[-1], len(rows[-1]) - 1))
    results = likelihood.score_continuations(ENDLESS, asked)
    for (ids, start, _), result in zip(asked, results, strict=True):
        count, inputs = len(ids) - start, ids[:-1][-CONTEXT:]
        logprobs = logprobs_after(inputs)[len(inputs) - count :]
        assert result.nats == pytest.approx(-logprobs[range(count), ids[start:]].sum(), abs=1e-3)
        assert result.is_greedy == (logprobs.argmax(1).tolist() == ids[start:])
        assert result.is_cropped == (len(ids) > CONTEXT + 1)
    assert results[-1].is_greedy and any(result.is_cropped for result in results)


def test_a_continuation_longer_than_the_context_is_scored_whole():
    found = list(likelihood.windows(Continuation(list(range(12)), 2), 4))
    assert found == [
        ([1, 2, 3, 4], [2, 3, 4, 5]),
        ([5, 6, 7, 8], [6, 7, 8, 9]),
        ([9, 10], [10, 11]),
    ]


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
    assert (
        list(map(shown, core.continuations_of(task, [Example(options, 0)], 0, encode))) == expected
    )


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
        encode, lambda asked: [results[shown(continuation)[1]] for continuation in asked]
    )
    assert core.score_core_task(scorer, task) == scores.Score("t", 0.75, 0.25, 0.5, 4, 4, 4)


def test_the_real_bundle_has_cores_tasks(real_tasks):
    tasks = core_tasks(real_tasks)
    assert tuple(tasks) == scores.CORE_TASKS
    boolq = tasks["core/boolq"]
    assert (boolq.shots, boolq.delimiter, boolq.chance) == (10, "\nAnswer: ", 0.62)


def test_a_chat_answer_is_the_likeliest_of_the_items_letters(task_data):
    task = open_task("mmlu", task_data)
    problems, right = list(task.test()), []
    for problem in problems:
        logprobs = logprobs_after(prompt_ids(problem, ENDLESS.tokenizer))[-1]
        right.append(max("ABCD", key=lambda letter: logprobs[ord(letter)]) == problem.answer)
    score = score_chat_task(ENDLESS, task, problems)
    assert 0 < score.value == statistics.mean(right) < 1 and (score.chance, score.cropped) == (
        0.25,
        0,
    )


def test_the_error_of_bits_per_byte_is_that_of_a_bootstrap():
    rng = np.random.default_rng(0)
    sizes = rng.integers(10, 1000, 300)
    nats = sizes * rng.normal(1, 0.2, 300)
    documents = [Likelihood(n, s, n, s, s) for n, s in zip(nats, sizes, strict=True)]
    draws = rng.integers(300, size=(4000, 300))
    resampled = nats[draws].sum(1) / sizes[draws].sum(1) / math.log(2)
    assert bits_spread(documents, ENDLESS.config) == pytest.approx((resampled.std(), 8), rel=0.05)


@pytest.fixture
def evaluate(cli, task_data):
    def run(folder, *flags, data=task_data):
        status, output, messages = cli("eval", folder, "--task-data", data, "--json", *flags)
        assert status == 0, messages
        return json.loads(output)

    return run


def test_core_and_what_is_not_core(evaluate, cli, base, task_data, tmp_path, monkeypatch):
    run = shutil.copytree(base, tmp_path / "run")
    whole = evaluate(run)
    bits, *tasks = whole["scores"]
    assert bits["value"] == Run.open(run).result()["val_bpb"] and 0 < bits["error"] < 1
    centred = [(s["value"] - n / 50) / (1 - n / 50) for n, s in enumerate(tasks)]
    assert whole["core"] == pytest.approx(statistics.mean(centred)) and len(set(centred)) > 10
    error = math.sqrt(sum((s["error"] / (1 - s["chance"])) ** 2 for s in tasks)) / 22
    assert whole["means"][0]["error"] == pytest.approx(error)
    assert [s["cropped"] for s in tasks[:4]] == [0, 6, 0, 6]

    part = evaluate(run, "--limit", 2)
    assert (part["core"], part["means"][0]["name"]) == (None, "mean of 22 base tasks, in part")
    fewer = shutil.copytree(task_data / "core", tmp_path / "bundle")
    (fewer / "eval_data/squad.jsonl").unlink()
    monkeypatch.setattr(likelihood, "score_continuations", None)  # every score is saved by now
    part = evaluate(run, data=fewer)
    assert (part["core"], part["means"][0]["name"]) == (None, "mean of 21 base tasks")
    assert "core/squad" in part["warnings"][0]

    cli("report", run, "--formats")
    row = f'<td>CORE</td><td class="number">{whole["core"]:.4f}</td>'
    assert row in (run / "report.html").read_text()


def test_bits_per_byte_on_prepared_data_or_a_file(evaluate, cli, base, data, tmp_path):
    run = shutil.copytree(base, tmp_path / "run")
    [own], [again] = (evaluate(run, "--tasks", "bpb", *f)["scores"] for f in ([], ["--data", data]))
    for key in ("value", "error", "chance", "examples"):
        assert again[key] == pytest.approx(own[key])
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "A cat."}])
    [score] = evaluate(run, "--tasks", "bpb", "--data", path)["scores"]
    [expected] = json.loads(cli("score", run, path, "--json")[1])
    assert (score["value"], score["error"]) == (expected["bits_per_byte"], None)


def test_chatcore_needs_humaneval_and_that_needs_the_flag(evaluate, cli, chat, task_data, tmp_path):
    run = shutil.copytree(chat, tmp_path / "run")
    for name in ("humaneval", "chatcore"):
        status, _, messages = cli("eval", run, "--tasks", name, "--task-data", task_data)
        assert status == 2 and "--run-code" in messages
    part = evaluate(run)
    assert (part["chatcore"], part["means"][0]["name"]) == (None, "mean of 4 chat tasks")
    whole = evaluate(run, "--run-code")
    values = [score["value"] for score in whole["scores"][1:]]
    assert whole["chatcore"] == pytest.approx(
        (sum((value - 0.25) / 0.75 for value in values[:3]) + sum(values[3:])) / 5
    )
    assert [score["cropped"] for score in whole["scores"][1:]] == [6, 6, 6, 0, 0]

    records = [{"prompt": p, "answer": a} for p, a in [*REPLIES.items(), ("x" * 99, "no")]]
    [own] = evaluate(run, "--tasks", write_jsonl(tmp_path / "own.jsonl", records))["scores"]
    assert (own["name"], own["value"], own["cropped"]) == ("own.jsonl", 0.75, 1)
    assert "Did you mean copa" in cli("eval", run, "--tasks", "coppa")[2]


def test_the_saved_score_is_that_of_the_file_as_it_is_now(cli, chat, tmp_path):
    run = shutil.copytree(chat, tmp_path / "run", ignore=shutil.ignore_patterns("scores"))
    wrong, right = (
        [{"prompt": "bye", "answer": "No."}] * 3,
        [{"prompt": "bye", "answer": "So long."}],
    )
    for records, value in ((wrong, 0), (right, 1), (wrong, 0)):
        cli("eval", run, "--tasks", write_jsonl(tmp_path / "own.jsonl", records))
        assert [score.value for score in scores.saved(run)[1]] == [value]
    (tmp_path / "two.py").write_text(
        "def reward(reply, record):\n    return 2 * ('answer' in record)"
    )
    cli("eval", run, "--tasks", "spelling", "--limit", 1, "--reward", tmp_path / "two.py")
    found = {score.name: score.value for score in scores.saved(run)[1]}
    assert found == {"own.jsonl": 0, "spelling by two.py": 2}

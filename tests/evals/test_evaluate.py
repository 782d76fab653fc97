import json
import math
import shutil
import statistics

import pytest
from helpers import REPLIES, write_jsonl

from nanochat_jax.evals import likelihood
from nanochat_jax.runs import scores
from nanochat_jax.runs.folder import Run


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


def test_the_right_answers_bits_per_byte(evaluate, cli, base, task_data, tmp_path):
    run = shutil.copytree(base, tmp_path / "run")

    def bits(*pairs):
        """By the difference between each whole text's likelihood and its prompt's."""
        texts = [{"text": text} for prompt, answer in pairs for text in (prompt, prompt + answer)]
        scored = json.loads(
            cli("score", run, write_jsonl(tmp_path / "t.jsonl", texts), "--json")[1]
        )
        nats = sum(s["nats"] for s in scored[1::2]) - sum(s["nats"] for s in scored[::2])
        return nats / math.log(2) / sum(len(answer.encode()) for _, answer in pairs)

    bundle = shutil.copytree(task_data, tmp_path / "tasks")
    record = {"query": "Tom has", "choices": ["a dog", "a café"], "gold": 1}
    write_jsonl(bundle / "core/eval_data/hellaswag_zeroshot.jsonl", [record] * 2)
    question = {"question": "Who ran?", "choices": ["Tom", "a big dog", "Sue", "Al"], "answer": 1}
    write_jsonl(bundle / "mmlu/test.jsonl", [question])
    tasks = ["--tasks", "hellaswag_zeroshot", "mmlu"]
    core, chat = evaluate(run, *tasks, data=bundle)["scores"]
    assert core["answer_bpb"] == pytest.approx(bits(("Tom has", " a café")), rel=1e-4)
    cloze = "Question: Who ran?\nAnswer:", " a big dog"
    assert chat["answer_bpb"] == pytest.approx(bits(cloze), rel=1e-4)

    for path in (run / "scores").iterdir():  # as an earlier release saved them
        saved = json.loads(path.read_text())
        del saved["score"]["answer_bpb"]
        path.write_text(json.dumps(saved))
    output = cli("eval", run, "--task-data", bundle, *tasks)[1]
    assert f"{core['answer_bpb']:.4f}" in output and "answer's bpb" in output


def test_a_reply_that_was_learned_takes_few_bits(evaluate, chat, tmp_path):
    run = shutil.copytree(chat, tmp_path / "run")
    bits = []
    for answer in (REPLIES["bye"], REPLIES["bye"][::-1]):
        path = write_jsonl(tmp_path / "own.jsonl", [{"prompt": "bye", "answer": answer}])
        bits.append(evaluate(run, "--tasks", path)["scores"][0]["answer_bpb"])
    assert bits[0] < 0.3 and bits[1] > 3

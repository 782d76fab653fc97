import itertools
import re
from decimal import Decimal

import pytest
from helpers import conversation, write_csv, write_jsonl

from nanochat_jax.data.chat_format import render
from nanochat_jax.data.messages import parts_of
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import UserError
from nanochat_jax.evals.chat import prompt_ids
from nanochat_jax.inference.calculator import calculate
from nanochat_jax.tasks import generated, rewards
from nanochat_jax.tasks.catalogue import open_task, scorable
from nanochat_jax.tasks.task import Problem

BYTES = Tokenizer.for_bytes()


def prose(problem):
    return "".join(p["text"] for p in parts_of(problem.messages[-1]) if p["type"] == "text")


@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("#### 10.0", "10", 1),
        ("#### 10.", "10", 1),
        ("#### 1,000", "1000", 1),
        ("#### 1000 or so", "1,000", 1),
        ("#### -3, I think", "-3", 1),
        ("#### 3", "-3", 0),
        ("#### 10.5", "10", 0),
        ("#### 9\n#### 10", "10", 0),
        ("It is 10", "10", 0),
        ("#### ,.", "10", 0),
        ("#### " + "9" * 5000, "9" * 4999 + "8", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_number_after_the_marker_is_compared_by_value(reply, answer, reward):
    assert rewards.by_marked_number(reply, Problem([], answer)) == reward


@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("3 and 4 make 7.", "7", 1),
        ("7 less 4 is 3", "7", 0),
        ("#### 7\nfrom 3 and 4", "7", 1),
        ("10-3", "-3", 0),
        (" paris. ", "Paris", 1),
        ("I think\n#### Paris", "Paris", 1),
        ("Paris or Rome", "Paris", 0),
        ("", "7", 0),
        ("123", "1,2,3", 0),
        ("1, 2, 3", "1,2,3", 1),
        ("15", "1,5", 0),
        ("−5", "5", 0),
        ("−5", "-5", 1),
        ("#### $18 for 2 days", "18", 1),
        ("####  42 not 7", "42", 1),
    ],
)
def test_a_users_answer(reply, answer, reward):
    assert rewards.by_answer(reply, Problem([], answer)) == reward


@pytest.mark.parametrize("name", generated.GENERATED)
def test_a_generated_solution_is_right_and_fits(name):
    task = open_task(f"{name}:2000")
    lengths = []
    for problem in itertools.chain(task.train(), task.test()):
        assert task.reward(prose(problem), problem) == 1
        assert task.reward(prose(problem) + " 1234567", problem) == 0
        *calls, _ = parts_of(problem.messages[-1])
        assert not calls or calculate(calls[0]["text"]) == calls[1]["text"] == problem.answer
        lengths.append(len(render(problem.messages, BYTES).ids) - len(prompt_ids(problem, BYTES)))
    assert len(lengths) == 2500 and max(lengths) <= task.longest_reply


def test_held_out_problems_never_occur_in_training():
    def sum_of(problem):
        call = problem.messages[-1]["content"][0]["text"]
        assert re.findall(r"\d+", call) == re.findall(r"\d+", problem.prompt[0]["content"])
        return tuple(sorted(re.split(r"([+*])", call)))

    def word_of(problem):
        reply = problem.messages[-1]["content"]
        return reply.replace(" ", "") if isinstance(reply, str) else reply[0]["text"].split('"')[1]

    for names, content in ((["arithmetic"], sum_of), (["spelling", "letters"], word_of)):
        tasks = [open_task(f"{name}:20000") for name in names]
        held_out = {content(problem) for task in tasks for problem in task.test()}
        trained = {content(problem) for task in tasks for problem in task.train()}
        assert len(held_out) >= 500 and len(trained) > 10_000 and not held_out & trained


def test_multiple_choice_is_worded_as_upstream_words_it(task_data):
    problem = next(open_task("mmlu", task_data).test())
    request = (
        "Multiple Choice question: 2?\n- w=A\n- x=B\n- y=C\n- z=D\n\n"
        "Respond only with the letter of the correct answer."
    )
    assert problem.messages == conversation(request, "C")
    arc = next(open_task("ARC-Challenge", task_data / "arc").test())
    assert (arc.letters, arc.answer, arc.record["question"]) == (("1", "2", "3"), "2", "7?")


def test_gsm8ks_spans_become_calls(task_data):
    problem = next(open_task("gsm8k", task_data).train())
    assert BYTES.decode(render(problem.messages, BYTES).ids).endswith(
        "It is <|python_start|>2*2<|python_end|><|output_start|>4<|output_end|>4.\n#### 4"
        "<|assistant_end|>"
    )


def test_all_of_gsm8ks_own_answers_earn_1_and_changed_ones_0(real_tasks):
    task = open_task("gsm8k", real_tasks)
    problems = [*task.train(), *task.test()]
    assert len(problems) == 7473 + 1319
    for problem in problems:
        reply = problem.record["answer"]
        work, _, number = reply.rpartition("#### ")
        changed = f"{work}#### {Decimal(number.replace(',', '')) + 1}"
        replies = (reply, prose(problem), changed, work + number)
        assert [task.reward(text, problem) for text in replies] == [1, 1, 0, 0]


def test_the_real_multiple_choice_files_load(real_tasks):
    sizes = {"arc-easy": 2376, "arc-challenge": 1172, "mmlu": 14042}
    assert {name: len(list(open_task(name, real_tasks).test())) for name in sizes} == sizes


def test_prompts_with_answers_from_json_lines_or_csv(tmp_path):
    records = [{"Question": "2+2?", "Answer": 4}, {"Question": "Half?", "Answer": "So\n#### 0.5"}]
    for path in (
        write_jsonl(tmp_path / "a.jsonl", records),
        write_csv(tmp_path / "a.csv", records),
    ):
        task = open_task(str(path))
        found = [(p.prompt, p.answer) for p in scorable(task, task.train())]
        assert found == [(conversation("2+2?"), "4"), (conversation("Half?"), "0.5")]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "must define `reward"),
        ("def reward(reply, record):\n    return record['gone']", "own.py, line 2: KeyError"),
        ("def reward(reply, record): return float('nan')", "line 1. It must return a finite"),
        ("def reward(reply, record): pass", "returned None"),
    ],
)
def test_a_faulty_reward_function_is_one_message(tmp_path, source, message):
    (tmp_path / "own.py").write_text(source)
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "hi"}])
    with pytest.raises(UserError, match=message):
        task = open_task(path, reward=tmp_path / "own.py")
        task.reward("hello", next(task.train()))


def test_mistakes_in_naming_a_task_or_in_its_files(tmp_path):
    (tmp_path / "gsm8k").mkdir()
    write_jsonl(tmp_path / "gsm8k/test.jsonl", [{"question": "?", "solution": "1"}])
    own = open_task(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "hi"}]))
    for attempt, message in (
        (lambda: open_task("gsm8"), "Did you mean gsm8k"),
        (lambda: open_task("arithmetic:0"), "number of problems"),
        (lambda: open_task("gsm8k", tmp_path).train(), "no file of the train split"),
        (lambda: list(open_task("gsm8k", tmp_path).test()), "line 1 is not a record.*no 'answer'"),
        (lambda: scorable(own, own.train()), 'line 1: there is no "answer"'),
    ):
        with pytest.raises(UserError, match=message):
            attempt()

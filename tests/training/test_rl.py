import json
import signal
from dataclasses import replace

import numpy as np
import pytest
from helpers import QUIET, REPLIES, assert_same_bits, conversation, write_jsonl

from nanochat_jax.config import (
    EngineConfig,
    FinetuneConfig,
    LoraConfig,
    RlConfig,
    RlMonitorConfig,
    RolloutConfig,
    Sampling,
    SftConfig,
)
from nanochat_jax.data.chat_format import chat_prompt
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import Interrupted, UserError
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import complete
from nanochat_jax.inference.tools import CALCULATOR
from nanochat_jax.inference.trained import load
from nanochat_jax.runs.folder import Run
from nanochat_jax.tasks.chat_data import load_chat_data
from nanochat_jax.training import plan
from nanochat_jax.training.grpo import learning_notes, rl
from nanochat_jax.training.problems import load_problems
from nanochat_jax.training.rollouts import Sampler, as_rows
from nanochat_jax.training.sft import sft

CONFIG = RlConfig(
    train=RolloutConfig(steps=12, prompts=2, samples=8, max_tokens=10, lr_scale=0.1),
    monitor=RlMonitorConfig(val_every=6, val_samples=16),
    engine=EngineConfig(rows=4),
)
PROMPTS = [{"prompt": a + b, "answer": "So long."} for a in "abdhkmstw" for b in "aeiouy"]


def train_records(folder):
    records = [record for record in Run.open(folder).metrics() if record["kind"] != "compile"]
    return [{key: value for key, value in r.items() if "seconds" not in key} for r in records]


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    too_long = {"prompt": "x" * 99, "answer": 1}
    return write_jsonl(tmp_path_factory.mktemp("task") / "own.jsonl", [*PROMPTS, too_long])


@pytest.fixture(scope="module")
def unsure(base, task):
    """A run that gives these prompts any one of three replies."""
    talks = [conversation(one["prompt"], reply) for one in PROMPTS for reply in REPLIES.values()]
    file = write_jsonl(task.parent / "talk.jsonl", [{"messages": talk} for talk in talks])
    config = SftConfig(train=FinetuneConfig(steps=100), monitor=QUIET)
    sft(base, [file], task.parent / "unsure", config, val=file)
    return task.parent / "unsure"


@pytest.fixture(scope="module")
def learned(unsure, task):
    rl(unsure, task, task.parent / "run", CONFIG)
    return task.parent / "run"


def test_only_what_the_model_chose_is_a_target(chat):
    model = load(chat)
    prompt = chat_prompt(conversation("sum"), model.tokenizer, 64)[0]
    replies = complete(Engine(model), [prompt], Sampling(temperature=0), tools=CALCULATOR)
    inputs, targets = as_rows([prompt], replies, 40)
    chosen = targets[0] >= 0
    assert model.tokenizer.decode(targets[0, chosen]) == (
        "So <|python_start|>6*7<|python_end|>!<|assistant_end|>"
    )
    assert model.tokenizer.decode(inputs[0, chosen]) == (
        "<|assistant_start|>So <|python_start|>6*7<|output_end|>!"
    )


def test_a_run_learns_and_logs(learned):
    result, records = Run.open(learned).result(), train_records(learned)
    assert result["val_pass_at_1"] > result["start"]["val_pass_at_1"] + 0.3
    assert "1 prompts were left out" in result["warnings"][0] and result["val_problems"] == 2
    steps = [record for record in records if record["kind"] == "train"]
    assert steps[0]["kl"] == 0 < steps[-1]["kl"] and any(step["clipped"] for step in steps)
    for step in steps:
        assert step["reward"] == step["pass_at_1"] <= step["pass_at_k"] and step["entropy"] > 0
        assert step["targets"] <= 16 * step["length"] <= 160
    assert [r["step"] for r in records if r.get("samples")] == [0, 6, 12]


def test_a_resumed_run_is_the_same_and_no_step_compiles(
    unsure, task, learned, tmp_path, monkeypatch, compilations
):
    get_batch, seen = Sampler.get_batch, {}

    def watched(sampler, step, params):
        seen[step] = len(compilations)
        if step == 7:
            signal.raise_signal(signal.SIGTERM)
        return get_batch(sampler, step, params)

    monkeypatch.setattr(Sampler, "get_batch", watched)
    with pytest.raises(Interrupted, match="saved at step 8"):
        rl(unsure, task, tmp_path, CONFIG)
    assert seen[0] < seen[1] == seen[7]
    rl(unsure, task, tmp_path, CONFIG)
    assert train_records(tmp_path) == train_records(learned)
    assert_same_bits(load(tmp_path).params, load(learned).params)
    with pytest.raises(UserError, match=r"grpo.kl was 0.04 and is now 0"):
        rl(unsure, task, tmp_path, replace(CONFIG, grpo=replace(CONFIG.grpo, kl=0)))


def test_a_run_without_rewards_says_so_early_and_in_its_result(
    unsure, task, tmp_path, monkeypatch, capsys
):
    (reward := tmp_path / "own.py").write_text("def reward(reply, record): return 0")
    config = replace(CONFIG, train=replace(CONFIG.train, steps=7))
    get_batch = Sampler.get_batch

    def watched(sampler, step, params):
        if step == 5:
            signal.raise_signal(signal.SIGTERM)
        return get_batch(sampler, step, params)

    monkeypatch.setattr(Sampler, "get_batch", watched)
    with pytest.raises(Interrupted):
        rl(unsure, task, tmp_path / "run", config, reward=reward)
    assert capsys.readouterr().err.count("In 5 steps no prompt") == 1
    for _ in ("resumed", "finished"):
        warning = rl(unsure, task, tmp_path / "run", config, reward=reward)["warnings"][-1]
        assert "nothing to learn from. The mean reward was 0. Teach" in warning
        assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reward", "mixed_groups", "val_reward", "note"),
    [
        (0.0001, 0.01, 0.0, "Only 1.00% of the prompts"),
        (0.01, 0.1, 0.0, "held-out reward was 0 throughout"),
        (1.0, 0.0, 1.0, "Bring harder problems"),
    ],
)
def test_a_lucky_reply_or_a_solved_task_teaches_nothing_either(
    learned, reward, mixed_groups, val_reward, note
):
    step = {"kind": "train", "reward": reward, "pass_at_1": reward, "mixed_groups": mixed_groups}
    [found] = learning_notes([step, {"kind": "final", "val_reward": val_reward}])
    assert note in found and not learning_notes(Run.open(learned).metrics())


def test_sft_and_rl_hold_out_the_same_prompts_of_a_file(tmp_path):
    records = [{"prompt": f"Say {n // 2}.", "answer": n} for n in range(400)]
    file, tokenizer = write_jsonl(tmp_path / "own.jsonl", records), Tokenizer.for_bytes()
    held_out = load_problems(file, None, None, None, tokenizer, 64).val
    data = load_chat_data([file], None, tokenizer, 64)
    trained = tokenizer.decode(data.train.tokens[:])
    assert len(held_out) == data.counts["held_out"] == 20
    assert not any(tokenizer.decode(one.prompt) in trained for one in held_out)


@pytest.mark.parametrize("answer", ["many", None])
def test_held_out_prompts_that_no_reply_could_pass_are_refused(tmp_path, answer):
    file = write_jsonl(tmp_path / "val.jsonl", [{"prompt": "How many?", "answer": answer}])
    with pytest.raises(UserError, match=r"line 1: .* that arithmetic rewards"):
        load_problems("arithmetic:20", file, None, None, Tokenizer.for_bytes(), 64)


def test_the_step_leaves_room_for_the_sampler(chat, task, tmp_path, monkeypatch):
    def stop(draft, system):
        raise UserError(f"{10**9 - draft.memory_limit} bytes")

    monkeypatch.setattr(plan, "memory_limit", lambda _: 10**9)
    monkeypatch.setattr(plan, "fit_to_memory", stop)
    # Two copies of the weights, and 4 rows of 3 pages of keys and values.
    with pytest.raises(UserError, match=f"^{4 * (2 * 43_050 + 4 * 3 * 16 * 2 * 2 * 16)} bytes"):
        rl(chat, task, tmp_path, CONFIG)


def test_an_adapter_learns_from_a_users_reward(unsure, task, tmp_path):
    source = "def reward(reply, record):\n    return reply[:4] == record['answer'][:4]"
    (tmp_path / "own.py").write_text(source)
    config = replace(CONFIG, lora=LoraConfig(4), train=replace(CONFIG.train, lr_scale=1))
    result = rl(unsure, task, tmp_path / "run", config, reward=tmp_path / "own.py")
    assert result["val_reward"] > result["start"]["val_reward"] + 0.3
    before, after = load(unsure).params, load(tmp_path / "run").params
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert len(changed) == 2 * 6 + 1 and all(name.endswith(".kernel") for name in changed)


def test_the_report_and_the_commands_that_follow(cli, learned, chat, tmp_path):
    assert cli("report", chat, learned, "--out", tmp_path, "--formats", "svg")[0] == 0
    page = (tmp_path / "report.html").read_text()
    assert f">{Run.open(learned).result()['val_pass_at_1']:.3f}<" in page and "→ So long." in page
    assert {path.stem for path in tmp_path.glob("*/*.svg")} == {"loss", "rewards"}
    flags = ["--data", chat.parent / "talk.jsonl", "--train.steps", 1, "--monitor.no-samples"]
    output = cli("sft", "--init", learned, "--out", tmp_path / "again", *flags, "--json")[1]
    assert json.loads(output)["batch_tokens"] == 512  # pretraining's, and not that of the replies


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--task", "humaneval"], "for eval only"),
        (["--task", "smoltalk"], "for sft only"),
        (["--task", "mmlu"], "No prompt of mmlu fits"),
        (["--task", "arithmetic", "--train.temperature", 0], "above 0"),
        (["--task", "arithmetic", "--preset", "grop"], "Did you mean grpo"),
    ],
)
def test_mistakes_are_refused_before_there_is_a_folder(
    cli, chat, task_data, tmp_path, flags, message
):
    places = ["--init", chat, "--out", tmp_path / "run", "--task-data", task_data]
    status, _, messages = cli("rl", *places, *flags)
    assert status == 2 and message in messages and not (tmp_path / "run").exists()

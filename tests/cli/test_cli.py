import json
import os
import pty
import subprocess
import sys

import pytest
from helpers import COMMAND, TINY_FLAGS, texts, write_jsonl

from nanochat_jax.cli.main import COMMANDS
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime import console


def test_pretrain_then_sft_with_flags(cli, data, chat, tmp_path):
    flags = ["--data", data, "--out", tmp_path / "base", *TINY_FLAGS, "--train.tokens", "1.6e3"]
    status, output, _ = cli("pretrain", *flags, "--device", "cpu", "--json")
    assert status == 0 and json.loads(output) == Run.open(tmp_path / "base").result()
    assert json.loads(output)["tokens"] == 3 * 512
    talk = chat.parent / "talk.jsonl"
    status, output, _ = cli(
        "sft",
        "--init",
        tmp_path / "base",
        "--data",
        talk,
        talk,
        "--out",
        tmp_path / "chat",
        "--json",
    )
    assert status == 0 and 1 <= json.loads(output)["epochs"] < 2


def test_progress_shows_loss_speed_and_time_left(cli, data, tmp_path, monkeypatch):
    monkeypatch.setattr(console, "LOG_SECONDS", 0)
    flags = ["--data", data, "--out", tmp_path, *TINY_FLAGS, "--train.steps", 2]
    line = next(
        line for line in cli("pretrain", *flags)[2].splitlines() if line.startswith("step 1/2")
    )
    assert "loss 5.54" in line and "tokens/s" in line and line.endswith("s left")


def test_generate(cli, base):
    flags = ["generate", base, "--prompt", "Once ", "--max-tokens", 30]
    reply = json.loads(cli(*flags, "--temperature", 0, "--json")[1])
    assert len(reply["ids"]) == 30 and bytes(reply["ids"]).decode() == reply["text"]
    assert cli(*flags, "--temperature", 0)[1] == f"Once {reply['text']}\n"
    assert cli(*flags, "--seed", 1)[1] == cli(*flags, "--seed", 1)[1] != cli(*flags, "--seed", 2)[1]


def test_score_agrees_with_validation(cli, base, data, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in ["", *texts(data, "val")]])
    empty, *scores = json.loads(cli("score", base, file, "--json")[1])
    assert empty == {"nats": 0, "bytes": 0, "tokens": 0, "bits_per_byte": None}
    result = Run.open(base).result()
    per_byte = sum(one["nats"] for one in scores) / sum(one["bytes"] for one in scores)
    assert per_byte == pytest.approx(result["val_loss"])
    assert cli("score", base, file)[1].split()[-1] == f"{result['val_bpb']:.4f}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pretrian", "Did you mean pretrain?"),
        ("prepare nowhere.txt --out OUT", "nowhere.txt doesn't exist"),
        ("prepare synthetic:9 --out OUT --vocab-size 256", "--tokenizer bytes"),
        ("prepare synthetic:9 --out OUT --tokenizer byte", "has no tokenizer.json"),
        ("prepare tinystories --out OUT", "Can't get"),
        ("pretrain --data nowhere --out OUT", "nanochat prepare"),
        ("pretrain --data DATA --out OUT --preset nan", "Did you mean nano?"),
        ("pretrain --data DATA --out OUT --config nowhere.toml", "nowhere.toml is not a file"),
        ("pretrain --data DATA --out OUT --model.depth 0", "model.depth must be 1 or more"),
        ("pretrain --data DATA --out OUT --train.steps 1 --train.flops 1e9", "only one of"),
        ("pretrain --data DATA --out OUT --preset nano --system.micro-batch-rows 7", "Try 6"),
        ("pretrain --data DATA --out OUT --device tpu", "pip install '.[tpu]'"),
        ("sft --init DATA --data nowhere --out OUT", "is not a run"),
        ("generate RUN --prompt " + "x" * 64, "65 tokens"),
        ("generate RUN --temperature -1", "temperature must be 0 or more"),
        ("score RUN nowhere.txt", "nowhere.txt is not a file"),
        ("serve RUN --port 70000", "--port must be"),
        ("demo --data nowhere.txt --out OUT", "doesn't exist"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(cli, base, data, tmp_path, arguments, message):
    paths = {"RUN": base, "DATA": data, "OUT": tmp_path / "out"}
    status, output, messages = cli(*(paths.get(word, word) for word in arguments.split()))
    assert (status, output, messages.count("Error: ")) == (2, "", 1)
    assert message in messages.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_a_mistyped_flag_is_refused(cli):
    status, _, messages = cli("pretrain", "--data", "a", "--out", "b", "--model.depht", 4)
    assert status == 2 and "--model.depth" in messages


def test_help_needs_no_jax():
    script = f"""
import contextlib, sys
from nanochat_jax.cli.main import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert "jax" not in sys.modules
"""
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert all(f"usage: nanochat {command}" in output.stdout for command in COMMANDS)


def test_no_color_leaves_the_help_plain_on_a_terminal():
    def shown(**more):
        ours, theirs = pty.openpty()
        environment = (
            {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm"} | more
        )
        subprocess.run([*COMMAND, "merge", "--help"], stdout=theirs, env=environment, check=True)
        return os.read(ours, 9999)

    assert b"\x1b[" in shown() and b"\x1b[" not in shown(NO_COLOR="1")


@pytest.mark.parametrize("command", ["pretrain", "chat", "prepare", "doctor", "sweep"])
def test_help_waits_for_no_large_library(command):
    """The commands of a file share its imports, so one command stands for each file."""
    script = f"""
import sys
sys.modules.update(jax=None, numpy=None, pyarrow=None, fastapi=None)
from nanochat_jax.cli.main import main
main([{command!r}, "--help"])
"""
    assert b"usage: nanochat" in subprocess.check_output([sys.executable, "-c", script])

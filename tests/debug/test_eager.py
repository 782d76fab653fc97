"""--debug compiles each operation for each shape, so these tests share their shapes."""

import re
import subprocess
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import COMMAND, ROOT, TINY, TINY_FLAGS, curve, tiny, write_jsonl

from nanochat_jax.runtime.eager import eager, is_eager
from nanochat_jax.training.pretrain import pretrain

EXAMPLE = ROOT / "examples" / "swiglu.py"
LAST_LINE = "        return self.down("
SHORT = [*TINY_FLAGS, "--train.steps", "2", "--monitor.no-samples"]
PRINT = "print('seen', x.shape, f'{x.std():.3f}', float(x.max()) > 0, x[0, 0, :2].tolist())"


def example_with(folder, line):
    file = folder / "edited.py"
    file.write_text(EXAMPLE.read_text().replace(LAST_LINE, f"        {line}\n{LAST_LINE}"))
    return file


@pytest.fixture(scope="module")
def swiglu(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("runs") / "swiglu"
    pretrain(data, folder, replace(tiny(steps=2), model=replace(TINY, architecture=str(EXAMPLE))))
    return folder


@pytest.mark.processes
def test_a_real_breakpoint_is_reached_in_training_and_prints_an_array(data, tmp_path):
    command = [*COMMAND, "pretrain", "--data", data, "--out", tmp_path / "run", *SHORT, "--debug"]
    command += ["--model.architecture", example_with(tmp_path, "breakpoint()")]
    typed = "p x[0, 0, :3]\np round(float((x * x).mean()), 3)\nq\n"
    done = subprocess.run(command, input=typed, capture_output=True, text=True, timeout=600)
    assert re.search(r"\(Pdb\) Array\(\[( *-?\d\.\d+ *,?){3}\], dtype=float32\)", done.stdout)
    assert "(Pdb) 1.0\n" in done.stdout and "edited.py" in done.stdout  # x is normalised
    assert done.returncode == 130 and "Traceback" not in done.stderr


@pytest.mark.slow
def test_eager_training_prints_each_pass_once_and_gives_the_compiled_losses(
    cli, data, swiglu, tmp_path
):
    status, output, messages = cli(
        *("pretrain", "--data", data, "--out", tmp_path / "run", *SHORT, "--debug"),
        *("--model.architecture", example_with(tmp_path, PRINT), "--system.remat", "on"),
        *("--system.micro-batch-rows", 4),
    )
    assert status == 0, messages
    assert output.count("seen (4, 64, 32) 1.000 True [") + output.count("(4, 64, 32) 0.9") == 8
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(curve(tmp_path / "run", key=key), curve(swiglu, key=key), 1e-4)
    assert not is_eager()


@pytest.mark.parametrize(
    "command",
    [
        ["generate", "RUN", "--prompt", "a", "--max-tokens", 2],
        ["chat", "RUN", "--prompt", "a", "--max-tokens", 1],
        ["score", "RUN", "TEXT"],
        ["eval", "RUN", "--tasks", "bpb", "--data", "TEXT"],
        ["inspect", "RUN", "--prompt", "a" * 31, "--picture", "OUT.svg"],  # as long as a chunk
    ],
    ids=lambda command: command[0],
)
def test_a_command_takes_an_edited_architecture_only_to_debug(cli, swiglu, tmp_path, command):
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": "Once upon"}])
    names = {"RUN": swiglu, "TEXT": text, "OUT.svg": tmp_path / "maps.svg"}
    command = [names.get(word, word) for word in command]
    command += ["--architecture", example_with(tmp_path, PRINT)]
    status, _, messages = cli(*command)
    assert status == 2 and "only with --debug" in messages
    status, output, messages = cli(*command, "--debug")
    assert status == 0 and re.search(r"seen \(.*32\) [01]\.\d{3} True \[-?\d", output), messages
    assert not (swiglu / "scores").exists()


def test_training_with_an_edited_architecture_leaves_the_run_as_it_was(cli, data, swiglu, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in swiglu.parent.rglob("*") if path.is_file()}

    before, file = contents(), example_with(tmp_path, PRINT)
    command = ["pretrain", "--data", data, "--out", swiglu, *SHORT, "--model.architecture", file]
    assert cli(*command)[0] == cli(*command, "--debug", "--seed", 1)[0] == 2
    status, output, messages = cli(*command, "--debug")
    assert status == 0 and "runs on a copy" in messages and "seen" in output
    assert contents() == before


@pytest.mark.slow
def test_the_other_commands_that_run_the_model(cli, data, swiglu, tmp_path):
    file = example_with(tmp_path, PRINT)
    # Both train on 4 rows of 64 tokens, and RL decodes one request at a time, as the tests above.
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"{n:59}"} for n in range(20)])
    reward = tmp_path / "reward.py"
    reward.write_text("def reward(reply, record):\n    return 0\n")
    rl = ["rl", "--init", swiglu, "--task", prompts, "--reward", reward, "--out", tmp_path / "rl"]
    rl += ["--train.steps", 1, "--train.prompts", 1, "--train.samples", 4, "--train.max-tokens", 2]
    rl += ["--monitor.val-problems", 1, "--monitor.val-samples", 1, "--architecture", file]
    rl += ["--engine.rows", 1]
    sweep = ["sweep", "--kind", "grid", "--sizes", "2x32", "--tokens", 1024, "--data", data]
    sweep += ["--model.context", 64, "--train.batch-tokens", 512, "--out", tmp_path / "sweep"]
    sweep += ["--model.kv-heads", 1, "--system.micro-batch-rows", 4]
    for command in (rl, [*sweep, "--model.architecture", file]):
        status, output, messages = cli(*command, "--debug")
        assert status == 0 and "seen" in output and "one operation at a time" in messages, messages


def test_looking_at_a_value_in_compiled_code_points_to_the_flag(cli, data, tmp_path):
    file = example_with(tmp_path, "float(x.sum())")
    command = ["pretrain", "--data", data, "--out", tmp_path / "a", *SHORT, "--experiment", file]
    status, _, messages = cli(*command)
    assert status == 2 and "edited.py, line 24" in messages and "With --debug it has" in messages


def test_tracers_are_as_they_were_afterwards():
    with eager():
        assert jax.grad(lambda x: x * float(x))(3.0) == 3
    with pytest.raises(jax.errors.ConcretizationTypeError):
        jax.grad(lambda x: x * float(x))(3.0)

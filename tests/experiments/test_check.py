import json
import shutil
import subprocess

import pytest
from helpers import COMMAND, ROOT, TINY, TINY_FLAGS, conversation, write_jsonl

from nanochat_jax.model.params import parameter_counts

EXAMPLE = ROOT / "examples" / "swiglu.py"
# The faults are in the MLP, so the rest of the model is as quick to compile as it can be.
SMALL = [
    *("--model.depth", 1, "--model.context", 20, "--model.value-embeddings", "off", "--json"),
    *("--model.no-rope", "--model.no-smear", "--model.no-backout", "--model.no-layer-scalars"),
]
# An MLP that returns EXPRESSION, where y is the sound result.
PLANTED = """
import jax
import jax.numpy as jnp
from flax import nnx
from nanochat_jax.experiment import GPT, MLP, add_loss, is_training

class Planted(MLP):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.gain = nnx.Param(jnp.ones(config.width))

    def __call__(self, x):
        y = super().__call__(x)
        gain = self.gain[...][None, None]
        return EXPRESSION

class Model(GPT):
    def __init__(self, config, dtype, rngs):
        super().__init__(config, dtype, rngs)
        self.blocks[0].mlp = Planted(config, rngs)
"""
# Each is hidden in a fresh model, where y is zero.
FAULTS = {
    "gain * y": set(),
    "gain * y + 0.01 * jnp.roll(y, -1, axis=1)": {"causal", "cache"},
    "gain * (y - y.mean(1, keepdims=True))": {"causal", "cache"},
    "gain * y + y.mean(0, keepdims=True)": {"causal"},
    "gain * y + jnp.pad(y, ((0, 0), (1, 0), (0, 0)))[:, :-1]": {"cache"},
    "gain * y * (1 + 0.1 * jnp.arange(x.shape[1])[None, :, None])": {"cache"},
    "gain * y + is_training() * y.mean(0, keepdims=True)": {"causal"},
    "setattr(self, 'balance', (y * y).mean()) or gain * y": {"losses"},
    "add_loss('a', jax.lax.stop_gradient(y).mean()) or gain * y": {"losses"},
    "y": {"gradients"},
    "gain * jax.lax.stop_gradient(y)": {"gradients"},
    "gain * y + jnp.sqrt(0 * y)": {"gradients"},
}


def planted(folder, expression):
    (folder / "mine.py").write_text(PLANTED.replace("EXPRESSION", expression))
    return folder / "mine.py"


@pytest.mark.slow
def test_the_example_passes(cli):
    status, output, _ = cli("check", EXAMPLE)
    assert status == 0 and [line[:2] for line in output.splitlines()] == ["ok"] * 6


@pytest.mark.parametrize(("expression", "failing"), FAULTS.items())
def test_a_planted_fault_fails_its_checks_and_no_others(expression, failing, tmp_path, cli):
    status, output, _ = cli("check", planted(tmp_path, expression), *SMALL)
    assert {name for name, found in json.loads(output).items() if not found["passed"]} == failing
    assert status == bool(failing)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("EXPRESSION", "y +", "SyntaxError"),
        ("EXPRESSION", "unknown", "mine.py, line 15: NameError"),
        ("class Model", "class Other", "must define `class Model(GPT)`"),
    ],
)
def test_a_mistake_in_the_file_gets_one_message(old, new, message, tmp_path, cli):
    (tmp_path / "mine.py").write_text(PLANTED.replace(old, new))
    status, _, errors = cli("check", tmp_path / "mine.py", *SMALL)
    assert status == 2 and message in errors


@pytest.mark.parametrize(
    ("source", "failing"),
    [
        ("def optimizer(options): return optax.scale_by_adam()", "optimizer"),
        ("def schedule(progress, options): return 0.5 - progress", "schedule"),
        ("def schedule(progress, options): return 1\ndef loss_fn(model, batch): pass", "losses"),
    ],
)
def test_a_faulty_hook_fails_its_check(source, failing, tmp_path, cli):
    (tmp_path / "mine.py").write_text(f"import optax\n{source}")
    _, output, _ = cli("check", "--experiment", tmp_path / "mine.py", *SMALL)
    assert [name for name, found in json.loads(output).items() if not found["passed"]] == [failing]


def test_a_model_too_large_to_check_is_refused(cli):
    status, _, errors = cli("check", EXAMPLE, "--model.width", 131_072, "--model.depth", 8)
    assert status == 2 and "the check" in errors


@pytest.fixture
def trained(data, tmp_path, cli):
    """A run of the example, its result, and a file that the example makes whenever it is run."""
    mark, file, run = tmp_path / "was-run", tmp_path / "mine.py", tmp_path / "run"
    file.write_text(f"{EXAMPLE.read_text()}\nopen({str(mark)!r}, 'w').close()\n")
    flags = [*TINY_FLAGS, "--train.steps", 20, "--monitor.no-samples", "--json"]
    _, output, _ = cli(
        "pretrain", "--data", data, "--out", run, "--model.architecture", file, *flags
    )
    mark.unlink()
    return run, json.loads(output), mark


def test_a_run_trains_its_architecture_and_opens_only_when_that_is_named(trained, tmp_path, cli):
    run, result, mark = trained
    plain = parameter_counts(TINY.resolve(256)).total()
    assert result["parameters"] == plain + 2 * (3 * 32 * 85 - 2 * 32 * 128)
    assert result["val_loss"] < 3.5

    talks = write_jsonl(tmp_path / "talks.jsonl", [{"messages": conversation("a", "b")}])
    sft = ["sft", "--init", run, "--data", talks, "--val", talks, "--out", tmp_path / "chat"]
    for command in (["generate", run], ["chat", run], ["score", run, talks], sft):
        status, _, errors = cli(*command)
        assert status == 2 and f"--experiment {run / 'architecture.py'}" in errors
    status, _, errors = cli("generate", run, "--architecture", EXAMPLE)
    assert status == 2 and "is not the file" in errors
    assert not mark.exists()

    assert cli(*sft, "--architecture", run / "architecture.py", "--monitor.no-samples")[0] == 0
    copy = tmp_path / "chat" / "architecture.py"
    assert copy.read_text() == (tmp_path / "mine.py").read_text()


@pytest.mark.processes
def test_a_process_that_has_not_seen_the_file_runs_it_only_when_it_is_named(trained, tmp_path):
    run, _, mark = trained
    # A path in place of the hash leads nowhere.
    forged = shutil.copytree(run, tmp_path / "forged")
    description = json.loads((run / "run.json").read_text())
    description["model"]["architecture"] = str(tmp_path / "mine.py")
    (forged / "run.json").write_text(json.dumps(description))
    for command, expected in (
        (["generate", run], 2),
        (["generate", forged], 2),
        (["profile", forged], 2),
        (["report", run], 0),
    ):
        assert subprocess.run([*COMMAND, *command], capture_output=True).returncode == expected
    assert not mark.exists()

    named = ["--architecture", run / "architecture.py", "--temperature", "0", "--max-tokens", "5"]
    done = subprocess.run([*COMMAND, "generate", run, *named, "--json"], capture_output=True)
    assert len(json.loads(done.stdout)["ids"]) == 5 and mark.exists()

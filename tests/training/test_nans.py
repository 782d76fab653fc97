import json
import shlex
import subprocess
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import (
    COMMAND,
    PLANTED,
    QUIET,
    TINY,
    TINY_FLAGS,
    assert_same_bits,
    curve,
    final_state,
    plan_of,
    random_params,
    saved_steps,
    tiny,
)
from planted import POISON

from nanochat_jax.config import SystemConfig
from nanochat_jax.data.mixture import MixedRows
from nanochat_jax.data.packing import Batch
from nanochat_jax.errors import Diverged
from nanochat_jax.model import loss as losses
from nanochat_jax.model.experiments import load_experiment
from nanochat_jax.model.objective import next_token_loss
from nanochat_jax.runs.folder import Run
from nanochat_jax.training import memory, nans
from nanochat_jax.training.nans import Replayer
from nanochat_jax.training.pretrain import pretrain

MODEL = replace(TINY, depth=3, architecture=str(PLANTED))
FLAGS = [*TINY_FLAGS, "--model.depth", "3", "--model.architecture", PLANTED, "--train.steps", "6"]
FLAGS += ["--monitor.no-samples"]
STEP, ROW = 4, 5


def poison(patch, step=STEP):
    between = MixedRows.between

    def poisoned(rows, first, end):
        batch = between(rows, first, end)
        if first == (step - 1) * (end - first):
            batch.inputs[ROW, 9] = POISON
        return batch

    patch.setattr(MixedRows, "between", poisoned)


def line_of(text):
    lines = PLANTED.read_text().splitlines()
    return f"planted.py:{next(n for n, line in enumerate(lines, 1) if text in line)}"


@pytest.mark.parametrize(
    ("planted", "name", "before", "line"),
    [
        ("forward:1", "blocks.1.mlp.down.input", "blocks.1.mlp.up.output", "return self.down"),
        ("backward:2", "blocks.2.mlp.up.output", "that of blocks.2.mlp.down.input", "self.up(x)"),
    ],
)
def test_a_planted_nan_is_named_and_the_run_resumes_from_good_weights(
    cli, data, tmp_path, monkeypatch, planted, name, before, line
):
    (where, layer), out = planted.split(":"), tmp_path / "a run"
    command = ["pretrain", "--data", data, "--out", out, *FLAGS]
    monkeypatch.setenv("PLANTED", planted)
    with monkeypatch.context() as patch:
        poison(patch)
        status, _, messages = cli(*command)
    assert status == 1 and f"diverged at step {STEP}" in messages
    assert f"{where} pass, at {'the gradient of ' * (where == 'backward')}{name}" in messages
    assert f"(layer {layer}, {line_of(line)}). Just before it, {before} was finite" in messages
    again = shlex.split(messages.splitlines()[-1].partition(": ")[2])
    assert again == ["nanochat", *map(str, command), "--debug"]
    assert saved_steps(out) == [STEP - 1] and len(curve(out)) == STEP - 1

    shown = shlex.split(messages.partition("which this shows: ")[2].splitlines()[0])
    [row] = json.loads(cli(*shown[1:], "--json")[1])["rows"]
    assert (row["row"], row["inputs"][9]) == (ROW, POISON)

    assert cli(*command)[0] == cli(*command, "--out", tmp_path / "whole")[0] == 0
    assert_same_bits(final_state(out), final_state(tmp_path / "whole"))


@pytest.mark.slow
def test_the_printed_command_meets_the_same_nan_eagerly(cli, data, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", "forward:1")
    poison(monkeypatch)
    first = cli("pretrain", "--data", data, "--out", tmp_path, *FLAGS)[2]
    status, _, second = cli(*shlex.split(first.splitlines()[-1].partition(": ")[2])[1:])
    assert status == 1 and "one operation at a time" in second and "Resuming from step 3" in second
    assert second.partition("Error")[2] in first.partition("Error")[2]


def test_a_bad_step_that_is_left_out_changes_nothing_and_is_counted(data, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", "backward:2")
    poison(monkeypatch)
    config = replace(tiny(replace(QUIET, keep_checkpoints=9), steps=6), model=MODEL)
    with pytest.raises(Diverged, match=r"add --system\.skip-bad-steps 1"):
        pretrain(data, tmp_path, config)
    monitor = replace(config.monitor, checkpoint_seconds=0)
    config = replace(config, monitor=monitor, system=SystemConfig(skip_bad_steps=1))
    assert "were left out: 4." in pretrain(data, tmp_path, config)["warnings"][-1]
    assert [step for step, _ in curve(tmp_path)] == [1, 2, 3, 5, 6]
    assert_same_bits(final_state(tmp_path, 3), final_state(tmp_path, 4))
    assert Run.open(tmp_path).metrics()[-1]["kind"] == "final"


def test_a_step_that_was_sent_behind_a_bad_one_is_taken_once(data, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", "backward:2")
    monkeypatch.setattr(Replayer, "explain", lambda *_: "")  # which is slow to compile
    poison(monkeypatch, 3)
    poison(monkeypatch, 4)
    config = replace(tiny(steps=6), model=MODEL, system=SystemConfig(skip_bad_steps=2))
    waiting = replace(config, monitor=replace(QUIET, checkpoint_seconds=0))
    pretrain(data, tmp_path / "ahead", config)
    pretrain(data, tmp_path / "waiting", waiting)
    assert [step for step, _ in curve(tmp_path / "ahead")] == [1, 2, 5, 6]
    assert curve(tmp_path / "ahead") == curve(tmp_path / "waiting")
    assert_same_bits(final_state(tmp_path / "ahead"), final_state(tmp_path / "waiting"))


def find(loss=next_token_loss, params=None, remat=False):
    config = load_experiment(MODEL).resolve(256)
    ids = np.random.default_rng(0).integers(2, 256, size=(2, 4, 64), dtype=np.int32)
    ids[0, 3, 0] = POISON
    replayer = Replayer(plan_of(config, 2, remat=remat), loss)
    return replayer.find(random_params(config) | (params or {}), {}, Batch(*ids))


def test_the_replay_sees_into_chunks_of_logits_and_makes_room_for_more_values(monkeypatch):
    monkeypatch.setitem(losses.CHUNK_TOKENS, "cpu", 32)
    monkeypatch.setattr(nans, "VALUES_PER_WEIGHT", 1)
    config = load_experiment(MODEL).resolve(256)
    fault = find(params={"head.kernel": jax.numpy.full((config.width, 256), 3e38)})
    assert (fault.where, fault.name, fault.rows) == ("forward", "head.output", [0, 1, 2, 3])


def test_the_replay_sees_into_remat():
    gate = {"blocks.1.mlp.up.kernel": jax.numpy.full((32, 128), 1e25)}
    fault = find(params=gate, remat=True)
    assert (fault.where, fault.name, fault.layer) == ("forward", "blocks.1.mlp.down.input", 1)


def test_faults_outside_the_activations(monkeypatch):
    def scaled(factor):
        return lambda model, batch: (factor * next_token_loss(model, batch)[0], {})

    assert find().where == "nowhere"
    assert find(scaled(np.inf)).where == "loss"
    assert find(scaled(1e22)).where == "norm"
    assert find(params={"x0_scales": jax.numpy.full(3, np.inf)}).name == "x0_scales"
    monkeypatch.setenv("PLANTED", "weights:0")
    fault = find()
    assert (fault.where, fault.name, fault.rows) == ("gradient", "blocks.0.mlp.up.kernel", [2, 3])


@pytest.mark.processes
def test_on_several_devices_with_split_weights(data, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    command = [*COMMAND, "pretrain", "--data", data, "--out", tmp_path, *TINY_FLAGS]
    command += ["--train.steps", "9", "--train.lr-scale", "1e14", "--system.sharding", "full"]
    done = subprocess.run([*command, "--monitor.probes"], capture_output=True, text=True)
    assert done.returncode == 1 and "2 × cpu, sharding full" in done.stderr, done.stderr
    found = json.loads((tmp_path / "divergence.json").read_text())
    assert found["where"] in ("forward", "backward") and found["name"] in done.stderr
    assert found["batch"]["rows"] == list(range(8)) and len(found["batch"]["inputs"][7]) == 64
    [(_, probes)] = curve(tmp_path, "probes", "values")
    assert probes["head.kernel/grad_norm"] > 0.1 and probes["blocks.0.residual/rms"] > 1


def test_a_step_larger_than_the_machine_is_announced(cli, data, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "host_memory", lambda: 10**6)
    messages = cli("pretrain", "--data", data, "--out", tmp_path, *TINY_FLAGS, "--train.steps", 1)[
        2
    ]
    assert "the system may kill it. These would help" in messages


def test_only_settings_that_are_not_yet_in_use_are_offered():
    assert "micro-batch-rows 3, --system.remat on." in memory.cures(plan_of(TINY.resolve(256), 9))
    assert memory.cures(plan_of(TINY.resolve(256), 1, remat=True)).startswith(
        "Only a smaller --model.context"
    )
    assert "--monitor.no-probes" in memory.cures(
        plan_of(TINY.resolve(256), 1, remat=True), is_probed=True
    )

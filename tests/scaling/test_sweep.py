"""Sweeps from the command line. Those that aren't about child processes run with --workers 0."""

import csv
import json
import os
import signal
import subprocess
import time

import filelock
import pytest
from helpers import COMMAND, TINY_FLAGS, tiny

from nanochat_jax.runs.folder import Run, steps_logged
from nanochat_jax.runtime.console import ranges
from nanochat_jax.scaling.folder import Sweep
from nanochat_jax.training.pretrain import pretrain

# Fails only when it is trained: planning builds the model, and never calls it.
FAILING = """
import os, signal, sys
from nanochat_jax.model.gpt import GPT

class Model(GPT):
    def __call__(self, *arguments):
        if "nanochat_jax.scaling.point" in sys.orig_argv:  # the plan traces it too, for its FLOPs
            ACTION
        return super().__call__(*arguments)
"""


@pytest.fixture
def command(data, tmp_path):
    return ["sweep", "--data", data, "--out", tmp_path / "sweep", *TINY_FLAGS]


def statuses(folder):
    sweep = Sweep.open(folder)
    return [sweep.status(point) for point in sweep.points]


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.processes
def test_a_dry_run_estimates_the_time(command, tmp_path, cli):
    status, output, errors = cli(*command, "--tokens", 5120, 512_000, "--dry-run", "--json")
    assert status == 0 and not (tmp_path / "sweep").exists()
    assert json.loads(output)["estimated_seconds"] > 0 and "should take about" in errors


def test_a_dry_run_shows_the_plan_and_writes_nothing(command, tmp_path, cli):
    flags = ["--tokens", 5120, 512_000, "--dry-run", "--json", "--workers", 0]
    status, output, errors = cli(*command, *flags)
    result = json.loads(output)
    assert status == 0 and not (tmp_path / "sweep").exists()
    assert [row["tokens"] for row in result["points"]] == [5120, 512_000]
    assert "512,000" in errors and f"{result['points'][1]['flops']:.2e}" in errors
    assert "repeat data" in result["warnings"][0] and result["warnings"][0].endswith(": 1.")


def test_a_warning_gives_neighbouring_points_as_a_range(command, cli):
    flags = ["--tokens", 5120, 512_000, "--seeds", 3, "--dry-run", "--json", "--workers", 0]
    result = json.loads(cli(*command, *flags)[1])
    assert [row["point"] for row in result["points"] if row["tokens"] > 5120] == [3, 4, 5]
    assert result["warnings"][0].endswith(": 3–5.")
    assert ranges([0, 1, 2, 7, 9, 10]) == "0–2, 7, 9–10"


@pytest.mark.processes
def test_failed_points_are_recorded_and_the_rest_are_ordinary_runs(command, data, tmp_path, cli):
    actions = {"big": "raise MemoryError", "killed": "os.kill(os.getpid(), signal.SIGKILL)"}
    variants = ["wild:train.lr_scale=1e30"]
    for name, action in (actions | {"broken": "1 / 0"}).items():
        (tmp_path / f"{name}.py").write_text(FAILING.replace("ACTION", action))
        variants.append(f"{name}:model.architecture={tmp_path / name}.py")
    arguments = [*command, "--train.steps", 12, "--variants", *variants, "slow:train.lr_scale=0.1"]
    status, output, errors = cli(*arguments)
    out = tmp_path / "sweep"
    expected = ["finished", "diverged", "out_of_memory", "out_of_memory", "failed", "finished"]
    assert statuses(out) == expected and status == 1 and "ZeroDivisionError" in errors
    assert "diverged in 1 of its runs" in output and (out / "report.html").exists()

    alone = pretrain(data, tmp_path / "alone", tiny(steps=12))
    rows = list(csv.DictReader((out / "results.csv").read_text().splitlines()))
    assert [row["status"] for row in rows] == expected
    assert float(rows[0]["loss"]) == pytest.approx(alone["val_loss"], abs=0.02)
    assert (int(rows[0]["tokens"]), int(rows[0]["flops"])) == (alone["tokens"], alone["flops"])
    assert (
        Run.open(out / "runs/000").description["recipe"]
        == Run.open(tmp_path / "alone").description["recipe"]
    )

    for point, is_tried_again in ((0, False), (1, False), (2, True)):
        assert (f"Point {point} (" in cli(*arguments, "--point", point)[2]) == is_tried_again


@pytest.mark.processes
def test_points_run_by_index_and_never_twice_at_once(command, tmp_path, cli):
    arguments, out = [*command, "--train.steps", 3, "--seeds", 3], tmp_path / "sweep"
    assert cli(*arguments, "--point", 3)[0] == 2 and not out.exists()
    tasks = [subprocess.Popen([*COMMAND, *map(str, arguments), "--point", i]) for i in "02"]
    assert [task.wait() for task in tasks] == [0, 0]
    assert statuses(out) == ["finished", "waiting", "finished"]
    with filelock.FileLock(out / "logs/001.lock"):
        assert "running elsewhere" in cli(*arguments, "--point", 1)[2]
    assert statuses(out)[1] == "waiting"


@pytest.mark.processes
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_sweep_saves_and_goes_on_where_it_was(command, tmp_path, cli, number):
    arguments = [*command, "--train.steps", 300, "--point", 0]
    run = tmp_path / "sweep/runs/000"
    process = subprocess.Popen([*COMMAND, *map(str, arguments)])
    wait_for(lambda: steps_logged(run) > 2 or process.poll() is not None)
    os.kill(process.pid, number)
    assert process.wait() in (-signal.SIGKILL, 128 + signal.SIGINT)
    assert cli(*arguments)[0] == 0
    assert "Resuming from step" in (tmp_path / "sweep/logs/000.log").read_text()
    steps = [record["step"] for record in Run.open(run).metrics() if record["kind"] == "train"]
    assert steps == list(range(1, 301))


def test_the_quick_sweep_brings_its_own_text_brackets_and_reports(tmp_path, cli):
    shrunk = ["--budgets", "8e8", "--sizes", "2x16", "--train.batch-tokens", 128]
    status, output, errors = cli("sweep", "--quick", "--out", tmp_path, "--workers", 0, *shrunk)
    assert status == 0 and "synthetic" in output and "Adding 1 to bracket" in errors
    assert [(p.shape, p.added) for p in Sweep.open(tmp_path).points] == [
        ("2x16", False),
        ("2x24", True),
    ]
    assert (
        statuses(tmp_path) == ["finished"] * 2 and "2x24" in (tmp_path / "report.html").read_text()
    )

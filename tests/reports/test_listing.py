import fcntl
import json
import math
import statistics
import subprocess
import sys
import threading
import time
from dataclasses import fields

import pytest
from helpers import COMMAND, TINY_FLAGS, at_batch, tiny
from planting import plant, plant_sweep

from nanochat_jax.errors import Diverged, UserError
from nanochat_jax.reports import listing
from nanochat_jax.reports.listing import Entry, list_runs
from nanochat_jax.runs.folder import Run, claim_run
from nanochat_jax.scaling.folder import Sweep
from nanochat_jax.training import nans
from nanochat_jax.training.pretrain import pretrain


def statuses(root):
    return [entry.status for entry in list_runs(root)]


def test_runs_are_listed_at_any_depth_without_jax(tmp_path):
    parent = {"run": "a/2", "step": 8, "tokens": 800, "flops": 5600}
    plant(tmp_path / "a/2")
    plant(
        tmp_path / "a/10",
        done=6,
        extra=lambda step: {"experiment/x": step, "experiment/y": math.nan},
    )
    plant(tmp_path / "a/2/cooled", parent=parent)
    plant(tmp_path / "b", done=0)
    (tmp_path / "a/latest").symlink_to(tmp_path / "b")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    script = """import sys; sys.modules["jax"] = sys.modules["matplotlib"] = None
from nanochat_jax.cli.main import main; main(["runs", ".", "--json"])"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    listed = json.loads(output, parse_constant=pytest.fail)
    assert all(list(entry) == [field.name for field in fields(Entry)] for entry in listed)
    keys = "path", "stage", "status", "step", "val_step", "val_bpb", "tokens"
    assert [tuple(entry[key] for key in keys) for entry in listed] == [
        ("a/2", "pretrain", "finished", 10, 10, 0.5, 1000),
        ("a/2/cooled", "pretrain", "finished", 10, 10, 0.5, 1800),
        ("a/10", "pretrain", "stopped", 6, 4, 2.0, 600),
        ("b", "pretrain", "stopped", 0, None, None, None),
    ]
    assert listed[1]["parent"] == parent and listed[2]["experiment"] == {"x": 3.5, "y": None}
    assert listed[2]["loss"] == pytest.approx(statistics.mean(10 / n for n in range(1, 7)))


def test_the_table_has_only_the_columns_that_say_something(tmp_path, cli):
    assert cli("runs", tmp_path)[:2] == (0, "There are no runs.\n")
    assert cli("runs", tmp_path, "--json")[1] == "[]\n"
    assert cli("runs", tmp_path / "absent")[0] == 2
    plant(tmp_path / "a", done=6)
    header, row, _, total = cli("runs", tmp_path / "a")[1].splitlines()
    assert header.split() == ["run", "stage", "status", "step", "tokens", "loss", "bits/byte"]
    assert row.split()[1:5] == ["pretrain", "stopped", "6/10", "600"] and total == "1 stopped."


@pytest.mark.parametrize("block", [1, 7, 2**14])
def test_a_line_that_is_being_written_is_left_out(tmp_path, monkeypatch, block):
    monkeypatch.setattr(listing, "BLOCK_BYTES", block)
    run = plant(tmp_path / "run", done=7)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"kind": "train", "step": 8, "lo')
    [entry] = list_runs(run)
    assert (entry.status, entry.step, entry.val_bpb) == ("stopped", 7, 2.0)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("run.json", "{"),
        ("run.json", '{"format_version": 9}'),
        ("run.json", '{"format_version": 1, "stage": "sft", "model": {}, "recipe": 5}'),
        ("run.json", None),
        ("result.json", ""),
        ("metrics.jsonl", "\0\0\0\n"),
        ("metrics.jsonl", '{"kind": "train", "step": 1, "tokens": 1, "loss": "low"}\n'),
    ],
)
def test_a_damaged_run_is_listed_as_such(tmp_path, cli, name, content):
    plant(tmp_path / "good")
    (plant(tmp_path / "bad") / "tokenizer.json").touch()
    (tmp_path / "bad" / name).unlink()
    if content is not None:
        (tmp_path / "bad" / name).write_text(content)
    assert statuses(tmp_path) == ["damaged", "finished"]
    status, output, _ = cli("runs", tmp_path)
    assert status == 0 and output.splitlines()[-1].startswith(f"{tmp_path / 'bad'}: ")


def test_a_sweeps_runs_are_listed_as_its_table_has_them(tmp_path):
    sweep = Sweep.open(plant_sweep(tmp_path / "sweep"))
    assert statuses(tmp_path) == ["finished", "finished", "stopped"]
    blown_up = Run.open(sweep.run_folder(sweep.points[1]))
    blown_up.finish(blown_up.result() | {"val_loss": 20.0})
    sweep.record_failure(sweep.points[2], "out_of_memory", "Use smaller sizes.")
    first, second, third = list_runs(tmp_path)
    assert (first.point, first.val_bpb) == (sweep.points[0].label, sweep.rows()[0]["bpb"])
    assert (second.status, third.message) == ("diverged", "Use smaller sizes.")


@pytest.mark.slow
def test_a_run_is_running_then_diverged_then_finished(data, tmp_path, monkeypatch):
    seen = []
    at_batch(monkeypatch, 3, lambda: seen.extend(list_runs(tmp_path)))
    with monkeypatch.context() as patch, pytest.raises(Diverged):
        patch.setattr(nans, "first_not_finite", lambda _: "head.kernel")  # found at the last save
        pretrain(data, tmp_path / "run", tiny(steps=4))
    assert (seen[0].status, seen[0].step) == ("running", 2) and seen[0].seconds_left > 0
    [entry] = list_runs(tmp_path)
    assert entry.status == "diverged" and "diverged by step 4" in entry.message
    result = pretrain(data, tmp_path / "run", tiny(steps=4))
    [entry] = list_runs(tmp_path)
    assert (entry.status, entry.val_bpb, entry.checkpoints) == ("finished", result["val_bpb"], [4])
    assert not (tmp_path / "run/diverged.txt").exists()


def test_a_step_that_was_left_out_is_no_divergence(tmp_path):
    run = Run.open(plant(tmp_path / "run", done=6))
    (run.folder / "divergence.json").write_text('{"format_version": 1, "step": 7}')
    assert statuses(tmp_path) == ["diverged"]
    run.log("skipped", 7)
    assert statuses(tmp_path) == ["stopped"]


def test_a_listing_keeps_no_run_from_starting(tmp_path):
    run = plant(tmp_path / "run", done=6)
    assert statuses(tmp_path) == ["stopped"] and not (run / ".lock").exists()
    with (run / ".lock").open("w") as file:  # a listing that is held up as it looks
        fcntl.flock(file, fcntl.LOCK_SH)
        assert statuses(tmp_path) == ["stopped"]
        threading.Timer(0.1, fcntl.flock, [file, fcntl.LOCK_UN]).start()
        with claim_run(run):
            assert statuses(tmp_path) == statuses(tmp_path) == ["running"]
            with pytest.raises(UserError, match="Another process"), claim_run(run):
                pass


@pytest.mark.processes
def test_a_killed_run_is_stopped_at_once(data, tmp_path):
    flags = ["--data", data, "--out", tmp_path / "run", *TINY_FLAGS, "--train.steps", "100000"]
    with subprocess.Popen([*COMMAND, "pretrain", *flags], stderr=subprocess.DEVNULL) as process:
        try:
            while not any(entry.step for entry in list_runs(tmp_path)):
                assert process.poll() is None
                time.sleep(0.05)
            assert statuses(tmp_path) == ["running"]
        finally:
            process.kill()
    assert statuses(tmp_path) == ["stopped"]

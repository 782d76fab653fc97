"""Disks that fail and files that rot. benchmarks/faults.py kills real commands."""

import errno
import json
import os
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import (
    COMMAND,
    QUIET,
    TINY_FLAGS,
    assert_same_bits,
    curve,
    final_state,
    saved_steps,
    tiny,
)

from nanochat_jax.data import store
from nanochat_jax.data.prepare import prepare
from nanochat_jax.errors import UserError
from nanochat_jax.files.storage import claim_folder, writing_to
from nanochat_jax.inference.trained import load
from nanochat_jax.runs import checkpoints
from nanochat_jax.training.pretrain import pretrain

EVERY_STEP = tiny(replace(QUIET, checkpoint_seconds=0), steps=4)
FLAGS = [*TINY_FLAGS, "--train.steps", 4, "--monitor.checkpoint-seconds", 0, "--monitor.no-samples"]


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "unbroken"
    pretrain(data, folder, EVERY_STEP)
    return folder


@contextmanager
def filling_disk():
    """Gives a function, after which the system refuses to let any file grow past that size."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    wrote_no_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # it would be cut
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        sys.dont_write_bytecode = wrote_no_bytecode


def in_a_process(*arguments, cache=None):
    """pytest would keep warnings and other threads' errors to itself."""
    command = [*COMMAND, *map(str, arguments)]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    if cache:
        environment["XDG_CACHE_HOME"] = str(cache)
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "Traceback" not in ended.stderr
    assert "Warning" not in ended.stderr
    return ended.returncode, ended.stderr


def largest_file(folder):
    return max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def flip(path, place=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if place is None else place] ^= 1
    path.write_bytes(content)


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def assert_as_unbroken(folder, unbroken):
    assert curve(folder) == curve(unbroken)
    assert_same_bits(final_state(folder), final_state(unbroken))


def test_a_disk_that_fills_in_mid_save_keeps_the_checkpoint_before(
    cli, data, unbroken, tmp_path, monkeypatch, caplog
):
    command = ["pretrain", "--data", data, "--out", tmp_path, *FLAGS]
    start_save = checkpoints.start_save

    def fill_at_the_third(run, step, *rest):
        if step == 3:
            fill(20_000)
        return start_save(run, step, *rest)

    with filling_disk() as fill, monkeypatch.context() as patch:
        patch.setattr(checkpoints, "start_save", fill_at_the_third)
        status, _, messages = cli(*command)
    assert status == 2 and f"{tmp_path}/checkpoints/3. Make room" in messages.splitlines()[-1]
    assert "Traceback" not in caplog.text
    assert saved_steps(tmp_path) == [1, 2] and not (tmp_path / "checkpoints/3").exists()
    assert cli(*command)[0] == 0
    assert_as_unbroken(tmp_path, unbroken)


@pytest.mark.processes
def test_a_full_disk_gives_one_error_and_a_cut_program_in_the_cache_is_replaced(data, tmp_path):
    def train(out):
        command = ["pretrain", "--data", data, "--out", tmp_path / out, *FLAGS]
        return in_a_process(*command, cache=tmp_path)

    def cached_steps():
        return list(tmp_path.glob("nanochat-jax/compiled/jit_step-*"))

    with filling_disk() as fill:
        fill(20_000)
        status, messages = train("first")
    assert status == 2 and "Make room" in messages.splitlines()[-1]
    (entry,) = cached_steps()
    assert entry.stat().st_size == 20_000
    status, messages = train("first")
    assert status == 0 and "could not be read" in messages and entry.stat().st_size > 20_000

    entry.write_bytes(entry.read_bytes()[:20_000])  # as a kill leaves it
    status, messages = train("second")
    assert status == 0 and "could not be read" in messages
    assert cached_steps() == [entry] and entry.stat().st_size > 20_000
    assert_as_unbroken(tmp_path / "second", tmp_path / "first")


@pytest.mark.processes
def test_a_full_disk_gives_an_import_one_error(cli, base, tmp_path):
    assert cli("export", base, "--format", "safetensors", "--out", tmp_path / "out")[0] == 0
    with filling_disk() as fill:
        fill(20_000)
        command = ["import", tmp_path / "out", "--out", tmp_path / "run"]
        status, messages = in_a_process(*command, cache=tmp_path)
    assert status == 2 and "Make room" in messages.splitlines()[-1]


def test_a_disk_that_fills_in_mid_line_loses_no_metrics(cli, base, tmp_path):
    command = ["sft", "--init", base, "--data", "arithmetic:50", "--out", tmp_path]
    command += ["--train.steps", 2, "--monitor.no-samples"]
    assert cli(*command)[0] == 0
    expected = curve(tmp_path, "val", "val_loss"), curve(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / "result.json").unlink()
    (tmp_path / "metrics.jsonl").write_text('{"kind": "val", "st')
    assert cli(*command)[0] == 0
    assert (curve(tmp_path, "val", "val_loss"), curve(tmp_path)) == expected


def test_a_disk_that_fills_during_prepare_or_export(cli, base, data, tmp_path):
    preparing = ["prepare", "synthetic:200", "--tokenizer", "bytes", "--out", tmp_path / "data"]
    exporting = ["export", base, "--format", "safetensors", "--out", tmp_path / "out"]
    for command in (preparing, exporting):
        with filling_disk() as fill:
            fill(20_000)
            status, _, messages = cli(*command)
        assert status == 2 and f"{command[-1]}. Make room" in messages
        assert cli(*command)[0] == 0
    assert (tmp_path / "data/data.json").read_bytes() == (data / "data.json").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "out"]


def test_a_full_disk_is_not_taken_for_a_lack_of_memory():
    with pytest.raises(OSError, match="here") as raised, writing_to(Path("here")):
        raise ValueError(f"RESOURCE_EXHAUSTED: Failed writing [OS error 28: {os.strerror(28)}]")
    assert raised.value.errno == errno.ENOSPC


def test_a_read_only_run_is_used_and_not_trained(cli, data, unbroken, monkeypatch):
    def refuse(path, *_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    def guarded(own):
        return lambda path, *more, **named: (
            refuse if Path(path).is_relative_to(unbroken) else own
        )(path, *more, **named)

    for name in ("open", "mkdir"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    status, _, messages = cli("pretrain", "--data", data, "--out", unbroken, *FLAGS)
    assert status == 2 and f"Read-only file system: {unbroken}/.lock. Change its" in messages
    status, output, _ = cli("eval", unbroken, "--tasks", "bpb")
    assert status == 0 and "could not be saved" in output


@pytest.mark.parametrize(
    ("item", "damage"), [("params", flip), ("optimizer", cut), ("params", Path.unlink)]
)
def test_a_run_resumes_from_before_a_damaged_checkpoint(
    cli, data, unbroken, tmp_path, item, damage
):
    run = shutil.copytree(unbroken, tmp_path / "moved and copied")
    (run / "result.json").unlink()
    damage(file := largest_file(run / "checkpoints/4" / item))
    status, _, messages = cli("pretrain", "--data", data, "--out", run, *FLAGS)
    assert status == 0 and f"{file} is damaged, so this uses the checkpoint of step 3" in messages
    assert_as_unbroken(run, unbroken)


def test_fine_tuning_takes_whole_weights_beside_damaged_moments(cli, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    cut(largest_file(run / "checkpoints/4/optimizer"))
    command = ["sft", "--init", run, "--data", "arithmetic:50", "--out", tmp_path / "chat"]
    status, _, messages = cli(*command, "--train.steps", 1, "--monitor.no-samples")
    assert status == 0 and "the optimizer starts afresh" in messages
    assert json.loads((tmp_path / "chat/run.json").read_text())["init"]["step"] == 4
    shutil.rmtree(run / "checkpoints/4/params")
    assert_same_bits(load(run).params, final_state(unbroken, 3).params)


def test_a_run_whose_first_save_failed_gives_way_to_other_settings(cli, data, tmp_path):
    command = ["pretrain", "--data", data, "--out", tmp_path, *FLAGS]
    with filling_disk() as fill:
        fill(20_000)
        assert "checkpoints/1. Make room" in cli(*command)[2]
    status, _, messages = cli(*command, "--seed", 1)
    assert status == 0 and "Starting anew" in messages


def test_a_checkpoint_without_checksums_is_said_to_be_unchecked(unbroken, tmp_path, capsys):
    run = shutil.copytree(unbroken, tmp_path / "run")
    load(run)
    assert "unchecked" not in capsys.readouterr().err
    (run / "checkpoints/4/params/checksums.json").unlink()
    assert_same_bits(load(run).params, final_state(unbroken).params)
    assert "4/params has no checksums.json, so it is read unchecked" in capsys.readouterr().err


@pytest.mark.processes
def test_a_cut_checkpoint_without_checksums_gives_one_error(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    (run / "checkpoints/4/params/checksums.json").unlink()
    file = largest_file(run / "checkpoints/4/params")
    file.write_bytes(file.read_bytes()[:999])
    status, messages = in_a_process("generate", run)
    assert status == 2 and "4/params is damaged" in messages.splitlines()[-1]


def test_a_finished_run_with_a_damaged_checkpoint(cli, data, unbroken, tmp_path, capsys):
    run = shutil.copytree(unbroken, tmp_path / "run")
    flip(largest_file(run / "checkpoints/4/params"))
    assert_same_bits(load(run).params, final_state(unbroken, 3).params)
    assert "uses the checkpoint of step 3" in capsys.readouterr().err
    assert "bits per byte needs a text" in cli("eval", run, "--tasks", "bpb")[2]
    assert "is damaged. Remove" in cli("pretrain", "--data", data, "--out", run, *FLAGS)[2]

    cut(run / "checkpoints/3/params/checksums.json")
    (run / "result.json").unlink()
    status, _, messages = cli("pretrain", "--data", data, "--out", run, *FLAGS)
    assert status == 2 and "no earlier checkpoint is whole" in messages
    assert saved_steps(run) == [3, 4] and curve(run) == curve(unbroken)


@pytest.mark.parametrize(
    ("name", "place", "message"),
    [
        ("train.tokens", 999, "The tokens or the tokenizer in .* are damaged"),
        ("val.tokens", 9, "The tokens or the tokenizer in .* are damaged"),
        ("train.offsets", 80, "train.offsets is damaged"),
        ("val.offsets", 15, "val.offsets is damaged"),
        ("tokenizer.json", 0, "tokenizer.json is damaged"),
    ],
)
@pytest.mark.parametrize("limit", [0, 2**28], ids=["large", "small"])
def test_a_changed_bit_of_prepared_data_is_noticed(
    data, tmp_path, monkeypatch, name, place, message, limit
):
    monkeypatch.setattr(store, "ALWAYS_VERIFIED_BYTES", limit)
    copy = shutil.copytree(data, tmp_path / "data")
    store.PreparedData.open(copy)
    flip(copy / name, place)
    with pytest.raises(UserError, match=message):
        pretrain(copy, tmp_path / "run", EVERY_STEP)
    with pytest.raises(UserError, match=message):
        prepare(["synthetic:200"], copy, tokenizer="bytes")


@pytest.mark.parametrize(
    "name", ["run.json", "tokenizer.json", "checkpoints/4/params/checksums.json"]
)
def test_a_file_that_is_emptied_or_newer_is_named(cli, unbroken, tmp_path, name):
    run = shutil.copytree(unbroken, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/3")
    for version, message in ((1, "is damaged"), (9, "has format version 9")):
        (run / name).write_text(json.dumps({"format_version": version}))
        status, _, messages = cli("generate", run)
        assert status == 2 and f"{run / name} {message}" in messages


def test_a_second_process_is_refused_by_every_stage(cli, data, base, tmp_path):
    commands = (
        ["prepare", "synthetic:9"],
        ["pretrain", "--data", data, *FLAGS],
        ["sft", "--init", base, "--data", "arithmetic:50"],
        ["rl", "--init", base, "--task", "arithmetic:50"],
    )
    with claim_folder(tmp_path):
        for command in commands:
            status, _, messages = cli(*command, "--out", tmp_path)
            assert status == 2 and "Another process is writing" in messages
    (tmp_path / "thesis.tex").write_text("mine")
    for command in commands:
        assert "already holds other files" in cli(*command, "--out", tmp_path)[2]
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["thesis.tex"]

"""Whole runs: what they learn, what they write, and how they stop and resume."""

import json
import math
import shutil
import signal
import subprocess
import time
from dataclasses import replace

import jax
import pytest
from helpers import (
    COMMAND,
    QUIET,
    TINY_FLAGS,
    assert_same_bits,
    at_batch,
    curve,
    final_state,
    saved_steps,
    tiny,
    write_jsonl,
)

from nanochat_jax.config import FinetuneConfig, MonitorConfig, SftConfig, SystemConfig
from nanochat_jax.data.packing import Rows
from nanochat_jax.data.prepare import prepare
from nanochat_jax.errors import Diverged, Interrupted, UserError
from nanochat_jax.files.storage import claim_folder
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import Run
from nanochat_jax.training import recipe, validation
from nanochat_jax.training.pretrain import pretrain
from nanochat_jax.training.sft import sft


def crash(*_):
    raise MemoryError


def test_a_run_learns_and_reports_its_figures(base, data):
    run, manifest = Run.open(base), json.loads((data / "data.json").read_text())
    result = run.result()
    assert curve(base)[0][1] == pytest.approx(math.log(256), abs=0.01) and result["val_loss"] < 2.3
    assert result["parameters"] == sum(weight.size for weight in final_state(base).params.values())
    assert (result["tokens"], result["flops"]) == (60 * 512, 60 * 512 * flops_per_token(run.model))
    assert result["val_tokens"] == manifest["val"]["bytes"]
    assert result["val_bpb"] == pytest.approx(result["val_loss"] / math.log(2))
    assert result["epochs"] == pytest.approx(60 * 512 / manifest["train"]["tokens"], rel=0.03)


def test_five_steps_a_resume_and_five_equal_ten(data, tmp_path, monkeypatch):
    pretrain(data, tmp_path / "whole", tiny(steps=10))
    at_batch(monkeypatch, 5, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted, match="saved at step 5"):
        pretrain(data, tmp_path / "broken", tiny(steps=10))
    assert Run.open(tmp_path / "broken").result() is None
    shutil.move(tmp_path / "broken", tmp_path / "moved")
    pretrain(data, tmp_path / "moved", tiny(steps=10))
    assert curve(tmp_path / "moved") == curve(tmp_path / "whole")
    assert_same_bits(final_state(tmp_path / "moved"), final_state(tmp_path / "whole"))


@pytest.mark.processes
def test_signals_to_the_real_command_change_no_bit(data, tmp_path):
    run, steps = tmp_path / "run", 400
    command = [*COMMAND, "pretrain", "--data", data, "--out", run, *TINY_FLAGS]
    command += ["--train.steps", str(steps), "--monitor.no-samples"]
    for number, step in ((signal.SIGTERM, 10), (signal.SIGKILL, 100), (signal.SIGINT, 150)):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            while not (run / "metrics.jsonl").exists() or len(curve(run)) < step:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
            process.send_signal(number)
            messages = process.communicate(timeout=120)[1]
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number and "Traceback" not in messages
            assert step <= saved_steps(run)[-1] == len(curve(run)) < steps
    for folder in (run, tmp_path / "whole"):
        pretrain(data, folder, tiny(steps=steps))
    assert curve(run) == curve(tmp_path / "whole")
    assert_same_bits(final_state(run), final_state(tmp_path / "whole"))


@pytest.mark.processes
def test_ctrl_c_saves_even_if_it_also_ended_the_reader_of_the_messages(data, tmp_path):
    command = [*COMMAND, "pretrain", "--data", data, "--out", tmp_path, *TINY_FLAGS]
    command += ["--train.steps", "9999", "--monitor.no-samples", "--monitor.val-every", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "validation" in line)
        process.stderr.close()
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130 and saved_steps(tmp_path)[-1] == len(curve(tmp_path))


def test_running_out_of_memory_is_one_message(cli, data, tmp_path, monkeypatch):
    at_batch(monkeypatch, 0, lambda: jax.numpy.zeros(2**47, "int8").block_until_ready())
    status, _, messages = cli("pretrain", "--data", data, "--out", tmp_path, *TINY_FLAGS)
    assert status == 1 and "--system.micro-batch-rows 4, --system.remat on" in messages


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_run_that_saved_nothing_gives_way_to_other_settings(data, tmp_path, capsys):
    with pytest.raises(Diverged, match="Nothing is saved yet"):
        pretrain(data, tmp_path, tiny(steps=20, lr_scale=1e39))
    assert pretrain(data, tmp_path, tiny(steps=3))["steps"] == len(curve(tmp_path)) == 3
    shutil.rmtree(tmp_path / "checkpoints")
    pretrain(data, tmp_path, tiny(steps=3))
    assert "result.json to make it again" in capsys.readouterr().err


def test_validation_samples_and_checkpoints_in_mid_run_change_no_weight(
    base, data, tmp_path, capsys
):
    monitor = MonitorConfig(val_every=20, checkpoint_seconds=0.2)
    pretrain(data, tmp_path, tiny(monitor, steps=60))
    assert_same_bits(final_state(tmp_path), final_state(base))
    assert [step for step, _ in curve(tmp_path, "val", "val_loss")] == [20, 40]
    assert len(saved_steps(tmp_path)) == 2
    messages = capsys.readouterr().err
    assert messages.count("bits per byte") == messages.count("Synthetic-text sample") == 3


def test_a_crash_in_mid_save_leaves_the_checkpoint_before(data, tmp_path, monkeypatch):
    config, flatten = tiny(replace(QUIET, checkpoint_seconds=0), steps=4), checkpoints._flatten

    def fail_after_the_weights(tree):
        return flatten(tree) if isinstance(tree, dict) else crash()

    with monkeypatch.context() as patch:
        at_batch(patch, 3, lambda: patch.setattr(checkpoints, "_flatten", fail_after_the_weights))
        with pytest.raises(MemoryError):
            pretrain(data, tmp_path, config)
    assert (saved_steps(tmp_path), len(curve(tmp_path))) == ([1, 2], 3)
    pretrain(data, tmp_path, config)
    assert [step for step, _ in curve(tmp_path)] == [1, 2, 3, 4]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["3", "4"]


def test_the_last_checkpoint_is_on_disk_before_the_closing_evaluation(data, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(validation, "validate_each", crash)
        with pytest.raises(MemoryError):
            pretrain(data, tmp_path, tiny(steps=3))
    assert saved_steps(tmp_path) == [3] and Run.open(tmp_path).result() is None
    assert pretrain(data, tmp_path, tiny(steps=3))["steps"] == len(curve(tmp_path)) == 3


def test_eight_steps_with_accumulation_eight_are_eight_updates(data, tmp_path):
    config = tiny(steps=8)
    pretrain(data, tmp_path / "a", replace(config, system=SystemConfig(micro_batch_rows=1)))
    counts = [
        leaf for leaf in jax.tree.leaves(final_state(tmp_path / "a")) if leaf.dtype == "int32"
    ]
    assert {int(count) for count in counts} == {8}
    multipliers = [value for _, value in curve(tmp_path / "a", key="lr_multiplier")]
    assert multipliers == pytest.approx([1, 1, 1, 1, 0.81, 0.62, 0.43, 0.24])  # and next, 0.05


def test_two_files_smaller_than_a_batch_wrap_and_report_the_epoch(tmp_path):
    files = [write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name * 63}]) for name in "abc"]
    prepare(files[:2], tmp_path / "data", val=files[2], tokenizer="bytes")
    result = pretrain(tmp_path / "data", tmp_path / "run", tiny(steps=3))
    assert result["epochs"] == 12 and "the data repeats" in result["warnings"][0]
    assert "its loss is rough" in result["warnings"][1]


def test_a_diverged_step_is_never_saved(data, tmp_path):
    with pytest.raises(Diverged, match="lr-scale"):
        pretrain(
            data, tmp_path, tiny(replace(QUIET, checkpoint_seconds=0), steps=20, lr_scale=1e30)
        )
    assert all(jax.numpy.isfinite(leaf).all() for leaf in jax.tree.leaves(final_state(tmp_path)))


def test_resuming_refuses_what_changes_the_learning_and_allows_the_rest(base, data, tmp_path):
    config, before = tiny(steps=60), (base / "result.json").read_text()
    prepare(["synthetic:60"], tmp_path / "other", tokenizer="bytes")
    for folder, changed, message in (
        (data, tiny(steps=61), "train.steps was 60 and is now 61"),
        (data, tiny(steps=60, seed=1), "seed was 0 and is now 1"),
        (data, replace(config, model=replace(config.model, smear=False)), "model.smear was True"),
        (tmp_path / "other", config, "data_fingerprint was"),
    ):
        with pytest.raises(UserError, match=message):
            pretrain(folder, base, changed)
    again = pretrain(data, base, replace(config, system=SystemConfig(micro_batch_rows=2)))
    assert again == json.loads(before)
    with claim_folder(base, "run.json"), pytest.raises(UserError, match="Another process"):
        pretrain(data, base, config)


def test_a_resumed_run_keeps_the_schedule_that_it_began_with(data, tmp_path, monkeypatch):
    """As when a later release derives another batch size from the same settings."""
    config = tiny(steps=10, batch_tokens=None)
    monkeypatch.setattr(recipe, "_derive_batch", lambda *_: 512)
    pretrain(data, tmp_path / "whole", config)
    at_batch(monkeypatch, 5, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted):
        pretrain(data, tmp_path / "broken", config)
    monkeypatch.setattr(recipe, "_derive_batch", lambda *_: 256)
    assert pretrain(data, tmp_path / "broken", config)["batch_tokens"] == 512
    assert_same_bits(final_state(tmp_path / "broken"), final_state(tmp_path / "whole"))


def test_a_damaged_checkpoint_is_one_message(base, tmp_path, cli):
    shutil.copytree(base, tmp_path / "run")
    for path in (tmp_path / "run/checkpoints").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:10])
    status, _, messages = cli("generate", tmp_path / "run")
    assert status == 2 and "is damaged, and no earlier checkpoint is whole" in messages
    (tmp_path / "run/checkpoints/60/params/checksums.json").unlink()
    status, _, messages = cli("generate", tmp_path / "run")
    assert status == 2 and "checkpoints/60/params is damaged" in messages


def test_sft_carries_the_optimizer_over_and_resumes(base, chat, tmp_path, monkeypatch):
    talk, config = (
        chat.parent / "talk.jsonl",
        SftConfig(train=FinetuneConfig(steps=200), monitor=QUIET),
    )
    at_batch(monkeypatch, 90, lambda: signal.raise_signal(signal.SIGTERM), Rows)
    with pytest.raises(Interrupted):
        sft(base, [talk], tmp_path, config, val=talk)
    result = sft(base, [talk], tmp_path, config, val=talk)
    assert result["val_loss"] < 0.05 and "The conversations repeat" in result["warnings"][1]
    assert "20 of the examples in --val are trained on too" in result["warnings"][0]
    state = final_state(tmp_path)
    assert_same_bits(state, final_state(chat))
    assert {int(leaf) for leaf in jax.tree.leaves(state) if leaf.dtype == "int32"} == {60 + 200}
    with pytest.raises(UserError, match="stage was pretrain and is now sft"):
        sft(base, [talk], base, config)

import importlib.util
import re
import shutil
import signal
import subprocess
from dataclasses import replace

import pytest
from fake_bucket import fake_bucket
from helpers import COMMAND, QUIET, assert_same_bits, at_batch, curve, final_state, tiny, values
from two_hosts import launched, outcomes, pretraining

from nanochat_jax.config import FinetuneConfig, LoraConfig, SftConfig, SystemConfig
from nanochat_jax.errors import Interrupted, UserError
from nanochat_jax.inference.trained import load
from nanochat_jax.training.pretrain import pretrain
from nanochat_jax.training.sft import sft


def test_a_run_outlives_its_machine(base, data, tmp_path, monkeypatch):
    system, out = SystemConfig(bucket=str(tmp_path / "bucket")), tmp_path / "run"
    config = replace(tiny(steps=60), system=system)
    at_batch(monkeypatch, 20, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        pretrain(data, out, config)
    assert not (out / "checkpoints").exists()
    shutil.rmtree(out)
    with pytest.raises(UserError, match="seed was 0 and is now 1"):
        pretrain(data, out, replace(config, seed=1))
    pretrain(data, out, config)
    assert curve(out) == curve(base) == curve(tmp_path / "bucket/run")
    assert_same_bits(final_state(out), final_state(base))

    tuning = SftConfig(train=FinetuneConfig(2), lora=LoraConfig(2), monitor=QUIET, system=system)
    sft(out, ["spelling:50"], tmp_path / "tuned", tuning)
    expected = load(tmp_path / "tuned").params
    shutil.move(tmp_path / "bucket", tmp_path / "download")
    assert_same_bits(load(tmp_path / "download/tuned").params, expected)


def test_other_files_in_a_bucket_and_other_kinds_of_bucket_are_refused(data, tmp_path):
    (tmp_path / "bucket/run").mkdir(parents=True)
    (tmp_path / "bucket/run/thesis.tex").touch()
    for bucket, message in ((tmp_path / "bucket", "other files"), ("ftp://x", "starts with gs://")):
        with pytest.raises(UserError, match=message):
            pretrain(
                data, tmp_path / "run", replace(tiny(), system=SystemConfig(bucket=str(bucket)))
            )


@pytest.mark.processes
@pytest.mark.extras
@pytest.mark.skipif(not importlib.util.find_spec("gcsfs"), reason="the gcs extra isn't installed")
def test_two_hosts_without_a_shared_folder_save_to_cloud_storage(cli, data, tmp_path, monkeypatch):
    flags = ["--system.bucket", "gs://bucket/runs", "--monitor.checkpoint-seconds", 0]
    command = [*pretraining(data, "run", steps=4), *flags]
    *disks, third = [tmp_path / name for name in ("first", "second", "third")]
    for disk in (*disks, third):
        disk.mkdir()
    with fake_bucket(monkeypatch) as objects:
        with launched(*command, folders=disks) as processes:
            for status, _, messages in outcomes(processes):
                assert status == 0, messages
        with launched("eval", "run", "--tasks", "bpb", "--data", data, folders=disks) as processes:
            assert [status for status, *_ in outcomes(processes)] == [0, 0]
        assert {name.split("/")[3] for name in objects if "checkpoints/" in name} == {"3", "4"}
        for name in [name for name in objects if re.search("result.json|checkpoints/4", name)]:
            del objects[name]
        subprocess.run([*COMMAND, *map(str, command)], cwd=third, check=True)
    assert cli(*pretraining(data, tmp_path / "plain", steps=4))[0] == 0
    assert [step for step, _ in curve(tmp_path / "third/run", "compile", "step")] == [0, 3]
    assert values(tmp_path / "third/run") == pytest.approx(values(tmp_path / "plain"), abs=1e-5)

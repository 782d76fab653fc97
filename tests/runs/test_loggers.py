import json
import select
import signal
import socket
import sys
from dataclasses import replace

import pytest
from helpers import QUIET, at_batch, curve, tiny

from nanochat_jax.errors import Interrupted
from nanochat_jax.runs import loggers
from nanochat_jax.training.pretrain import pretrain


def logged_to(*names, **more):
    return tiny(replace(QUIET, log=names, **more), steps=6)


def test_a_logger_that_is_missing_or_fails_stops_no_run(data, tmp_path, monkeypatch, capsys):
    class Failing:
        def __init__(self, run):
            pass

        def log(self, record):
            if record["step"] == 3:
                raise ConnectionError("no route")

    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setitem(loggers.KINDS, "tensorboard", Failing)
    assert (
        pretrain(data, tmp_path, logged_to("tensorboard", "wandb"))["steps"]
        == len(curve(tmp_path))
        == 6
    )
    messages = capsys.readouterr().err
    assert messages.count("without tensorboard (ConnectionError: no route)") == 1
    assert messages.count("pip install '.[wandb]'") == 1


@pytest.mark.extras
def test_tensorboard_reads_each_step_once_after_a_crash(data, tmp_path, monkeypatch):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    config = logged_to("tensorboard", probes=True, samples=True)
    for step, action, error in (
        (2, lambda: signal.raise_signal(signal.SIGINT), Interrupted),
        (5, lambda: 1 / 0, ZeroDivisionError),
    ):
        at_batch(monkeypatch, step, action)
        with pytest.raises(error):
            pretrain(data, tmp_path, config)
    result = pretrain(data, tmp_path, config)
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == curve(tmp_path)
    assert events.Scalars("val/bpb")[-1].value == pytest.approx(result["val_bpb"])
    assert [event.step for event in events.Scalars("probes/blocks.1.residual/rms")] == [1, 6]
    assert events.Tensors("val/sample")[0].tensor_proto.string_val[0].startswith(b"    ")


@pytest.mark.extras
def test_wandb_takes_a_run_offline(data, tmp_path, monkeypatch, capsys, request):
    server = socket.create_server(("127.0.0.1", 0))  # in place of theirs
    request.addfinalizer(server.close)
    for name, value in {
        "MODE": "offline", "ERROR_REPORTING": "false",
        "BASE_URL": f"http://127.0.0.1:{server.getsockname()[1]}",
        "X_DISABLE_MACHINE_INFO": "true", "X_DISABLE_STATS": "true",
        **dict.fromkeys(("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), tmp_path / "home"),
    }.items():  # fmt: skip
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    wandb = pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    pretrain(data, tmp_path / "run", logged_to("wandb"))
    wandb.teardown()
    assert "goes on without" not in capsys.readouterr().err
    assert not select.select([server], [], [], 0)[0]
    [file] = (tmp_path / "run").glob("wandb/offline-run-*/*.wandb")
    # LevelDB's log format, in one block: each record follows its checksum, its length and its type.
    content, place, rows = file.read_bytes(), 7, []
    assert len(content) < 2**15
    while place < len(content):
        end = place + 7 + int.from_bytes(content[place + 4 : place + 6], "little")
        items = Record.FromString(content[place + 7 : end]).history.item
        rows.append(
            {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
        )
        place = end
    assert [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row] == curve(
        tmp_path / "run"
    )

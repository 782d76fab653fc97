"""Copies of a run's metrics for TensorBoard and Weights & Biases. Their failures stop no run."""

import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nanochat_jax.errors import first_line
from nanochat_jax.runs.folder import WANDB_ID, Run
from nanochat_jax.runtime.console import say

Record = dict[str, Any]


class TensorBoard:
    """Each start writes the run's history anew, so that no step is there twice."""

    def __init__(self, run: Run) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        folder = run.folder / "tensorboard"
        for old in folder.glob("events.out.tfevents.*"):
            old.unlink()
        self._writer = EventFileWriter(str(folder), max_queue_size=1000, flush_secs=10)
        for record in run.metrics():
            self.log(record)

    def log(self, record: Record) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=record["step"])
        for name, value in flattened(record).items():
            entry = event.summary.value.add(tag=name)
            if isinstance(value, str):  # shown as Markdown, in which indented lines are plain
                entry.metadata.plugin_data.plugin_name, entry.tensor.dtype = "text", "DT_STRING"
                entry.tensor.string_val.append(
                    "".join(f"    {s}\n" for s in value.splitlines()).encode()
                )
            else:
                entry.simple_value = value
        self._writer.add_event(event)

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """The usual WANDB_* variables apply. A resumed run goes on in the same run there."""

    def __init__(self, run: Run) -> None:
        import wandb

        marker = run.folder / WANDB_ID
        is_new = not marker.exists()
        name = secrets.token_hex(6) if is_new else marker.read_text().strip()
        self._run = wandb.init(
            id=name,
            resume="allow",
            reinit="create_new",
            dir=str(run.folder),
            project=os.environ.get("WANDB_PROJECT", "nanochat-jax"),
            name=os.environ.get("WANDB_NAME", run.folder.resolve().name),
            config=run.description,
            settings=wandb.Settings(console="off"),
        )
        # Its own step may never go back, as ours does to a checkpoint.
        self._run.define_metric("*", step_metric="step")
        for record in run.metrics() * is_new:
            self.log(record)
        marker.parent.mkdir(exist_ok=True)
        marker.write_text(name)

    def log(self, record: Record) -> None:
        self._run.log(flattened(record) | {"step": record["step"]})

    def close(self) -> None:
        self._run.finish()


KINDS: dict[str, Callable[[Run], Any]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


@contextmanager
def open_loggers(run: Run, names: Sequence[str]) -> Iterator[Callable[[Record], None]]:
    """Gives a function to call with each record, before the run stores that.

    A mirror opens at the first, when a resumed run has cut its history back to its checkpoint.
    """
    mirrors: dict[str, Any] = dict.fromkeys(names)

    def log(record: Record) -> None:
        for name in list(mirrors):
            with _giving_up(name, mirrors):
                mirrors[name] = mirrors[name] or KINDS[name](run)
                mirrors[name].log(record)

    try:
        yield log
    finally:
        for name in [name for name in mirrors if mirrors[name]]:
            with _giving_up(name, mirrors):
                mirrors[name].close()


def flattened(record: Record) -> dict[str, float | str]:
    """As in train/loss, val/bpb and probes/blocks.0.residual/rms."""
    kind = "val" if record["kind"] == "final" else record["kind"]

    def walk(name: str, value: Any) -> Iterator[tuple[str, float | str]]:
        if isinstance(value, dict):
            for key, inner in value.items():
                yield from walk(name + f"/{key.removeprefix('val_')}" * (key != "values"), inner)
        elif isinstance(value, int | float | str):
            yield name, value

    skipped = ("kind", "step", "system")
    return dict(walk(kind, {key: value for key, value in record.items() if key not in skipped}))


@contextmanager
def _giving_up(name: str, mirrors: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        del mirrors[name]
        cure = f" In the project's folder: pip install '.[{name}]'" * isinstance(error, ImportError)
        reason = f"{type(error).__name__}: {first_line(error)}"
        say(f"Warning: the run goes on without {name} ({reason}).{cure}")

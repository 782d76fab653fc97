"""Loggers, which copy a run's metrics to TensorBoard or to Weights & Biases.

metrics.jsonl stays the run's own record, so a logger that is missing or fails stops no run.
"""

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


@contextmanager
def open_loggers(run: Run, names: Sequence[str]) -> Iterator[Callable[[Record], None]]:
    """Gives a function to call with each record, before the run stores that record.

    The loggers open at the first record. By then, a resumed run has cut its history back to its
    checkpoint.
    """
    loggers: dict[str, Any] = dict.fromkeys(names)  # None until it is open

    def log(record: Record) -> None:
        for name in list(loggers):
            with _dropped_on_failure(name, loggers):
                if loggers[name] is None:
                    loggers[name] = KINDS[name](run)
                loggers[name].log(record)

    try:
        yield log
    finally:
        for name, logger in list(loggers.items()):
            if logger is not None:
                with _dropped_on_failure(name, loggers):
                    logger.close()


@contextmanager
def _dropped_on_failure(name: str, loggers: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        del loggers[name]
        reason = f"{type(error).__name__}: {first_line(error)}"
        message = f"Warning: the run goes on without {name} ({reason})."
        if isinstance(error, ImportError):
            message += f" In the project's folder: pip install '.[{name}]'"
        say(message)


class TensorBoard:
    """Writes event files. Each start writes the history anew, so that no step is there twice."""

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
                entry.metadata.plugin_data.plugin_name = "text"
                entry.tensor.dtype = "DT_STRING"
                indented = "".join(f"    {line}\n" for line in value.splitlines())
                entry.tensor.string_val.append(indented.encode())
            else:
                entry.simple_value = value
        self._writer.add_event(event)

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Logs to a run there, in which a resumed run goes on. The usual WANDB_* variables apply."""

    def __init__(self, run: Run) -> None:
        import wandb

        id_file = run.folder / WANDB_ID
        is_new = not id_file.exists()
        run_id = secrets.token_hex(6) if is_new else id_file.read_text().strip()
        self._run = wandb.init(
            id=run_id,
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
        if is_new:
            for record in run.metrics():
                self.log(record)
        id_file.parent.mkdir(exist_ok=True)
        id_file.write_text(run_id)

    def log(self, record: Record) -> None:
        self._run.log(flattened(record) | {"step": record["step"]})

    def close(self) -> None:
        self._run.finish()


KINDS: dict[str, Callable[[Run], Any]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def flattened(record: Record) -> dict[str, float | str]:
    """Returns a record's values by names such as train/loss and probes/blocks.0.residual/rms."""

    def walk(name: str, value: Any) -> Iterator[tuple[str, float | str]]:
        if isinstance(value, dict):
            for key, inner in value.items():
                if key == "values":  # where a record of probes keeps them
                    yield from walk(name, inner)
                else:
                    yield from walk(f"{name}/{key.removeprefix('val_')}", inner)
        elif isinstance(value, int | float | str):
            yield name, value

    kind = "val" if record["kind"] == "final" else record["kind"]
    logged = {key: value for key, value in record.items() if key not in ("kind", "step", "system")}
    return dict(walk(kind, logged))

"""The run folder, which is the only interface between commands.

A training command writes one, and every other command reads it. It holds run.json, which describes
the run; metrics.jsonl, with one record a line; checkpoints/; and result.json, once the run has
finished. docs/formats.md describes each file. Nothing here imports JAX, so reading a run is quick.
"""

import importlib.metadata
import json
import os
import platform
import re
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from nanochat_jax import __version__
from nanochat_jax.config import LoraConfig, ModelConfig
from nanochat_jax.config.settings import with_defaults
from nanochat_jax.errors import Diverged, UserError, require
from nanochat_jax.files.storage import (
    LOCK_NAME,
    TOKENIZER_NAME,
    UNFINISHED_SUFFIX,
    claim_folder,
    differences,
    read_versioned,
    write_atomically,
    write_versioned,
)
from nanochat_jax.runtime.console import ranges, say

if TYPE_CHECKING:
    from etils import epath

FORMAT_VERSION = 1
READER_VERSION = 2  # of the rules by which SFT and RL read records. The first stored none
DESCRIPTION = "run.json"
METRICS = "metrics.jsonl"
RESULT = "result.json"
CHECKPOINTS = "checkpoints"
ARCHITECTURE = "architecture.py"
SCORES = "scores"
DIVERGENCE = "divergence.json"
DIVERGED = "diverged.txt"  # the message with which the latest start diverged, if it did
KEPT = "kept"  # an empty file in a checkpoint that is never removed
FROZEN = "frozen"  # the weights under a LoRA adapter
WANDB_ID = "wandb/id"
WALL_TIME = "unix_seconds"  # in a record of the metrics: when it was logged
EXPERIMENT_PREFIX = "experiment/"  # of the keys that an experiment adds to a step's record
MOST_NAMED_STEPS = 10  # in a message
REQUIRED_KEYS = ("stage", "model", "recipe")  # of a description

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    """A run's folder, and its description as run.json has it."""

    folder: Path
    description: dict[str, Any]
    step: int | None = field(default=None, kw_only=True)  # the checkpoint that RUN@STEP named

    @classmethod
    def open(cls, path: Path) -> Self:
        """Opens an existing run for reading. The path may end in @STEP."""
        folder, step = split_step(path)
        if not (folder / DESCRIPTION).is_file():
            runs_inside = sorted(str(path.parent) for path in folder.glob(f"*/{DESCRIPTION}"))
            if runs_inside:
                cure = f"Try {' or '.join(runs_inside[:3])}."
            elif "@" in path.name and Path(str(path).rpartition("@")[0], DESCRIPTION).is_file():
                cure = "To name a checkpoint, follow the @ with its step in digits."
            else:
                cure = "Name the --out of a training command."
            raise UserError(f"{folder} is not a run: it has no {DESCRIPTION}. {cure}")
        stored = read_versioned(folder / DESCRIPTION, FORMAT_VERSION, *REQUIRED_KEYS)
        run = cls(folder, with_defaults(stored), step=step)
        if step is not None and (steps := run.steps_on_disk()) is not None:
            run.require_step_among(steps)
        return run

    @property
    def name(self) -> str:
        """The folder's own name, with the step if one was named."""
        name = self.folder.resolve().name
        return name if self.step is None else f"{name}@{self.step}"

    @property
    def model(self) -> ModelConfig:
        # Every constant is stored, so a changed default can't change an old run.
        model = ModelConfig(**self.description["model"])
        require(
            not model.names_a_path,
            f"{self.folder / DESCRIPTION} is damaged: model.architecture is no hash.",
        )
        return model

    @property
    def has_own_model(self) -> bool:
        """Whether it takes an experiment's code to run the model, and not only to train it."""
        return bool(self.model.architecture) and "model" in self.description.get(
            "defines", ["model"]
        )

    @property
    def steps(self) -> int:
        """The number of steps that were planned, whether or not they have been taken."""
        return self.description["recipe"]["steps"]

    @property
    def row_length(self) -> int:
        """The tokens in a row of a batch of text. SFT may take fewer than the context."""
        return self.description.get("row_length", self.description["model"]["context"])

    @property
    def lora(self) -> LoraConfig:
        """The settings of the run's LoRA adapter. Without one, the rank is 0."""
        return LoraConfig(**self.description.get("lora") or {})

    @property
    def bucket(self) -> str | None:
        """The address of the run's copy in a bucket, if it has one."""
        return self.description.get("bucket")

    @property
    def is_base(self) -> bool:
        """Whether the model is only pretrained, and not fine-tuned."""
        return self.description["stage"] == "pretrain"

    @property
    def was_pretrained_here(self) -> bool:
        """Whether this is a base model that our own pretraining made, and no imported one."""
        return self.is_base and "imported" not in self.description

    @property
    def is_synthetic(self) -> bool:
        """Whether the model learned from generated stand-in data."""
        return self.description["synthetic"]

    def steps_on_disk(self) -> list[int] | None:
        """Returns the steps that have a checkpoint, or None if those are in Cloud Storage."""
        folder = self.folder / CHECKPOINTS
        if self.bucket and not folder.exists():
            if "://" in self.bucket:
                return None
            folder = Path(self.bucket, CHECKPOINTS)
        return finished_steps(folder)

    def require_step_among(self, steps: list[int]) -> None:
        """Refuses a RUN@STEP whose step isn't one of these, which have checkpoints."""
        named = self.step
        if named is None or named in steps:
            return
        nearest = sorted(steps, key=lambda step: abs(step - named))[:MOST_NAMED_STEPS]
        listed = ranges(sorted(nearest)) or "none"
        if len(steps) > len(nearest):
            listed += f" and {len(steps) - len(nearest):,} more"
        raise UserError(
            f"{self.folder} has no checkpoint of step {named}. It has {listed}. "
            "--monitor.keep-every keeps more while a run trains."
        )

    def inherited(self, count: str) -> int:
        """The parent's "tokens" or "flops" that the run's own go on from. Fine-tuning has 0."""
        parent = self.description.get("parent")
        return parent[count] if parent and self.is_base else 0

    def result(self) -> dict[str, Any] | None:
        """Returns the run's result, or None until it has finished."""
        path = self.folder / RESULT
        return read_versioned(path, FORMAT_VERSION) if path.exists() else None

    def result_at(self, step: int) -> dict[str, Any]:
        """Returns the result if it describes the weights of this step, and else an empty one.

        A finished run is read at an earlier step as RUN@STEP, or when its last checkpoint is lost.
        """
        if step != self.steps:
            return {}
        return self.result() or {}

    def finish(self, result: dict[str, Any]) -> dict[str, Any]:
        """Stores the result, which marks the run as finished, and returns it as it was stored."""
        write_versioned(self.folder / RESULT, FORMAT_VERSION, result)
        return read_versioned(self.folder / RESULT, FORMAT_VERSION)

    def log(self, kind: str, step: int, **values: Any) -> None:
        """Appends one record to the metrics."""
        record = {"kind": kind, "step": step, **values, WALL_TIME: time.time()}
        with (self.folder / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def metrics(self) -> list[dict[str, Any]]:
        """Returns every record that was logged, oldest first."""
        path = self.folder / METRICS
        if not path.exists():
            return []
        # What follows the last line break was cut off by a crash.
        lines = path.read_text(encoding="utf-8").split("\n")[:-1]
        records = []
        for number, line in enumerate(lines, 1):
            try:
                records.append(json.loads(line))
            except ValueError:
                raise UserError(f"{path}, line {number} is damaged. Delete that line.") from None
        return records

    def sync_metrics(self) -> None:
        """Flushes the metrics to disk, so that a power cut can't leave a checkpoint ahead."""
        if (self.folder / METRICS).exists():
            with (self.folder / METRICS).open("ab") as file:
                os.fsync(file.fileno())

    def keep_metrics(self, keep: Callable[[dict[str, Any]], bool]) -> None:
        """Rewrites the metrics with only the records for which `keep` is true."""
        lines = [json.dumps(record) + "\n" for record in self.metrics() if keep(record)]
        write_atomically(self.folder / METRICS, "".join(lines))


def split_step(path: Path) -> tuple[Path, int | None]:
    """Splits RUN@STEP in two. A folder that really has such a name is taken as it is."""
    folder, mark, step = str(path).rpartition("@")
    if not (mark and folder and re.fullmatch(r"[0-9][0-9,_]*", step)) or path.exists():
        return path, None
    return Path(folder), int(re.sub("[,_]", "", step))


@contextmanager
def start_run(folder: Path, fixed: dict[str, Any], recorded: dict[str, Any]) -> Iterator[Run]:
    """Creates a run, or reopens it to resume, and locks its folder for the block.

    Both dictionaries go into a new run's description. `fixed` has the settings that can't change
    once the run has saved work, and `recorded` has what is only noted.
    """
    with claim_run(folder):
        is_new = not (folder / DESCRIPTION).exists()
        if not is_new:
            earlier = Run.open(folder)
            changes = _changed_settings(earlier, fixed)
            if changes and _has_saved_work(earlier):
                raise UserError(
                    f"{folder} holds a run with other settings: {'; '.join(changes)}. "
                    "Repeat its settings to resume it, or choose a new --out."
                )
            if changes:
                say(f"{folder} held a run with other settings that saved nothing. Starting anew.")
                _clear(folder)
                is_new = True
        if is_new:
            description = fixed | recorded | {"versions": _versions()}
            write_versioned(folder / DESCRIPTION, FORMAT_VERSION, description)
        run = Run.open(folder)
        if (folder / METRICS).exists() and not (folder / RESULT).exists():
            _drop_cut_line(folder / METRICS)
        (folder / DIVERGED).unlink(missing_ok=True)
        try:
            yield run
        except Diverged as error:
            with suppress(OSError):  # the divergence is what the user must hear of
                write_atomically(folder / DIVERGED, f"{error}\n")
            raise


def claim_run(folder: Path) -> AbstractContextManager[None]:
    """Locks a run's folder. It waits for a reader in `is_locked`, and refuses another writer."""
    return claim_folder(folder, DESCRIPTION, wait=not is_locked(folder))


def is_locked(folder: Path) -> bool:
    """Tells whether a process is writing to the run. The system frees a killed process's lock.

    It shares the lock for an instant, which only fails against a writer, and changes no file.
    """
    if sys.platform == "win32":  # where the file is there only while it is held
        return (folder / LOCK_NAME).exists()
    import fcntl

    try:
        file = (folder / LOCK_NAME).open("rb")
    except OSError:
        return False
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:  # on a file system without locks too, since the file is then the lock
            return True
    return False


def has_legacy_reader(folder: Path) -> bool:
    """Tells whether the folder holds work whose records were read by the first release's rules."""
    if not (folder / DESCRIPTION).is_file():
        return False
    run = Run.open(folder)
    return "reader_version" not in run.description and _has_saved_work(run)


def _changed_settings(run: Run, fixed: dict[str, Any]) -> list[str]:
    """Returns a phrase for each setting that differs. Of another stage, only that is said."""
    if run.description["stage"] != fixed["stage"]:
        return differences(run.description, {"stage": fixed["stage"]})
    return differences(run.description, fixed)


def _has_saved_work(run: Run) -> bool:
    """A run with a bucket counts as having some, since its checkpoints aren't here."""
    if run.bucket or (run.folder / RESULT).exists():
        return True
    return bool(finished_names(run.folder / CHECKPOINTS))


def _clear(folder: Path) -> None:
    """Removes what a run leaves before its first checkpoint."""
    for name in (METRICS, TOKENIZER_NAME, ARCHITECTURE, DIVERGENCE, WANDB_ID):
        (folder / name).unlink(missing_ok=True)
    for name in (FROZEN, CHECKPOINTS):
        shutil.rmtree(folder / name, ignore_errors=True)


def _versions() -> dict[str, str]:
    libraries = ("jax", "flax", "optax", "orbax-checkpoint")
    versions = {name: importlib.metadata.version(name) for name in libraries}
    return {"nanochat-jax": __version__, "python": platform.python_version(), **versions}


def _drop_cut_line(path: Path) -> None:
    """Removes what a crash left after the last line break, which would spoil the next record."""
    os.truncate(path, path.read_bytes().rfind(b"\n") + 1)


def finished_names(folder: "Path | epath.Path") -> set[str]:
    """Returns the names in a folder of checkpoints, without those marked as unfinished."""
    if not folder.exists():
        return set()
    names = {entry.name for entry in folder.iterdir()}
    marks = {name for name in names if name.endswith(UNFINISHED_SUFFIX)}
    return names - marks - {mark.removesuffix(UNFINISHED_SUFFIX) for mark in marks}


def finished_steps(folder: "Path | epath.Path") -> list[int]:
    """Returns the steps of the checkpoints that were written to the end, in rising order."""
    return sorted(int(name) for name in finished_names(folder) if name.isdecimal())


def steps_logged(folder: Path) -> int:
    """Returns how far a run has come. It reads only the end of the metrics, to be quick."""
    try:
        with (folder / METRICS).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 4096))
            last_whole_line = file.read().split(b"\n")[-2]
            return json.loads(last_whole_line)["step"]
    except (OSError, ValueError, IndexError):
        return 0


def by_layer(probes: dict[str, T]) -> tuple[dict[str, dict[int, T]], dict[str, T]]:
    """Splits the values of probes into those inside the layers and the others.

    The value of `blocks.3.attention.entropy/mean` goes to `inside["attention.entropy/mean"][3]`.
    """
    inside: dict[str, dict[int, T]] = defaultdict(dict)
    outside = {}
    for key, value in probes.items():
        if match := re.fullmatch(r"blocks\.(\d+)[./](.*)", key):
            layer, name = match.groups()
            inside[name][int(layer)] = value
        else:
            outside[key] = value
    return dict(inside), outside

"""The run directory, which is the only interface between commands. docs/formats.md describes it."""

import importlib.metadata
import json
import os
import platform
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from nanochat_jax import __version__
from nanochat_jax.config import LoraConfig, ModelConfig
from nanochat_jax.errors import UserError
from nanochat_jax.files.storage import (
    TOKENIZER_NAME,
    UNFINISHED_SUFFIX,
    claim_folder,
    differences,
    read_versioned,
    write_atomically,
    write_versioned,
)
from nanochat_jax.runtime.console import say

FORMAT_VERSION = 1
DESCRIPTION = "run.json"
METRICS = "metrics.jsonl"
RESULT = "result.json"
CHECKPOINTS = "checkpoints"
ARCHITECTURE = "architecture.py"
SCORES = "scores"
DIVERGENCE = "divergence.json"
FROZEN = "frozen"  # the weights under a LoRA adapter
WANDB_ID = "wandb/id"
NEEDED = ("stage", "model", "recipe")  # in a description


@dataclass(frozen=True)
class Run:
    folder: Path
    description: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / DESCRIPTION).is_file():
            inside = sorted(str(path.parent) for path in folder.glob(f"*/{DESCRIPTION}"))
            cure = (
                f"Try {' or '.join(inside[:3])}."
                if inside
                else "Name the --out of a training command."
            )
            raise UserError(f"{folder} is not a run: it has no {DESCRIPTION}. {cure}")
        return cls(folder, read_versioned(folder / DESCRIPTION, FORMAT_VERSION, *NEEDED))

    @property
    def model(self) -> ModelConfig:
        # Every constant is stored, so a changed default can't change an old run. A field that is
        # added later needs its earlier value filled in here.
        return ModelConfig(**self.description["model"])

    @property
    def steps(self) -> int:
        """As planned."""
        return self.description["recipe"]["steps"]

    @property
    def lora(self) -> LoraConfig:
        return LoraConfig(**self.description.get("lora") or {})

    @property
    def bucket(self) -> str | None:
        return self.description.get("bucket")

    @property
    def is_base(self) -> bool:
        return self.description["stage"] == "pretrain"

    @property
    def is_synthetic(self) -> bool:
        return self.description["synthetic"]

    def result(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        path = self.folder / RESULT
        return read_versioned(path, FORMAT_VERSION) if path.exists() else None

    def result_at(self, step: int) -> dict[str, Any]:
        """Empty unless it is of those weights, which it isn't if the last checkpoint is lost."""
        return (self.result() or {}) if step == self.steps else {}

    def finish(self, result: dict[str, Any]) -> dict[str, Any]:
        write_versioned(self.folder / RESULT, FORMAT_VERSION, result)
        return read_versioned(self.folder / RESULT, FORMAT_VERSION)

    def log(self, kind: str, step: int, **values: Any) -> None:
        with (self.folder / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps({"kind": kind, "step": step, **values}) + "\n")

    def metrics(self) -> list[dict[str, Any]]:
        path = self.folder / METRICS
        # What follows the last line break was cut off by a crash.
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        records = []
        for number, line in enumerate(lines, 1):
            try:
                records.append(json.loads(line))
            except ValueError:
                raise UserError(f"{path}, line {number} is damaged. Delete that line.") from None
        return records

    def sync_metrics(self) -> None:
        """Before a checkpoint, so that a power cut can't leave that ahead of them."""
        if (self.folder / METRICS).exists():
            with (self.folder / METRICS).open("ab") as file:
                os.fsync(file.fileno())

    def keep_metrics(self, keep: Callable[[dict[str, Any]], bool]) -> None:
        lines = [json.dumps(record) + "\n" for record in self.metrics() if keep(record)]
        write_atomically(self.folder / METRICS, "".join(lines))


@contextmanager
def start_run(folder: Path, fixed: dict[str, Any], recorded: dict[str, Any]) -> Iterator[Run]:
    """Creates a run or reopens it, and locks it. Once it has saved work, `fixed` can't change."""
    with claim_folder(folder, DESCRIPTION):
        is_new = not (folder / DESCRIPTION).exists()
        if not is_new:
            stored = Run.open(folder).description
            is_other_stage = stored["stage"] != fixed["stage"]
            changed = differences(stored, {"stage": fixed["stage"]} if is_other_stage else fixed)
            if changed and (_has_saved(folder) or stored.get("bucket")):
                raise UserError(
                    f"{folder} holds a run with other settings: {'; '.join(changed)}. "
                    "Repeat its settings to resume it, or choose a new --out."
                )
            if changed:
                say(f"{folder} held a run with other settings that saved nothing. Starting anew.")
                for name in (METRICS, TOKENIZER_NAME, ARCHITECTURE, DIVERGENCE, WANDB_ID):
                    (folder / name).unlink(missing_ok=True)
                for name in (FROZEN, CHECKPOINTS):
                    shutil.rmtree(folder / name, ignore_errors=True)
                is_new = True
        if is_new:
            description = fixed | recorded | {"versions": _versions()}
            write_versioned(folder / DESCRIPTION, FORMAT_VERSION, description)
        run = Run.open(folder)
        if (folder / METRICS).exists() and not (folder / RESULT).exists():
            _drop_cut_line(folder / METRICS)
        yield run


def _drop_cut_line(path: Path) -> None:
    """What a crash left after the last line break would spoil the next record."""
    os.truncate(path, path.read_bytes().rfind(b"\n") + 1)


def _has_saved(folder: Path) -> bool:
    names = {path.name for path in folder.glob(f"{CHECKPOINTS}/*")}
    stems = {name.removesuffix(UNFINISHED_SUFFIX) for name in names}
    return (folder / RESULT).exists() or any(s + UNFINISHED_SUFFIX not in names for s in stems)


def _versions() -> dict[str, str]:
    libraries = ("jax", "flax", "optax", "orbax-checkpoint")
    versions = {name: importlib.metadata.version(name) for name in libraries}
    return {"nanochat-jax": __version__, "python": platform.python_version(), **versions}


def steps_logged(folder: Path) -> int:
    """How far a run has come, from the end of its metrics alone."""
    try:
        with (folder / METRICS).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
            return json.loads(file.read().split(b"\n")[-2])["step"]
    except (OSError, ValueError, IndexError):
        return 0


# Sorts the readings of probes, whose keys are such as `blocks.3.attention.entropy/mean`.

T = TypeVar("T")


def by_layer(readings: dict[str, T]) -> tuple[dict[str, dict[int, T]], dict[str, T]]:
    """Those inside the layers, by the rest of the key and then by the layer; and the others."""
    inside: dict[str, dict[int, T]] = defaultdict(dict)
    outside = {}
    for key, value in readings.items():
        if match := re.fullmatch(r"blocks\.(\d+)[./](.*)", key):
            inside[match[2]][int(match[1])] = value
        else:
            outside[key] = value
    return dict(inside), outside

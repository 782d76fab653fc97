"""Reads the CORE bundle: core.yaml, eval_meta_data.csv and a file of examples for each task."""

import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import yaml

from nanochat_jax.config import require
from nanochat_jax.data import hub
from nanochat_jax.data.readers import read_records
from nanochat_jax.errors import UserError
from nanochat_jax.files.storage import UNFINISHED_SUFFIX
from nanochat_jax.files.text import open_text
from nanochat_jax.runs.scores import CORE_PREFIX
from nanochat_jax.tasks.published import local_folder

URL = "https://karpathy-public.s3.us-west-2.amazonaws.com/eval_bundle.zip"
SETTINGS = "core.yaml"
KINDS = ("multiple_choice", "schema", "language_modeling")


class Example(NamedTuple):
    options: list[tuple[str, str]]  # each a context and its continuation
    gold: int


@dataclass(frozen=True)
class CoreTask:
    name: str
    kind: str
    shots: int
    delimiter: str
    chance: float
    path: Path

    def examples(self) -> list[Example]:
        found = [self._example(record, place) for place, record in read_records(self.path)]
        require(
            len(found) > self.shots,
            f"{self.path} has {len(found)} examples, and {self.shots} shots need more. "
            "Fetch the bundle again.",
        )
        return found

    def _example(self, record: Any, place: str) -> Example:
        try:
            if self.kind == "language_modeling":
                return Example([(record["context"].strip(), str(record["continuation"]))], 0)
            if self.kind == "schema":
                options = [(text, record["continuation"]) for text in record["context_options"]]
            else:
                options = [(record["query"], text) for text in record["choices"]]
            gold = range(len(options)).index(record["gold"])
            return Example([(str(first), str(second)) for first, second in options], gold)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"{place} is no {self.kind} example ({error!r}). Fetch the bundle again."
            ) from None


def core_tasks(task_data: Path | None) -> dict[str, CoreTask]:
    """By name. A task's file may be missing."""
    is_unpacked = task_data and (task_data / "eval_bundle").is_dir()
    folder = local_folder(task_data, "eval_bundle" if is_unpacked else "core", SETTINGS)
    folder = folder or _download()
    rows = [row for _, row in read_records(folder / "eval_meta_data.csv")]
    try:
        with open_text(folder / SETTINGS) as file:
            listed = yaml.safe_load(file)["icl_tasks"]
        chances = {row["Eval Task"]: row["Random baseline"] for row in rows}
        tasks = [
            CoreTask(
                name=CORE_PREFIX + task["label"],
                kind=KINDS[KINDS.index(task["icl_task_type"])],
                shots=int(task["num_fewshot"][0]),
                delimiter=task.get("continuation_delimiter", " "),
                chance=float(chances[task["label"]]) / 100,
                path=folder / "eval_data" / task["dataset_uri"],
            )
            for task in listed
        ]
    except (yaml.YAMLError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"{folder / SETTINGS} or the table beside it is damaged ({error!r:.200}). "
            "Fetch the bundle again."
        ) from None
    return {task.name: task for task in tasks}


def _download() -> Path:
    cache = hub.cache_for("karpathy/core")
    folder, unfinished = cache / "unpacked", cache / f"unpacked{UNFINISHED_SUFFIX}"
    with filelock.FileLock(cache / "unpacked.lock"):
        if not folder.exists():
            try:
                archive = hub.fetch(URL, cache / "eval_bundle.zip")
            except hub.HubUnavailable as error:
                cure = "If you have it, unpack it and pass that folder as --task-data."
                raise hub.HubUnavailable(f"{error} {cure}") from None
            shutil.rmtree(unfinished, ignore_errors=True)
            try:
                with zipfile.ZipFile(archive) as zipped:
                    zipped.extractall(unfinished)
            except zipfile.BadZipFile as error:
                raise UserError(f"{URL} came damaged ({error}). Try again.") from None
            finally:
                archive.unlink()
            unfinished.rename(folder)
    return folder / "eval_bundle"

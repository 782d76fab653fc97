"""Reads and writes our own files and folders, so that a crash leaves them whole.

A file is written atomically, a JSON file carries the version of its format, and an output folder
is locked while a command writes to it.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from nanochat_jax.errors import NO_ROOM, NewerFormat, UserError, disk_error_number

LOCK_NAME = ".lock"
TOKENIZER_NAME = "tokenizer.json"  # in runs and in prepared data alike
UNFINISHED_SUFFIX = ".writing"


def cache_folder() -> Path:
    """Returns the folder for what can be made again, such as compiled programs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nanochat-jax"


def write_atomically(path: Path, content: str | bytes) -> None:
    """Writes a file so that a reader finds the old content or the new, and never a part."""
    unfinished = path.with_name(path.name + UNFINISHED_SUFFIX)
    with writing_to(path), unfinished.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


@contextmanager
def writing_to(place: os.PathLike[str]) -> Iterator[None]:
    """Turns a full or forbidden disk into an OSError with a path, whichever library met it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        number = disk_error_number(error)
        if not number or getattr(error, "filename", None):
            raise
        raise OSError(number, os.strerror(number), os.fspath(place)) from error


def write_versioned(path: Path, version: int, content: dict[str, Any]) -> None:
    """Writes a JSON object atomically, with the version of its format."""
    write_atomically(path, json.dumps({"format_version": version} | content, indent=1) + "\n")


def read_versioned(path: Path, newest_version: int, *keys: str) -> dict[str, Any]:
    """Reads what `write_versioned` wrote, unless it is too new or lacks one of the `keys`."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        is_newer = content["format_version"] > newest_version
        if not (is_newer or content.keys() >= set(keys)):
            raise KeyError
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(
            f"{path} is damaged, or wasn't written by nanochat-jax. Restore it from a copy."
        ) from None
    if is_newer:
        raise NewerFormat(
            f"{path} has format version {content['format_version']}, and this release reads up "
            f"to {newest_version}. Upgrade nanochat-jax."
        )
    return content


@contextmanager
def claim_folder(folder: Path, *markers: str, wait: bool = False) -> Iterator[None]:
    """Locks an output folder, which must be new, empty or hold one of our `markers`."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Choose a folder for --out.")
    folder.mkdir(parents=True, exist_ok=True)
    names = {entry.name for entry in folder.iterdir() if entry.suffix != UNFINISHED_SUFFIX}
    if names - {LOCK_NAME} and names.isdisjoint(markers):
        raise UserError(f"{folder} already holds other files. Choose a new folder for --out.")
    try:
        lock = filelock.FileLock(folder / LOCK_NAME).acquire(blocking=wait)
    except filelock.Timeout:
        raise UserError(f"Another process is writing to {folder}. Wait for it to end.") from None
    with lock:
        try:
            yield
        except OSError as error:
            if error.errno in NO_ROOM:  # a failed write doesn't say to which file
                error.filename = error.filename or str(folder)
            raise


@contextmanager
def claim_for_stages(folder: Path, summary: str, version: int) -> Iterator[None]:
    """Locks the folder of a job of several stages, and marks it with its `summary` file."""
    with claim_folder(folder, summary):
        if (folder / summary).exists():
            read_versioned(folder / summary, version)
        else:
            write_versioned(folder / summary, version, {})
        yield


def differences(stored: dict[str, Any], asked: dict[str, Any], prefix: str = "") -> list[str]:
    """Returns a phrase for each setting in `asked` that has another value in `stored`."""
    phrases = []
    for key, value in asked.items():
        before = stored.get(key)
        if isinstance(value, dict) and isinstance(before, dict):
            phrases += differences(before, value, f"{prefix}{key}.")
        elif before != value:
            phrases.append(f"{prefix}{key} was {before} and is now {value}")
    return phrases

"""Reading users' text files, and writing our own files so that a crash leaves them whole."""

import codecs
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import filelock

from nanochat_jax.errors import NewerFormat, UserError, disk_error_number

LOCK_NAME = ".lock"
TOKENIZER_NAME = "tokenizer.json"  # in runs and in prepared data alike
UNFINISHED_SUFFIX = ".writing"
LONGEST_TEXT = 2**30  # characters of a document, a line or a JSON list

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nanochat-jax"


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[IO[str]]:
    """Opens UTF-8, or what a byte-order mark declares, gzipped or not."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.")
    try:
        with _open_bytes(path) as binary:
            start = binary.read(64)
            binary.seek(0)
            encoding = next((e for m, e in _MARKS.items() if start.startswith(m)), "utf-8-sig")
            if encoding == "utf-8-sig" and start.count(0) > len(start) // 3:
                raise UserError(f"{path} is binary, or UTF-16 without a mark. Save it as UTF-8.")
            yield io.TextIOWrapper(binary, encoding, newline=newline)
    except UnicodeDecodeError as error:
        place = f", line {_first_undecodable_line(path)}" if error.encoding == "utf-8" else ""
        raise UserError(
            f"{path}{place}: the byte 0x{error.object[error.start]:02x} is not valid "
            f"{error.encoding.upper()}. Save the file as UTF-8, for example with iconv."
        ) from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is a damaged gzip file ({error}). Fetch it again.") from None


def lines_of(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_TEXT + 1), ""), 1):
        if len(line) > LONGEST_TEXT:
            raise UserError(
                f"{path}, line {number} has over {LONGEST_TEXT:,} characters. Split it."
            )
        yield line


def rest_of(file: IO[str], path: Path, most: int, cure: str = "Is it the right file?") -> str:
    if len(text := file.read(most + 1)) > most:
        raise UserError(f"{path} is read whole, and has over {most:,} characters. {cure}")
    return text


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def _first_undecodable_line(path: Path) -> int:
    with io.TextIOWrapper(_open_bytes(path), "utf-8", errors="surrogateescape") as lines:
        return next((n for n, line in enumerate(lines, 1) if not is_unicode(line)), 1)


def is_unicode(text: str) -> bool:
    """False for text with half a surrogate pair, which has no UTF-8 form."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def write_atomically(path: Path, content: str | bytes) -> None:
    unfinished = path.with_name(path.name + UNFINISHED_SUFFIX)
    with writing_to(path), unfinished.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


@contextmanager
def writing_to(place: os.PathLike[str]) -> Iterator[None]:
    """A full or forbidden disk becomes an OSError with a path, whichever library met it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if not (number := disk_error_number(error)) or getattr(error, "filename", None):
            raise
        raise OSError(number, os.strerror(number), os.fspath(place)) from error


def write_versioned(path: Path, version: int, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format_version": version} | content, indent=1) + "\n")


def read_versioned(path: Path, newest_version: int, *keys: str) -> dict[str, Any]:
    """It must have the `keys`."""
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
    with lock, writing_to(folder):
        yield


def differences(stored: dict[str, Any], asked: dict[str, Any], prefix: str = "") -> list[str]:
    """One phrase for each setting in `asked` that a folder was made with another value of."""
    found = []
    for key, value in asked.items():
        before = stored.get(key)
        if isinstance(value, dict) and isinstance(before, dict):
            found += differences(before, value, f"{prefix}{key}.")
        elif before != value:
            found.append(f"{prefix}{key} was {before} and is now {value}")
    return found

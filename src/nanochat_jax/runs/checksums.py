"""A list of a folder's files with their CRC-32, kept in the folder.

Orbax notices a file that is cut short, but reads a changed byte as a changed weight.
"""

import errno
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nanochat_jax.errors import NewerFormat, UserError
from nanochat_jax.files.storage import read_versioned, write_versioned
from nanochat_jax.runtime.console import say_once

FORMAT_VERSION = 1
NAME = "checksums.json"
BLOCK_BYTES = 2**20


def record(folder: Path) -> None:
    names = sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
    write_versioned(folder / NAME, FORMAT_VERSION, {"crc32": _sums(folder, names)})


def damaged_file(folder: Path) -> Path | None:
    """The first that is missing or has changed. A folder without a list passes."""
    if not (folder / NAME).exists():
        say_once(f"Note: {folder} has no {NAME}, so it is read unchecked.")
        return None
    try:
        recorded = read_versioned(folder / NAME, FORMAT_VERSION, "crc32")["crc32"]
    except NewerFormat:
        raise
    except UserError:
        return folder / NAME
    if not isinstance(recorded, dict):
        return folder / NAME
    found = _sums(folder, list(recorded))
    return next((folder / name for name in recorded if found[name] != recorded[name]), None)


def _sums(folder: Path, names: list[str]) -> dict[str, int | None]:
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(_crc, map(folder.joinpath, names)), strict=True))


def _crc(path: Path) -> int | None:
    if not path.is_file():
        return None
    crc = 0
    try:
        with path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                crc = zlib.crc32(block, crc)
    except OSError as error:
        if error.errno != errno.EIO:  # a bad sector
            raise
        return None
    return crc

"""A run's copy in a bucket, which lets the run outlive the machine that trains it.

Checkpoints are written straight to the bucket. The run's small files are uploaded with each
checkpoint, and downloaded again by the machine that resumes. A bucket is a gs:// address or a
plain folder, such as a mounted bucket.

A run goes under the last part of its --out, so a/base and b/base would meet. The copy notes whose
it is, and the other is refused.
"""

import functools
import importlib.util
import os
from pathlib import Path

from etils import epath

from nanochat_jax.errors import UserError, require
from nanochat_jax.files.storage import TOKENIZER_NAME, UNFINISHED_SUFFIX, write_atomically
from nanochat_jax.runs.folder import (
    ARCHITECTURE,
    DESCRIPTION,
    METRICS,
    RESULT,
    WANDB_ID,
    Run,
    claim_run,
)
from nanochat_jax.runtime.console import say

SMALL_FILES = (DESCRIPTION, TOKENIZER_NAME, ARCHITECTURE, METRICS, RESULT, WANDB_ID)
OWNER = "out.txt"  # in the copy alone: the run's --out as it was typed, and as an absolute path


def address(bucket: str | None, out: Path) -> str | None:
    """Returns the address of the run `out` inside the bucket, or None without a bucket."""
    if bucket is None:
        return None
    root = bucket.rstrip("/") if "://" in bucket else Path(bucket).absolute()
    return f"{root}/{out.absolute().name}"


@functools.cache
def path(address: str) -> epath.Path:
    """Returns the address as a path, after checking that it can be reached."""
    scheme, is_remote, _ = address.partition("://")
    if is_remote:
        require(scheme == "gs", f"{address}: a bucket starts with gs://. Mount any other kind.")
        require(
            importlib.util.find_spec("gcsfs") is not None,
            f"{address} needs more packages. In the project's folder: pip install '.[gcs]'",
        )
    try:
        epath.Path(address).exists()
    except Exception as error:  # gcsfs and Google's libraries each have their own
        raise UserError(f"{address} can't be read ({error}). Check your credentials.") from None
    return epath.Path(address)


def upload(run: Run) -> None:
    """Copies the run's small files to its bucket, if it has one.

    Training may go on meanwhile. A resumed run drops the metrics that are past its checkpoint.
    """
    if not run.bucket:
        return
    for name in SMALL_FILES:
        if (run.folder / name).exists():
            _write(path(run.bucket) / name, (run.folder / name).read_bytes())
    _write(path(run.bucket) / OWNER, os.fsencode("\n".join(_spellings(run.folder))))


def recover(address: str, out: Path) -> None:
    """Brings `out` up to date with the run in the bucket, if there is one.

    The bucket decides what `out` holds, since the machine that wrote it last may be gone.
    """
    bucket = path(address)
    if not (bucket / DESCRIPTION).exists():
        entries = bucket.iterdir() if bucket.exists() else ()
        is_empty = all(entry.name == DESCRIPTION + UNFINISHED_SUFFIX for entry in entries)
        require(is_empty, f"{address} already holds other files. Choose another --out.")
        return
    if not (out / DESCRIPTION).exists():  # a folder that has been moved brings its own proof
        _require_owner(address, out)
    with claim_run(out):
        if not (out / DESCRIPTION).exists():
            say(f"Taking up the run in {address}.")
        elif (out / DESCRIPTION).read_bytes() != (bucket / DESCRIPTION).read_bytes():
            raise UserError(f"{address} holds another run than {out}. Choose another --out.")
        download(address, out)


def download(address: str, out: Path) -> None:
    """Copies a run's small files from its bucket to `out`."""
    out.mkdir(parents=True, exist_ok=True)
    for name in SMALL_FILES:
        if (path(address) / name).exists():
            (out / name).parent.mkdir(exist_ok=True)
            write_atomically(out / name, (path(address) / name).read_bytes())


def _require_owner(address: str, out: Path) -> None:
    """Refuses the copy of another --out. An earlier release noted none, so any may take its."""
    note = path(address) / OWNER
    if note.exists():
        owner = os.fsdecode(note.read_bytes()).split("\n")
        own_bucket = f"{address.removesuffix(out.absolute().name)}{out.resolve().parent.name}"
        require(
            not set(owner).isdisjoint(_spellings(out)),
            f"{address} holds the run {owner[0]}, and {out} would go there too. To resume that "
            f"run, pass --out {owner[0]}. For a new one, pass --system.bucket {own_bucket}, or "
            "end --out in another name.",
        )


def _spellings(out: Path) -> list[str]:
    """Another machine may work in another folder, and this one may be given the full path."""
    return [out.as_posix(), out.resolve().as_posix()]


def _write(file: epath.Path, content: bytes) -> None:
    if "://" in str(file):  # where a file appears whole, or not at all
        file.write_bytes(content)
    else:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(Path(file), content)

"""What a SOURCE on the command line stands for: a file, a folder or a named data set."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nanochat_jax.data import hub, store
from nanochat_jax.data.hub import HubUnavailable
from nanochat_jax.data.readers import END_OF_TEXT, list_files, read_documents
from nanochat_jax.data.synthetic import synthetic_stories
from nanochat_jax.errors import UserError, require
from nanochat_jax.files.storage import read_versioned
from nanochat_jax.runtime.console import say

TINYSTORIES = "roneneldan/TinyStories"
TINYSTORIES_TRAIN = "TinyStoriesV2-GPT4-train.txt"
TINYSTORIES_VALID = "TinyStoriesV2-GPT4-valid.txt"
CLIMBMIX = "karpathy/climbmix-400b-shuffle"
CLIMBMIX_VAL_SHARD = 6542
SYNTHETIC_STORIES = 20_000
NAMED_SETS = "tinystories, tinystories:valid, tinystories:100MB, climbmix:8, synthetic"

Reader = Callable[[], Iterator[str]]


@dataclass(frozen=True)
class Source:
    name: str
    identity: str  # changes when the text does
    read: Reader
    read_val: Reader | None = None  # a named set's own held-out text
    synthetic: bool = False
    warnings: list[str] = field(default_factory=list)
    files: Sequence[Path] = ()  # the user's own


def is_named_set(spec: str) -> bool:
    return spec.partition(":")[0] in ("tinystories", "climbmix", "synthetic")


def open_source(
    spec: str, column: str = "text", separator: str = END_OF_TEXT, held_out: Sequence[Path] = ()
) -> Source:
    """Downloads what is missing. A name wins over a path; write ./tinystories for the folder."""
    name, _, part = spec.partition(":")
    if name == "tinystories":
        return _tinystories(spec, part)
    if name == "climbmix":
        return _climbmix(spec, part)
    if name == "synthetic":
        count = _count(spec, part or str(SYNTHETIC_STORIES), 10**9, "stories")
        return Source(spec, spec, lambda: synthetic_stories(count), synthetic=True)
    if not Path(spec).exists():
        raise UserError(f"{spec} doesn't exist. Give a file, a folder, or one of: {NAMED_SETS}.")
    files, notes = list_files(Path(spec), held_out=held_out)
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    reader = _reader(files, column, separator)
    identity = digest.hexdigest()[:16]
    return Source(Path(spec).absolute().name, identity, reader, warnings=notes, files=files)


def _reader(files: list[Path], column: str = "text", separator: str = END_OF_TEXT) -> Reader:
    return lambda: (text for path in files for text in read_documents(path, column, separator))


def _tinystories(spec: str, part: str) -> Source:
    if part == "valid":
        return Source(spec, spec, _reader([hub.download(TINYSTORIES, TINYSTORIES_VALID)]))
    if not part:
        train, val = (hub.download(TINYSTORIES, n) for n in (TINYSTORIES_TRAIN, TINYSTORIES_VALID))
        return Source(spec, spec, _reader([train]), _reader([val]))
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG])B", part.upper())
    if not match or not float(match[1]):
        raise UserError(
            f"{spec} is no part of TinyStories. Write :valid, or a size such as :100MB."
        )
    size = int(float(match[1]) * 1000 ** (1 + "KMG".index(match[2])))
    val_size = max(size // 20, 100_000)
    return Source(
        spec,
        spec,
        _first_stories(TINYSTORIES_TRAIN, size),
        _first_stories(TINYSTORIES_VALID, val_size),
    )


def _first_stories(name: str, size: int) -> Reader:
    path = hub.download(TINYSTORIES, name, first_bytes=size)
    # The cut falls inside a story, maybe inside a character: end at the last whole one.
    if path.stat().st_size == size:
        with path.open("r+b") as file:
            start = file.seek(max(0, size - 2**20))
            file.truncate(start + max(0, file.read().rfind(END_OF_TEXT.encode())))
    return _reader([path])


def _climbmix(spec: str, part: str) -> Source:
    files = []
    shards = [*range(_count(spec, part, CLIMBMIX_VAL_SHARD, "shards")), CLIMBMIX_VAL_SHARD]
    for number, shard in enumerate(shards, 1):
        say(f"ClimbMix: shard {number} of {len(shards)}, the last being for validation")
        files.append(hub.download(CLIMBMIX, f"shard_{shard:05d}.parquet"))
    return Source(spec, spec, _reader(files[:-1]), _reader(files[-1:]))


def _count(spec: str, part: str, most: int, unit: str) -> int:
    if not (part.isdecimal() and 1 <= int(part) <= most):
        name = spec.partition(":")[0]
        raise UserError(f"{spec} needs a number of {unit} from 1 to {most:,}, as in {name}:8.")
    return int(part)


# The text for a first run, when the user names none.


def choose_text(folder: Path, wanted: str) -> str:
    """Work that has begun in `folder` keeps its text, even if the hub has come or gone since."""
    if (folder / store.MANIFEST).exists():
        sources = read_versioned(folder / store.MANIFEST, store.FORMAT_VERSION)["sources"]
        require(
            sources in ([wanted], ["synthetic"]),
            f"{folder.parent} was begun on {sources[0]}. Repeat its --data, or choose a new --out.",
        )
        return sources[0]
    try:
        open_source(wanted)
    except HubUnavailable as error:
        say(f"{error} Using built-in synthetic stories instead.")
        return "synthetic"
    return wanted

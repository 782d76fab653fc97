"""Which files of a source are read: of a folder, of a glob pattern or of an archive.

Whatever is passed over is counted in a note, which says what kinds of file those are.
"""

import glob
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from nanochat_jax.errors import UserError, require
from nanochat_jax.files.containers import STANDARD_INPUT, Entry, first_entry, is_hidden
from nanochat_jax.files.kinds import ARCHIVE_SUFFIXES, COMPRESSED_SUFFIXES, suffix_of
from nanochat_jax.runtime.console import say_once

JSON_SUFFIXES = (".jsonl", ".jsonlines", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
COLUMNAR_SUFFIXES = (".parquet", ".pq", ".arrow", ".feather")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, *COLUMNAR_SUFFIXES)
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
# What a data set says of itself, and what the `datasets` library keeps beside its shards.
DESCRIPTION = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow",
    re.IGNORECASE,
)

Note = Callable[[str], object]


def exists(source: str | Path) -> bool:
    """Tells whether a path, a glob pattern or `-` names anything."""
    path = Path(source)
    return path == STANDARD_INPUT or path.exists() or bool(_matches(path))


def list_files(
    source: Path,
    suffixes: Sequence[str] = RECORD_SUFFIXES + TEXT_SUFFIXES,
    held_out: Sequence[Path] = (),
    out: Path | None = None,
    keeps_all: bool = False,
) -> tuple[list[Path], list[str]]:
    """Returns the files to read, in a fixed order, and notes on what is left out.

    A pattern takes files of any suffix, but none from the folder `out`. With `keeps_all`, a README
    and a packed copy of another file are read too.
    """
    if source == STANDARD_INPUT or (source.exists() and not source.is_dir()):
        return [source], []
    notes: list[str] = []
    matches = [source] if source.exists() else _matches(source)
    require(bool(matches), f"{source} is not a file or a folder, and matches none. Check the path.")
    seen: set[Path] = set()
    named = {path for path in matches if not path.is_dir()}
    walked = {path for folder in matches if folder.is_dir() for path in _walk(folder, seen)}
    listed = named | walked
    files = sorted(listed)
    if out:
        out = out.resolve()
        files = [path for path in files if not path.resolve().is_relative_to(out)]

    copies = set() if keeps_all else {path for path in files if _is_unpacked(path, listed)}
    files = [path for path in files if path not in copies]
    paths = {Entry(PurePosixPath(path.as_posix()), path.stat().st_size): path for path in files}
    wanted = [entry for entry, path in paths.items() if path in named or _suits(entry, suffixes)]
    chosen = _report(str(source), list(paths), wanted, notes.append, keeps_all)
    if not chosen:
        found = f"It has {_describe(list(paths))}. {_cure(source)}" if paths else "Check the path."
        raise UserError(f"{source} holds no file that ends in {', '.join(suffixes)}. {found}")
    if copies:
        notes.append(
            f"Left out {len(copies):,} packed files in {source}, such as {min(copies).name}, "
            "since they lie there unpacked too."
        )

    readable = [paths[entry] for entry in chosen]
    reserved = {path.resolve() for path in held_out}
    kept = [path for path in readable if path.resolve() not in reserved] or readable
    if len(kept) < len(readable):
        notes.append(f"Kept {len(readable) - len(kept):,} files in {source} for validation only.")
    return kept, notes


def choose_members(
    suffixes: Sequence[str], note: Note, archive: str, entries: list[Entry]
) -> list[Entry]:
    """Chooses among an archive's files as among a folder's. An only file is read by any name."""
    visible = [entry for entry in entries if not is_hidden(entry.path)]
    if ".txt" in suffixes and (sidecars := _sidecars(visible)):
        note(f"Left out {len(sidecars):,} .json files in {archive}, each beside its .txt file.")
        visible = [entry for entry in visible if entry not in sidecars]
    wanted = [entry for entry in visible if len(visible) == 1 or _suits(entry, suffixes)]
    return _report(archive, visible, wanted, note)


def _sidecars(entries: list[Entry]) -> set[Entry]:
    """Returns a WebDataset's metadata: the .json files, if each is named after a .txt file."""
    paths = {entry.path for entry in entries}
    found = {entry for entry in entries if entry.path.suffix == ".json"}
    is_paired = len(found) > 1 and all(entry.path.with_suffix(".txt") in paths for entry in found)
    return found if is_paired else set()


def _matches(pattern: Path) -> list[Path]:
    text = str(pattern.expanduser() if pattern.parts[:1] == ("~",) else pattern)
    return sorted(map(Path, glob.glob(text, recursive=True)))  # noqa: PTH207


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yields a folder's files. It follows links, but enters no folder twice."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if is_hidden(Path(path.name)):
            continue
        require(path.exists(), f"{path} is a link to nothing. Mend it or remove it.")
        if path.is_file():
            yield path
        elif path.is_dir():
            yield from _walk(path, seen)


def _suits(entry: Entry, suffixes: Sequence[str]) -> bool:
    suffix = suffix_of(entry.path.name)
    is_bare_shard = not suffix and entry.path.suffix.lower() in COMPRESSED_SUFFIXES  # as 00.zst
    return suffix in suffixes or suffix in ARCHIVE_SUFFIXES or is_bare_shard


def _is_unpacked(path: Path, listed: set[Path]) -> bool:
    """Tells whether a packed file has been unpacked beside itself, and so would count twice."""
    if suffix_of(path.name) not in ARCHIVE_SUFFIXES:
        copies = [path.with_suffix("")] if path.suffix.lower() in COMPRESSED_SUFFIXES else []
    elif entry := first_entry(path):
        folders = path.parent, path.with_name(path.stem.removesuffix(".tar"))
        copies = [folder / entry.path for folder in folders]
        copies = [copy for copy in copies if copy.is_file() and copy.stat().st_size == entry.size]
    else:
        copies = []
    return not listed.isdisjoint(copies)


def _report(
    source: str, entries: list[Entry], wanted: list[Entry], note: Note, keeps_all: bool = False
) -> list[Entry]:
    """Returns the `wanted` entries without a data set's description, and notes all the others."""
    data = [entry for entry in wanted if not DESCRIPTION.fullmatch(entry.path.name)]
    is_data_set = any(suffix_of(entry.path.name) not in TEXT_SUFFIXES for entry in data)
    chosen = data if is_data_set and not keeps_all else wanted

    others = sorted(set(entries) - set(wanted))
    is_bulk = sum(entry.size for entry in others) > sum(entry.size for entry in chosen)
    if is_bulk or len(others) > len(chosen):
        warning = f"Most of {source} is left out: {_describe(others)}. {_cure(Path(source))}"
        if chosen:
            say_once(warning)  # at once, before any long work
        note(warning)
    elif others:
        note(f"Left out {len(others):,} files of other kinds in {source}: {_describe(others)}.")
    if described := sorted(set(wanted) - set(chosen)):
        names = ", ".join(list(dict.fromkeys(entry.path.name for entry in described))[:5])
        note(f"Left out {len(described):,} files that describe the data in {source}: {names}.")
    return chosen


def _describe(entries: list[Entry]) -> str:
    """Lists the largest kinds among the files, as in "20 .html files (3.1 MB), such as a.html"."""
    sizes: Counter[str] = Counter()
    for entry in entries:
        sizes[suffix_of(entry.path.name)] += entry.size
    phrases = []
    for suffix, size in sizes.most_common(3):
        names = [entry.path.name for entry in entries if suffix_of(entry.path.name) == suffix]
        kind = f"{suffix} files" if suffix else "files without a suffix"
        phrases.append(f"{len(names):,} {kind} ({size / 1e6:,.1f} MB), such as {names[0]}")
    if len(sizes) > len(phrases):
        phrases.append(f"and {len(sizes) - len(phrases):,} more kinds")
    return "; ".join(phrases)


def _cure(source: Path) -> str:
    if source.is_dir():
        return f"If they are text, name them by a pattern in quotes, such as '{source}/**/*'."
    return "If they are text, unpack them, and name them by a pattern in quotes."

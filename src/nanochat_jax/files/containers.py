"""The one place that opens users' files: plain, compressed, in an archive or on standard input.

A file's first bytes decide how it is opened, and its name doesn't. An archive is streamed, and
nothing is unpacked to disk.
"""

import functools
import gzip
import io
import lzma
import os
import shutil
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any, NamedTuple

from nanochat_jax.errors import UserError, first_line, require
from nanochat_jax.files import kinds
from nanochat_jax.files.storage import writing_to

STANDARD_INPUT = Path("-")
START_BYTES = 2**16  # of a file, from which its kind is told
BLOCK_BYTES = 2**20
MOST_IN_MEMORY = 2**30  # bytes of a packed file that can't be read from front to back
MOST_SORTED = 2**26  # bytes of a tar archive's members that are held to put them in name order
MOST_LAYERS = 6  # of compression and archives, since an archive can be made to hold itself


class Entry(NamedTuple):
    """A file in an archive or a folder, before it is opened."""

    path: PurePosixPath
    size: int


# Takes an archive's name and its entries, and returns the entries to read.
Choose = Callable[[str, list[Entry]], Sequence[Entry]]


class Stream(io.BufferedReader):
    """A file's bytes, whose damage is a UserError. It counts the lines that a decoder takes."""

    line_breaks = 0

    def __init__(self, source: Any, name: str, packing: str) -> None:
        super().__init__(_Guarded(source, name, packing), START_BYTES)

    def read1(self, size: int = -1) -> bytes:
        block = super().read1(size)
        self.line_breaks += block.count(b"\n")
        return block


class Member(NamedTuple):
    """A file with all its packing taken off. It is open until the next one is asked for."""

    name: str  # for messages, such as corpus.zip/a.jsonl.gz
    kind: str  # one of `kinds.TABLES`, or "text"
    start: bytes
    stream: Stream
    file: IO[bytes] | None  # the same bytes, if they lie on disk as they are

    @property
    def start_text(self) -> str:
        """`start` as text, to tell a format by. It may end in the middle of a character."""
        return self.start.decode(kinds.encoding_of(self.start), "replace")

    def seekable(self) -> IO[bytes]:
        """Returns the bytes for a reader that jumps about in them, as parquet's and zip's do."""
        if self.file:
            self.file.seek(0)
            return self.file
        held = io.BytesIO()
        while block := self.stream.read(BLOCK_BYTES):
            held.write(block)
            require(
                held.tell() <= MOST_IN_MEMORY,
                f"{self.name} can only be read whole, and has over {MOST_IN_MEMORY:,} bytes. "
                "Unpack it first.",
            )
        held.seek(0)
        return held


def open_bytes(path: Path) -> io.BufferedReader:
    """Opens a file as it lies on disk, or standard input for the path `-`."""
    if path == STANDARD_INPUT and not path.is_file():
        file = os.fdopen(os.dup(_copy_of(sys.stdin.buffer).fileno()), "rb")
        file.seek(0)
        return file
    if path.is_fifo():
        raise UserError(f"{path} is a pipe. Send it to standard input, and write - in its place.")
    require(path.is_file(), f"{path} is not a file. Check the path.")
    return path.open("rb")


def members(path: Path, choose: Choose) -> Generator[Member]:
    """Yields the file itself, or the chosen files of an archive in name order."""
    name = "standard input" if path == STANDARD_INPUT else str(path)
    with open_bytes(path) as file:
        yield from _unpack(_decompressed(name, file, "file", on_disk=file), choose, file, 1)


def is_hidden(path: PurePath) -> bool:
    """Tells the files that a system adds by itself, as macOS does to each file of an archive."""
    parts = [part for part in path.parts if part != ".."]
    return any(part.startswith(".") or part == "__MACOSX" for part in parts)


def first_entry(path: Path) -> Entry | None:
    """Returns the first file of an archive, without reading the others."""
    with open_bytes(path) as file:
        member = _decompressed(str(path), file, "file", on_disk=file)
        with _reading(member.name, member.kind):
            if member.kind == "zip":
                entries = _zip_entries(zipfile.ZipFile(member.seekable()))
                return next((entry for entry in entries if not is_hidden(entry.path)), None)
            if member.kind == "tar":
                return next(
                    (entry for entry, _ in _tar_files(member) if not is_hidden(entry.path)), None
                )
    return None


def _decompressed(name: str, source: Any, packing: str, on_disk: IO[bytes] | None = None) -> Member:
    for _ in range(MOST_LAYERS):
        stream = Stream(source, name, packing)
        start = stream.peek()
        packing = kinds.kind_of(start)
        if packing not in kinds.COMPRESSIONS:
            return Member(name, packing, start, stream, on_disk)
        on_disk = None
        if packing == "gzip":
            source = gzip.open(stream)  # noqa: SIM115
        elif packing in ("xz", "lzma"):
            source = lzma.open(stream)  # noqa: SIM115
        else:
            import pyarrow

            source = pyarrow.CompressedInputStream(stream, packing)
    raise UserError(f"{name} is compressed over and over. Unpack it first.")


def _unpack(
    member: Member, choose: Choose, outer: IO[bytes] | None, depth: int
) -> Iterator[Member]:
    """`outer` is the file on disk that decompresses to `member`, if there is one."""
    if member.kind not in ("zip", "tar"):
        yield member
        return
    require(depth < MOST_LAYERS, f"{member.name} lies in too many archives. Unpack them first.")
    if member.kind == "zip":
        files = _read_zip(member, choose)
    else:
        files = _read_tar(member.name, outer or member.seekable(), choose)
    for entry, source in files:
        inner = _decompressed(f"{member.name}/{entry.path}", source, member.kind)
        yield from _unpack(inner, choose, None, depth + 1)


def _read_zip(member: Member, choose: Choose) -> Iterator[tuple[Entry, IO[bytes]]]:
    with _reading(member.name, "zip"), zipfile.ZipFile(member.seekable()) as archive:
        if what := kinds.zipped_document(archive.namelist()):
            raise UserError(f"{member.name} is {what}")
        infos = _zip_entries(archive)
        for entry in choose(member.name, sorted(infos)):
            is_encrypted = infos[entry].flag_bits & 1
            require(not is_encrypted, f"{member.name} has a password. Unpack it first.")
            with archive.open(infos[entry]) as source:
                yield entry, source


def _zip_entries(archive: zipfile.ZipFile) -> dict[Entry, zipfile.ZipInfo]:
    files = [info for info in archive.infolist() if not info.filename.endswith(("/", "\\"))]
    names = [info.filename.replace("\\", "/") for info in files]  # as PowerShell writes them
    entries = [
        Entry(PurePosixPath(n), info.file_size) for n, info in zip(names, files, strict=True)
    ]
    _require_distinct(entries)
    return dict(zip(entries, files, strict=True))


def _read_tar(name: str, file: IO[bytes], choose: Choose) -> Iterator[tuple[Entry, IO[bytes]]]:
    """Reads the archive twice: for its list of files, which it has in no one place, and for them.

    A tar archive has its files in any order. Only a small one can be sorted without unpacking it.
    """

    def from_the_start() -> Iterator[tuple[Entry, IO[bytes]]]:
        file.seek(0)
        return _tar_files(_decompressed(name, file, "file"))

    with _reading(name, "tar"):
        listed = [(entry, source is None) for entry, source in from_the_start()]
        entries = [entry for entry, _ in listed]
        _require_distinct(entries)
        chosen = set(choose(name, sorted(entries)))
        if any(is_link and entry in chosen for entry, is_link in listed):
            raise NotImplementedError("it holds links to files")
        stored = [entry for entry in entries if entry in chosen]
        files = ((entry, source) for entry, source in from_the_start() if entry in chosen)
        if stored == sorted(stored) or sum(entry.size for entry in stored) > MOST_SORTED:
            yield from files
        else:
            for entry, content in sorted((entry, source.read()) for entry, source in files):
                yield entry, io.BytesIO(content)


def _tar_files(member: Member) -> Iterator[tuple[Entry, Any]]:
    """Yields each entry with its content, which is None for a link."""
    with tarfile.open(fileobj=member.stream, mode="r|") as archive:
        while info := archive.next():
            if not info.isdir():
                source = archive.extractfile(info) if info.isfile() else None
                yield Entry(PurePosixPath(info.name), info.size), source
            archive.members.clear()  # type: ignore[attr-defined]
        # tarfile takes a cut or a damaged header for the end, which is marked by zeros.
        rest = iter(functools.partial(archive.fileobj.read, BLOCK_BYTES), b"")
        if {any(block) for block in rest} != {False}:
            raise tarfile.ReadError("it doesn't end as an archive does")


def _require_distinct(entries: list[Entry]) -> None:
    if len({entry.path for entry in entries}) < len(entries):
        raise NotImplementedError("it holds several files of one name")


@functools.cache
def _copy_of(pipe: IO[bytes]) -> IO[bytes]:
    """Data is read more than once. The copy has no name, so not even a kill leaves it behind."""
    require(not pipe.isatty(), "- stands for standard input, and nothing was piped into it.")
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    with writing_to(Path(tempfile.gettempdir())):
        shutil.copyfileobj(pipe, copy)
        copy.flush()
    return copy


@contextmanager
def _reading(name: str, packing: str) -> Iterator[None]:
    """Turns the failure of a decompressor or an archive's reader into one message."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each library has its own
        if isinstance(error, OSError) and error.errno and packing != "zip":  # the disk's fault
            raise
        why = first_line(error)
        if "too much memory" in why:  # pyarrow has no setting for a window of over 128 MiB
            raise UserError(
                f"{name} was packed with `zstd --long`, which can't be streamed. Unpack it with "
                "`zstd -d --long=31`, or pipe it from `zstd -dc --long=31` into the source -."
            ) from None
        if isinstance(error, NotImplementedError):
            raise UserError(f"{name} can't be streamed ({why}). Unpack it first.") from None
        raise UserError(f"{name} is a damaged {packing} file ({why}). Fetch it again.") from None


class _Guarded(io.RawIOBase):
    """Reads from `source` inside `_reading`, since its reader is far from where it was opened."""

    def __init__(self, source: Any, name: str, packing: str) -> None:
        self._source, self._name, self._packing = source, name, packing

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _reading(self._name, self._packing):
            block = self._source.read(min(len(buffer), BLOCK_BYTES))
        buffer[: len(block)] = block
        return len(block)

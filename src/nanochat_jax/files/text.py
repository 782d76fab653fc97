"""Reads users' text files, whatever their encoding, with a clear message for a bad one."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from nanochat_jax.errors import UserError

LONGEST_TEXT = 2**30  # characters of a document, a line or a JSON list

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[IO[str]]:
    """Opens UTF-8, or what a byte-order mark declares, gzipped or not."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.")
    try:
        with _open_bytes(path) as binary:
            start = binary.read(64)
            binary.seek(0)
            encoding = _encoding_of(start)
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
    """Yields a file's lines, and refuses one that is too long before it fills the memory."""
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_TEXT + 1), ""), 1):
        if len(line) > LONGEST_TEXT:
            raise UserError(
                f"{path}, line {number} has over {LONGEST_TEXT:,} characters. Split it."
            )
        yield line


def rest_of(file: IO[str], path: Path, most: int, cure: str = "Is it the right file?") -> str:
    """Reads to the end of a file, and refuses more than `most` characters."""
    text = file.read(most + 1)
    if len(text) > most:
        raise UserError(f"{path} is read whole, and has over {most:,} characters. {cure}")
    return text


def is_unicode(text: str) -> bool:
    """Tells whether a text has a UTF-8 form. One with half a surrogate pair has none."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _encoding_of(start: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    return "utf-8-sig"  # with its mark or without


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def _first_undecodable_line(path: Path) -> int:
    with io.TextIOWrapper(_open_bytes(path), "utf-8", errors="surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            if not is_unicode(line):
                return number
    return 1

"""Reads documents and records from users' files, one at a time.

`listing.py` says which files, and `files/containers.py` opens them. Plain text is read here, JSON
by `json_records.py`, and CSV, parquet and Arrow by `tables.py`. A record comes with its place, such
as "a.jsonl, line 3", so that a message can point to it.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nanochat_jax.data.bad_records import usable
from nanochat_jax.data.json_records import JSON_START, json_records
from nanochat_jax.data.listing import (
    COLUMNAR_SUFFIXES,
    CSV_SUFFIXES,
    JSON_SUFFIXES,
    RECORD_SUFFIXES,
    TEXT_SUFFIXES,
    Note,
    choose_members,
    list_files,
)
from nanochat_jax.data.tables import DELIMITERS, Record, columnar_records, csv_records, find_field
from nanochat_jax.errors import BadRecord, UserError, require
from nanochat_jax.files import kinds
from nanochat_jax.files.containers import Member, members
from nanochat_jax.files.text import LONGEST_TEXT, decoded, is_unicode
from nanochat_jax.runtime.console import say_notes, say_once

END_OF_TEXT = "<|endoftext|>"
READ_CHARACTERS = 2**20
FORMAT_NAMES = {".jsonl": "JSON Lines", ".json": "JSON", ".csv": "a table"}
XML_START = re.compile(r"\s*<(\?xml\s|\w+ xmlns)")


def read_documents(path: Path, column: str = "text", separator: str = END_OF_TEXT) -> Iterator[str]:
    """Yields the documents of a file, a folder or a pattern. `separator` splits plain text.

    A record is one document, whatever it spells, and a null record is an empty one. None is left
    out, so a faulty one is an error.
    """
    files, notes = list_files(path)
    say_notes(notes)
    for place, record in _raising(_texts_and_records(files, column, separator, say_once)):
        yield _text_of(column, record, place)


def read_corpus(
    files: Sequence[Path], name: str, column: str, separator: str, note: Note
) -> Iterator[str]:
    """Yields all the files' documents, but for a few faulty records, which `note` hears of."""
    records = _texts_and_records(files, column, separator, note)
    return usable(records, functools.partial(_text_of, column), name, note)


def read_records(
    path: Path,
    column: str | None = None,
    known: Sequence[str] = (),
    lenient: bool = False,
    note: Note = say_once,
) -> Iterator[Record]:
    """Yields the records of a JSON Lines, JSON, CSV, parquet or Arrow file, each with its place.

    A table gives only `column`, or else all. The `known` names help to find a CSV file's header.
    A record that can't be parsed is an error, or if `lenient`, comes as a `BadRecord`.
    """
    for member in _members(path, RECORD_SUFFIXES, note):
        suffix = _record_suffix(member, [column] if column else known) or ".jsonl"
        records = _records(member, suffix, column, known, note)
        yield from records if lenient else _raising(records)


def _members(path: Path, suffixes: Sequence[str], note: Note) -> Iterator[Member]:
    """Opens a file or an archive's files, and refuses one that only has the name of data."""
    for member in members(path, functools.partial(choose_members, suffixes, note)):
        if member.kind == "text":
            _check_against_name(member, note)
        yield member


def _check_against_name(member: Member, note: Note) -> None:
    name, suffix = member.name, kinds.suffix_of(member.name)
    should_be_binary = suffix in COLUMNAR_SUFFIXES + kinds.ARCHIVE_SUFFIXES
    if kinds.is_web_page(member.start):
        require(
            not should_be_binary and suffix not in RECORD_SUFFIXES, f"{name} is {kinds.WEB_PAGE}"
        )
        if suffix in TEXT_SUFFIXES:
            note(f"{name} is read as it is, but seems to be {kinds.WEB_PAGE}")
    elif should_be_binary:
        what = kinds.why_not_text(name, member.start)
        if what in (None, kinds.BINARY):
            what = "damaged, or has the wrong suffix. Fetch it again, or rename it."
        raise UserError(f"{name} can't be read as {suffix[1:]}. It is {what}")


def _texts_and_records(
    files: Sequence[Path], column: str, separator: str, note: Note
) -> Iterator[Record]:
    for path in files:
        for member in _members(path, RECORD_SUFFIXES + TEXT_SUFFIXES, note):
            if suffix := _record_suffix(member, [column]):
                if member.kind == "text" and kinds.suffix_of(member.name) in TEXT_SUFFIXES:
                    note(f"{member.name} holds {FORMAT_NAMES[suffix]}, and is read as that.")
                yield from _records(member, suffix, column, (), note)
            else:
                if JSON_START.match(member.start_text) or XML_START.match(member.start_text):
                    note(
                        f"{member.name} seems to be JSON or XML, and is read as it is, markup and "
                        "all. To read one field of JSON records, name it with --column."
                    )
                yield from ((member.name, text) for text in _split_text(member, separator))


def _record_suffix(member: Member, fields: Sequence[str]) -> str | None:
    """Returns the suffix of the format that a file's records are in, or None for plain text.

    Where the name doesn't say, it is enough that the file starts with one of the `fields`.
    """
    suffix = kinds.suffix_of(member.name)
    if member.kind in kinds.TABLES:
        return ".parquet"
    if suffix in JSON_SUFFIXES + CSV_SUFFIXES:
        return suffix
    start = member.start_text.lstrip().lower()
    field = "|".join(re.escape(name.lower().partition(".")[0]) for name in fields)
    if fields and re.match(rf'\{{(\s*".*)?"({field})"\s*:', start.partition("\n")[0]):
        return ".jsonl"
    if JSON_START.match(start):
        is_list = start[0] == "[" and re.search(rf'"({field})"\s*:', start)
        return ".json" if is_list or not suffix else None
    header, _, rest = start.partition("\n")
    cells = [cell.strip('"') for cell in re.split(f"[{DELIMITERS}]", header.strip())]
    is_header = len(cells) > 1 and any(name.lower() in cells for name in fields)
    if is_header and suffix:  # prose and code may have that word between commas too
        has_row = re.search(f"[{DELIMITERS}]", rest.partition("\n")[0])
        is_header = bool(has_row) and all(re.fullmatch(r"(\w[\w .-]*)?", cell) for cell in cells)
    return ".csv" if is_header else None


def _records(
    member: Member, suffix: str, column: str | None, known: Sequence[str], note: Note
) -> Iterator[Record]:
    if suffix in COLUMNAR_SUFFIXES:
        return columnar_records(member, column)
    if suffix in CSV_SUFFIXES:
        delimiters = "\t,;|" if suffix == ".tsv" else DELIMITERS
        return csv_records(member, column, known, delimiters, note)
    fields = [column.lower().partition(".")[0]] if column else known
    # A line of JSON Lines may be a list: of a conversation's messages.
    return json_records(member, fields, suffix == ".json" or column is not None, note)


def _raising(records: Iterable[Record]) -> Iterator[Record]:
    for place, record in records:
        if isinstance(record, BadRecord):
            raise record
        yield place, record


def _text_of(column: str, record: Any, place: str) -> str:
    """Returns a record's text. A `column` such as doc.text may lead into nested objects."""
    text, rest = record, column
    while rest and isinstance(text, dict):
        if not text:
            return ""
        key, rest = find_field(list(text), rest, place)
        text = text[key]
    if text is not None and (not isinstance(text, str) or (rest and text is not record)):
        cure = f'Each record must look like {{"{column}": "..."}}.'
        if isinstance(text, dict) and text:
            cure = f"Name a field inside it, as in --column {column}.{next(iter(text))}."
        raise BadRecord(f"{place}: expected text, but found {type(text).__name__}. {cure}")
    if text and not is_unicode(text):
        raise BadRecord(f"{place}: the text has half a surrogate pair. Remove that \\u escape.")
    return text or ""


def _split_text(member: Member, separator: str) -> Iterator[str]:
    """Yields the documents of a plain text file.

    The line breaks around a separator belong to it. A file without one is kept as it is.
    """
    with decoded(member) as file:
        pending, was_split = "", False
        # Reading as much again as is pending keeps one huge document linear in time.
        while chunk := file.read(max(READ_CHARACTERS, min(len(pending), LONGEST_TEXT // 8))):
            pending += chunk
            pieces = pending.split(separator) if separator else [pending]
            if max(map(len, pieces)) > LONGEST_TEXT:
                raise UserError(
                    f"{member.name} has a document of over {LONGEST_TEXT:,} characters. "
                    r"Split it with --separator, such as '\n\n' for paragraphs."
                )
            pending = pieces.pop()  # it may go on in the next chunk
            for text in pieces:
                was_split = True
                if text.strip():
                    yield text.strip("\n")
    if not was_split:
        yield pending
    elif pending.strip():
        yield pending.strip("\n")

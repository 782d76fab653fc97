"""Documents and records from users' files, one at a time."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nanochat_jax.data.tables import Record, csv_records, find_column, parquet_records
from nanochat_jax.errors import UserError
from nanochat_jax.files.text import LONGEST_TEXT, is_unicode, lines_of, open_text, rest_of

END_OF_TEXT = "<|endoftext|>"
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
WRAPPERS = {"data", "rows", "records", "items", "examples", "documents"}
READ_CHARACTERS = 2**20


def list_files(
    source: Path,
    suffixes: Sequence[str] = RECORD_SUFFIXES + TEXT_SUFFIXES,
    held_out: Sequence[Path] = (),
) -> tuple[list[Path], list[str]]:
    """The files to read, in a fixed order, and a note on each kind that a folder leaves out."""
    if source.is_file():
        return [source], []
    if not source.is_dir():
        raise UserError(f"{source} is neither a file nor a folder. Check the path.")
    files, notes = list(_walk(source, set())), []
    readable = [path for path in files if _suffix(path) in suffixes]
    if not readable:
        raise UserError(f"{source} holds no file that ends in {', '.join(suffixes)}.")
    if unknown := [path for path in files if _suffix(path) not in suffixes]:
        notes.append(
            f"Left out {len(unknown):,} files of other kinds in {source}, such as "
            f"{unknown[0].name}. Name such a file to have it read."
        )
    reserved = {path.resolve() for path in held_out}
    kept = [path for path in readable if path.resolve() not in reserved] or readable
    if len(kept) < len(readable):
        notes.append(f"Kept {len(readable) - len(kept):,} files in {source} for validation only.")
    return kept, notes


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """In name order. It follows links, but enters no folder twice."""
    seen.add(folder.resolve())
    for path in sorted(entry for entry in folder.iterdir() if entry.name[0] != "."):
        if not path.exists():
            raise UserError(f"{path} is a link to nothing. Mend it or remove it.")
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in seen:
            yield from _walk(path, seen)


def read_documents(path: Path, column: str = "text", separator: str = END_OF_TEXT) -> Iterator[str]:
    """A record is one document, whatever it spells, and "" if null. Only plain text is split."""
    if _suffix(path) not in RECORD_SUFFIXES:
        yield from _split_text(path, separator)
        return
    for place, record in read_records(path, column):
        text = record
        if isinstance(record, dict):
            text = record[find_column(list(record), column, place)] if record else None
        if text is not None and not isinstance(text, str):
            raise UserError(
                f"{place}: expected text, but found {type(text).__name__}. "
                f'Each record must look like {{"{column}": "..."}}.'
            )
        if text and not is_unicode(text):
            raise UserError(f"{place}: the text has half a surrogate pair. Remove that \\u escape.")
        yield text or ""


def read_records(
    path: Path, column: str | None = None, known: Sequence[str] = ()
) -> Iterator[Record]:
    """The rows of a JSON Lines, JSON, CSV or parquet file. A table gives `column`, or all."""
    if _suffix(path) == ".parquet":
        return parquet_records(path, column)
    if _suffix(path) in TABLE_SUFFIXES:
        return csv_records(path, column, known, "\t,;|" if _suffix(path) == ".tsv" else ",;\t|")
    return _json_records(path)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _split_text(path: Path, separator: str) -> Iterator[str]:
    """The line breaks around a separator belong to it. A file without one is kept as it is."""
    with open_text(path) as file:
        pending, was_split = "", False
        # Reading as much again as is pending keeps one huge document linear in time.
        while chunk := file.read(max(READ_CHARACTERS, min(len(pending), LONGEST_TEXT // 8))):
            *whole, pending = (pending + chunk).split(separator) if separator else [pending + chunk]
            if max(map(len, [*whole, pending])) > LONGEST_TEXT:
                raise UserError(
                    f"{path} has a document of over {LONGEST_TEXT:,} characters. "
                    r"Split it with --separator, such as '\n\n' for paragraphs."
                )
            was_split = was_split or bool(whole)
            yield from (text.strip("\n") for text in whole if text.strip())
    if not was_split:
        yield pending
    elif pending.strip():
        yield pending.strip("\n")


def _json_records(path: Path) -> Iterator[Record]:
    is_json = _suffix(path) == ".json"
    with open_text(path) as file:
        numbered = (
            (number, line) for number, line in enumerate(lines_of(file, path), 1) if line.strip()
        )
        for number, line in numbered:
            if (is_json and _starts_one_value(line)) or line.strip() == "[":
                rest = rest_of(file, path, LONGEST_TEXT, "Save it as JSON Lines.")
                whole = _unwrapped(_parse_json(line + rest, path, number))
                items = whole if isinstance(whole, list) else [whole]
                yield from ((f"{path}, item {n}", item) for n, item in enumerate(items, 1))
                return
            yield f"{path}, line {number}", _parse_json(line.rstrip("\n"), path, number)


def _unwrapped(value: Any) -> Any:
    """As in {"data": [...]}."""
    is_wrapper = isinstance(value, dict) and len(value) == 1 and value.keys() <= WRAPPERS
    return next(iter(value.values())) if is_wrapper else value


def _starts_one_value(line: str) -> bool:
    """Tells a list or an indented object from JSON Lines, which people also name .json."""
    if wrapped := re.match(r'\s*\{\s*"(\w+)"\s*:\s*\[', line):
        with contextlib.suppress(ValueError, RecursionError):
            return isinstance(_unwrapped(json.loads(line)), list)
        return wrapped[1] in WRAPPERS
    return line.lstrip()[0] == "[" or line.strip() == "{"


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}, column {error.colno}: not valid JSON "
            f"({error.msg}). A .jsonl file holds one record a line, and a .json file one list."
        ) from None
    except (RecursionError, ValueError):
        raise UserError(
            f"{path}, line {first_line}: a value is nested too deeply or too large. Remove it."
        ) from None

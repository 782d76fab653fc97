"""Documents and records from users' files, one at a time."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nanochat_jax.errors import UserError
from nanochat_jax.files import is_unicode, open_text

END_OF_TEXT = "<|endoftext|>"
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
READ_CHARACTERS = 2**20

Record = tuple[str, Any]  # where it stands, for messages, and its value


def list_files(source: Path) -> tuple[list[Path], list[Path]]:
    """The files to read, in a fixed order, and those in a folder that are of no known kind."""
    if source.is_file():
        return [source], []
    if not source.is_dir():
        raise UserError(f"{source} is neither a file nor a folder. Check the path.")
    files = sorted(
        path
        for path in source.rglob("*")
        if path.is_file() and not any(part[0] == "." for part in path.relative_to(source).parts)
    )
    known = RECORD_SUFFIXES + TEXT_SUFFIXES
    readable = [path for path in files if _suffix(path) in known]
    if not readable:
        raise UserError(f"{source} holds no file that ends in {', '.join(known)}.")
    return readable, [path for path in files if _suffix(path) not in known]


def read_documents(path: Path, column: str = "text", separator: str = END_OF_TEXT) -> Iterator[str]:
    """A record is one document, whatever it spells, and "" if null. Only plain text is split."""
    if _suffix(path) not in RECORD_SUFFIXES:
        yield from _split_text(path, separator)
        return
    for place, record in read_records(path, column):
        text = record
        if isinstance(record, dict):
            text = record[find_column(list(record), column, place)]
        if text is not None and not isinstance(text, str):
            raise UserError(
                f"{place}: expected text, but found {type(text).__name__}. "
                f'Each record must look like {{"{column}": "..."}}.'
            )
        if text and not is_unicode(text):
            raise UserError(f"{place}: the text has half a surrogate pair. Remove that \\u escape.")
        yield text or ""


def read_records(path: Path, column: str) -> Iterator[Record]:
    """The rows of a JSON Lines, JSON, CSV or parquet file. A table gives only `column`."""
    if _suffix(path) == ".parquet":
        return _parquet_records(path, column)
    if _suffix(path) in TABLE_SUFFIXES:
        return _table_records(path, column)
    return _json_records(path)


def find_column(names: Sequence[str], column: str, place: str) -> str:
    if column in names:
        return column
    alike = [name for name in names if name.strip().lower() == column.lower()]
    if len(alike) != 1:
        raise UserError(
            f"{place}: there is no {column!r} among {str(list(names))[:200]}. "
            "Name the right one with --column."
        )
    return alike[0]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _split_text(path: Path, separator: str) -> Iterator[str]:
    """The line breaks around a separator belong to it. A file without one is kept as it is."""
    with open_text(path) as file:
        pending, was_split = "", False
        # Reading as much again as is pending keeps one huge document linear in time.
        while chunk := file.read(max(READ_CHARACTERS, len(pending))):
            *whole, pending = (pending + chunk).split(separator) if separator else [pending + chunk]
            was_split = was_split or bool(whole)
            yield from (text.strip("\n") for text in whole if text.strip())
    if not was_split:
        yield pending
    elif pending.strip():
        yield pending.strip("\n")


def _json_records(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        numbered = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        for number, line in numbered:
            if _suffix(path) == ".json" and _starts_one_value(line):
                whole = _parse_json(line + file.read(), path, number)
                items = whole if isinstance(whole, list) else [whole]
                yield from ((f"{path}, item {n}", item) for n, item in enumerate(items, 1))
                return
            yield f"{path}, line {number}", _parse_json(line.rstrip("\n"), path, number)


def _starts_one_value(line: str) -> bool:
    """Tells a list or an indented object from JSON Lines, which people also name .json."""
    return line.lstrip().startswith("[") or line.strip() == "{"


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


def _table_records(path: Path, column: str) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    with open_text(path, newline="") as file:
        lines = itertools.dropwhile(lambda pair: not pair[1].strip(), enumerate(file))
        skipped, first = next(lines, (0, ""))
        unquoted = re.sub(r'"[^"]*"', "", first)
        delimiter = max("\t,;" if _suffix(path) == ".tsv" else ",;\t", key=unquoted.count)
        rows = csv.reader(itertools.chain([first], file), delimiter=delimiter, strict=True)
        try:
            header = next(rows)
            index = header.index(find_column(header, column, f"{path}, line {skipped + 1}"))
            for row in filter(None, rows):
                place = f"{path}, line {skipped + rows.line_num}"
                if len(row) <= index or any(row[len(header) :]):
                    raise UserError(
                        f"{place}: {len(row)} fields under a header of {len(header)}. "
                        f"Put text that holds {delimiter!r} or a line break in double quotes."
                    )
                yield place, {column: row[index]}
        except csv.Error as error:
            raise UserError(
                f"{path}, line {skipped + rows.line_num}: not valid CSV ({error}). "
                "Write a quote inside a quoted field twice."
            ) from None


def _parquet_records(path: Path, column: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            name = find_column(file.schema_arrow.names, column, str(path))
            batches = file.iter_batches(batch_size=256, columns=[name], use_threads=False)
            values = (value for batch in batches for value in batch.column(0).to_pylist())
            for number, value in enumerate(values, 1):
                yield f"{path}, row {number}", {column: value}
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} can't be read as parquet ({error}). Fetch it again.") from None

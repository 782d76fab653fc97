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
PARQUET_BATCH_ROWS = 256

Record = tuple[str, Any]  # where it stands, for messages, and its value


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
            text = record[find_column(list(record), column, place)]
        if text is not None and not isinstance(text, str):
            raise UserError(
                f"{place}: expected text, but found {type(text).__name__}. "
                f'Each record must look like {{"{column}": "..."}}.'
            )
        if text and not is_unicode(text):
            raise UserError(f"{place}: the text has half a surrogate pair. Remove that \\u escape.")
        yield text or ""


def read_records(path: Path, column: str | None = None) -> Iterator[Record]:
    """The rows of a JSON Lines, JSON, CSV or parquet file. A table gives `column`, or all."""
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
            "Rename the right one, or give its name to the --column of prepare or score."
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
    is_json = _suffix(path) == ".json"
    with open_text(path) as file:
        numbered = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        for number, line in numbered:
            if is_json and _starts_one_value(line):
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


def _table_records(path: Path, column: str | None) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    with open_text(path, newline="") as file:
        lines = itertools.dropwhile(lambda pair: not pair[1].strip(), enumerate(file))
        skipped, first = next(lines, (0, ""))
        unquoted = re.sub(r'"[^"]*"', "", first)
        delimiter = max("\t,;" if _suffix(path) == ".tsv" else ",;\t", key=unquoted.count)
        rows = csv.reader(itertools.chain([first], file), delimiter=delimiter, strict=True)
        try:
            header = next(rows)
            columns = {name: header.index(name) for name in header}
            if column is not None:
                columns = {
                    column: columns[find_column(header, column, f"{path}, line {skipped + 1}")]
                }
            for row in rows:
                place = f"{path}, line {skipped + rows.line_num}"
                # Where one column is read, a row of empty cells is counted as an empty document.
                is_blank = not "".join(row).strip()
                if len(header) > 1 and is_blank and (column is None or len(row) < 2):
                    continue
                row = row or [""]  # under a single column, a blank line is an empty record
                if delimiter == "\t" and _looks_like_several_rows(row):
                    raise UserError(
                        f"{place}: a double quote further up joins several rows into one. "
                        "Quote that field and write its own quotes twice, or use JSON Lines."
                    )
                if len(row) <= max(columns.values(), default=0) or any(row[len(header) :]):
                    raise UserError(
                        f"{place}: {len(row)} fields under a header of {len(header)}. "
                        f"Put text that holds {delimiter!r} or a line break in double quotes."
                    )
                yield place, {name: row[index] for name, index in columns.items()}
        except csv.Error as error:
            raise UserError(
                f"{path}, line {skipped + rows.line_num}: not valid CSV ({error}). "
                "Write a quote inside a quoted field twice."
            ) from None


def _looks_like_several_rows(row: list[str]) -> bool:
    """TSV is often written without quoting, and then a leading quote swallows what follows."""
    lines = "\t".join(row).split("\n")
    return min(len(row), len(lines)) > 1 and all(line.count("\t") == len(row) - 1 for line in lines)


def _parquet_records(path: Path, column: str | None) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            names = names if column is None else [find_column(names, column, str(path))]
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            row_bytes = max((g.total_byte_size // max(1, g.num_rows) for g in groups), default=0)
            rows = max(1, min(PARQUET_BATCH_ROWS, READ_CHARACTERS // max(1, row_bytes)))
            batches = file.iter_batches(batch_size=rows, columns=names, use_threads=False)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield f"{path}, row {number}", record
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} can't be read as parquet ({error}). Fetch it again.") from None

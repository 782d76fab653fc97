"""The rows of a CSV, TSV or parquet file, one at a time."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nanochat_jax.errors import UserError
from nanochat_jax.files.text import LONGEST_TEXT, lines_of, open_text
from nanochat_jax.runtime.console import say_once

HEADER_WITHIN = 50  # lines, which leaves room for a title or comments
LONGEST_HEADER = 2**16
PARQUET_BATCH_ROWS = 256
PARQUET_BATCH_BYTES = 2**20

Record = tuple[str, Any]  # where it stands, for messages, and its value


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


def csv_records(
    path: Path, column: str | None, known: Sequence[str], delimiters: str
) -> Iterator[Record]:
    """`known` are names by which a header under a title is told."""
    csv.field_size_limit(LONGEST_TEXT)
    with open_text(path, newline="") as file:
        lines = lines_of(file, path)
        top = list(itertools.islice(lines, HEADER_WITHIN)) or [""]
        skipped = _header_line(top, [column] if column else known, delimiters)
        if any(line.strip() and not line.lower().startswith("sep=") for line in top[:skipped]):
            say_once(f"{path}: the header is in line {skipped + 1}. What is above it is left out.")
        delimiter = _delimiter(top[skipped], delimiters)
        rows = csv.reader(
            itertools.chain(top[skipped:], lines),
            delimiter=delimiter,
            skipinitialspace=f"{delimiter} " in top[skipped],
            strict=True,
        )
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


def _header_line(top: list[str], known: Sequence[str], delimiters: str) -> int:
    """A title has fewer cells than the header, or is one line with a blank one under it.

    Anything else is a header with other names, above a row that happens to hold a known one.
    """
    wanted, above = {name.lower() for name in known}, list[int]()
    for place, line in enumerate(top):
        if line.startswith(("#", "sep=")):
            continue
        row = csv.reader(
            [line[:LONGEST_HEADER]], delimiter=_delimiter(line, delimiters), skipinitialspace=True
        )
        cells = {cell.strip().lower() for cell in next(row, [])} - {""}
        is_set_apart = above[-1:] == [0] and sum(map(bool, above)) == 1
        if cells & wanted and (is_set_apart or max(above, default=0) < len(cells)):
            return place
        above.append(len(cells))
    return next((place for place, line in enumerate(top) if line.strip()), 0)


def _delimiter(header: str, delimiters: str) -> str:
    return max(delimiters, key=re.sub(r'"[^"]*"', "", header).count)


def _looks_like_several_rows(row: list[str]) -> bool:
    """TSV is often written without quoting, and then a leading quote swallows what follows."""
    lines = "\t".join(row).split("\n")
    return min(len(row), len(lines)) > 1 and all(line.count("\t") == len(row) - 1 for line in lines)


def parquet_records(path: Path, column: str | None) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            names = names if column is None else [find_column(names, column, str(path))]
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            row_bytes = max((g.total_byte_size // max(1, g.num_rows) for g in groups), default=0)
            rows = max(1, min(PARQUET_BATCH_ROWS, PARQUET_BATCH_BYTES // max(1, row_bytes)))
            batches = file.iter_batches(batch_size=rows, columns=names, use_threads=False)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield f"{path}, row {number}", record
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"{path} can't be read as parquet ({error}). Delete it, and fetch it again."
        ) from None

"""Reads the rows of a CSV, TSV, parquet or Arrow file, one at a time.

`csv_records` and `columnar_records` give the documents and conversations that a model trains on.
Under the first lies `read_csv`, which finds a file's delimiter and header row.
"""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nanochat_jax.data.listing import Note
from nanochat_jax.errors import BadRecord, UserError, first_line
from nanochat_jax.files.containers import Member
from nanochat_jax.files.text import LONGEST_TEXT, decoded, lines_of
from nanochat_jax.runtime.console import say_once

DELIMITERS = ",;\t|"  # the likeliest first
HEADER_WITHIN = 50  # rows, which leaves room for a title or comments
LONGEST_HEADER = 2**16
BATCH_ROWS = 256  # of parquet or Arrow, that become Python's objects at once
BATCH_BYTES = 2**20

Record = tuple[str, Any]  # where it stands, for messages, and its value


class Csv(NamedTuple):
    """A CSV file that has been read as far as its header."""

    preamble: list[str]  # the lines above the header
    delimiter: str
    header: list[str]
    rows: Iterator[tuple[int, list[str]]]  # the number of the line that each ends in, and its cells


def csv_records(
    member: Member, column: str | None, known: Sequence[str], delimiters: str, note: Note
) -> Iterator[Record]:
    """Yields each row as a dict of `column` alone, or of all columns if that is None.

    The header may stand under a title if it has `column`, or without that, one of `known`. A row
    with too many or too few fields comes as a `BadRecord`.
    """
    csv.field_size_limit(LONGEST_TEXT)
    path = Path(member.name)
    with decoded(member, newline="") as file:
        names = [column] if column else known
        table = read_csv(lines_of(file, path), path, names, delimiters)
        header, header_line = table.header, len(table.preamble) + 1
        if any(line.strip() and not line.lower().startswith("sep=") for line in table.preamble):
            say_once(f"{path}: the header is in line {header_line}. What is above it is left out.")

        indices = {name: header.index(name) for name in header}
        if column is not None:
            name = find_column(header, column, f"{path}, line {header_line}")
            indices = {column: indices[name]}

        repeats = 0
        for line, row in table.rows:
            place = f"{path}, line {line}"
            # Where one column is read, a row of empty cells is counted as an empty document.
            is_blank = not "".join(row).strip()
            if len(header) > 1 and is_blank and (column is None or len(row) < 2):
                continue
            row = row or [""]  # under a single column, a blank line is an empty record
            if row[1:] == header[1:] and row[0].lstrip("\ufeff").strip('"') == header[0]:
                repeats += 1
                if len(header) > 1:  # or else it may be a text of that one word
                    continue
            if table.delimiter == "\t" and _looks_like_several_rows(row):
                raise UserError(
                    f"{place}: a double quote further up joins several rows into one. "
                    "Quote that field and write its own quotes twice, or use JSON Lines."
                )
            if len(row) <= max(indices.values(), default=0) or any(row[len(header) :]):
                yield (
                    place,
                    BadRecord(
                        f"{place}: {len(row)} fields under a header of {len(header)}. "
                        f"Put text that holds {table.delimiter!r} or a line break in double quotes."
                    ),
                )
            else:
                yield place, {name: row[index] for name, index in indices.items()}
        if repeats:
            fate = "They are left out." if len(header) > 1 else "They are read as text."
            note(f"{path} has {repeats:,} rows that repeat its header, as `cat` leaves. {fate}")


def columnar_records(member: Member, column: str | None) -> Iterator[Record]:
    """Yields each row of parquet or Arrow as a dict of `column` alone, or else of all."""
    import pyarrow

    try:
        batches = _parquet_batches if member.kind == "parquet" else _arrow_batches
        records = (record for batch in batches(member, column) for record in batch.to_pylist())
        for number, record in enumerate(records, 1):
            yield f"{member.name}, row {number}", record
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"{member.name} can't be read as {member.kind.split()[0]} ({first_line(error)}). "
            "Delete it, and fetch it again."
        ) from None


def _parquet_batches(member: Member, column: str | None) -> Iterator[Any]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(member.seekable(), buffer_size=2**20, pre_buffer=False)
    names = _wanted(file.schema_arrow.names, column, member.name)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    rows = min((_batch_rows(group.total_byte_size, group.num_rows) for group in groups), default=1)
    return file.iter_batches(batch_size=rows, columns=names, use_threads=False)


def _arrow_batches(member: Member, column: str | None) -> Iterator[Any]:
    """The `datasets` library saves Arrow's stream format, and Feather is its file format."""
    import pyarrow.ipc

    if member.kind == "arrow stream":
        batches = reader = pyarrow.ipc.open_stream(member.stream)
    else:
        reader = pyarrow.ipc.open_file(member.seekable())
        batches = map(reader.get_batch, range(reader.num_record_batches))
    names = _wanted(reader.schema.names, column, member.name)
    for batch in batches:
        batch.validate(full=True)  # Arrow has no checksum, and trusts its offsets
        rows = _batch_rows(batch.nbytes, len(batch))
        yield from (batch.select(names).slice(at, rows) for at in range(0, len(batch), rows))


def _wanted(names: list[str], column: str | None, place: str) -> list[str]:
    return names if column is None else [find_field(names, column, place)[0]]


def _batch_rows(size: int, rows: int) -> int:
    """Long rows come in smaller batches, which bounds the memory."""
    return max(1, min(BATCH_ROWS, BATCH_BYTES * rows // max(1, size)))


def find_field(names: Sequence[str], column: str, place: str) -> tuple[str, str]:
    """Returns the name that a `column` such as doc.text starts with, and the rest of `column`."""
    first, dot, rest = column.partition(".")
    if dot and column.lower() not in (name.strip().lower() for name in names):
        return find_column(names, first, place), rest
    return find_column(names, column, place), ""


def find_column(names: Sequence[str], column: str, place: str) -> str:
    """Returns `column` as `names` spells it, which may be in another case or with spaces around."""
    if column in names:
        return column
    matches = [name for name in names if name.strip().lower() == column.lower()]
    if len(matches) != 1:
        raise BadRecord(
            f"{place}: there is no {column!r} among {str(list(names))[:200]}. "
            "Rename the right one, or give its name to the --column of prepare or score."
        )
    return matches[0]


def read_csv(lines: Iterator[str], path: Path, known: Sequence[str], delimiters: str) -> Csv:
    """Finds the delimiter and the header, which is the first row with one of the `known` names.

    If no row has one, the first is the header, and the caller can say what it lacks.
    """
    top = list(itertools.islice(lines, HEADER_WITHIN)) or [""]
    start = _header_line(top, {name.lower() for name in known}, delimiters)
    delimiter = _commonest_delimiter(top[start], delimiters)
    lines = itertools.chain(top[start:], lines)
    reader = csv.reader(
        _quoted_if_raw(lines, path) if delimiter == "\t" else lines,
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in top[start],
        strict=True,
    )

    def numbered_rows() -> Iterator[tuple[int, list[str]]]:
        try:
            for row in reader:
                yield start + reader.line_num, row
        except csv.Error as error:
            raise UserError(
                f"{path}, line {start + reader.line_num}: not valid CSV ({error}). "
                "Write a quote inside a quoted field twice."
            ) from None

    rows = numbered_rows()
    _, header = next(rows)
    return Csv(top[:start], delimiter, header, rows)


def _quoted_if_raw(lines: Iterator[str], path: Path) -> Iterator[str]:
    """Yields TSV's lines, with quotes put around the cells of a file that was written without.

    The first cell that opens with a quote tells: `"Hi," she said` goes on after its closing one.
    """
    is_raw = None
    for line in lines:
        if is_raw is None and (line.startswith('"') or '\t"' in line):
            is_raw = bool(re.search(r'(^|\t)"([^"\t\\]|"")*+"[^\t\r\n]', line))
            if is_raw:
                say_once(f"{path} is written without quoting, so its double quotes are text.")
        if is_raw:
            cells = line.rstrip("\r\n").replace('"', '""').split("\t")
            yield "\t".join(f'"{cell}"' for cell in cells)
        else:
            yield line


def _header_line(top: list[str], known: set[str], delimiters: str) -> int:
    """Returns the number of lines above the header. Only comments and a title may stand there.

    A title has fewer cells than the header, or is one line with a blank one under it. Anything
    else is a header with other names, above a row that happens to hold a known one.
    """
    widths_above: list[int] = []
    for start, line in enumerate(top):
        if line.startswith(("#", "sep=")):
            continue
        delimiter = _commonest_delimiter(line, delimiters)
        reader = csv.reader([line[:LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True)
        names = {cell.strip().lower() for cell in next(reader, [])} - {""}
        filled_above = sum(width > 0 for width in widths_above)
        is_set_apart = filled_above == 1 and widths_above[-1] == 0
        if names & known and (is_set_apart or len(names) > max(widths_above, default=0)):
            return start
        widths_above.append(len(names))
    return next((start for start, line in enumerate(top) if line.strip()), 0)


def _commonest_delimiter(line: str, delimiters: str) -> str:
    outside_quotes = re.sub(r'"[^"]*"', "", line)
    return max(delimiters, key=outside_quotes.count)


def _looks_like_several_rows(row: list[str]) -> bool:
    """Returns whether a row of TSV is really several, which a stray quote has joined.

    TSV is often written without quoting, and then a leading quote swallows what follows.
    """
    lines = "\t".join(row).split("\n")
    if len(row) < 2 or len(lines) < 2:
        return False
    return all(line.count("\t") == len(row) - 1 for line in lines)

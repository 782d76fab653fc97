"""A table of cells as a spreadsheet or a person wrote it, and the numbers in its columns.

A sheet knows nothing of scaling laws. table.py makes runs of its rows.
"""

import csv
import io
import itertools
import math
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from nanochat_jax.config.numerals import parse_decimal
from nanochat_jax.data.json_records import JSON_START, json_records
from nanochat_jax.data.tables import columnar_records
from nanochat_jax.errors import BadRecord, UserError, require, suggestion
from nanochat_jax.files.containers import Member
from nanochat_jax.files.text import decoded, open_one, rest_of
from nanochat_jax.runtime.console import say_once
from nanochat_jax.scaling.folder import unescape_formula

DELIMITERS = ",;\t|"  # the likeliest first
HEADER_WITHIN = 50  # rows, which leaves room for a title or comments
LONGEST_SHEET = 2**27  # characters
MISSING = {
    "", "-", "–", "—", "na", "n/a", "<na>", "nan", "null", "none", "undefined", "inf", "-inf",
    "infinity", "-infinity", "#n/a", "#nv", "#div/0!", "#num!", "#value!",
}  # fmt: skip
SUMMARIES = {
    "total", "totals", "grand total", "sum", "mean", "average", "avg", "median", "std",
    "summe", "gesamt", "mittelwert", "somme", "moyenne",
}  # fmt: skip
INEQUALITIES = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
MARK_NAMES = {".": "point", ",": "comma"}
RESAVE = "Save the numbers with a decimal point and no separators."


@dataclass(frozen=True)
class Sheet:
    """Rows of text under a header. A column may be asked for in any case, with _, - or spaces."""

    path: Path
    columns: list[str]
    rows: dict[int, list[str]]  # by line number
    loss_column: str
    marks: frozenset[str] = frozenset(".")  # the decimal marks that the table as a whole uses

    @classmethod
    def read(cls, path: Path, loss_column: str) -> Self:
        """Reads a table, whose header is the first row with `loss_column`.

        Blank rows and repeats of the header are left out, and short rows are padded.
        """
        with open_one(path) as member:
            if member.kind == "text" and JSON_START.match(member.start_text):
                columns, rows = _json_table(member, loss_column)
                if column_key(loss_column) not in map(column_key, columns):
                    raise _no_loss(path, loss_column, columns)
                return cls(path, columns, rows, loss_column)
            text = _as_csv(member, path)
        delimiter, header_line, header = _find_header(text, path, loss_column)
        width = len(header)
        rows = {}
        for line, cells in _filled_rows(text, path, delimiter):
            if line <= header_line or cells == header:
                continue
            if any(cells[width:]):
                raise UserError(
                    f"{path}, line {line} has {len(cells)} cells, and the header has {width}. "
                    "Put quotes around a cell that holds the delimiter."
                )
            if any(_holds_a_row(cell, delimiter, width) for cell in cells):
                raise UserError(
                    f"{path}, line {line}: a double quote further up joins several rows into one. "
                    "Close that quote, or remove it."
                )
            rows[line] = [unescape_formula(cell) for cell in (cells + [""] * width)[:width]]

        sheet = cls(path, header, rows, loss_column)
        has_comma_in_loss = any("," in cell for cell in sheet.texts(loss_column))
        if delimiter == "," and not has_comma_in_loss:
            return sheet
        marks = _decimal_marks(cell for row in rows.values() for cell in row)
        return replace(sheet, marks=marks if has_comma_in_loss else marks | {"."})

    def has(self, column: str) -> bool:
        return column_key(column) in map(column_key, self.columns)

    def has_loss(self, line: int) -> bool:
        return self.rows[line][self.index(self.loss_column)].lower() not in MISSING

    def index(self, column: str) -> int:
        key = column_key(column)
        indices = [index for index, name in enumerate(self.columns) if column_key(name) == key]
        if not indices:
            hint = suggestion(column, self.columns)
            raise UserError(f"{self.path} has no column {column!r}. {hint}")
        if len(indices) > 1:
            raise UserError(
                f"{self.path} has {len(indices)} columns {column!r}. Rename the others."
            )
        return indices[0]

    def texts(self, column: str) -> list[str]:
        """Returns the cells of a column."""
        index = self.index(column)
        return [row[index] for row in self.rows.values()]

    def numbers(self, column: str) -> list[float]:
        """Returns a column as numbers, with NaN where a cell is empty or says that it has none."""
        marks = self._marks_of(column)
        is_loss = column_key(column) == column_key(self.loss_column)
        numbers = []
        for line, cell in zip(self.rows, self.texts(column), strict=True):
            place = f"{self.path}, line {line}, column {column!r}"
            if cell.lower() in MISSING:
                numbers.append(math.nan)
                continue
            # A loss is never in the thousands. If the marks make it so, they are what is wrong.
            if (mark := _doubtful_mark(cell)) and (
                len(marks) != 1 or (is_loss and marks != {mark})
            ):
                raise UserError(
                    f"{place}: the {MARK_NAMES[mark]} in {cell!r} could mark decimals or "
                    f"thousands. {RESAVE}"
                )
            readings = {_number(cell, mark) for mark in marks or "."}
            if readings == {None}:
                raise UserError(
                    f"{place}: {cell!r} is not a number. Correct it, or remove the row."
                )
            if None in readings:
                raise UserError(
                    f"{place}: {cell!r} and other numbers of that column differ in whether a "
                    f"point or a comma marks decimals. {RESAVE}"
                )
            numbers += [number for number in readings if number is not None]
        return numbers

    def _marks_of(self, column: str) -> frozenset[str]:
        """Returns a column's decimal marks: by its own cells, or else by those of the table."""
        cells = self.texts(column)
        if marks := _decimal_marks(cells):
            return marks
        if column_key(column) == column_key(self.loss_column):
            return self.marks & {"," if any("," in cell for cell in cells) else "."}
        return self.marks

    def where(self, condition: str) -> Self:
        """Keeps the rows that meet a condition such as `loss<3.4` or `experiment=tuned`."""
        column, sign, text = split_condition(condition)
        cells = self.texts(column)
        number = _number(text, ".")
        marks = self._marks_of(column)
        is_loss = column_key(column) == column_key(self.loss_column)
        if sign in INEQUALITIES and _doubtful_mark(text) == "," and (is_loss or "," in marks):
            raise UserError(
                f"The comma in --where {condition!r} could mark decimals or thousands. "
                "Write the number with a decimal point and no separators."
            )

        mark = "," if marks == {","} else "."
        if sign in ("=", "=="):
            kept = [_is_equal(cell, mark, text) for cell in cells]
        elif sign == "!=":
            kept = [not _is_equal(cell, mark, text) for cell in cells]
        elif number is None:
            raise UserError(f"--where {condition!r} needs a number after {sign}, such as 3.4.")
        else:
            kept = [INEQUALITIES[sign](value, number) for value in self.numbers(column)]
        if not any(kept):
            seen = ", ".join(list(dict.fromkeys(cells))[:8])
            raise UserError(f"No row of {self.path} meets {condition!r}. {column} holds: {seen}.")
        return self.without({line for line, keep in zip(self.rows, kept, strict=True) if not keep})

    def without(self, lines: set[int]) -> Self:
        return replace(self, rows={n: row for n, row in self.rows.items() if n not in lines})

    def summary_lines(self) -> list[int]:
        """Returns the lines that a spreadsheet puts under its table, such as a total."""
        labels = [row[0] for row in self.rows.values()]
        lines = []
        for line, row in reversed(self.rows.items()):
            if column_key(row[0]).strip(":") not in SUMMARIES:
                break
            # A word that many rows have is a name, such as that of a variant which takes a mean.
            if labels.count(row[0]) == 1:
                lines.append(line)
        return lines

    def total_lines(self, columns: Sequence[str]) -> list[int]:
        """Returns the last lines that add up or average those above, whatever their label.

        It takes the loss and two more of the `columns` to rule out chance.
        """
        loss = self.loss_column
        agreeing: dict[int, set[str]] = {line: set() for line in list(self.rows)[-2:]}
        for column in filter(self.has, [loss, *columns]):
            mark = "," if self._marks_of(column) == {","} else "."
            numbers = [_number(cell, mark) for cell in self.texts(column)]
            # A sum and a mean may both stand there.
            for end in range(max(3, len(numbers) - 2), len(numbers)):
                above = [number for number in numbers[:end] if number is not None]
                totals = [sum(above), sum(above) / len(above)] if len(set(above)) > 1 else []
                for line, number in zip(list(self.rows)[end:], numbers[end:], strict=True):
                    if number and any(math.isclose(number, t, rel_tol=2e-3) for t in totals):
                        agreeing[line].add(column)
        return [line for line in agreeing if len(agreeing[line]) >= 3 and loss in agreeing[line]]


def column_key(name: str) -> str:
    """Returns what `Val Loss`, `val-loss` and `# val_loss` have in common."""
    return re.sub(r"[\s_-]+", " ", name).strip("# ").casefold()


def split_condition(condition: str) -> tuple[str, str, str]:
    """Returns the column, the sign and the value of a --where."""
    match = re.fullmatch("(.+?)(<=|>=|!=|==|=|<|>)(.*)", condition)
    if not match:
        raise UserError(f"--where {condition!r} has no comparison. Write it as 'loss<3.4'.")
    return match[1].strip(), match[2], match[3].strip()


def _as_csv(member: Member, path: Path) -> str:
    """Returns a file's text. A table of parquet or Arrow is written out as CSV."""
    cure = "Keep fewer rows or columns."
    if member.kind == "text":
        with decoded(member, newline="") as file:
            return rest_of(file, path, LONGEST_SHEET, cure)
    text = io.StringIO()
    for _, record in columnar_records(member, None):
        csv.writer(text).writerows([record.values()] if text.tell() else [record, record.values()])
        require(text.tell() <= LONGEST_SHEET, f"{path} is too large a table. {cure}")
    return text.getvalue()


def _json_table(member: Member, loss_column: str) -> tuple[list[str], dict[int, list[str]]]:
    """Returns the columns and the numbered rows of JSON records, whose fields may differ."""
    records, size = [], 0
    columns: dict[str, str] = {}
    for place, record in json_records(member, [loss_column.lower()], True, say_once):
        if isinstance(record, BadRecord):
            raise record
        require(isinstance(record, dict), f"{place} isn't an object. Give one for each run.")
        records.append(cells := dict(_cells(record)))
        columns |= cells
        size += len(columns) + sum(map(len, cells.values()))
        require(size <= LONGEST_SHEET, f"{member.name} is too large a table. Keep fewer rows.")
    rows = ([cells.get(name, "") for name in columns] for cells in records)
    return list(columns), dict(enumerate(rows, 1))


def _cells(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yields each value as text. One inside an object gets a name such as summary.loss."""
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _cells(value, f"{prefix}{name}.")
        else:
            yield prefix + name, "" if value is None else str(value).strip()


def _find_header(text: str, path: Path, loss_column: str) -> tuple[str, int, list[str]]:
    """Returns the delimiter that gives a row with `loss_column`, and that row's line and cells."""
    widest: list[str] = []
    for delimiter in DELIMITERS:
        for line, cells in itertools.islice(_filled_rows(text, path, delimiter), HEADER_WITHIN):
            if column_key(loss_column) in map(column_key, cells):
                return delimiter, line, cells
            widest = max(widest, cells, key=len)
    if not widest:
        raise UserError(f"{path} is empty. It needs a header, and a row for each run.")
    raise _no_loss(path, loss_column, widest)


def _no_loss(path: Path, loss_column: str, columns: list[str]) -> UserError:
    # Trackers give names such as metrics.val_loss.
    losses = [name for name in columns if column_key(loss_column) in column_key(name)]
    hint = f"It has: {', '.join(losses)}." if losses else suggestion(loss_column, columns)
    return UserError(f"{path} has no column {loss_column!r}. Name it with --loss. {hint}")


def _filled_rows(text: str, path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each row that isn't blank, with the number of its last line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:  # it objects only to a field that goes on and on
        raise UserError(f"{path}, line {reader.line_num}: {error}. Close its quote.") from None


def _holds_a_row(cell: str, delimiter: str, width: int) -> bool:
    """Says whether a cell has swallowed a row, as it does after a quote that nothing closes."""
    for line in cell.splitlines()[1:]:
        cells = line.split(delimiter)
        if (
            len(cells) == width
            and sum(_number(text.strip(), ".") is not None for text in cells) > 1
        ):
            return True
    return False


def _decimal_marks(cells: Iterable[str]) -> frozenset[str]:
    """Returns the decimal marks of those cells that can be read in only one way."""
    marks = set()
    for cell in set(cells):
        possible = [mark for mark in ".," if _number(cell, mark) is not None]
        if len(possible) == 1:
            marks.add(possible[0])
    return frozenset(marks)


def _doubtful_mark(cell: str) -> str | None:
    """Returns the mark in a cell such as 4,853, which is a number whichever way it is read."""
    if _number(cell, ".") is None or _number(cell, ",") is None:
        return None
    return next((mark for mark in ".," if mark in cell), None)


def _number(cell: str, decimal_mark: str) -> float | None:
    decimal = parse_decimal(cell, decimal_mark)
    return None if decimal is None else float(decimal)


def _is_equal(cell: str, decimal_mark: str, text: str) -> bool:
    """Returns whether a cell is `text`, or another spelling of that number."""
    number = _number(text, ".")
    return cell == text or (number is not None and _number(cell, decimal_mark) == number)

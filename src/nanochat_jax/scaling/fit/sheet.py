"""A table of cells as a spreadsheet or a person wrote it, and the numbers in its columns.

A sheet knows nothing of scaling laws. table.py makes runs of its rows.
"""

import io
import math
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from nanochat_jax.config.numerals import parse_decimal
from nanochat_jax.data.tables import DELIMITERS, column_key, read_csv
from nanochat_jax.errors import UserError, suggestion
from nanochat_jax.files.text import open_text, rest_of

LONGEST_SHEET = 2**27  # characters
MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none", "inf"}
SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average", "median"}
INEQUALITIES = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Sheet:
    """Rows of text under a header. A column may be asked for in any case, with _, - or spaces."""

    path: Path
    columns: list[str]
    rows: dict[int, list[str]]  # by line number
    delimiter: str = ","

    @classmethod
    def read(cls, path: Path, loss_column: str) -> Self:
        """Reads a CSV, whose header is the first row with `loss_column`.

        Blank rows and repeats of the header are left out, and short rows are padded.
        """
        with open_text(path, newline="") as file:
            text = rest_of(file, path, LONGEST_SHEET, "Keep fewer rows or columns.")
        lines = io.StringIO(text, newline="")
        table = read_csv(lines, path, [loss_column], DELIMITERS, holds_text=False)
        header = [name.strip() for name in table.header]
        if not any(header):
            raise UserError(f"{path} is empty. It needs a header, and a row for each run.")
        if column_key(loss_column) not in map(column_key, header):
            hint = suggestion(loss_column, header)
            raise UserError(f"{path} has no column {loss_column!r}. Name it with --loss. {hint}")

        width = len(header)
        rows = {}
        for line, row in table.rows:
            cells = [cell.strip() for cell in row]
            if not any(cells) or cells == header:
                continue
            if any(cells[width:]):
                raise UserError(
                    f"{path}, line {line} has {len(cells)} cells, and the header has {width}. "
                    "Put quotes around a cell that holds the delimiter."
                )
            rows[line] = (cells + [""] * width)[:width]
        return cls(path, header, rows, table.delimiter)

    def has(self, column: str) -> bool:
        return column_key(column) in map(column_key, self.columns)

    def texts(self, column: str) -> list[str]:
        """Returns the cells of a column."""
        key = column_key(column)
        indices = [index for index, name in enumerate(self.columns) if column_key(name) == key]
        if not indices:
            hint = suggestion(column, self.columns)
            raise UserError(f"{self.path} has no column {column!r}. {hint}")
        if len(indices) > 1:
            raise UserError(
                f"{self.path} has {len(indices)} columns {column!r}. Rename the others."
            )
        return [row[indices[0]] for row in self.rows.values()]

    def numbers(self, column: str) -> list[float]:
        """Returns a column as numbers, with NaN where a cell is empty or says that it has none."""
        cells = self.texts(column)
        mark = _decimal_mark(cells)
        # Other columns may settle it. A point marks thousands only if no comma parts the cells.
        if mark is None and (self.delimiter != "," or any("," in cell for cell in cells)):
            mark = _decimal_mark(cell for row in self.rows.values() for cell in row)

        numbers = []
        for line, cell in zip(self.rows, cells, strict=True):
            place = f"{self.path}, line {line}, column {column!r}"
            if mark is None and "," in cell and _number(cell, ".") and _number(cell, ","):
                raise UserError(
                    f"{place}: the comma in {cell!r} could mark decimals or thousands. "
                    "Save the numbers with a decimal point and no separators."
                )
            number = math.nan if cell.lower() in MISSING else _number(cell, mark or ".")
            if number is None:
                raise UserError(
                    f"{place}: {cell!r} is not a number. Correct it, or remove the row."
                )
            numbers.append(number)
        return numbers

    def where(self, condition: str) -> Self:
        """Keeps the rows that meet a condition such as `loss<3.4` or `experiment=tuned`."""
        match = re.fullmatch("(.+?)(<=|>=|!=|==|=|<|>)(.*)", condition)
        if not match:
            raise UserError(f"--where {condition!r} has no comparison. Write it as 'loss<3.4'.")
        column, sign, text = (part.strip() for part in match.groups())
        cells = self.texts(column)
        number = _number(text, ".")

        if sign in ("=", "=="):
            kept = [_is_equal(cell, text, number) for cell in cells]
        elif sign == "!=":
            kept = [not _is_equal(cell, text, number) for cell in cells]
        elif number is None:
            raise UserError(f"--where {condition!r} needs a number after {sign}.")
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


def _decimal_mark(cells: Iterable[str]) -> str | None:
    """Returns the decimal mark of the first cell that can be read in only one way."""
    for cell in cells:
        marks = [mark for mark in ".," if _number(cell, mark) is not None]
        if len(marks) == 1:
            return marks[0]
    return None


def _number(cell: str, decimal_mark: str) -> float | None:
    decimal = parse_decimal(cell, decimal_mark)
    return None if decimal is None else float(decimal)


def _is_equal(cell: str, text: str, number: float | None) -> bool:
    """Returns whether a cell is `text`, or another spelling of its `number`."""
    return cell == text or (number is not None and _number(cell, ".") == number)

"""Reads a CSV as spreadsheets and people write it."""

import csv
import io
import itertools
import math
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from nanochat_jax.config.numerals import reading
from nanochat_jax.data.tables import HEADER_WITHIN
from nanochat_jax.errors import UserError, suggestion
from nanochat_jax.files.text import open_text, rest_of

DELIMITERS = ",;\t|"
MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none", "inf"}
SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average", "median"}
LONGEST_SHEET = 2**27
COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}


@dataclass(frozen=True)
class Sheet:
    path: Path
    columns: list[str]
    rows: dict[int, list[str]]  # by line number
    delimiter: str = ","

    @classmethod
    def read(cls, path: Path, known_column: str) -> Self:
        """The header is the first row with `known_column`, and that also tells the delimiter."""
        with open_text(path, newline="") as file:
            text = rest_of(file, path, LONGEST_SHEET, "Keep fewer rows or columns.")
        widest: list[str] = []
        for delimiter in DELIMITERS:
            rows = _split(path, text, delimiter)
            for line, header in list(rows.items())[:HEADER_WITHIN]:
                if _key(known_column) in map(_key, header):
                    body = {n: row for n, row in rows.items() if n > line and row != header}
                    return cls(path, header, body, delimiter)._with_even_rows()
                widest = max(widest, header, key=len)
        if not widest:
            raise UserError(f"{path} is empty. It needs a header, and a row for each run.")
        hint = suggestion(known_column, widest)
        raise UserError(f"{path} has no column {known_column!r}. Name it with --loss. {hint}")

    def has(self, column: str) -> bool:
        return _key(column) in map(_key, self.columns)

    def texts(self, column: str) -> list[str]:
        places = [i for i, name in enumerate(self.columns) if _key(name) == _key(column)]
        if not places:
            hint = suggestion(column, self.columns)
            raise UserError(f"{self.path} has no column {column!r}. {hint}")
        if len(places) > 1:
            raise UserError(f"{self.path} has {len(places)} columns {column!r}. Rename the others.")
        return [row[places[0]] for row in self.rows.values()]

    def numbers(self, column: str) -> list[float]:
        """NaN where a cell is empty, or says that it has no value."""
        cells = dict(zip(self.rows, self.texts(column), strict=True))
        mark = _decimal_mark(cells.values())
        # Other columns may settle it. A point marks thousands only if no comma parts the cells.
        if mark is None and (self.delimiter != "," or any("," in c for c in cells.values())):
            mark = _decimal_mark(cell for row in self.rows.values() for cell in row)
        numbers = []
        for line, cell in cells.items():
            place = f"{self.path}, line {line}, column {column!r}"
            if mark is None and _reading(cell, ".") and _reading(cell, ",") and "," in cell:
                raise UserError(
                    f"{place}: the comma in {cell!r} could mark decimals or thousands. "
                    "Save the numbers with a decimal point and no separators."
                )
            number = math.nan if cell.lower() in MISSING else _reading(cell, mark or ".")
            if number is None:
                raise UserError(
                    f"{place}: {cell!r} is not a number. Correct it, or remove the row."
                )
            numbers.append(number)
        return numbers

    def where(self, condition: str) -> Self:
        """The rows that meet a condition such as `loss<3.4` or `experiment=tuned`."""
        match = re.fullmatch(f"(.+?)({'|'.join(COMPARISONS)})(.*)", condition)
        if not match:
            raise UserError(f"--where {condition!r} has no comparison. Write it as 'loss<3.4'.")
        column, compare, wanted = match[1].strip(), COMPARISONS[match[2]], match[3].strip()
        cells, number = self.texts(column), _reading(wanted, ".")
        if compare in (operator.eq, operator.ne):
            same = [
                c == wanted or (number is not None and _reading(c, ".") == number) for c in cells
            ]
            kept = [compare(is_same, True) for is_same in same]
        elif number is None:
            raise UserError(f"--where {condition!r} needs a number after {match[2]}.")
        else:
            kept = [compare(value, number) for value in self.numbers(column)]
        if not any(kept):
            seen = ", ".join(list(dict.fromkeys(cells))[:8])
            raise UserError(f"No row of {self.path} meets {condition!r}. {column} holds: {seen}.")
        rows = {n: row for (n, row), keep in zip(self.rows.items(), kept, strict=True) if keep}
        return replace(self, rows=rows)

    def summary_lines(self) -> list[int]:
        """The rows that a spreadsheet puts under its table, such as a total."""
        lines = itertools.takewhile(
            lambda line: _key(self.rows[line][0]).strip(":") in SUMMARIES,
            reversed(self.rows),
        )
        # A word that many rows have is a name, such as that of a variant which takes a mean.
        names = [row[0] for row in self.rows.values()]
        return [line for line in lines if names.count(self.rows[line][0]) == 1]

    def _with_even_rows(self) -> Self:
        width = len(self.columns)
        for line, row in self.rows.items():
            if any(row[width:]):
                raise UserError(
                    f"{self.path}, line {line} has {len(row)} cells, and the header has {width}. "
                    "Put quotes around a cell that holds the delimiter."
                )
        return replace(self, rows={n: (row + [""] * width)[:width] for n, row in self.rows.items()})


def _split(path: Path, text: str, delimiter: str) -> dict[int, list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = {reader.line_num: [cell.strip() for cell in row] for row in reader}  # noqa: B035
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Close its quote.") from None
    return {line: row for line, row in rows.items() if any(row)}


def _key(column: str) -> str:
    return re.sub(r"[\s_-]+", " ", column).strip("# ").casefold()


def _decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first cell that can be read in only one way."""
    for cell in cells:
        marks = [mark for mark in ".," if _reading(cell, mark) is not None]
        if len(marks) == 1:
            return marks[0]
    return None


def _reading(cell: str, mark: str) -> float | None:
    return None if (found := reading(cell, mark)) is None else float(found)

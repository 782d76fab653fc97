"""The runs to fit, from a sweep or from any CSV."""

import csv
import io
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from nanochat_jax.config.numerals import reading
from nanochat_jax.data.tables import HEADER_WITHIN
from nanochat_jax.errors import UserError, require, suggestion
from nanochat_jax.files.text import open_text, rest_of
from nanochat_jax.runs.folder import Run
from nanochat_jax.scaling.fit.bootstrap import Values
from nanochat_jax.scaling.fit.options import FitOptions
from nanochat_jax.scaling.folder import COUNTS, Sweep, columns_of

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


# The runs to fit, from a sweep or from any CSV.

CURVE_POINTS = 25
UNFINISHED = {"diverged", "failed", "crashed", "killed", "running", "waiting", "out_of_memory"}
MEANINGS = {
    "params": "the layers and the head, without lookup tables",
    "params_all": "all parameters",
    "params_layers": "the layers only",
}


class Curve(NamedTuple):
    flops: Values
    losses: Values


@dataclass(frozen=True)
class Row:
    """One finished run."""

    params: float
    tokens: float
    flops: float
    loss: float
    counts: dict[str, float]  # N by each column that counts it
    budget: float  # NaN if none was named
    bpb: float  # likewise
    val_bytes: float  # likewise
    variant: str
    setting: str
    seed: str
    curve: Curve | None = None


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    meanings: dict[str, str]  # how each column of `counts` counts; the first is N's
    variants: list[str]  # in the table's order, with or without a finished run
    diverged: Counter[str]  # by variant
    synthetic: bool
    warnings: list[str]


def column(rows: list[Row], name: str) -> Values:
    return np.array([getattr(row, name) for row in rows], float)


def load_table(source: Path, options: FitOptions) -> Table:
    sweep = Sweep.open(source) if source.is_dir() else None
    sheet = _as_sheet(sweep) if sweep else Sheet.read(source, options.loss)
    require(bool(sheet.rows), f"{source} has a header and no rows. Add a row for each run.")
    summaries = sheet.summary_lines()
    warnings = [f"Left out line {n}, which is the table's {sheet.rows[n][0]}." for n in summaries]
    sheet = replace(sheet, rows={n: row for n, row in sheet.rows.items() if n not in summaries})
    for condition in options.where:
        sheet = sheet.where(condition)
    counts = [options.params or "params", *options.other_counts]
    is_ours = all(map(sheet.has, COUNTS.values()))
    counts = list(dict.fromkeys(counts + list(COUNTS.values()) * is_ours))
    statuses = dict(zip(sheet.rows, map(str.lower, _labels(sheet, "status")), strict=True))
    by_line = _rows(sheet, options, counts)
    by_line = {line: row for line, row in by_line.items() if statuses[line] not in UNFINISHED}
    missing = [line for line in sheet.rows if line not in by_line]
    if missing and sweep:
        tally = Counter(statuses[line].replace("_", " ") for line in missing)
        reasons = ", ".join(f"{count} {status}" for status, count in tally.items())
        warnings.append(f"Left out {len(missing)} of {len(sheet.rows)} points: {reasons}.")
    elif missing:
        lines = ", ".join(map(str, missing[:10])) + ", …" * (len(missing) > 10)
        reason = "a missing value or their status"
        warnings.append(f"Left out {len(missing)} of the rows for {reason}: line {lines}.")
    require(bool(by_line), f"{source} has no finished run to fit. {' '.join(warnings)}")

    if sweep:
        rows = [replace(row, curve=_training_curve(sweep, i, row)) for i, row in by_line.items()]
    elif options.run:
        names = dict(zip(sheet.rows, sheet.texts(options.run), strict=True))
        rows = _join_curves([(names[line], row) for line, row in by_line.items()])
    else:
        rows = list(by_line.values())
    if options.drop_highest:
        require(
            options.drop_highest < len(rows), f"--drop-highest leaves none of {len(rows)} runs."
        )
        dropped = np.argsort(column(rows, "loss"))[-options.drop_highest :]
        if len({row.variant for row in rows}) > 1:
            losers = ", ".join(rows[i].variant for i in dropped)
            warnings.append(
                f"--drop-highest flatters the variants that it took runs from: {losers}."
            )
        rows = [row for i, row in enumerate(rows) if i not in dropped]

    variants = _labels(sheet, "variant")
    return Table(
        rows=rows,
        meanings={
            c: MEANINGS[c] if is_ours and c in MEANINGS else f"the column {c}" for c in counts
        },
        variants=list(dict.fromkeys(variants)),
        diverged=Counter(
            v for v, s in zip(variants, statuses.values(), strict=True) if s == "diverged"
        ),
        synthetic="True" in _labels(sheet, "synthetic"),
        warnings=warnings,
    )


def _rows(sheet: Sheet, options: FitOptions, counts: list[str]) -> dict[int, Row]:
    """The rows that have every value, by line."""

    def optional(flag: str | None, name: str) -> Values | None:
        return _positive(sheet, flag or name) if flag or sheet.has(name) else None

    columns = ", ".join(sheet.columns)
    require(
        bool(options.params) or sheet.has("params"),
        f"{sheet.path} has no column 'params'. Name N's with --params. It has: {columns}.",
    )
    sizes = {name: _positive(sheet, name) for name in counts}
    params, losses = sizes[counts[0]], _positive(sheet, options.loss)
    tokens, flops = optional(options.tokens, "tokens"), optional(options.flops, "flops")
    if tokens is None:
        if flops is None:
            raise UserError(
                f"{sheet.path} has no column 'tokens' or 'flops'. "
                f"Name one with --tokens or --flops. It has: {columns}."
            )
        tokens = flops / (6 * params)
    flops = 6 * params * tokens if flops is None else flops
    extras = [optional(None, name) for name in ("budget", "bpb", "val_bytes")]
    budgets, bpbs, texts = (np.full(len(params), math.nan) if x is None else x for x in extras)
    if (np.abs(budgets / flops - 1) > 0.2).any():  # the column only labels the budgets
        budgets = np.array([np.median(flops[budgets == b]) if b > 0 else b for b in budgets])
    labels = zip(*(_labels(sheet, name) for name in ("variant", "setting", "seed")), strict=True)
    rows = {}
    for i, (line, (variant, setting, seed)) in enumerate(zip(sheet.rows, labels, strict=True)):
        values = [float(x[i]) for x in (params, tokens, flops, losses)]
        counted = {name: float(size[i]) for name, size in sizes.items()}
        if not sheet.has("setting"):
            setting = f"{params[i]:.3g} parameters, {tokens[i]:.3g} tokens"
        if np.isfinite([*values, *counted.values()]).all():
            n, d, c, loss = values
            rows[line] = Row(
                n, d, c, loss, counted, budgets[i], bpbs[i], texts[i], variant, setting, seed
            )
    return rows


def _positive(sheet: Sheet, name: str) -> Values:
    values = sheet.numbers(name)
    for line, value in zip(sheet.rows, values, strict=True):
        require(
            math.isnan(value) or 1e-30 < value < 1e60,
            f"{sheet.path}, line {line}, column {name!r}: a power law needs a number above 0, "
            f"not {value:g}. Correct it, or leave it out with --where '{name}>0'.",
        )
    return np.array(values)


def _labels(sheet: Sheet, name: str) -> list[str]:
    return sheet.texts(name) if sheet.has(name) else [""] * len(sheet.rows)


def _as_sheet(sweep: Sweep) -> Sheet:
    rows = sweep.rows()
    names = columns_of(rows)
    cells = {r["point"]: ["" if r.get(n) is None else str(r[n]) for n in names] for r in rows}
    return Sheet(sweep.folder, names, cells)


def _training_curve(sweep: Sweep, index: int, row: Row) -> Curve | None:
    """Means over stretches of steps, since one batch's loss is mostly noise."""
    records = Run.open(sweep.run_folder(sweep.points[index])).metrics()
    steps = np.array([(r["tokens"], r["loss"]) for r in records if r["kind"] == "train"])
    if not len(steps):
        return None
    stretches = np.array_split(steps, min(CURVE_POINTS, len(steps)))
    tokens = np.array([stretch[-1, 0] for stretch in stretches])
    return Curve(tokens * row.flops / row.tokens, np.array([s[:, 1].mean() for s in stretches]))


def _join_curves(named: list[tuple[str, Row]]) -> list[Row]:
    """Each run's last row, with all of its rows as the curve."""
    runs: dict[tuple[str, str, str, float], list[Row]] = {}
    for name, row in sorted(named, key=lambda pair: pair[1].flops):
        runs.setdefault((name, row.variant, row.seed, row.params), []).append(row)
    return [
        replace(rows[-1], curve=Curve(column(rows, "flops"), column(rows, "loss")))
        for rows in runs.values()
    ]

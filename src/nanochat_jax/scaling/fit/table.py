"""Loads the runs to fit, from a sweep's folder or from any CSV.

Both become a `Sheet` of text first, so that the same flags choose columns and rows in either.
As in the papers, N is a run's parameters, D its tokens, and C its training FLOPs.
"""

import functools
import math
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nanochat_jax.config.commands import FitOptions, LawName
from nanochat_jax.errors import UserError, require
from nanochat_jax.runs.folder import Run
from nanochat_jax.scaling.fit.bootstrap import Values
from nanochat_jax.scaling.fit.law_columns import is_optional, law_columns, law_for, positive
from nanochat_jax.scaling.fit.sheet import Sheet
from nanochat_jax.scaling.fit.status import unfinished_runs
from nanochat_jax.scaling.folder import COUNTS, Sweep, columns_of

CURVE_POINTS = 25
MOST_LINES_NAMED = 10  # in a warning
# How each of a sweep's columns counts N.
MEANINGS = {
    "params": "the layers and the head, without lookup tables",
    "params_all": "all parameters",
    "params_layers": "the layers only",
}


class Curve(NamedTuple):
    """A training curve: the loss against the FLOPs spent so far."""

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
    extra: dict[str, float] = field(default_factory=dict)  # what the table's law reads besides


@dataclass(frozen=True)
class Table:
    """The finished runs, and what is known of the others."""

    rows: list[Row]
    meanings: dict[str, str]  # how each column of `counts` counts; the first is N's
    variants: list[str]  # in the table's order, with or without a finished run
    diverged: Counter[str]  # by variant
    synthetic: bool
    warnings: list[str]
    law: LawName
    is_searched: bool  # each variant of a sweep has tried several rates or batch sizes
    lost: list[Row]  # in a grid or a search, the runs that diverged, whose loss is NaN

    @property
    def counted(self) -> str:
        """How N is counted, in words."""
        return next(iter(self.meanings.values()))


def column(rows: list[Row], name: str) -> Values:
    """Returns one field of every row as an array."""
    return np.array([getattr(row, name) for row in rows], float)


def load_table(source: Path, options: FitOptions) -> Table:
    """Loads the finished runs that `options` select, with a warning for those that it can't use."""
    sweep = Sweep.open(source) if source.is_dir() else None
    sheet = _as_sheet(sweep, options.loss) if sweep else Sheet.read(source, options.loss)
    require(bool(sheet.rows), f"{source} has a header and no rows. Add a row for each run.")

    summary_lines = sheet.summary_lines()
    warnings = [
        f"Left out line {line}, which is the table's {sheet.rows[line][0]}."
        for line in summary_lines
    ]
    sheet = sheet.without(set(summary_lines))
    if not sweep:
        sizes = [options.params or "params", options.tokens or "tokens", options.flops or "flops"]
        totals = sheet.total_lines(sizes)
        warnings += [f"Left out line {n}, the sum or the mean of the rows above." for n in totals]
        sheet = sheet.without(set(totals))
    for condition in options.where:
        sheet = sheet.where(condition)

    meanings = _ways_to_count(sheet, options)
    reasons, status_warnings = unfinished_runs(sheet, options)
    warnings += status_warnings
    is_searched = _is_from_a_sweep(sheet) and any(_labels(sheet, "search"))
    law = options.law or law_for(sheet, _is_from_a_sweep(sheet), is_searched)
    is_tuned = law == "hyperparameters" or (is_searched and law in ("loss", "task"))
    read = functools.partial(_complete_rows, options, list(meanings), law, is_tuned)
    # The numbers of an unfinished run aren't read, so they may be anything.
    rows_by_line = read(sheet.without(set(reasons)))
    finished = {line: row for line, row in rows_by_line.items() if math.isfinite(row.loss)}
    lost = {}
    if is_tuned:
        if not _is_from_a_sweep(sheet):  # whose finished runs may just lack a score
            lost = {line: row for line, row in rows_by_line.items() if line not in finished}
        others = {line for line in sheet.rows if reasons.get(line) != "diverged"}
        lost |= read(sheet.without(others), has_loss=False)
    elif options.law is None and _is_grid_of_rates(sheet, finished):
        warnings.append(
            "Runs of one size and horizon differ in the column lr, and all are fitted alike. "
            "--law hyperparameters takes the best, and recommends a rate."
        )
    left_out = [line for line in sheet.rows if line not in finished and line not in lost]
    if left_out:
        why = {line: reasons.get(line, "with a value missing") for line in left_out}
        warnings.append(_left_out_warning(why, len(sheet.rows), is_sweep=sweep is not None))
    require(bool(finished), f"{source} has no finished run to fit. {' '.join(warnings)}")

    if sweep:
        rows = [replace(row, curve=_training_curve(sweep, i, row)) for i, row in finished.items()]
    elif options.run:
        run_names = dict(zip(sheet.rows, sheet.texts(options.run), strict=True))
        rows = _join_curves(finished, run_names)
    else:
        rows = list(finished.values())

    if options.drop_highest:
        require(
            options.drop_highest < len(rows), f"--drop-highest leaves none of {len(rows)} runs."
        )
        dropped = np.argsort(column(rows, "loss"))[-options.drop_highest :]
        if len({row.variant for row in rows}) > 1:
            flattered = ", ".join(rows[index].variant for index in dropped)
            warnings.append(
                f"--drop-highest flatters the variants that it took runs from: {flattered}."
            )
        rows = [row for index, row in enumerate(rows) if index not in dropped]

    variants = dict(zip(sheet.rows, _labels(sheet, "variant"), strict=True))
    return Table(
        rows=rows,
        meanings=meanings,
        variants=list(dict.fromkeys(variants.values())),
        diverged=Counter(variants[line] for line in reasons if reasons[line] == "diverged"),
        synthetic="true" in map(str.lower, _labels(sheet, "synthetic")),
        warnings=warnings,
        law=law,
        is_searched=is_searched,
        lost=list(lost.values()),
    )


def _as_sheet(sweep: Sweep, loss_column: str) -> Sheet:
    """Returns the sweep's results, with each point's index in place of a line number."""
    rows = sweep.rows()
    names = columns_of(rows)
    cells = {}
    for row in rows:
        cells[row["point"]] = ["" if row.get(name) is None else str(row[name]) for name in names]
    return Sheet(sweep.folder, names, cells, loss_column)


def _ways_to_count(sheet: Sheet, options: FitOptions) -> dict[str, str]:
    """Returns the columns that count N, each with its meaning. The one to fit comes first."""
    meanings = {}
    for name in (options.params or "params", *options.other_counts):
        meanings[name] = f"the column {name}"
    if _is_from_a_sweep(sheet):
        meanings |= MEANINGS
    return meanings


def _is_from_a_sweep(sheet: Sheet) -> bool:
    return all(sheet.has(name) for name in COUNTS.values())


def _is_grid_of_rates(sheet: Sheet, rows: dict[int, Row]) -> bool:
    rates = dict(zip(sheet.rows, _labels(sheet, "lr"), strict=True))
    runs = {(row.variant, row.params, row.tokens, rates[line]) for line, row in rows.items()}
    return len({run[:-1] for run in runs}) < len(runs)


def _complete_rows(
    options: FitOptions,
    count_columns: list[str],
    law: LawName,
    is_tuned: bool,
    sheet: Sheet,
    has_loss: bool = True,
) -> dict[int, Row]:
    """Returns the rows that have N, D, C and what their law reads, by line. A loss may be NaN."""
    blank = np.full(len(sheet.rows), math.nan)
    extra = law_columns(sheet, options, law)
    if is_tuned:
        extra |= law_columns(sheet, options, "hyperparameters")
    required = [values for name, values in extra.items() if not is_optional(name)]
    losses = positive(sheet, options.loss) if has_loss else blank
    has_sizes = bool(options.params) or sheet.has("params")
    has_horizons = (
        bool(options.tokens or options.flops) or sheet.has("tokens") or sheet.has("flops")
    )
    if law == "mixture" and not (has_sizes and has_horizons):  # all its runs are of one size
        counts, params, tokens, flops = {}, blank, blank, blank
    else:
        require(
            has_sizes,
            f"{sheet.path} has no column 'params'. Name N's with --params. "
            f"It has: {', '.join(sheet.columns)}.",
        )
        counts = {name: positive(sheet, name) for name in count_columns}
        params = counts[count_columns[0]]
        tokens, flops = _tokens_and_flops(sheet, options, params)
        required += [tokens, flops, *counts.values()]

    budgets = _positive_or_nan(sheet, "budget")
    bpbs = _positive_or_nan(sheet, "bpb")
    val_bytes = _positive_or_nan(sheet, "val_bytes")
    if (np.abs(budgets / flops - 1) > 0.2).any():  # the column only labels the budgets
        budgets = np.array([np.median(flops[budgets == b]) if b > 0 else b for b in budgets])

    variants = _labels(sheet, "variant")
    if sheet.has("setting"):
        settings = sheet.texts("setting")
    else:
        pairs = zip(params, tokens, strict=True)
        settings = [f"{n:.3g} parameters, {d:.3g} tokens" for n, d in pairs]
    # pandas writes 1.0 for 1 in a column that has a gap, and runs are paired by their seeds.
    seeds = [re.sub(r"[.,]0$", "", seed) for seed in _labels(sheet, "seed")]

    is_complete = np.isfinite(np.sum(required, 0))
    rows = {}
    for i, line in enumerate(sheet.rows):
        if is_complete[i]:
            rows[line] = Row(
                params=float(params[i]),
                tokens=float(tokens[i]),
                flops=float(flops[i]),
                loss=float(losses[i]),
                counts={name: float(values[i]) for name, values in counts.items()},
                budget=budgets[i],
                bpb=bpbs[i],
                val_bytes=val_bytes[i],
                variant=variants[i],
                setting=settings[i],
                seed=seeds[i],
                extra={name: float(values[i]) for name, values in extra.items()},
            )
    return rows


def _tokens_and_flops(sheet: Sheet, options: FitOptions, params: Values) -> tuple[Values, Values]:
    """Returns D and C. Where the sheet has only one of them, the other follows from C = 6ND."""
    tokens = flops = None
    if options.tokens or sheet.has("tokens"):
        tokens = positive(sheet, options.tokens or "tokens")
    if options.flops or sheet.has("flops"):
        flops = positive(sheet, options.flops or "flops")
    if tokens is None:
        if flops is None:
            raise UserError(
                f"{sheet.path} has no column 'tokens' or 'flops'. "
                f"Name one with --tokens or --flops. It has: {', '.join(sheet.columns)}."
            )
        tokens = flops / (6 * params)
    if flops is None:
        flops = 6 * params * tokens
    return tokens, flops


def _positive_or_nan(sheet: Sheet, name: str) -> Values:
    return positive(sheet, name) if sheet.has(name) else np.full(len(sheet.rows), math.nan)


def _labels(sheet: Sheet, name: str) -> list[str]:
    """Returns a column of text, which is all blank if the sheet lacks it."""
    return sheet.texts(name) if sheet.has(name) else [""] * len(sheet.rows)


def _left_out_warning(reasons: dict[int, str], total: int, is_sweep: bool) -> str:
    """Counts the rows that were left out for each reason. `reasons` is by line."""
    tally = ", ".join(f"{count} {reason}" for reason, count in Counter(reasons.values()).items())
    if is_sweep:
        return f"Left out {len(reasons)} of {total} points: {tally}."
    named = ", ".join(map(str, list(reasons)[:MOST_LINES_NAMED]))
    if len(reasons) > MOST_LINES_NAMED:
        named += ", …"
    return (
        f"Left out {len(reasons)} of the rows for a missing value or their status ({tally}): "
        f"line {named}."
    )


def _training_curve(sweep: Sweep, index: int, row: Row) -> Curve | None:
    """Returns a point's loss as means over stretches of steps, since one batch's is noisy."""
    records = Run.open(sweep.run_folder(sweep.points[index])).metrics()
    steps = np.array([(r["tokens"], r["loss"]) for r in records if r["kind"] == "train"])
    if not len(steps):
        return None
    stretches = np.array_split(steps, min(CURVE_POINTS, len(steps)))
    tokens = np.array([stretch[-1, 0] for stretch in stretches])
    losses = np.array([stretch[:, 1].mean() for stretch in stretches])
    return Curve(tokens * row.flops / row.tokens, losses)


def _join_curves(rows: dict[int, Row], run_names: dict[int, str]) -> list[Row]:
    """Returns each run's last row, with all of its rows as the curve. Both dicts are by line."""
    runs: dict[tuple[str, str, str, float], list[Row]] = {}
    for line in sorted(rows, key=lambda line: rows[line].flops):
        row = rows[line]
        runs.setdefault((run_names[line], row.variant, row.seed, row.params), []).append(row)
    return [
        replace(run[-1], curve=Curve(column(run, "flops"), column(run, "loss")))
        for run in runs.values()
    ]

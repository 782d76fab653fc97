"""Reads the columns that each law needs besides N, D and the loss."""

import math
import re
from pathlib import Path

import numpy as np
from jaxtyping import Float

from nanochat_jax.config.commands import FitOptions, LawName
from nanochat_jax.errors import require
from nanochat_jax.runtime.console import say_once
from nanochat_jax.scaling.fit.bootstrap import Values
from nanochat_jax.scaling.fit.sheet import Sheet, column_key
from nanochat_jax.scaling.mixtures import DRAWN

WEIGHT_PREFIX = "w_"
SET_LOSS_PREFIXES = ("bpb_", "loss_")  # of the columns with the loss on each set's own text
ROUNDED_SUM = 0.02  # how far from 1 a row's weights may add up without a note


def law_for(sheet: Sheet, is_from_a_sweep: bool, is_searched: bool) -> LawName:
    """Returns the law that a sweep was made for."""
    if is_from_a_sweep and any(name.startswith(DRAWN) for name in sheet.texts("variant")):
        return "mixture"
    return "hyperparameters" if is_searched else "loss"


def law_columns(sheet: Sheet, options: FitOptions, law: LawName) -> dict[str, Values]:
    """Returns each column by its usual name."""
    if law == "hyperparameters":
        columns = {"lr": _named(sheet, options.lr, "--lr")}
        if sheet.has(options.batch_tokens) or options.batch_tokens != FitOptions.batch_tokens:
            columns["batch_tokens"] = positive(sheet, options.batch_tokens)
        return columns
    if law == "repeats":
        return {"unique_tokens": _named(sheet, options.unique_tokens, "--unique-tokens")}
    if law == "task":
        return {"error": _errors(sheet, options)}
    if law == "mixture":
        weights = _weights(sheet)
        columns = {WEIGHT_PREFIX + name: values for name, values in weights.items()}
        for prefix in SET_LOSS_PREFIXES:
            names = [prefix + name for name in weights]
            if all(map(sheet.has, names)):
                return columns | {name: np.array(sheet.numbers(name)) for name in names}
        return columns
    return {}


def is_optional(name: str) -> bool:
    """Whether a run without this column's value still counts, as for the law of the loss."""
    return name == "error" or name.startswith(SET_LOSS_PREFIXES)


def read_candidates(path: Path, names: list[str]) -> Float[np.ndarray, "mixtures sets"]:
    """Returns the weights of every row of a table, in the order of `names`."""
    sheet = Sheet.read(path, WEIGHT_PREFIX + names[0])
    require(bool(sheet.rows), f"{path} has a header and no rows. Add a row for each mixture.")
    weights = {column_key(name): values for name, values in _weights(sheet).items()}
    require(
        weights.keys() == set(map(column_key, names)),
        f"{path} must have the same weights as the runs: "
        f"{', '.join(WEIGHT_PREFIX + name for name in names)}. Write 0 for a set that is absent.",
    )
    candidates = np.array([weights[column_key(name)] for name in names]).T
    for line, row in zip(sheet.rows, candidates, strict=True):
        require(np.isfinite(row).all(), f"{path}, line {line} lacks a weight. Write 0 for none.")
    return candidates


def positive(sheet: Sheet, name: str) -> Values:
    """Returns a column whose numbers must all be above 0, or missing."""
    values = sheet.numbers(name)
    for line, value in zip(sheet.rows, values, strict=True):
        require(
            math.isnan(value) or 1e-30 < value < 1e60,
            f"{sheet.path}, line {line}, column {name!r}: a power law needs a number above 0, "
            f"not {value:g}. Correct it, or leave it out with --where '{name}>0'.",
        )
    return np.array(values)


def _named(sheet: Sheet, name: str, flag: str) -> Values:
    require(
        sheet.has(name),
        f"{sheet.path} has no column {name!r}. Name it with {flag}. "
        f"It has: {', '.join(sheet.columns)}.",
    )
    return positive(sheet, name)


def _errors(sheet: Sheet, options: FitOptions) -> Values:
    name = options.accuracy or options.error
    scores = [column for column in sheet.columns if re.search("err|acc", column.lower())]
    cure = f"It has: {', '.join(scores)}." if scores else "`eval` scores a sweep's points."
    require(
        sheet.has(name),
        f"{sheet.path} has no column {name!r}. Name one with --error or --accuracy. {cure}",
    )
    shares = np.array(sheet.numbers(name))
    for line, share in zip(sheet.rows, shares, strict=True):
        require(
            not (share < 0 or share > 1),
            f"{sheet.path}, line {line}, column {name!r}: a share of the answers is from 0 to 1, "
            f"not {share:g}. Divide a percentage by 100.",
        )
    return 1 - shares if options.accuracy else shares


def _weights(sheet: Sheet) -> dict[str, Values]:
    """Returns each set's weights, scaled so that a row's add up to 1."""
    columns = [name for name in sheet.columns if name.lower().startswith(WEIGHT_PREFIX)]
    require(
        len(columns) > 1,
        f"{sheet.path} needs a column {WEIGHT_PREFIX}NAME for each data set, and has "
        f"{len(columns)}. It has: {', '.join(sheet.columns)}.",
    )
    weights = np.array([sheet.numbers(name) for name in columns])
    totals = weights.sum(0)
    for line, row, total in zip(sheet.rows, weights.T, totals, strict=True):
        require(
            not ((row < 0).any() or total == 0 or total == math.inf),
            f"{sheet.path}, line {line}: weights must be 0 or more, and not all 0. Correct them.",
        )
    if count := (abs(totals - 1) > ROUNDED_SUM).sum():
        say_once(f"Note: in {count} rows of {sheet.path}, the weights were scaled to add up to 1.")
    names = [name[len(WEIGHT_PREFIX) :] for name in columns]
    return dict(zip(names, weights / totals, strict=True))

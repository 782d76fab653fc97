"""Does a variant help? Differences from the baseline, paired by seed, and compute multipliers."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.special import stdtrit

from nanochat_jax.scaling.fit.bootstrap import CONFIDENCE, Values
from nanochat_jax.scaling.fit.isoflop import by_budget
from nanochat_jax.scaling.fit.table import Row, Table, column


def compare(table: Table, baseline: str, loss: str) -> dict[str, Any]:
    has_bpb = loss == "loss" and not np.isnan(column(table.rows, "bpb")).any()
    rows = [replace(row, loss=row.bpb) for row in table.rows] if has_bpb else table.rows
    base = [row for row in rows if row.variant == baseline]
    variants = []
    for name in table.variants:
        if name != baseline:
            own = [row for row in rows if row.variant == name]
            found = _difference(base, own)
            if {row.val_bytes for row in own if row.val_bytes > 0} - {base[0].val_bytes}:
                found["verdict"] = "validated on other text"
            if table.diverged[name]:
                found["verdict"] = f"diverged in {table.diverged[name]} of its runs"
            variants.append({"variant": name, **found, "multiplier": _multiplier(base, own)})
    return {
        "unit": "bits per byte" if has_bpb else loss,
        "baseline": baseline,
        "baseline_mean": float(column(base, "loss").mean()),
        "variants": variants,
    }


def mean_and_interval(values: Values) -> tuple[float, list[float] | None]:
    """Student's interval: a bootstrap of three seeds would be far too narrow."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return mean, None
    error = np.std(values, ddof=1) / math.sqrt(len(values))
    reach = float(stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2) * error)
    return mean, [mean - reach, mean + reach]


def _difference(base: list[Row], own: list[Row]) -> dict[str, Any]:
    """One difference for each seed: its mean over the settings that both variants finished."""
    counterparts = defaultdict(list)
    for row in base:
        counterparts[row.setting, row.seed].append(row.loss)
    by_seed = defaultdict(list)
    for row in own:
        if losses := counterparts.get((row.setting, row.seed)):
            by_seed[row.seed].append(row.loss - np.mean(losses))
    differences = [float(np.mean(values)) for values in by_seed.values()]
    mean, ends = mean_and_interval(np.array(differences)) if differences else (None, None)
    if ends is None and len({row.setting for row in base + own}) == 1 and len(own) > 1 < len(base):
        # The seeds don't pair up, so Welch's interval takes the runs as two samples.
        ours, theirs = column(own, "loss"), column(base, "loss")
        differences = (ours - theirs.mean()).tolist()
        mean, ends = float(np.mean(differences)), _welch(ours, theirs)
    if ends is None:
        verdict = "one seed can't tell" if differences else "no run to pair with the baseline's"
    else:
        verdict = "better" if ends[1] < 0 else "worse" if ends[0] > 0 else "within seed noise"
    return {"difference": mean, "interval": ends, "by_seed": differences, "verdict": verdict}


def _welch(first: Values, second: Values) -> list[float]:
    freedoms = np.array([len(first) - 1, len(second) - 1])
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in (first, second)]) + 1e-30
    freedom = variances.sum() ** 2 / np.sum(variances**2 / freedoms)
    reach = stdtrit(freedom, (1 + CONFIDENCE) / 2) * math.sqrt(variances.sum())
    return [float(first.mean() - second.mean() + side * reach) for side in (-1, 1)]


def _multiplier(base: list[Row], own: list[Row]) -> dict[str, Any] | None:
    """How many times the variant's compute the baseline needs to reach the variant's loss."""
    logs, is_extrapolated = [], False
    for seed in dict.fromkeys(row.seed for row in own):
        theirs, ours = (_best([row for row in rows if row.seed == seed]) for rows in (base, own))
        if len(theirs) < 2:
            continue
        needed = make_interp_spline(-theirs[:, 1], theirs[:, 0], k=1)(-ours[:, 1])
        is_inside = (theirs[0, 0] <= needed) & (needed <= theirs[-1, 0])
        is_extrapolated |= not is_inside.any()
        logs.append(np.mean((needed - ours[:, 0])[is_inside | ~is_inside.any()]))
    if not logs:
        return None
    mean, ends = mean_and_interval(np.array(logs))
    value, *limits = np.exp(np.clip([mean, *(ends or [])], -99, 99)).tolist()
    return {"value": value, "interval": limits or None, "extrapolated": is_extrapolated}


def _best(rows: list[Row]) -> Values:
    """The log FLOPs and log loss of each budget's best run, if it beats all cheaper ones."""
    groups = by_budget(rows).values() if rows else []
    best = [min(group, key=lambda row: row.loss) for group in groups]
    records = [r for i, r in enumerate(best) if all(r.loss < other.loss for other in best[:i])]
    return np.log([(row.flops, row.loss) for row in records])

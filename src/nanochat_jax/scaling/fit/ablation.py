"""Tells whether each variant helps, by comparing its runs with the baseline's.

The difference in loss is paired by seed, as in a paired t-test. Where the runs span several
budgets, a compute multiplier also says how much compute the variant saves.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.interpolate import make_interp_spline
from scipy.special import stdtrit

from nanochat_jax.scaling.fit.bootstrap import CONFIDENCE, Values
from nanochat_jax.scaling.fit.isoflop import by_budget
from nanochat_jax.scaling.fit.table import Row, Table, column


def compare(table: Table, baseline: str, loss_column: str) -> dict[str, Any]:
    """Compares every other variant with `baseline`, in bits per byte if all the runs have that."""
    has_bpb = loss_column == "loss" and not np.isnan(column(table.rows, "bpb")).any()
    rows = [replace(row, loss=row.bpb) for row in table.rows] if has_bpb else table.rows
    baseline_rows = [row for row in rows if row.variant == baseline]
    variants = []
    for name in table.variants:
        if name == baseline:
            continue
        variant_rows = [row for row in rows if row.variant == name]
        difference = _difference(baseline_rows, variant_rows)
        val_bytes = {row.val_bytes for row in variant_rows if row.val_bytes > 0}
        if val_bytes - {baseline_rows[0].val_bytes}:
            difference["verdict"] = "validated on other text"
        if table.diverged[name]:
            difference["verdict"] = f"diverged in {table.diverged[name]} of its runs"
        multiplier = _compute_multiplier(baseline_rows, variant_rows)
        variants.append({"variant": name, **difference, "multiplier": multiplier})
    return {
        "unit": "bits per byte" if has_bpb else loss_column,
        "baseline": baseline,
        "baseline_mean": float(column(baseline_rows, "loss").mean()),
        "variants": variants,
    }


def mean_and_interval(
    values: Values, confidence: float = CONFIDENCE
) -> tuple[float, list[float] | None]:
    """Returns the mean and Student's t interval. A bootstrap of three seeds would be too narrow."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return mean, None
    standard_error = np.std(values, ddof=1) / math.sqrt(len(values))
    margin = float(stdtrit(len(values) - 1, (1 + confidence) / 2) * standard_error)
    return mean, [mean - margin, mean + margin]


def _difference(baseline: list[Row], variant: list[Row]) -> dict[str, Any]:
    """Returns how far the variant's loss is above the baseline's, with a verdict."""
    differences = _paired_differences(baseline, variant)
    mean, ends = None, None
    if differences:
        mean, ends = mean_and_interval(np.array(differences))

    has_one_setting = len({row.setting for row in baseline + variant}) == 1
    if ends is None and has_one_setting and len(variant) > 1 and len(baseline) > 1:
        # The seeds don't pair up, so Welch's interval takes the runs as two samples.
        variant_losses, baseline_losses = column(variant, "loss"), column(baseline, "loss")
        differences = (variant_losses - baseline_losses.mean()).tolist()
        mean = float(np.mean(differences))
        ends = _welch_interval(variant_losses, baseline_losses)

    if not differences:
        verdict = "no run to pair with the baseline's"
    elif ends is None:
        verdict = "one seed can't tell"
    elif ends[1] < 0:
        verdict = "better"
    elif ends[0] > 0:
        verdict = "worse"
    else:
        verdict = "within seed noise"
    return {"difference": mean, "interval": ends, "by_seed": differences, "verdict": verdict}


def _paired_differences(baseline: list[Row], variant: list[Row]) -> list[float]:
    """Returns one difference for each seed: its mean over the settings that both finished."""
    baseline_losses = defaultdict(list)
    for row in baseline:
        baseline_losses[row.setting, row.seed].append(row.loss)
    by_seed = defaultdict(list)
    for row in variant:
        if losses := baseline_losses.get((row.setting, row.seed)):
            by_seed[row.seed].append(row.loss - np.mean(losses))
    return [float(np.mean(differences)) for differences in by_seed.values()]


def _welch_interval(first: Values, second: Values) -> list[float]:
    """Returns the interval of the difference between the means of two independent samples."""
    freedoms = np.array([len(first) - 1, len(second) - 1])
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in (first, second)]) + 1e-30
    freedom = variances.sum() ** 2 / np.sum(variances**2 / freedoms)
    margin = stdtrit(freedom, (1 + CONFIDENCE) / 2) * math.sqrt(variances.sum())
    difference = first.mean() - second.mean()
    return [float(difference - margin), float(difference + margin)]


def _compute_multiplier(baseline: list[Row], variant: list[Row]) -> dict[str, Any] | None:
    """Returns how many times the variant's compute the baseline needs to reach the same loss."""
    log_ratios = []
    is_extrapolated = False
    for seed in dict.fromkeys(row.seed for row in variant):
        baseline_front = _pareto_front([row for row in baseline if row.seed == seed])
        if len(baseline_front) < 2:
            continue
        variant_front = _pareto_front([row for row in variant if row.seed == seed])
        baseline_flops, baseline_losses = baseline_front.T
        variant_flops, variant_losses = variant_front.T
        # The losses are negated because a spline's x must rise.
        flops_needed = make_interp_spline(-baseline_losses, baseline_flops, k=1)(-variant_losses)
        gaps = flops_needed - variant_flops
        is_inside = (baseline_flops[0] <= flops_needed) & (flops_needed <= baseline_flops[-1])
        if is_inside.any():
            gaps = gaps[is_inside]
        else:
            is_extrapolated = True
        log_ratios.append(np.mean(gaps))
    if not log_ratios:
        return None
    mean, ends = mean_and_interval(np.array(log_ratios))
    value, *limits = np.exp(np.clip([mean, *(ends or [])], -99, 99)).tolist()
    return {"value": value, "interval": limits or None, "extrapolated": is_extrapolated}


def _pareto_front(rows: list[Row]) -> Float[np.ndarray, "budgets 2"]:
    """Returns the log FLOPs and log loss of each budget's best run, if it beats cheaper ones."""
    front: list[Row] = []
    if rows:
        for group in by_budget(rows).values():
            best = min(group, key=lambda row: row.loss)
            if not front or best.loss < front[-1].loss:
                front.append(best)
    return np.log([(row.flops, row.loss) for row in front])

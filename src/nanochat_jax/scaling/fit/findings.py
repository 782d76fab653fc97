"""All that a fit has found, and what the runs' sizes and horizons allow it to find."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nanochat_jax.config.commands import FitOptions
from nanochat_jax.scaling.fit import isoflop
from nanochat_jax.scaling.fit.bootstrap import Frontier, group_close
from nanochat_jax.scaling.fit.envelope import Envelope
from nanochat_jax.scaling.fit.forecast import Forecast
from nanochat_jax.scaling.fit.hyperparameters import (
    Hyperparameters,
)
from nanochat_jax.scaling.fit.mixture import MixtureLaw
from nanochat_jax.scaling.fit.parametric import (
    Law,
)
from nanochat_jax.scaling.fit.repeats import RepeatsLaw
from nanochat_jax.scaling.fit.table import Row, Table, column
from nanochat_jax.scaling.fit.task import TaskLaw

# Sizes or horizons this close count as one, since horizons are rounded to whole batches.
SAME_LEVEL = 0.05
COLLINEAR = 0.999  # the correlation of log N and log D above which they can't be told apart
BEYOND_LARGEST = 3  # by default, laws are extrapolated to this many times the largest run


@dataclass
class Analysis:
    """All that was fitted. What the runs can't support stays None or empty."""

    table: Table
    options: FitOptions
    rows: list[Row]  # the baseline's
    variables: tuple[str, ...] = ()  # those of "params" and "tokens" that vary
    law: Law | None = None  # the loss against those variables
    compute_law: Law | None = None  # the best loss against FLOPs
    profiles: list[isoflop.Profile] = field(default_factory=list)
    envelope: Envelope | None = None
    frontiers: dict[str, Frontier] = field(default_factory=dict)  # by approach
    held_out: list[tuple[Row, float]] = field(default_factory=list)  # with the loss predicted
    # The frontiers again, for each column that counts N.
    conventions: dict[str, dict[str, Frontier]] = field(default_factory=dict)
    ablation: dict[str, Any] | None = None
    forecast: Forecast | None = None
    # The one of these that --law names.
    hyperparameters: Hyperparameters | None = None
    mixture: MixtureLaw | None = None
    repeats: RepeatsLaw | None = None
    task: TaskLaw | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def bracketed(self) -> list[isoflop.Profile]:
        """The IsoFLOP curves that have runs on both sides of their minimum."""
        return [profile for profile in self.profiles if not profile.edge]

    @property
    def is_line(self) -> bool:
        """Whether the runs lie along one line, so that N's effect can't be told from D's."""
        return len(self.variables) < 2 or abs(correlation(self.rows)) > COLLINEAR

    @property
    def budget(self) -> float:
        """The FLOPs of the run to plan for."""
        largest = max(row.budget if row.budget > 0 else row.flops for row in self.rows)
        return self.options.optimal or float(BEYOND_LARGEST * largest)

    @property
    def size_and_horizon(self) -> tuple[float, float]:
        """The N and D to recommend settings for: as asked, as forecast, or the largest run's."""
        if self.options.predict:
            return self.options.predict
        largest = max(self.rows, key=lambda row: row.flops)
        run = self.forecast.target if self.forecast else largest
        return run.params, run.tokens


def count_levels(rows: list[Row], name: str) -> int:
    """Counts the clearly different values that one variable takes."""
    return int(group_close(column(rows, name), SAME_LEVEL).max()) + 1


def count_distinct(rows: list[Row], variables: tuple[str, ...]) -> int:
    """Counts the runs, taking those that differ in none of `variables` as one."""
    return len({tuple(getattr(row, name) for name in variables) for row in rows})


def correlation(rows: list[Row]) -> float:
    """Returns the correlation of log N and log D."""
    return float(np.corrcoef(np.log([column(rows, "params"), column(rows, "tokens")]))[0, 1])

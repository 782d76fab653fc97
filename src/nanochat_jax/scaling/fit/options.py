"""The options of `fit` and `report`. Field docstrings become the help of the flags."""

import math
from dataclasses import dataclass
from typing import Literal

from nanochat_jax.errors import require
from nanochat_jax.scaling.fit.bootstrap import FEWEST_DRAWS


@dataclass(frozen=True)
class FitOptions:
    params: str | None = None
    """The column of N. None: params. A sweep also has params_all and params_layers."""
    tokens: str | None = None
    """The column of D. None: tokens, or without that, FLOPs / 6N."""
    flops: str | None = None
    """The column of training FLOPs. None: flops, or without that, 6ND."""
    loss: str = "loss"
    """The column of the loss."""
    other_counts: tuple[str, ...] = ()
    """Columns that count N in other ways. The exponent is shown for each."""
    run: str | None = None
    """A column that names the run, where the rows are points along training curves."""
    where: tuple[str, ...] = ()
    """Keep the rows that meet all of these, such as 'experiment=tuned' 'loss<3.4'."""
    drop_highest: int = 0
    """Leave out this many runs with the highest loss."""
    budgets: tuple[float, ...] = ()
    """The FLOPs of the IsoFLOP curves, for runs that are only within 15% of them."""
    baseline: str | None = None
    """The variant to compare the others with, and to fit laws to. None: the first."""
    tied: bool = False
    """Fit one exponent for both N and D."""
    minima: Literal["akima", "parabola"] = "akima"
    """The curve through each budget's points, in log-log."""
    predict: tuple[float, float] | None = None
    """N and D to predict the loss for."""
    optimal: float | None = None
    """A budget in FLOPs to find the best N and D for. None: 3 times the largest."""
    bootstrap: int = 1000
    """The bootstrap's draws behind each interval. 0: no intervals."""

    def __post_init__(self) -> None:
        amounts = {
            "predict": self.predict or (),
            "optimal": () if self.optimal is None else (self.optimal,),
            "budgets": self.budgets or (),
        }
        for flag, values in amounts.items():
            is_positive = all(0 < value < math.inf for value in values)
            require(is_positive, f"--{flag} takes numbers above 0.")
        require(self.drop_highest >= 0, "--drop-highest must be 0 or more.")
        require(
            self.bootstrap == 0 or FEWEST_DRAWS <= self.bootstrap <= 100_000,
            f"--bootstrap must be 0, or from {FEWEST_DRAWS} to 100,000.",
        )

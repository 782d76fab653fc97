"""The learning-rate schedule, and with it those of Muon's momentum and weight decay.

The learning rate warms up linearly, stays level, and then decays linearly: warmup-stable-decay.
Or it follows half a cosine after the warmup, or an experiment's own `schedule`.
`recipe.py` chooses the numbers for each stage, and `optim.py` has the base learning rates.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from nanochat_jax.config import ModelConfig, OptimizerName
from nanochat_jax.errors import require
from nanochat_jax.files.usercode import blamed_on
from nanochat_jax.model import experiments
from nanochat_jax.runs.folder import Run

SCALAR_GROUPS = ("resid_scales", "x0_scales", "smear_backout")
OPEN_ENDED = ("wsd", "constant")  # the shapes in which only the decay knows the run's length


@dataclass(frozen=True)
class Schedule:
    """Everything that steers the optimizer, with nothing left to derive.

    A run stores it in run.json, under "recipe". A step's number here is the count of steps that
    came before it, so the first is 0.
    """

    rule: str  # which of the recipe's rules derived it
    optimizer: OptimizerName
    steps: int
    batch_tokens: int
    lr_scale: float  # for the record: `rates` already includes it
    rates: dict[str, float]  # the peak learning rate of each group of weights
    weight_decay: float  # of the layers' matrices, at the first step
    warmup_steps: int
    decay_steps: int
    final_lr: float  # as a share of the peak
    momentum_warmup_steps: int
    peak_momentum: float
    final_momentum: float
    first_momentum: float = 0.85
    # Whether the model's learned scalars sit out the first step. A fresh model's output doesn't
    # depend on most of them, so their first gradient is only rounding. Adam would scale that up
    # to a full update, which would differ from device to device.
    scalars_wait: bool = False
    shape: str = "linear"  # as --train.schedule names it, or "own" for an experiment's
    clip: float = 0.0
    own_groups: list[str] = field(default_factory=list)  # that an experiment's optimizer trains
    # In a cooldown or an extension, the parent's steps. The other counts then include them.
    steps_before: int = 0
    own: Callable[[float], float] | None = field(default=None, compare=False)  # never stored

    @classmethod
    def of(cls, run: Run) -> Self:
        """The schedule that a run began with. Later changes to the recipe can't bend it."""
        schedule = cls(**run.description["recipe"])
        return (
            replace(schedule, own=own_schedule(run.model)) if schedule.shape == "own" else schedule
        )

    def stored(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "own"}

    @property
    def last_steady_step(self) -> int:
        """How many of the run's own steps come before the decay."""
        return self.steps - self.decay_steps

    def at(self, step: int) -> dict[str, Any]:
        """The optimizer's hyperparameters for one step."""
        multiplier = self.lr_multiplier(step)
        rates = {group: rate * multiplier for group, rate in self.rates.items()}
        if self.scalars_wait and self.steps_before + step == 0:
            rates |= dict.fromkeys(SCALAR_GROUPS, 0.0)
        hyperparameters = {
            "rates": rates,
            "momentum": self.momentum(step),
            "weight_decay": self.decay_of_weights(step),
            "may_update": True,  # unless the step before wasn't finite (dispatch.py)
        }
        return hyperparameters | {"clip": self.clip} if self.clip else hyperparameters

    def lr_multiplier(self, step: int) -> float:
        """The learning rate as a share of its peak."""
        if self.own:
            return self.own(step / self.steps)
        if self.steps_before + step < self.warmup_steps:
            return (self.steps_before + step + 1) / self.warmup_steps
        if self.shape == "cosine":
            progress = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
            return _interpolate(self.final_lr, 1.0, (1 + math.cos(math.pi * progress)) / 2)
        return _interpolate(1.0, self.final_lr, self._decay_progress(step))

    def momentum(self, step: int) -> float:
        is_open_ended = self.shape in OPEN_ENDED  # its decay may cut this warmup short
        warm_steps = self.steps_before + (
            min(step, self.last_steady_step) if is_open_ended else step
        )
        momentum = self.peak_momentum
        if warm_steps < self.momentum_warmup_steps:
            progress = warm_steps / self.momentum_warmup_steps
            momentum = _interpolate(self.first_momentum, self.peak_momentum, progress)
            if not is_open_ended:
                return momentum
        return _interpolate(momentum, self.final_momentum, self._decay_progress(step))

    def decay_of_weights(self, step: int) -> float:
        """It falls to 0 along half a cosine, unless nothing may depend on the run's length."""
        if self.shape in OPEN_ENDED:
            return self.weight_decay
        angle = math.pi * (self.steps_before + step) / (self.steps_before + self.steps)
        return self.weight_decay * (1 + math.cos(angle)) / 2

    def _decay_progress(self, step: int) -> float:
        """0 until the decay starts, and then rising to 1 at the end of the run."""
        return max(0, step - self.last_steady_step) / max(1, self.decay_steps)


def own_schedule(model: ModelConfig) -> Callable[[float], float] | None:
    """Returns the experiment's `schedule` as a function of the progress, if it has one."""
    experiment = experiments.find(model)
    if not (experiment and experiment.schedule):
        return None
    path, schedule, options = experiment.path, experiment.schedule, experiments.options_of(model)

    def multiplier(progress: float) -> float:
        with blamed_on(path):
            value = float(schedule(progress, options))
        require(
            0 <= value < math.inf,
            f"{path}: `schedule` gave {value} at {progress:.4g}. It must be 0 or more.",
        )
        return value

    return multiplier


def _interpolate(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress

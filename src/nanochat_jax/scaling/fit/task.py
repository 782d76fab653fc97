"""Forecasts a task's score in two steps: from N and D to a loss, and from that loss to the error.

The first step is forecast.py's. The second is here. Its loss may be the validation loss (Gadre et
al. 2024), or the bits per byte of the task's right answers (Bhagia et al. 2024).
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import expit

from nanochat_jax.scaling.fit.backtest import Evidence, Predictor, Verdict, contest
from nanochat_jax.scaling.fit.bootstrap import Samples, Values, interval
from nanochat_jax.scaling.fit.cells import Section, written
from nanochat_jax.scaling.fit.regression import Unknown, regress

LEAST_DRIFT = 0.1  # of the error, for each unit of log loss: a skill may set in at any size
DISAGREEMENT = 0.03
CLEAR_TREND = 3  # the t-statistic from which the error follows the loss

# In the fit, the loss is counted from the lowest, in units of the runs' span.
CHANCE = Unknown(0, 1.5, starts=(0.75,))
STEEPNESS = Unknown(0.01, 50, starts=(1, 4))
MIDDLE = Unknown(-20, 2, starts=(-1, 0.3))

Array = Float[np.ndarray, "samples points"]


class Form(NamedTuple):
    formula: str
    unknowns: tuple[Unknown, ...]
    error: Callable[..., Array]  # of the scaled loss, and then of the unknowns


# Without a back-test, the first that can be fitted is taken.
FORMS = {
    "exponential": Form(
        "ε − k·exp(−γL)",
        (CHANCE, Unknown(0, 2, starts=(0.2,)), STEEPNESS),
        lambda x, chance, gain, rate: chance - gain * np.exp(np.minimum(-rate * x, 50)),
    ),
    "sigmoid": Form(
        "ε·σ(γ(L − L₀))",
        (CHANCE, STEEPNESS, MIDDLE),
        lambda x, chance, rate, middle: chance * expit(rate * (x - middle)),
    ),
    "sigmoid with a floor": Form(
        "f + (ε − f)·σ(γ(L − L₀))",
        (CHANCE, STEEPNESS, MIDDLE, Unknown(0, 1, starts=(0.1,))),
        lambda x, chance, rate, middle, low: low + (chance - low) * expit(rate * (x - middle)),
    ),
}


@dataclass(frozen=True)
class TaskLaw:
    losses: Values
    errors: Values
    loss: Samples  # the target's
    verdict: Verdict
    warnings: list[str]

    @property
    def error(self) -> Samples:
        return np.clip(self.verdict.samples, 0, 1)

    def result(self) -> dict[str, Any]:
        rivals = [
            {"form": rival.name, "error": rival.estimate, "miss": rival.drift}
            for rival in self.verdict.rivals
        ]
        return {
            "loss": float(self.loss[0]),
            "error": float(self.error[0]),
            "accuracy": float(1 - self.error[0]),
            "intervals": {"error": interval(self.error), "accuracy": interval(1 - self.error)},
            "form": self.verdict.winner.name,
            "rivals": rivals,
        }

    def sections(self) -> list[Section]:
        table = [["form", "error =", "error", "back-test", ""]]
        for rival in self.verdict.rivals:
            miss = f"{rival.drift / 10:.4f}" if rival.drift else "–"
            mark = "chosen" if rival is self.verdict.winner else ""
            table.append(
                [rival.name, FORMS[rival.name].formula, f"{rival.estimate:.4f}", miss, mark]
            )
        error, accuracy = written(self.error, ".3f"), written(1 - self.error, ".3f")
        title = f"Task: error {error}, or accuracy {accuracy}"
        text = (
            f"That is at a loss of {written(self.loss, '.4f')}. The back-test hides the runs with "
            "the lowest loss, and gives the miss for each 10% of loss."
        )
        return [Section("task", title, text, table)]


def fit_task(losses: Values, errors: Values, loss: Samples, draws: int) -> TaskLaw | None:
    """Fits the error against the loss, and carries the target's `loss` and its draws through."""
    runs = Evidence(losses[None, None], errors, -np.log(losses), np.ones(len(losses)))
    fitters = {name: functools.partial(_fit, form, losses, errors) for name, form in FORMS.items()}
    distance = max(0, math.log(losses.min() / loss[0]))
    verdict = contest(fitters, runs, loss[None, :, None], distance, LEAST_DRIFT, draws)
    if not verdict:
        return None

    warnings = []
    correlation = np.corrcoef(losses, errors)[0, 1] if np.ptp(errors) else 0
    if correlation * math.sqrt(len(losses) - 2) < CLEAR_TREND * math.sqrt(
        1 - min(1, correlation**2)
    ):
        warnings.append(
            "The error doesn't yet fall with the loss, so these runs can't tell when it will. "
            "Forecast the bits per byte of the right answers instead, or add larger runs."
        )
    if distance and not verdict.winner.drift:
        warnings.append("The runs are too few to back-test the step from the loss to the error.")
    if verdict.disagreement > DISAGREEMENT:
        estimates = [rival.estimate for rival in verdict.contenders]
        warnings.append(
            f"The forms disagree: those that these runs can't tell apart give errors from "
            f"{min(estimates):.3f} to {max(estimates):.3f}."
        )
    return TaskLaw(losses, errors, loss, verdict, warnings)


def _fit(
    form: Form, losses: Values, errors: Values, visible: Bool[np.ndarray, "points"], draws: int
) -> Predictor | None:
    losses, errors = losses[visible], errors[visible]
    if len(set(losses)) <= len(form.unknowns):
        return None

    def error(at: Array, thetas: Float[np.ndarray, "samples unknowns"]) -> Array:
        return form.error((at - losses.min()) / np.ptp(losses), *thetas.T[..., None])

    fit = regress(functools.partial(error, losses[None]), errors, form.unknowns, draws, math.inf)
    return lambda inputs: np.clip(error(inputs[0], fit.thetas), 0, 1)

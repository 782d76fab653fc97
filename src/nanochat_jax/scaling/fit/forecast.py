"""One forecast of a large run's loss: that of the form which the back-test favours.

forms.py has the rivals, and backtest.py the contest and the interval.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from nanochat_jax.scaling.fit import forms
from nanochat_jax.scaling.fit.backtest import Evidence, Fitter, Inputs, Predictor, Verdict, contest
from nanochat_jax.scaling.fit.bootstrap import PowerLaw, Samples, Values, interval
from nanochat_jax.scaling.fit.cells import Section, short, written
from nanochat_jax.scaling.fit.forms import Form, Runs
from nanochat_jax.scaling.fit.isoflop import FEWEST_MINIMA, Profile
from nanochat_jax.scaling.fit.table import Row, column

DECADE = math.log(10)
SIZING_FORMS = ("additive", "coupled", "minima")  # whose best size may grow at any rate
DISAGREEMENT = 0.02  # between forms that back-test alike, as a share of the loss
LEAST_DRIFT, BAD_DRIFT = 0.0075, 0.02  # misses for each tenfold of compute
FURTHEST = 1.5  # the distance that runs can support, in multiples of their own span
OTHER_SHAPE = math.log(3)  # beyond the runs' tokens per parameter
SHAPE_ERROR = 0.01  # for each square of that log, where the runs lie along one line


class Target(NamedTuple):
    """The run to forecast."""

    params: float
    tokens: float
    flops: float


@dataclass(frozen=True)
class Forecast:
    target: Target
    loss: Samples
    verdict: Verdict
    formulas: dict[str, str]  # by form
    runs: Evidence
    warnings: list[str]

    @property
    def reach(self) -> float:
        """The target's compute over the largest run's."""
        return self.target.flops / 10 ** self.runs.scale.max()

    def result(self) -> dict[str, Any]:
        rivals = [
            {"form": rival.name, "loss": math.exp(rival.estimate), "miss": rival.drift}
            for rival in self.verdict.rivals
        ]
        return self.target._asdict() | {
            "loss": float(self.loss[0]),
            "interval": interval(self.loss),
            "form": self.verdict.winner.name,
            "reach": self.reach,
            "rivals": rivals,
            "warnings": self.warnings,
        }

    def section(self) -> Section:
        table = [["form", "L =", "loss", "back-test", ""]]
        for rival in self.verdict.rivals:
            miss = f"{rival.drift:.2%}" if rival.drift else "–"
            mark = "chosen" if rival is self.verdict.winner else ""
            loss = f"{math.exp(rival.estimate):.4f}"
            table.append([rival.name, self.formulas[rival.name], loss, miss, mark])
        params, tokens, flops = self.target
        title = (
            f"Forecast: loss {written(self.loss, '.4f')} for {short(params)} parameters "
            f"and {short(tokens)} tokens"
        )
        sentences = [f"That is {flops:.3g} FLOPs, or {self.reach:,.3g} times the largest run."]
        if self.verdict.winner.drift:
            sentences.append(
                "The back-test gives the miss on hidden runs, for each tenfold of compute."
            )
        sentences.append("This is the loss to go by: only its interval allows for a wrong form.")
        text = "\n  ".join(sentences)
        return Section("forecast", title, text, table)


class Forecaster:
    """Forecasts from some runs, and from the `minima` of their IsoFLOP curves if they have any.

    `varying` names those of "params" and "tokens" that differ between the runs. With `is_line`,
    the two can't be told apart, and the loss is a law of compute alone.
    """

    def __init__(
        self, rows: list[Row], minima: list[Profile], varying: tuple[str, ...], is_line: bool
    ) -> None:
        self._runs = Runs(*np.log([column(rows, n) for n in ("params", "tokens", "flops", "loss")]))
        self._minima, self._varying, self._is_line = minima, varying, is_line
        self._forms = (
            forms.curves(forms.STEEPEST / len(varying)) if is_line else dict(forms.SURFACES)
        )
        if not is_line and len(minima) >= FEWEST_MINIMA:
            for name, form in forms.curves(forms.STEEPEST / 2).items():
                self._forms[name.replace("compute", "minima")] = form

    def at(self, params: float, tokens: float) -> Target:
        """Returns the run of this size. What is the same in all the runs stays so."""
        if "params" not in self._varying:
            params = math.exp(self._runs.params.mean())
        if "tokens" not in self._varying:
            tokens = math.exp(self._runs.tokens.mean())
        return Target(params, tokens, tokens * float(self._cost(params)[0]))

    def best_for(self, flops: float) -> Target | None:
        """Returns the compute-optimal run, or on a line, the one that continues it."""
        runs = self._runs
        if self._is_line:
            size = PowerLaw.through(np.exp(runs.flops), np.exp(runs.params)[None])(flops)[0]
        else:
            growth = max(0, math.log(flops) - runs.flops.max())
            shrinkage = min(0, math.log(flops) - runs.flops.min())
            sizes = np.linspace(runs.params.min() + shrinkage, runs.params.max() + growth, 1000)
            tokens = math.log(flops) - np.log(self._cost(np.exp(sizes)))
            inputs = np.array([sizes, tokens, np.full_like(sizes, math.log(flops))])[:, None]
            for names in (SIZING_FORMS, ("tied",)):
                fits = [self._fit(name, None, np.ones(len(runs.flops), bool), 0) for name in names]
                if best := [sizes[predict(inputs).argmin()] for predict in fits if predict]:
                    break
            else:
                return None
            size = math.exp(np.median(best))
        return Target(float(size), flops / float(self._cost(size)[0]), flops)

    def within(self, target: Target, most_tokens: float) -> Target:
        """Returns a run of the same compute with at most so many tokens, and so a larger model."""
        cost = self._cost
        if target.tokens <= most_tokens or cost.exponent[0] <= 0:
            return target
        log_size = (math.log(target.flops / most_tokens) - cost.log_scale[0]) / cost.exponent[0]
        return Target(math.exp(log_size), most_tokens, target.flops)

    def forecast(self, target: Target, draws: int) -> Forecast | None:
        """Returns None if the runs are too few for every form."""
        runs, log_ratio = self._runs, math.log(target.tokens / target.params)
        alike = np.ones(len(runs.flops)) if self._is_line else forms.likeness(runs, log_ratio)
        evidence = Evidence(np.array(runs[:3])[:, None], runs.losses, runs.flops / DECADE, alike)
        fitters: dict[str, Fitter] = {
            name: functools.partial(self._fit, name, log_ratio) for name in self._forms
        }
        inputs: Inputs = np.log(target)[:, None, None]
        distance = self._distance(target)
        verdict = contest(fitters, evidence, inputs, distance, LEAST_DRIFT, draws)
        if not verdict:
            return None

        log_loss = verdict.samples.copy()
        warnings = distance_warnings(verdict, distance, float(np.ptp(evidence.scale)))
        if (gap := self._shape_gap(target)) > OTHER_SHAPE:
            warnings.append(
                f"The forecast is for {short(target.tokens / target.params)} tokens per parameter, "
                "which is unlike any of the runs. Add some that are shaped like it."
            )
        if self._is_line:
            log_loss[1:] += SHAPE_ERROR * gap**2 * np.random.default_rng(2).standard_normal(draws)
        formulas = {name: form.formula for name, form in self._forms.items()}
        loss = np.exp(np.minimum(log_loss, 100))
        return Forecast(target, loss, verdict, formulas, evidence, warnings)

    @functools.cached_property
    def _cost(self) -> PowerLaw:
        """The FLOPs of a token against N, which are 6N if nothing else counts."""
        runs = self._runs
        if "params" not in self._varying:
            return PowerLaw(np.mean(runs.flops - runs.tokens)[None], np.zeros(1))
        return PowerLaw.through(np.exp(runs.params), np.exp(runs.flops - runs.tokens)[None])

    def _fit(
        self, name: str, log_ratio: float | None, visible: Bool[np.ndarray, "points"], draws: int
    ) -> Predictor | None:
        form: Form | None = self._forms.get(name)
        runs = Runs(*(values[visible] for values in self._runs))
        if not form or len(set(zip(runs.params, runs.tokens, strict=True))) <= len(form.unknowns):
            return None
        if self._is_line:
            return form.fit(runs, np.ones(len(runs.flops)), draws)
        if name not in forms.SURFACES:
            minima = [m for m in self._minima if math.log(m.flops) < runs.flops.max() + 0.1]
            # A back-test may pass a curve through every minimum. A forecast needs one to spare.
            if len(minima) < len(form.unknowns) + visible.all():
                return None
            return forms.fit_through_minima(form, minima, draws)
        weights = forms.nearness(runs)
        if log_ratio is not None:
            weights = np.maximum(weights, forms.likeness(runs, log_ratio))
        return form.fit(runs, weights, draws)

    def _distance(self, target: Target) -> float:
        """How far the target lies beyond the runs, in tenfolds of compute.

        Ten times the data alone is further out than ten times the compute, shared between N and D.
        """
        params, tokens, flops = map(beyond, np.log(target), self._runs)
        return flops if self._is_line else max(flops, math.sqrt(2) * math.hypot(params, tokens))

    def _shape_gap(self, target: Target) -> float:
        """How far the target's tokens per parameter lie from the runs', as a log."""
        runs, ratio = self._runs, math.log(target.tokens / target.params)
        ratios = runs.tokens - runs.params
        if self._is_line:
            line = np.polynomial.Polynomial.fit(runs.flops, ratios, 1)
            return abs(ratio - float(line(math.log(target.flops))))
        return max(0, ratio - ratios.max(), ratios.min() - ratio)


def beyond(value: float, logs: Values) -> float:
    """Returns by how many tenfolds a log lies outside the range of the others."""
    return max(0, value - logs.max(), logs.min() - value) / DECADE


def distance_warnings(verdict: Verdict, distance: float, span: float) -> list[str]:
    """Returns the reasons to doubt a forecast. `distance` and `span` are in tenfolds of compute."""
    warnings = []
    drift = verdict.winner.drift
    if distance and not drift:
        warnings.append("The runs are too few to back-test the forecast, so its form is unchecked.")
    if distance > FURTHEST * span:
        warnings.append(
            f"The runs can't support a forecast this far out: they span {10**span:,.3g} times in "
            f"compute, and it lies {10**distance:,.3g} times beyond them. Add larger runs."
        )
    if verdict.disagreement > DISAGREEMENT:
        losses = [math.exp(rival.estimate) for rival in verdict.contenders]
        warnings.append(
            f"The forms disagree: those that these runs can't tell apart forecast from "
            f"{min(losses):.4f} to {max(losses):.4f}. A larger run would settle it."
        )
    if drift and drift > BAD_DRIFT and distance:
        warnings.append(
            f"No form passes the back-test: the chosen one misses by {drift:.1%} for each tenfold "
            "of compute. Some runs may be untuned, or too unlike the others to share their law."
        )
    return warnings

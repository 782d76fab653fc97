"""A law for repeated data: what another epoch is worth (Muennighoff et al. 2023).

L = E + A/N′^α + B/D′^α, where D′ counts repeated tokens for less than new ones. With U unique
tokens, D′ = U·(1 + R_D·(1 − exp(−(D/U − 1)/R_D))), so all epochs are worth at most 1 + R_D.
N′ discounts in the same way, with R_N, the parameters beyond the best size for U tokens.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from nanochat_jax.errors import require, suggestion
from nanochat_jax.scaling.fit.backtest import Evidence, Inputs, Predictor, contest
from nanochat_jax.scaling.fit.bootstrap import Samples, Values, interval, summarise
from nanochat_jax.scaling.fit.cells import Section, cell, written
from nanochat_jax.scaling.fit.forecast import (
    DECADE,
    LEAST_DRIFT,
    Forecast,
    Target,
    beyond,
    distance_warnings,
)
from nanochat_jax.scaling.fit.parametric import EXPONENTS, LOG_SHARES
from nanochat_jax.scaling.fit.regression import Unknown, regress
from nanochat_jax.scaling.fit.table import Row, column

FORMULA = "E + A/N′^α + B/D′^α"
EPOCHS = (2, 4, 8, 16, 32)  # whose worth is listed
LIMITS = (0.05, 1000)  # of R_D and R_N
REPEATED = 1.2  # epochs, from which a run shows something of repeats
MOST_DRAWS = 300  # its derivatives take finite differences
OVERFITTED = 1.05  # times the law's loss


def _in_logs(low: float, high: float, starts: tuple[float, ...]) -> Unknown:
    return Unknown(math.log(low), math.log(high), tuple(map(math.log, starts)))


# The logs of the coefficients, with A and B as their terms at a typical run.
UNKNOWNS = {
    "E": Unknown(*LOG_SHARES, starts=(-0.7,)),
    "A": Unknown(*LOG_SHARES, starts=(-1.5,)),
    "B": Unknown(*LOG_SHARES, starts=(-1.5,)),
    "alpha": _in_logs(*EXPONENTS, starts=(0.2, 0.4)),
    "R_D": _in_logs(*LIMITS, starts=(10, 100)),
    "R_N": _in_logs(*LIMITS, starts=(1.5, 10)),
}

Array = Float[np.ndarray, "samples points"]
Coefficients = dict[str, Float[np.ndarray, "samples 1"]]


def worth(epochs: float | Array, limit: Array) -> Array:
    """Returns how many epochs of new data so many epochs of the same data are worth."""
    return 1 - limit * np.expm1(-(epochs - 1) / limit)


def log_loss(coefficients: Coefficients, inputs: Inputs) -> Array:
    """`inputs` are the logs of N, D and the unique tokens. Without an A, N is left out."""
    params, tokens, unique = np.exp(inputs)
    unique, alpha = np.minimum(unique, tokens), coefficients["alpha"]
    fresh_tokens = unique * worth(tokens / unique, coefficients["R_D"])
    loss = coefficients["E"] + coefficients["B"] / fresh_tokens**alpha
    if "A" in coefficients:
        log_ratio = np.clip(np.log(coefficients["A"] / coefficients["B"]) / alpha, -50, 50)
        useful = np.minimum(params, np.exp(log_ratio) * unique)
        fresh_params = useful * worth(params / useful, coefficients["R_N"])
        loss = loss + coefficients["A"] / fresh_params**alpha
    return np.log(loss)


@dataclass(frozen=True)
class RepeatsLaw:
    rows: list[Row]
    held: dict[str, float]
    coefficients: Coefficients
    objective: float
    warnings: list[str]

    @property
    def inputs(self) -> Inputs:
        return _inputs(self.rows)

    def fitted(self) -> Values:
        estimates = {name: samples[:1] for name, samples in self.coefficients.items()}
        return np.exp(log_loss(estimates, self.inputs)[0])

    def worth_of(self, epochs: float) -> tuple[Samples, Samples]:
        """Returns what the last of so many epochs is worth, and what all are, in new epochs."""
        limit = self.coefficients["R_D"]
        total = worth(epochs, limit)
        return (total - worth(epochs - 1, limit))[:, 0], total[:, 0]

    def at(self, params: float, tokens: float) -> Target:
        """Returns the run of this size, or of the one size that all the runs have."""
        params = params if "A" in self.coefficients else self.rows[0].params
        return Target(params, tokens, self._cost * params * tokens)

    @property
    def _cost(self) -> float:
        """The FLOPs for each parameter and token, which are 6 if nothing else counts."""
        return float(np.median([row.flops / row.tokens / row.params for row in self.rows]))

    def best_for(self, flops: float, available: float) -> Target:
        """Returns the compute-optimal run where there are only so many unique tokens."""
        sizes = column(self.rows, "params")
        if "A" in self.coefficients:
            sizes = np.geomspace(sizes.min() / 100, math.sqrt(flops), 2000)
        tokens = flops / (self._cost * sizes)
        inputs = np.log([sizes, tokens, np.full_like(sizes, available)])[:, None]
        best = log_loss({n: c[:1] for n, c in self.coefficients.items()}, inputs).argmin()
        return Target(float(sizes[best]), float(tokens[best]), flops)

    def forecast(self, target: Target, available: float, draws: int) -> Forecast | None:
        def fit(visible: Bool[np.ndarray, "points"], draws: int) -> Predictor | None:
            rows = [row for row, flag in zip(self.rows, visible, strict=True) if flag]
            if len(rows) <= len(UNKNOWNS):
                return None
            is_done = draws and visible.all()
            coefficients = self.coefficients if is_done else _fit(rows, self.held, 0)[0]
            return lambda inputs: log_loss(coefficients, inputs)

        losses, scale = np.log(column(self.rows, "loss")), np.log10(column(self.rows, "flops"))
        # The back-test counts the runs that repeat their data about as often as the target.
        log_epochs = np.maximum(0, self.inputs[1, 0] - self.inputs[2, 0])
        alike = 1 / (1 + (log_epochs - max(0, math.log(target.tokens / available))) ** 4)
        runs = Evidence(self.inputs, losses, scale, alike)
        inputs = np.log([target.params, target.tokens, available])[:, None, None]
        used = np.minimum(inputs[:, 0, 0], [math.inf, math.inf, math.log(target.tokens)])
        params, _, unique = map(beyond, used, self.inputs[:, 0])
        flops = beyond(math.log(target.flops), scale * DECADE)
        distance = max(flops, math.sqrt(2) * math.hypot(params, unique))
        verdict = contest({"repeated data": fit}, runs, inputs, distance, LEAST_DRIFT, draws)
        if not verdict:
            return None
        warnings = distance_warnings(verdict, distance, float(np.ptp(scale)))
        if (epochs := target.tokens / available) > 2 * math.exp(log_epochs.max()):
            warnings.append(
                f"The forecast is for {epochs:,.3g} epochs, far more than any run took."
            )
        formulas = {"repeated data": f"{FORMULA}, with {available:.3g} unique tokens"}
        return Forecast(target, np.exp(verdict.samples), verdict, formulas, runs, warnings)

    def result(self) -> dict[str, Any]:
        estimates = dict.fromkeys(UNKNOWNS) | {n: c[:, 0] for n, c in self.coefficients.items()}
        epochs = [
            {"epochs": count}
            | summarise(**dict(zip(("last", "all"), self.worth_of(count), strict=True)))
            for count in EPOCHS
        ]
        return summarise(**estimates) | {"objective": self.objective, "worth": epochs}

    def sections(self) -> list[Section]:
        epochs = [["epochs", "the last is worth", "all are worth"]]
        for count in EPOCHS:
            epochs.append([str(count), *(written(part, ".2f") for part in self.worth_of(count))])
        result, estimates = self.result(), [["", "estimate"]]
        for name in self.coefficients:
            held = f"{self.held[name]:.4g}, held" if name in self.held else None
            estimates.append([name.replace("alpha", "α"), held or cell(result, name, ".4g")])
        note = (
            "D′ and N′ discount repeated tokens and excess parameters. No number of epochs is "
            f"worth more than 1 + R_D. The summed Huber loss is {self.objective:.7g}."
        )
        return [
            Section("repeats", "What another epoch is worth", "In epochs of new data.", epochs),
            Section("repeats-law", f"L = {FORMULA}", note, estimates),
        ]


def fit_repeats(rows: list[Row], held: dict[str, float], draws: int) -> RepeatsLaw:
    """Fits the law, with the coefficients in `held` fixed. Each row has its `unique_tokens`."""
    for name in held:
        hint = suggestion(name, UNKNOWNS)
        require(name in UNKNOWNS, f"--hold: the law has no coefficient {name}. {hint}")
    epochs = np.array([row.tokens / row.extra["unique_tokens"] for row in rows])
    require(
        epochs.max() > REPEATED,
        "No run repeats its data. Add runs with more tokens than unique_tokens.",
    )
    distinct, free = len(np.unique(_inputs(rows)[:, 0], axis=1).T), len(_free(rows, held))
    require(
        distinct > free,
        f"Too few points for the law of repeated data: it has {free} unknowns, and there are "
        f"{distinct} different runs. Add runs, or fix some with --hold.",
    )
    coefficients, objective = _fit(rows, held, min(draws, MOST_DRAWS))
    law = RepeatsLaw(rows, held, coefficients, objective, [])

    for name in ("R_D", "R_N"):
        ends = interval(coefficients[name][:, 0]) if name in coefficients else None
        if ends and ends[1] > 3 * ends[0]:
            law.warnings.append(
                f"The runs leave {name} loose: it could be from {ends[0]:.3g} to {ends[1]:.3g}."
            )
    if count := np.sum((column(rows, "loss") > OVERFITTED * law.fitted()) & (epochs > 10)):
        law.warnings.append(
            f"{count} runs of over 10 epochs lie more than {OVERFITTED - 1:.0%} above the law. It "
            "only levels off, and can't show that many epochs make a model worse."
        )
    if epochs.max() < EPOCHS[-1]:
        law.warnings.append(f"Beyond {epochs.max():.3g} epochs, the worth is extrapolated.")
    return law


def _inputs(rows: list[Row]) -> Inputs:
    return np.log([(row.params, row.tokens, row.extra["unique_tokens"]) for row in rows]).T[:, None]


def _free(rows: list[Row], held: dict[str, float]) -> list[str]:
    """With one size, the term of N is part of the floor."""
    has_sizes = "A" in held or len({row.params for row in rows}) > 1
    return [n for n in UNKNOWNS if n not in held and (has_sizes or n not in ("A", "R_N"))]


def _fit(rows: list[Row], held: dict[str, float], draws: int) -> tuple[Coefficients, float]:
    inputs, losses, free = _inputs(rows), np.log(column(rows, "loss")), _free(rows, held)
    centres = dict(zip("AB", inputs[:2, 0].mean(1), strict=True))

    def coefficients(thetas: Float[np.ndarray, "samples unknowns"]) -> Coefficients:
        values = {name: np.full((len(thetas), 1), value) for name, value in held.items()}
        values |= dict(zip(free, np.exp(thetas.T[..., None]), strict=False))
        for name in {"E", "A", "B"}.intersection(free):
            values[name] = values[name] * np.exp(
                losses.mean() + values["alpha"] * centres.get(name, 0)
            )
        return {name: values[name] for name in UNKNOWNS if name in values}

    # With everything held, one idle unknown lets the same code give the objective.
    unknowns = [UNKNOWNS[name] for name in free] or [Unknown(0, 0, (0,))]
    fit = regress(lambda thetas: log_loss(coefficients(thetas), inputs), losses, unknowns, draws)
    return coefficients(fit.thetas), fit.objective

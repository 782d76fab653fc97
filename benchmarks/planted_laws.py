"""Measures the forecast and the recommended settings on planted truths, which no form of ours has.

python benchmarks/planted_laws.py [--laws 200] [--grids 200]
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

import nanochat_jax
from nanochat_jax.runtime.console import Progress, aligned

FIRST_SEED = 1000  # the method's constants were set on lower seeds
REACH = 30  # of a forecast, in compute
LEAST_COVERAGE, MOST_COST = 0.9, 0.002
KINDS = (
    "broken",
    "drifting",
    "logarithmic",
    "overfitting",
    "two powers",
    "shifted",
    "entangled",
    "stretched",
)
DESIGNS = ("IsoFLOP", "ratios", "grid")
BOWLS = ("exponential", "kinked", "cliff")

Law = Callable[[Any, Any], Any]


class Outcome(NamedTuple):
    kind: str
    miss: float
    width: float  # half of the interval's, as a share of the loss
    held: bool


def planted_law(kind: str, rng: np.random.Generator) -> Law:
    """Returns Chinchilla's law, bent in one of eight ways."""
    floor, (alpha, beta) = rng.uniform(1.2, 2.2), rng.uniform(0.24, 0.42, 2)
    (size_scale, data_scale), (u, v) = rng.uniform(0.6, 1.3, 2), rng.uniform(-1, 1, 2)
    bend = 10 ** rng.uniform(-1, 1)  # which may lie beyond the runs

    def broken(x: Any, change: float) -> Any:
        return ((1 + (x / bend) ** 2) / (1 + bend**-2)) ** (0.04 * change)

    def law(params: Any, tokens: Any) -> Any:
        n, d = params / 1e8, tokens / 2e9
        a, b = size_scale * n**-alpha, data_scale * d**-beta
        match kind:
            case "broken":
                return floor + a * broken(n, u) + b * broken(d, v)
            case "drifting":
                return floor + a * n ** (0.006 * u * np.log(n)) + b * d ** (0.006 * v * np.log(d))
            case "logarithmic":
                return floor + a * (1 + np.log(n) / 9.2) ** u + b * (1 + np.log(d) / 9.9) ** v
            case "overfitting":
                return floor + a + b + 0.15 * (1 + u) * (n / d) ** 0.3 * d**-0.25
            case "two powers":
                slow, fast = (n * d) ** -(0.04 + 0.03 * v), (0.05 + 0.04 * u) * d**-0.9
                return floor * (0.8 + 0.2 * slow) + a + b + fast
            case "shifted":
                n, d = n + 0.03 * (1 + u), d + 0.03 * (1 + v)
                return floor + size_scale * n**-alpha + data_scale * d**-beta
            case "entangled":
                return (
                    floor + a + data_scale * n ** (-0.04 * (1 + u)) * d ** (-beta * n ** (0.03 * v))
                )
        return floor * np.exp(0.7 * (a + b) / floor)

    return law


def best_size(law: Law, flops: float) -> float:
    middle = np.log(flops / 6) / 2
    search = minimize_scalar(
        lambda x: law(np.exp(x), flops / 6 / np.exp(x)), bounds=(middle - 6, middle + 3)
    )
    return float(np.exp(search.x))


def planted_runs(design: str, law: Law, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns N and D for 25 to 42 runs."""
    if design == "IsoFLOP":
        budgets = np.geomspace(1e19 / rng.choice([16, 64, 300]), 1e19, rng.integers(5, 8))
        centres = [best_size(law, budget) * rng.uniform(0.8, 1.25) for budget in budgets]
        params = np.outer(centres, np.geomspace(0.25, 4, 6)).ravel()
        return params, np.repeat(budgets, 6) / 6 / params
    if design == "ratios":
        params, ratios = np.meshgrid(np.geomspace(2e7, 3e8, 5), [5, 10, 20, 40, 80])
        return params.ravel(), (params * ratios).ravel()
    params, tokens = np.meshgrid(np.geomspace(1e7, 3e8, 5), np.geomspace(2e8, 6e9, 6))
    return params.ravel(), tokens.ravel()


def forecast_outcome(seed: int, path: Path, draws: int = 1000) -> Outcome:
    """Forecasts one law from runs with 0.1% to 0.5% of noise, by --optimal or by --predict."""
    rng = np.random.default_rng(seed)
    kind = KINDS[seed % len(KINDS)]
    law = planted_law(kind, rng)
    params, tokens = planted_runs(DESIGNS[seed % len(DESIGNS)], law, rng)
    losses = law(params, tokens) * np.exp(rng.normal(0, rng.uniform(0.001, 0.005), len(params)))
    _write(path, params=params, tokens=tokens, loss=losses)

    flops = REACH * 6 * (params * tokens).max()
    if rng.random() < 0.5:
        size, asked = best_size(law, flops), {"optimal": flops}
    else:
        size = np.sqrt(flops / 6 / rng.choice([20, 80]))
        asked = {"predict": (size, flops / 6 / size)}
    forecast = nanochat_jax.fit(path, bootstrap=draws, **asked)["forecast"]
    truth, (low, high) = law(size, flops / 6 / size), forecast["interval"]
    return Outcome(
        kind, forecast["loss"] / truth - 1, (high - low) / 2 / truth, low <= truth <= high
    )


def settings_cost(seed: int, path: Path, draws: int = 0) -> float:
    """Returns the share of loss that the recommended settings cost at ten times the largest N.

    All sizes share one grid of rates and batch sizes, so some optima lie at or beyond its edge.
    """
    rng = np.random.default_rng(seed)
    kind = BOWLS[seed % len(BOWLS)]
    exponents = rng.uniform([-0.7, 0, -0.1, 0.35], [-0.2, 0.35, 0.1, 0.65]).reshape(2, 2)
    centre = np.log([2e-3, 2**18]) + rng.uniform(-0.7, 0.7, 2)
    steep, flat, ridge = rng.uniform(0.005, 0.02), rng.uniform(0.003, 0.01), rng.uniform(0, 0.5)

    def gaps(params: Any, tokens: Any, lr: Any, batch: Any) -> tuple[Any, Any]:
        best = centre + np.log(np.stack([params / 1e8, tokens / 4e9], -1)) @ exponents.T
        v = np.log(batch) - best[..., 1]
        return np.log(lr) - best[..., 0] - ridge * v, v  # a larger batch takes a higher rate

    def excess(u: Any, v: Any) -> Any:
        bowls = {
            "exponential": 8 * (np.expm1(u / 2) - u / 2),
            "kinked": u**2 * np.where(u > 0, 2, 0.7),
        }
        return steep * bowls.get(kind, u**2) + flat * v**2

    axes = (
        np.geomspace(2.5e7, 4e8, 4),
        [10, 40, 160],
        2e-3 * 2.0 ** np.arange(-3, 4),
        2.0 ** np.arange(16, 21),
    )
    params, ratios, lr, batch = (axis.ravel() for axis in np.meshgrid(*axes))
    tokens = params * ratios
    u, v = gaps(params, tokens, lr, batch)
    noise = rng.normal(0, rng.uniform(0.001, 0.003), len(u))
    losses = (1.7 + 400 / params**0.34 + 410 / tokens**0.28) * (1 + excess(u, v)) * np.exp(noise)
    is_unstable = (u > (0.7 if kind == "cliff" else 1.5)) | (rng.random(len(u)) < 0.02)
    losses[is_unstable] = rng.choice([np.nan, 5.5, 7.0], is_unstable.sum())
    _write(path, params=params, tokens=tokens, lr=lr, batch_tokens=batch, loss=losses)

    target = np.array(10 * params.max()), np.array(10 * params.max() * 40)
    asked = tuple(map(float, target))
    best = nanochat_jax.fit(path, law="hyperparameters", predict=asked, bootstrap=draws)[
        "recommendation"
    ]
    u, v = gaps(*target, best["lr"], best["batch_tokens"])
    return float(excess(u, v)) if u < (0.7 if kind == "cliff" else 1.5) else np.inf


def _write(path: Path, **columns: np.ndarray) -> None:
    table = np.column_stack(list(columns.values()))
    np.savetxt(path, table, delimiter=",", header=",".join(columns), comments="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laws", type=int, default=200)
    parser.add_argument("--grids", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    flags = parser.parse_args()
    outcomes, costs = [], []
    with tempfile.TemporaryDirectory() as folder, Progress() as progress:
        path = Path(folder, "runs.csv")
        for number in range(flags.laws):
            outcomes.append(forecast_outcome(flags.first_seed + number, path))
            progress.show(f"law {number + 1} of {flags.laws}")
        for number in range(flags.grids):
            costs.append(settings_cost(flags.first_seed + number, path))
            progress.show(f"grid {number + 1} of {flags.grids}")

    if outcomes:
        table = [["truth", "laws", "held", "median miss", "median half-width", "widest"]]
        for kind in (*KINDS, "all"):
            if some := [outcome for outcome in outcomes if kind in (outcome.kind, "all")]:
                _, misses, widths, held = zip(*some, strict=True)
                figures = np.mean(held), np.median(np.abs(misses)), np.median(widths), max(widths)
                table.append([kind, str(len(some)), *(f"{figure:.1%}" for figure in figures)])
        print(aligned(table))
    if costs:
        print(
            f"The recommended settings cost {np.median(costs):.3%} of loss in the median, and "
            f"{max(costs):.3%} at most. {np.mean(np.array(costs) < MOST_COST):.1%} of "
            f"{len(costs)} grids cost under {MOST_COST:.1%}."
        )
    is_covered = not outcomes or np.mean([outcome.held for outcome in outcomes]) >= LEAST_COVERAGE
    sys.exit(not (is_covered and np.mean(costs or [0]) < MOST_COST))


if __name__ == "__main__":
    main()

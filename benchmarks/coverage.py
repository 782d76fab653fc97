"""Measures how often the fit's 95% intervals hold the truth, on planted laws with noise.

python benchmarks/coverage.py [--laws 200]
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from nanochat_jax.config.commands import FitOptions
from nanochat_jax.runtime.console import Progress, aligned
from nanochat_jax.scaling.fit.result import fit

ACCEPTED = (0.90, 0.99)
QUANTITIES = ["E", "A", "alpha", "B", "beta", "a", "prediction"]
# The sizes and the horizons of each design's grid.
DESIGNS = {"64 runs": (8, 8), "25 runs": (5, 5), "16 runs": (4, 4), "8 sizes": (8, 1)}


def covered(seed: int, sizes: int, horizons: int, path: Path, draws: int) -> dict[str, bool]:
    """Returns whether each interval holds the truth, for one law.

    It plants the law, adds 0.2% to 1% of noise, and fits it from a CSV as a user would.
    """
    rng = np.random.default_rng(seed)
    floor = rng.uniform(1, 2.5)
    alpha, beta = rng.uniform(0.25, 0.55, 2)
    a = rng.uniform(1, 3) * 1e6**alpha
    b = rng.uniform(1, 3) * 1e7**beta

    def law(params: float | np.ndarray, tokens: float | np.ndarray) -> float | np.ndarray:
        return floor + a / params**alpha + b / tokens**beta

    grid = np.meshgrid(np.geomspace(1e6, 1e9, sizes), np.geomspace(1e7, 1e10, horizons))
    params, tokens = (axis.ravel() for axis in grid)
    noise = rng.uniform(0.002, 0.01)
    losses = law(params, tokens) * np.exp(rng.normal(0, noise, len(params)))
    table = np.column_stack([params, tokens, losses])
    np.savetxt(path, table, delimiter=",", header="params,tokens,loss", comments="")

    beyond = (3e9, 3e10 if horizons > 1 else 1e7)
    result = fit(path, FitOptions(predict=beyond, bootstrap=draws))
    intervals = result["intervals"] | {"prediction": result["prediction"]["interval"]}
    # With one horizon, its term is constant, and so is part of the floor.
    truths = {"E": law(np.inf, np.inf if horizons > 1 else 1e7), "A": a, "alpha": alpha}
    truths["prediction"] = law(*beyond)
    if horizons > 1:
        truths |= {"B": b, "beta": beta, "a": beta / (alpha + beta)}
        intervals |= result["frontiers"]["parametric"]["intervals"]
    return {name: intervals[name][0] <= x <= intervals[name][1] for name, x in truths.items()}


def coverage(laws: int, sizes: int, horizons: int, draws: int = 1000) -> dict[str, float]:
    """Returns the share of `laws` laws in which each quantity's interval holds the truth."""
    hits: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder, Progress() as progress:
        path = Path(folder, "runs.csv")
        for seed in range(laws):
            for name, is_covered in covered(seed, sizes, horizons, path, draws).items():
                hits[name] += int(is_covered)
            progress.show(f"{sizes} × {horizons}: law {seed + 1} of {laws}")
    return {name: count / laws for name, count in hits.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laws", type=int, default=200)
    laws = parser.parse_args().laws
    table = [["", *QUANTITIES]]
    all_shares: list[float] = []
    for design, (sizes, horizons) in DESIGNS.items():
        shares = coverage(laws, sizes, horizons)
        cells = [f"{shares[name]:.1%}" if name in shares else "" for name in QUANTITIES]
        table.append([design, *cells])
        all_shares += shares.values()
    print(aligned(table))
    low, high = ACCEPTED
    if not all(low <= share <= high for share in all_shares):
        sys.exit(1)


if __name__ == "__main__":
    main()

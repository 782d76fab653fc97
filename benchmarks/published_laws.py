"""Checks `fit` on published tables of runs: their own answers, and forecasts of hidden runs.

python benchmarks/published_laws.py FOLDER

The folder has the tables that docs/results.md names.
"""

import argparse
import csv
from pathlib import Path
from typing import Any

from scipy.stats import spearmanr

from nanochat_jax import fit
from nanochat_jax.runtime.console import aligned

HIDDEN = 10  # everything above this part of the largest budget
# Muennighoff et al. hold these fixed. The first three are e to the power of their figures.
REPEATS_BASE = ("A=520.8249517", "B=1487.716094", "E=1.869143678", "alpha=0.3526596")


def rows_of(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def overtraining(folder: Path) -> dict[str, Any]:
    """Follows Gadre et al.: the loss from five runs, and the error from those and a sixth."""
    path = folder / "overtraining/runs.csv"
    found: dict[str, Any] = {"loss misses": [], "error misses": []}
    for run in (row for row in rows_of(path) if row["split"] == "heldout"):
        size = float(run["params"]), float(run["tokens"])
        first = fit(
            path, where="split=fit", tied=True, least_squares=True, predict=size, bootstrap=0
        )
        loss = first["prediction"]["loss"]
        second = fit(
            path, where=["split!=other", "split!=heldout"], law="task", at_loss=loss, bootstrap=0
        )
        errors = {rival["form"]: rival["error"] for rival in second["task"]["rivals"]}
        found["E"] = first["E"]
        found["loss misses"].append(loss / float(run["loss"]) - 1)
        found["error misses"].append(errors["exponential"] / float(run["error"]) - 1)
    return found


def repeats(folder: Path, draws: int = 300) -> dict[str, Any]:
    def law(*held: str) -> dict[str, Any]:
        path, hold = folder / "datablations/runs.csv", [*REPEATS_BASE, *held]
        return fit(path, law="repeats", where="split=fit", hold=hold, bootstrap=draws)["repeats"]

    ours = law()
    found = {key: ours[key] for key in ("objective", "R_D", "R_N")}
    intervals = {f"{key} from": ours["intervals"].get(key) for key in ("R_D", "R_N")}
    return found | intervals | {"published objective": law("R_D=15.388", "R_N=5.310")["objective"]}


def olmo(folder: Path, draws: int = 1000) -> dict[str, Any]:
    path = folder / "olmo_ladder/runs.csv"
    run = rows_of(path)[-1]
    size = float(run["params"]), float(run["tokens"])
    task = {"law": "task", "loss": "mmlu_bpb", "accuracy": "mmlu_acc"}
    result = fit(path, where="split=fit", predict=size, bootstrap=draws, **task)
    return {
        "additive law": result["prediction"]["loss"],
        "forecast": result["forecast"]["loss"],
        "forecast from": result["forecast"]["interval"],
        "measured": float(run["mmlu_bpb"]),
        "accuracy": result["task"]["accuracy"],
        "accuracy from": result["task"]["intervals"]["accuracy"],
        "measured accuracy": float(run["mmlu_acc"]),
    }


def mixtures(folder: Path) -> dict[str, Any]:
    found = {}
    for size in ("1m", "60m"):
        path = folder / f"regmix/heldout_{size}.csv"
        options = {"law": "mixture", "loss": "loss_pile_cc", "candidates": path, "bootstrap": 0}
        result = fit(folder / "regmix/fit_1m.csv", **options)
        measured = [float(row["loss_pile_cc"]) for row in rows_of(path)]
        found[f"Spearman at {size}"] = float(spearmanr(result["predictions"], measured).statistic)
    return found | {"weight of pile_cc": result["recommendation"]["pile_cc"]}


def hidden_runs(folder: Path, draws: int = 1000) -> list[dict[str, Any]]:
    """Forecasts each table's largest runs from those with up to a tenth of their compute."""
    cases = []

    def forecast(
        name: str, path: Path, size: tuple[float, float], loss: float, **options: Any
    ) -> None:
        result = fit(path, predict=size, bootstrap=draws, **options)
        low, high = (found := result["forecast"])["interval"]
        figures = {"miss": found["loss"] / loss - 1, "width": (high - low) / 2 / loss}
        old = {
            "additive miss": result["prediction"]["loss"] / loss - 1,
            "held": low <= loss <= high,
        }
        cases.append({"name": name, "reach": found["reach"], "form": found["form"]} | figures | old)

    path = folder / "chinchilla.csv"
    rows = sorted(rows_of(path), key=lambda row: -float(row["Training FLOP"]))
    where = f"Training FLOP<={float(rows[0]['Training FLOP']) / HIDDEN}"
    columns = {"params": "Model Size", "flops": "Training FLOP", "drop_highest": 5}
    for name, row in (("Chinchilla, largest", rows[0]), ("Chinchilla, next", rows[1])):
        params, flops = float(row["Model Size"]), float(row["Training FLOP"])
        forecast(
            name, path, (params, flops / 6 / params), float(row["loss"]), where=where, **columns
        )

    path = folder / "porian-isoflop.csv"
    for study in dict.fromkeys(row["experiment"] for row in rows_of(path)):
        rows = [row for row in rows_of(path) if row["experiment"] == study]
        best = min(rows, key=lambda row: (-float(row["flops"]), float(row["loss"])))
        conditions = [f"experiment={study}", f"flops<={float(best['flops']) / HIDDEN}"]
        size = float(best["params"]), float(best["tokens"])
        forecast(f"Porian, {study}", path, size, float(best["loss"]), where=conditions)

    # Only the two held-out runs have more than a tenth of the largest budget.
    path = folder / "overtraining/runs.csv"
    for row in (row for row in rows_of(path) if row["split"] == "heldout"):
        size = float(row["params"]), float(row["tokens"])
        name = f"Overtraining, {size[0] / 1e9:.1f}B"
        forecast(name, path, size, float(row["loss"]), where="split!=heldout")
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for check in (overtraining, repeats, olmo, mixtures):
        print(check.__name__)
        for name, value in check(folder).items():
            figures = value if isinstance(value, list) else [value]
            print(f"  {name}: {', '.join(f'{figure:.6g}' for figure in figures)}")
    table = [["hidden run", "reach", "form", "miss", "interval", "held", "the additive law's miss"]]
    for case in hidden_runs(folder):
        start = [case["name"], f"{case['reach']:.0f}", case["form"], f"{case['miss']:+.1%}"]
        rest = [f"±{case['width']:.1%}", "yes" if case["held"] else "no"]
        table.append([*start, *rest, f"{case['additive miss']:+.1%}"])
    print(aligned(table))


if __name__ == "__main__":
    main()

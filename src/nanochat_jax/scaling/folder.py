"""Reads and writes a sweep's folder: a plan, and an ordinary run for each point.

The plan lists the points. How each one stands is never stored there, but read from its run or
from its record of a failure. docs/formats.md describes the files.
"""

import csv
import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self

from nanochat_jax.config import ModelConfig, TrainConfig
from nanochat_jax.config.settings import as_first_stored
from nanochat_jax.errors import UserError
from nanochat_jax.files.storage import (
    claim_folder,
    read_versioned,
    write_atomically,
    write_versioned,
)
from nanochat_jax.runs import scores
from nanochat_jax.runs.folder import DESCRIPTION, Run

FORMAT_VERSION = 1
PLAN = "sweep.json"
TABLE = "results.csv"
STARTER_DATA = "starter-data"
# Capped logits keep a run that blew up finite, so this also counts as diverged.
WORSE_THAN_GUESSING = 1.05

Status = Literal["waiting", "finished", "diverged", "out_of_memory", "failed"]
# The ways to count N, and the column of each.
COUNTS = {"without_tables": "params", "all": "params_all", "layers": "params_layers"}
SEARCHED = ("lr", "batch")  # in the order of `Point.search`
# Text that a spreadsheet would run as a formula, with any apostrophes that it has before that.
FORMULA = re.compile(r"'*\s*[=+\-@]")


@dataclass(frozen=True)
class Point:
    """One run that a sweep has planned."""

    index: int
    variant: str
    setting: str  # the size and horizon that it shares with other variants and seeds
    budget: float | None
    added: bool  # by the sweep itself, to bracket a minimum
    config: dict[str, Any]  # model, train and seed
    params: dict[str, int]  # by each of COUNTS
    steps: int
    tokens: int
    flops: int
    epochs: float
    # The powers of 2 by which a search has multiplied the learning rates and the batch size.
    search: tuple[int, int] = (0, 0)
    parent: int | None = None  # the point that it goes on from, on a trunk
    shared_steps: int = 0  # of its steps, those that it takes over from there

    @property
    def spent_flops(self) -> int:
        """What it costs to train, once its parent has been."""
        return self.flops // self.steps * (self.steps - self.shared_steps)

    @property
    def shape(self) -> str:
        return f"{self.config['model']['depth']}x{self.config['model']['width']}"

    @property
    def size(self) -> int:
        """The parameters without lookup tables."""
        return self.params["without_tables"]

    @property
    def seed(self) -> int:
        return self.config["seed"]

    @property
    def key(self) -> tuple[str, str, int, tuple[int, int]]:
        """What tells a point from the others, whatever its index."""
        return self.variant, self.setting, self.seed, self.search

    @property
    def search_label(self) -> str:
        pairs = zip(SEARCHED, self.search, strict=True)
        return ", ".join(f"{name} × {2.0**power:g}" for name, power in pairs if power)

    @property
    def label(self) -> str:
        parts = (self.variant, self.setting, self.search_label, f"seed {self.seed}")
        return ", ".join(part for part in parts if part)


@dataclass(frozen=True)
class Sweep:
    """A sweep as it is stored."""

    folder: Path
    spec: dict[str, Any]  # what all points share: see `Planner.fixed`
    points: list[Point]

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / PLAN).is_file():
            raise UserError(f"{folder} is not a sweep: it has no {PLAN}. Name a sweep's --out.")
        plan = read_versioned(folder / PLAN, FORMAT_VERSION, "spec", "points")
        spec = plan["spec"]
        # A setting that is newer than the sweep counts as its default.
        spec["model"] = asdict(ModelConfig()) | spec["model"]
        spec["train"] = asdict(TrainConfig()) | spec["train"]
        spec = {"cooldown": None, "trunks": {}} | spec
        for point in plan["points"]:
            point["search"] = tuple(point.get("search", (0, 0)))
            point["config"]["model"] = as_first_stored(point["config"]["model"])
        for variant in spec["variants"].values():
            variant.setdefault("options", {})
        return cls(folder, spec, [Point(**point) for point in plan["points"]])

    @staticmethod
    @contextmanager
    def locked(folder: Path) -> Iterator[None]:
        """Locks the folder. Hold it only to write the plan or the table, so others can share it."""
        with claim_folder(folder, PLAN, STARTER_DATA, wait=True):
            yield

    def save(self) -> None:
        plan = {"spec": self.spec, "points": [asdict(point) for point in self.points]}
        write_versioned(self.folder / PLAN, FORMAT_VERSION, plan)

    def run_folder(self, point: Point) -> Path:
        return self.folder / "runs" / f"{point.index:03}"

    def log_path(self, point: Point) -> Path:
        return self.folder / "logs" / f"{point.index:03}.log"

    def failure_path(self, point: Point) -> Path:
        return self.folder / "failures" / f"{point.index:03}.json"

    def result(self, point: Point) -> dict[str, Any] | None:
        """Returns the result of a point's run, or None until that has ended."""
        folder = self.run_folder(point)
        return Run.open(folder).result() if (folder / DESCRIPTION).exists() else None

    def failure(self, point: Point) -> dict[str, Any] | None:
        path = self.failure_path(point)
        return read_versioned(path, FORMAT_VERSION) if path.exists() else None

    def record_failure(self, point: Point, status: Status, message: str) -> None:
        self.failure_path(point).parent.mkdir(exist_ok=True)
        failure = {"status": status, "message": message}
        write_versioned(self.failure_path(point), FORMAT_VERSION, failure)

    def status(self, point: Point) -> Status:
        if result := self.result(point):
            guessing = math.log(point.config["model"]["vocab_size"])
            return "finished" if result["val_loss"] < WORSE_THAN_GUESSING * guessing else "diverged"
        if failure := self.failure(point):
            return failure["status"]
        return "waiting"

    def is_settled(self, point: Point) -> bool:
        """Returns whether a point has finished or diverged.

        Other failures may pass with more memory or a fix, so they are tried again.
        """
        return self.status(point) in ("finished", "diverged")

    def rows(self) -> list[dict[str, Any]]:
        """Returns the table of results, with a row for each point."""
        return [self._row(point) for point in self.points]

    def write_table(self) -> None:
        rows = self.rows()
        text = io.StringIO()
        writer = csv.DictWriter(text, columns_of(rows), lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({name: escape_formula(value) for name, value in row.items()})
        write_atomically(self.folder / TABLE, text.getvalue())

    def _row(self, point: Point) -> dict[str, Any]:
        """Returns a point's row. A finished one has what its run recorded, not what was planned."""
        status = self.status(point)
        result: dict[str, Any] = {}
        if status == "finished":
            result = self.result(point) or {}
        row = {
            "point": point.index,
            "status": status,
            "variant": point.variant,
            "setting": point.setting,
            "shape": point.shape,
            "seed": point.seed,
            **{column: point.params[count] for count, column in COUNTS.items()},
            "budget": point.budget,
            "tokens": result.get("tokens", point.tokens),
            "flops": result.get("flops", point.flops),
            "epochs": result.get("epochs", point.epochs),
            "loss": result.get("val_loss"),
            "bpb": result.get("val_bpb"),
            "seconds": result.get("train_seconds"),
            "synthetic": result.get("synthetic"),
            "val_bytes": self.spec["variants"][point.variant]["val_bytes"],
            "search": point.search_label,
            "lr": None,
            "batch_tokens": point.tokens // point.steps,
            "unique_tokens": round(point.tokens / max(1, result.get("epochs", point.epochs))),
            "parent": point.parent,
            "spent_flops": point.spent_flops,
        }
        folder = self.run_folder(point)
        if not (folder / DESCRIPTION).exists():
            return row

        run = Run.open(folder)
        rates = run.description["recipe"]["rates"]
        row["lr"] = main_rate(rates)
        for name, data_set in run.description["data"].get("sets", {}).items():
            row[f"w_{name}"] = data_set["share"]
        if result:
            row["spent_flops"] = result["flops"] - run.inherited("flops")
        val_sets = result.get("val_sets", {})
        if len(val_sets) > 1:
            for name, figures in val_sets.items():
                row[f"bpb_{name}"] = figures["val_bpb"]
        _, saved = scores.saved(folder, run.steps)
        for score in saved:
            if score.answer_bpb is not None:
                task = score.name.removeprefix(scores.CORE_PREFIX)
                row |= {f"answer_bpb_{task}": score.answer_bpb, f"error_{task}": 1 - score.value}
        return row


def main_rate(rates: dict[str, float]) -> float:
    """Returns the learning rate that stands for all of a run's: that of the layers' matrices."""
    own = rates.get("*")  # where an experiment has one optimizer for all the weights
    return own or rates.get("matrices") or max(rates.values())


def columns_of(rows: list[dict[str, Any]]) -> list[str]:
    """Returns the names that any row has, in the order that they first appear."""
    return list(dict.fromkeys(name for row in rows for name in row))


def escape_formula(cell: Any) -> Any:
    """Puts an apostrophe before text such as =1+1, which tells a spreadsheet that it is text."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if FORMULA.match(cell) else cell

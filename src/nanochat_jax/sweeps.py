"""The sweep directory: a plan, and an ordinary run for each point. docs/formats.md describes it."""

import csv
import io
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self

from nanochat_jax.errors import UserError
from nanochat_jax.files import read_versioned, write_atomically, write_versioned
from nanochat_jax.runs import DESCRIPTION, RESULT, Run

FORMAT_VERSION = 1
PLAN = "sweep.json"
TABLE = "results.csv"

Status = Literal["waiting", "finished", "diverged", "out_of_memory", "failed"]
# The ways to count N, and the column of each.
COUNTS = {"without_tables": "params", "all": "params_all", "layers": "params_layers"}


@dataclass(frozen=True)
class Point:
    index: int
    variant: str
    size: str  # as it was asked for, or "" for the model in the settings
    budget: float | None
    horizon: int | None  # the tokens that were asked for
    data: list[str]  # each as DIR or DIR=WEIGHT
    config: dict[str, Any]  # a whole PretrainConfig
    params: dict[str, int]  # by each of COUNTS
    steps: int
    tokens: int
    flops: int
    epochs: float

    @property
    def shape(self) -> str:
        return f"{self.config['model']['depth']}x{self.config['model']['width']}"

    @property
    def setting(self) -> str:
        """What the point shares with its counterparts in other variants and seeds."""
        length = f"{self.budget:.3g} FLOPs" if self.budget else f"{self.horizon or 0:,} tokens"
        parts = [f"size {self.size}"] * bool(self.size) + [length] * bool(self.budget or self.horizon)
        return ", ".join(parts)


@dataclass(frozen=True)
class Sweep:
    folder: Path
    spec: dict[str, Any]
    points: list[Point]

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / PLAN).is_file():
            raise UserError(f"{folder} is not a sweep: it has no {PLAN}. Name a sweep's --out.")
        plan = read_versioned(folder / PLAN, FORMAT_VERSION)
        return cls(folder, plan["spec"], [Point(**point) for point in plan["points"]])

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
        if (self.run_folder(point) / RESULT).exists():
            return "finished"
        return failure["status"] if (failure := self.failure(point)) else "waiting"

    def rows(self) -> list[dict[str, Any]]:
        """A row for each point. A finished one has what its run recorded, not what was planned."""
        rows = []
        for point in self.points:
            result = self.result(point) or {}
            rows.append(
                {"point": point.index, "status": self.status(point), "variant": point.variant}
                | {"setting": point.setting, "shape": point.shape, "seed": point.config["seed"]}
                | {column: point.params[count] for count, column in COUNTS.items()}
                | {"budget": point.budget}
                | {k: result.get(k, getattr(point, k)) for k in ("tokens", "flops", "epochs")}
                | {"loss": result.get("val_loss"), "bpb": result.get("val_bpb")}
                | {"seconds": result.get("train_seconds"), "synthetic": result.get("synthetic")}
            )
        return rows

    def write_table(self) -> None:
        rows, text = self.rows(), io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_atomically(self.folder / TABLE, text.getvalue())

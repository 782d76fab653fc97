"""The sweep directory: a plan, and an ordinary run for each point. docs/formats.md describes it."""

import csv
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self

from nanochat_jax.errors import UserError
from nanochat_jax.files.storage import (
    claim_folder,
    read_versioned,
    write_atomically,
    write_versioned,
)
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


@dataclass(frozen=True)
class Point:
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

    @property
    def shape(self) -> str:
        return f"{self.config['model']['depth']}x{self.config['model']['width']}"

    @property
    def size(self) -> int:
        return self.params["without_tables"]

    @property
    def seed(self) -> int:
        return self.config["seed"]

    @property
    def key(self) -> tuple[str, str, int]:
        return self.variant, self.setting, self.seed

    @property
    def label(self) -> str:
        return ", ".join(filter(None, (self.variant, self.setting, f"seed {self.seed}")))


@dataclass(frozen=True)
class Sweep:
    folder: Path
    spec: dict[str, Any]
    points: list[Point]

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / PLAN).is_file():
            raise UserError(f"{folder} is not a sweep: it has no {PLAN}. Name a sweep's --out.")
        plan = read_versioned(folder / PLAN, FORMAT_VERSION, "spec", "points")
        return cls(folder, plan["spec"], [Point(**point) for point in plan["points"]])

    @staticmethod
    @contextmanager
    def locked(folder: Path) -> Iterator[None]:
        """Held only while the plan or the table is written, so that processes can share a sweep."""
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
        return failure["status"] if (failure := self.failure(point)) else "waiting"

    def is_settled(self, point: Point) -> bool:
        """Other failures may pass with more memory or a fix, so they are tried again."""
        return self.status(point) in ("finished", "diverged")

    def rows(self) -> list[dict[str, Any]]:
        """A row for each point. A finished one has what its run recorded, not what was planned."""
        rows = []
        for point in self.points:
            status = self.status(point)
            result = (status == "finished" and self.result(point)) or {}
            sets = result.get("val_sets", {})
            rows.append(
                {"point": point.index, "status": status, "variant": point.variant}
                | {"setting": point.setting, "shape": point.shape, "seed": point.seed}
                | {column: point.params[count] for count, column in COUNTS.items()}
                | {"budget": point.budget}
                | {k: result.get(k, getattr(point, k)) for k in ("tokens", "flops", "epochs")}
                | {"loss": result.get("val_loss"), "bpb": result.get("val_bpb")}
                | {"seconds": result.get("train_seconds"), "synthetic": result.get("synthetic")}
                | {"val_bytes": self.spec["variants"][point.variant]["val_bytes"]}
                | {f"bpb_{name}": sets[name]["val_bpb"] for name in sets if len(sets) > 1}
            )
        return rows

    def write_table(self) -> None:
        rows, text = self.rows(), io.StringIO()
        writer = csv.DictWriter(text, columns_of(rows), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_atomically(self.folder / TABLE, text.getvalue())


def columns_of(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))

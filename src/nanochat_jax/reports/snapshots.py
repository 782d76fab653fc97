"""Opens the runs that a report shows, and gives each a short name."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanochat_jax.errors import UserError, require
from nanochat_jax.files.storage import read_versioned
from nanochat_jax.reports.listing import MALFORMED, Entry, damage, entry_of, list_runs
from nanochat_jax.runs import scores
from nanochat_jax.runs.folder import DESCRIPTION, FORMAT_VERSION, Run

SHOWN_KEYS = ("seed", "data_fingerprint", "synthetic")  # of a description, besides the required


@dataclass(frozen=True)
class Snapshot(Run):
    """A run that is read once, since it may be training. RUN@STEP is the run up to that step."""

    entry: Entry
    records: list[dict[str, Any]]
    outcome: dict[str, Any] | None
    history: dict[str, dict[int, scores.Score]]  # what `eval` saved, by task and step

    def metrics(self) -> list[dict[str, Any]]:
        return self.records

    def result(self) -> dict[str, Any] | None:
        return self.outcome


def holds_runs(source: Path) -> bool:
    """Tells a folder to look for runs in from a run."""
    return source.is_dir() and not (source / DESCRIPTION).exists()


def open_runs(sources: Sequence[Path]) -> tuple[dict[str, Snapshot], list[str]]:
    """Returns the runs that are named or lie below a named folder, and warnings of damaged ones."""
    runs: dict[tuple[Path, int | None], tuple[str, Snapshot]] = {}  # each with its short name
    warnings = []
    for source in sources:
        if not holds_runs(source):
            named = Run.open(source)
            run = _snapshot(named, entry_of(named.folder))
            runs[run.folder.resolve(), run.step] = run.name, run
            continue
        entries = list_runs(source)
        require(bool(entries), f"{source} is not a run, and holds none. Name a command's --out.")
        for entry in entries:
            folder = Path(entry.path)
            try:
                require(entry.status != "damaged", str(entry.message))
                run = _snapshot(Run.open(folder), entry)
            except (UserError, OSError, *MALFORMED) as error:
                warnings.append(f"{folder} is left out. {damage(folder, error)}")
                continue
            name = folder.relative_to(source).as_posix()
            runs[folder.resolve(), None] = f"{name} ({entry.point})" if entry.point else name, run
    require(bool(runs), " ".join(warnings))

    by_name = dict(runs.values())
    if len(by_name) < len(runs):  # the short names serve only if no two are the same
        by_name = {_path_of(run): run for _, run in runs.values()}
    return by_name, warnings


def _snapshot(run: Run, entry: Entry) -> Snapshot:
    """The result is read before the metrics, so that a finished run has all of those."""
    read_versioned(run.folder / DESCRIPTION, FORMAT_VERSION, *SHOWN_KEYS)
    result, records = run.result(), run.metrics()
    if run.step is not None:
        result = run.result_at(run.step) or None
        records = [record for record in records if record["step"] <= run.step]
    history = scores.history(run.folder, run.step)
    return Snapshot(run.folder, run.description, entry, records, result, history, step=run.step)


def _path_of(run: Run) -> str:
    return str(run.folder) if run.step is None else f"{run.folder}@{run.step}"

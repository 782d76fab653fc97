"""`runs`: finds the runs below a folder, and says how far each has come.

It reads only small files and the end of each run's metrics, so a thousand runs take a moment.
"""

import json
import math
import os
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from nanochat_jax.errors import UserError, describe_os_error, require
from nanochat_jax.files.storage import TOKENIZER_NAME, read_versioned
from nanochat_jax.runs.folder import (
    CHECKPOINTS,
    DESCRIPTION,
    DIVERGED,
    DIVERGENCE,
    EXPERIMENT_PREFIX,
    FORMAT_VERSION,
    FROZEN,
    METRICS,
    Run,
    is_locked,
)
from nanochat_jax.runtime.console import aligned, duration, say_once
from nanochat_jax.scaling.folder import PLAN, Point, Sweep

RECENT_STEPS = 10  # the loss and the pace are means over this many, as in the progress line
MOST_VALUES = 3  # of experiments, in the table
BLOCK_BYTES = 2**14
# What a file raises that is valid JSON, but lacks a key or has a value of another type.
MALFORMED = (ValueError, KeyError, TypeError, AttributeError)

Status = Literal["running", "stopped", "diverged", "finished", "damaged"]


@dataclass
class Entry:
    """One run of a listing, as `runs --json` prints it. What isn't known is None."""

    path: str
    stage: str | None = None
    status: Status = "damaged"
    step: int | None = None
    steps: int | None = None
    tokens: int | None = None
    loss: float | None = None
    val_step: int | None = None  # of the latest validation, which gave the next three
    val_loss: float | None = None
    val_bpb: float | None = None
    val_reward: float | None = None
    experiment: dict[str, float | None] = field(default_factory=dict)
    seconds_left: float | None = None
    updated: float | None = None  # when it last logged, in Unix seconds
    checkpoints: list[int] | None = None
    parent: dict[str, Any] | None = None
    point: str | None = None  # its label, in a sweep
    message: str | None = None  # why it diverged, failed or counts as damaged


def list_runs(root: Path) -> list[Entry]:
    """Returns an entry for each run in or below the folder, in the order of their paths."""
    require(root.is_dir(), f"{root} isn't a folder. Name one that holds runs.")
    points: dict[Path, tuple[Sweep, Point]] = {}
    entries = []
    for folder, files in _walk(root):
        if PLAN in files:
            points |= _points_of(folder)
        if DESCRIPTION in files or {METRICS, TOKENIZER_NAME} <= files:
            entries.append(entry_of(folder, points.get(folder)))
    return entries


def entry_of(folder: Path, in_sweep: tuple[Sweep, Point] | None = None) -> Entry:
    """Describes one run. Whatever is wrong with its files makes it a damaged one."""
    entry = Entry(str(folder))
    try:
        _read_run(entry, folder)
        if in_sweep:
            _read_point(entry, *in_sweep)
    except (UserError, OSError, *MALFORMED) as error:
        entry.status, entry.message = "damaged", damage(folder, error)
    return entry


def damage(folder: Path, error: Exception) -> str:
    """Says what reading a run met with."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError):
        return describe_os_error(error)
    return f"A file of {folder} isn't as nanochat-jax writes it ({error!r})."


def describe(entries: list[Entry]) -> str:
    """Returns the listing as a table, without its empty columns, and with any messages below."""
    if not entries:
        return "There are no runs."
    rows = [_cells(entry) for entry in entries]
    titles = dict.fromkeys(title for row in rows for title in row)
    shown = [title for title in titles if any(row.get(title) for row in rows)]
    unshown = [title for title in shown if title.startswith(EXPERIMENT_PREFIX)][MOST_VALUES:]
    shown = [title for title in shown if title not in unshown]
    table = [shown, *([row.get(title) or "–" for title in shown] for row in rows)]
    counts = Counter(entry.status for entry in entries)
    total = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    messages = [f"{entry.path}: {entry.message}" for entry in entries if entry.message]
    if unshown:
        messages.append(f"--json has {len(unshown):,} more of the experiments' values.")
    return "\n".join([aligned(table), "", f"{total}.", *messages])


def parent_name(parent: dict[str, Any] | None) -> str:
    """Returns the checkpoint that a run started from as RUN@STEP, or "" if there is none."""
    return f"{parent.get('run')}@{parent.get('step')}" if parent else ""


def _walk(root: Path) -> Iterator[tuple[Path, set[str]]]:
    """Yields each folder once, with its files' names. It skips hidden folders and checkpoints."""

    def warn(error: OSError) -> None:
        say_once(f"Warning: {describe_os_error(error)}")

    def numbers_by_value(name: str) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)

    seen: set[str] = set()
    for folder, inside, files in os.walk(root, onerror=warn, followlinks=True):
        place = os.path.realpath(folder)
        is_link_to_own = Path(folder).is_symlink() and Path(place).is_relative_to(root.resolve())
        if place in seen or (seen and is_link_to_own):  # such as runs/latest
            inside.clear()
            continue
        seen.add(place)
        skipped = (CHECKPOINTS, FROZEN, "wandb") if TOKENIZER_NAME in files else ()
        wanted = [name for name in inside if name not in skipped and not name.startswith(".")]
        inside[:] = sorted(wanted, key=numbers_by_value)
        yield Path(folder), set(files)


def _points_of(folder: Path) -> dict[Path, tuple[Sweep, Point]]:
    """Returns a sweep's points by their runs' folders. The runs can be listed without them."""
    try:
        sweep = Sweep.open(folder)
    except (UserError, OSError, *MALFORMED) as error:
        say_once(f"Warning: {damage(folder, error)}")
        return {}
    return {sweep.run_folder(point): (sweep, point) for point in sweep.points}


def _read_run(entry: Entry, folder: Path) -> None:
    is_live = is_locked(folder)  # first, or a run that ends just now would seem to have stopped
    run = Run.open(folder)
    result = run.result()
    entry.stage, entry.steps = str(run.description["stage"]), int(run.steps)
    entry.checkpoints = run.steps_on_disk()
    if parent := run.description.get("parent") or (result or {}).get("parent"):
        entry.parent = dict(parent)
    if (folder / METRICS).exists():
        entry.updated = (folder / METRICS).stat().st_mtime

    recent = list(islice(_newest_records(folder, "train", "skipped"), RECENT_STEPS))
    trained = [record for record in recent if record["kind"] == "train"]
    entry.step = int(recent[0]["step"]) if recent else 0
    if trained:
        entry.tokens, entry.loss = int(trained[0]["tokens"]), _mean(trained, "loss")
        for key in trained[0]:
            if key.startswith(EXPERIMENT_PREFIX):
                entry.experiment[key.removeprefix(EXPERIMENT_PREFIX)] = _mean(trained, key)

    if result:
        entry.status, entry.step = "finished", entry.steps
    elif is_live:
        entry.status = "running"
        if pace := _mean(trained, "seconds"):
            entry.seconds_left = pace * (entry.steps - entry.step)
    else:
        entry.message = _divergence(folder, entry.step)
        entry.status = "diverged" if entry.message else "stopped"

    if validation := result or next(_newest_records(folder, "val", "final"), None):
        figures = [_mean([validation], key) for key in ("val_loss", "val_bpb", "val_reward")]
        entry.val_loss, entry.val_bpb, entry.val_reward = figures
        if any(figure is not None for figure in figures):
            entry.val_step = int(validation.get("step", entry.steps))


def _read_point(entry: Entry, sweep: Sweep, point: Point) -> None:
    """Adds what only the sweep knows, so that the listing agrees with the sweep's table."""
    entry.point = point.label
    if entry.status == "stopped" and (failure := sweep.failure(point)):
        entry.message = failure["message"]
        if failure["status"] == "diverged":
            entry.status = "diverged"
    elif entry.status == "finished" and sweep.status(point) == "diverged":
        entry.status, entry.message = "diverged", "It ended worse than guessing."


def _divergence(folder: Path, steps_done: int) -> str | None:
    """Returns how a run that isn't training diverged, or None if it only stopped."""
    if (folder / DIVERGED).exists():
        return (folder / DIVERGED).read_text(encoding="utf-8").split("\n")[0]
    if (folder / DIVERGENCE).exists():  # all that the first release left
        step = read_versioned(folder / DIVERGENCE, FORMAT_VERSION, "step")["step"]
        if step > steps_done:  # or else that step was left out, and the run went on
            return f"Training diverged at step {step:,}."
    return None


def _newest_records(folder: Path, *kinds: str) -> Iterator[dict[str, Any]]:
    """Yields the records of these kinds, from the newest back. It parses few of the others."""
    path = folder / METRICS
    if not path.exists():
        return
    wanted = re.compile("|".join(f'"{kind}"' for kind in kinds).encode())
    for line in _lines_backwards(path):
        if wanted.search(line) or not line.startswith(b"{"):
            try:
                record = json.loads(line)
            except ValueError:
                raise UserError(f"{path} has a damaged line. Delete that line.") from None
            if record["kind"] in kinds:
                yield record


def _lines_backwards(path: Path) -> Iterator[bytes]:
    """What follows the last line break is being written or was cut off, and is left out."""
    with path.open("rb") as file:
        position = file.seek(0, os.SEEK_END)
        rest = b""
        is_at_end = True
        while position:
            size = min(position, BLOCK_BYTES)
            position = file.seek(position - size)
            lines = (file.read(size) + rest).split(b"\n")
            rest = lines.pop(0) if position else b""  # it may begin in the block before
            if is_at_end and lines:
                lines.pop()
                is_at_end = False
            yield from reversed(lines)


def _mean(records: list[dict[str, Any]], key: str) -> float | None:
    """Returns None in place of a NaN or an infinity, which JSON can't hold."""
    values = [record[key] for record in records if record.get(key) is not None]
    if not values or not all(map(math.isfinite, values)):
        return None
    return statistics.fmean(values)


def _cells(entry: Entry) -> dict[str, str | None]:
    """Returns a run's row by the columns' titles."""

    def written(value: float | None, style: str) -> str | None:
        return None if value is None else format(value, style)

    has_progress = entry.step is not None and entry.steps
    return {
        "run": entry.path,
        "point": entry.point,
        "stage": entry.stage,
        "status": entry.status,
        "step": f"{entry.step:,}/{entry.steps:,}" if has_progress else None,
        "left": None if entry.seconds_left is None else duration(entry.seconds_left),
        "tokens": written(entry.tokens, ","),
        "loss": written(entry.loss, ".4f"),
        "bits/byte": written(entry.val_bpb, ".4f"),
        "reward": written(entry.val_reward, ".3f"),
        "parent": parent_name(entry.parent),
        **{EXPERIMENT_PREFIX + name: written(v, ".4g") for name, v in entry.experiment.items()},
    }

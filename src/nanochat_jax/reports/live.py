"""`report --live`: draws the page again and again, for as long as one of its runs trains."""

import time
from collections.abc import Sequence
from pathlib import Path

from nanochat_jax.config.commands import FitOptions
from nanochat_jax.errors import Interrupted, require
from nanochat_jax.reports.listing import Entry, entry_of, list_runs
from nanochat_jax.reports.page import RELOAD_SECONDS
from nanochat_jax.reports.report import report, stop_reloading, study_of, write_runs
from nanochat_jax.reports.snapshots import holds_runs
from nanochat_jax.runs.folder import DESCRIPTION, split_step
from nanochat_jax.runtime.console import say
from nanochat_jax.runtime.signals import on_stop_signals

PATIENCE_SECONDS = 30.0  # for a run to start: the first, or the next of a sweep or a script
POLL_SECONDS = 1.0
REST = 4  # times as long as a drawing took, which leaves the cores to training


def watch(
    sources: Sequence[Path], out: Path | None, formats: tuple[str, ...], options: FitOptions
) -> Path:
    """Keeps the page up to date while runs train, and then writes it as `report` does.

    Until then a sweep is shown by its runs' curves, since it may have nothing to fit yet.
    """
    study = study_of(sources, options)
    require(not (study and study.is_file()), f"{study} is a table, which --live can't follow.")
    stop_signals: list[int] = []
    page = None
    try:
        with on_stop_signals(stop_signals.append):
            _wait_for_runs(sources, stop_signals)
            trained_at = _last_trained(sources)
            draw_at = 0.0
            while not stop_signals:
                now = time.monotonic()
                if any(entry.status == "running" for entry in _entries(sources)):
                    trained_at = now
                elif not any(map(holds_runs, sources)) or now - trained_at > PATIENCE_SECONDS:
                    break
                if now >= draw_at:
                    is_first = page is None
                    page = write_runs(sources, out, formats=(), is_live=True)
                    draw_at = now + max(RELOAD_SECONDS, (1 + REST) * (time.monotonic() - now))
                    if is_first:
                        say(f"Open {page.resolve().as_uri()}, which follows the runs.")
                time.sleep(POLL_SECONDS)
        if stop_signals:
            raise Interrupted("Stopped. The runs go on.", stop_signals[0])
        say("Nothing is training." if page is None else "Training has ended.")
        return report(sources, out, formats, options)
    finally:
        if page:
            stop_reloading(page)


def _wait_for_runs(sources: Sequence[Path], stop_signals: list[int]) -> None:
    """A run that was started a moment ago has no folder yet."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    for source in sources:
        if not _entries([source]):
            say(f"Waiting for a run to start in {source}.")
        while not (_entries([source]) or stop_signals) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)


def _last_trained(sources: Sequence[Path]) -> float:
    """Returns when a run last logged, on the monotonic clock."""
    updated = max((entry.updated or 0 for entry in _entries(sources)), default=0)
    return time.monotonic() - max(0, time.time() - updated)


def _entries(sources: Sequence[Path]) -> list[Entry]:
    entries = []
    for source in sources:
        folder, _ = split_step(source)
        if holds_runs(folder):
            entries += list_runs(folder)
        elif (folder / DESCRIPTION).exists():
            entries.append(entry_of(folder))
    return entries

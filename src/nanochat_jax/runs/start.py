"""Opens a run for training: on every host, with its bucket and its metric loggers."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanochat_jax.errors import require
from nanochat_jax.files.storage import differences, write_versioned
from nanochat_jax.runs import buckets, checkpoints
from nanochat_jax.runs.folder import (
    CHECKPOINTS,
    DESCRIPTION,
    FORMAT_VERSION,
    RESULT,
    Run,
    start_run,
)
from nanochat_jax.runs.loggers import open_loggers
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import say
from nanochat_jax.runtime.eager import is_eager


@dataclass(frozen=True)
class _SharedRun(Run):
    """A run that several hosts may train. Only the first touches its files, and tells the rest."""

    send_to_loggers: Callable[[dict[str, Any]], None]

    def result(self) -> dict[str, Any] | None:
        return hosts.on_first(self._unshared().result)

    def metrics(self) -> list[dict[str, Any]]:
        return hosts.on_first(self._unshared().metrics)

    def finish(self, result: dict[str, Any]) -> dict[str, Any]:
        stored = hosts.on_first(lambda: self._unshared().finish(result))
        hosts.on_first(lambda: buckets.upload(self))
        return stored

    def log(self, kind: str, step: int, **values: Any) -> None:
        if hosts.is_first():
            self.send_to_loggers({"kind": kind, "step": step, **values})
            super().log(kind, step, **values)

    def keep_metrics(self, keep: Callable[[dict[str, Any]], bool]) -> None:
        hosts.on_first(lambda: self._unshared().keep_metrics(keep))

    def _unshared(self) -> Run:
        return Run(self.folder, self.description)


@contextmanager
def open_run(
    out: Path,
    settings: dict[str, Any],
    record: dict[str, Any],
    bucket: str | None,
    loggers: Sequence[str],
) -> Iterator[Run]:
    """Creates the run `out` or reopens it, and keeps it locked. Every host calls this.

    A run that has saved work is refused unless it has the same `settings`.
    """
    address = buckets.address(bucket, out)
    with ExitStack() as stack:
        if is_eager():
            out = _copy_if_architecture_was_edited(out, settings, stack)

        def start() -> dict[str, Any]:
            if address:
                buckets.recover(address, out)
            # A run that has a bucket keeps it, whether or not the command names it again.
            with_bucket = settings | {"bucket": address} if address else settings
            run = stack.enter_context(start_run(out, with_bucket, record))
            buckets.upload(run)
            return run.description

        description = hosts.on_first(start)
        send_to_loggers = stack.enter_context(open_loggers(Run(out, description), loggers))
        run = _SharedRun(out, description, send_to_loggers)
        _require_hosts_to_agree(run, settings)
        yield run

        def download() -> None:
            """Lets a host with a disk of its own open the finished run too."""
            if run.bucket and not (out / RESULT).exists():
                buckets.download(run.bucket, out)

        if run.bucket:
            hosts.in_turn(download)


def finished_result(run: Run) -> dict[str, Any] | None:
    """The run's result if it has already finished, in which case the user is told so."""
    result = run.result()
    if not result:
        return None
    say(f"{run.folder} has already finished.")
    cure = f"Remove {run.folder / RESULT} to make it again."
    if result["steps"] not in checkpoints.saved_steps(run):
        say(f"Its last checkpoint is gone. {cure}")
    elif checkpoints.damaged_file(checkpoints.item_path(run, result["steps"], "params")):
        say(f"Its last checkpoint is damaged. {cure}")
    return result


def _require_hosts_to_agree(run: Run, settings: dict[str, Any]) -> None:
    for host, changes in enumerate(hosts.gather(differences(run.description, settings))):
        require(
            not changes,
            f"Host {host} has other settings or data than the first: {'; '.join(changes)}. "
            "Give every host the same command and the same files.",
        )
    require(
        bool(run.bucket) or all(hosts.gather((run.folder / DESCRIPTION).exists())),
        f"Not every host sees {run.folder}, and each saves its part of a checkpoint there. "
        "Use a shared file system, or --system.bucket.",
    )


def _copy_if_architecture_was_edited(out: Path, settings: dict[str, Any], stack: ExitStack) -> Path:
    """Returns the folder to train in.

    Under --debug, a user may add a `print` or a `breakpoint()` to a run's architecture file. The
    run then goes on in a temporary copy, so that the edited code can't spoil the real one.
    """
    if not (out / CHECKPOINTS).exists():
        return out
    description = Run.open(out).description
    original, edited = description["model"]["architecture"], settings["model"]["architecture"]
    if description.get("bucket") or not original or not edited or original == edited:
        return out
    description["model"]["architecture"] = edited
    if differences(description, settings):
        return out  # something else has changed too, which `start_run` will refuse
    say(f"The architecture file has been edited, so this runs on a copy. {out} stays as it is.")
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=out.parent)), out.name)
    shutil.copytree(out, copy, ignore=shutil.ignore_patterns(RESULT))
    write_versioned(copy / DESCRIPTION, FORMAT_VERSION, description)
    return copy

"""What every training stage does with its run folder, at the start and at the end."""

import math
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanochat_jax.config import PretrainConfig, RlConfig, SftConfig
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import require
from nanochat_jax.files.storage import (
    TOKENIZER_NAME,
    differences,
    write_atomically,
    write_versioned,
)
from nanochat_jax.inference.trained import trained_shapes
from nanochat_jax.model import architectures
from nanochat_jax.model.params import flops_per_token, parameter_counts
from nanochat_jax.runs import buckets, checkpoints
from nanochat_jax.runs.folder import (
    ARCHITECTURE,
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
class JobRun(Run):
    """A run that several hosts may train. Only the first touches its files, and tells the rest."""

    mirror: Callable[[dict[str, Any]], None]

    def _plain(self) -> Run:
        return Run(self.folder, self.description)

    def result(self) -> dict[str, Any] | None:
        return hosts.on_first(self._plain().result)

    def metrics(self) -> list[dict[str, Any]]:
        return hosts.on_first(self._plain().metrics)

    def finish(self, result: dict[str, Any]) -> dict[str, Any]:
        stored = hosts.on_first(lambda: self._plain().finish(result))
        hosts.on_first(lambda: buckets.upload(self))
        return stored

    def log(self, kind: str, step: int, **values: Any) -> None:
        if hosts.is_first():
            self.mirror({"kind": kind, "step": step, **values})
            super().log(kind, step, **values)

    def keep_metrics(self, keep: Callable[[dict[str, Any]], bool]) -> None:
        hosts.on_first(lambda: self._plain().keep_metrics(keep))


@contextmanager
def start_job(
    out: Path,
    fixed: dict[str, Any],
    recorded: dict[str, Any],
    config: PretrainConfig | SftConfig | RlConfig,
) -> Iterator[Run]:
    """`start_run`, for every host and with the run's bucket and mirrors."""
    address = buckets.address(config.system.bucket, out)

    def start() -> dict[str, Any]:
        if address:
            buckets.recover(address, out)
        # A run that has a bucket keeps it, whether that is named again or not.
        named = fixed | {"bucket": address} if address else fixed
        run = stack.enter_context(start_run(out, named, recorded))
        buckets.upload(run)
        return run.description

    with ExitStack() as stack:
        out = _stand_in(out, fixed, stack)
        plain = Run(out, hosts.on_first(start))
        run = JobRun(
            out, plain.description, stack.enter_context(open_loggers(plain, config.monitor.log))
        )
        for host, changed in enumerate(hosts.gather(differences(run.description, fixed))):
            require(
                not changed,
                f"Host {host} has other settings or data than the first: {'; '.join(changed)}. "
                "Give every host the same command and the same files.",
            )
        require(
            bool(run.bucket) or all(hosts.gather((out / DESCRIPTION).exists())),
            f"Not every host sees {out}, and each saves its part of a checkpoint there. "
            "Use a shared file system, or --system.bucket.",
        )
        yield run
        if kept := run.bucket:  # so that a host with a disk of its own can open the run too
            hosts.in_turn(lambda: None if (out / RESULT).exists() else buckets.download(kept, out))


def finished_result(run: Run) -> dict[str, Any] | None:
    if result := run.result():
        say(f"{run.folder} has already finished.")
        is_gone = result["steps"] not in checkpoints.saved_steps(run)
        if is_gone or checkpoints.damage(checkpoints.item(run, result["steps"], "params")):
            say(
                f"Its last checkpoint is {'gone' if is_gone else 'damaged'}. "
                f"Remove {run.folder / RESULT} to make it again."
            )
    return result


def furnish(run: Run, tokenizer: Tokenizer) -> None:
    """Stores what the run needs to stand alone, and says what the model is."""
    model = run.model
    if hosts.is_first() and not (run.folder / TOKENIZER_NAME).exists():
        tokenizer.save(run.folder)
    if hosts.is_first() and (own := architectures.find(model)):
        write_atomically(run.folder / ARCHITECTURE, own.source)
    say(
        f"Model: {parameter_counts(model).total():,} parameters; depth {model.depth}, width "
        f"{model.width}, context {model.context:,}, vocabulary {model.vocab_size:,}."
    )
    if run.lora.rank:
        say(f"Only an adapter of rank {run.lora.rank} trains: {_trained(run):,} parameters.")


def cost_figures(run: Run, passes: int = 1) -> dict[str, Any]:
    """The size, the work and the time of a run that has taken its last step."""
    records, recipe = run.metrics(), run.description["recipe"]
    steps = [record for record in records if record["kind"] == "train"]
    compilations = [record for record in records if record["kind"] == "compile"] or [{}]
    mfus = [record["mfu"] for record in steps if "mfu" in record]
    tokens = recipe["steps"] * recipe["batch_tokens"]
    return {
        "parameters": parameter_counts(run.model).total(),
        "trained_parameters": _trained(run),
        "steps": recipe["steps"],
        "batch_tokens": recipe["batch_tokens"],
        "tokens": tokens,
        "targets": sum(record["targets"] for record in steps),
        "flops": passes * tokens * flops_per_token(run.model),
        "compile_seconds": compilations[0].get("seconds"),
        "step_seconds": statistics.median(record["seconds"] for record in steps) if steps else None,
        "train_seconds": sum(record["seconds"] for record in steps),
        "mfu": statistics.median(mfus) if mfus else None,
        **compilations[-1].get("system", {}),
        "synthetic": run.is_synthetic,
    }


def skip_notes(run: Run) -> list[str]:
    steps = [str(record["step"]) for record in run.metrics() if record["kind"] == "skipped"]
    return [f"These steps weren't finite, and were left out: {', '.join(steps)}."] * bool(steps)


def _stand_in(out: Path, fixed: dict[str, Any], stack: ExitStack) -> Path:
    """Under --debug, a run whose architecture file has been edited goes on in a copy."""
    if not (is_eager() and (out / CHECKPOINTS).exists()):
        return out
    stored, edited = Run.open(out).description, fixed["model"]["architecture"]
    if stored.get("bucket") or not edited or stored["model"]["architecture"] in (None, edited):
        return out
    stored["model"]["architecture"] = edited
    if differences(stored, fixed):
        return out  # to be refused
    say(f"The architecture file has been edited, so this runs on a copy. {out} stays as it is.")
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=out.parent)), out.name)
    shutil.copytree(out, copy, ignore=shutil.ignore_patterns(RESULT))
    write_versioned(copy / DESCRIPTION, FORMAT_VERSION, stored)
    return copy


def _trained(run: Run) -> int:
    return sum(math.prod(like.shape) for like in trained_shapes(run.model, run.lora.rank).values())

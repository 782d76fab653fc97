"""`eval`: scores a run on tasks, and saves each score with it. The same call again resumes."""

import functools
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nanochat_jax.config import Device, Dtype, require
from nanochat_jax.evals.measurements import NEEDS_CONSENT, EvalOptions, expand, plan
from nanochat_jax.inference.trained import load
from nanochat_jax.model.architectures import admit_for
from nanochat_jax.runs import checkpoints, scores
from nanochat_jax.runs.folder import Run
from nanochat_jax.runs.scores import BITS_PER_BYTE, CHAT_TASKS, Score
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import aligned, printable, say
from nanochat_jax.runtime.devices import compute_dtype, select_devices
from nanochat_jax.runtime.eager import is_eager


def evaluate(
    folder: Path,
    tasks: Sequence[str] = (),
    options: EvalOptions | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    architecture: Path | None = None,
) -> dict[str, Any]:
    """Without `tasks`: bits per byte, and CORE for a base run or ChatCORE for any other."""
    run, options = Run.open(folder), options or EvalOptions()
    admit_for(run, architecture)
    step = checkpoints.latest_step(run)
    closing, warnings = _closing_bits(run.result_at(step)), []
    if not tasks:
        bits = [BITS_PER_BYTE] * bool(closing or options.data)
        tasks = bits + default_tasks(run.is_base, options)
        if not (run.is_base or options.run_code):
            warnings.append(f"There is no ChatCORE without humaneval. {NEEDS_CONSENT}")
    names, found = expand(tasks, options), []
    require(BITS_PER_BYTE in names or not options.data, "--data is for the task bpb. Add that.")
    if BITS_PER_BYTE in names and not options.data:
        require(bool(closing), f"{folder} has no closing validation. Name a text with --data.")
        names.remove(BITS_PER_BYTE)
        found += closing
        _save(folder, closing[0], {"step": step}, warnings)
    measurements, notes = plan(names, options)
    computed_in = compute_dtype(select_devices(device)[0], dtype)
    settings = {"step": step, "limit": options.limit, "dtype": computed_in}
    model = functools.cache(
        lambda: load(folder, device, dtype, architecture, step, for_scoring=True)
    )
    for name, fingerprint, take in measurements:
        measured = settings | {"fingerprint": fingerprint}
        look_up = functools.partial(scores.find, folder, name, measured)
        earlier = None if is_eager() else hosts.on_first(look_up)
        found.append(Score(**earlier) if earlier else take(model()))
        _save(folder, found[-1], measured, warnings)  # an old one too, which makes it the newest
        say(f"{name}: {found[-1].value:.4f}{', as saved before' * bool(earlier)}")
    means = scores.means(found)
    warnings += notes + [f"{one.name}: {note}" for one in found for note in one.warnings]
    return {
        "step": step,
        "scores": [asdict(score) for score in found],
        "means": [asdict(mean) for mean in means],
        "core": next((mean.value for mean in means if mean.name == "CORE"), None),
        "chatcore": next((mean.value for mean in means if mean.name == "ChatCORE"), None),
        "warnings": list(dict.fromkeys(warnings)),
    }


def describe(found: dict[str, Any]) -> str:
    table = scores.table([Score(**one) for one in found["scores"] + found["means"]])
    return printable("\n".join([aligned(table), *(f"Note: {note}" for note in found["warnings"])]))


def default_tasks(is_base: bool, options: EvalOptions) -> list[str]:
    if is_base:
        return ["core"]
    return [name for name in CHAT_TASKS if options.run_code or name != "humaneval"]


def _closing_bits(result: dict[str, Any]) -> list[Score]:
    """Bits per byte on the run's own held-out text, which the run doesn't keep."""
    if result.get("val_bpb") is None:
        return []
    error, chance = result.get("val_bpb_error"), result.get("val_bpb_chance")
    count = result.get("val_documents", 0)
    return [Score(BITS_PER_BYTE, result["val_bpb"], error, chance, count, count, 0)]


def _save(folder: Path, score: Score, measured: dict[str, Any], warnings: list[str]) -> None:
    try:
        if hosts.is_first() and not is_eager():  # a model being debugged may have been edited
            scores.save(folder, score, measured)
    except OSError as error:
        warnings.append(f"Scores could not be saved in {folder}: {error.strerror}.")

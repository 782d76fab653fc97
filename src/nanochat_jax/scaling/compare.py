"""`compare`: is this idea better than the baseline?

It checks that the idea doesn't peek, and runs a trial (`trial.py`), perhaps again at a larger size
and a longer horizon. Every comparison goes into the folder's ledger. Trials read only half of the
held-out text. The other half stays sealed until --confirm, so many tries can't overfit it.
"""

import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from nanochat_jax.config import BUILT_IN, OptionValues, PretrainConfig
from nanochat_jax.config.commands import CompareOptions
from nanochat_jax.config.settings import preset_changes
from nanochat_jax.errors import require
from nanochat_jax.model.experiments import defined_names
from nanochat_jax.runtime.console import say
from nanochat_jax.scaling import ledger
from nanochat_jax.scaling.ladder import Shape, parse_size
from nanochat_jax.scaling.spec import HORIZON_KEYS, Changes, apply_changes, dotted
from nanochat_jax.scaling.trial import Trial
from nanochat_jax.scaling.workers import Worker, hired
from nanochat_jax.training.recipe import horizon_and_batch

INVALID = {
    **dict.fromkeys(["difference", "interval", "noise", "speedup", "speedup_interval"]),
    **dict.fromkeys(["baseline", "idea", "sweep"]),
    **{"verdict": "invalid", "seeds": 0, "pairs": [], "curves": []},
}


def compare(
    file: Path | None,
    changes: Changes,
    base: PretrainConfig,
    data: Sequence[str],
    out: Path,
    options: CompareOptions,
) -> dict[str, Any]:
    """Compares `base` with the experiment in `file` and the `changes`. Returns its entry."""
    require(bool(file or changes), "Name an experiment's file, or some --changes, or both.")
    name = options.name or ", ".join(
        [*([file.name] if file else []), *(f"{k}={v}" for k, v in changes.items())]
    )
    described = {"name": name, "file": file and str(file), "changes": changes}
    changes = _with_preset_spelled_out(changes)
    for key in changes:
        require(
            key not in ("data", *HORIZON_KEYS) and not key.startswith("monitor."),
            f"--changes can't set {key}. Both sides get the same data, compute and measure.",
        )
    if file:
        changes = changes | {"experiment": str(file)}
    if file and not base.model.architecture:  # so any options are the idea's
        changes = {f"options.{key}": value for key, value in base.model.options.items()} | changes
        base = replace(base, model=replace(base.model, options=OptionValues()))
    larger = parse_size(options.larger) if options.larger else None
    require(larger is None or isinstance(larger, Shape), "--larger takes a shape, as in 6x192.")

    with hired(options.workers, base.device) as workers:
        trial = Trial(base, data, out, options, workers)
        # A mistake is refused before there is a folder.
        require(
            trial.configured(changes) != trial.configured({}),
            "The idea is the baseline itself. Give --changes values that the baseline lacks.",
        )
        ledger.start(out)
        fault, warnings = _check(trial, base, changes, workers[0], out)
        found = INVALID | {"reason": fault} if fault else trial.run(changes)
        trials, repeats = [trial], []
        for what, other in (
            _other_settings(trial, base, larger, options.longer) if not fault else ()
        ):
            say(f"Repeating it {what}.")
            trials.append(Trial(other, data, out, options, workers))
            repeats.append({"setting": what} | trials[-1].run(changes))

    found |= _with_repeats(found, repeats)
    for key in ("train.lr_scale", "train.group_lr.all"):
        if options.tune and key in changes:
            warnings.append(f"The search for the learning rate undoes {key}. Add --no-tune.")
    warnings += [warning for trial in trials for warning in trial.warnings]
    entry = described | found | {"by": options.by, "sealed": options.confirm, "repeats": repeats}
    if options.confirm and (earlier := ledger.other_confirmations(out, entry)):
        warnings.append(f"The sealed text has judged other ideas ({earlier}). Each wears it out.")
    entry |= {"warnings": list(dict.fromkeys(warnings)), "time": time.time()}
    return ledger.add(out, entry | {"new_runs": sum(trial.new_runs for trial in trials)})


def _with_preset_spelled_out(changes: Changes) -> Changes:
    """Replaces the change `preset` by that preset's settings, but for its horizon."""
    if "preset" not in changes:
        return changes
    settings = dotted(preset_changes(str(changes["preset"])))
    others = {key: value for key, value in changes.items() if key != "preset"}
    return {key: value for key, value in settings.items() if key not in HORIZON_KEYS} | others


def _check(
    trial: Trial, base: PretrainConfig, changes: Changes, worker: Worker, out: Path
) -> tuple[str | None, list[str]]:
    """Runs `check` on each side that has a file. Returns why it is invalid, and any warnings."""
    warnings = []
    ours, theirs = (defined_names(trial.configured(each).model) for each in ({}, changes))
    if lost := [name for name in ours if name not in theirs]:
        warnings.append(
            f"The idea's file takes the place of the baseline's, and has no {' or '.join(lost)}. "
            "To keep what the baseline defines, import it there."
        )
    for side, side_changes in (("idea", changes), ("baseline", {})):
        file = apply_changes(base, side_changes).model.architecture
        if file and file not in BUILT_IN:  # the project's own tests check those
            say(f"Checking the {side}.")
            job = {"check": asdict(trial.configured(side_changes).model), "files": [file]}
            for name, (passed, detail) in worker.result_of(job, out / "check.log").items():
                if name == "causal" and not passed:
                    return f"The {side} fails the check of causality: {detail}.", []
                if not passed:
                    warnings.append(f"The {side} fails the check `{name}`: {detail}")
    return None, warnings


def _other_settings(
    trial: Trial, base: PretrainConfig, larger: Any, longer: float | None
) -> list[tuple[str, PretrainConfig]]:
    """Each changes one thing: the larger model keeps the tokens, and the longer run the size."""
    horizon, _ = horizon_and_batch(trial.configured({}).model, base.train)
    settings = []
    if larger:
        config = apply_changes(base, {"train.tokens": horizon})
        settings.append((f"at the size {larger}", replace(config, model=larger.of(config.model))))
    if longer:
        config = apply_changes(base, {"train.tokens": round(longer * horizon)})
        settings.append((f"at {longer:g} times the horizon", config))
    return settings


def _with_repeats(first: dict[str, Any], repeats: list[dict[str, Any]]) -> dict[str, Any]:
    """A verdict that flips in a repeat is undecided. A gain that shrinks there is said to."""
    verdict, sentences = first["verdict"], [first["reason"]]
    for repeat in repeats:
        flips = {first["verdict"], repeat["verdict"]} == {"better", "worse"}
        repeat["shrinks"] = first["verdict"] == "better" and (
            repeat["verdict"] != "better" or repeat["difference"] > first["interval"][1]
        )
        if flips:
            verdict = "undecided"
            sentences.append(f"But it flips {repeat['setting']}, to {repeat['verdict']}.")
        elif repeat["shrinks"] and repeat["verdict"] == "undecided":
            sentences.append(f"The gain isn't shown {repeat['setting']}.")
        elif repeat["shrinks"]:
            sentences.append(
                f"The gain shrinks {repeat['setting']}, to {repeat['difference']:+.4f}."
            )
        else:
            sentences.append(f"The verdict {repeat['setting']} is: {repeat['verdict']}.")
    return {"verdict": verdict, "reason": " ".join(sentences)}

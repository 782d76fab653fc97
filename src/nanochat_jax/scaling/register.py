"""Registers a forecast: writes the `pretrain` settings of the run that it is for, with it in them.

The run continues a sweep. It has the sweep's settings, a shape like the sweep's, and the learning
rate and the batch size that the sweep's search recommends.
"""

import json
import math
import os
import shlex
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from nanochat_jax.config import (
    BUILT_IN,
    ForecastConfig,
    ModelConfig,
    OptionValues,
    PretrainConfig,
    settings,
)
from nanochat_jax.config.commands import FitOptions
from nanochat_jax.errors import UserError, require
from nanochat_jax.files.storage import write_atomically
from nanochat_jax.model.experiments import load_experiment, load_file
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.runs import forecasts
from nanochat_jax.runtime.console import printable, say
from nanochat_jax.scaling.fit.analysis import analyse
from nanochat_jax.scaling.fit.bootstrap import interval
from nanochat_jax.scaling.fit.findings import Analysis
from nanochat_jax.scaling.fit.forecast import Target
from nanochat_jax.scaling.folder import COUNTS, PLAN, Point, Sweep, main_rate
from nanochat_jax.scaling.ladder import RUNGS, WIDTHS, Shape, nearest_rung
from nanochat_jax.scaling.planner import count_all_ways
from nanochat_jax.scaling.spec import apply_changes
from nanochat_jax.training.recipe import nearest_rows, pretraining_schedule


def register(source: Path, options: FitOptions, path: Path, experiment: Path | None) -> Analysis:
    """Fits the sweep, and writes the settings of the run that is forecast as a TOML file."""
    require(
        (source / PLAN).exists(),
        f"{source} doesn't say how its runs were trained. --write-config takes a sweep's folder.",
    )
    require(
        bool(options.optimal or options.predict),
        "--write-config needs the run to plan: a budget in --optimal, or --predict N D.",
    )
    require(
        options.loss in forecasts.UNITS and options.params in (None, *COUNTS.values()),
        f"--write-config takes --loss {' or '.join(forecasts.UNITS)}, and a sweep's count of N.",
    )
    run = LargerRun(Sweep.open(source), experiment)
    analysis = analyse(source, options, run.settle)
    require(
        analysis.table.law not in ("mixture", "repeats"),
        f"--write-config continues sizes or horizons, and isn't for --law {analysis.table.law}.",
    )
    if not analysis.forecast:
        raise UserError(f"{source} gives no forecast to write. {' '.join(analysis.warnings)}")

    ends = interval(analysis.forecast.loss)
    forecast = ForecastConfig(
        loss=round(float(analysis.forecast.loss[0]), 5),
        interval=(round(ends[0], 5), round(ends[1], 5)) if ends else None,
        unit="bpb" if options.loss == "bpb" else "loss",
        form=analysis.forecast.verdict.winner.name,
        made_for=run.made_for,
    )
    command = printable(
        shlex.join(["nanochat", "pretrain", "--config", str(path), "--data", *run.data])
    )
    command = " ".join(command.splitlines()) + " --out RUN"
    notes = [
        f"{analysis.forecast.target.flops:.3g} FLOPs, or {analysis.forecast.reach:,.3g} times "
        "the sweep's largest run. To train it:",
        f"  {command}",
        *(f"Warning: {warning}" for warning in analysis.forecast.warnings + run.warnings),
    ]
    lines = [f"# {note}" for note in notes] + list(_toml(replace(run.config, forecast=forecast)))
    _write_once(path, "\n".join(lines) + "\n")
    analysis.warnings += run.warnings
    say(f"Wrote {path}. To train it: {command}")
    return analysis


class LargerRun:
    """The run that goes on from a sweep. `settle` chooses it."""

    config: PretrainConfig
    made_for: str
    data: list[str]  # as --data takes it

    def __init__(self, sweep: Sweep, experiment: Path | None) -> None:
        self._sweep, self._experiment = sweep, experiment
        self.warnings: list[str] = []

    def settle(self, analysis: Analysis, wanted: Target) -> Target:
        """Returns the run nearest to `wanted` that can be built, in whole steps."""
        sweep = self._sweep
        label = analysis.rows[0].variant or sweep.points[0].variant
        points = [point for point in sweep.points if point.variant == label]
        config = self._settings_of(label)
        counts = {column: count for count, column in COUNTS.items()}
        count = counts[analysis.options.params or "params"]

        def resolved(model: ModelConfig) -> ModelConfig:
            return load_experiment(model).resolve(points[0].config["model"]["vocab_size"])

        def shaped(shape: Shape) -> ModelConfig:
            if points[0].setting.startswith(points[0].shape):  # the sweep named sizes
                return shape.of(config.model)
            return replace(config.model, depth=shape.depth, width=shape.width)

        def size(shape: Shape) -> int:
            return count_all_ways(resolved(shaped(shape)))[count]

        shapes = _shapes_like(points, count, wanted.params)
        shape = nearest_rung(wanted.params, size, shapes)
        available = None if analysis.options.predict else analysis.options.available
        if available and wanted.flops / flops_per_token(resolved(shaped(shape))) > available:
            shape = shapes[min(shapes.index(shape) + 1, len(shapes) - 1)]
        config = replace(config, model=shaped(shape))
        model = resolved(config.model)
        cost = flops_per_token(model)
        tokens = round(wanted.tokens if analysis.options.predict else wanted.flops / cost)
        config = apply_changes(config, {"train.tokens": tokens})

        if tuned := analysis.hyperparameters:
            best = tuned.recommendation(size(shape), tokens)
            # Even if it wasn't searched for, since the best rate holds only beside it.
            batch = nearest_rows(best["batch_tokens"] / model.context) * model.context
            config = apply_changes(config, {"train.batch_tokens": batch})
            if "lr" in tuned.searched:
                factor = best["lr"] / main_rate(pretraining_schedule(model, config.train).rates)
                rounded = float(f"{config.train.group_lr.all * factor:.3g}")
                config = apply_changes(config, {"train.group_lr.all": rounded})

        schedule = pretraining_schedule(model, config.train)
        tokens = schedule.steps * schedule.batch_tokens
        if (epochs := tokens * points[0].epochs / points[0].tokens) > 1:
            self.warnings.append(
                f"The run takes {epochs:.1f} epochs of the sweep's data, and the forecast is for "
                "new data. Prepare more, or plan a shorter run."
            )
        data = sweep.spec["variants"][label]["data"]
        self.config = config
        self.made_for = forecasts.made_for(config, model, schedule.stored(), data)
        self.data = sweep.spec.get("folders", {}).get(label, ["DATA"])
        if len(self.data) == 1:
            self.data = [self.data[0].removesuffix("=1.0")]
        return Target(float(size(shape)), float(tokens), float(tokens * cost))

    def _settings_of(self, label: str) -> PretrainConfig:
        """Returns a variant's settings. An experiment runs only if the user names its file."""
        spec = self._sweep.spec
        variant = spec["variants"][label]
        config = settings.override(PretrainConfig(), {key: spec[key] for key in ("model", "train")})
        config = apply_changes(config, variant["changes"])
        if config.train.rule == "auto":
            config = apply_changes(config, {"train.rule": spec["rule"]})
        stored = variant["architecture"]
        file = os.fspath(self._experiment) if self._experiment else None
        options = OptionValues(variant["options"])
        model = replace(config.model, architecture=stored if stored in BUILT_IN else file)
        require(
            load_file(model).architecture == stored,
            f"--experiment must be the file that {self._sweep.folder} trained with, or none if it "
            "had none.",
        )
        model = replace(model, options=options)
        return replace(config, model=model)


def _shapes_like(points: list[Point], count: str, params: float) -> list[Shape]:
    """Returns the ladder's shapes, or if the sweep has others, those that continue its depths."""
    sizes = {
        Shape(p.config["model"]["depth"], p.config["model"]["width"]): p.params[count]
        for p in points
    }
    if len(sizes) == 1:
        return list(sizes)
    if set(sizes) <= set(RUNGS):
        return RUNGS
    line = np.polynomial.Polynomial.fit(
        np.log(list(sizes.values())), np.log([s.depth for s in sizes]), 1
    )
    depth = max(1, round(math.exp(line(math.log(params)))))
    return [Shape(depth, width) for width in sorted({*WIDTHS, *(shape.width for shape in sizes)})]


def _toml(config: PretrainConfig) -> Iterator[str]:
    """Yields the lines for the settings that aren't at their defaults."""

    def changed(values: dict[str, Any], defaults: dict[str, Any], prefix: str) -> Iterator[str]:
        for name, value in values.items():
            if isinstance(value, dict):
                yield from changed(value, defaults[name], f"{prefix}{name}.")
            elif value is not None and value != defaults.get(name):
                yield f"{prefix}{name} = {json.dumps(value, ensure_ascii=False)}"  # as in TOML

    defaults = asdict(PretrainConfig())
    for section, values in asdict(config).items():
        if isinstance(values, dict) and (lines := list(changed(values, defaults[section], ""))):
            yield from ["", f"[{section}]", *lines]


def _write_once(path: Path, text: str) -> None:
    """A forecast that could be replaced once the run is known would prove nothing."""
    is_free = not path.exists() or (path.is_file() and path.read_bytes() == text.encode())
    require(is_free, f"{path} holds something else. Give --write-config a new name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text)

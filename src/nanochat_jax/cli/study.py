"""The commands of a study: sweep trains models, runs lists them, fit fits them, report draws."""

import dataclasses
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import tyro

from nanochat_jax.cli.flags import (
    DebugFlags,
    Inline,
    PresetFlags,
    Switch,
    experiment_named,
    layered,
    parse,
    parse_pretraining,
    parse_with_settings,
    peek,
    print_json,
    print_result,
    typed_keys,
)
from nanochat_jax.config import PretrainConfig
from nanochat_jax.config.commands import CompareOptions, FitOptions
from nanochat_jax.errors import UserError, require
from nanochat_jax.runtime.console import printable, say
from nanochat_jax.scaling.spec import (
    POINT_MONITOR,
    QUICK_OUT,
    Axes,
    SweepSpec,
    making_way_for,
    parse_changes,
    quick_spec,
    read_spec,
    starter_data,
    with_flags,
)


@dataclass(frozen=True, kw_only=True)
class SweepFlags(DebugFlags):
    """Train a family of models, fit them and draw them. The same command again resumes."""

    out: Path | None = None
    """The folder of the sweep."""
    config: Path | None = None
    """A TOML file that describes the sweep. Flags override it."""
    quick: Switch = False
    """Run a first sweep that takes minutes on a laptop. It needs no other flag."""
    preset: str | None = None
    """The settings to start from, as in pretrain."""
    axes: Inline[Axes]
    grid: tuple[str, ...] = ()
    """Settings to try every combination of: train.lr_scale=0.5,1 or data=a,b,a=3+b=1."""
    variants: tuple[str, ...] = ()
    """Changes to compare with the baseline: plain:model.smear=false,model.backout=false."""
    dry_run: Switch = False
    """Print the plan, and stop."""
    point: int | None = None
    """Train only the point (one model of the sweep) with this index, as a task of a job array."""
    workers: int | None = None
    """How many points to train at once, each on its own cores or GPU.
    None: up to 4 on a CPU, otherwise 1. 0: in this process."""
    json: Switch = False
    """Print the points as JSON, in place of the fit."""


def run_sweep(arguments: list[str]) -> None:
    flags, spec = parse_spec(arguments)
    if flags.out is None and not flags.quick:
        raise UserError("Name the sweep's folder with --out, or try --quick.")
    out = flags.out or QUICK_OUT
    if flags.quick and not spec.axes.data:
        spec = replace(spec, axes=replace(spec.axes, data=starter_data(out)))

    from nanochat_jax.scaling.sweep import sweep

    result = sweep(spec, out, dry_run=flags.dry_run, point=flags.point, workers=flags.workers)
    if flags.json:
        print_json(result)
    if flags.dry_run:
        return
    points = result["points"]
    if flags.point is not None:
        points = [point for point in points if point["point"] == flags.point]
    statuses = [point["status"] for point in points]
    if flags.point is None and "finished" in statuses:
        _fit_and_draw(out, print_fit=not flags.json)
    if "failed" in statuses:
        say(f"{statuses.count('failed')} of the points failed. The same command tries them again.")
        sys.exit(1)


def parse_spec(arguments: list[str]) -> tuple[SweepFlags, SweepSpec]:
    """Returns the flags and the sweep: --quick, then the preset, then the file, then the flags."""
    if arguments and not arguments[0].startswith("-"):  # `sweep FILE` is `sweep --config FILE`
        arguments = ["--config", *arguments]
    spec = quick_spec() if "--quick" in arguments else SweepSpec()
    preset = peek("--preset", arguments)
    if path := peek("--config", arguments):
        spec = read_spec(Path(path), spec, preset)
    elif preset:
        spec = spec.with_preset(preset)

    spec = making_way_for(spec, typed_keys(arguments))

    # The axes so far become the defaults of their flags, in a subclass that is made for them.
    flags_class: type[SweepFlags] = dataclasses.make_dataclass(
        "SweepFlags",
        [("axes", Inline[Axes], dataclasses.field(default=spec.axes))],
        bases=(SweepFlags,),
        frozen=True,
        kw_only=True,
        namespace={"__doc__": SweepFlags.__doc__},
    )
    flags, base = parse_with_settings(flags_class, "sweep", arguments, spec.base)
    spec = replace(spec, axes=flags.axes, base=base)
    return flags, with_flags(spec, flags.grid, flags.variants)


def _fit_and_draw(out: Path, print_fit: bool) -> None:
    from nanochat_jax.reports.report import write_study
    from nanochat_jax.scaling.fit.analysis import analyse
    from nanochat_jax.scaling.fit.mixture import TooFewRuns
    from nanochat_jax.scaling.fit.summary import as_text

    try:
        analysis = analyse(out, FitOptions())
    except TooFewRuns as error:  # the sweep itself has gone well
        say(f"Warning: {error}")
        analysis = analyse(out, FitOptions(law="loss"))
    if print_fit:
        print(as_text(analysis))
    page = write_study(analysis, out)
    say(f"\nThe figures are in {page}")


@dataclass(frozen=True, kw_only=True)
class CompareFlags(DebugFlags, PresetFlags):
    """Find out whether an idea is better than the baseline. pretrain's flags hold for both."""

    file: tyro.conf.Positional[Path | None] = None
    """The idea, as an experiment's Python file. Its code is run."""
    changes: tuple[str, ...] = ()
    """Settings that only the idea gets, such as model.smear=false or preset=fast."""
    data: list[str]
    """A folder that `nanochat prepare` wrote, or a mixture of them, each as DIR=WEIGHT."""
    out: Path
    """The folder of the ledger, and of all its runs."""
    how: Inline[CompareOptions] = field(default_factory=CompareOptions)
    json: Switch = False
    """Print the trial as JSON."""


def run_compare(arguments: list[str]) -> None:
    defaults = PretrainConfig(monitor=POINT_MONITOR)
    # Unless the baseline has an experiment too, the flags --options.NAME are those of the idea.
    file = next((word for word in arguments if word.endswith(".py") and "=" not in word), None)
    baseline_file = experiment_named(arguments) or layered(defaults, arguments).model.architecture
    is_only_file = bool(file) and not baseline_file
    if is_only_file:
        arguments = [*arguments, "--experiment", str(file)]
    flags, base = parse_pretraining(CompareFlags, "compare", arguments, defaults)
    if is_only_file:
        base = replace(base, model=replace(base.model, architecture=None))

    from nanochat_jax.reports.comparison import write_comparison
    from nanochat_jax.scaling import ledger
    from nanochat_jax.scaling.compare import compare

    require(file not in flags.changes, f"Put {file} before --changes.")
    changes = parse_changes(base, flags.changes)
    entry = compare(flags.file, changes, base, flags.data, flags.out, flags.how)
    page = write_comparison(flags.out, entry)
    print_result(entry, flags.json, ledger.describe)
    say(f"\nThe ledger and the figures are in {page}")


@dataclass(frozen=True)
class FitFlags:
    """Fit scaling laws to a sweep or to any table of runs, and forecast a larger run."""

    source: tyro.conf.Positional[Path]
    """A sweep's folder, or a CSV with a row for each run."""
    options: Inline[FitOptions] = field(default_factory=FitOptions)
    write_config: Path | None = None
    """Write pretrain's settings for the run of --optimal or --predict, with its forecast."""
    experiment: Path | None = None
    """For --write-config: the Python file that the sweep trained with. Its code is run."""
    json: Switch = False
    """Print the result as JSON."""


def run_fit(arguments: list[str]) -> None:
    flags = parse(FitFlags, "fit", arguments)

    from nanochat_jax.scaling.fit.analysis import analyse
    from nanochat_jax.scaling.fit.result import as_result
    from nanochat_jax.scaling.fit.summary import as_text

    if flags.write_config:
        from nanochat_jax.scaling.register import register  # which imports JAX

        analysis = register(flags.source, flags.options, flags.write_config, flags.experiment)
    else:
        require(not flags.experiment, "--experiment is for --write-config. Add that.")
        analysis = analyse(flags.source, flags.options)
    if flags.json:
        print_json(as_result(analysis))
    else:
        print(as_text(analysis))


@dataclass(frozen=True)
class RunsFlags:
    """List the runs below a folder: whether each is training, how far it has come, and its loss."""

    folder: tyro.conf.Positional[Path] = Path()
    """The folder to look in, at any depth."""
    json: Switch = False
    """Print the list as JSON."""


def run_runs(arguments: list[str]) -> None:
    flags = parse(RunsFlags, "runs", arguments)

    from nanochat_jax.reports.listing import describe, list_runs

    entries = list_runs(flags.folder)
    if flags.json:
        print_json([dataclasses.asdict(entry) for entry in entries])
    else:
        print(printable(describe(entries)))


@dataclass(frozen=True)
class ReportFlags:
    """Write one HTML page, and its figures as files. A sweep or a CSV takes the flags of fit."""

    sources: tyro.conf.Positional[list[Path]]
    """A sweep, a CSV, or any number of runs, of RUN@STEP and of folders that hold runs."""
    out: Path | None = None
    """The page, or a folder for it. None: in the one folder that is named, and otherwise here."""
    formats: tuple[Literal["png", "svg", "pdf"], ...] = ("png", "svg")
    """The file formats of the figures."""
    live: Switch = False
    """Keep drawing the page while the runs train. A browser that shows it reloads it."""
    options: Inline[FitOptions] = field(default_factory=FitOptions)


def run_report(arguments: list[str]) -> None:
    flags = parse(ReportFlags, "report", arguments)

    from nanochat_jax.reports.live import watch
    from nanochat_jax.reports.report import report

    write = watch if flags.live else report
    print(write(flags.sources, flags.out, flags.formats, flags.options))

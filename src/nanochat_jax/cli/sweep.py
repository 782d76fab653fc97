import dataclasses
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from nanochat_jax.cli.flags import DebugFlags, Inline, Switch, parse_over, peek, print_json
from nanochat_jax.errors import UserError
from nanochat_jax.runtime.console import say
from nanochat_jax.scaling import spec as quick
from nanochat_jax.scaling.spec import Axes, SweepSpec, read_spec, with_flags


@dataclass(frozen=True, kw_only=True)
class Flags(DebugFlags):
    """Train a family of models, fit them and draw them. The same command again resumes."""

    out: Path | None = None
    """The folder of the sweep."""
    config: Path | None = None
    """A TOML file that describes the sweep. Flags override it."""
    quick: Switch = False
    """A first sweep that takes minutes on a laptop. It needs no other flag."""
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
    """Run only the point with this index, as one task of a job array."""
    workers: int | None = None
    """Points at once, each on its own cores or GPU. None: up to 4 on a CPU, otherwise 1.
    0: in this process."""
    json: Switch = False
    """Print the points as JSON, in place of the fit."""


def main(arguments: list[str]) -> None:
    flags, spec = parse_spec(arguments)
    out = flags.out or (quick.OUT if flags.quick else None)
    if out is None:
        raise UserError("Name the sweep's folder with --out, or try --quick.")
    if flags.quick and not spec.axes.data:
        spec = replace(spec, axes=replace(spec.axes, data=quick.starter_data(out)))

    from nanochat_jax.scaling.sweep import sweep

    result = sweep(spec, out, dry_run=flags.dry_run, point=flags.point, workers=flags.workers)
    statuses = [row["status"] for row in result["points"] if flags.point in (None, row["point"])]
    if flags.json:
        print_json(result)
    if not flags.dry_run and flags.point is None and "finished" in statuses:
        _conclude(out, is_quiet=flags.json)
    if not flags.dry_run and "failed" in statuses:
        say(f"{statuses.count('failed')} of the points failed. The same command tries them again.")
        sys.exit(1)


def parse_spec(arguments: list[str]) -> tuple[Flags, SweepSpec]:
    if arguments and not arguments[0].startswith("-"):
        arguments = ["--config", *arguments]
    spec = quick.quick_spec() if "--quick" in arguments else SweepSpec()
    preset = peek("--preset", arguments)
    if path := peek("--config", arguments):
        spec = read_spec(Path(path), spec, preset)
    elif preset:
        spec = spec.with_preset(preset)
    with_defaults: type[Flags] = dataclasses.make_dataclass(
        "Flags",
        [("axes", Inline[Axes], dataclasses.field(default=spec.axes))],
        bases=(Flags,),
        frozen=True,
        kw_only=True,
        namespace={"__doc__": Flags.__doc__},
    )
    flags, base = parse_over(with_defaults, "sweep", arguments, spec.base)
    return flags, with_flags(replace(spec, axes=flags.axes, base=base), flags.grid, flags.variants)


def _conclude(out: Path, is_quiet: bool) -> None:
    from nanochat_jax.reports.report import write_study
    from nanochat_jax.scaling.fit.analysis import analyse
    from nanochat_jax.scaling.fit.options import FitOptions
    from nanochat_jax.scaling.fit.summary import as_text

    found = analyse(out, FitOptions())
    if not is_quiet:
        print(as_text(found))
    say(f"\nThe figures are in {write_study(found, out)}")

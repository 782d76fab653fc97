"""What a sweep is asked to do, as read from a TOML file and flags. docs/sweeps.md describes both.

A `SweepSpec` has the settings that all points start from, and three ways to vary them: the axes
(sizes, horizons and seeds), a grid of any settings, and named variants.
"""

import itertools
import math
import operator
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from nanochat_jax.config import MonitorConfig, PretrainConfig, settings
from nanochat_jax.config.limits import MOST_POINTS, require_within_limits
from nanochat_jax.errors import UserError, require, require_at_least, suggestion
from nanochat_jax.runtime.console import say
from nanochat_jax.scaling.folder import STARTER_DATA, Sweep

BASELINE = "baseline"
SIZE_KEYS = ("model.depth", "model.width")
HORIZON_KEYS = tuple(f"train.{name}" for name in (*settings.HORIZONS, "tokens_per_parameter"))
LONGEST_COOLDOWN = 0.8  # which leaves room for the warmup
# Samples and mid-run validations would take longer than a small point's training.
POINT_MONITOR = MonitorConfig(val_every=0, samples=False, keep_checkpoints=1)

# `sweep --quick` is a first sweep, which two CPU cores finish in minutes.
QUICK_OUT = Path("runs/first-sweep")
QUICK_TEXT = "tinystories:2MB"
QUICK_BUDGETS = (4e10, 8e10, 1.6e11, 3.2e11)

# A whole value in quotes, in a flag. The apostrophe in a name such as bob's opens none.
QUOTED = r"""(?<![^=,\s])(?:"[^"]*"|'[^']*')"""

Kind = Literal["scale_n", "scale_d", "scale_c", "grid"]
Changes = dict[str, Any]  # by dotted key, such as train.lr_scale, or data
Grid = dict[str, list[Any]]  # the values to try, by dotted key


@dataclass(frozen=True)
class Axes:
    """What the points range over."""

    kind: Kind | None = None
    """Sizes at fixed data, data at a fixed size, IsoFLOP curves, or any product. None: inferred."""
    data: tuple[str, ...] = ()
    """A folder that `nanochat prepare` wrote, or a mixture of them, each as DIR=WEIGHT."""
    sizes: tuple[str, ...] = ()
    """Each a count of parameters without lookup tables, such as 50k, or DEPTHxWIDTH."""
    tokens: tuple[int, ...] = ()
    """Horizons in tokens."""
    budgets: tuple[float, ...] = ()
    """Horizons in FLOPs. In scale_c without sizes, each gets five around a first guess."""
    seeds: int = 1
    """Runs of each point, with seeds counted up from --seed."""
    bracket: int = 3
    """The most sizes that scale_c adds to a budget whose best size is at an edge."""
    search: tuple[Literal["lr", "batch"], ...] = ()
    """Search for each point's best learning rate, batch size or both, by factors of 2.
    The grid grows until the optimum lies inside it."""
    mixtures: int = 0
    """Also train on this many mixtures of the sets under --data, drawn evenly."""
    cooldown: float | None = None
    """Take a size's horizons from one trunk, by cooldown branches.
    Each decays the learning rate over this share of its steps, such as 0.2."""

    def __post_init__(self) -> None:
        require_at_least(1, "", self, "seeds")
        require_at_least(0, "", self, "bracket", "mixtures")
        require(self.mixtures <= MOST_POINTS, f"mixtures must be {MOST_POINTS:,} or less.")
        require(
            self.cooldown is None or 0 < self.cooldown <= LONGEST_COOLDOWN,
            f"cooldown is a share of the steps, above 0 and up to {LONGEST_COOLDOWN}, such as 0.2.",
        )
        require_within_limits("", self, "seeds")
        for name in ("tokens", "budgets"):
            is_in_range = all(1 <= horizon < math.inf for horizon in getattr(self, name))
            require(is_in_range, f"{name} must be 1 or more.")

    def checked_kind(self) -> Kind:
        """Returns the kind that was named, if the axes suit it, or else the one that they imply."""
        require(not (self.tokens and self.budgets), "Give tokens or budgets, not both.")
        suits_scale_n = len(self.sizes) > 1 and len(self.tokens) <= 1 and not self.budgets
        suits_scale_d = len(self.tokens) > 1 and len(self.sizes) <= 1
        if self.kind == "scale_c" and not self.budgets:
            raise UserError("scale_c takes budgets, as in --budgets 1e11 3e11 1e12.")
        if self.kind == "scale_n" and not suits_scale_n:
            raise UserError(
                "scale_n takes several sizes and one horizon, "
                "as in --sizes 30k 100k 300k --tokens 1e6."
            )
        if self.kind == "scale_d" and not suits_scale_d:
            raise UserError(
                "scale_d takes several horizons and one size, "
                "as in --tokens 2e5 6e5 2e6 --sizes 100k."
            )
        if self.kind:
            return self.kind
        if self.budgets and len(self.sizes) != 1:  # one size is no search for the best
            return "scale_c"
        if suits_scale_n:
            return "scale_n"
        if suits_scale_d:
            return "scale_d"
        return "grid"


@dataclass(frozen=True)
class SweepSpec:
    """Everything that describes a sweep."""

    axes: Axes = field(default_factory=Axes)
    base: PretrainConfig = field(default_factory=lambda: PretrainConfig(monitor=POINT_MONITOR))
    grid: Grid = field(default_factory=dict)
    variants: dict[str, Changes] = field(default_factory=dict)
    typed: frozenset[str] = frozenset()  # the dotted keys that flags have set

    def with_preset(self, name: str) -> "SweepSpec":
        return replace(self, base=replace(settings.preset(name), monitor=self.base.monitor))

    def require_few_enough_points(self) -> None:
        """Counts the points by arithmetic, since listing too many would fill the memory."""
        axes = self.axes
        factors = [
            axes.seeds,
            len(set(axes.tokens + axes.budgets)) or 1,
            len({BASELINE, *self.variants}) + axes.mixtures,
            *map(len, self.grid.values()),
        ]
        count = math.prod(factors)
        require(
            count <= MOST_POINTS,
            f"That is {count:,} points or more. A sweep takes {MOST_POINTS:,}.",
        )

    def scale_grid(self) -> Grid:
        """Returns the grid's keys that set N or D. They make points of one law, not variants."""
        return {key: values for key, values in self.grid.items() if key in SIZE_KEYS + HORIZON_KEYS}

    def labelled_variants(self) -> dict[str, Changes]:
        """Returns each named variant with each combination of the grid's other keys, by label.

        The baseline is first.
        """
        from nanochat_jax.scaling.mixtures import drawn_mixtures  # which imports NumPy

        left_out = (*SIZE_KEYS, *HORIZON_KEYS, "seed")
        grid = {key: values for key, values in self.grid.items() if key not in left_out}
        labelled = {}
        drawn = drawn_mixtures(self.axes.data, self.axes.mixtures)
        mixtures = {name: {"data": data} for name, data in drawn.items()}
        for name, changes in {BASELINE: Changes(), **mixtures, **self.variants}.items():
            for key in changes:
                if key in self.grid:
                    raise UserError(f"The grid and the variant {name} both set {key}. Keep one.")
            for grid_label, grid_changes in combinations(grid):
                if not grid:
                    label = name
                elif name == BASELINE:
                    label = grid_label
                else:
                    label = f"{name}, {grid_label}"
                labelled[label] = changes | grid_changes
        return labelled


def read_spec(path: Path, spec: SweepSpec, preset: str | None = None) -> SweepSpec:
    """Returns `spec` with a TOML file laid over it. `preset` replaces the file's own."""
    with settings.reading_toml(path) as content:
        return with_settings(spec, content, preset)


def with_settings(spec: SweepSpec, content: dict[str, Any], preset: str | None = None) -> SweepSpec:
    """Returns `spec` with `content` laid over it, which is nested as in a TOML file."""
    remaining = {key.lower(): value for key, value in content.items()}
    require(len(remaining) == len(content), "A setting is there twice, in two cases. Keep one.")
    file_preset = remaining.pop("preset", None)
    if preset or file_preset:
        spec = spec.with_preset(str(preset or file_preset))
    grid_section = _section(remaining.pop("grid", {}), "grid")
    variants_section = _section(remaining.pop("variants", {}), "variants")

    axis_names = [axis.name for axis in fields(Axes)]
    names = axis_names + [setting.name for setting in fields(PretrainConfig)]
    for key in remaining:
        if key not in names:
            hint = suggestion(key, [*names, "preset", "grid", "variants"])
            raise UserError(f"There is no setting {key}. {hint}")
    axes = {name: remaining.pop(name) for name in axis_names if name in remaining}
    if axes.get("sizes"):
        axes["sizes"] = [str(size) for size in _as_list(axes["sizes"])]
    spec = replace(
        spec, axes=settings.override(spec.axes, axes), base=settings.override(spec.base, remaining)
    )

    variants = {
        name: dotted(_section(section, f"variants.{name}"))
        for name, section in variants_section.items()
    }
    grid = {key: _as_list(values) for key, values in dotted(grid_section).items()}
    for key, values in grid.items():
        require(bool(values), f"The grid has no values for {key}. Give it some, or remove it.")
        if len(values) == 1:
            _check_commas(key, str(values[0]), is_flag=False)
    return _extended(spec, grid, variants)


def making_way_for(spec: SweepSpec, typed: set[str]) -> SweepSpec:
    """Drops what a file or --quick has set, where it would overrule a flag that was `typed`."""
    axes = spec.axes
    if "tokens" in typed and axes.budgets:
        axes = replace(axes, budgets=(), kind=None if axes.kind == "scale_c" else axes.kind)
    if "budgets" in typed and axes.tokens:
        axes = replace(axes, tokens=(), kind=axes.kind if axes.kind == "grid" else None)
    grid = {}
    for key, values in spec.grid.items():
        if key in typed and key != "data":  # a grid of data is often run beside a --data
            say(f"Note: the flag for {key} takes the place of the file's grid of it.")
        else:
            grid[key] = values
    return replace(spec, axes=axes, grid=grid, typed=frozenset(typed))


def with_flags(spec: SweepSpec, grid: Sequence[str], variants: Sequence[str]) -> SweepSpec:
    """Adds grids written as KEY=A,B and variants written as NAME:KEY=A,KEY=B."""
    new_grid: Grid = {}
    for text in grid:
        key, values = _split_assignment(text, "--grid train.lr_scale=0.5,1")
        require(key not in new_grid, f"--grid has {key} twice. List its values once, with commas.")
        _check_commas(key, text, is_flag=True)
        new_grid[key] = [_parse_value(key, value) for value in _split_at_commas(values)]
        if len(new_grid[key]) == 1:
            _check_commas(key, str(new_grid[key][0]), is_flag=False)

    new_variants: dict[str, Changes] = {}
    example = "--variants no_smear:model.smear=false"
    for text in variants:
        name, _, changes = text.partition(":")
        pairs = [_split_assignment(change or text, example) for change in _split_at_commas(changes)]
        require(bool(name and changes), f"{text!r} needs a name first, as in {example}.")
        require(name not in new_variants, f"Two variants are named {name}. Rename one.")
        require(len(dict(pairs)) == len(pairs), f"The variant {name} sets a key twice. Keep one.")
        new_variants[name] = {key: _parse_value(key, value) for key, value in pairs}
    return _extended(spec, new_grid, new_variants)


def parse_changes(base: PretrainConfig, texts: Sequence[str]) -> Changes:
    """Reads changes that are written as KEY=VALUE, or as several of those with commas."""
    changes: Changes = {}
    for text in texts:
        for change in _split_at_commas(text):
            key, value = _split_assignment(change, "--changes model.smear=false")
            require(key not in changes, f"--changes sets {key} twice. Keep one.")
            is_setting = key != "preset"
            changes[key] = _checked(base, key, _parse_value(key, value)) if is_setting else value
    return changes


def quick_spec() -> SweepSpec:
    """Returns what `sweep --quick` starts from."""
    spec = SweepSpec(Axes(kind="scale_c", budgets=QUICK_BUDGETS, bracket=1))
    return replace(spec, base=apply_changes(spec.base, {"model.context": 64}))


def starter_data(out: Path) -> tuple[str]:
    """Prepares a little text as bytes for `sweep --quick`, inside the sweep's folder."""
    from nanochat_jax.data.prepare import prepare
    from nanochat_jax.data.sources import choose_text

    folder = out / STARTER_DATA
    with Sweep.locked(out):
        prepare([choose_text(folder, QUICK_TEXT)], folder, tokenizer="bytes")
    return (str(folder),)


def combinations(grid: Grid) -> Iterator[tuple[str, Changes]]:
    """Yields each combination of a grid's values, with a label. An empty grid has one."""
    for values in itertools.product(*grid.values()):
        # Sorted, so that the order of the grid's keys can't change a label.
        changes = dict(sorted(zip(grid, values, strict=True)))
        label = ", ".join(f"{key}={_show_value(value)}" for key, value in changes.items())
        yield label, changes


def apply_changes(config: PretrainConfig, changes: Changes) -> PretrainConfig:
    """Returns `config` with the changes made, except for `data`, which isn't part of it."""
    nested: dict[str, Any] = {}
    for key, value in changes.items():
        if key == "data":
            continue
        *sections, name = key.split(".")
        inner = nested
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[name] = value
    return settings.override(config, nested)


def _check_commas(key: str, text: str, *, is_flag: bool) -> None:
    """Refuses a grid whose commas may be meant the other way: to part values, or thousands.

    In a flag they part values, but 512,000 is surely one number. In a file's string they part
    thousands, since a file has lists, but "128,256" may well be two numbers.
    """
    if is_flag and re.search(r",0\d\d\b", re.sub(QUOTED, "", text)):
        raise UserError(f"Commas part the values of --grid {text}. Write a number as in 1e6 or 1M.")
    if not is_flag and re.fullmatch(r"\s*[1-9]\d{0,2}(,[1-9]\d\d)+\s*", text):
        raise UserError(
            f"The grid's {key} = {text!r} could be one number or several. "
            "Write a list, as in [128, 256]."
        )


def _extended(spec: SweepSpec, grid: Grid, variants: dict[str, Changes]) -> SweepSpec:
    """Adds to the grid and the variants.

    Every value is checked here, while a mistake can still be traced to its file.
    """
    for name, changes in variants.items():
        require("seed" not in changes, f"The variant {name} sets the seed. Use seeds for that.")
    all_grid = dict(spec.grid)
    for key, values in grid.items():
        all_grid[key] = list(dict.fromkeys(_checked(spec.base, key, value) for value in values))
    all_variants = dict(spec.variants)
    for name, changes in variants.items():
        all_variants[name] = {key: _checked(spec.base, key, changes[key]) for key in changes}
    return replace(spec, grid=all_grid, variants=all_variants)


def _checked(base: PretrainConfig, key: str, value: Any) -> Any:
    """Returns a valid value in its setting's type, so that 1 and 1.0 label the same variant."""
    if key == "data":
        sets = value.split("+") if isinstance(value, str) else value
        return settings.override(Axes(), {"data": sets}).data
    changed = apply_changes(base, {key: value})
    if key.startswith("options."):  # only the experiment's file knows their types
        return tuple(value) if isinstance(value, list) else value
    return operator.attrgetter("model.architecture" if key == "experiment" else key)(changed)


def _section(value: Any, name: str) -> dict[str, Any]:
    require(isinstance(value, dict), f"{name} is a section: write its settings under [{name}].")
    return value


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def dotted(section: Mapping[str, Any], prefix: str = "") -> Changes:
    """Turns nested sections into dotted keys."""
    flat: Changes = {}
    for key, value in section.items():
        name = prefix + key.replace("-", "_").lower()
        changes = dotted(value, f"{name}.") if isinstance(value, dict) else {name: value}
        for setting in changes:
            require(setting not in flat, f"{setting} is set twice. Keep one.")
        flat |= changes
    return flat


def _split_assignment(text: str, example: str) -> tuple[str, str]:
    match = re.fullmatch(r"\s*([\w.-]+)\s*=(.+)", text)
    if not match:
        raise UserError(f"{text!r} is not KEY=VALUE. Write it as in {example}.")
    return match[1].replace("-", "_").lower(), match[2]


def _split_at_commas(text: str) -> list[str]:
    """Splits a flag's text at the commas that aren't in quotes."""
    parts = [""]
    for piece in re.findall(f"{QUOTED}|.", text, re.DOTALL):
        if piece == ",":
            parts.append("")
        else:
            parts[-1] += piece
    return parts


def _parse_value(key: str, text: str) -> Any:
    """Reads true, false or an integer as TOML would. All else stays text, without its quotes."""
    text = text.strip()
    if re.fullmatch(QUOTED, text):
        return text[1:-1]
    if key == "data":
        return text
    try:
        value = tomllib.loads(f"v = {text.lower()}")["v"]
    except tomllib.TOMLDecodeError:
        return text
    # TOML would make 100 of 100.000, which the setting's own check refuses as ambiguous.
    return text if isinstance(value, float | str) else value


def _show_value(value: Any) -> str:
    """Writes a value for a label, as a flag would have it."""
    if isinstance(value, tuple):  # a mixture of data, or an option's numbers
        return "+".join(os.path.normpath(str(item)) for item in value)
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)

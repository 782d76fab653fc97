"""What a sweep is asked to do, from a TOML file and flags. docs/sweeps.md describes both."""

import itertools
import math
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from nanochat_jax.config import MonitorConfig, PretrainConfig, settings
from nanochat_jax.errors import UserError, require, require_at_least, suggestion
from nanochat_jax.scaling.folder import STARTER_DATA, Sweep

BASELINE = "baseline"
SIZE_KEYS = ("model.depth", "model.width")
HORIZON_KEYS = tuple(f"train.{name}" for name in (*settings.HORIZONS, "tokens_per_parameter"))
# Samples and mid-run validations would take longer than a small point's training.
POINT_MONITOR = MonitorConfig(val_every=0, samples=False, keep_checkpoints=1)
_NUMBER_OR_LIST = re.compile(r"\s*[1-9]\d{0,2}(,[1-9]\d\d)+\s*")

Kind = Literal["scale_n", "scale_d", "scale_c", "grid"]
Changes = dict[str, Any]  # by dotted key, such as train.lr_scale, or data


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

    def __post_init__(self) -> None:
        require_at_least(1, "", self, "seeds")
        require_at_least(0, "", self, "bracket")
        for name in ("tokens", "budgets"):
            require(
                all(1 <= v < math.inf for v in getattr(self, name)), f"{name} must be 1 or more."
            )

    def checked_kind(self) -> Kind:
        require(not (self.tokens and self.budgets), "Give tokens or budgets, not both.")
        fitting = {
            "scale_c": bool(self.budgets),
            "scale_n": len(self.sizes) > 1 and len(self.tokens) <= 1 and not self.budgets,
            "scale_d": len(self.tokens) > 1 and len(self.sizes) <= 1,
            "grid": True,
        }
        needs = {
            "scale_c": "budgets, as in --budgets 1e11 3e11 1e12",
            "scale_n": "several sizes and one horizon, as in --sizes 30k 100k 300k --tokens 1e6",
            "scale_d": "several horizons and one size, as in --tokens 2e5 6e5 2e6 --sizes 100k",
        }
        is_one_model = bool(self.budgets) and len(self.sizes) == 1
        inferred = "grid" if is_one_model else next(name for name, fits in fitting.items() if fits)
        kind: Any = self.kind or inferred
        require(fitting[kind], f"{kind} takes {needs.get(kind)}.")
        return kind


@dataclass(frozen=True)
class SweepSpec:
    axes: Axes = field(default_factory=Axes)
    base: PretrainConfig = field(default_factory=lambda: PretrainConfig(monitor=POINT_MONITOR))
    grid: dict[str, list[Any]] = field(default_factory=dict)
    variants: dict[str, Changes] = field(default_factory=dict)

    def with_preset(self, name: str) -> "SweepSpec":
        return replace(self, base=replace(settings.preset(name), monitor=self.base.monitor))

    def labelled_variants(self) -> dict[str, Changes]:
        """Each named variant with each combination of the grid's keys. The baseline is first."""
        grid = {k: v for k, v in self.grid.items() if k not in (*SIZE_KEYS, *HORIZON_KEYS, "seed")}
        labelled = {}
        for name, changes in {BASELINE: Changes(), **self.variants}.items():
            for key in changes.keys() & self.grid.keys():
                raise UserError(f"The grid and the variant {name} both set {key}. Keep one.")
            for label, cell in product(grid):
                parts = [name] * (name != BASELINE or not grid) + [label] * bool(label)
                labelled[", ".join(parts)] = changes | cell
        return labelled

    def scale_grid(self) -> dict[str, list[Any]]:
        """The grid's keys that set N or D. They make points of one law, not variants."""
        return {k: v for k, v in self.grid.items() if k in (*SIZE_KEYS, *HORIZON_KEYS)}


def product(grid: dict[str, list[Any]]) -> Iterator[tuple[str, Changes]]:
    for values in itertools.product(*grid.values()):
        cell = dict(
            sorted(zip(grid, values, strict=True))
        )  # so that the order can't change a label
        yield ", ".join(f"{key}={_shown(value)}" for key, value in cell.items()), cell


def apply(config: PretrainConfig, changes: Changes) -> PretrainConfig:
    nested: dict[str, Any] = {}
    for key, value in changes.items():
        section, dot, name = key.partition(".")
        if key != "data":
            nested[section] = {**nested.get(section, {}), name: value} if dot else value
    return settings.override(config, nested)


def read_spec(path: Path, spec: SweepSpec, preset: str | None = None) -> SweepSpec:
    """`spec` with the file laid over it. `preset` replaces the file's own."""
    with settings.reading_toml(path) as content:
        return with_settings(spec, content, preset)


def with_settings(spec: SweepSpec, content: dict[str, Any], preset: str | None = None) -> SweepSpec:
    """`content` is as in a TOML file."""
    lowered = {key.lower(): value for key, value in content.items()}
    require(len(lowered) == len(content), "A setting is there twice, in two cases. Keep one.")
    content = lowered
    own_preset = content.pop("preset", None)
    if name := preset or own_preset:
        spec = spec.with_preset(str(name))
    grid = _flatten(_table(content.pop("grid", {}), "grid"))
    variants = _table(content.pop("variants", {}), "variants")
    names = [f.name for f in (*fields(Axes), *fields(PretrainConfig))]
    for key in content.keys() - set(names):
        hint = suggestion(key, [*names, "preset", "grid", "variants"])
        raise UserError(f"There is no setting {key}. {hint}")
    axes = {f.name: content.pop(f.name) for f in fields(Axes) if f.name in content}
    if sizes := axes.get("sizes"):
        axes["sizes"] = [str(s) for s in (sizes if isinstance(sizes, list | tuple) else [sizes])]
    return _extended(
        replace(
            spec,
            axes=settings.override(spec.axes, axes),
            base=settings.override(spec.base, content),
        ),
        {key: list(v) if isinstance(v, list | tuple) else [v] for key, v in grid.items()},
        {name: _flatten(_table(v, f"variants.{name}")) for name, v in variants.items()},
    )


def with_flags(spec: SweepSpec, grid: Sequence[str], variants: Sequence[str]) -> SweepSpec:
    """Adds grids written as KEY=A,B and variants written as NAME:KEY=A,KEY=B."""
    columns = {}
    for text in grid:
        key, values = _assignment(text, "--grid train.lr_scale=0.5,1")
        require(key not in columns, f"--grid has {key} twice. List its values once, with commas.")
        require(
            not re.search(r",0\d\d\b", values),
            f"Commas part the values of --grid {text}. Write a number as in 1e6 or 1M.",
        )
        columns[key] = [_value(key, value) for value in values.split(",")]
    named = {}
    for text in variants:
        name, _, changes = text.partition(":")
        example = "--variants no_smear:model.smear=false"
        pairs = [_assignment(change or text, example) for change in changes.split(",")]
        require(bool(name and changes), f"{text!r} needs a name first, as in {example}.")
        require(name not in named, f"Two variants are named {name}. Rename one.")
        named[name] = {key: _value(key, value) for key, value in pairs}
    return _extended(spec, columns, named)


def _extended(spec: SweepSpec, grid: dict[str, list[Any]], named: dict[str, Changes]) -> SweepSpec:
    """Checks every value now, while a mistake can still be traced to its file."""

    def checked(key: str, value: Any) -> Any:
        if key == "data":
            sets = value.split("+") if isinstance(value, str) else value
            return settings.override(Axes(), {"data": sets}).data
        found: Any = apply(spec.base, {key: value})
        for part in key.split("."):
            found = getattr(found, part)
        return found  # in the setting's type, so that 1 and 1.0 label the same variant

    for key, values in grid.items():
        require(bool(values), f"The grid has no values for {key}. Give it some, or remove it.")
        require(
            len(values) > 1 or not _NUMBER_OR_LIST.fullmatch(str(values[0])),
            f"The grid's {key} = {values[0]!r} could be one number or several. "
            "Write a list, as in [128, 256].",
        )
    for name, changes in named.items():
        require("seed" not in changes, f"The variant {name} sets the seed. Use seeds for that.")
    columns = {k: list(dict.fromkeys(checked(k, v) for v in values)) for k, values in grid.items()}
    variants = {name: {k: checked(k, v) for k, v in c.items()} for name, c in named.items()}
    return replace(spec, grid=spec.grid | columns, variants=spec.variants | variants)


def _table(value: Any, name: str) -> dict[str, Any]:
    require(isinstance(value, dict), f"{name} is a section: write its settings under [{name}].")
    return value


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Changes:
    flat: Changes = {}
    for key, value in table.items():
        name = prefix + key.replace("-", "_").lower()
        flat |= _flatten(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def _assignment(text: str, example: str) -> tuple[str, str]:
    match = re.fullmatch(r"\s*([\w.-]+)\s*=(.+)", text)
    if not match:
        raise UserError(f"{text!r} is not KEY=VALUE. Write it as in {example}.")
    return match[1].replace("-", "_"), match[2]


def _value(key: str, text: str) -> Any:
    try:
        literal = text.strip().lower()
        return text.strip() if key == "data" else tomllib.loads(f"v = {literal}")["v"]
    except tomllib.TOMLDecodeError:
        return text.strip()


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return "+".join(map(os.path.normpath, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


# A first sweep, which two CPU cores finish in minutes.

OUT = Path("runs/first-sweep")
TEXT = "tinystories:2MB"
BUDGETS = (4e10, 8e10, 1.6e11, 3.2e11)


def quick_spec() -> SweepSpec:
    spec = SweepSpec(Axes(kind="scale_c", budgets=BUDGETS, bracket=1))
    return replace(spec, base=apply(spec.base, {"model.context": 64}))


def starter_data(out: Path) -> tuple[str]:
    """Prepares a little text as bytes, inside the sweep's folder."""
    from nanochat_jax.data.prepare import prepare
    from nanochat_jax.data.sources import choose_text

    folder = out / STARTER_DATA
    with Sweep.locked(out):
        prepare([choose_text(folder, TEXT)], folder, tokenizer="bytes")
    return (str(folder),)

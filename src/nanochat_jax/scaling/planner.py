"""From what a sweep is asked to do to its points. Nothing here trains or writes."""

import bisect
import contextlib
import math
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from nanochat_jax.config import WIDTH_PER_LAYER, ModelConfig, PretrainConfig, settings
from nanochat_jax.config.numerals import whole_number
from nanochat_jax.data.mixture import Mixture
from nanochat_jax.errors import UserError, require
from nanochat_jax.model.architectures import load_architecture
from nanochat_jax.model.params import flops_per_token, parameter_counts
from nanochat_jax.scaling.folder import Point, Sweep
from nanochat_jax.scaling.spec import HORIZON_KEYS, SIZE_KEYS, Changes, SweepSpec, apply, product
from nanochat_jax.training.recipe import (
    EPOCHS_WORTH_A_WARNING,
    horizon_and_batch,
    pretraining_schedule,
    rule_for,
)

WIDTHS = [*range(16, 128, 8), *range(128, 256, 16), *range(256, 512, 64), *range(512, 8193, 128)]
TWO_HEADS_UP_TO = 256


class Shape(NamedTuple):
    depth: int
    width: int

    def __str__(self) -> str:
        return f"{self.depth}x{self.width}"

    def of(self, model: ModelConfig) -> ModelConfig:
        two = 2 if self.width <= TWO_HEADS_UP_TO and self.width % 4 == 0 else 0
        return replace(model, depth=self.depth, width=self.width, heads=model.heads or two)

    def rough_size(self, model: ModelConfig) -> int:
        """Near enough to choose a rung by, and unlike a count, instant."""
        return (
            4 + 2 * model.mlp_ratio
        ) * self.depth * self.width**2 + model.vocab_size * self.width


# nanochat's 64 channels a layer from width 384 up. Below, that would leave too few layers.
RUNGS = [Shape(max(2, round(math.sqrt(w / 12)), w // WIDTH_PER_LAYER), w) for w in WIDTHS]


def count_all_ways(model: ModelConfig) -> dict[str, int]:
    counts = parameter_counts(model)
    tables = counts["embedding"] + counts["value_tables"]
    total = counts.total()
    return {"without_tables": total - tables, "all": total, "layers": counts["matrices"]}


def nearest(target: float, measure: Callable[[Shape], float]) -> Shape:
    """The rung whose measure, which rises with size, is closest to the target as a ratio."""
    above = bisect.bisect(RUNGS, target, key=measure)
    return min(
        RUNGS[max(0, above - 1) : above + 1], key=lambda s: abs(math.log(measure(s) / target))
    )


def parse_size(text: str) -> Shape | float:
    plain = text.strip().lower().replace("_", "")
    if match := re.fullmatch(r"([1-9]\d*)[x×]([1-9]\d*)", plain):
        return Shape(int(match[1]), int(match[2]))
    with contextlib.suppress(ValueError):
        if (count := whole_number(plain)) > 0:
            return float(count)
    raise UserError(f"{text!r} is not a size. Write parameters, as in 50k or 2e6, or 4x128.")


# From what a sweep is asked to do to its points. Nothing here trains or writes.

SIZE_STEP = 1.7  # between the sizes that a sweep chooses for itself
SIZES_PER_BUDGET = 5
FEWEST_STEPS = 20  # an IsoFLOP point with fewer is all warm-up
MOST_POINTS = 10_000


@dataclass(frozen=True)
class Variant:
    changes: Changes
    config: PretrainConfig
    data: list[str]
    mixture: Mixture


class Planner:
    """`rule` is the one that the sweep began with, if it has begun."""

    def __init__(self, spec: SweepSpec, rule: str | None = None) -> None:
        self.spec, self.kind = spec, spec.axes.checked_kind()
        self.notes: list[str] = []
        self.variants = _variants(spec)
        self._first = next(iter(self.variants.values()))
        self._seeds = spec.grid.get("seed") or [spec.base.seed + i for i in range(spec.axes.seeds)]
        require("seed" not in spec.grid or spec.axes.seeds == 1, "Give seeds or a grid of seed.")
        self._refuse_clashes()
        cells = self._cells()
        count = len(cells) * len(self._seeds) * len(self.variants)
        require(count <= MOST_POINTS, f"That is {count:,} points. A sweep takes {MOST_POINTS:,}.")
        # Deep models change rules at a horizon where they don't meet, which would be a step.
        configs = [self._config(self._first, *cell[1:]) for cell in cells]
        is_small = any(
            rule_for(c.model, replace(c.train, rule="auto"), horizon_and_batch(c.model, c.train)[0])
            == "small"
            for c in configs
        )
        self.rule = rule or ("small" if is_small else "upstream")
        self.points = [p for label in self.variants for c in cells for p in self._points(label, *c)]
        if is_small and self.rule != "small" and spec.base.train.rule == "auto":
            self.notes.append(
                "The sweep began with the upstream rule and keeps it, though that suits small "
                "runs badly. Give those a new --out."
            )
        self._note_surprises()
        self._keys = {point.key for point in self.points}
        require(bool(self.points), f"No point is left to run. {' '.join(self.notes[:1])}")

    def fixed(self) -> dict[str, Any]:
        """What a sweep's points must go on sharing when it is resumed or extended."""
        base, variants = self.spec.base, {}
        for label, variant in self.variants.items():
            named = {k: v for k, v in variant.changes.items() if k != "data"}
            variants[label] = {
                "changes": {k: v for k, v in named.items() if k != "model.architecture"},
                "architecture": variant.config.model.architecture,
                "data": variant.mixture.fingerprint,
                "val_bytes": variant.mixture.val_bytes,
            }
        model = asdict(replace(base.model, architecture=None))
        return {
            "rule": self.rule,
            "model": model,
            "train": asdict(base.train),
            "variants": variants,
        }

    def wants(self, point: Point) -> bool:
        """Whether a stored point is among those asked for now, or was added to bracket them."""
        if point.key in self._keys or not point.added:
            return point.key in self._keys
        is_asked = point.variant in self.variants and point.budget in self.spec.axes.budgets
        return is_asked and point.seed in self._seeds and self.spec.axes.bracket > 0

    def job(self, point: Point) -> dict[str, Any]:
        """What the point learns is as stored. How it runs, and where its files are, is as now."""
        variant = self.variants[point.variant]
        running = {k: v for k, v in asdict(variant.config).items() if k not in point.config}
        file = variant.changes.get("model.architecture", self.spec.base.model.architecture)
        return {"config": point.config | running, "data": variant.data, "architecture": file}

    def brackets(self, sweep: Sweep) -> list[Point]:
        """One more size for each finished IsoFLOP curve that is lowest at an end."""
        curves: dict[tuple[str, float], list[Point]] = {}
        for point in sweep.points:
            if self.kind == "scale_c" and point.budget and self.wants(point):
                curves.setdefault((point.variant, point.budget), []).append(point)
        return [
            point
            for curve in curves.values()
            for point in self._missing_seeds(curve) or self._bracket(sweep, curve)
        ]

    def _missing_seeds(self, curve: list[Point]) -> list[Point]:
        """For sizes that were added while the sweep had fewer seeds."""
        keys = {point.key for point in curve}
        added = {point.setting: point for point in curve if point.added}.values()
        copies = [replace(p, config=p.config | {"seed": s}) for p in added for s in self._seeds]
        return [point for point in copies if point.key not in keys]

    def _bracket(self, sweep: Sweep, curve: list[Point]) -> list[Point]:
        label, budget = curve[0].variant, curve[0].budget
        losses: dict[int, list[float]] = {}
        for point in curve:
            if sweep.status(point) == "finished" and (result := sweep.result(point)):
                losses.setdefault(point.size, []).append(result["val_loss"])
        is_unfinished = any(sweep.status(point) == "waiting" for point in curve)
        added = len({point.size for point in curve if point.added})
        if is_unfinished or not losses or added >= self.spec.axes.bracket:
            return []
        best = min(losses, key=lambda size: sum(losses[size]) / len(losses[size]))
        # A size that failed still marks the end, since going past it would fail too.
        ends = min(curve, key=lambda p: p.size), max(curve, key=lambda p: p.size)
        points = []
        for end, side in zip(ends, (-1, 1), strict=True):
            if end.size != best:
                continue
            size = self._size(Shape(end.config["model"]["depth"], end.config["model"]["width"]))
            shape = nearest(size * SIZE_STEP**side, self._size)
            found = self._points(label, "", shape, {"train.flops": budget})
            stop = f"{label} at {budget:.3g} FLOPs can't be bracketed"
            if side * (self._size(shape) - size) <= 0:
                self.notes.append(f"{stop}: the ladder of sizes ends at {shape}.")
            elif found and found[0].epochs > EPOCHS_WORTH_A_WARNING:
                self.notes.append(f"{stop}: {shape} would take {found[0].epochs:.1f} epochs.")
            else:
                points += [replace(point, added=True) for point in found]
        return points

    def _refuse_clashes(self) -> None:
        axes, keys = self.spec.axes, {key for v in self.variants.values() for key in v.changes}
        has_sizes = bool(axes.sizes) or self.kind == "scale_c"
        taken = SIZE_KEYS * has_sizes + HORIZON_KEYS * bool(axes.tokens or axes.budgets)
        for key in (keys | set(self.spec.grid)) & set(taken):
            raise UserError(
                f"{key} can't vary by grid or variant here, since the sweep's sizes, tokens or "
                "budgets set it. Use --kind grid, and leave those out."
            )
        require(
            self.kind != "scale_n" or bool(axes.tokens or self.spec.base.train.tokens),
            "scale_n trains every size on the same data. Say how much with --tokens.",
        )

    def _note_surprises(self) -> None:
        axes, model, train = self.spec.axes, self.spec.base.model, self.spec.base.train
        has_shape = (model.depth, model.width) != (ModelConfig.depth, ModelConfig.width)
        if has_shape and (axes.sizes or self.kind == "scale_c"):
            self.notes.append("The sweep's sizes take the place of model.depth and model.width.")
        if (axes.tokens or axes.budgets) and (train.steps or train.tokens or train.flops):
            self.notes.append("The sweep's horizons take the place of the one under train.")
        if len({variant.mixture.val_bytes for variant in self.variants.values()}) > 1:
            self.notes.append(
                "The variants validate on different texts, so their losses won't compare. "
                "Prepare the sets with the same --tokenizer, or the same --val."
            )
        first = {p.setting: p for p in reversed(self.points)}
        for p in self.points:
            if not p.budget and abs(p.tokens / first[p.setting].tokens - 1) > 0.05:
                self.notes.append(
                    f"{p.variant} trains on other amounts of text than {first[p.setting].variant}. "
                    "If that isn't meant, give --tokens or --budgets."
                )

    def _cells(self) -> list[tuple[str, Shape | None, Changes]]:
        """The label, the shape and the horizon of each point that every variant and seed gets."""
        axes = self.spec.axes
        horizons: list[Changes] = [{"train.flops": budget} for budget in sorted(set(axes.budgets))]
        horizons += [{"train.tokens": tokens} for tokens in sorted(set(axes.tokens))]
        asked = [self._shape(text) for text in axes.sizes]
        if len(set(asked)) < len(asked):
            self.notes.append(f"The {len(asked)} sizes come to only {len(set(asked))} models.")
        cells = []
        for horizon in horizons or [{}]:
            shapes = asked or (
                self._around(horizon["train.flops"]) if self.kind == "scale_c" else []
            )
            choices: list[Shape | None] = [*dict.fromkeys(shapes)] or [None]
            for shape in choices:
                cells += [(text, shape, horizon | c) for text, c in product(self.spec.scale_grid())]
        return cells

    def _shape(self, text: str) -> Shape:
        size = parse_size(text)
        if isinstance(size, Shape):
            return size
        shape = nearest(size, self._size)
        if abs(math.log(self._size(shape) / size)) > math.log(1.5):
            self.notes.append(
                f"The nearest size to {text} is {shape}, of about {self._size(shape):,}."
            )
        return shape

    def _around(self, budget: float) -> list[Shape]:
        """Sizes on both sides of the one that the budget trains for `tokens_per_parameter`."""
        ratio = self.spec.base.train.tokens_per_parameter
        guess = nearest(budget, lambda s: 6 * ratio * self._size(s) ** 2)
        least = self._size(guess) / SIZE_STEP ** (SIZES_PER_BUDGET // 2)
        least = max(least, self._size(RUNGS[0]))
        return [nearest(least * SIZE_STEP**i, self._size) for i in range(SIZES_PER_BUDGET)]

    def _size(self, shape: Shape) -> int:
        vocab_size = self._first.mixture.tokenizer.vocab_size
        return shape.rough_size(replace(self._first.config.model, vocab_size=vocab_size))

    def _config(self, variant: Variant, shape: Shape | None, changes: Changes) -> PretrainConfig:
        config = apply(variant.config, changes)
        model = shape.of(config.model) if shape else config.model
        return replace(config, model=model.resolve(variant.mixture.tokenizer.vocab_size))

    def _points(self, label: str, text: str, shape: Shape | None, changes: Changes) -> list[Point]:
        """One for each seed, or none if the budget is too small for the size."""
        variant, budget = self.variants[label], changes.get("train.flops")
        parts = [str(shape)] * bool(shape) + [text] * bool(text)
        parts += [f"{budget:.4g} FLOPs"] if self.spec.axes.budgets else []
        parts += [f"{changes['train.tokens']:,} tokens"] if self.spec.axes.tokens else []
        setting = ", ".join(parts)
        try:
            config = self._config(variant, shape, changes)
            if config.train.rule == "auto":
                config = settings.override(config, {"train": {"rule": self.rule}})
            model, train = config.model, config.train
            horizon, batch = horizon_and_batch(model, train)
            if self.kind == "scale_c" and horizon < FEWEST_STEPS * batch:
                self.notes.append(f"Left out {label}, {setting}: under {FEWEST_STEPS} steps.")
                return []
            recipe = pretraining_schedule(model, train)
        except UserError as error:
            raise UserError(f"{', '.join([label, *parts])}: {error}") from None
        tokens = recipe.steps * recipe.batch_tokens
        return [
            Point(
                index=0,
                variant=label,
                setting=setting,
                budget=train.flops,
                added=False,
                config={"model": asdict(model), "train": asdict(train), "seed": seed},
                params=count_all_ways(model),
                steps=recipe.steps,
                tokens=tokens,
                flops=tokens * flops_per_token(model),
                epochs=variant.mixture.passes(tokens),
            )
            for seed in self._seeds
        ]


def _variants(spec: SweepSpec) -> dict[str, Variant]:
    labelled = spec.labelled_variants()
    mixtures = {k: Mixture.open(c.get("data", spec.axes.data)) for k, c in labelled.items()}
    parts = {part.fingerprint: part for mixture in mixtures.values() for part in mixture.parts}
    variants = {}
    for label, changes in labelled.items():
        # Every point validates on all the sweep's sets that it can read, or losses won't compare.
        own = {part.fingerprint: part for part in mixtures[label].parts}
        data = [
            f"{part.folder}={float(own[key].share) if key in own else 0}"
            for key, part in parts.items()
            if part.data.tokenizer.fingerprint == mixtures[label].tokenizer.fingerprint
        ]
        config = apply(spec.base, changes)
        config = replace(config, model=load_architecture(config.model))
        variants[label] = Variant(changes, config, data, Mixture.open(data))
    return variants

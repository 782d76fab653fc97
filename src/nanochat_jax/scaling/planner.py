"""Turns what a sweep is asked to do into its points. Nothing here trains or writes.

There is a point for every variant, setting and seed, where a setting is a size and a horizon.
A search begins with the neighbours of each. Once points have finished, growth.py adds more.
"""

import math
from dataclasses import asdict, dataclass, replace
from statistics import geometric_mean
from typing import Any, NamedTuple

from nanochat_jax.config import ModelConfig, OptionValues, PretrainConfig, TrainConfig, settings
from nanochat_jax.config.limits import MOST_POINTS
from nanochat_jax.data.mixture import Mixture
from nanochat_jax.errors import UserError, require
from nanochat_jax.model.experiments import load_experiment
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.model.params import parameter_counts
from nanochat_jax.scaling.folder import SEARCHED, Point
from nanochat_jax.scaling.ladder import RUNGS, Shape, nearest_rung, parse_size
from nanochat_jax.scaling.spec import (
    HORIZON_KEYS,
    SIZE_KEYS,
    Changes,
    SweepSpec,
    apply_changes,
    combinations,
)
from nanochat_jax.training.recipe import horizon_and_batch, pretraining_schedule, rule_for
from nanochat_jax.training.schedules import own_schedule

SIZE_STEP = 1.7  # the ratio between the sizes that a sweep chooses for itself
SIZES_PER_BUDGET = 5
FEWEST_STEPS = 20  # an IsoFLOP point with fewer is all warm-up
FURTHEST_SEARCH = 6  # in factors of 2 from the recipe's value
COOLDOWN_KEYS = ("train.schedule", "train.decay_fraction")


@dataclass(frozen=True)
class Variant:
    """The baseline, or one set of changes to it."""

    changes: Changes
    config: PretrainConfig  # with the changes made
    data: list[str]  # as `pretrain` takes it
    mixture: Mixture


class Setting(NamedTuple):
    """A size and a horizon, which every variant is trained at with every seed."""

    shape: Shape | None  # None: that of the variant's own settings
    changes: Changes  # the horizon, and the grid's keys that set N or D
    grid_label: str = ""  # names the latter


class Planner:
    """Plans the `points` of a spec, and collects `warnings` about them.

    `begun` is what `fixed` returned for the stored sweep, if there is one.
    """

    def __init__(self, spec: SweepSpec, begun: dict[str, Any] | None = None) -> None:
        self.spec = spec = _with_cooldown(spec)
        self.kind = spec.axes.checked_kind()
        spec.require_few_enough_points()
        self.warnings: list[str] = []
        self.variants = _open_variants(spec)
        self._baseline = next(iter(self.variants.values()))
        self.seeds = spec.grid.get("seed") or [spec.base.seed + i for i in range(spec.axes.seeds)]
        self._has_sizes = bool(spec.axes.sizes) or self.kind == "scale_c"
        self._refuse_clashes()

        all_settings = self._settings()
        count = len(all_settings) * len(self.seeds) * len(self.variants)
        count *= 1 + 2 * len(spec.axes.search)  # the first neighbours, which every search tries
        require(count <= MOST_POINTS, f"That is {count:,} points. A sweep takes {MOST_POINTS:,}.")

        # One rule holds for all points: deep models change rules at a horizon where the two don't
        # meet, which would put a step in the law.
        configs = [_configure(self._baseline, setting) for setting in all_settings]
        is_small = any(_suits_small_rule(config) for config in configs)
        self.rule = begun["rule"] if begun else ("small" if is_small else "upstream")

        # A trunk has one batch size for all its horizons, which is that of the middle one.
        self._trunks = self._middle_horizons(all_settings) if spec.axes.cooldown else {}
        self._trunks |= begun["trunks"] if begun else {}

        self.points: list[Point] = []
        for label in self.variants:
            for setting in all_settings:
                self.points += self.points_at(label, setting)
        self._keys = {point.key for point in self.points}

        if is_small and self.rule != "small" and spec.base.train.rule == "auto":
            self.warnings.append(
                "The sweep began with the upstream rule and keeps it, though that suits small "
                "runs badly. Give those a new --out."
            )
        self._warn_of_surprises()
        require(bool(self.points), f"No point is left to run. {' '.join(self.warnings[:1])}")

    def fixed(self) -> dict[str, Any]:
        """Returns what a sweep's points must go on sharing when it is resumed or extended."""
        variants = {}
        for label, variant in self.variants.items():
            # Files may move, so those are stored by their fingerprints and not by their paths.
            changes = dict(variant.changes)
            changes.pop("data", None)
            changes.pop("model.architecture", None)
            changes.pop("experiment", None)
            variants[label] = {
                "changes": changes,
                "architecture": variant.config.model.architecture,
                "options": variant.config.model.options,
                "data": variant.mixture.fingerprint,
                "val_bytes": variant.mixture.val_bytes,
            }
        return {
            "rule": self.rule,
            "cooldown": self.spec.axes.cooldown,
            "trunks": self._trunks,
            "model": asdict(
                replace(self.spec.base.model, architecture=None, options=OptionValues())
            ),
            "train": asdict(self.spec.base.train),
            "variants": variants,
        }

    def wants(self, point: Point) -> bool:
        """Returns whether a stored point is asked for, or was added to those that are."""
        axes = self.spec.axes
        moved = {name for name, power in zip(SEARCHED, point.search, strict=True) if power}
        if not moved.issubset(axes.search):
            return False
        if replace(point, search=(0, 0)).key in self._keys:
            return True
        return (
            point.added
            and axes.bracket > 0
            and point.variant in self.variants
            and point.budget in axes.budgets
            and point.seed in self.seeds
        )

    def job(self, point: Point) -> dict[str, Any]:
        """Returns what a worker needs to train a point.

        What the point learns is as stored. How it runs, and where its files are, is as in the spec.
        """
        variant = self.variants[point.variant]
        running = {k: v for k, v in asdict(variant.config).items() if k not in point.config}
        file = apply_changes(self.spec.base, variant.changes).model.architecture
        # Only the user's own settings may say which code runs, and never a stored point's.
        model = point.config["model"] | {"architecture": variant.config.model.architecture}
        return {
            "config": point.config | running | {"model": model},
            "data": variant.data,
            "files": [file],
        }

    def neighbours(self, start: Point, cell: tuple[int, int]) -> list[Point]:
        """Returns the points around one cell of the search that begins at `start`."""
        cells = []
        for step in (-1, 1):
            if "lr" in self.spec.axes.search:
                cells.append((cell[0] + step, cell[1]))
            if "batch" in self.spec.axes.search:
                cells.append((cell[0], cell[1] + step))
        points = [self._moved(start, cell) for cell in cells]
        return [point for point in points if point]

    def _moved(self, start: Point, cell: tuple[int, int]) -> Point | None:
        """Returns `start` with its rates and its batch times powers of 2, if that can be run."""
        variant = self.variants[start.variant]
        own_code = {"architecture": variant.config.model.architecture}
        model = ModelConfig(**start.config["model"] | own_code)
        train = settings.override(TrainConfig(), start.config["train"])
        rows = start.tokens // start.steps // model.context * 2.0 ** cell[1]
        batch = round(rows) * model.context
        if rows < 0.75 or max(map(abs, cell)) > FURTHEST_SEARCH:
            return None
        if cell[1] > 0 and start.tokens < max(FEWEST_STEPS, train.warmup_steps or 0) * batch:
            return None
        changes = {"batch_tokens": batch, "group_lr": {"all": train.group_lr.all * 2.0 ** cell[0]}}
        if train.steps:
            changes["tokens"] = start.tokens
        train = settings.override(train, changes)
        point = _point(variant, model, train, start.seed)
        labels = {name: getattr(start, name) for name in ("variant", "setting", "added")}
        return replace(point, search=cell, **labels)

    def _refuse_clashes(self) -> None:
        """Refuses a spec that sets something in two ways, or leaves out what its kind needs."""
        axes = self.spec.axes
        require("seed" not in self.spec.grid or axes.seeds == 1, "Give seeds or a grid of seed.")
        set_by_axes: list[str] = []
        if self._has_sizes:
            set_by_axes += SIZE_KEYS
        if axes.tokens or axes.budgets:
            set_by_axes += HORIZON_KEYS
        varied = set(self.spec.grid)
        for variant in self.variants.values():
            varied.update(variant.changes)
        for key in set_by_axes:
            require(
                key not in varied,
                f"{key} can't vary by grid or variant here, since the sweep's sizes, tokens or "
                "budgets set it. Use --kind grid, and leave those out.",
            )
        if axes.cooldown:
            require(
                len(set(axes.tokens + axes.budgets)) > 1,
                "--cooldown takes several horizons from one trunk. Give --tokens or --budgets.",
            )
            require(
                not any(own_schedule(variant.config.model) for variant in self.variants.values()),
                "--cooldown sets the schedule, and the experiment has a `schedule` of its own.",
            )
            for key in varied.union(self.spec.typed).intersection(COOLDOWN_KEYS):
                raise UserError(f"--cooldown sets {key}. Leave one of them out.")
        require(
            self.kind != "scale_n" or bool(axes.tokens or self.spec.base.train.tokens),
            "scale_n trains every size on the same data. Say how much with --tokens.",
        )

    def _settings(self) -> list[Setting]:
        """Returns every combination of a horizon, a size and the grid's keys that set N or D."""
        axes = self.spec.axes
        horizons: list[Changes] = [{"train.flops": budget} for budget in sorted(set(axes.budgets))]
        horizons += [{"train.tokens": tokens} for tokens in sorted(set(axes.tokens))]
        asked = [self._shape(text) for text in axes.sizes]
        if len(set(asked)) < len(asked):
            self.warnings.append(f"The {len(asked)} sizes come to only {len(set(asked))} models.")

        all_settings = []
        for horizon in horizons or [{}]:
            shapes: list[Shape | None] = [None]
            if asked:
                shapes = list(asked)
            elif self.kind == "scale_c":
                shapes = list(self._shapes_around(horizon["train.flops"]))
            for shape in dict.fromkeys(shapes):
                for label, changes in combinations(self.spec.scale_grid()):
                    all_settings.append(Setting(shape, horizon | changes, label))
        return all_settings

    def _shape(self, text: str) -> Shape:
        """Returns the shape for one of --sizes."""
        size = parse_size(text)
        if isinstance(size, Shape):
            return size
        shape = nearest_rung(size, self.size)
        if abs(math.log(self.size(shape) / size)) > math.log(1.5):
            self.warnings.append(
                f"The nearest size to {text} is {shape}, of about {self.size(shape):,}."
            )
        return shape

    def _shapes_around(self, budget: float) -> list[Shape]:
        """Returns sizes on both sides of the one that `budget` trains at `tokens_per_parameter`."""
        ratio = self.spec.base.train.tokens_per_parameter
        guess = nearest_rung(budget, lambda shape: 6 * ratio * self.size(shape) ** 2)  # C = 6ND
        least = self.size(guess) / SIZE_STEP ** (SIZES_PER_BUDGET // 2)
        least = max(least, self.size(RUNGS[0]))
        return [nearest_rung(least * SIZE_STEP**i, self.size) for i in range(SIZES_PER_BUDGET)]

    def size(self, shape: Shape) -> int:
        """Estimates the baseline's parameters in this shape."""
        vocab_size = self._baseline.mixture.tokenizer.vocab_size
        return shape.rough_size(replace(self._baseline.config.model, vocab_size=vocab_size))

    def points_at(self, label: str, setting: Setting) -> list[Point]:
        """Returns a variant's point for each seed, or none if the budget is too small."""
        variant = self.variants[label]
        parts = self._describe(setting)
        setting_label = ", ".join(parts)
        try:
            config = _configure(variant, setting)
            if config.train.rule == "auto":
                config = settings.override(config, {"train": {"rule": self.rule}})
            model, train = config.model, self._on_trunk(config)
            horizon, batch = horizon_and_batch(model, train)
            if self.kind == "scale_c" and horizon < FEWEST_STEPS * batch:
                self.warnings.append(
                    f"Left out {label}, {setting_label}: under {FEWEST_STEPS} steps."
                )
                return []
            planned = [_point(variant, model, train, seed) for seed in self.seeds]
        except UserError as error:
            raise UserError(f"{', '.join([label, *parts])}: {error}") from None
        points = []
        for point in planned:
            start = replace(point, variant=label, setting=setting_label)
            points += [start, *self.neighbours(start, (0, 0))]
        return points

    def _middle_horizons(self, all_settings: list[Setting]) -> dict[str, int]:
        """Returns the geometric mean of each shape's horizons, in tokens."""
        horizons: dict[str, set[int]] = {}
        for variant in self.variants.values():
            for setting in all_settings:
                config = _configure(variant, setting)
                horizon, _ = horizon_and_batch(config.model, config.train)
                horizons.setdefault(_shape_of(config), set()).add(max(1, horizon))
        return {shape: round(geometric_mean(each)) for shape, each in horizons.items()}

    def _on_trunk(self, config: PretrainConfig) -> TrainConfig:
        """Returns the training settings, with the batch size and weight decay of their trunk."""
        model, train = config.model, config.train
        if not (tokens := self._trunks.get(_shape_of(config))):
            return train
        middle = pretraining_schedule(model, settings.override(train, {"tokens": tokens}))
        return replace(train, batch_tokens=middle.batch_tokens, weight_decay=middle.weight_decay)

    def _describe(self, setting: Setting) -> list[str]:
        """Returns the parts of a setting's label, by which a resumed sweep knows its points."""
        parts = []
        if setting.shape:
            parts.append(str(setting.shape))
        if setting.grid_label:
            parts.append(setting.grid_label)
        if self.spec.axes.budgets:
            parts.append(f"{setting.changes['train.flops']:.4g} FLOPs")
        if self.spec.axes.tokens:
            parts.append(f"{setting.changes['train.tokens']:,} tokens")
        return parts

    def _warn_of_surprises(self) -> None:
        """Warns of settings that have no effect, and of comparisons that won't be fair."""
        axes, model, train = self.spec.axes, self.spec.base.model, self.spec.base.train
        has_shape = (model.depth, model.width) != (ModelConfig.depth, ModelConfig.width)
        if self._has_sizes and (has_shape or self.spec.typed.intersection(SIZE_KEYS)):
            self.warnings.append("The sweep's sizes take the place of model.depth and model.width.")
        for key in self.spec.grid:
            if key in self.spec.typed and key != "data":
                self.warnings.append(f"The grid of {key} takes the place of the flag for it.")
        if (axes.tokens or axes.budgets) and (train.steps or train.tokens or train.flops):
            self.warnings.append("The sweep's horizons take the place of the one under train.")
        if len({variant.mixture.val_bytes for variant in self.variants.values()}) > 1:
            self.warnings.append(
                "The variants validate on different texts, so their losses won't compare. "
                "Prepare the sets with the same --tokenizer, or the same --val."
            )
        first_by_setting: dict[str, Point] = {}
        for point in (point for point in self.points if not any(point.search)):
            first = first_by_setting.setdefault(point.setting, point)
            if not point.budget and abs(point.tokens / first.tokens - 1) > 0.05:
                self.warnings.append(
                    f"{point.variant} trains on other amounts of text than {first.variant}. "
                    "If that isn't meant, give --tokens or --budgets."
                )


def count_all_ways(model: ModelConfig) -> dict[str, int]:
    """Counts the parameters in each of the ways of `folder.COUNTS`."""
    counts = parameter_counts(model)
    tables = counts["embedding"] + counts["value_tables"]
    total = counts.total()
    return {"without_tables": total - tables, "all": total, "layers": counts["matrices"]}


def _point(variant: Variant, model: ModelConfig, train: TrainConfig, seed: int) -> Point:
    """Returns a point without its labels. It gets its index when it joins the stored sweep."""
    recipe = pretraining_schedule(model, train)
    tokens = recipe.steps * recipe.batch_tokens
    return Point(
        index=0,
        variant="",
        setting="",
        budget=train.flops,
        added=False,
        config={"model": asdict(model), "train": asdict(train), "seed": seed},
        params=count_all_ways(model),
        steps=recipe.steps,
        tokens=tokens,
        flops=tokens * flops_per_token(model),
        epochs=variant.mixture.passes(tokens),
    )


def _with_cooldown(spec: SweepSpec) -> SweepSpec:
    if not spec.axes.cooldown:
        return spec
    changes = dict(zip(COOLDOWN_KEYS, ("wsd", spec.axes.cooldown), strict=True))
    return replace(spec, base=apply_changes(spec.base, changes))


def _shape_of(config: PretrainConfig) -> str:
    return f"{config.model.depth}x{config.model.width}"


def _open_variants(spec: SweepSpec) -> dict[str, Variant]:
    """Opens each variant's data and loads its architecture. The baseline is first."""
    labelled = spec.labelled_variants()
    mixtures = {
        label: Mixture.open(changes.get("data", spec.axes.data))
        for label, changes in labelled.items()
    }
    all_parts = {part.fingerprint: part for mixture in mixtures.values() for part in mixture.parts}
    variants = {}
    for label, changes in labelled.items():
        # Every point validates on all the sweep's sets that it can read, or losses won't compare.
        # So those that it doesn't train on join its mixture with a weight of 0.
        mixture = mixtures[label]
        weights = {part.fingerprint: float(part.share) for part in mixture.parts}
        data = [
            f"{part.folder}={weights.get(fingerprint, 0)}"
            for fingerprint, part in all_parts.items()
            if part.data.tokenizer.fingerprint == mixture.tokenizer.fingerprint
        ]
        config = apply_changes(spec.base, changes)
        config = replace(config, model=load_experiment(config.model))
        variants[label] = Variant(changes, config, data, Mixture.open(data))
    return variants


def _configure(variant: Variant, setting: Setting) -> PretrainConfig:
    """Returns a variant's settings at one size and horizon, with the model resolved."""
    config = apply_changes(variant.config, setting.changes)
    model = setting.shape.of(config.model) if setting.shape else config.model
    return replace(config, model=model.resolve(variant.mixture.tokenizer.vocab_size))


def _suits_small_rule(config: PretrainConfig) -> bool:
    horizon, _ = horizon_and_batch(config.model, config.train)
    return rule_for(config.model, replace(config.train, rule="auto"), horizon) == "small"

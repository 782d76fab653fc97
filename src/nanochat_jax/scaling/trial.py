"""One trial of `compare`: an idea against the baseline, at one size and one horizon.

Every run is a point of an ordinary sweep, which all trials on the same baseline share. A point's
label spells out all that decides it, so a run that has been made is never made again.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from nanochat_jax.config import PretrainConfig
from nanochat_jax.config.commands import CompareOptions
from nanochat_jax.data.mixture import Mixture
from nanochat_jax.errors import UserError, require
from nanochat_jax.files.storage import read_versioned, write_versioned
from nanochat_jax.model.experiments import load_experiment
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.model.params import parameter_counts
from nanochat_jax.runtime.console import say
from nanochat_jax.scaling.fit import sequential
from nanochat_jax.scaling.folder import FORMAT_VERSION, Point, Sweep
from nanochat_jax.scaling.planner import Planner
from nanochat_jax.scaling.spec import Axes, Changes, SweepSpec, apply_changes
from nanochat_jax.scaling.sweep import extend
from nanochat_jax.scaling.workers import Worker, run_points
from nanochat_jax.training.recipe import horizon_and_batch, pretraining_schedule

# Added to --seed. The seeds that the rates are tuned on judge nothing.
FIRST_PAIR, FIRST_TUNING, FIRST_SEALED_PAIR = 1, 501, 1001
OTHER_SCALES = (0.5, 2.0)  # of the compute, at which the baseline also runs, for the speed-up
CURVE_SEEDS = 2


@dataclass(frozen=True)
class Side:
    """The baseline or the idea, with the horizon that it gets."""

    name: str
    changes: Changes
    tokens: int
    seed_offset: int = 0


class Job(NamedTuple):
    side: Side
    seed: int  # added to --seed
    rate: float  # the learning rates are 2 to this power times the recipe's
    scale: float = 1.0  # of the side's tokens
    is_sealed: bool = False


class Trial:
    def __init__(
        self,
        base: PretrainConfig,
        data: Sequence[str],
        out: Path,
        options: CompareOptions,
        workers: list[Worker],
    ) -> None:
        self._base, self._data, self._options, self._workers = base, tuple(data), options, workers
        self._mixture = Mixture.open(data)
        self.folder = out / "sweeps" / self._fingerprint({})
        self.warnings: list[str] = []
        self.new_runs = 0

    def run(self, changes: Changes) -> dict[str, Any]:
        """Tunes both sides, adds pairs of seeds until they tell, and returns what was found."""
        baseline, idea = self._sides(changes)
        say(f"The baseline gets {baseline.tokens:,} tokens, and the idea about {idea.tokens:,}.")
        searches = self._search([baseline, idea])
        rates = [sequential.best_rate(search) for search in searches]
        pairs: list[sequential.Pair] = []
        if all(map(_has_finished, searches)):
            pairs, rates = self._pairs([baseline, idea], rates)
        found = _judged(searches, pairs)
        curves: list[dict[float, float]] = []
        if found["difference"] is not None and self._options.speedup:
            curves = self._curves(baseline, rates[0], [loss for loss, _ in pairs])
            evidence = sequential.judge(*zip(*pairs, strict=True))
            found["speedup"], found["speedup_interval"] = sequential.speedup(evidence, curves)
            if not all(_is_finite(curve.values()) for curve in curves):
                self.warnings.append("The baseline diverged at another horizon: no speed-up.")
            elif found["speedup"] is None:
                self.warnings.append(
                    "More compute doesn't lower the baseline's loss, so there is no speed-up."
                )
            elif not OTHER_SCALES[0] <= found["speedup"] <= OTHER_SCALES[-1]:
                self.warnings.append("The speed-up is extrapolated beyond the baseline's runs.")
        for side, search, rate, key in zip(
            (baseline, idea), searches, rates, ("baseline", "idea"), strict=True
        ):
            found[key] = self._described(side, search, rate)
        found["curves"] = [
            sorted(map(list, curve.items())) for curve in curves if _is_finite(curve.values())
        ]
        return found | {"sweep": f"sweeps/{self.folder.name}"}

    def configured(self, changes: Changes) -> PretrainConfig:
        """Returns the baseline's settings with these changes, and the model loaded and resolved."""
        config = apply_changes(self._base, changes)
        model = load_experiment(config.model).resolve(self._mixture.tokenizer.vocab_size)
        return replace(config, model=model)

    def _sides(self, changes: Changes) -> tuple[Side, Side]:
        """Gives the idea as many tokens as cost what the baseline's do, and the same batch.

        Only an idea that is about the batch gets another.
        """
        changes = dict(changes)
        seed_offset = int(changes.pop("seed", self._base.seed)) - self._base.seed
        ours, theirs = self.configured({}), self.configured(changes)
        horizon, batch = horizon_and_batch(ours.model, ours.train)
        tokens = horizon // batch * batch
        idea_name = f"idea {self._fingerprint(changes)}"
        batch_changes = {"train.batch_tokens": batch}
        if theirs.train.batch_scale != ours.train.batch_scale:
            _, batch = horizon_and_batch(theirs.model, theirs.train)
        if batch % theirs.model.context == 0:
            changes = {"train.batch_tokens": batch} | changes
        if self._options.by == "time":
            cost = self._time_ratio(idea_name, [batch_changes, changes], tokens)
        else:
            cost = flops_per_token(theirs.model) / flops_per_token(ours.model)
        return Side("baseline", {}, tokens), Side(
            idea_name, changes, round(tokens / cost), seed_offset
        )

    def _time_ratio(self, name: str, sides: list[Changes], tokens: int) -> float:
        """Measures the idea's time for a token over the baseline's. Once, so that trials resume."""
        path = self.folder.with_name(f"{self.folder.name}-times") / f"{name.split()[-1]}.json"
        if not path.exists():
            say("Timing both sides' steps, in turns.")
            path.parent.mkdir(parents=True, exist_ok=True)
            configs = [side | {"train.tokens": tokens} for side in sides]
            job = {
                "time": [asdict(self.configured(changes)) for changes in configs],
                "files": [apply_changes(self._base, c).model.architecture for c in configs],
            }
            seconds = self._workers[0].result_of(job, path.with_suffix(".log"))
            write_versioned(path, FORMAT_VERSION, {"ratio": seconds[1] / seconds[0]})
        return read_versioned(path, FORMAT_VERSION, "ratio")["ratio"]

    def _search(self, sides: list[Side]) -> list[dict[int, float]]:
        """Returns each side's loss by learning rate."""
        searches: list[dict[int, float]] = [{} for _ in sides]
        if not self._options.tune:
            return [{0: 0.0} for _ in sides]
        say("Searching for each side's learning rate.")
        seeds = range(FIRST_TUNING, FIRST_TUNING + sequential.tuning_seeds(self._options.seeds))
        while wanted := [
            (side, search, rate)
            for side, search in zip(sides, searches, strict=True)
            for rate in sequential.rates_to_try(search)
        ]:
            losses = self._losses([Job(side, s, rate) for side, _, rate in wanted for s in seeds])
            for index, (_, search, rate) in enumerate(wanted):
                search[rate] = fmean(losses[index * len(seeds) : (index + 1) * len(seeds)])
        for side, search in zip(sides, searches, strict=True):
            if abs(sequential.best_rate(search)) >= sequential.FURTHEST_RATE:
                self.warnings.append(
                    f"The {side.name.split()[0]}'s best learning rate is at an edge."
                )
        return searches

    def _pairs(
        self, sides: list[Side], rates: list[float]
    ) -> tuple[list[sequential.Pair], list[float]]:
        """Several workers train a few pairs at once. Each pair is still judged in its turn."""
        is_sealed = self._options.confirm
        first = FIRST_SEALED_PAIR if is_sealed else FIRST_PAIR

        def train(runs: list[sequential.Run]) -> list[float]:
            return self._losses(
                [Job(sides[side], first + pair, rate, 1.0, is_sealed) for side, pair, rate in runs]
            )

        at_once = max(2, len(self._workers) // 2)
        return sequential.add_pairs(train, rates, self._options.seeds, at_once, say)

    def _curves(self, baseline: Side, rate: float, losses: list[float]) -> list[dict[float, float]]:
        """Returns the baseline's loss by its multiple of the compute, for the first seeds."""
        is_sealed = self._options.confirm
        first = FIRST_SEALED_PAIR if is_sealed else FIRST_PAIR
        _, batch = horizon_and_batch(self.configured({}).model, self._base.train)
        scales = [scale for scale in OTHER_SCALES if scale * baseline.tokens >= 2 * batch]
        say("Running the baseline at other horizons, for the speed-up.")
        curves = [{1.0: loss} for loss in losses[:CURVE_SEEDS]]
        jobs = [
            Job(baseline, first + i, rate, scale, is_sealed)
            for i in range(len(curves))
            for scale in scales
        ]
        for job, loss in zip(jobs, self._losses(jobs), strict=True):
            curves[job.seed - first][job.scale] = loss
        return curves

    def _losses(self, jobs: list[Job]) -> list[float]:
        """Trains those that the sweep lacks. Returns bits per byte, or infinity if one diverged."""
        labels = [_label(job) for job in jobs]
        seeds = [self._base.seed + job.side.seed_offset + job.seed for job in jobs]
        variants = {label: self._changes(job) for label, job in zip(labels, jobs, strict=True)}
        spec = SweepSpec(
            Axes("grid", self._data), self._base, {"seed": sorted(set(seeds))}, variants
        )
        planner, keys = Planner(spec), list(zip(labels, seeds, strict=True))
        sweep = extend(
            self.folder, planner, [p for p in planner.points if (p.variant, p.seed) in keys]
        )
        stored = {(point.variant, point.seed): point for point in sweep.points}
        points = [stored[key] for key in keys]
        pending = {point.index: 0.0 for point in points if not sweep.is_settled(point)}
        self.new_runs += len(pending)
        run_points(sweep, planner, pending, self._workers)
        if (epochs := max(point.epochs for point in points)) > 1:
            self.warnings.append(f"Some runs read the data over {int(epochs)} times.")
        return [_loss_of(sweep, point) for point in points]

    def _changes(self, job: Job) -> Changes:
        changes = job.side.changes | {"train.tokens": round(job.scale * job.side.tokens)}
        changes["monitor.val_half"] = "second" if job.is_sealed else "first"
        if job.rate:
            changes["train.group_lr.all"] = (
                self.configured(changes).train.group_lr.all * 2**job.rate
            )
        return changes

    def _described(self, side: Side, search: dict[int, float], rate: float) -> dict[str, Any]:
        config = self.configured(self._changes(Job(side, 0, rate)))
        schedule = pretraining_schedule(config.model, config.train)
        tokens = schedule.steps * schedule.batch_tokens
        tried = sorted(search.items()) if self._options.tune else []
        return {
            "id": side.name.removeprefix("idea ") if side.changes else self.folder.name,
            "shape": f"{config.model.depth}x{config.model.width}",
            "parameters": parameter_counts(config.model).total(),
            "tokens": tokens,
            "flops": tokens * flops_per_token(config.model),
            "rate": 2**rate,
            "search": [[2.0**power, loss if loss < math.inf else None] for power, loss in tried],
        }

    def _fingerprint(self, changes: Changes) -> str:
        """Hashes all that decides what a side learns, so an edited file is another idea."""
        config = self.configured(changes)
        system = config.system.dtype, config.system.fp8, config.system.matmuls
        as_typed = asdict(replace(self._base.model, architecture=None)), sorted(changes)
        facts = (
            asdict(config.model),
            asdict(config.train),
            system,
            as_typed,
            self._mixture.fingerprint,
        )
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:10]


def _label(job: Job) -> str:
    parts = [
        job.side.name,
        f"{round(job.scale * job.side.tokens):,} tokens",
        f"rates × {2**job.rate:.3g}",
    ]
    return ", ".join([*parts, "sealed"] if job.is_sealed else parts)


def _loss_of(sweep: Sweep, point: Point) -> float:
    status = sweep.status(point)
    if status == "diverged":
        return math.inf
    if status != "finished":
        why = (sweep.failure(point) or {}).get("message", "It is stopped, or running elsewhere.")
        raise UserError(f"{sweep.run_folder(point)} didn't finish. {why} The same command goes on.")
    loss = (sweep.result(point) or {})["val_bpb"]
    require(loss is not None, "The held-out text has no bytes to measure. Prepare more text.")
    return loss


def _judged(searches: list[dict[int, float]], pairs: list[tuple[float, float]]) -> dict[str, Any]:
    found: dict[str, Any] = dict.fromkeys(
        ["difference", "interval", "noise", "speedup", "speedup_interval"]
    )
    found |= {"seeds": len(pairs), "pairs": [list(pair) for pair in pairs if _is_finite(pair)]}
    is_stable = [_has_finished(search) for search in searches]
    if pairs:
        is_stable = [math.isfinite(loss) for loss in pairs[-1]]
    if not all(is_stable):
        when = "in one of the pairs" if pairs else "at every learning rate"
        who, verdict = ("idea", "worse") if is_stable[0] else ("baseline", "undecided")
        return found | {"verdict": verdict, "reason": f"The {who} diverged {when}."}
    evidence = sequential.judge(*zip(*pairs, strict=True))
    reasons = {
        "better": "The whole interval lies below 0.",
        "worse": "The whole interval lies above 0.",
        "same": "The whole interval lies within a change of seed.",
        "undecided": f"After {len(pairs)} pairs of seeds it is unclear. More --seeds may tell.",
    }
    return found | evidence._asdict() | {"reason": reasons[evidence.verdict]}


def _has_finished(search: dict[int, float]) -> bool:
    return math.isfinite(min(search.values()))


def _is_finite(losses: Any) -> bool:
    return all(map(math.isfinite, losses))

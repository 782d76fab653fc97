"""Pretraining from a checkpoint (--init): on other text, as a cooldown, or to extend a run.

A branch is a run of its own, whose steps count from 1. It starts from its parent's settings, and
reads on in the data where the parent stopped. A cooldown or an extension also goes on along the
parent's schedule, so it is the rest of one longer run.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from nanochat_jax.config import BUILT_IN, PretrainConfig, TrainConfig, round_up, settings
from nanochat_jax.data.mixture import Mixture, Position
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import UserError, require
from nanochat_jax.files.storage import differences
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import Run
from nanochat_jax.training.finetuning import InitCheckpoint
from nanochat_jax.training.recipe import IMPORTED, IMPORTED_ROW, pretraining_schedule
from nanochat_jax.training.schedules import Schedule, own_schedule
from nanochat_jax.training.teachers import identity


@dataclass(frozen=True)
class Branch:
    """How a run goes on from its parent."""

    parent: InitCheckpoint
    schedule: Schedule
    position: Position
    settings: dict[str, Any]  # which a resumed branch must repeat

    @classmethod
    def open(
        cls,
        init: Path | None,
        config: PretrainConfig,
        mixture: Mixture,
        cooldown: int | None,
        extend: int | None,
    ) -> Self | None:
        """Returns None for a run that starts from new weights."""
        given = [steps for steps in (cooldown, extend) if steps is not None]
        require(len(given) < 2, "Give --cooldown or --extend, not both.")
        require(min(given, default=1) >= 1, "--cooldown and --extend take 1 step or more.")
        if init is None:
            require(not given, "--cooldown and --extend need a run to start from. Add --init.")
            return None
        file = Path(config.model.architecture) if config.model.architecture else None
        path = _before_decay(init) if extend else init
        parent = InitCheckpoint.open(path, file, config.model.options, config.model)
        require(
            Tokenizer.load(parent.run.folder).fingerprint == mixture.tokenizer.fingerprint,
            f"The data has another tokenizer than {parent.run.folder}. "
            f"Prepare it with --tokenizer {parent.run.folder}.",
        )
        if given:
            schedule = _continued_schedule(parent, config.train, cooldown, extend)
        else:
            schedule = _new_schedule(parent, config.train)
        fixed = {"init": identity(parent.run, parent.step), "cooldown": cooldown, "extend": extend}
        return cls(parent, schedule, _data_position(parent, mixture, config.seed), fixed)


def parent_settings(init: Path) -> PretrainConfig:
    """Returns the settings that a branch starts from. A file has to be named again."""
    run = Run.open(init)
    model = run.model
    if model.architecture not in BUILT_IN:
        model = replace(model, architecture=None, options={})  # type: ignore[arg-type]
    if run.description.get("pretraining", run.description["recipe"])["rule"] == IMPORTED:
        is_first = not run.was_pretrained_here  # rows of its own context would fill the memory
        model = replace(model, context=min(model.context, IMPORTED_ROW)) if is_first else model
    return PretrainConfig(model=model, train=_train_settings(run), seed=run.description["seed"])


def _before_decay(init: Path) -> Path:
    """Returns RUN@STEP for the last checkpoint that a run has from before its decay."""
    run = Run.open(init)
    if run.step is not None:
        return init
    last = _steady_schedule(run).last_steady_step
    steps = [step for step in checkpoints.saved_steps(run) if step <= last]
    require(
        bool(steps),
        f"{run.folder} has no checkpoint from before its decay, which began after step {last:,}. "
        "--train.schedule wsd and --monitor.keep-every keep one. Without --extend, training goes "
        "on from the last checkpoint, with a new warmup.",
    )
    return Path(f"{run.folder}@{steps[-1]}")


def _new_schedule(parent: InitCheckpoint, train: TrainConfig) -> Schedule:
    """A schedule from the start, by default with the parent's batch size and rates."""
    earlier = parent.pretraining
    if own_schedule(parent.model) and train.schedule == _train_settings(parent.run).schedule:
        train = replace(train, schedule=TrainConfig.schedule)  # it was only inherited
    batch = train.batch_tokens or round_up(earlier.batch_tokens, parent.model.context)
    is_imported = earlier.rule == IMPORTED  # its low rates hold at any batch size
    is_alike = train.optimizer == earlier.optimizer and (
        is_imported or batch == earlier.batch_tokens
    )
    schedule = pretraining_schedule(
        parent.model, replace(train, batch_tokens=batch), earlier if is_alike else None
    )
    return replace(schedule, scalars_wait=False, rule=IMPORTED if is_imported else schedule.rule)


def _continued_schedule(
    parent: InitCheckpoint, train: TrainConfig, cooldown: int | None, extend: int | None
) -> Schedule:
    """The parent's schedule, with its decay moved: to now, or to the end of a longer run."""
    run, flag = parent.run, "--cooldown" if cooldown else "--extend"
    earlier = _steady_schedule(run)
    require(
        parent.step <= earlier.last_steady_step,
        f"{run.folder} began its decay after step {earlier.last_steady_step:,}. {flag} needs a "
        f"checkpoint from before that, as in {run.folder}@STEP.",
    )
    steps_before = earlier.steps_before + parent.step
    require(
        steps_before >= earlier.warmup_steps or not cooldown,
        f"{run.folder} warms up until step {earlier.warmup_steps:,}. Take a later checkpoint.",
    )
    fixed = asdict(train)
    del fixed["final_lr"], fixed["decay_fraction"]
    changes = "; ".join(differences(asdict(_train_settings(run)), fixed, "train."))
    require(not changes, f"{flag} goes on with the settings of {run.folder}, but {changes}.")
    is_forgotten = bool(run.model.architecture) and not parent.model.architecture
    require(
        parent.keeps_optimizer and not is_forgotten and not own_schedule(parent.model),
        f"{flag} goes on as {run.folder} trained. Give it the same --experiment, or one that "
        "changes neither the optimizer nor the schedule.",
    )
    require(
        earlier.batch_tokens % parent.model.context == 0,
        f"{flag} keeps the batch of {earlier.batch_tokens:,} tokens. model.context must divide it.",
    )
    if cooldown:
        steps = decay_steps = cooldown
    else:
        steps = earlier.steps + (extend or 0) - parent.step
        is_asked = train.decay_fraction != _train_settings(run).decay_fraction
        share = train.decay_fraction if earlier.shape != "constant" or is_asked else 0
        decay_steps = min(round(share * (steps_before + steps)), steps)
    return replace(
        earlier,
        shape="wsd" if decay_steps and earlier.shape == "constant" else earlier.shape,
        steps=steps,
        steps_before=steps_before,
        decay_steps=decay_steps,
        final_lr=train.final_lr,
    )


def _data_position(parent: InitCheckpoint, mixture: Mixture, seed: int) -> Position:
    """Returns where to read on, so that text which the parent has seen doesn't come first."""
    run = parent.run
    if not run.was_pretrained_here:
        return Position()
    stored, context = run.description, run.model.context
    start = Position(**stored.get("position", {}))
    rows = start.rows + parent.step * stored["recipe"]["batch_tokens"] // context
    is_same_stream = (mixture.fingerprint, seed) == (stored["data_fingerprint"], stored["seed"])
    if is_same_stream and parent.model.context == context:
        return Position(rows, start.tokens)
    tokens = dict(start.tokens)
    for fingerprint, share in stored.get("shares", {stored["data_fingerprint"]: 1}).items():
        tokens[fingerprint] = tokens.get(fingerprint, 0) + round(share * rows * context)
    return Position(0, tokens)


def _steady_schedule(run: Run) -> Schedule:
    require(
        run.was_pretrained_here,
        f"{run.folder} wasn't made by `pretrain`, so it has no schedule to go on with.",
    )
    schedule = Schedule(**run.description["recipe"])
    if schedule.shape in ("cosine", "own"):
        raise UserError(
            f"The schedule of {run.folder} has no level part to branch from. Train with "
            "--train.schedule wsd or constant, or leave out --cooldown and --extend."
        )
    return schedule


def _train_settings(run: Run) -> TrainConfig:
    if run.was_pretrained_here:
        return settings.override(TrainConfig(), run.description["train"], "train.")
    pretraining = run.description.get("pretraining", run.description["recipe"])
    return TrainConfig(optimizer=pretraining["optimizer"])

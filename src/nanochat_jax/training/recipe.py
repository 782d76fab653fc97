"""The recipe: rules that derive a stage's `Schedule` from the model and the user's settings.

The horizon is the number of tokens that a run trains on. From it, pretraining derives the batch
size, the learning rates and the weight decay by one of two rules:

- The `upstream` rule is nanochat's, which was tuned at depth 12 and scales from there.
- The `small` rule is for short horizons, where upstream's leaves too few steps and too much weight
  decay. Beyond the horizons that it was tuned at, it approaches upstream's by power laws.

An open model that was imported has the rule `imported`. It has had a long training elsewhere, so
whatever follows here takes AdamW at a small share of the usual rates.
"""

import math
from dataclasses import replace
from typing import TypeVar

from nanochat_jax.config import (
    FinetuneConfig,
    ModelConfig,
    Optimization,
    RolloutConfig,
    TrainConfig,
    round_up,
)
from nanochat_jax.errors import require
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.model.params import scaling_parameters
from nanochat_jax.training.optim import ADAPTER_ADAM, learning_rates, own_groups, rl_learning_rates
from nanochat_jax.training.schedules import OPEN_ENDED, SCALAR_GROUPS, Schedule, own_schedule

Number = TypeVar("Number", int, float)

# The upstream rule's reference model, and the values that were tuned on it.
REFERENCE_DEPTH = 12
REFERENCE_WIDTH = 768
REFERENCE_MATRICES = 12 * 12 * REFERENCE_WIDTH**2 + 6 * 12 * 6  # the layers, and six value gates
REFERENCE_BATCH = 2**19
REFERENCE_DECAY = 0.28
BATCH_EXPONENT = 0.383

# The small rule.
SMALL_TUNED_TOKENS = 3_000_000  # the longest horizon that it was tuned at
SMALL_BATCH = 2048  # at that horizon. With smaller batches, the learning rates fall as √batch
SMALL_BATCH_EXPONENT = 2 / 3
SMALL_LEAST_BATCH = 128
SMALL_DECAY = 0.15
DEEP_LEAST_TOKENS = 100_000_000  # with fewer, upstream's weight decay would erase even a deep model

IMPORTED = "imported"
IMPORTED_ROW, IMPORTED_BATCH = 512, 4096  # tokens
IMPORTED_LR_SCALE, IMPORTED_ADAPTER_SCALE = 0.02, 0.2

PLAIN_ADAM_DECAY = 0.1
SFT_LR_SCALE = 0.8
RL_LR_SCALE = 0.05
SFT_ADAPTER_RATES = {"adapter": ADAPTER_ADAM.rate}
RL_ADAPTER_RATES = {"adapter": 0.006}
EPOCHS_WORTH_A_WARNING = 2


def pretraining_schedule(
    model: ModelConfig, train: TrainConfig, parent: Schedule | None = None
) -> Schedule:
    """A branch takes the learning rates and the weight decay of its `parent`, unless given."""
    horizon, batch = horizon_and_batch(model, train)
    steps = horizon // batch
    require(
        steps > 0,
        f"The horizon of {horizon:,} tokens is less than one batch of {batch:,}. "
        "Lengthen it, or lower train.batch_tokens.",
    )
    lr_scale, weight_decay = _derive_lr_scale_and_decay(model, train, horizon, batch)
    is_open_ended = train.schedule in OPEN_ENDED
    if is_open_ended:
        weight_decay /= 2  # it stays level, at the mean of the half cosine
    if parent:
        lr_scale = parent.lr_scale
        weight_decay = parent.weight_decay if parent.shape == train.schedule else weight_decay
    lr_scale = _given_or(train.lr_scale, lr_scale)

    warmup_steps = _given_or(train.warmup_steps, min(40, steps // 10))
    require(
        warmup_steps <= steps,
        f"train.warmup_steps ({warmup_steps}) is more than the run's {steps} steps. Lower it.",
    )
    # Both warm-ups end before the decay starts. Upstream's don't, so its short runs never decay.
    decay_steps = min(round(train.decay_fraction * steps), steps - warmup_steps)
    schedule = Schedule(
        rule=rule_for(model, train, horizon),
        optimizer=train.optimizer,
        steps=steps,
        batch_tokens=batch,
        lr_scale=lr_scale,
        rates=learning_rates(train.optimizer, model.width, lr_scale),
        weight_decay=_given_or(train.weight_decay, weight_decay),
        warmup_steps=warmup_steps,
        decay_steps=decay_steps,
        final_lr=train.final_lr,
        momentum_warmup_steps=10 * warmup_steps if is_open_ended else min(400, steps - decay_steps),
        peak_momentum=0.97,
        final_momentum=0.90,
        scalars_wait=True,
    )
    return _as_asked(schedule, model, train, _given_or(train.lr_scale, 1.0))


def imported_schedule(model: ModelConfig) -> Schedule:
    """Stands for an open model's pretraining, from which later stages derive their schedules."""
    train = TrainConfig(optimizer="adamw", lr_scale=IMPORTED_LR_SCALE, weight_decay=0.0, steps=1)
    schedule = pretraining_schedule(model, train)
    return replace(schedule, rule=IMPORTED, batch_tokens=IMPORTED_BATCH)


def sft_row_length(model: ModelConfig, train: FinetuneConfig, pretraining: Schedule) -> int:
    require(
        (train.row_length or 0) <= model.context,
        f"train.row_length must be at most the model's context, {model.context:,}.",
    )
    most = IMPORTED_ROW if pretraining.rule == IMPORTED else model.context
    return train.row_length or min(most, model.context)


def sft_schedule(
    model: ModelConfig,
    train: FinetuneConfig,
    pretraining: Schedule,
    rows_per_epoch: int,
    is_lora: bool = False,
) -> Schedule:
    """By default one epoch, with pretraining's batch size. The second half decays to 0."""
    length = sft_row_length(model, train, pretraining)
    batch = train.batch_tokens or round_up(pretraining.batch_tokens, length)
    require_whole_rows(batch, replace(model, context=length))
    steps = train.steps or math.ceil(rows_per_epoch * length / batch)
    if is_lora:
        lr_scale = IMPORTED_ADAPTER_SCALE if pretraining.rule == IMPORTED else 1.0
    elif pretraining.rule == "upstream" and pretraining.optimizer == "muon":
        lr_scale = SFT_LR_SCALE  # of the unscaled rates, as upstream does
    else:  # this model never trained that fast, so it takes a share of its own rates
        lr_scale = SFT_LR_SCALE * pretraining.lr_scale
    lr_scale = _given_or(train.lr_scale, lr_scale)
    rates = SFT_ADAPTER_RATES if is_lora else learning_rates(pretraining.optimizer, model.width, 1)
    schedule = Schedule(
        rule=pretraining.rule,
        optimizer="adamw" if is_lora else pretraining.optimizer,
        steps=steps,
        batch_tokens=batch,
        lr_scale=lr_scale,
        rates={group: rate * lr_scale for group, rate in rates.items()},
        weight_decay=0.0,
        warmup_steps=0,
        decay_steps=steps // 2,
        final_lr=0.0,
        momentum_warmup_steps=min(300, steps - steps // 2),
        peak_momentum=0.95,
        final_momentum=0.95,
    )
    return _as_asked(schedule, model, train, _given_or(train.lr_scale, 1.0), is_lora)


def rl_schedule(
    model: ModelConfig,
    train: RolloutConfig,
    pretraining: Schedule,
    problems: int,
    batch_tokens: int,
    is_lora: bool = False,
) -> Schedule:
    """By default one epoch over the problems. The learning rates decay to 0 from the start."""
    steps = train.steps or max(1, problems // train.prompts)
    share = IMPORTED_ADAPTER_SCALE if is_lora else IMPORTED_LR_SCALE
    usual = RL_LR_SCALE * share if pretraining.rule == IMPORTED else RL_LR_SCALE
    lr_scale = _given_or(train.lr_scale, usual)
    rates = RL_ADAPTER_RATES if is_lora else rl_learning_rates(pretraining.optimizer, model.width)
    schedule = Schedule(
        rule=pretraining.rule,
        optimizer="adamw" if is_lora else pretraining.optimizer,
        steps=steps,
        batch_tokens=batch_tokens,
        lr_scale=lr_scale,
        rates={group: rate * lr_scale for group, rate in rates.items()},
        weight_decay=0.0,
        warmup_steps=0,
        decay_steps=steps,
        final_lr=0.0,
        momentum_warmup_steps=0,
        peak_momentum=0.95,
        final_momentum=0.95,
    )
    return _as_asked(schedule, model, train, lr_scale, is_lora)


def _as_asked(
    schedule: Schedule,
    model: ModelConfig,
    train: Optimization,
    own_scale: float,
    is_lora: bool = False,
) -> Schedule:
    """Applies the settings that all stages share, and an experiment's optimizer and schedule.

    An experiment's optimizer has its own rates, which only `own_scale` multiplies.
    """
    own, groups = own_schedule(model), own_groups(model, is_lora)
    require(
        not own or train.schedule == "linear",
        "The experiment has a `schedule` of its own. Leave out train.schedule.",
    )
    multipliers = vars(train.group_lr)
    require(
        not is_lora or set(multipliers.values()) == {1},
        "LoRA trains only its adapter. Use train.lr_scale in place of train.group_lr.",
    )
    rates = schedule.rates | dict.fromkeys(sorted(groups), own_scale)
    return replace(
        schedule,
        rates={
            group: rate * train.group_lr.all * multipliers.get(group, 1)
            for group, rate in rates.items()
        },
        shape="own" if own else train.schedule,
        own=own,
        own_groups=sorted(groups),
        decay_steps=0 if train.schedule == "constant" else schedule.decay_steps,
        clip=train.clip,
        scalars_wait=schedule.scalars_wait and groups.isdisjoint(SCALAR_GROUPS),
    )


def horizon_and_batch(model: ModelConfig, train: TrainConfig) -> tuple[int, int]:
    """The tokens in a whole pretraining run, and those in one of its steps."""
    if train.flops:
        horizon = int(train.flops / flops_per_token(model))
    elif train.tokens:
        horizon = train.tokens
    else:  # also for a horizon in steps, which has no size in tokens until there is a batch
        horizon = int(train.tokens_per_parameter * scaling_parameters(model))
    batch = train.batch_tokens or _derive_batch(model, train, max(1, horizon))
    require_whole_rows(batch, model)
    if train.steps:
        horizon = train.steps * batch
    return horizon, batch


def rule_for(model: ModelConfig, train: TrainConfig, horizon: int) -> str:
    if train.rule != "auto":
        return train.rule
    is_deep = model.depth >= REFERENCE_DEPTH and horizon >= DEEP_LEAST_TOKENS
    return "upstream" if is_deep or _blend(model, train, horizon) == 1 else "small"


def require_whole_rows(batch: int, model: ModelConfig, section: str = "train") -> None:
    nearest = max(1, round(batch / model.context)) * model.context
    require(
        batch == nearest,
        f"{section}.batch_tokens ({batch}) must be a multiple of the context ({model.context}), "
        f"such as {nearest}.",
    )


def nearest_rows(ideal: float) -> int:
    """Returns the nearest of 1, 2, 3, 4, 6, 8, 12, … rows.

    Powers of two alone would put jumps into a sweep's curves, and other numbers wouldn't divide
    well among devices.
    """
    choices = [odd * 2**power for odd in (1, 3) for power in range(int(ideal).bit_length() + 1)]
    return min(choices, key=lambda count: abs(math.log(count / ideal)))


def _derive_batch(model: ModelConfig, train: TrainConfig, horizon: int) -> int:
    ideal = REFERENCE_BATCH * (horizon / _reference_horizon(model, train)) ** BATCH_EXPONENT
    power_of_two = 2 ** round(math.log2(train.batch_scale * ideal))
    rows = max(1, round(power_of_two / model.context))
    blend = _blend(model, train, horizon)
    if rule_for(model, train, horizon) == "small" and blend < 1:
        ideal_rows = train.batch_scale * _small_batch(horizon, blend) / model.context
        rows = min(rows, nearest_rows(ideal_rows))
    return rows * model.context


def _derive_lr_scale_and_decay(
    model: ModelConfig, train: TrainConfig, horizon: int, batch: int
) -> tuple[float, float]:
    if train.optimizer == "adamw":
        return 1.0, PLAIN_ADAM_DECAY
    blend = _blend(model, train, horizon)
    if rule_for(model, train, horizon) == "small" and blend < 1:
        small_scale = math.sqrt(min(1, batch / SMALL_BATCH))
        upstream_scale = math.sqrt(batch / _small_batch(horizon, blend))
        return (
            _power_law(small_scale, upstream_scale, blend),
            _power_law(SMALL_DECAY, REFERENCE_DECAY * upstream_scale, blend),
        )
    lr_scale = math.sqrt(batch / REFERENCE_BATCH)
    return lr_scale, REFERENCE_DECAY * lr_scale * _reference_horizon(model, train) / horizon


def _small_batch(horizon: int, blend: float) -> float:
    tuned = SMALL_BATCH * min(1, horizon / SMALL_TUNED_TOKENS) ** SMALL_BATCH_EXPONENT
    return _power_law(max(tuned, SMALL_LEAST_BATCH), REFERENCE_BATCH, blend)


def _blend(model: ModelConfig, train: TrainConfig, horizon: int) -> float:
    """Where a horizon lies between the small rule's (0) and the reference's (1), on a log scale."""
    whole_way = math.log(max(2, _reference_horizon(model, train) / SMALL_TUNED_TOKENS))
    return min(1, math.log(max(1, horizon / SMALL_TUNED_TOKENS)) / whole_way)


def _reference_horizon(model: ModelConfig, train: TrainConfig) -> float:
    """The horizon that the reference model would get, with this model's vocabulary."""
    head = REFERENCE_WIDTH * ModelConfig(vocab_size=model.vocab_size).padded_vocab_size
    return train.tokens_per_parameter * (REFERENCE_MATRICES + head)


def _given_or(given: Number | None, derived: Number) -> Number:
    return derived if given is None else given


def _power_law(start: float, end: float, blend: float) -> float:
    return start * (end / start) ** blend

"""The depth dial: from a model and a horizon to the batch, the rates and their schedules."""

import math
from dataclasses import dataclass
from typing import Any

from nanochat_jax.config import ModelConfig, OptimizerName, RlConfig, SftConfig, TrainConfig
from nanochat_jax.errors import require
from nanochat_jax.model.params import flops_per_token, scaling_parameters
from nanochat_jax.training.optim import ADAPTER_ADAM, learning_rates, rl_rates

# nanochat tuned these at depth 12, and scales from there.
REFERENCE_DEPTH, REFERENCE_WIDTH = 12, 768
REFERENCE_MATRICES = 12 * 12 * REFERENCE_WIDTH**2 + 6 * 12 * 6  # and six value gates
REFERENCE_BATCH = 2**19
REFERENCE_DECAY = 0.28
BATCH_EXPONENT = 0.383

# The small rule, for horizons at which the dial leaves too few steps and too much decay.
# Past the horizons that it was tuned at, it goes by power laws to the dial's values at depth 12.
SMALL_TUNED_TOKENS = 3_000_000
DEEP_LEAST_TOKENS = 100_000_000  # with fewer, the dial's decay would erase even a deep model
SMALL_BATCH = 2048  # at that horizon, with the table's own rates. Below it they fall as √batch
SMALL_BATCH_EXPONENT = 2 / 3
SMALL_LEAST_BATCH = 128
SMALL_DECAY = 0.15

PLAIN_ADAM_DECAY = 0.1
SCALAR_GROUPS = ("resid_scales", "x0_scales", "smear_backout")
RL_LR_SCALE = 0.05
ADAPTER_RATES = {"adapter": ADAPTER_ADAM.rate}
RL_ADAPTER_RATES = {"adapter": 0.006}


@dataclass(frozen=True)
class Recipe:
    """Everything that steers the optimizer, with nothing left to derive. A run stores it."""

    rule: str
    optimizer: OptimizerName
    steps: int
    batch_tokens: int
    lr_scale: float
    rates: dict[str, float]
    weight_decay: float
    warmup_steps: int
    decay_steps: int
    final_lr: float
    momentum_warmup_steps: int
    peak_momentum: float
    final_momentum: float
    first_momentum: float = 0.85
    # A fresh model's output doesn't depend on most of its scalars. Their first gradient is only
    # rounding, which Adam would scale up to a full update that differs from device to device.
    scalars_wait: bool = False

    def at(self, step: int) -> dict[str, Any]:
        """The optimizer's arguments for a step, counted from 0."""
        multiplier = self.lr_multiplier(step)
        waiting = dict.fromkeys(SCALAR_GROUPS if self.scalars_wait and step == 0 else (), 0.0)
        return {
            "rates": {group: rate * multiplier for group, rate in self.rates.items()} | waiting,
            "momentum": self.momentum(step),
            "weight_decay": self.weight_decay * (1 + math.cos(math.pi * step / self.steps)) / 2,
        }

    def lr_multiplier(self, step: int) -> float:
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        return _between(1.0, self.final_lr, self._decayed(step))

    def momentum(self, step: int) -> float:
        if step < self.momentum_warmup_steps:
            share = step / self.momentum_warmup_steps
            return _between(self.first_momentum, self.peak_momentum, share)
        return _between(self.peak_momentum, self.final_momentum, self._decayed(step))

    def _decayed(self, step: int) -> float:
        return max(0, step - (self.steps - self.decay_steps)) / max(1, self.decay_steps)


def horizon_and_batch(model: ModelConfig, train: TrainConfig) -> tuple[int, int]:
    """Both in tokens."""
    # A horizon in steps has no size in tokens before there is a batch, so the dial's stands in.
    horizon = train.tokens or int(train.tokens_per_parameter * scaling_parameters(model))
    if train.flops:
        horizon = int(train.flops / flops_per_token(model))
    batch = train.batch_tokens or _derive_batch(model, train, max(1, horizon))
    require_whole_rows(batch, model)
    return train.steps * batch if train.steps else horizon, batch


def pretraining_recipe(model: ModelConfig, train: TrainConfig) -> Recipe:
    horizon, batch = horizon_and_batch(model, train)
    steps = horizon // batch
    require(
        steps > 0,
        f"The horizon of {horizon:,} tokens is less than one batch of {batch:,}. "
        "Lengthen it, or lower train.batch_tokens.",
    )

    rule, way = rule_for(model, train, horizon), _way_to_dial(model, train, horizon)
    if rule == "small" and way < 1:
        at_dial = math.sqrt(batch / _small_batch(horizon, way))
        tuned = math.sqrt(min(1, batch / SMALL_BATCH))
        lr_scale = _power_law(tuned, at_dial, way)
        decay = _power_law(SMALL_DECAY, REFERENCE_DECAY * at_dial, way)
    else:
        lr_scale = math.sqrt(batch / REFERENCE_BATCH)
        decay = REFERENCE_DECAY * lr_scale * _reference_horizon(model, train) / horizon
    if train.optimizer == "adamw":
        lr_scale, decay = 1.0, PLAIN_ADAM_DECAY
    lr_scale = _given(train.lr_scale, lr_scale)

    # Both warm-ups end before the decay starts. Upstream's don't, so its short runs never decay.
    decay_steps = round(train.decay_fraction * steps)
    warmup_steps = _given(train.warmup_steps, min(40, steps // 10))
    require(
        warmup_steps <= steps,
        f"train.warmup_steps ({warmup_steps}) is more than the run's {steps} steps. Lower it.",
    )
    decay_steps = min(decay_steps, steps - warmup_steps)
    return Recipe(
        rule=rule,
        optimizer=train.optimizer,
        steps=steps,
        batch_tokens=batch,
        lr_scale=lr_scale,
        rates=learning_rates(train.optimizer, model.width, lr_scale),
        weight_decay=_given(train.weight_decay, decay),
        warmup_steps=warmup_steps,
        decay_steps=decay_steps,
        final_lr=train.final_lr,
        momentum_warmup_steps=min(400, steps - decay_steps),
        peak_momentum=0.97,
        final_momentum=0.90,
        scalars_wait=True,
    )


def finetuning_recipe(
    model: ModelConfig, config: SftConfig, earlier: Recipe, epoch_rows: int
) -> Recipe:
    train, is_adapter = config.train, config.lora.rank > 0
    batch = train.batch_tokens or earlier.batch_tokens
    require_whole_rows(batch, model)
    steps = train.steps or math.ceil(epoch_rows * model.context / batch)
    # Upstream takes 0.8 of the table. A small run never trained that fast, so it takes 0.8 of
    # its own rates.
    follows_table = earlier.rule == "upstream" and earlier.optimizer == "muon"
    derived = 0.8 * (1.0 if follows_table else earlier.lr_scale)
    lr_scale = _given(train.lr_scale, 1.0 if is_adapter else derived)
    table = ADAPTER_RATES if is_adapter else learning_rates(earlier.optimizer, model.width, 1.0)
    return Recipe(
        rule=earlier.rule,
        optimizer="adamw" if is_adapter else earlier.optimizer,
        steps=steps,
        batch_tokens=batch,
        lr_scale=lr_scale,
        rates={group: rate * lr_scale for group, rate in table.items()},
        weight_decay=0.0,
        warmup_steps=0,
        decay_steps=steps // 2,
        final_lr=0.0,
        momentum_warmup_steps=min(300, steps - steps // 2),
        peak_momentum=0.95,
        final_momentum=0.95,
    )


def rl_recipe(
    model: ModelConfig, config: RlConfig, earlier: Recipe, problems: int, batch_tokens: int
) -> Recipe:
    steps = config.train.steps or max(1, problems // config.train.prompts)
    lr_scale, is_adapter = _given(config.train.lr_scale, RL_LR_SCALE), config.lora.rank > 0
    table = RL_ADAPTER_RATES if is_adapter else rl_rates(earlier.optimizer, model.width)
    return Recipe(
        rule=earlier.rule,
        optimizer="adamw" if is_adapter else earlier.optimizer,
        steps=steps,
        batch_tokens=batch_tokens,
        lr_scale=lr_scale,
        rates={group: rate * lr_scale for group, rate in table.items()},
        weight_decay=0.0,
        warmup_steps=0,
        decay_steps=steps,
        final_lr=0.0,
        momentum_warmup_steps=0,
        peak_momentum=0.95,
        final_momentum=0.95,
    )


def rule_for(model: ModelConfig, train: TrainConfig, horizon: int) -> str:
    if train.rule != "auto":
        return train.rule
    is_deep = model.depth >= REFERENCE_DEPTH and horizon >= DEEP_LEAST_TOKENS
    return "upstream" if is_deep or _way_to_dial(model, train, horizon) == 1 else "small"


def _way_to_dial(model: ModelConfig, train: TrainConfig, horizon: int) -> float:
    """From 0, where the small rule was tuned, to 1 at depth 12's horizon, on a log scale."""
    whole = math.log(max(2, _reference_horizon(model, train) / SMALL_TUNED_TOKENS))
    return min(1, math.log(max(1, horizon / SMALL_TUNED_TOKENS)) / whole)


def _small_batch(horizon: int, way: float) -> float:
    tuned = SMALL_BATCH * min(1, horizon / SMALL_TUNED_TOKENS) ** SMALL_BATCH_EXPONENT
    return _power_law(max(tuned, SMALL_LEAST_BATCH), REFERENCE_BATCH, way)


def _derive_batch(model: ModelConfig, train: TrainConfig, horizon: int) -> int:
    ideal = REFERENCE_BATCH * (horizon / _reference_horizon(model, train)) ** BATCH_EXPONENT
    rows = max(1, round(2 ** round(math.log2(ideal)) / model.context))
    way = _way_to_dial(model, train, horizon)
    if rule_for(model, train, horizon) == "small" and way < 1:
        # Whole octaves would put steps into a sweep's curves, and any count wouldn't divide well.
        wanted = _small_batch(horizon, way) / model.context
        counts = (first * 2**power for first in (1, 3) for power in range(rows.bit_length() + 1))
        rows = min(rows, min(counts, key=lambda count: abs(math.log(count / wanted))))
    return rows * model.context


def _reference_horizon(model: ModelConfig, train: TrainConfig) -> float:
    head = REFERENCE_WIDTH * ModelConfig(vocab_size=model.vocab_size).padded_vocab_size
    return train.tokens_per_parameter * (REFERENCE_MATRICES + head)


def require_whole_rows(batch: int, model: ModelConfig, section: str = "train") -> None:
    nearest = max(1, round(batch / model.context)) * model.context
    require(
        batch == nearest,
        f"{section}.batch_tokens ({batch}) must be a multiple of the context ({model.context}), "
        f"such as {nearest}.",
    )


def _given(value: Any, derived: Any) -> Any:
    return derived if value is None else value


def _between(start: float, end: float, share: float) -> float:
    return start + (end - start) * share


def _power_law(start: float, end: float, share: float) -> float:
    return start * (end / start) ** share

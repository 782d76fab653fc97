"""Which transform, and which learning rate, each group of parameters gets."""

import math
from typing import Any, NamedTuple

import jax
import optax
from jax.typing import DTypeLike

from nanochat_jax.config import OptimizerName
from nanochat_jax.model.params import GROUPS, group_of
from nanochat_jax.training.muon import scale_by_muon


class AdamGroup(NamedTuple):
    rate: float
    beta1: float
    beta2: float
    decay: float


ADAM_GROUPS = {
    "head": AdamGroup(0.008, 0.8, 0.96, 0.01),
    "embedding": AdamGroup(0.3, 0.8, 0.995, 0.001),
    "value_tables": AdamGroup(0.15, 0.8, 0.995, 0.01),
    "resid_scales": AdamGroup(0.005, 0.8, 0.95, 0.05),
    "x0_scales": AdamGroup(0.5, 0.96, 0.95, 0.0),
    "smear_backout": AdamGroup(0.2, 0.8, 0.95, 0.0),
}
MUON_RATE = 0.02
PLAIN_ADAM = AdamGroup(0.003, 0.9, 0.95, 0.0)
ADAPTER_ADAM = AdamGroup(0.003, 0.9, 0.95, 0.0)
RL_RATES = {"head": 0.004, "embedding": 0.2, "value_tables": 0.1}  # the rest are as above
TUNED_AT_WIDTH = 768


def learning_rates(name: OptimizerName, width: int, scale: float) -> dict[str, float]:
    """The peak rate of each group."""
    if name == "adamw":
        return dict.fromkeys(GROUPS, PLAIN_ADAM.rate * scale)
    rates = {group: adam.rate * scale for group, adam in ADAM_GROUPS.items()}
    for group in ("head", "embedding", "value_tables"):
        rates[group] *= math.sqrt(TUNED_AT_WIDTH / width)
    # nanochat never scales this group's rate by the batch size.
    return rates | {
        "matrices": MUON_RATE * scale,
        "smear_backout": ADAM_GROUPS["smear_backout"].rate,
    }


def rl_rates(name: OptimizerName, width: int) -> dict[str, float]:
    """RL's table, before its scale."""
    own = {group: rate * math.sqrt(TUNED_AT_WIDTH / width) for group, rate in RL_RATES.items()}
    return learning_rates(name, width, 1.0) | (own if name == "muon" else {})


def build_optimizer(
    name: OptimizerName, dtype: DTypeLike, adapter: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Its `update` takes the keywords of `Recipe.at`.

    Scheduled values are arguments, not constants, so one compiled step serves any horizon.
    """
    if adapter:  # Muon would give a thin factor's few directions all the same weight
        return optax.chain(_adamw(ADAPTER_ADAM), _descend("adapter"))
    if name == "muon":
        directions = {group: _adamw(adam) for group, adam in ADAM_GROUPS.items()}
        directions["matrices"] = scale_by_muon(dtype)
    else:
        directions = {group: _adamw(PLAIN_ADAM) for group in GROUPS}
        directions["matrices"] = optax.chain(directions["matrices"], _add_scheduled_decay())
    return optax.partition(
        {group: optax.chain(direction, _descend(group)) for group, direction in directions.items()},
        lambda params: {name: group_of(name) for name in params},
    )


def _adamw(adam: AdamGroup) -> optax.GradientTransformation:
    moments = optax.scale_by_adam(adam.beta1, adam.beta2, eps=1e-10)
    return optax.chain(moments, optax.add_decayed_weights(adam.decay))


def _add_scheduled_decay() -> optax.GradientTransformationExtraArgs:
    def update(updates: Any, state: Any, params: Any, *, weight_decay: float, **_: Any) -> Any:
        return jax.tree.map(lambda u, weight: u + weight_decay * weight, updates, params), state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)


def _descend(group: str) -> optax.GradientTransformationExtraArgs:
    def update(updates: Any, state: Any, params: Any, *, rates: dict[str, float], **_: Any) -> Any:
        return jax.tree.map(lambda u: -rates[group] * u, updates), state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)

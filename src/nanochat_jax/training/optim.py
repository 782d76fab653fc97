"""The optimizer: Muon for the layers' matrices and AdamW for the other weights, as in nanochat.

Weights fall into groups by their names (`GROUPS` in `model/params.py`), and each group has a
learning rate of its own. The group "matrices" is every matrix inside a block, and goes to Muon
(`muon.py`). The embeddings, the output head and the learned scalars go to AdamW.

Scheduled values are arguments of `update`, not constants inside it, so runs that differ only in
their length or their learning rates share one compiled step.
"""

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


# nanochat's values, before they are scaled to the model's width and the batch size.
ADAM_GROUPS = {
    "head": AdamGroup(0.008, 0.8, 0.96, 0.01),
    "embedding": AdamGroup(0.3, 0.8, 0.995, 0.001),
    "value_tables": AdamGroup(0.15, 0.8, 0.995, 0.01),
    "resid_scales": AdamGroup(0.005, 0.8, 0.95, 0.05),
    "x0_scales": AdamGroup(0.5, 0.96, 0.95, 0.0),
    "smear_backout": AdamGroup(0.2, 0.8, 0.95, 0.0),
}
MUON_RATE = 0.02
RL_RATES = {"head": 0.004, "embedding": 0.2, "value_tables": 0.1}  # the other groups keep theirs
TUNED_AT_WIDTH = 768

PLAIN_ADAM = AdamGroup(0.003, 0.9, 0.95, 0.0)  # the baseline, --train.optimizer adamw
ADAPTER_ADAM = AdamGroup(0.003, 0.9, 0.95, 0.0)  # for LoRA


def build_optimizer(
    name: OptimizerName, dtype: DTypeLike, adapter: bool = False
) -> optax.GradientTransformationExtraArgs:
    """An optax transformation whose `update` takes the hyperparameters of `Schedule.at`."""
    if adapter:  # Muon would give the few directions of a thin LoRA factor all the same weight
        return optax.chain(_adamw(ADAPTER_ADAM), _scale_by_learning_rate("adapter"))
    if name == "muon":
        directions = {group: _adamw(adam) for group, adam in ADAM_GROUPS.items()}
        directions["matrices"] = scale_by_muon(dtype)
    else:
        directions = {group: _adamw(PLAIN_ADAM) for group in GROUPS}
        directions["matrices"] = optax.chain(directions["matrices"], _add_scheduled_decay())
    by_group = {
        group: optax.chain(direction, _scale_by_learning_rate(group))
        for group, direction in directions.items()
    }
    return optax.partition(by_group, lambda params: {name: group_of(name) for name in params})


def learning_rates(name: OptimizerName, width: int, scale: float) -> dict[str, float]:
    """The peak learning rate of each group."""
    if name == "adamw":
        return dict.fromkeys(GROUPS, PLAIN_ADAM.rate * scale)
    rates = {group: adam.rate * scale for group, adam in ADAM_GROUPS.items()}
    for group in ("head", "embedding", "value_tables"):
        rates[group] *= math.sqrt(TUNED_AT_WIDTH / width)
    rates["smear_backout"] = ADAM_GROUPS["smear_backout"].rate  # nanochat never scales this one
    rates["matrices"] = MUON_RATE * scale
    return rates


def rl_learning_rates(name: OptimizerName, width: int) -> dict[str, float]:
    """The peak learning rates of RL, before its --train.lr-scale."""
    rates = learning_rates(name, width, 1.0)
    if name == "muon":
        for group, rate in RL_RATES.items():
            rates[group] = rate * math.sqrt(TUNED_AT_WIDTH / width)
    return rates


def _adamw(adam: AdamGroup) -> optax.GradientTransformation:
    """AdamW's direction, without its learning rate."""
    moments = optax.scale_by_adam(adam.beta1, adam.beta2, eps=1e-10)
    return optax.chain(moments, optax.add_decayed_weights(adam.decay))


def _add_scheduled_decay() -> optax.GradientTransformationExtraArgs:
    def update(updates: Any, state: Any, params: Any, *, weight_decay: float, **_: Any) -> Any:
        return jax.tree.map(lambda u, weight: u + weight_decay * weight, updates, params), state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)


def _scale_by_learning_rate(group: str) -> optax.GradientTransformationExtraArgs:
    def update(updates: Any, state: Any, params: Any, *, rates: dict[str, float], **_: Any) -> Any:
        return jax.tree.map(lambda u: -rates[group] * u, updates), state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)

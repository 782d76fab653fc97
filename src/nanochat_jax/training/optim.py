"""The optimizer: Muon for the layers' matrices and AdamW for the other weights, as in nanochat.

Weights fall into groups by their roles (see `model/params.py`), and each group has a
learning rate of its own. The group "matrices" is every matrix inside a block, and goes to Muon
(`muon.py`). The embeddings, the output head and the learned scalars go to AdamW.

Scheduled values are arguments of `update`, not constants inside it, so runs that differ only in
their length or their learning rates share one compiled step.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import optax
from jax.typing import DTypeLike

from nanochat_jax.config import ModelConfig, OptimizerName
from nanochat_jax.errors import UserError, suggestion
from nanochat_jax.model.params import BUFFERS, GROUPS, VECTORS, group_of, roles
from nanochat_jax.training.muon import scale_by_muon
from nanochat_jax.training.own_optimizer import ALL, own_optimizers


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
    VECTORS: AdamGroup(0.02, 0.8, 0.95, 0.0),  # not nanochat's: for an experiment's small weights
}
MUON_RATE = 0.02
RL_RATES = {"head": 0.004, "embedding": 0.2, "value_tables": 0.1}  # the other groups keep theirs
TUNED_AT_WIDTH = 768

ADAPTER = "adapter"  # the one group of a LoRA run
PLAIN_ADAM = AdamGroup(0.003, 0.9, 0.95, 0.0)  # the baseline, --train.optimizer adamw
ADAPTER_ADAM = AdamGroup(0.003, 0.9, 0.95, 0.0)  # for LoRA


@functools.cache  # so that the same optimizer is known as such
def build_optimizer(
    name: OptimizerName,
    dtype: DTypeLike,
    adapter: bool = False,
    model: ModelConfig | None = None,
    bfloat16_matmuls: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """An optax transformation whose `update` takes the hyperparameters of `Schedule.at`.

    `model` is needed if it names an experiment, which may bring roles and optimizers of its own.
    """
    by_role = roles(model) if model else {}
    own = own_optimizers(model) if model else {}

    def group(weight: str) -> str:
        return ADAPTER if adapter else by_role.get(weight) or str(group_of(weight))

    if ALL in own:
        optimizer = own[ALL]
    elif adapter:  # Muon would give the few directions of a thin LoRA factor all the same weight
        optimizer = own.get(ADAPTER) or _adamw(ADAPTER_ADAM)
    else:
        used = set(by_role.values()) - {BUFFERS}
        if name == "muon":
            directions = {group: _adamw(adam) for group, adam in ADAM_GROUPS.items()}
            directions["matrices"] = scale_by_muon(dtype, bfloat16_matmuls)
        else:
            directions = {group: _adamw(PLAIN_ADAM) for group in (*GROUPS, VECTORS)}
            directions["matrices"] = optax.chain(directions["matrices"], _add_scheduled_decay())
        if VECTORS not in used:  # so that the state is the one that nanochat's model stores
            del directions[VECTORS]
        _require_matching_groups(used, set(directions), set(own))
        optimizer = optax.partition(directions | own, lambda params: {n: group(n) for n in params})

    def init(params: Any) -> optax.OptState:
        return optimizer.init({n: w for n, w in params.items() if by_role.get(n) != BUFFERS})

    def update(grads: Any, state: Any, params: Any, *, rates: dict[str, float], **rest: Any) -> Any:
        directions, state = optimizer.update(grads, state, params, **rest)
        updates = {}
        for weight, direction in directions.items():
            # Ours are directions to subtract. An optax optimizer's are updates to add.
            is_own = ALL in own or group(weight) in own
            updates[weight] = (
                rates[group(weight)] if is_own else -rates[group(weight)]
            ) * direction
        return updates, state

    return optax.GradientTransformationExtraArgs(init, update)


def own_groups(model: ModelConfig, adapter: bool) -> set[str]:
    """The groups that an experiment's optimizer trains."""
    if not (own := own_optimizers(model)):
        return set()
    groups = {ADAPTER} if adapter else set(roles(model).values()) - {BUFFERS}
    return groups if ALL in own else groups & set(own)


def _require_matching_groups(used: set[str], ours: set[str], own: set[str]) -> None:
    if (group := min(used - ours - own, default=None)) is not None:
        hint = suggestion(group, sorted({*ours, VECTORS, BUFFERS}))
        raise UserError(f"No optimizer trains the role {group!r}. Let `optimizer` give one. {hint}")
    if (group := min(own - used - {ADAPTER}, default=None)) is not None:
        hint = suggestion(group, sorted(used))
        raise UserError(f"`optimizer` has the group {group!r}, which no weight is in. {hint}")


def learning_rates(name: OptimizerName, width: int, scale: float) -> dict[str, float]:
    """The peak learning rate of each group."""
    if name == "adamw":
        return dict.fromkeys((*GROUPS, VECTORS), PLAIN_ADAM.rate * scale)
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

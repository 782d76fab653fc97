"""`check`: tests an experiment for the faults that lower a loss or waste a run without a sign.

It runs a small model on random weights. Each check is a function below, and docs/experiments.md
has a table of them.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nanochat_jax.config import ModelConfig, TrainConfig
from nanochat_jax.config.limits import require_room
from nanochat_jax.errors import UserError, require
from nanochat_jax.files.usercode import blamed_on
from nanochat_jax.model import experiments
from nanochat_jax.model.cache_check import (
    ROWS,
    VOCAB_SIZE,
    Finding,
    Tokens,
    check_decoding,
    full_logits,
    narrowed,
    random_weights,
)
from nanochat_jax.model.gpt import Ids
from nanochat_jax.model.objective import KeyedBatch, Sums, as_teacher, loss_with_teachers
from nanochat_jax.model.params import Params, bind, parameter_counts, roles, trained_names
from nanochat_jax.model.training_pass import AUXILIARY, LOGGED, TrainingPass, training_pass
from nanochat_jax.model.unread import unread_losses
from nanochat_jax.runtime.hardware import host_memory
from nanochat_jax.training.optim import build_optimizer, own_groups
from nanochat_jax.training.recipe import pretraining_schedule

# A share of the logits' spread. A changed future leaves the past's arithmetic as it was.
LEAK_TOLERANCE = 1e-5
# A unit behind a ReLU is idle for some tokens, but hardly ever for all of them.
MOST_DEAD_SHARE = 0.2
EVERY_START = 64
MOST_CONTEXT = 512
SCHEDULE_STEPS = 1000
UPDATES = 3  # an optimizer's own warmup may make its first update 0

Objective = Callable[[Params, KeyedBatch], tuple[Float[Array, ""], Sums]]


def check(model: ModelConfig) -> dict[str, Finding]:
    """Runs the checks, and returns their findings by name."""
    config = experiments.load_experiment(model).resolve(model.vocab_size or VOCAB_SIZE)
    require(config.context >= 4, "The checks need a model.context of 4 or more.")
    count = parameter_counts(config).total()
    cure = "Lower --model.depth or --model.width."
    require_room("the check", 2 * 4 * count, host_memory(), cure)  # float32, with a gradient
    rng = np.random.default_rng(0)
    params = random_weights(config, rng)
    ids = rng.integers(config.vocab_size, size=(ROWS, config.context + 1), dtype=np.int32)
    batch = KeyedBatch(*map(jnp.asarray, (ids[:, :-1], ids[:, 1:], _key_bits())))

    # A small random model stands in for each teacher, so that none has to be trained first.
    plain = replace(config, architecture=None, options={})  # type: ignore[arg-type]
    teachers = dict.fromkeys(experiments.named_teachers(config), plain)
    for name in teachers:
        params |= as_teacher(name, random_weights(plain, rng))

    def objective(weights: Params, batch: KeyedBatch) -> tuple[Float[Array, ""], Sums]:
        return loss_with_teachers(teachers, bind(config, params | weights), batch)

    trained = {name: params[name] for name in trained_names(config)}
    experiment = experiments.find(config)
    # An accelerator would otherwise round the matmuls' inputs, by more than the tolerances.
    with (
        blamed_on(experiment.path) if experiment else nullcontext(),
        jax.default_matmul_precision("highest"),
    ):
        causal = _causality(config, params, ids[:, :-1])
        grads, sums = jax.jit(jax.grad(objective, has_aux=True))(trained, batch)
        return {
            "causal": causal,
            "cache": check_decoding(config, params, ids[:, :-1]),
            "gradients": _gradients(config, jax.device_get(grads)),
            "losses": _losses(unread_losses(config, teachers), objective, trained, batch, sums),
            "optimizer": _optimizer(config, trained, grads),
            "schedule": _schedule(config),
        }


def check_narrow(model: ModelConfig) -> dict[str, Finding]:
    """Checks a run's own model at a small width. A leak may show only in a long context."""
    try:
        return check(narrowed(replace(model, context=min(model.context, MOST_CONTEXT))))
    except UserError:  # the file may be written for its own sizes alone
        return check(model)


def _causality(config: ModelConfig, params: Params, ids: Tokens) -> Finding:
    """Changes the first row from each position on. Nothing earlier, and no other row, may move."""
    for when, logits in (("", full_logits), ("in training, ", _training_logits)):
        before = np.asarray(logits(config, params, ids))
        if not np.isfinite(before).all():
            return Finding(False, f"{when}the logits aren't finite")
        for start in _starts(ids.shape[1]):
            changed = ids.copy()
            changed[0, start:] = (ids[0, start:] + 1) % config.vocab_size
            moved = np.abs(np.asarray(logits(config, params, changed)) - before).max(-1)
            leaks = ~(moved <= LEAK_TOLERANCE * before.std())
            if leaks[0, :start].any():
                place = leaks[0, :start].argmax()
                return Finding(False, f"{when}position {place} sees the tokens from {start} on")
            if leaks[1:].any():
                return Finding(False, f"{when}a row sees the other rows of its batch")
    return Finding(True, f"none of {ids.shape[1]} positions sees a later token or another row")


def _starts(length: int) -> list[int]:
    """Every position of a short row. A longer one gets a sample of the rest."""
    later = np.random.default_rng(0).permutation(np.arange(EVERY_START, length))[:EVERY_START]
    return sorted({*range(min(length, EVERY_START)), *later.tolist(), length - 1})


@jax.jit(static_argnums=0)
def _training_logits(config: ModelConfig, params: Params, ids: Ids) -> Float[Array, "..."]:
    keys = jax.random.wrap_key_data(_key_bits(), impl="threefry2x32")
    with training_pass(TrainingPass(jnp.ones(ids.shape, bool), keys)):
        model = bind(config, params)
        return model.logits(model(ids)[0])


def _key_bits() -> Any:
    return np.arange(2 * ROWS, dtype=np.uint32).reshape(ROWS, 2)


def _gradients(config: ModelConfig, grads: dict[str, Any]) -> Finding:
    """Looks for weights whose gradient is largely zero, or isn't finite."""
    faults = []
    for name, grad in grads.items():
        is_table = roles(config)[name] in ("embedding", "value_tables")
        if name.endswith(".table") or (is_table and grad.ndim > 1):  # only rows that were looked up
            grad = np.abs(grad).max(0)
        elif name == "head.kernel":
            grad = grad[:, : config.vocab_size]
        elif grad.ndim > 2:  # a few tokens needn't reach every expert
            grad = np.abs(grad).max(tuple(range(grad.ndim - 2)))
        dead = float(np.mean(grad == 0))
        if not np.isfinite(grad).all():
            faults.append(f"{name} has one that isn't finite")
        elif dead == 1:
            faults.append(f"{name} gets none")
        elif dead > MOST_DEAD_SHARE:
            faults.append(f"{dead:.0%} of {name} gets none")
    if faults:
        return Finding(False, "; ".join(faults))
    return Finding(True, f"all {len(grads)} arrays of weights get one")


def _losses(
    unread: list[str], objective: Objective, trained: Params, batch: KeyedBatch, sums: Sums
) -> Finding:
    """Every loss must be finite, be read by training, and have a gradient."""
    if unread:
        return Finding(False, " ".join(unread))
    for name, total in sums.items():
        if not np.isfinite(total).all():
            return Finding(False, f"{name.removeprefix(LOGGED)} isn't finite")
    names = [name.removeprefix(LOGGED) for name in sums if name.startswith(LOGGED)]
    if not names:
        return Finding(True, "the loss is finite, and no layer adds another")

    def total_of(weights: Params, name: str) -> Float[Array, ""]:
        return objective(weights, batch)[1][name]

    for key in (key for key in sums if key.startswith(AUXILIARY)):
        name = key.removeprefix(AUXILIARY)
        grads = jax.jit(jax.grad(total_of), static_argnums=1)(trained, LOGGED + name)
        if not any(np.any(grad) for grad in jax.device_get(grads).values()):
            return Finding(False, f"{name} has no gradient, so it teaches nothing. Use `log`")
    return Finding(True, f"training reads {', '.join(names)}")


def _optimizer(config: ModelConfig, trained: Params, grads: Params) -> Finding:
    """A few updates on one gradient must be finite, and go downhill."""
    optimizer = build_optimizer("muon", "float32", model=config)
    rates = dict.fromkeys(roles(config).values(), 1e-3)

    @jax.jit
    def last_update(grads: Params, trained: Params) -> Params:
        def update(state: Any, _: None) -> Any:
            hyperparameters = {"rates": rates, "momentum": 0.9, "weight_decay": 0.0, "loss": 1.0}
            return optimizer.update(grads, state, trained, **hyperparameters)[::-1]

        _, updates = jax.lax.scan(update, optimizer.init(trained), length=UPDATES)
        return jax.tree.map(lambda steps: steps[-1], updates)

    if not all(np.isfinite(grad).all() for grad in grads.values()):
        return Finding(True, "it wasn't tried, since the gradient isn't finite")
    updates = jax.device_get(last_update(grads, trained))
    for name, update in updates.items():
        if not np.isfinite(update).all():
            return Finding(False, f"the update of {name} isn't finite")
    slopes = dict.fromkeys(rates, 0.0)
    for name, update in updates.items():
        slopes[roles(config)[name]] += float(np.vdot(update, grads[name]))
    for group in sorted(own_groups(config, adapter=False)):
        if slopes[group] > 0:
            return Finding(False, f"it moves {group} uphill. End the chain with a learning rate")
    return Finding(True, "its updates are finite, and go downhill")


def _schedule(config: ModelConfig) -> Finding:
    train = TrainConfig(steps=SCHEDULE_STEPS, batch_tokens=config.context)
    schedule = pretraining_schedule(config, train)
    try:
        multipliers = [schedule.lr_multiplier(step) for step in range(SCHEDULE_STEPS)]
    except UserError as error:
        return Finding(False, str(error))
    if not max(multipliers):
        return Finding(False, "it is 0 throughout")
    first, peak, last = multipliers[0], max(multipliers), multipliers[-1]
    return Finding(True, f"it goes from {first:.3g} to {last:.3g}, with a peak of {peak:.3g}")

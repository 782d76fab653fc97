"""How a step runs: the sharding, the micro-batch and remat, chosen to fit a device's memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nanochat_jax.config import Level, ModelConfig, SystemConfig
from nanochat_jax.errors import require
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.kernels.flash_attention import BLOCK
from nanochat_jax.model.loss import CHUNK_TOKENS
from nanochat_jax.model.params import flops_per_token, param_shapes, parameter_counts
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.runtime.sharding import Placement, bytes_each

# The longest forward pass. A CPU is fastest with short ones, whose buffers it can reuse.
PASS_TOKENS = {"cpu": 512, "gpu": 65_536, "tpu": 16_384}
USABLE_SHARE = 0.9  # of the memory. The rest is for validation's leftovers and for fragmentation
KEPT_STREAMS = 20  # what a layer keeps for the backward pass, in widths for each token
# Each CPU device holds the weights and their gradient. XLA aborts if one waits 40 s for another.
MOST_SPLIT_WEIGHTS, MOST_SPLIT_FLOPS = 100e6, 2e12
MOSTLY_WHOLE = 2  # times an even share of the state


class TrainState(NamedTuple):
    params: Any
    optimizer: optax.OptState


@dataclass(frozen=True)
class Setup:
    placement: Placement
    compute: Compute
    micro_batch_rows: int
    remat: bool = False

    def describe(self) -> dict[str, Any]:
        return {
            "devices": self.placement.count,
            "sharding": self.placement.level,
            "micro_batch_rows": self.micro_batch_rows,
            "remat": self.remat,
            "dtype": self.compute.dtype,
            "attention": self.compute.attention,
        }


@dataclass(frozen=True)
class Workload:
    """All that a step's memory depends on."""

    model: ModelConfig
    state: TrainState  # as shapes
    rows: int
    length: int

    def placed(self, placement: Placement) -> TrainState:
        return TrainState(
            placement.weights(self.state.params), placement.state(self.state.optimizer)
        )


def state_shapes(params: Any, optimizer: optax.GradientTransformation) -> TrainState:
    return TrainState(params, jax.eval_shape(optimizer.init, params))


def cpu_split(model: ModelConfig, rows: int, length: int, system: SystemConfig, cores: int) -> int:
    """Cores that each take their own rows are faster than cores that share every operation."""
    if rows * length * flops_per_token(model) > MOST_SPLIT_FLOPS:
        return 1
    most = min(cores, int(MOST_SPLIT_WEIGHTS / parameter_counts(model).total()))
    parts = math.gcd(max(1, rows // (system.micro_batch_rows or 1)), rows, model.width)
    return max((count for count in range(1, most + 1) if parts % count == 0), default=1)


def setups(
    work: Workload, system: SystemConfig, placement: Placement, compute: Compute, memory: int | None
) -> list[Setup]:
    """The fastest that should fit, and then smaller ones of the same sharding, should it not."""
    found = list(_candidates(work, system, placement, compute))
    fitting = (s for s in found if not memory or estimate(work, s) <= USABLE_SHARE * memory)
    best = next(fitting, found[-1])
    return [s for s in found[found.index(best) :] if s.placement == best.placement]


def estimate(work: Workload, setup: Setup) -> int:
    """Roughly the bytes that one device needs."""
    model, placement, compute = work.model, setup.placement, setup.compute
    size, weights = jnp.dtype(compute.dtype).itemsize, param_shapes(model)
    trained = placement.weights(work.state.params)
    held = bytes_each(placement.weights(weights | work.state.params))
    held += bytes_each(placement.state(work.state.optimizer))
    # The sum of the gradients, and a micro-batch's.
    gradients = bytes_each(trained) * (
        1 + (setup.micro_batch_rows < placement.rows_each(work.rows))
    )
    kernels = sum(like.size for name, like in weights.items() if name.endswith(".kernel"))
    is_gathered_in_turn = placement.level == "full" and setup.remat
    cast = size * kernels if not is_gathered_in_turn else 3 * 4 * kernels // model.depth

    tokens, layer = setup.micro_batch_rows * work.length, KEPT_STREAMS * model.width * size
    block = min(BLOCK[compute.platform], work.length) * (compute.attention == "xla")
    scores = 4 * model.heads * block  # of a token, in one pair of blocks
    if block == work.length:  # with no loop, the compiler keeps them for the backward pass
        layer += 2 * scores
    layers = model.depth * 2 * model.width * size + layer if setup.remat else model.depth * layer
    activations = tokens * (layers + layer) + 4 * setup.micro_batch_rows * block * scores
    logits = 3 * 4 * min(tokens, CHUNK_TOKENS[compute.platform]) * model.padded_vocab_size
    return held + gradients + cast + activations + logits


def waste(work: Workload, placement: Placement) -> list[str]:
    """A warning for each thing that divides badly among the devices."""
    count, notes = placement.count, []
    if spare := -work.rows % count:
        notes.append(
            f"A batch of {work.rows} rows doesn't divide among {count} devices, so {spare} rows "
            "of padding are added. They change nothing but the time."
        )
    whole = bytes_each(replace(placement, level="data").state(work.state))
    held = count * bytes_each(placement.state(work.state))
    if placement.level != "data" and held > MOSTLY_WHOLE * whole:
        notes.append(
            f"Few of the model's matrices divide among {count} devices, so each holds the rest "
            "whole. A number of devices that divides the width would save memory."
        )
    return notes


def _candidates(
    work: Workload, system: SystemConfig, placement: Placement, compute: Compute
) -> Iterator[Setup]:
    """From the fastest to the smallest."""
    levels: list[Level] = ["zero2", "full"] if system.sharding == "auto" else [system.sharding]
    if placement.count == 1:
        levels = ["data"]
    if is_eager():  # remat would hide the values, and nothing is fused, so passes are short
        rows = _micro_batches(work.rows, work.length, system, "cpu")[0]
        yield Setup(replace(placement, level="data"), compute, rows)
        return
    sizes = _micro_batches(placement.rows_each(work.rows), work.length, system, compute.platform)
    for level in levels:
        # Without remat, weights that were gathered for the forward pass stay until the backward.
        auto = [True] if level == "full" else [False, True]
        for remat in auto if system.remat == "auto" else [system.remat == "on"]:
            yield from (Setup(replace(placement, level=level), compute, n, remat) for n in sizes)


def _micro_batches(rows: int, length: int, system: SystemConfig, platform: str) -> list[int]:
    divisors = [count for count in range(rows, 0, -1) if rows % count == 0]
    if (asked := system.micro_batch_rows) is None:
        return [
            count for count in divisors if count == 1 or count * length <= PASS_TOKENS[platform]
        ]
    require(
        asked in divisors or asked > rows,
        f"system.micro_batch_rows ({asked}) must divide the {rows} rows that a device gets of a "
        f"batch. Try {max(count for count in divisors if count <= asked)}.",
    )
    return [min(asked, rows)]

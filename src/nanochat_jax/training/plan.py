"""The plan for the devices: how many, which sharding and kernels, and how large a micro-batch.

`plan_devices` makes these choices once, at the start of a run. It takes the fastest plan that
may fit in a device's memory. None of the choices changes what is learned, beyond rounding.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import optax

from nanochat_jax.config import Device, ModelConfig, OptimizerName, ShardingLevel, SystemConfig
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import require
from nanochat_jax.inference.trained import TrainedModel, trained_shapes
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.model.kernels import Compute, selection
from nanochat_jax.model.lora import merge_adapter
from nanochat_jax.model.params import BUFFERS, TEACHER, Params, parameter_counts, roles
from nanochat_jax.runtime import hardware, hosts
from nanochat_jax.runtime.devices import cpu_devices, memory_limit, run_once_options, select_devices
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.runtime.sharding import Placement, bytes_per_device, shardings
from nanochat_jax.training import memory
from nanochat_jax.training.optim import build_optimizer

# The most tokens in a micro-batch. A CPU is fastest with small ones, whose buffers it can reuse.
MICRO_BATCH_TOKENS = {"cpu": 512, "gpu": 65_536, "tpu": 16_384}
# Limits on splitting a CPU into devices. Each device holds the weights and their gradient, and
# XLA aborts if one device waits 40 s for another.
MOST_SPLIT_WEIGHTS = 100e6
MOST_SPLIT_FLOPS = 2e12
# Sharding is worth a warning if a device still holds this many times an even share of the state.
UNEVEN_SHARE = 2


class TrainState(NamedTuple):
    """Everything that a step changes, and so everything that a checkpoint holds."""

    params: Any  # the weights that train, by dotted name
    optimizer: optax.OptState


@dataclass(frozen=True, eq=False)
class DevicePlan:
    """What a training step works on, and how that is spread over the devices."""

    model: ModelConfig
    optimizer: optax.GradientTransformationExtraArgs
    state_shapes: TrainState
    rows: int  # in a whole batch, over all devices
    row_length: int
    placement: Placement  # the devices and the sharding level
    compute: Compute  # the dtype and the kernels
    micro_batch_rows: int = 1  # in one forward and backward pass of one device
    remat: bool = False  # activation checkpointing
    memory_limit: int | None = None  # the bytes that a step may take of a device
    # Other values of (micro_batch_rows, remat), to try in turn if the step turns out not to fit.
    fallbacks: tuple[tuple[int, bool], ...] = ()
    ruled_out: tuple[tuple[int, bool], ...] = ()  # faster values, too large by the estimate alone
    warnings: list[str] = field(default_factory=list)

    @property
    def state_layout(self) -> TrainState:
        """The shape and the sharding of every array in the state."""
        return TrainState(
            self.placement.weight_layout(self.state_shapes.params),
            self.placement.state_layout(self.state_shapes.optimizer),
        )

    @property
    def micro_batches(self) -> int:
        return self.placement.rows_per_device(self.rows) // self.micro_batch_rows

    @property
    def fsdp_reduces_once(self) -> bool:
        """Whether FSDP accumulates whole gradients, and so reduces them only once in a step."""
        is_repeated = self.placement.level == "full" and self.micro_batches > 1
        return is_repeated and memory.has_room_for_whole_gradients(self)

    @property
    def key(self) -> Hashable:
        """All that a compiled program can depend on."""
        sizes = self.rows, self.row_length, self.micro_batch_rows, self.remat, self.memory_limit
        return self.model, self.optimizer, self.placement, self.compute, sizes

    def trained(self, params: Params) -> Params:
        """These weights without an experiment's buffers, which get no gradient."""
        by_role = roles(self.model)
        return {name: value for name, value in params.items() if by_role.get(name) != BUFFERS}

    def new_state(self, make_weights: Callable[[Any], Params], source: Any) -> TrainState:
        """A state with the weights `make_weights(source)`. Each device makes only its own shard."""
        return self.state_maker(make_weights)(source)

    def state_maker(self, make_weights: Callable[[Any], Params]) -> Callable[[Any], TrainState]:
        def state_of(source: Any) -> TrainState:
            params = make_weights(source)
            return TrainState(params, self.optimizer.init(params))

        options = run_once_options(self.placement.device)
        return jax.jit(
            state_of, out_shardings=shardings(self.state_layout), compiler_options=options
        )

    def inference_model(self, weights: Params, tokenizer: Tokenizer) -> TrainedModel:
        """The model for validation and sampling, with any LoRA adapter merged and exact matmuls."""
        compute = replace(self.compute, fp8=False, bfloat16_matmuls=False)
        model = TrainedModel(self.model, {}, tokenizer, compute).with_weights(
            merge_adapter({name: x for name, x in weights.items() if not name.startswith(TEACHER)})
        )
        if cpu_devices(compute.platform) > 1:
            # Each device would compile for itself, which costs a CPU more time than it gains.
            return replace(model, copies=())
        return model

    def smaller(self) -> Self | None:
        """The next plan to try, which needs less memory, if there is one."""
        if not self.fallbacks:
            return None
        (rows, remat), rest = self.fallbacks[0], self.fallbacks[1:]
        return replace(self, micro_batch_rows=rows, remat=remat, fallbacks=rest, ruled_out=())

    def faster(self, counted_bytes: int) -> Self | None:
        """A plan that was ruled out, and fits if the compiler's count for this one is a guide."""
        ladder = (*self.ruled_out, (self.micro_batch_rows, self.remat), *self.fallbacks)
        for index, (rows, remat) in enumerate(self.ruled_out):
            other = replace(self, micro_batch_rows=rows, remat=remat)
            corrected = memory.estimate(other) * counted_bytes // memory.estimate(self)
            if memory.fits(corrected, self.memory_limit):
                return replace(other, ruled_out=ladder[:index], fallbacks=ladder[index + 1 :])
        return None

    @property
    def peak_flops(self) -> float | None:
        """The most that one device can compute in a second, where that is known."""
        return hardware.peak_flops(self.placement.device.device_kind, self.compute.dtype)

    def mfu(self, seconds: float) -> float | None:
        """Model FLOPs utilisation: the share of the devices' peak that a step this long reaches."""
        if not self.peak_flops:
            return None
        flops = self.rows * self.row_length * flops_per_token(self.model)
        return flops / (seconds * self.peak_flops * self.placement.count)

    def choices(self) -> dict[str, Any]:
        return {
            "devices": self.placement.count,
            "sharding": self.placement.level,
            "micro_batch_rows": self.micro_batch_rows,
            "remat": self.remat,
            "dtype": self.compute.dtype,
            "attention": self.compute.attention,
        }

    def describe(self) -> dict[str, Any]:
        """The hardware and the choices, as a run's metrics and result record them."""
        return {
            "device": self.placement.device.device_kind,
            **self.choices(),
            "hosts": jax.process_count(),
            "fp8_layers": selection.fp8_layers(self.model) if self.compute.fp8 else 0,
            "bfloat16_matmuls": self.compute.bfloat16_matmuls,
            "peak_flops": self.peak_flops,
        }

    def sentence(self) -> str:
        facts = self.describe()
        if facts["devices"] == 1:
            phrases = [f"{facts['dtype']} on {facts['device']}"]
        else:
            phrases = [f"{facts['dtype']} on {facts['devices']} × {facts['device']}"]
            if facts["hosts"] > 1:
                phrases.append(f"{facts['hosts']} hosts")
            phrases.append(f"sharding {facts['sharding']}")
        phrases.append(f"{self.micro_batch_rows * self.row_length:,} tokens at a time")
        if self.remat:
            phrases.append("remat")
        phrases.append(f"{facts['attention']} attention")
        if self.compute.bfloat16_matmuls:
            phrases.append("bfloat16 matmuls")
        if self.compute.fp8:
            phrases.append(f"FP8 in {facts['fp8_layers']} layers")
        return ", ".join(phrases) + "."


def plan_devices(
    model: ModelConfig,
    optimizer_name: OptimizerName,
    batch_shape: tuple[int, int],
    system: SystemConfig,
    device: Device,
    lora_rank: int = 0,
    reserved_bytes: int = 0,
    split_cpu: bool = True,
) -> DevicePlan:
    """Plans for the devices that are here, and for batches of (rows, tokens in a row).

    `reserved_bytes` of each device are kept free for something else. With `split_cpu`, a CPU's
    cores may each become a device.
    """
    rows, row_length = batch_shape
    devices_per_host, cores = system.devices, cpu_devices(device)
    if not devices_per_host and cores > 1 and split_cpu:
        devices_per_host = cpu_split(model, rows, row_length, system.micro_batch_rows, cores)
    placement = Placement.over(select_devices(device, devices_per_host))
    compute, warnings = selection.choose(model, system, placement.device)
    limit = min(hosts.gather(memory_limit(placement.mesh.local_devices[0]) or 0))
    optimizer = build_optimizer(
        optimizer_name, compute.dtype, lora_rank > 0, model, compute.bfloat16_matmuls
    )
    draft = DevicePlan(
        model=model,
        optimizer=optimizer,
        state_shapes=state_shapes(trained_shapes(model, lora_rank), optimizer),
        rows=rows,
        row_length=row_length,
        placement=placement,
        compute=compute,
        memory_limit=max(1, limit - reserved_bytes) if limit else None,
        warnings=warnings,
    )
    plan = fit_to_memory(draft, system)
    memory.require_room_for(plan)
    return plan


def state_shapes(params: Any, optimizer: optax.GradientTransformation) -> TrainState:
    return TrainState(params, jax.eval_shape(optimizer.init, params))


def fit_to_memory(draft: DevicePlan, system: SystemConfig) -> DevicePlan:
    """Chooses the sharding, the micro-batch and remat: the fastest that may fit.

    Each plan that is tried takes a compilation, so the estimate picks the first. `compile_step`
    moves on from it, in either direction, by the compiler's count.
    """
    candidates = list(_candidates(draft, system))
    # The state is made before the compiler has its say, so the sharding gets no benefit of the
    # doubt: there would be nothing to fall back on.
    placement = next(filter(memory.should_fit, candidates), candidates[-1]).placement
    plans = [plan for plan in candidates if plan.placement == placement]
    plan = next(filter(memory.may_fit, plans), plans[-1])
    ladder, index = tuple((p.micro_batch_rows, p.remat) for p in plans), plans.index(plan)
    return replace(
        plan,
        ruled_out=ladder[:index],
        fallbacks=ladder[index + 1 :],
        warnings=plan.warnings + _uneven_warnings(plan),
    )


def cpu_split(
    model: ModelConfig, rows: int, row_length: int, micro_batch_rows: int | None, cores: int
) -> int:
    """How many devices to make of a CPU's cores.

    Cores that each take their own rows are faster than cores that share every operation.
    """
    if rows * row_length * flops_per_token(model) > MOST_SPLIT_FLOPS:
        return 1
    most = min(cores, int(MOST_SPLIT_WEIGHTS / parameter_counts(model).total()))
    micro_batches = max(1, rows // (micro_batch_rows or 1))
    even_parts = math.gcd(micro_batches, rows, model.width)
    return max((count for count in range(1, most + 1) if even_parts % count == 0), default=1)


def _candidates(draft: DevicePlan, system: SystemConfig) -> Iterator[DevicePlan]:
    """Every plan that the user's settings allow, from the fastest to the smallest."""
    if is_eager():  # remat would hide values from a debugger, and nothing is fused
        sizes = _micro_batch_sizes(draft.rows, draft.row_length, system.micro_batch_rows, "cpu")
        yield replace(draft, micro_batch_rows=sizes[0])
        return

    levels: list[ShardingLevel]
    if draft.placement.count == 1:
        levels = ["data"]
    elif system.sharding == "auto":
        levels = ["zero2", "full"]
    else:
        levels = [system.sharding]
    rows = draft.placement.rows_per_device(draft.rows)
    platform = draft.compute.platform
    sizes = _micro_batch_sizes(rows, draft.row_length, system.micro_batch_rows, platform)

    for level in levels:
        if system.remat != "auto":
            remats = [system.remat == "on"]
        elif level == "full":
            # Without remat, FSDP would keep each gathered weight until the backward pass.
            remats = [True]
        else:
            remats = [False, True]
        placement = replace(draft.placement, level=level)
        for remat in remats:
            for size in sizes:
                yield replace(draft, placement=placement, micro_batch_rows=size, remat=remat)


def _micro_batch_sizes(rows: int, row_length: int, asked: int | None, platform: str) -> list[int]:
    """The numbers of rows that a device could take at a time, the largest first."""
    divisors = [count for count in range(rows, 0, -1) if rows % count == 0]
    if asked is None:
        most_rows = max(1, MICRO_BATCH_TOKENS[platform] // row_length)
        return [count for count in divisors if count <= most_rows]
    require(
        asked in divisors or asked > rows,
        f"system.micro_batch_rows ({asked}) must divide the {rows} rows that a device gets of a "
        f"batch. Try {max(count for count in divisors if count <= asked)}.",
    )
    return [min(asked, rows)]


def _uneven_warnings(plan: DevicePlan) -> list[str]:
    """A warning for each thing that divides badly among the devices."""
    placement, count = plan.placement, plan.placement.count
    warnings = []
    if padding := -plan.rows % count:
        warnings.append(
            f"A batch of {plan.rows} rows doesn't divide among {count} devices, so {padding} rows "
            "of padding are added. They change nothing but the time."
        )
    unsharded = bytes_per_device(replace(placement, level="data").state_layout(plan.state_shapes))
    sharded = bytes_per_device(placement.state_layout(plan.state_shapes))
    if placement.level != "data" and count * sharded > UNEVEN_SHARE * unsharded:
        warnings.append(
            f"Few of the model's matrices divide among {count} devices, so each holds the rest "
            "whole. A number of devices that divides the width would save memory."
        )
    return warnings

"""What a job trains on and with: its devices, kernels and optimizer, all chosen at the start."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import optax

from nanochat_jax.config import JobConfig, ModelConfig, OptimizerName
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.inference.trained import TrainedModel, trained_shapes
from nanochat_jax.model.kernels import Compute, selection
from nanochat_jax.model.params import Params, flops_per_token
from nanochat_jax.runtime import hardware, hosts
from nanochat_jax.runtime.devices import cpu_devices, memory_limit, run_once_options, select_devices
from nanochat_jax.runtime.sharding import Placement, shardings
from nanochat_jax.training.optim import build_optimizer
from nanochat_jax.training.setup import (
    Setup,
    TrainState,
    Workload,
    cpu_split,
    setups,
    state_shapes,
    waste,
)


@dataclass(frozen=True)
class Rig:
    work: Workload
    optimizer: optax.GradientTransformationExtraArgs
    setups: list[Setup]  # the best first. They differ in the micro-batch and in remat
    memory: int | None  # what a step may take of a device
    warnings: list[str]

    @classmethod
    def assemble(
        cls,
        model: ModelConfig,
        config: JobConfig,
        optimizer_name: OptimizerName,
        batch: tuple[int, int],
        lora_rank: int = 0,
        reserved: Callable[[Compute], int] = lambda _: 0,
        splits_cpu: bool = True,
    ) -> Self:
        """`batch` is a step's rows and their length. `reserved` are bytes that steps can't use."""
        each, cores = config.system.devices, cpu_devices(config.device)
        if not each and cores > 1 and splits_cpu:
            each = cpu_split(model, *batch, config.system, cores)
        placement = Placement.over(select_devices(config.device, each))
        compute, warnings = selection.choose(model, config.system, placement.device)
        limit = min(hosts.gather(memory_limit(placement.mesh.local_devices[0]) or 0))
        memory = max(1, limit - reserved(compute)) if limit else None
        optimizer = build_optimizer(optimizer_name, compute.dtype, adapter=lora_rank > 0)
        work = Workload(model, state_shapes(trained_shapes(model, lora_rank), optimizer), *batch)
        found = setups(work, config.system, placement, compute, memory)
        return cls(work, optimizer, found, memory, warnings + waste(work, found[0].placement))

    @property
    def placement(self) -> Placement:
        return self.setups[0].placement

    @property
    def state(self) -> TrainState:
        """Its shapes and shardings."""
        return self.work.placed(self.placement)

    @property
    def peak_flops(self) -> float | None:
        """Of one device."""
        return hardware.peak_flops(self.placement.device.device_kind, self.setups[0].compute.dtype)

    def fresh_state(self, make: Callable[[Any], Params], source: Any) -> TrainState:
        """Each device makes only its own part of the weights `make(source)`, and of the moments."""

        def state_of(source: Any) -> TrainState:
            return TrainState(params := make(source), self.optimizer.init(params))

        options = run_once_options(self.placement.device)
        compiled = jax.jit(state_of, out_shardings=shardings(self.state), compiler_options=options)
        return compiled(source)

    def model(self, params: Params, tokenizer: Tokenizer) -> TrainedModel:
        """For validation and sampling, which never use FP8."""
        compute = replace(self.setups[0].compute, fp8=False)
        model = TrainedModel(self.work.model, {}, tokenizer, compute).with_weights(params)
        # Each device compiles for itself, which would cost a CPU more than it gains.
        return replace(model, copies=()) if cpu_devices(compute.platform) > 1 else model

    def mfu(self, seconds: float) -> float | None:
        """The share of the devices' peak that a step of this many seconds uses."""
        if not self.peak_flops:
            return None
        flops = self.work.rows * self.work.length * flops_per_token(self.work.model)
        return flops / (seconds * self.peak_flops * self.placement.count)

    def describe(self, setup: Setup) -> dict[str, Any]:
        layers = selection.fp8_layers(self.work.model) * setup.compute.fp8
        more = {"hosts": jax.process_count(), "fp8_layers": layers, "peak_flops": self.peak_flops}
        return {"device": self.placement.device.device_kind} | setup.describe() | more

    def sentence(self, setup: Setup) -> str:
        facts, count = self.describe(setup), self.placement.count
        words = [
            f"{facts['dtype']} on {f'{count} × ' * (count > 1)}{facts['device']}",
            f"{facts['hosts']} hosts" * (facts["hosts"] > 1),
            f"sharding {facts['sharding']}" * (count > 1),
            f"{setup.micro_batch_rows * self.work.length:,} tokens at a time",
            "remat" * setup.remat,
            f"{facts['attention']} attention",
            f"FP8 in {facts['fp8_layers']} layers" * setup.compute.fp8,
        ]
        return ", ".join(filter(None, words)) + "."

"""A model with its weights and its tokenizer: all that generation and scoring need."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

import jax
import numpy as np

from nanochat_jax.config import Device, Dtype, ModelConfig, SystemConfig
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import require
from nanochat_jax.model import lora
from nanochat_jax.model.architectures import load_run_architecture
from nanochat_jax.model.kernels import PLAIN, Compute, selection
from nanochat_jax.model.layers import SCALE
from nanochat_jax.model.params import Params, param_shapes
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import FROZEN, Run
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import say, say_notes
from nanochat_jax.runtime.devices import select_devices
from nanochat_jax.runtime.sharding import Placement, local_copies, shardings

SYNTHETIC_NOTICE = "This model learned from synthetic stories made by a template generator."

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class TrainedModel:
    config: ModelConfig
    params: Params  # on one device
    tokenizer: Tokenizer
    compute: Compute = PLAIN
    # Where several devices share the work, the weights on each of this host's.
    copies: tuple[Params, ...] = ()

    @property
    def device(self) -> jax.Device:
        return next(iter(jax.tree.leaves(self.params)[0].devices()))

    @property
    def replicas(self) -> list[Self]:
        return [replace(self, params=params, copies=()) for params in self.copies or [self.params]]

    def with_weights(self, params: Params) -> Self:
        """Every device that holds some of these gets all. What is split is made smaller first."""
        found = {}
        for name, value in params.items():
            is_cast = not value.is_fully_replicated and name.endswith((".kernel", ".table"))
            found[name] = local_copies(value.astype(self.compute.dtype) if is_cast else value)
        copies = tuple(
            dict(zip(found, own, strict=True)) for own in zip(*found.values(), strict=True)
        )
        is_shared = len(value.sharding.device_set) > 1
        return replace(self, params=copies[0], copies=copies * is_shared)

    def share_out(
        self,
        work: Callable[[Self, Iterable[Item]], list[Result]],
        items: Iterable[Item],
        kind: Callable[..., Result],
    ) -> list[Result]:
        """`work` gives a result of the dataclass `kind` for each item."""
        if not self.copies:
            return work(self, items)
        listed = list(items)

        def take(replica: Self, share: slice) -> list[Result]:
            return work(replica, listed[share])

        return hosts.share_out(self.replicas, take, len(listed), lambda fields: kind(**fields))


def load(
    folder: Path,
    device: Device = "auto",
    dtype: Dtype = "auto",
    architecture: Path | None = None,
    step: int | None = None,
    for_scoring: bool = False,
) -> TrainedModel:
    """The model at a run's newest checkpoint. A run with its own architecture needs that named.

    For scoring it goes on every device, with the kernel for whole rows. Otherwise it takes one.
    """
    run = Run.open(folder)
    load_run_architecture(run, architecture)
    step, devices = step or checkpoints.latest_step(run), select_devices(device)
    if step < run.steps:
        say(f"{folder} is unfinished: using step {step:,} of {run.steps:,}.")
    if run.is_synthetic:
        say(SYNTHETIC_NOTICE)
    system = SystemConfig(dtype, attention="auto" if for_scoring else "xla")
    compute, warnings = selection.choose(run.model, system, devices[0])
    say_notes(warnings)
    if compute.attention != "xla" or (for_scoring and len(devices) > 1):
        say(f"Scoring on {len(devices)} × {devices[0].device_kind}, by {compute.attention}.")
    used = devices if for_scoring else jax.local_devices(backend=compute.platform)[:1]
    params = restore_weights(run, step, Placement.over(used))
    return TrainedModel(run.model, {}, Tokenizer.load(folder), compute).with_weights(params)


# A run's weights from its folder. A LoRA run's checkpoints hold only the adapter.


def trained_shapes(model: ModelConfig, rank: int) -> dict[str, jax.ShapeDtypeStruct]:
    return lora.adapter_shapes(model, rank) if rank else param_shapes(model)


def restore_frozen(run: Run, placement: Placement) -> Params:
    """What the trained weights need to make a model: nothing, or all but the adapter."""
    if not run.lora.rank:
        return {}
    step = run.description["init"]["step"]
    cure = f"Copy checkpoints/{step}/params of the run that this one started from to there."
    like, path = placement.weights(param_shapes(run.model)), checkpoints.place(run, FROZEN)
    require(not (file := path.exists() and checkpoints.damage(path)), f"{file} is damaged. {cure}")
    weights = checkpoints.read(path, like, cure)
    scale = np.float32(run.lora.scale)
    return weights | {SCALE: jax.device_put(scale, placement.weights(scale).sharding)}


def restore_weights(run: Run, step: int, placement: Placement) -> Params:
    like = placement.weights(trained_shapes(run.model, run.lora.rank))
    trained = checkpoints.restore(run, step, "params", like)
    weights = lora.merged(restore_frozen(run, placement) | trained)
    return jax.device_put(weights, shardings(placement.weights(weights)))

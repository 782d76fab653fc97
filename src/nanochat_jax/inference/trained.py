"""A trained model, ready for generation or scoring, and how it is loaded from a run's folder.

A LoRA run's checkpoints hold only the adapter. Its frozen weights are stored once, beside them, and
loading merges the two.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

import jax
import numpy as np

from nanochat_jax.config import Device, Dtype, ModelConfig, Quantize, SystemConfig
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import require
from nanochat_jax.model import lora, quantization
from nanochat_jax.model.experiments import load_run_experiment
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
    """A model's settings, weights and tokenizer, with the kernels that run it."""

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
        """The model on each of this host's devices."""
        return [replace(self, params=params, copies=()) for params in self.copies or [self.params]]

    def with_weights(self, params: Params) -> Self:
        """Returns the model with these weights, whole on every device that holds a shard of them.

        A sharded matrix is cast to the compute dtype first, so that less has to be gathered.
        """
        by_name = {}  # each weight's copies, one for each device
        for name, value in params.items():
            if not value.is_fully_replicated and name.endswith((".kernel", ".table")):
                value = value.astype(self.compute.dtype)
            by_name[name] = local_copies(value)
        by_device = zip(*by_name.values(), strict=True)
        copies = tuple(dict(zip(by_name, weights, strict=True)) for weights in by_device)
        is_shared = len(value.sharding.device_set) > 1
        return replace(self, params=copies[0], copies=copies if is_shared else ())

    def quantized(self) -> Self:
        """Returns the model with int8 weights."""
        copies = tuple(map(quantization.quantize, self.copies))
        params = copies[0] if copies else quantization.quantize(self.params)
        return replace(self, params=params, copies=copies)

    def share_out(
        self,
        work: Callable[[Self, Iterable[Item]], list[Result]],
        items: Iterable[Item],
        kind: Callable[..., Result],
    ) -> list[Result]:
        """Splits the items among the devices of all hosts, and returns the results in order.

        `work` gives a result of the dataclass `kind` for each item of a share.
        """
        if not self.copies:
            return work(self, items)
        listed = list(items)

        def work_on_share(replica: Self, share: slice) -> list[Result]:
            return work(replica, listed[share])

        return hosts.share_out(
            self.replicas, work_on_share, len(listed), lambda fields: kind(**fields)
        )


def load(
    folder: Path,
    device: Device = "auto",
    dtype: Dtype = "auto",
    architecture: Path | None = None,
    step: int | None = None,
    for_scoring: bool = False,
    quantize: Quantize | None = None,
) -> TrainedModel:
    """Loads a run's model, from the newest checkpoint unless `step` or RUN@STEP names one.

    A run with an architecture of its own needs that file named. For scoring, the model goes on
    every device, with the fastest attention kernel for whole rows. Otherwise it takes one device.
    """
    require(quantize in (None, "int8"), f"quantize can only be int8, not {quantize!r}.")
    run = Run.open(folder)
    load_run_experiment(run, architecture)
    step = step or step_to_load(run)
    devices = select_devices(device)
    if run.is_synthetic:
        say(SYNTHETIC_NOTICE)
    system = SystemConfig(dtype, attention="auto" if for_scoring else "xla", matmuls="float32")
    compute, warnings = selection.choose(run.model, system, devices[0])
    say_notes(warnings)
    if compute.attention != "xla" or (for_scoring and len(devices) > 1):
        say(f"Scoring on {len(devices)} × {devices[0].device_kind}, by {compute.attention}.")
    used = devices if for_scoring else jax.local_devices(backend=compute.platform)[:1]
    params = restore_weights(run, step, Placement.over(used))
    model = TrainedModel(run.model, {}, tokenizer_of(run), compute).with_weights(params)
    return model.quantized() if quantize else model


def tokenizer_of(run: Run) -> Tokenizer:
    """Returns a run's tokenizer, which knows what the run has learned of its tokens."""
    tokenizer = Tokenizer.load(run.folder)
    tokenizer.lists_tools |= run.description.get("lists_tools", False)
    if run.was_pretrained_here:  # here a BOS token ends each document
        tokenizer.ends |= {tokenizer.bos}
    return tokenizer


def step_to_load(run: Run) -> int:
    """Returns the step that RUN@STEP named, or else the newest, and says if that isn't the last."""
    step = checkpoints.latest_step(run)
    if run.step is None and step < run.steps:
        say(f"{run.folder} is unfinished: using step {step:,} of {run.steps:,}.")
    return step


def trained_shapes(model: ModelConfig, rank: int) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shapes of the weights that train: a LoRA adapter's, or at rank 0 all."""
    return lora.adapter_shapes(model, rank) if rank else param_shapes(model)


def restore_frozen(run: Run, placement: Placement) -> Params:
    """Reads a LoRA run's frozen weights, with the adapter's scale. Other runs have none."""
    if not run.lora.rank:
        return {}
    step = run.description["init"]["step"]
    cure = f"Copy checkpoints/{step}/params of the run that this one started from to there."
    shapes = placement.weight_layout(param_shapes(run.model))
    path = checkpoints.location(run, FROZEN)
    if path.exists():
        damaged_file = checkpoints.damaged_file(path)
        require(not damaged_file, f"{damaged_file} is damaged. {cure}")
    weights = checkpoints.read(path, shapes, cure)
    scale = np.float32(run.lora.scale)
    return weights | {SCALE: jax.device_put(scale, placement.weight_layout(scale).sharding)}


def restore_weights(
    run: Run, step: int, placement: Placement, frozen: Params | None = None
) -> Params:
    """Reads the weights of a step, with a LoRA adapter merged into them.

    A caller that holds the `frozen` weights already spares a second copy by passing them.
    """
    shapes = placement.weight_layout(trained_shapes(run.model, run.lora.rank))
    trained = checkpoints.restore(run, step, "params", shapes)
    if frozen and run.lora.rank:
        frozen = {name: frozen[name] for name in (*param_shapes(run.model), SCALE)}
    else:
        frozen = restore_frozen(run, placement)
    weights = lora.merge_adapter(frozen | trained)
    return jax.device_put(weights, shardings(placement.weight_layout(weights)))

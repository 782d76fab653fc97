"""`plan`: what a pretraining run will take, before anything is rented or downloaded.

It plans as a real run would, for devices that aren't there. For a TPU slice it can also have the
real compiler build the step, which counts the memory exactly.
"""

import importlib.util
import os
import re
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractMesh

from nanochat_jax.config import PretrainConfig
from nanochat_jax.data.packing import Batch
from nanochat_jax.data.prepare import DEFAULT_VOCAB_SIZE
from nanochat_jax.errors import is_out_of_memory, require
from nanochat_jax.model.architectures import load_architecture
from nanochat_jax.model.kernels import selection
from nanochat_jax.model.params import flops_per_token, param_shapes, parameter_counts
from nanochat_jax.runtime.console import aligned, duration, say
from nanochat_jax.runtime.hardware import HARDWARE, Hardware, Rental, identify
from nanochat_jax.runtime.sharding import AXIS, Placement, bytes_per_device
from nanochat_jax.training import memory
from nanochat_jax.training.optim import build_optimizer
from nanochat_jax.training.plan import DevicePlan, fit_to_memory, state_shapes
from nanochat_jax.training.recipe import pretraining_schedule
from nanochat_jax.training.step import compile_step, next_token_loss

CURE = "Try more devices, or a smaller --model.context, or leave the --system settings at auto."
# For each generation of TPU: the dimensions of its network, the cores that a slice's name counts
# for each chip, and the most chips in a slice.
GENERATIONS = {"v4": (3, 2, 4096), "v5p": (3, 2, 4096), "v5e": (2, 1, 256), "v6e": (2, 1, 256)}
FEWEST_CHIPS = 4


def plan(config: PretrainConfig, rental: Rental) -> dict[str, Any]:
    """The run's size, the plan for the devices, its memory, its hours and its cost."""
    require(config.system.devices is None, "A plan takes --devices, not --system.devices.")
    require(config.device == "auto", "A plan takes --hardware or --topology, not --device.")
    model = load_architecture(config.model).resolve(config.model.vocab_size or DEFAULT_VOCAB_SIZE)
    schedule = pretraining_schedule(model, config.train)
    hardware, device, placement = _absent_devices(rental)
    compute, warnings = selection.choose_untested(model, config.system, device)
    optimizer = build_optimizer(schedule.optimizer, compute.dtype)
    draft = DevicePlan(
        model=model,
        optimizer=optimizer,
        state_shapes=state_shapes(param_shapes(model), optimizer),
        rows=schedule.batch_tokens // model.context,
        row_length=model.context,
        placement=placement,
        compute=compute,
        memory_limit=hardware.usable_bytes,
    )
    device_plan = fit_to_memory(draft, config.system)
    rows_per_device = placement.rows_per_device(device_plan.rows)

    compiled = None
    if rental.topology:
        say(f"Compiling the training step for {rental.topology}. A large model takes minutes.")
        ids: Any = jax.ShapeDtypeStruct(
            (rows_per_device * placement.count, model.context), np.int32
        )
        batch = placement.batch_layout(Batch(ids, ids))
        try:
            device_plan, compiled = compile_step(
                device_plan, next_token_loss, batch, schedule.at(0), {}
            )
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            while smaller := device_plan.smaller():  # the last that was tried
                device_plan = smaller
            warnings.append(f"The compiler refused: {str(error).splitlines()[0]}")
    needed_bytes = memory.peak_bytes(compiled) if compiled else memory.estimate(device_plan)
    was_refused = bool(rental.topology) and not compiled
    fits = needed_bytes <= hardware.usable_bytes and not was_refused

    warnings += device_plan.warnings
    if not fits:
        warnings.append(f"It doesn't fit. {CURE}")
    if compute.dtype != "bfloat16":
        warnings.append("The hours go by the peak of bfloat16, and float32 is far slower.")
    tokens = schedule.steps * schedule.batch_tokens
    flops = tokens * flops_per_token(model)
    device_hours = flops / (rental.mfu * hardware.teraflops * 1e12) / 3600
    return {
        "parameters": parameter_counts(model).total(),
        "vocab_size": model.vocab_size,
        "tokens": tokens,
        "batch_tokens": schedule.batch_tokens,
        "steps": schedule.steps,
        "flops_per_token": flops_per_token(model),
        "flops": flops,
        "device": device.device_kind,
        **device_plan.choices(),
        "micro_batches": rows_per_device // device_plan.micro_batch_rows,
        "bytes_per_device": needed_bytes,
        "state_bytes_per_device": bytes_per_device(device_plan.state_layout),
        "memory_per_device": hardware.usable_bytes,
        "compiled": compiled is not None,
        "kernels": kernels_in(compiled) if compiled else None,
        "fits": fits,
        "mfu": rental.mfu,
        "hours": device_hours / placement.count,
        "price": rental.price,
        "cost": device_hours * rental.price,
        "warnings": warnings,
    }


def describe(figures: dict[str, Any]) -> str:
    """The result of `plan` as a table."""

    def gigabytes(key: str) -> str:
        return f"{figures[key] / 1e9:,.1f} GB"

    needed, available = gigabytes("bytes_per_device"), gigabytes("memory_per_device")
    state = gigabytes("state_bytes_per_device")
    source = "by the compiler's count" if figures["compiled"] else "by an estimate"
    lines = [
        ["Parameters", "{parameters:,}, with a vocabulary of {vocab_size:,}"],
        ["Tokens", "{tokens:,}, in {steps:,} steps of {batch_tokens:,}"],
        ["FLOPs", "{flops:.3g}, at {flops_per_token:.3g} a token"],
        ["Devices", "{devices} × {device}; {dtype}, {attention} attention, sharding {sharding}"],
        ["Micro-batch", "{micro_batch_rows} rows, {micro_batches} times a step on each device"],
        ["Remat", "on" if figures["remat"] else "off"],
        ["Memory", f"{needed} of {available} a device, {source}"],
        ["", f"{state} of it is the weights and the optimizer's state"],
        ["Time", duration(3600 * figures["hours"]) + ", if the MFU is {mfu:.0%}"],
        ["Cost", "${cost:,.2f}, at ${price:.2f} for a device's hour"],
    ]
    table = aligned([[label, text.format(**figures)] for label, text in lines])
    notes = [f"Note: {warning}" for warning in figures["warnings"]]
    return "\n".join([table, *notes])


def _absent_devices(rental: Rental) -> tuple[Hardware, Any, Placement]:
    """The rented hardware's figures, a stand-in for one of its devices, and a mesh of them."""
    if rental.topology:
        placement = Placement.over(slice_devices(rental.topology))
        hardware = identify(placement.device.device_kind)
        assert hardware
        return hardware, placement.device, placement
    name = (rental.hardware or "h100").lower()
    hardware = HARDWARE[name]
    device = SimpleNamespace(
        platform=hardware.platform, device_kind=name, compute_capability=hardware.capability
    )
    mesh = AbstractMesh((rental.devices or 8,), (AXIS,))
    return hardware, device, Placement(mesh)  # type: ignore[arg-type]


def slice_devices(name: str) -> list[jax.Device]:
    """Devices to compile for, of a TPU slice such as v6e-8. A process can describe only one."""
    generation, sides = shape_of(name)
    require(
        importlib.util.find_spec("libtpu") is not None,
        "--topology needs the TPU compiler, which runs on Linux. "
        "In the project's folder: pip install '.[tpu]'",
    )
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",  # or libtpu would ask a metadata server for the next two
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_ACCELERATOR_TYPE=name.replace("v5e", "v5litepod"),
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",  # its lock guards the chips, and this opens none
    )
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    # A program for absent devices can be written to the cache, but never read back.
    jax.config.update("jax_enable_compilation_cache", False)
    options = {"chip_config_name": "megacore"} if len(sides) == 3 else {}
    topology = f"{generation}:{'x'.join(map(str, sides))}"
    return topologies.get_topology_desc(topology, platform="tpu", **options).devices


def kernels_in(compiled: jax.stages.Compiled) -> list[str]:
    """The names of the Pallas kernels that a program calls."""
    call = r'%([A-Za-z_]+)[.\d]* = .*custom_call_target="tpu_custom_call"'
    return sorted(set(re.findall(call, compiled.as_text() or "")))


def shape_of(name: str) -> tuple[str, list[int]]:
    """A TPU slice's generation, and the number of chips along each side of its network."""
    match = re.fullmatch(rf"({'|'.join(GENERATIONS)})-(\d+)", name.replace("v5litepod", "v5e"))
    require(
        bool(match),
        f"--topology is a generation and a size, such as v6e-8, not {name!r}. "
        f"The generations are {', '.join(GENERATIONS)}.",
    )
    assert match
    dimensions, cores, most = GENERATIONS[match[1]]
    sizes = [cores * 2**n for n in range(most.bit_length()) if 2**n >= FEWEST_CHIPS]
    require(
        int(match[2]) in sizes,
        f"There is no slice {name}. The sizes of {match[1]} are {', '.join(map(str, sizes))}.",
    )
    doublings = (int(match[2]) // cores).bit_length() - 1
    sides = [2 ** ((doublings + axis) // dimensions) for axis in range(dimensions)]
    return match[1], sorted(sides, key=lambda side: side == 1)  # one host is 2x2x1

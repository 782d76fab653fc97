"""What a pretraining run will take, before anything is rented or downloaded."""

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
from nanochat_jax.runtime.sharding import AXIS, Placement, bytes_each
from nanochat_jax.training.optim import build_optimizer
from nanochat_jax.training.recipe import Recipe, pretraining_recipe
from nanochat_jax.training.setup import Setup, Workload, estimate, setups, state_shapes, waste
from nanochat_jax.training.step import compile_fitting, make_step, next_token_loss, peak_bytes

CURE = "Try more devices, or a smaller --model.context, or leave the --system settings at auto."


def plan(config: PretrainConfig, rental: Rental) -> dict[str, Any]:
    require(config.system.devices is None, "A plan takes --devices, not --system.devices.")
    require(config.device == "auto", "A plan takes --hardware or --topology, not --device.")
    model = load_architecture(config.model).resolve(config.model.vocab_size or DEFAULT_VOCAB_SIZE)
    recipe = pretraining_recipe(model, config.train)
    known, device, placement = _devices(rental)
    compute, warnings = selection.untried(model, config.system, device)
    state = state_shapes(param_shapes(model), build_optimizer(recipe.optimizer, compute.dtype))
    work = Workload(model, state, recipe.batch_tokens // model.context, model.context)
    found = setups(work, config.system, placement, compute, known.usable_bytes)
    setup, needed, compiled = found[0], estimate(work, found[0]), None
    if rental.topology:
        say(f"Compiling the training step for {rental.topology}. A large model takes minutes.")
        try:
            setup, compiled = compile_step(work, recipe, found, known.usable_bytes)
            needed = peak_bytes(compiled)
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            setup, needed = found[-1], estimate(work, found[-1])
            warnings.append(f"The compiler refused: {str(error).splitlines()[0]}")
    fits = needed <= known.usable_bytes and bool(compiled or not rental.topology)
    tokens, cost = recipe.steps * recipe.batch_tokens, flops_per_token(model)
    device_hours = tokens * cost / (rental.mfu * known.teraflops * 1e12) / 3600
    warnings += waste(work, setup.placement) + [f"It doesn't fit. {CURE}"] * (not fits)
    if compute.dtype != "bfloat16":
        warnings.append("The hours go by the peak of bfloat16, and float32 is far slower.")
    return {
        "parameters": parameter_counts(model).total(),
        "vocab_size": model.vocab_size,
        "tokens": tokens,
        "batch_tokens": recipe.batch_tokens,
        "steps": recipe.steps,
        "flops_per_token": cost,
        "flops": tokens * cost,
        "device": device.device_kind,
        **setup.describe(),
        "micro_batches": placement.rows_each(work.rows) // setup.micro_batch_rows,
        "bytes_per_device": needed,
        "state_bytes_per_device": bytes_each(work.placed(setup.placement)),
        "memory_per_device": known.usable_bytes,
        "compiled": compiled is not None,
        "kernels": kernels_in(compiled) if compiled else None,
        "fits": fits,
        "mfu": rental.mfu,
        "hours": device_hours / placement.count,
        "price": rental.price,
        "cost": device_hours * rental.price,
        "warnings": warnings,
    }


def compile_step(
    work: Workload, recipe: Recipe, found: list[Setup], memory: int | None
) -> tuple[Setup, jax.stages.Compiled]:
    """The pretraining step, from shapes alone."""

    def lower(setup: Setup) -> jax.stages.Lowered:
        placement = setup.placement
        rows = placement.rows_each(work.rows) * placement.count
        ids: Any = jax.ShapeDtypeStruct((rows, work.length), np.int32)
        optimizer = build_optimizer(recipe.optimizer, setup.compute.dtype)
        step = make_step(work.model, next_token_loss, optimizer, setup)
        return step.lower(work.placed(placement), placement.rows(Batch(ids, ids)), recipe.at(0), {})

    return compile_fitting(lower, found, memory)


def describe(found: dict[str, Any]) -> str:
    needed, state, memory = (
        f"{found[f'{key}_per_device'] / 1e9:,.1f} GB" for key in ("bytes", "state_bytes", "memory")
    )
    source = "by the compiler's count" if found["compiled"] else "by an estimate"
    lines = [
        ["Parameters", "{parameters:,}, with a vocabulary of {vocab_size:,}"],
        ["Tokens", "{tokens:,}, in {steps:,} steps of {batch_tokens:,}"],
        ["FLOPs", "{flops:.3g}, at {flops_per_token:.3g} a token"],
        ["Devices", "{devices} × {device}; {dtype}, {attention} attention, sharding {sharding}"],
        ["Micro-batch", "{micro_batch_rows} rows, {micro_batches} times a step on each device"],
        ["Remat", "on" if found["remat"] else "off"],
        [
            "Memory",
            f"{needed} of {memory} a device, {source}",
        ],
        ["", f"{state} of it is the weights and the optimizer's state"],
        ["Time", duration(3600 * found["hours"]) + ", if the MFU is {mfu:.0%}"],
        ["Cost", "${cost:,.2f}, at ${price:.2f} for a device's hour"],
    ]
    table = aligned([[label, text.format(**found)] for label, text in lines])
    return "\n".join([table, *(f"Note: {warning}" for warning in found["warnings"])])


def _devices(rental: Rental) -> tuple[Hardware, Any, Placement]:
    if rental.topology:
        placement = Placement.over(slice_devices(rental.topology))
        known = identify(placement.device.device_kind)
        assert known
        return known, placement.device, placement
    name = (rental.hardware or "h100").lower()
    known, mesh = HARDWARE[name], AbstractMesh((rental.devices or 8,), (AXIS,))
    stand_in = SimpleNamespace(
        platform=known.platform, device_kind=name, compute_capability=known.capability
    )
    return known, stand_in, Placement(mesh)  # type: ignore[arg-type]


# The devices of a TPU slice that isn't there. The real compiler builds programs for them.

# The sides of the network, the cores that a slice's name counts for a chip, and the most chips.
GENERATIONS = {"v4": (3, 2, 4096), "v5p": (3, 2, 4096), "v5e": (2, 1, 256), "v6e": (2, 1, 256)}
FEWEST_CHIPS = 4


def slice_devices(name: str) -> list[jax.Device]:
    """`name` is as in Google Cloud, such as v6e-8. A process can describe only one slice."""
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
    joined = {"chip_config_name": "megacore"} if len(sides) == 3 else {}
    described = f"{generation}:{'x'.join(map(str, sides))}"
    return topologies.get_topology_desc(described, platform="tpu", **joined).devices


def kernels_in(compiled: jax.stages.Compiled) -> list[str]:
    """The names of the Pallas kernels that a program calls."""
    call = r'%([A-Za-z_]+)[.\d]* = .*custom_call_target="tpu_custom_call"'
    return sorted(set(re.findall(call, compiled.as_text() or "")))


def shape_of(name: str) -> tuple[str, list[int]]:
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
    sides = [2 ** ((doublings + place) // dimensions) for place in range(dimensions)]
    return match[1], sorted(sides, key=lambda side: side == 1)  # one host is 2x2x1

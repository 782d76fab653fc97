"""`plan`: what a pretraining run will take, before anything is rented or downloaded.

It plans as a real run would, for devices that aren't there. With a topology it also has the real
compiler build the step, which counts the memory exactly and shows the collectives and the products.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.sharding import AbstractMesh

from nanochat_jax.config import PretrainConfig
from nanochat_jax.data.packing import Batch
from nanochat_jax.data.prepare import DEFAULT_VOCAB_SIZE
from nanochat_jax.debug import hlo
from nanochat_jax.debug.absent_devices import absent_devices
from nanochat_jax.errors import is_out_of_memory, require
from nanochat_jax.model.experiments import load_experiment, teacher_configs
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.model.kernels import selection
from nanochat_jax.model.objective import next_token_loss, teacher_shapes
from nanochat_jax.model.params import param_shapes, parameter_counts
from nanochat_jax.runtime.console import aligned, duration, say
from nanochat_jax.runtime.hardware import HARDWARE, Hardware, Rental, identify
from nanochat_jax.runtime.sharding import AXIS, Placement, bytes_per_device
from nanochat_jax.training import memory
from nanochat_jax.training.optim import build_optimizer
from nanochat_jax.training.plan import DevicePlan, fit_to_memory, state_shapes
from nanochat_jax.training.recipe import pretraining_schedule
from nanochat_jax.training.schedules import Schedule
from nanochat_jax.training.step import compile_step, make_step

CURE = "Try more devices, or a smaller --model.context, or leave the --system settings at auto."


def plan(config: PretrainConfig, rental: Rental) -> dict[str, Any]:
    """The run's size, the plan for the devices, its memory, its hours and its cost."""
    require(config.system.devices is None, "A plan takes --devices, not --system.devices.")
    require(config.device == "auto", "A plan takes --hardware or --topology, not --device.")
    hardware, device, placement = _rented_devices(rental)
    device_plan, schedule = _plan_run(config, hardware, device, placement)
    model, compute, warnings = device_plan.model, device_plan.compute, list(device_plan.warnings)

    compiled, compile_seconds = None, None
    if rental.topology:
        say(f"Compiling the training step for {rental.topology}. A large model takes minutes.")
        started = time.perf_counter()
        try:
            device_plan, compiled = compile_for_absent_devices(device_plan, schedule)
            compile_seconds = time.perf_counter() - started
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            while smaller := device_plan.smaller():  # the last that was tried
                device_plan = smaller
            warnings.append(f"The compiler refused: {str(error).splitlines()[0]}")
    elif not memory.should_fit(device_plan) and device_plan.smaller():
        warnings.append(
            f"{device_plan.micro_batch_rows} rows at a time, with remat "
            f"{'on' if device_plan.remat else 'off'}, may fit. The estimate is too close to "
            "tell, so a run will ask the compiler."
        )
        while not memory.should_fit(device_plan) and (smaller := device_plan.smaller()):
            device_plan = smaller
    estimated_bytes = memory.estimate(device_plan)
    needed_bytes = memory.peak_bytes(compiled) if compiled else estimated_bytes
    was_refused = bool(rental.topology) and not compiled
    fits = needed_bytes <= hardware.usable_bytes and not was_refused

    if not fits:
        warnings.append(f"It doesn't fit. {CURE}")
    if compiled and compute.attention == "cudnn":
        warnings.append(
            "Attention was compiled in XLA's form, since cuDNN's needs a real GPU. "
            "A run uses cuDNN's, so its memory will differ a little."
        )
    if compute.dtype != hardware.dtype:
        warnings.append(
            f"The hours go by the peak of {hardware.dtype}. "
            f"In {compute.dtype} this device is slower."
        )
    rows_per_device = placement.rows_per_device(device_plan.rows)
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
        "estimated_bytes_per_device": estimated_bytes,
        "state_bytes_per_device": bytes_per_device(device_plan.state_layout),
        "memory_per_device": hardware.usable_bytes,
        "compiled": compiled is not None,
        "compile_seconds": compile_seconds,
        **_program_facts(device_plan, schedule, compiled),
        "fits": fits,
        "mfu": rental.mfu,
        "hours": device_hours / placement.count,
        "price": rental.price,
        "cost": device_hours * rental.price,
        "warnings": warnings,
    }


def _rented_devices(rental: Rental) -> tuple[Hardware, Any, Placement]:
    """The rented hardware's figures, a stand-in for one of its devices, and a mesh of them."""
    if rental.topology:
        placement = Placement.over(absent_devices(rental.topology))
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


def _plan_run(
    config: PretrainConfig, hardware: Hardware, device: Any, placement: Placement
) -> tuple[DevicePlan, Schedule]:
    """Makes the choices that `pretrain` would make on these devices before it compiles."""
    model = load_experiment(config.model).resolve(config.model.vocab_size or DEFAULT_VOCAB_SIZE)
    schedule = pretraining_schedule(model, config.train)
    compute, warnings = selection.choose_untested(model, config.system, device)
    optimizer = build_optimizer(schedule.optimizer, compute.dtype, model=model)
    draft = DevicePlan(
        model=model,
        optimizer=optimizer,
        state_shapes=state_shapes(param_shapes(model), optimizer),
        rows=schedule.batch_tokens // model.context,
        row_length=model.context,
        placement=placement,
        compute=compute,
        memory_limit=hardware.usable_bytes,
        warnings=warnings,
    )
    return fit_to_memory(draft, config.system), schedule


def compile_for_absent_devices(
    device_plan: DevicePlan, schedule: Schedule
) -> tuple[DevicePlan, jax.stages.Compiled]:
    """Compiles the training step, and returns it with the plan that turned out to fit."""
    fitted, compiled = compile_step(
        _without_cudnn(device_plan),
        next_token_loss,
        _batch(device_plan),
        schedule.at(0),
        _teachers(device_plan),
    )
    return replace(fitted, compute=device_plan.compute), compiled


def _without_cudnn(device_plan: DevicePlan) -> DevicePlan:
    """cuDNN builds its kernels through a driver, so XLA's attention stands in for it."""
    if device_plan.compute.attention != "cudnn":
        return device_plan
    return replace(device_plan, compute=replace(device_plan.compute, attention="xla"))


def _teachers(device_plan: DevicePlan) -> Any:
    return device_plan.placement.weight_layout(teacher_shapes(teacher_configs(device_plan.model)))


def _batch(device_plan: DevicePlan) -> Batch:
    placement = device_plan.placement
    rows = placement.rows_per_device(device_plan.rows) * placement.count
    ids: Any = jax.ShapeDtypeStruct((rows, device_plan.row_length), np.int32)
    return placement.batch_layout(Batch(ids, ids))


def _program_facts(
    device_plan: DevicePlan, schedule: Schedule, compiled: jax.stages.Compiled | None
) -> dict[str, Any]:
    """What the compiled step shows. Only a GPU's is read for collectives and FP8."""
    facts = dict.fromkeys(["compiled_attention", "kernels", "collectives", "fp8_products"])
    if not compiled:
        return facts
    device_plan, text = _without_cudnn(device_plan), compiled.as_text()
    facts["compiled_attention"] = device_plan.compute.attention
    facts["kernels"] = hlo.pallas_kernels(text)
    if device_plan.compute.platform == "gpu":
        program = hlo.read(text)
        totals = hlo.collectives(program)
        facts["collectives"] = {kind: totals[kind]._asdict() for kind in sorted(totals)}
        facts["fp8_products"] = _fp8_products(device_plan, schedule, program)
    return facts


def _fp8_products(
    device_plan: DevicePlan, schedule: Schedule, program: hlo.Program
) -> dict[str, float]:
    """Compares the FP8 products that the step asks for with the calls that the compiler made.

    XLA silently widens a product that it has no call for. It may also merge products or unroll a
    loop, which changes the number of calls too, so it takes the share of the FLOPs to tell.
    """
    eligible = []
    if device_plan.compute.fp8:
        step = make_step(device_plan, next_token_loss)
        traced = step.trace(
            device_plan.state_layout, _batch(device_plan), schedule.at(0), _teachers(device_plan)
        )
        eligible = list(_fp8_flops(traced.jaxpr.jaxpr))
    calls = [product for product in hlo.products(program) if product.is_fp8_call]
    return {
        "eligible": len(eligible),
        "calls": len(calls),
        "precise_calls": sum(call.is_precise for call in calls),
        "flops_share": sum(call.flops for call in calls) / max(1, sum(eligible)),
    }


def _fp8_flops(jaxpr: Jaxpr, runs: int = 1) -> Iterator[int]:
    """The FLOPs of each FP8 product in a traced function, over all turns of the scans around it."""
    for equation in jaxpr.eqns:
        if equation.primitive is jax.lax.dot_general_p:
            left: Any = equation.invars[0].aval
            result: Any = equation.outvars[0].aval
            (summed, _), _ = equation.params["dimension_numbers"]
            if left.dtype.name.startswith("float8"):
                yield 2 * math.prod(left.shape[axis] for axis in summed) * result.size * runs
        for inner in jaxprs_in_params(equation.params):
            yield from _fp8_flops(inner, runs * equation.params.get("length", 1))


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
        *_describe_program(figures),
        ["Time", duration(3600 * figures["hours"]) + ", if the MFU is {mfu:.0%}"],
        ["Cost", "${cost:,.2f}, at ${price:.2f} for a device's hour"],
    ]
    table = aligned([[label, text.format(**figures)] for label, text in lines])
    notes = [f"Note: {warning}" for warning in figures["warnings"]]
    return "\n".join([table, *notes])


def _describe_program(figures: dict[str, Any]) -> list[list[str]]:
    if not figures["compiled"]:
        return []
    lines = [["Compiled", "in {compile_seconds:.0f} s, on this machine's CPU"]]
    if figures["collectives"] is None:  # for a TPU
        return lines

    label = "Collectives"
    for kind, total in figures["collectives"].items():
        size = f"{total['bytes'] / 1e6:,.2f} MB"
        overlap = f"{total['overlapped']} of them beside computation"
        lines.append([label, f"{kind}: {total['calls']} a step, of {size} in all, {overlap}"])
        label = ""
    if not figures["collectives"]:
        lines.append([label, "none"])

    counts = figures["fp8_products"]
    if counts["eligible"]:
        share = "{eligible} eligible products, and {flops_share:.1%} of their FLOPs are in FP8"
        calls = "they take {calls} calls of cuBLASLt, of which {precise_calls} accumulate precisely"
        lines += [["FP8", share.format(**counts)], ["", calls.format(**counts)]]
    else:
        lines.append(["FP8", "no products, without --system.fp8"])
    return lines

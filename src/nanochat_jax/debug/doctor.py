"""`doctor`: versions, devices, the kernels that a model would get, and faults in the set-up."""

from collections import Counter
from typing import Any

from nanochat_jax.config import EngineConfig, PretrainConfig
from nanochat_jax.debug.machine import Machine
from nanochat_jax.errors import UserError, first_line
from nanochat_jax.runtime.console import aligned, printable


def doctor(config: PretrainConfig) -> dict[str, Any]:
    machine, faults = Machine.look(), []
    found: dict[str, Any] = {"platform": None, "devices": [], "kernels": None, "warnings": []}
    try:
        found |= _ask_jax(config)
    except UserError as error:
        faults.append(str(error))
    except Exception as error:  # a broken install fails in any way
        faults.append(
            f"JAX doesn't work ({type(error).__name__}: {first_line(error)}). Install it afresh."
        )
    # With --device cpu, an accelerator is left alone on purpose.
    faults += machine.faults(found["platform"]) if config.device != "cpu" else []
    found["warnings"] += machine.warnings()
    return {"versions": machine.versions, "cores": machine.cores, **found, "faults": faults}


def describe(found: dict[str, Any]) -> str:
    rows = [
        ["Versions", ", ".join(f"{name} {number}" for name, number in found["versions"].items())]
    ]
    kinds = Counter((one["kind"], one["bytes"]) for one in found["devices"])
    for (kind, size), count in kinds.items():
        what = f"a CPU of {found['cores']} cores" if kind == "cpu" else f"{count} × {kind}"
        rows.append(["Devices", what + (f", with {size / 1e9:,.1f} GB" if size else "")])
    if kernels := found["kernels"]:
        form = "{dtype}, {attention} attention, {decoding} decoding"
        rows.append(["Kernels", form.format(**kernels) + ", FP8" * kernels["fp8"]])
    lines = [f"Fault: {fault}" for fault in found["faults"]]
    lines += [f"Warning: {warning}" for warning in found["warnings"]]
    return printable("\n".join([aligned(rows), "", *(lines or ["Nothing seems wrong."])]))


def _ask_jax(config: PretrainConfig) -> dict[str, Any]:
    """The imports are here, since they are among the things that may fail."""
    import jax

    from nanochat_jax.data.prepare import DEFAULT_VOCAB_SIZE
    from nanochat_jax.model.kernels import selection
    from nanochat_jax.runtime.devices import memory_limit, select_devices
    from nanochat_jax.training.memory import host_memory

    devices = select_devices(config.device, config.system.devices)
    for device in devices:
        ones = jax.device_put(jax.numpy.ones((8, 8)), device)
        if float((ones @ ones).sum()) != 8**3:
            raise UserError(f"{device} multiplies wrongly. Check its driver, and the hardware.")
    model = config.model.resolve(config.model.vocab_size or DEFAULT_VOCAB_SIZE)
    compute, warnings = selection.choose(model, config.system, devices[0])
    compute, more = selection.choose_decoding(model, compute, "auto", EngineConfig().page_size)
    return {
        "platform": compute.platform,
        "devices": [
            {
                "kind": d.device_kind,
                "bytes": host_memory() if d.platform == "cpu" else memory_limit(d),
            }
            for d in devices
        ],
        "kernels": {key: value for key, value in vars(compute).items() if key != "platform"},
        "warnings": warnings + more,
    }

"""`doctor`: versions, devices, the kernels that a model would get, and faults in the set-up."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nanochat_jax.config import EngineConfig, PretrainConfig
from nanochat_jax.errors import UserError, first_line
from nanochat_jax.files.storage import cache_folder
from nanochat_jax.runtime.console import aligned, printable
from nanochat_jax.runtime.hardware import core_count

PACKAGES = (
    "nanochat-jax", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu", "flax",
    "optax", "orbax-checkpoint", "numpy", "tiktoken", "rustbpe",
)  # fmt: skip
LEAST_DRIVER = {"jax-cuda12-plugin": 525, "jax-cuda13-plugin": 580}
# Google's PCI vendor, and its devices that are TPUs.
GOOGLE, TPU_DEVICES = (
    "0x1ae0",
    {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"},
)
LEAST_DISK_BYTES = 2e9
SLOWING = {
    "JAX_DISABLE_JIT": "nothing is compiled",
    "JAX_DEBUG_NANS": "every result is checked, and a diverging run can't explain itself",
    "JAX_ENABLE_X64": "arrays default to float64, which is slow and untested here",
}


@dataclass(frozen=True)
class Machine:
    versions: dict[str, str]
    environment: Mapping[str, str]
    gpus: list[str]  # NVIDIA's, by their names
    driver: int | None
    tpus: int
    cores: int
    allowed_cores: float | None  # a container's quota
    is_translated: bool  # an Intel Python on Apple silicon
    cache_error: str | None
    free_bytes: int

    @classmethod
    def look(cls) -> Self:
        listed = _output("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
        cards = [line.rpartition(", ") for line in listed.splitlines() if ", " in line]
        driver = cards[0][2].partition(".")[0] if cards else ""
        quota = _read(Path("/sys/fs/cgroup/cpu.max")).split()
        is_mac = platform.system() == "Darwin"
        return cls(
            versions={"python": platform.python_version()} | _versions(),
            environment=os.environ,
            gpus=[name for name, _, _ in cards]
            or ["NVIDIA GPU" for _ in Path("/dev").glob("nvidia[0-9]*")],
            driver=int(driver) if driver.isdecimal() else None,
            tpus=sum(
                _read(card / "vendor") == GOOGLE and _read(card / "device") in TPU_DEVICES
                for card in Path("/sys/bus/pci/devices").glob("*")
            ),
            cores=core_count(),
            allowed_cores=int(quota[0]) / int(quota[1]) if quota and quota[0] != "max" else None,
            is_translated=is_mac and _output("sysctl", "-n", "sysctl.proc_translated") == "1",
            cache_error=_cache_error(),
            free_bytes=shutil.disk_usage(".").free,
        )

    def faults(self, running_on: str | None) -> list[str]:
        """What keeps the hardware from being used. `running_on` is JAX's platform, if it starts."""
        plugins = [name for name in LEAST_DRIVER if name in self.versions]
        found = [self._unused_gpu(plugins)] if self.gpus and running_on != "gpu" else []
        if self.tpus and running_on != "tpu":
            missing = "libtpu isn't installed. In the project's folder: pip install '.[tpu]'"
            busy = "another process may hold them, since only one can."
            cause = self._hidden("tpu") or (busy if "libtpu" in self.versions else missing)
            found.append(f"There are {self.tpus} TPU chips, and JAX isn't using them: {cause}")
        if len(plugins) > 1:
            found.append(
                f"Both {' and '.join(plugins)} are installed. Uninstall one, and its -pjrt."
            )
        for name in plugins:
            if self.versions[name] != self.versions.get("jaxlib"):
                found.append(
                    f"{name} is {self.versions[name]} and jaxlib is {self.versions.get('jaxlib')}, "
                    "and they must match. In the project's folder: pip install -U '.[cuda]'"
                )
        if self.is_translated:
            found.append("This Python is for Intel, on Apple silicon. Install an arm64 Python.")
        return found

    def warnings(self) -> list[str]:
        """What only slows a run, or may stop it later."""
        found = [
            f"{name} is set, so {effect}. Unset it."
            for name, effect in SLOWING.items()
            if self.environment.get(name, "").lower() in ("1", "true", "yes", "on", "t", "y")
        ]
        if "xla_backend_optimization_level=0" in self.environment.get("XLA_FLAGS", ""):
            found.append("XLA_FLAGS turns the compiler's optimisation off. Unset it.")
        if self.allowed_cores and self.allowed_cores + 1 <= self.cores:
            found.append(
                f"JAX sees {self.cores} cores, and the container may use {self.allowed_cores:g}. "
                f"Start commands with taskset -c 0-{max(0, int(self.allowed_cores) - 1)}."
            )
        if self.cache_error:
            found.append(f"{self.cache_error}, so every start compiles. Set XDG_CACHE_HOME.")
        if self.free_bytes < LEAST_DISK_BYTES:
            found.append(
                f"This disk has {self.free_bytes / 1e9:.1f} GB free. Checkpoints need room."
            )
        return found

    def _unused_gpu(self, plugins: list[str]) -> str:
        if hidden := self._hidden("cuda", "gpu"):
            cause = hidden
        elif self.environment.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            cause = "CUDA_VISIBLE_DEVICES hides it. Unset that."
        elif not plugins:
            cause = "this JAX is for CPUs only. In the project's folder: pip install '.[cuda]'"
        elif self.driver and self.driver < (least := LEAST_DRIVER[plugins[0]]):
            cause = f"its driver is {self.driver}, and {plugins[0]} needs {least}. Update it."
        elif "cuda" in self.environment.get("LD_LIBRARY_PATH", "").lower():
            cause = (
                "LD_LIBRARY_PATH may put another CUDA before the one that pip installed. Unset it."
            )
        else:
            cause = "see what JAX printed above, and check that nvidia-smi works."
        return f"There is a GPU ({self.gpus[0]}), and JAX isn't using it: {cause}"

    def _hidden(self, *names: str) -> str | None:
        chosen = self.environment.get("JAX_PLATFORMS")
        is_hidden = chosen and set(chosen.split(",")).isdisjoint(names)
        return f"JAX_PLATFORMS is {chosen}. Unset that." if is_hidden else None


def _versions() -> dict[str, str]:
    found = {}
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cache_error() -> str | None:
    folder = Path(os.environ.get("JAX_COMPILATION_CACHE_DIR") or cache_folder())
    if ":/" in str(folder):  # a bucket
        return None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"The cache {folder} can't be written ({error.strerror})"
    return None


# `doctor`: versions, devices, the kernels that a model would get, and faults in the set-up.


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

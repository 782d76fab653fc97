"""The devices of a TPU slice that isn't there. The real compiler builds programs for them."""

import importlib.util
import os
import re

import jax
from jax.experimental import topologies

from nanochat_jax.config import require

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

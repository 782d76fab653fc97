"""The one place that chooses kernels for a device, and the self-tests that they must pass first.

Plain XLA works everywhere. A faster kernel depends on drivers and libraries, so before it is used
it is run on a small input and compared with the XLA path. If it fails, an automatic choice falls
back to XLA with a warning, and a kernel that the user named is refused.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanochat_jax.config import ModelConfig, SystemConfig
from nanochat_jax.errors import UserError, first_line, require
from nanochat_jax.model.attention import attend
from nanochat_jax.model.kernels import Compute, cpu, fp8
from nanochat_jax.model.kv_cache import PADDING, LayerCache, Pages
from nanochat_jax.model.params import param_shapes
from nanochat_jax.runtime import hardware, hosts
from nanochat_jax.runtime.compilation import CUBLAS_MATMULS
from nanochat_jax.runtime.devices import capability, compute_dtype
from nanochat_jax.runtime.eager import is_eager

# What "auto" means on each platform. On the others it is "xla".
ATTENTION = {"gpu": "cudnn", "tpu": "splash"}
DECODING = {"gpu": "paged", "tpu": "paged"}
FP8_CAPABILITY = 8.9
LEAST_BFLOAT16_SPEEDUP = 1.25  # of a CPU's matmuls, to be worth their rounding

# The relative error that a self-test allows. Accelerators round a float32 matmul's operands too.
TOLERANCE = 0.03
SELF_TEST_TOKENS = 256
SELF_TEST_WINDOW = 6  # so short that one key too many or too few shows
SELF_TEST_CAP = 2.0  # so low that it bends the scores

Chosen = tuple[Compute, list[str]]  # with a warning for each fallback


def choose(config: ModelConfig, system: SystemConfig, device: jax.Device) -> Chosen:
    """Chooses the dtype and the kernels for training and scoring. Every host gets the same."""
    compute = intended(config, system, device)
    if system.matmuls == "auto" and system.dtype != "float32" and _suits_bfloat16(config, compute):
        compute = replace(compute, bfloat16_matmuls=True)
    fault = _incompatibility(config, compute)
    if not fault and compute.attention != "xla":
        faults = hosts.gather(_self_test(attention_error, config, compute))
        fault = next((fault for fault in faults if fault), None)
    return _attention_or_xla(compute, fault, system.attention)


def choose_untested(config: ModelConfig, system: SystemConfig, device: jax.Device) -> Chosen:
    """Returns what `choose` would if the self-test passed, for a device that isn't there."""
    compute = intended(config, system, device)
    return _attention_or_xla(compute, _incompatibility(config, compute), system.attention)


def choose_decoding(config: ModelConfig, compute: Compute, setting: str, page_size: int) -> Chosen:
    """Adds to `compute` the kernel that reads the KV cache. `setting` is the user's --decoding."""
    kernel = DECODING.get(compute.platform, "xla") if setting == "auto" else setting
    compute = replace(compute, decoding=kernel)
    if kernel == "xla":
        return compute, []
    if compute.platform == "gpu" and config.head_dim.bit_count() > 1:
        fault: str | None = "on a GPU a head's channels must be a power of two"
    else:
        fault = _self_test(decoding_error, config, compute, page_size)
    if not fault:
        return compute, []
    warning = _fallback_warning(kernel, fault, setting, "--decoding")
    return replace(compute, decoding="xla"), [warning]


def intended(config: ModelConfig, system: SystemConfig, device: jax.Device) -> Compute:
    """Returns what the settings ask for on this device, before any kernel is tested."""
    if system.fp8:
        require(
            device.platform != "gpu" or capability(device) >= FP8_CAPABILITY,
            f"{device.device_kind} has no FP8, which needs compute capability {FP8_CAPABILITY} "
            "(Ada, Hopper or later). Leave out --system.fp8.",
        )
        require(
            fp8_layers(config) > 0,
            f"No matrix of this model suits FP8, whose sides must be multiples of "
            f"{fp8.SIDE_MULTIPLE} and at least {fp8.SHORTEST_SIDE}. Leave out --system.fp8.",
        )
    auto = ATTENTION.get(device.platform, "xla")
    attention = auto if system.attention == "auto" else system.attention
    dtype = compute_dtype(device, system.dtype)
    is_rounded = system.matmuls == "bfloat16" and device.platform == "cpu"
    require(
        not is_rounded or config.width >= cpu.BFLOAT16_SIDE,
        f"bfloat16 matmuls need a width of {cpu.BFLOAT16_SIDE} or more. Drop --system.matmuls.",
    )
    return Compute(dtype, device.platform, attention, fp8=system.fp8, bfloat16_matmuls=is_rounded)


def _suits_bfloat16(config: ModelConfig, compute: Compute) -> bool:
    """Says whether every host's CPU has bfloat16 instructions, and is faster with them."""
    if compute.platform != "cpu" or config.width < cpu.BFLOAT16_SIDE or is_eager():
        return False
    is_faster = hardware.cpu_has_bfloat16() and cpu.bfloat16_speedup() >= LEAST_BFLOAT16_SPEEDUP
    return all(hosts.gather(is_faster))


def fp8_layers(config: ModelConfig) -> int:
    """Counts the linear layers whose shapes suit FP8."""
    weights = param_shapes(config).items()
    return sum(name.endswith(".kernel") and fp8.suits(weight.shape) for name, weight in weights)


def attention_error(config: ModelConfig, compute: Compute) -> float:
    """The self-test of a kernel for whole rows: returns its relative error against the XLA path.

    That is the worst of the output and its three gradients, with a sliding window and without, on
    random inputs with the model's own heads.
    """
    length = min(config.context, SELF_TEST_TOKENS)
    query_shape = (2, length, config.heads, config.head_dim)
    key_shape = (2, length, config.kv_heads, config.head_dim)
    q, k, v, cotangent = _random_arrays(compute, [query_shape, key_shape, key_shape, query_shape])
    cap = SELF_TEST_CAP if config.attention_cap else 0.0

    def run(compute: Compute, q: Any, k: Any, v: Any, cotangent: Any) -> list[Any]:
        def mix(q: Any, k: Any, v: Any, window: int) -> Any:
            return attend(q, k, v, jnp.arange(length)[None], window, cap, None, compute)[0]

        passes = [
            jax.vjp(functools.partial(mix, window=window), q, k, v)
            for window in (SELF_TEST_WINDOW, length)
        ]
        return [(mixed, pull_back(cotangent)) for mixed, pull_back in passes]

    return _worst_error(run, compute, q, k, v, cotangent)


def decoding_error(config: ModelConfig, compute: Compute, page_size: int) -> float:
    """The self-test of the paged-attention kernel: returns its relative error against XLA."""
    # A long row, a row of padding, a first token, and the first token of a second page.
    positions = np.array([[SELF_TEST_TOKENS - 1], [PADDING], [0], [page_size % SELF_TEST_TOKENS]])
    rows = len(positions)
    pages_per_row = -(-SELF_TEST_TOKENS // page_size)
    table = 1 + np.arange(rows * pages_per_row).reshape(rows, -1)  # after the scratch page
    query_shape = (rows, 1, config.heads, config.head_dim)
    key_shape = (rows, 1, config.kv_heads, config.head_dim)
    q, k, v = _random_arrays(compute, [query_shape, key_shape, key_shape])
    pool_shape = (1 + table.size, config.kv_heads, page_size, config.head_dim)
    pages = Pages(*_random_arrays(compute, [pool_shape, pool_shape]))
    cache = LayerCache(pages, *jax.device_put((table, np.zeros(rows, np.int32))))
    cap = SELF_TEST_CAP if config.attention_cap else 0.0

    def run(compute: Compute, q: Any, k: Any, v: Any, cache: Any) -> list[Any]:
        on_device = jnp.asarray(positions)
        outputs = [
            attend(q, k, v, on_device, window, cap, cache, compute)[0]
            for window in (SELF_TEST_WINDOW, SELF_TEST_TOKENS)
        ]
        return [mixed[positions[:, 0] != PADDING] for mixed in outputs]

    return _worst_error(run, compute, q, k, v, cache)


def _incompatibility(config: ModelConfig, compute: Compute) -> str | None:
    """Returns why the attention kernel can't serve, where that is known without running it."""
    if compute.attention == "splash" and compute.platform == "gpu":
        return "it is for TPUs"
    if compute.attention == "cudnn":
        if compute.platform != "gpu":
            return "it needs an NVIDIA GPU"
        if compute.dtype != "bfloat16":
            return "it needs bfloat16"
        if config.attention_cap:
            return "it has no cap on the scores"
        if config.head_dim % 8:
            return "its heads are multiples of 8 channels"
    return None


@functools.cache
def _self_test(
    measure_error: Callable[..., float], config: ModelConfig, compute: Compute, *arguments: int
) -> str | None:
    """Runs a self-test, once in a process. Returns why the kernel failed, if it did."""
    try:
        with jax.default_device(jax.local_devices(backend=compute.platform)[0]):
            error = measure_error(config, compute, *arguments)
    except Exception as failure:  # each library and driver has its own
        return f"it failed its self-test ({type(failure).__name__}: {first_line(failure)})"
    if error <= TOLERANCE:  # which a NaN is not
        return None
    return f"it differed from the XLA path by {error:.0%}"


def _attention_or_xla(compute: Compute, fault: str | None, setting: str) -> Chosen:
    if not fault:
        return compute, []
    warning = _fallback_warning(compute.attention, fault, setting, "--system.attention")
    return replace(compute, attention="xla"), [warning]


def _fallback_warning(kernel: str, fault: str, setting: str, flag: str) -> str:
    """Returns the warning for a fallback to XLA. Raises instead if the user named the kernel."""
    why = f"The {kernel} kernel can't be used: {fault}."
    if setting != "auto":
        raise UserError(f"{why} Pass {flag} xla.")
    return f"{why} Using the slower XLA path."


def _worst_error(run: Callable[..., Any], compute: Compute, *inputs: Any) -> float:
    """Returns the largest relative error of any result of `run`, against the XLA path's."""
    options = CUBLAS_MATMULS if compute.platform == "gpu" else None
    compiled = jax.jit(run, static_argnums=0, compiler_options=options)
    by_kernel = jax.tree.leaves(compiled(compute, *inputs))
    by_xla = jax.tree.leaves(compiled(replace(compute, attention="xla", decoding="xla"), *inputs))
    errors = []
    for actual, expected in zip(by_kernel, by_xla, strict=True):
        difference = np.float64(actual) - np.float64(expected)
        errors.append(np.linalg.norm(difference) / (np.linalg.norm(np.float64(expected)) + 1e-6))
    return float(np.max(errors))


def _random_arrays(compute: Compute, shapes: list[tuple[int, ...]]) -> list[Any]:
    generator = np.random.default_rng(0)
    return [generator.normal(size=shape).astype(jnp.dtype(compute.dtype)) for shape in shapes]

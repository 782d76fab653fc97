"""The one place that chooses kernels. Each is tried against the XLA path before it is used."""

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
from nanochat_jax.model.kernels import Compute, fp8
from nanochat_jax.model.kv_cache import PADDING, Pages, private_cache
from nanochat_jax.model.params import param_shapes
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.devices import capability, compute_dtype

ATTENTION = {"gpu": "cudnn", "tpu": "splash"}
DECODING = {"tpu": "paged"}
FP8_CAPABILITY = 8.9
# Of the norm of each result. Accelerators round the operands of float32 products too.
TOLERANCE = 0.03

Chosen = tuple[Compute, list[str]]  # with a warning for each fallback


def choose(config: ModelConfig, system: SystemConfig, device: jax.Device) -> Chosen:
    """For training and scoring. Every host gets the same choice."""
    compute = intended(config, system, device)

    def trial() -> str | None:
        return next(filter(None, hosts.gather(_fault(attention_error, config, compute))), None)

    fault = compute.attention != "xla" and (_misfit(config, compute) or trial())
    return _settle(compute, "attention", fault, system.attention, "--system.attention")


def choose_decoding(config: ModelConfig, compute: Compute, wanted: str, page_size: int) -> Chosen:
    name = DECODING.get(compute.platform, "xla") if wanted == "auto" else wanted
    compute = replace(compute, decoding=name)
    fault = name != "xla" and _fault(decoding_error, config, compute, page_size)
    return _settle(compute, "decoding", fault, wanted, "--decoding")


def untried(config: ModelConfig, system: SystemConfig, device: jax.Device) -> Chosen:
    """What `choose` gives if every trial passes, for a device that isn't there."""
    compute = intended(config, system, device)
    fault = _misfit(config, compute)
    return _settle(compute, "attention", fault, system.attention, "--system.attention")


def intended(config: ModelConfig, system: SystemConfig, device: jax.Device) -> Compute:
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
    return Compute(dtype, device.platform, attention, fp8=system.fp8)


def fp8_layers(config: ModelConfig) -> int:
    shapes = param_shapes(config).items()
    return sum(name.endswith(".kernel") and fp8.suits(like.shape) for name, like in shapes)


def _misfit(config: ModelConfig, compute: Compute) -> str | None:
    """Why a kernel can't serve, where that is known without a trial."""
    if compute.attention == "splash" and compute.platform == "gpu":
        return "it is for TPUs"
    reasons = {
        "it needs an NVIDIA GPU": compute.platform != "gpu",
        "it needs bfloat16": compute.dtype != "bfloat16",
        "it has no cap on the scores": bool(config.attention_cap),
        "its heads are multiples of 8 channels": config.head_dim % 8 != 0,
    }
    return next((why for why in reasons if reasons[why] and compute.attention == "cudnn"), None)


@functools.cache
def _fault(measure: Callable[..., float], config: ModelConfig, compute: Compute, *more: int) -> str:
    try:
        with jax.default_device(jax.local_devices(backend=compute.platform)[0]):
            error = measure(config, compute, *more)
    except Exception as failure:  # each library and driver has its own
        return f"it failed its trial ({type(failure).__name__}: {first_line(failure)})"
    return "" if error <= TOLERANCE else f"it differed from the XLA path by {error:.0%}"


def _settle(compute: Compute, role: str, fault: Any, wanted: str, flag: str) -> Chosen:
    if not fault:
        return compute, []
    why = f"The {getattr(compute, role)} kernel can't be used: {fault}."
    if wanted != "auto":
        raise UserError(f"{why} Pass {flag} xla.")
    plain: dict[str, Any] = {role: "xla"}
    return replace(compute, **plain), [f"{why} Using the slower XLA path."]


# How far a kernel is from the XLA path, on a small input of the model's own heads.

TRIAL_TOKENS = 256
TRIAL_WINDOW = 6  # so short that one key too many or too few shows
TRIAL_CAP = 2.0  # and so low that it bends the scores


def attention_error(config: ModelConfig, compute: Compute) -> float:
    """The worst of the values and their three gradients, with a window and without."""
    length = min(config.context, TRIAL_TOKENS)
    heads = config.heads, config.kv_heads, config.kv_heads, config.heads
    *inputs, cotangent = _noise(compute, *((2, length, n, config.head_dim) for n in heads))

    def run(compute: Compute, inputs: Any, cotangent: Any) -> list[Any]:
        def mix(q: Any, k: Any, v: Any, window: int) -> Any:
            return attend(q, k, v, jnp.arange(length)[None], window, _cap(config), None, compute)[0]

        passes = [
            jax.vjp(functools.partial(mix, window=w), *inputs) for w in (TRIAL_WINDOW, length)
        ]
        return [(mixed, pull_back(cotangent)) for mixed, pull_back in passes]

    return _worst_error(run, compute, inputs, cotangent)


def decoding_error(config: ModelConfig, compute: Compute, page_size: int) -> float:
    positions = np.array([[TRIAL_TOKENS - 1], [PADDING], [0], [page_size % TRIAL_TOKENS]])
    [cache] = private_cache(replace(config, depth=1), len(positions), TRIAL_TOKENS, page_size)
    heads = config.heads, config.kv_heads, config.kv_heads
    inputs = _noise(compute, *((len(positions), 1, n, config.head_dim) for n in heads))
    cache = cache._replace(pages=Pages(*_noise(compute, *(pool.shape for pool in cache.pages))))

    def run(compute: Compute, inputs: Any, cache: Any) -> list[Any]:
        q, k, v = inputs
        places, windows = jnp.asarray(positions), (TRIAL_WINDOW, TRIAL_TOKENS)
        mixed = [attend(q, k, v, places, w, _cap(config), cache, compute)[0] for w in windows]
        return [rows[positions[:, 0] != PADDING] for rows in mixed]

    return _worst_error(run, compute, inputs, cache)


def _worst_error(run: Callable[..., Any], compute: Compute, *inputs: Any) -> float:
    both = compute, replace(compute, attention="xla", decoding="xla")
    found, expected = (jax.tree.leaves(jax.jit(run, static_argnums=0)(c, *inputs)) for c in both)
    pairs = ((np.float64(a), np.float64(b)) for a, b in zip(found, expected, strict=True))
    return float(np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-6) for a, b in pairs]))


def _noise(compute: Compute, *shapes: tuple[int, ...]) -> list[Any]:
    generator = np.random.default_rng(0)
    return [generator.normal(size=shape).astype(jnp.dtype(compute.dtype)) for shape in shapes]


def _cap(config: ModelConfig) -> float:
    return TRIAL_CAP if config.attention_cap else 0.0

"""`doctor`'s self-test: does the arithmetic come out right on these devices?

A check runs the real code on a tiny model, and returns its error and the limit of that error.
Nearly all the time goes to compiling, so the checks share one model and one float32 forward pass.
"""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from nanochat_jax.config import (
    EngineConfig,
    ModelConfig,
    PretrainConfig,
    Sampling,
    SystemConfig,
    settings,
)
from nanochat_jax.data.tokenizer import CONTROL_COUNT, Tokenizer
from nanochat_jax.errors import first_line
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import complete
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.kernels import Compute, fp8, selection
from nanochat_jax.model.params import Params, bind
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime.console import say
from nanochat_jax.runtime.devices import BFLOAT16_CAPABILITY, capability, compute_dtype
from nanochat_jax.runtime.sharding import Placement, shardings
from nanochat_jax.training import muon
from nanochat_jax.training.checking import random_weights
from nanochat_jax.training.dry_run import DryRun
from nanochat_jax.training.step import COMPILER_OPTIONS

# It has the usual heads of 128 channels, grouped-query attention and both kinds of window.
MODEL = ModelConfig(depth=2, width=256, kv_heads=1, context=256, short_window=64).resolve(256)
STEPS = 8
ROWS_PER_DEVICE = 2
MOST_LOSS_LEFT = 0.8  # after those steps, as a share of the first loss
PROMPT_TOKENS, NEW_TOKENS = 70, 40
FP8_SIDE, LONG_SUM = 128, 16_384
GPU_COPIES = 16  # of each FP8 operand, since cuBLASLt may split a small product's sums in pieces
# Both kinds of FP8 hold these exactly. The largest makes each tensor's scale a power of two.
EXACT_IN_FP8 = np.array([0.5, 0.625, 0.75, 0.875, 1, 1.25, 1.5, 1.75], np.float32)

T = TypeVar("T")
Matrix = Float[np.ndarray, "rows columns"]
Tokens = Int[np.ndarray, "batch seq"]


class Outcome(NamedTuple):
    """What a check measured."""

    error: float
    limit: float
    detail: str = ""


class Result(NamedTuple):
    """A check's line in the report. One that raised or was skipped has no error and no limit."""

    name: str
    status: Literal["ok", "failed", "skipped"]
    error: float | None
    limit: float | None
    seconds: float
    detail: str


class Skip(Exception):
    """The device lacks what the check is about."""


class WrongResult(Exception):
    """The check failed in a way that has no size."""


Check = Callable[[list[jax.Device]], Outcome]


def attention_kernel(devices: list[jax.Device]) -> Outcome:
    """cuDNN on a GPU, and otherwise splash, which a CPU interprets. Against XLA's attention."""
    _skip_below(BFLOAT16_CAPABILITY, devices[0])
    kernel = selection.ATTENTION.get(devices[0].platform, "splash")
    compute = replace(selection.intended(MODEL, SystemConfig(), devices[0]), attention=kernel)
    return Outcome(selection.attention_error(MODEL, compute), selection.TOLERANCE, kernel)


def decoding_kernel(devices: list[jax.Device]) -> Outcome:
    """Paged attention, which a CPU interprets. Against XLA's."""
    _skip_below(BFLOAT16_CAPABILITY, devices[0])  # Triton needs as much
    compute = replace(selection.intended(MODEL, SystemConfig(), devices[0]), decoding="paged")
    error = selection.decoding_error(MODEL, compute, EngineConfig.page_size)
    return Outcome(error, selection.TOLERANCE, "paged")


def fp8_products(devices: list[jax.Device]) -> Outcome:
    """The product and its two gradients, against exact ones. A gradient keeps only three bits."""
    left, right = np.random.default_rng(0).normal(size=(2, FP8_SIDE, LONG_SUM))
    return Outcome(float(np.max(_fp8_errors(left, right.T, devices[0]))), 0.1)


def fp8_accumulation(devices: list[jax.Device]) -> Outcome:
    """Each gradient as a long sum of positive terms, which fast accumulation would round down.

    FP8 holds the operands exactly, so that no other error hides this one. The forward product is
    meant to accumulate fast, and its error shows what that costs on this device.
    """
    left, right = np.random.default_rng(0).choice(EXACT_IN_FP8, (2, FP8_SIDE, LONG_SUM))
    forward, *backward = _fp8_errors(left, right.T, devices[0])
    detail = f"sums of {LONG_SUM:,} terms; the forward product's error is {forward:.1e}"
    return Outcome(float(np.max(backward)), 0.005, detail)


def newton_schulz(devices: list[jax.Device]) -> Outcome:
    """Muon's iteration in float32, against the same polynomials of singular values in float64.

    Like a gradient, the matrix has a few strong directions, and rounding drowns the weak ones.
    """
    rng, rank = np.random.default_rng(0), 128
    strengths = np.arange(1, rank + 1) ** -2.0
    x = (rng.normal(size=(rank, rank)) * strengths) @ rng.normal(size=(rank, 4 * rank))
    x /= np.linalg.norm(x, axis=0)  # so that Muon's own scaling of the columns changes nothing

    u, values, vt = np.linalg.svd(x / (1.01 * np.linalg.norm(x)), full_matrices=False)
    for a, b, c in muon.POLAR_EXPRESS:
        values = a * values + b * values**3 + c * values**5
    expected = (u * values * np.sqrt(rank) / np.linalg.norm(values)) @ vt

    iterate = _jit_as_in_training(lambda x: muon.newton_schulz(x, jnp.float32), devices[0])
    [actual] = np.asarray(iterate(x[None].astype(np.float32)))
    return Outcome(_relative_error(actual, expected), 0.003, "in float32")


def training(devices: list[jax.Device]) -> Outcome:
    """The real step, on all the devices, learns one batch. Its losses, against float32's."""
    batch_tokens = ROWS_PER_DEVICE * len(devices) * MODEL.context
    chosen = {
        "device": devices[0].platform,
        "system": {"devices": len(devices)},
        "train": {"steps": STEPS, "batch_tokens": batch_tokens, "warmup_steps": 0},
    }
    run = DryRun(settings.override(PretrainConfig(model=MODEL), chosen))
    inputs, targets = run.random_rows.inputs, run.random_rows.targets
    losses, expected = [], []
    for _ in range(STEPS):
        weights = jax.device_get(run.state.params)
        expected.append(-_float32_logprobs(weights, inputs, targets, devices[0]).mean())
        run.step()
        losses.append(float(run.metrics["loss"]))
    course = f"from {losses[0]:.2f} to {losses[-1]:.2f} with {run.plan.compute.attention} attention"
    if not losses[-1] <= MOST_LOSS_LEFT * losses[0]:
        raise WrongResult(f"the loss should fall, but went {course}")
    error = float(np.abs(np.subtract(losses, expected)).max())
    return Outcome(error, _nats_limit(devices[0]), f"the loss fell {course}")


def checkpoint(devices: list[jax.Device]) -> Outcome:
    """Weights are saved in shards, and read back whole."""
    weights = random_weights(MODEL, np.random.default_rng(0))
    layout = Placement.over(devices, "full").weight_layout(weights)
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder), {})
        checkpoints.save(run, 1, {"params": jax.device_put(weights, shardings(layout))}, keep=1)
        whole = Placement.over(devices[:1]).weight_layout(weights)
        restored = checkpoints.restore(run, 1, "params", whole)
    weights, restored = jax.device_get((weights, restored))
    errors = [np.abs(restored[name] - weights[name]).max() for name in weights]
    return Outcome(float(np.max(errors)), 0)


def engine(devices: list[jax.Device]) -> Outcome:
    """A reply's log-probabilities, against one float32 pass. The same seed must repeat it."""
    rng = np.random.default_rng(0)
    weights = jax.tree.map(np.array, random_weights(MODEL, rng))
    weights["head.kernel"][:, -CONTROL_COUNT:] = 0  # never among the top 50, so no reply ends early
    tokenizer = Tokenizer.for_bytes()
    compute = selection.intended(MODEL, SystemConfig(attention="xla"), devices[0])
    model = TrainedModel(MODEL, jax.device_put(weights, devices[0]), tokenizer, compute)
    prompt = rng.integers(tokenizer.bos, size=PROMPT_TOKENS).tolist()
    sampling = Sampling(temperature=1, top_k=50, max_tokens=NEW_TOKENS, seed=0, logprobs=0)
    # Each gets a new engine, since on a CPU prefix caching would round the second differently.
    reply, repeated = (complete(Engine(model), [prompt], sampling)[0].outputs for _ in range(2))
    if reply != repeated:
        raise WrongResult("one seed gave two different replies")

    text = prompt + [output.token for output in reply]
    ids = np.zeros((ROWS_PER_DEVICE, MODEL.context + 1), np.int32)  # the shape that `training` has
    ids[0, : len(text)] = text
    logprobs = _float32_logprobs(weights, ids[:, :-1], ids[:, 1:], devices[0])
    expected = logprobs[0, len(prompt) - 1 : len(text) - 1]
    actual = np.array([output.logprobs.chosen for output in reply if output.logprobs])
    error = float(np.abs(actual - expected).mean())
    return Outcome(error, _nats_limit(devices[0]), "a seed repeats its reply")


CHECKS: list[Check] = [
    attention_kernel,
    decoding_kernel,
    fp8_products,
    fp8_accumulation,
    newton_schulz,
    training,
    checkpoint,
    engine,
]


def run_checks(checks: Sequence[Check], devices: list[jax.Device]) -> Iterator[Result]:
    """Runs the checks in turn. One that raises has failed, and the others still run."""
    for number, check in enumerate(checks, 1):
        name = check.__name__.replace("_", " ")
        say(f"Self-test {number} of {len(checks)}: {name}")  # a driver's crash leaves only this
        started = time.perf_counter()
        status: Literal["ok", "failed", "skipped"]
        error = limit = None
        try:
            with jax.default_device(devices[0]):
                error, limit, detail = check(devices)
            status = "ok" if error <= limit else "failed"
        except Skip as reason:
            status, detail = "skipped", str(reason)
        except Exception as failure:  # each library and driver has its own
            status, detail = "failed", f"{type(failure).__name__}: {first_line(failure)}"
        if error is not None and not np.isfinite(error):  # JSON has no NaN
            error, detail = None, f"the error is {error}"
        yield Result(name, status, error, limit, time.perf_counter() - started, detail)


def _skip_below(least_capability: float, device: jax.Device) -> None:
    if device.platform == "gpu" and capability(device) < least_capability:
        raise Skip(f"it needs compute capability {least_capability}")


def _nats_limit(device: jax.Device) -> float:
    """An accelerator rounds the operands of a matmul, even in float32."""
    return 1e-4 if device.platform == "cpu" else 0.05


def _relative_error(actual: Matrix, expected: Matrix) -> float:
    return float(np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected))


def _jit_as_in_training(function: Callable[..., T], device: jax.Device) -> Callable[..., T]:
    """The compiler's options decide which library multiplies, and so how it rounds."""
    return jax.jit(function, compiler_options=COMPILER_OPTIONS.get(device.platform))


def _fp8_errors(left: Matrix, right: Matrix, device: jax.Device) -> list[float]:
    """Returns the relative error of `left @ right` as the forward product and as each gradient."""
    _skip_below(selection.FP8_CAPABILITY, device)
    dtype = jnp.dtype(compute_dtype(device))
    copies = GPU_COPIES if device.platform == "gpu" else 1
    operands = np.tile(left.astype(dtype), (copies, 1)), np.tile(right.astype(dtype), (1, copies))
    products = jax.device_get(_jit_as_in_training(_fp8_three_ways, device)(*operands))
    exact = left @ right
    return [_relative_error(product[:FP8_SIDE, :FP8_SIDE], exact) for product in products]


def _fp8_three_ways(
    left: Float[Array, "side terms"], right: Float[Array, "terms side"]
) -> list[Float[Array, "side side"]]:
    """The gradients of `x @ kernel` are `grad @ kernel.T` and `x.T @ grad`."""
    unused = jnp.zeros((len(left), len(left)), left.dtype)
    d_x, _ = jax.vjp(fp8.matmul, unused, right.T)[1](left)
    _, d_kernel = jax.vjp(fp8.matmul, left.T, unused)[1](right)
    return [fp8.matmul(left, right), d_x, d_kernel]


def _float32_logprobs(
    weights: Params, inputs: Tokens, targets: Tokens, device: jax.Device
) -> Float[np.ndarray, "batch seq"]:
    """The targets' log-probabilities, by the plain forward pass at full precision."""
    compute = Compute(platform=device.platform)
    with jax.default_matmul_precision("highest"):
        logprobs = np.asarray(_all_logprobs(MODEL, compute, weights, inputs))
    return np.take_along_axis(logprobs, targets[..., None], -1)[..., 0]


@jax.jit(static_argnums=(0, 1))
def _all_logprobs(
    config: ModelConfig, compute: Compute, weights: Params, ids: Int[Array, "batch seq"]
) -> Float[Array, "batch seq vocab"]:
    model = bind(config, weights, compute)
    return jax.nn.log_softmax(model.logits(model(ids)[0]))

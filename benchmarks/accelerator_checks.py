"""Does the arithmetic come out right on this device? Each check gives an error and its limit."""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from nanochat_jax.config import EngineConfig, ModelConfig, Sampling, SystemConfig
from nanochat_jax.data.packing import Batch
from nanochat_jax.data.tokenizer import CONTROL_COUNT, Tokenizer
from nanochat_jax.debug.check import random_weights
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import complete
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.kernels import Compute, fp8, selection
from nanochat_jax.model.params import Params, bind
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime.sharding import Placement, shardings
from nanochat_jax.training.optim import build_optimizer
from nanochat_jax.training.parallel import shard_batch
from nanochat_jax.training.plan import DevicePlan, TrainState, state_shapes
from nanochat_jax.training.step import make_step, next_token_loss

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import reference

Outcome = tuple[float, float]

MODEL = ModelConfig(depth=2, width=512, kv_heads=2, context=256, short_window=64).resolve(256)


@jax.jit(static_argnums=(0, 1))
def _logits(config: ModelConfig, compute: Compute, params: Params, ids: np.ndarray) -> jax.Array:
    model = bind(config, params, compute)
    return model.logits(model(ids)[0])


def upstreams_logits(devices: list[jax.Device]) -> Outcome:
    with jax.default_matmul_precision("highest"):
        compute, ids = Compute(platform=devices[0].platform), reference.FORWARD["inputs"]
        logits = _logits(reference.CONFIG, compute, reference.weights(), ids)
    return float(np.abs(logits - reference.FORWARD["logits"]).max()), 1e-4


def upstreams_twenty_losses(devices: list[jax.Device]) -> Outcome:
    """On all the devices, with the optimizer's state split between them."""
    placement, optimizer = Placement.over(devices, "zero2"), build_optimizer("muon", "float32")
    params = reference.weights()
    plan = DevicePlan(
        model=reference.CONFIG,
        optimizer=optimizer,
        state_shapes=state_shapes(params, optimizer),
        rows=len(reference.TRAINING["batches"][0]),
        row_length=reference.CONFIG.context,
        placement=placement,
        compute=Compute(platform=devices[0].platform),
        micro_batch_rows=1,
    )
    step = make_step(plan, next_token_loss)
    state = jax.device_put(TrainState(params, optimizer.init(params)), shardings(plan.state_layout))
    errors = []
    for rows, expected in zip(reference.TRAINING["batches"], reference.CASE["steps"], strict=True):
        batch = shard_batch(plan, Batch(rows[:, :-1], rows[:, 1:]))
        with jax.default_matmul_precision("highest"):
            state, metrics = step(state, batch, reference.schedule(expected), {})
        errors.append(abs(float(metrics["loss"]) - expected["loss"]))
    return float(np.max(errors)), 1e-4


def attention_kernel(devices: list[jax.Device]) -> Outcome:
    """cuDNN on a GPU. Otherwise splash, which a CPU interprets."""
    name = selection.ATTENTION.get(devices[0].platform, "splash")
    compute = selection.intended(MODEL, SystemConfig(attention=name), devices[0])
    return selection.attention_error(MODEL, compute), selection.TOLERANCE


def decoding_kernel(devices: list[jax.Device]) -> Outcome:
    compute = replace(selection.intended(MODEL, SystemConfig(), devices[0]), decoding="paged")
    return selection.decoding_error(MODEL, compute, EngineConfig.page_size), selection.TOLERANCE


def fp8_products(devices: list[jax.Device]) -> Outcome:
    """All three against exact ones. The gradients keep only three bits."""
    dtype = selection.intended(MODEL, SystemConfig(fp8=True), devices[0]).dtype
    x, kernel, grad = np.random.default_rng(0).normal(size=(3, 256, 256))

    @jax.jit
    def products(x: jax.Array, kernel: jax.Array, grad: jax.Array) -> tuple[jax.Array, ...]:
        product, pull_back = jax.vjp(fp8.matmul, x.astype(dtype), kernel.astype(dtype))
        return product, *pull_back(grad.astype(dtype))

    exact = np.stack([x @ kernel, grad @ kernel.T, x.T @ grad])
    errors = np.linalg.norm(np.float64(products(x, kernel, grad)) - exact, axis=(1, 2))
    return float(np.max(errors / np.linalg.norm(exact, axis=(1, 2)))), 0.1


def checkpoint(devices: list[jax.Device]) -> Outcome:
    """Saved in parts, and read back whole."""
    params = random_weights(MODEL, np.random.default_rng(0))
    split = jax.device_put(params, shardings(Placement.over(devices, "full").weight_layout(params)))
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder), {})
        checkpoints.save(run, 1, {"params": split}, keep=1)
        found = checkpoints.restore(
            run, 1, "params", Placement.over(devices[:1]).weight_layout(params)
        )
    return float(np.max([np.abs(found[name] - params[name]).max() for name in params])), 0


def engine(devices: list[jax.Device]) -> Outcome:
    """The mean gap between its log-probabilities and those of one float32 pass over the text."""
    config, params = reference.CONFIG, reference.weights()
    compute = selection.intended(config, SystemConfig(attention="xla"), devices[0])
    tokenizer = Tokenizer([b" %d" % n for n in range(config.vocab_size - CONTROL_COUNT)], None)
    prompt = reference.FORWARD["inputs"][0, :150].tolist()
    sampling = Sampling(temperature=1, top_k=0, max_tokens=40, seed=0, logprobs=0)
    [reply] = complete(Engine(TrainedModel(config, params, tokenizer, compute)), [prompt], sampling)
    ids = np.array([prompt + [output.token for output in reply.outputs]], np.int32)
    with jax.default_matmul_precision("highest"):
        logits = _logits(config, Compute(platform=compute.platform), params, ids)
    places = np.arange(len(prompt), ids.size)
    expected = np.asarray(jax.nn.log_softmax(logits[0]))[places - 1, ids[0, places]]
    found = np.array([output.logprobs.chosen for output in reply.outputs])
    return float(np.abs(found - expected).mean()), 1e-4 if compute.platform == "cpu" else 0.05


CHECKS: list[Callable[[list[jax.Device]], Outcome]] = [
    upstreams_logits,
    upstreams_twenty_losses,
    attention_kernel,
    decoding_kernel,
    fp8_products,
    checkpoint,
    engine,
]

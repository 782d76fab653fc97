import csv
import importlib.util
import itertools
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import jax
import numpy as np
import pytest

from nanochat_jax.config import ModelConfig, MonitorConfig, PretrainConfig, TrainConfig, settings
from nanochat_jax.data.mixture import MixedRows
from nanochat_jax.data.packing import Rows
from nanochat_jax.data.store import PreparedData
from nanochat_jax.data.tokenizer import CONTROL_COUNT, Tokenizer
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.kernels import PLAIN, Compute
from nanochat_jax.model.params import bind, param_shapes
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import Run, start_run
from nanochat_jax.runtime.sharding import Placement
from nanochat_jax.training.optim import build_optimizer
from nanochat_jax.training.plan import DevicePlan, state_shapes
from nanochat_jax.training.recipe import pretraining_schedule
from nanochat_jax.training.trainer import restore_state

ROOT = Path(__file__).parents[1]
PLANTED = ROOT / "tests/planted.py"
COMMAND = [sys.executable, "-m", "nanochat_jax"]
TINY = ModelConfig(depth=2, width=32, heads=2, kv_heads=1, context=64)
TINY_FLAGS = [
    *("--model.depth", "2", "--model.width", "32", "--model.heads", "2", "--model.kv-heads", "1"),
    *("--model.context", "64", "--train.batch-tokens", "512"),
]
QUIET = MonitorConfig(val_every=0, samples=False)
REPLIES = {"hi": "Hello 🙂!", "tag": "<b>bold</b>", "bye": "So long."}
SUM = [
    {"type": "text", "text": "So "},
    {"type": "python", "text": "6*7"},
    {"type": "python_output", "text": "42"},
    {"type": "text", "text": "!"},
]
BUDGETS = [1e17, 1e18, 1e19, 1e20, 1e21]


def tiny(monitor=QUIET, seed=0, **train):
    train = TrainConfig(**{"batch_tokens": 512} | train)
    return PretrainConfig(model=TINY, train=train, monitor=monitor, seed=seed)


def conversation(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def random_params(config, seed=0):
    """No weight at its initial value: a fresh model ignores its context."""
    rng = np.random.default_rng(seed)
    return {
        name: jax.numpy.asarray(rng.normal(0.5 * (shape.ndim < 2), 0.3, shape.shape), "float32")
        for name, shape in param_shapes(config).items()
    }


def random_model(config=TINY, vocab_size=256):
    config = config.resolve(vocab_size)
    return TrainedModel(config, random_params(config), Tokenizer.for_bytes())


ENDLESS = random_model(replace(TINY, context=160, short_window=16))
# The control tokens get the logit 0, so that greedy text never ends by itself.
ENDLESS.params["head.kernel"] = ENDLESS.params["head.kernel"].at[:, -CONTROL_COUNT:].set(0)


@contextmanager
def child_with_devices(count):
    """JAX fixes their number as it starts, so this yields a way to call a function in a child."""
    with (
        pytest.MonkeyPatch.context() as patch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child,
    ):
        patch.setenv("JAX_NUM_CPU_DEVICES", str(count))
        yield lambda function, *arguments: child.submit(function, *arguments).result(600)


def one_device():
    return Placement.over(jax.devices()[:1])


def plan_of(model, micro_batch_rows, compute=PLAIN, remat=False):
    """A plan for one device, with Muon."""
    optimizer = build_optimizer("muon", compute.dtype, model=model)
    return DevicePlan(
        model=model,
        optimizer=optimizer,
        state_shapes=state_shapes(param_shapes(model), optimizer),
        rows=micro_batch_rows,
        row_length=model.context,
        placement=one_device(),
        compute=compute,
        micro_batch_rows=micro_batch_rows,
        remat=remat,
    )


def full_logits(config, params, ids, dtype="float32"):
    return np.asarray(_full_logits(config, dtype, params, np.asarray(ids, np.int32)[None]))[0]


def _forward(config, dtype, params, ids):
    model = bind(config, params, Compute(dtype))
    return model.logits(model(ids)[0])


_full_logits = jax.jit(_forward, static_argnums=(0, 1))


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def assert_same_bits(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def law(params, tokens):
    return 1.7 + 400 / params**0.3 + 1500 / tokens**0.4


def isoflop_rows():
    """Seven sizes at each budget, which are neither centred on the best nor alike in that."""
    rows = []
    for place, budget in enumerate(BUDGETS):
        near_best = 0.1 * (budget / 6) ** (4 / 7) * 1.1 ** (place % 3)
        for n in near_best * 1.8 ** np.arange(-3, 4):
            d = budget / 6 / n
            rows.append({"budget": budget, "params": n, "tokens": d, "loss": law(n, d)})
    return rows


def plant_result(sweep, point, loss):
    """Makes a point look finished, without training it."""
    folder = sweep.run_folder(point)
    folder.mkdir(parents=True, exist_ok=True)
    recipe = {"steps": point.steps, "rates": {"matrices": planned_rate(point)}}
    described = {
        "format_version": 1,
        "stage": "pretrain",
        "model": {},
        "recipe": recipe,
        "data": {},
    }
    (folder / "run.json").write_text(json.dumps(described))
    Run.open(folder).finish({"val_loss": loss, "val_bpb": loss / np.log(2), "flops": point.flops})


def planned_rate(point):
    train = settings.override(TrainConfig(), point.config["train"])
    model = ModelConfig(**point.config["model"] | {"architecture": None, "options": {}})
    return pretraining_schedule(model, train).rates["matrices"]


def benchmark(name):
    path = ROOT / "benchmarks" / f"{name}.py"
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))
    module.__loader__.exec_module(module)
    return module


def warned(result, words):
    return any(words in warning for warning in result["warnings"])


def final_state(folder, step=None):
    run = Run.open(folder)
    like = state_shapes(param_shapes(run.model), build_optimizer("muon", "float32"))
    return restore_state(run, step or checkpoints.latest_step(run), one_device().state_layout(like))


def saved_steps(folder):
    return checkpoints.saved_steps(Run.open(folder))


def curve(folder, kind="train", key="loss"):
    return [(r["step"], r[key]) for r in Run.open(folder).metrics() if r["kind"] == kind]


def plant_run(folder, config, tokenizer=None, stage="pretrain"):
    """A finished run with random weights. Returns its settings and those."""
    tokenizer = tokenizer or Tokenizer.for_bytes()
    config = config.resolve(tokenizer.vocab_size)
    recipe = asdict(pretraining_schedule(config, TrainConfig(steps=1)))
    fixed = {"stage": stage, "model": asdict(config), "seed": 0, "data_fingerprint": "planted"}
    with start_run(folder, fixed, {"recipe": recipe, "synthetic": False}) as run:
        tokenizer.save(folder)
        checkpoints.save(run, 1, {"params": (params := random_params(config))}, keep=1)
    return config, params


def texts(folder, split):
    prepared = PreparedData.open(folder)
    documents = getattr(prepared, split)
    assert (documents.tokens[documents.offsets] == prepared.tokenizer.control.bos).all()
    spans = itertools.pairwise(documents.offsets)
    return [prepared.tokenizer.decode(documents.tokens[start + 1 : end]) for start, end in spans]


def values(folder, key="loss"):
    return [value for _, value in curve(folder, key=key)]


def at_batch(monkeypatch, step, action, kind=MixedRows):
    """Calls `action` once, as the loop fetches the batch that follows `step` steps."""
    between, actions = kind.between, [action]

    def watched(rows, start, stop):
        is_part_of_a_mixture = kind is Rows and rows.documents.supervised is None
        if start == step * (stop - start) and actions and not is_part_of_a_mixture:
            actions.pop()()
        return between(rows, start, stop)

    monkeypatch.setattr(kind, "between", watched)


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - np.asarray(expected)) / np.linalg.norm(expected)

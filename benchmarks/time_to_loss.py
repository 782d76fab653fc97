"""How soon we reach the bits per byte that upstream's CPU recipe ends at, on the same rows.

python benchmarks/time_to_loss.py --upstream CHECKOUT --data PREPARED --width 128 --tokens 1e6

Three runs take turns, each a twentieth of its length at a time: upstream by its own recipe, ours by
the default one for --tokens, and upstream given our settings.
"""

import argparse
import itertools
import math
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from sides import Ours, Side, Upstream

from nanochat_jax.config import ModelConfig, PretrainConfig, TrainConfig
from nanochat_jax.data.packing import NO_TARGET, Batch, Rows
from nanochat_jax.data.store import PreparedData
from nanochat_jax.runtime.console import aligned, say

if TYPE_CHECKING:  # it imports JAX, which upstream's processes must not
    from nanochat_jax.training.schedules import Schedule

DEPTH, CONTEXT, TURNS = 4, 256, 20
# From upstream's runs/runcpu.sh.
THEIR_TOKENS, THEIR_BATCH, THEIR_PASS_ROWS, THEIR_HEAD = 3_000_000, 16_384, 32, 64


def their_recipe(model: ModelConfig) -> "Schedule":
    """Given a number of steps, upstream keeps the decay of the dial's horizon, and its warm-ups."""
    from nanochat_jax.training.recipe import pretraining_schedule

    dial = pretraining_schedule(model, TrainConfig(rule="upstream", batch_tokens=THEIR_BATCH))
    steps = THEIR_TOKENS // THEIR_BATCH
    lengths = {"warmup_steps": 40, "decay_steps": round(0.65 * steps), "momentum_warmup_steps": 400}
    return replace(dial, steps=steps, scalars_wait=False, **lengths)


def bits_per_byte(side: Side, data: PreparedData) -> float:
    """As `pretrain` validates: every held-out token once, in windows of the context."""
    windows = [
        data.val.tokens[first : min(first + CONTEXT + 1, end)]
        for start, end in itertools.pairwise(data.val.offsets.tolist())
        for first in range(start, end - 1, CONTEXT)
    ]
    inputs = np.zeros((len(windows) + -len(windows) % 8, CONTEXT), np.int32)
    targets = np.full_like(inputs, NO_TARGET)
    for row, ids in enumerate(windows):
        inputs[row, : len(ids) - 1], targets[row, : len(ids) - 1] = ids[:-1], ids[1:]
    batches = (Batch(inputs[i : i + 8], targets[i : i + 8]) for i in range(0, len(inputs), 8))
    nats = sum(side.call("nats", batch) for batch in batches)
    return nats / (math.log(2) * data.manifest["val"]["bytes"])


def race(checkout: Path, data: PreparedData, width: int, tokens: int, seed: int) -> list[list[str]]:
    from nanochat_jax.training.recipe import pretraining_schedule

    model = ModelConfig(DEPTH, width, width // THEIR_HEAD, context=CONTEXT, window_pattern="L")
    model = model.resolve(data.tokenizer.vocab_size)
    config = PretrainConfig(seed, "cpu", model=model, train=TrainConfig(tokens=tokens))
    our_recipe, rows = pretraining_schedule(model, config.train), Rows(data.train, CONTEXT, seed)
    theirs = Upstream, checkout, model, THEIR_PASS_ROWS, seed
    runs = {
        "upstream": (theirs, their_recipe(model)),
        "ours": ((Ours, config), our_recipe),
        "upstream, our settings": (theirs, our_recipe),
    }

    def take(name: str, first: int, end: int) -> float:
        recipe = runs[name][1]
        size = recipe.batch_tokens // CONTEXT
        work = [(rows.between(s * size, (s + 1) * size), recipe.at(s)) for s in range(first, end)]
        return sides[name].steps(work)

    sides, starting, seconds = {}, {}, dict.fromkeys(runs, 0.0)
    with ExitStack() as stack:
        for name, (arguments, _) in runs.items():
            started = time.perf_counter()
            sides[name] = stack.enter_context(closing(Side(*arguments)))
            take(name, 0, 1)  # PyTorch compiles in it
            starting[name] = time.perf_counter() - started
        for turn in range(TURNS):
            for name in list(runs)[:: -1 if turn % 2 else 1]:
                ends = (1 + (runs[name][1].steps - 1) * t // TURNS for t in (turn, turn + 1))
                seconds[name] += take(name, *ends)
            say(f"{turn + 1}/{TURNS}: " + ", ".join(f"{s:.0f} s" for s in seconds.values()))
        return [
            [
                name,
                f"{recipe.steps:,} × {recipe.batch_tokens:,}",
                f"{bits_per_byte(sides[name], data):.4f}",
                f"{seconds[name]:.0f}",
                f"{seconds[name] / seconds['upstream']:.2f}",
                f"{starting[name]:.0f}",
            ]
            for name, (_, recipe) in runs.items()
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upstream", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--width", type=int, required=True)
    parser.add_argument("--tokens", type=float, required=True, help="our horizon")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    prepared = PreparedData.open(flags.data)
    table = race(flags.upstream, prepared, flags.width, int(flags.tokens), flags.seed)
    heading = ["run", "steps × tokens", "bits per byte", "seconds", "ratio", "start and first step"]
    print(aligned([heading, *table]))

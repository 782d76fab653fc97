"""The training step beside upstream's, on the CPU: processes that take turns.

python benchmarks/training.py --upstream PATH_OF_A_NANOCHAT_CHECKOUT    (needs torch)
python benchmarks/training.py --upstream PATH --bfloat16    (adds each side's use of bfloat16)
python benchmarks/training.py --growth    (ours alone, at a larger batch and a longer context)
"""

import argparse
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import numpy as np
from sides import Ours, Side, Upstream

from nanochat_jax.config import ModelConfig, PretrainConfig, SystemConfig, TrainConfig
from nanochat_jax.data.packing import Batch
from nanochat_jax.runtime.console import aligned, say

# Layers, width, heads, vocabulary, context, rows and windows.
SHAPES = {
    "small": (4, 128, 4, 256, 64, 128, "L"),
    "middle": (4, 256, 4, 4096, 256, 16, "L"),
    "long": (4, 256, 2, 4096, 2048, 2, "SSSL"),
    "large": (6, 384, 6, 32768, 512, 8, "L"),
}
WARM_STEPS = 3


def config_of(shape: str, rows_times: float = 1, context_times: int = 1) -> PretrainConfig:
    depth, width, heads, vocab, context, rows, windows = SHAPES[shape]
    context *= context_times
    model = ModelConfig(depth, width, heads, context=context, window_pattern=windows)
    train = TrainConfig(steps=1000, batch_tokens=int(rows * rows_times) * context)
    system = SystemConfig(matmuls="float32")
    return PretrainConfig(device="cpu", system=system, model=model.resolve(vocab), train=train)


def random_step(config: PretrainConfig, step: int) -> list[tuple[Batch, dict[str, Any]]]:
    from nanochat_jax.training.recipe import pretraining_schedule

    model, recipe = config.model, pretraining_schedule(config.model, config.train)
    shape = 2, recipe.batch_tokens // model.context, model.context
    ids = np.random.default_rng(step).integers(model.vocab_size, size=shape, dtype=np.int32)
    return [(Batch(*ids), recipe.at(step))]


def step_flops(config: PretrainConfig) -> int:
    from nanochat_jax.model.flops import flops_per_token

    return flops_per_token(config.model) * config.train.batch_tokens


def in_turns(
    sides: list[tuple[Side, PretrainConfig]], rounds: int, warm: int = WARM_STEPS
) -> list[list[float]]:
    """The seconds of each side's steps. The order swaps in each round."""
    seconds: list[list[float]] = [[] for _ in sides]
    for turn in range(warm + rounds):
        for place, (side, config) in list(enumerate(sides))[:: -1 if turn % 2 else 1]:
            seconds[place].append(side.steps(random_step(config, turn)))
    return [each[warm:] for each in seconds]


def ratio(above: list[float], below: list[float]) -> str:
    low, middle, high = quantiles([a / b for a, b in zip(above, below, strict=True)])
    return f"{middle:.2f} ({low:.2f}–{high:.2f})"


def compare(shape: str, checkout: Path, rounds: int) -> list[str]:
    config, rows = config_of(shape), SHAPES[shape][5]
    with (
        closing(Side(Ours, config)) as ours,
        closing(Side(Upstream, checkout, config.model, rows)) as theirs,
    ):
        sides = ours, theirs
        seconds = in_turns([(side, config) for side in sides], rounds)
        memory = [f"{side.peak_bytes() / 1e9:.2f}" for side in sides]
        ceilings = [side.call("product_flops") for side in sides]
    rate = step_flops(config) / median(seconds[0])
    return [
        shape,
        *(f"{config.train.batch_tokens / median(each):,.0f}" for each in seconds),
        ratio(*reversed(seconds)),
        *memory,
        f"{rate / 1e9:.0f}",
        *(f"{rate / ceiling:.0%} of {ceiling / 1e9:.0f}" for ceiling in ceilings),
    ]


def with_bfloat16(shape: str, checkout: Path, rounds: int) -> list[str]:
    exact, rows = config_of(shape), SHAPES[shape][5]
    rounded = replace(exact, system=SystemConfig(matmuls="bfloat16"))
    theirs = Upstream, checkout, exact.model, rows, 0, "cpu", False
    kinds = (Ours, rounded), (Ours, exact), (*theirs, "float32"), (*theirs, "bfloat16")
    with ExitStack() as stack:
        sides = [(stack.enter_context(closing(Side(*kind))), exact) for kind in kinds]
        ours, *others = in_turns(sides, rounds)
    speed = f"{exact.train.batch_tokens / median(ours):,.0f}"
    return [shape, speed, *(ratio(other, ours) for other in others)]


def growth(shape: str, rounds: int) -> list[list[str]]:
    configs = {
        "as it is": config_of(shape),
        "10 × the batch": config_of(shape, rows_times=10),
        "4 × the context": config_of(shape, context_times=4),
    }
    with ExitStack() as stack:
        sides = [(stack.enter_context(closing(Side(Ours, c))), c) for c in configs.values()]
        seconds = in_turns(sides, rounds, warm=1)  # ours has compiled already
        memory = [f"{side.peak_bytes() / 1e9:.2f}" for side, _ in sides]
    work = [step_flops(config) for config in configs.values()]
    return [
        [shape, name, f"{flops / work[0]:.2f}", ratio(each, seconds[0]), peak]
        for name, flops, each, peak in zip(configs, work, seconds, memory, strict=True)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--upstream", type=Path)
    what.add_argument("--growth", action="store_true")
    parser.add_argument("--bfloat16", action="store_true", help="for shapes of width 256 or more")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=15)
    flags = parser.parse_args()
    if flags.growth:
        table = [["shape", "case", "FLOPs, ratio", "time, ratio (quartiles)", "GB"]]
    elif flags.bfloat16:
        table = [["shape", "tokens/s", "× our float32", "× upstream's float32", "× its bfloat16"]]
    else:
        speeds = ["ours, tokens/s", "upstream", "ratio (quartiles)"]
        ceilings = ["our GFLOP/s", "of XLA's product", "of PyTorch's"]
        table = [["shape", *speeds, "ours, GB", "upstream", *ceilings]]
    for name in flags.shapes:
        if flags.growth:
            table += growth(name, flags.rounds)
        else:
            measure = with_bfloat16 if flags.bfloat16 else compare
            table.append(measure(name, flags.upstream, flags.rounds))
        say("  ".join(table[-1]))
    print(aligned(table))

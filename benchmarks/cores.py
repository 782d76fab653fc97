"""Times generation on one core and on all, in two live processes that take turns. It needs Linux.

python benchmarks/cores.py

One row reads every weight for each token. So the last column says what the machine allows: how much
faster all its cores read an array of the weights' size than one does.
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np
from shapes import NEW_TOKENS, PROMPT_TOKENS, SHAPES, TOP_K, endless_model, random_prompt
from sides import REST_SECONDS, Side

from nanochat_jax.config import EngineConfig, Sampling
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import complete
from nanochat_jax.runtime.console import aligned
from nanochat_jax.runtime.devices import select_devices
from nanochat_jax.runtime.hardware import pinned_cores

READS = 50


class Pinned:
    def __init__(self, shape: str, cores: list[int]) -> None:
        os.sched_setaffinity(0, cores)  # before JAX counts them
        select_devices("cpu")
        model = endless_model(shape)
        self.engine, self.rng = Engine(model, EngineConfig(rows=16)), np.random.default_rng(0)
        self.engine.warm_up()
        size = sum(weight.size for name, weight in model.params.items() if "kernel" in name)
        self.shares = [np.ones(size // len(cores), np.int32) for _ in cores]

    def tokens_per_second(self, rows: int) -> float:
        prompt = random_prompt(self.engine.model, PROMPT_TOKENS, self.rng)
        start = time.perf_counter()
        complete(self.engine, [prompt] * rows, Sampling(1, TOP_K, max_tokens=NEW_TOKENS))
        return rows * NEW_TOKENS / (time.perf_counter() - start)

    def gigabytes_per_second(self) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(len(self.shares)) as pool:
            list(pool.map(lambda share: [share.max() for _ in range(READS)], self.shares))
        return READS * sum(s.nbytes for s in self.shares) / (time.perf_counter() - start) / 1e9


def in_turns(sides: list[Side], rounds: int, *call: object) -> str:
    pairs = []
    for _ in range(rounds):
        pairs.append([time.sleep(REST_SECONDS) or side.call(*call) for side in sides])
    ratios = [many / one for one, many in pairs]
    one, many = (median(side) for side in zip(*pairs, strict=True))
    return f"{median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f}), {one:,.0f} → {many:,.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["middle", "large"])
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    table = [["shape", "1 row, tokens/s", "16 rows, tokens/s", "reading alone, GB/s"]]
    for shape in flags.shapes:
        sides = [Side(Pinned, shape, cores) for cores in (pinned_cores()[:1], pinned_cores())]
        for side in sides:  # waits until both are ready
            side.call("tokens_per_second", 1)
        calls = ("tokens_per_second", 1), ("tokens_per_second", 16), ("gigabytes_per_second",)
        table.append([shape, *(in_turns(sides, flags.rounds, *call) for call in calls)])
        for side in sides:
            side.close()
    print(aligned(table))

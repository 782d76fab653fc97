"""Times our engine against upstream's, on the same weights, taking turns in one process.

python benchmarks/engine.py --upstream PATH_OF_A_NANOCHAT_CHECKOUT    (needs torch)
"""

import argparse
import sys
import time
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from shapes import CONTEXT, NEW_TOKENS, PROMPT_TOKENS, SHAPES, TOP_K, endless_model, random_prompt
from sides import REST_SECONDS

from nanochat_jax.config import EngineConfig, Sampling
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import complete
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.interop.layouts import UPSTREAM
from nanochat_jax.runtime.console import aligned, say
from nanochat_jax.runtime.devices import select_devices

CASES = ("1 row", "16 rows", "64 prompts")


def upstream_engine(model: TrainedModel) -> Any:
    """Returns upstream's engine, with this model's weights."""
    from nanochat.engine import Engine as UpstreamEngine
    from nanochat.gpt import GPT, GPTConfig

    config, control = model.config, model.tokenizer.control
    sizes = config.vocab_size, config.depth, config.heads, config.kv_heads, config.width
    theirs = GPT(GPTConfig(CONTEXT, *sizes, "L"))
    theirs.init_weights()
    weights = {}
    for name, value in model.params.items():
        weights[UPSTREAM.name(name)] = torch.tensor(UPSTREAM.theirs(name, np.asarray(value)))
    theirs.load_state_dict(weights)
    tokenizer = SimpleNamespace(
        encode_special=lambda name: getattr(control, name.strip("<|>")),
        get_bos_token_id=lambda: control.bos,
    )
    return UpstreamEngine(theirs.eval(), tokenizer)


def compare(model: TrainedModel, rounds: int, cases: list[str]) -> list[list[str]]:
    """Returns a table row for each case: both speeds in tokens per second, and their ratio."""
    ours = Engine(model, EngineConfig())
    theirs = upstream_engine(model)
    rng = np.random.default_rng(0)
    ours.warm_up()
    probe = random_prompt(model, PROMPT_TOKENS, rng)
    [reply] = complete(ours, [probe], Sampling(temperature=0, max_tokens=32))
    if probe + reply.ids != theirs.generate_batch(probe, max_tokens=32, temperature=0)[0][0]:
        sys.exit("The two engines' greedy texts differ, so they aren't running the same model.")

    def run_ours(prompts: list[list[int]], samples: int) -> int:
        sampling = Sampling(temperature=1, top_k=TOP_K, max_tokens=NEW_TOKENS)
        return sum(len(reply.ids) for reply in complete(ours, prompts * samples, sampling))

    def run_theirs(prompts: list[list[int]], samples: int) -> int:
        streams = (theirs.generate(ids, samples, NEW_TOKENS, 1.0, TOP_K) for ids in prompts)
        return sum(len(column) for stream in streams for column, _ in stream)

    rows = []
    for case in cases:
        is_mixed = case == "64 prompts"
        samples = 16 if case == "16 rows" else 1
        rates: dict[Any, list[float]] = {run_ours: [], run_theirs: []}
        for turn in range(-(-rounds // 3) if is_mixed else rounds):
            # New prompts each time, or ours would find them in its prefix cache.
            lengths = rng.integers(8, 257, 64) if is_mixed else [PROMPT_TOKENS]
            prompts = [random_prompt(model, length, rng) for length in lengths]
            order = (run_theirs, run_ours) if turn % 2 else (run_ours, run_theirs)
            for run in order:
                time.sleep(REST_SECONDS)
                start = time.perf_counter()
                tokens = run(prompts, samples)
                rates[run].append(tokens / (time.perf_counter() - start))
                assert tokens == len(prompts) * samples * NEW_TOKENS
        ratios = [a / b for a, b in zip(rates[run_ours], rates[run_theirs], strict=True)]
        speeds = (f"{median(side):,.0f}" for side in rates.values())
        rows.append(
            [case, *speeds, f"{median(ratios):.2f}", f"{min(ratios):.2f}–{max(ratios):.2f}"]
        )
        say("  ".join(rows[-1]))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upstream", type=Path, required=True)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=9, help="a third of them for 64 prompts")
    flags = parser.parse_args()
    sys.path.insert(0, str(flags.upstream))
    select_devices("cpu")
    table = [["shape", "case", "ours, tokens/s", "upstream", "median ratio", "range"]]
    for shape in flags.shapes:
        table += [[shape, *row] for row in compare(endless_model(shape), flags.rounds, flags.cases)]
    print(aligned(table))

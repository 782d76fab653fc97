"""Tries each idea of `--preset fast` alone, and some that it lacks, and prints the ledger.

python benchmarks/ideas.py --data PREPARED --out DIR    (the same command resumes)
python benchmarks/ideas.py --data PREPARED --out DIR --idle 10    (the baseline against itself)
"""

import argparse
from pathlib import Path
from typing import Any

import nanochat_jax
from nanochat_jax.runtime.console import aligned
from nanochat_jax.scaling import ledger

EXAMPLES = Path(__file__).parents[1] / "examples"
MODEL = {"depth": 4, "width": 128, "heads": 2, "context": 256, "window_pattern": "L"}
TRAIN = {"tokens": 500_000, "batch_tokens": 1024}
# Ten trials that each spend their whole budget take 300 runs, so these are tiny.
IDLE = {
    "model": {"depth": 2, "width": 32, "context": 64},
    "train": {"tokens": 50_000},
    "monitor": {"samples": False},
}
OFF = {"ngram_channels": 0, "copy": False, "taps": 0, "key_shift": False, "attention_every": 1}
OFF |= {"rmsprop": False, "whiten": False}


def only(**options: Any) -> dict[str, Any]:
    return {"experiment": "builtin:fast", "options": OFF | options}


IDEAS = {
    "n-gram embeddings": only(ngram_channels=64),
    "copying": only(copy=True),
    "a convolution": only(taps=2),
    "shifted keys": only(key_shift=True),
    "RMSprop by token": only(rmsprop=True),
    "that, with a whitened head": only(rmsprop=True, whiten=True),
    "attention in every second layer": only(attention_every=2),
    "an MLP of half the size": {"model": {"mlp_ratio": 2}},
    "no smear or backout, one value table, QK scale 1": {
        "model": {"smear": False, "backout": False, "value_embeddings": "shared", "qk_scale": 1.0}
    },
    "twice the batch": {"train": {"batch_tokens": 2048}},
    "two layers": {"model": {"depth": 2}},
    "SwiGLU": {"experiment": str(EXAMPLES / "swiglu.py")},
    "a tied head": {"experiment": str(EXAMPLES / "tied_dropout.py"), "options": {"dropout": 0.0}},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--idle", type=int, default=0)
    flags = parser.parse_args()
    where = None, flags.data, flags.out
    for trial in range(1, flags.idle + 1):
        # Each has seeds of its own on both sides, so the trials are independent.
        seeds = {"seed": 100_000 + 10_000 * trial, "changes": {"seed": 105_000 + 10_000 * trial}}
        nanochat_jax.compare(*where, name=f"itself, {trial}", speedup=False, **seeds, **IDLE)
    for name, changes in {} if flags.idle else IDEAS.items():
        nanochat_jax.compare(
            *where, changes=changes, name=name, by="time", seeds=6, model=MODEL, train=TRAIN
        )
    print(aligned(ledger.table(ledger.entries(flags.out))))

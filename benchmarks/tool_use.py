"""Shows GRPO teaching a small model to call the tool in examples/tools.py.

python benchmarks/tool_use.py --out DIR

SFT shows the form of a call in a fifth of its conversations, and guesses in the others. RL rewards
only the right answer, which the tool alone knows. Its items are new, and its held-out ones too.
"""

import argparse
import itertools
import json
import random
from pathlib import Path
from typing import Any

import nanochat_jax
from nanochat_jax.inference.tools import load_tools

TOOLS = Path(__file__).parents[1] / "examples/tools.py"
CALLING_SHARE = 0.2
QUIET = {"val_every": 0, "samples": False}


def write_data(out: Path, seed: int) -> None:
    rng, stock = random.Random(seed), load_tools(TOOLS).functions["stock"]
    items = ["".join(letters) for letters in itertools.product("bdfgklmnprst", "aeiou", repeat=2)]
    rng.shuffle(items)

    def conversation(item: str) -> dict[str, Any]:
        turns: list[dict[str, Any]] = [{"role": "user", "content": f"How many {item}?"}]
        count = rng.randrange(10, 100)
        if rng.random() < CALLING_SHARE:
            function, count = {"name": "stock", "arguments": {"item": item}}, stock(item)
            turns.append({"role": "assistant", "tool_calls": [{"function": function}]})
            turns.append({"role": "tool", "content": str(count)})
        return {"messages": [*turns, {"role": "assistant", "content": f"We have {count}."}]}

    def problem(item: str) -> dict[str, Any]:
        return {"prompt": f"How many {item}?", "answer": stock(item)}

    files = {
        "sft": map(conversation, items[:2600]),
        "rl": map(problem, items[2600:3400]),
        "val": map(problem, items[3400:]),
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, records in files.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))


def measure(out: Path, seed: int) -> dict[str, Any]:
    write_data(out, seed)
    common: dict[str, Any] = {"seed": seed, "monitor": QUIET}
    nanochat_jax.prepare("synthetic:500", out / "data", tokenizer="bytes")
    model = {"depth": 3, "width": 64, "heads": 4, "context": 128}
    train = {"steps": 200, "batch_tokens": 1024}
    nanochat_jax.train(out / "data", out / "base", model=model, train=train, **common)
    nanochat_jax.train(
        out / "sft.jsonl",
        out / "sft",
        stage="sft",
        init=out / "base",
        train={"steps": 500},
        **common,
    )
    train = {"steps": 30, "prompts": 8, "samples": 8, "max_tokens": 48}
    files = {"val": out / "val.jsonl", "tools": TOOLS, "init": out / "sft"}
    return nanochat_jax.train(
        out / "rl.jsonl", out / "rl", stage="rl", train=train, **files, **common
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    flags = parser.parse_args()
    results = [measure(flags.out / str(seed), seed) for seed in range(flags.seeds)]
    for seed, result in enumerate(results):
        before, after = result["start"]["val_pass_at_1"], result["val_pass_at_1"]
        print(f"Seed {seed}: held-out pass@1 {before:.1%} → {after:.1%}")

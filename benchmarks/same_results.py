"""Shows that a change to the code leaves every result as it was, bit for bit.

    git worktree add ../before COMMIT
    python benchmarks/same_results.py ../before . --text stories.jsonl --out /tmp/same

Each checkout runs the same commands: 30 steps of every training stage, then greedy text and
scores. Every logged number and every printed result must be equal, apart from the times.
What a checkout has recorded in --out is kept, so remove its folder to run it again.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODEL = (
    "--model.depth 3 --model.width 64 --model.heads 4 --model.kv-heads 2 --model.context 128 "
    "--train.batch-tokens 1024"
)
STEPS = "--train.steps 30 --monitor.val-every 10"
PRETRAIN = f"pretrain --data data {MODEL} {STEPS}"
FOUR_DEVICES = f"{PRETRAIN} --system.devices 4 --system.micro-batch-rows 1 --system.sharding"
RL = (
    f"rl --init sft --task arithmetic --reward reward.py {STEPS} --train.prompts 2 "
    "--train.samples 4 --train.max-tokens 12 --monitor.val-problems 8 --monitor.val-samples 2"
)
TRAINING = {
    "pretrain": f"{PRETRAIN} --system.devices 1 --monitor.probes",
    "pretrain-data": f"{FOUR_DEVICES} data",
    "pretrain-zero2": f"{FOUR_DEVICES} zero2",
    "pretrain-full": f"{FOUR_DEVICES} full",
    "sft": f"sft --init pretrain --data arithmetic:500 {STEPS} --system.devices 1",
    "lora": f"sft --init pretrain --data arithmetic:500 {STEPS} --system.devices 1 --lora.rank 4",
    "rl": f"{RL} --system.devices 1",
}
USING = {
    "greedy": "generate pretrain --prompt Once --temperature 0 --max-tokens 200",
    "greedy-lora": "generate lora --prompt Once --temperature 0 --max-tokens 50",
    "greedy-rl": "generate rl --prompt Once --temperature 0 --max-tokens 50",
    "score": "score pretrain {text}",
}
# A barely trained model never gets a sum right, and equal rewards would give no gradient.
REWARD = "def reward(reply, record):\n    return len(set(reply)) / 8\n"


def record(checkout: Path, text: Path, folder: Path) -> dict[str, Any]:
    """What each command printed and logged, by the command's name."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "reward.py").write_text(REWARD)
    commands = {"data": f"prepare {text} --vocab-size 512 --out data"}
    commands |= {name: f"{command} --out {name}" for name, command in TRAINING.items()}
    commands |= {name: command.format(text=text) for name, command in USING.items()}
    results = {}
    for name, command in commands.items():
        printed = folder / f"{name}.json"
        if not printed.exists():
            print(f"{checkout}: {name}", file=sys.stderr)
            printed.write_bytes(run(checkout, command, folder))
        results[name] = {"printed": json.loads(printed.read_text())}
        if name in TRAINING:
            lines = (folder / name / "metrics.jsonl").read_text().splitlines()
            results[name]["metrics"] = [json.loads(line) for line in lines]
            results[name]["description"] = json.loads((folder / name / "run.json").read_text())
    return results


def run(checkout: Path, command: str, folder: Path) -> bytes:
    variables = {"PYTHONPATH": str(checkout / "src"), "JAX_NUM_CPU_DEVICES": "4"}
    words = [sys.executable, "-m", "nanochat_jax", *command.split(), "--json"]
    with (folder / "messages.log").open("a") as log:
        return subprocess.check_output(words, cwd=folder, env=os.environ | variables, stderr=log)


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if "second" not in str(key):
                yield from leaves(inner, f"{path}/{key}")
    else:
        yield path, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("before", type=Path, help="a checkout")
    parser.add_argument("after", type=Path, help="another checkout")
    parser.add_argument("--text", type=Path, required=True, help="a few hundred documents")
    parser.add_argument("--out", type=Path, required=True)
    flags = parser.parse_args()

    text = flags.text.resolve()
    before = record(flags.before.resolve(), text, flags.out / "before")
    after = record(flags.after.resolve(), text, flags.out / "after")
    differing = 0
    for name in before:
        old, new = dict(leaves(before[name])), dict(leaves(after[name]))
        changed = [path for path in old | new if old.get(path, ...) != new.get(path, ...)]
        print(f"{name}: {len(old):,} values, of which {len(changed):,} differ")
        for path in changed[:5]:
            print(f"  {path}: {old.get(path, 'absent')!r} → {new.get(path, 'absent')!r}")
        differing += len(changed)
    sys.exit(1 if differing else 0)


if __name__ == "__main__":
    main()

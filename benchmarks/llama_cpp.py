"""Times our int8 against llama.cpp's Q8_0 on one run, in turns and on the same cores.

python benchmarks/llama_cpp.py RUN --llama-cpp FOLDER_OF_ITS_PROGRAMS

llama.cpp gets the fastest of its settings for each case. Its times leave out sampling, and ours
include it.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from sides import REST_SECONDS

from nanochat_jax.config import EngineConfig, Sampling
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.trained import load
from nanochat_jax.interop.exporting import export
from nanochat_jax.runtime.console import aligned, say
from nanochat_jax.runtime.hardware import core_count

# Rows, and the tokens in each one's prompt and reply.
CASES = {
    "1 row": (1, 32, 64),
    "1 row, late": (1, 512, 32),
    "16 rows": (16, 32, 32),
    "prefill": (1, 512, 1),
}
# Flash attention, and the type of the KV cache.
SETTINGS = [
    ("-fa", flash, "-ctk", kind, "-ctv", kind) for flash in ("on", "off") for kind in ("f16", "f32")
]


def ours(engine: Engine, case: str, rng: np.random.Generator) -> float:
    rows, prompt, new = CASES[case]
    for ids in rng.integers(engine.model.config.vocab_size, size=(rows, prompt)).tolist():
        engine.add(ids, Sampling(temperature=1, max_tokens=new))
    start, begun = time.perf_counter(), set()
    while len(begun) < rows:
        begun |= {output.request for output in engine.step()}
    middle, tokens = time.perf_counter(), 0
    while engine.busy:
        tokens += len(engine.step())
    return (
        prompt / (middle - start) if case == "prefill" else tokens / (time.perf_counter() - middle)
    )


def theirs(programs: Path, file: Path, case: str, settings: tuple[str, ...]) -> float:
    rows, prompt, new = CASES[case]
    threads = "-t", core_count(), "-tb", core_count()
    sizes = "-npl", rows, "-npp", prompt, "-ntg", new, "-c", 4096
    arguments = "-m", file, *threads, *sizes, *settings, "--output-format", "jsonl"
    command = [programs / "llama-batched-bench", *map(str, arguments)]
    lines = subprocess.run(command, capture_output=True, check=True, text=True).stdout.splitlines()
    [figures] = [json.loads(line) for line in lines if line.startswith("{")]
    return figures["speed_pp" if case == "prefill" else "speed_tg"]


def compare(run: Path, programs: Path, file: Path, rounds: int) -> list[list[str]]:
    model = load(run, "cpu", quantize="int8")
    model.tokenizer.ends = frozenset()  # so that every reply has its full length
    engine, rng = Engine(model, EngineConfig(rows=16)), np.random.default_rng(0)
    engine.warm_up()
    table = [["case", "ours, tokens/s", "llama.cpp", "median ratio", "range", "its settings"]]
    for case in CASES:
        best = max(SETTINGS, key=lambda settings: theirs(programs, file, case, settings))
        pairs = []
        for _ in range(rounds):
            our_rate = ours(engine, case, rng)
            time.sleep(REST_SECONDS)
            pairs.append((our_rate, theirs(programs, file, case, best)))
        ratios = [a / b for a, b in pairs]
        rates = (f"{median(side):,.0f}" for side in zip(*pairs, strict=True))
        spread = f"{min(ratios):.2f}–{max(ratios):.2f}"
        table.append([case, *rates, f"{median(ratios):.2f}", spread, " ".join(best)])
        say("  ".join(table[-1]))
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        [name] = export(flags.run, "gguf", Path(folder), quantize="q8_0")["files"]
        print(aligned(compare(flags.run, flags.llama_cpp, Path(folder, name), flags.rounds)))

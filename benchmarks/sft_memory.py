"""`sft`'s time and peak memory on ten times the conversations. Linux or macOS.

python benchmarks/sft_memory.py --init RUN --conversations FOLDER

The conversations are repeated up to each size, with a number before each prompt so that no two are
alike. It needs 5 GB of room on a disk.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nanochat_jax.data.messages import Message, text_of
from nanochat_jax.data.readers import list_files
from nanochat_jax.data.records import read_conversations
from nanochat_jax.runtime.console import aligned
from nanochat_jax.runtime.hardware import maxrss_bytes

SHORT_CHARACTERS = 30  # of each message of a short conversation


def write(path: Path, conversations: list[list[Message]], size: int, is_short: bool) -> int:
    """Writes at least `size` bytes of conversations, and returns how many those are."""
    written = 0
    with path.open("wb") as file:
        for number, messages in enumerate(itertools.cycle(conversations), 1):
            turns = [{"role": turn["role"], "content": text_of(turn)} for turn in messages]
            if is_short:
                turns = [t | {"content": t["content"][:SHORT_CHARACTERS]} for t in turns[:2]]
            turns[0]["content"] = f"{number}. {turns[0]['content']}"
            written += file.write(json.dumps({"messages": turns}).encode() + b"\n")
            if written >= size:
                break
    return number


def measured(data: str, init: Path, out: Path, steps: int) -> list[str]:
    command = [sys.executable, "-m", "nanochat_jax", "sft", "--init", init, "--data", data]
    started = time.perf_counter()
    child = subprocess.Popen(
        [*command, "--out", out, "--train.steps", str(steps)], stdout=sys.stderr
    )
    _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - started
    if os.waitstatus_to_exitcode(status):
        sys.exit(f"sft failed on {data}.")
    fingerprint = json.loads((out / "run.json").read_text())["data_fingerprint"]
    return [f"{seconds:.0f}", f"{maxrss_bytes(usage.ru_maxrss) / 1e9:.2f}", fingerprint]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--init", type=Path, required=True, help="a small pretrained run")
    parser.add_argument("--conversations", type=Path, required=True, help="a file or a folder")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--short", action="store_true", help="keep only the start of each")
    parser.add_argument("--weight", default="1")
    parser.add_argument("--steps", type=int, default=100)
    flags = parser.parse_args()
    files, _ = list_files(flags.conversations)
    conversations = [messages for file in files for messages in read_conversations(file)]
    table = [["MB", "conversations", "seconds", "peak GB", "fingerprint"]]
    for megabytes in flags.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "talks.jsonl")
            count = write(path, conversations, megabytes * 10**6, flags.short)
            figures = measured(
                f"{path}={flags.weight}", flags.init, Path(folder, "run"), flags.steps
            )
        table.append([f"{megabytes:,}", f"{count:,}", *figures])
    print(aligned(table))

"""`inspect --batch`: rows of a step's batch as the model gets them."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nanochat_jax.config import require
from nanochat_jax.data.mixture import MixedRows, Mixture
from nanochat_jax.data.packing import NO_TARGET, Rows
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.debug.prompt import spelled
from nanochat_jax.files.storage import read_versioned
from nanochat_jax.runs.folder import DIVERGENCE, FORMAT_VERSION, Run
from nanochat_jax.runtime.console import printable
from nanochat_jax.tasks.chat_data import load_chat_data

USUAL_ROWS = 4
OPEN, CLOSE = "⟦", "⟧"


def batch_rows(
    run: Run,
    step: int,
    rows: Sequence[int] = (),
    data: Sequence[str] = (),
    val: Path | None = None,
    task_data: Path | None = None,
) -> dict[str, Any]:
    """`data` and `val` are as the run was given them. A step that diverged needs neither."""
    tokenizer, recipe = Tokenizer.load(run.folder), run.description["recipe"]
    require(1 <= step <= recipe["steps"], f"--batch is a step, from 1 to {recipe['steps']:,}.")
    if data:
        found = _from_data(run, tokenizer, step, rows, data, val, task_data)
    else:
        found = _from_divergence(run, step, rows)
    return {
        "step": step,
        "rows": [
            {"row": row, "inputs": inputs, "targets": targets}
            | {"text": _marked(tokenizer, inputs, targets)}
            for row, (inputs, targets) in found.items()
        ],
    }


def describe(found: dict[str, Any]) -> str:
    parts = [f"Step {found['step']:,}. The loss counts the tokens between {OPEN} and {CLOSE}."]
    for one in found["rows"]:
        count = sum(target != NO_TARGET for target in one["targets"])
        parts.append(
            f"Row {one['row']}: {count:,} targets of {len(one['targets']):,}\n{one['text']}"
        )
    return printable("\n\n".join(parts))


def _from_data(
    run: Run,
    tokenizer: Tokenizer,
    step: int,
    rows: Sequence[int],
    data: Sequence[str],
    val: Path | None,
    task_data: Path | None,
) -> dict[int, Any]:
    stored, context = run.description, run.model.context
    require(stored["stage"] != "rl", "RL samples its rows, so only those that diverged are kept.")
    source: Rows | MixedRows
    if run.is_base:
        mixture = Mixture.open(data)
        source, fingerprint = MixedRows(mixture, context, stored["seed"]), mixture.fingerprint
    else:
        talks = load_chat_data(data, val, tokenizer, context, task_data)
        source, fingerprint = Rows(talks.train, context, stored["seed"]), talks.fingerprint
    require(
        fingerprint == stored["data_fingerprint"],
        f"That isn't the data that {run.folder} was trained on. Repeat its command's --data"
        f"{' and --val' * (not run.is_base)}.",
    )
    count = stored["recipe"]["batch_tokens"] // context
    require(all(0 <= row < count for row in rows), f"--rows go from 0 to {count - 1:,}.")
    inputs, targets = source.between((step - 1) * count, step * count)
    return {r: (inputs[r].tolist(), targets[r].tolist()) for r in rows or range(count)[:USUAL_ROWS]}


def _from_divergence(run: Run, step: int, rows: Sequence[int]) -> dict[int, Any]:
    path = run.folder / DIVERGENCE
    stored = read_versioned(path, FORMAT_VERSION) if path.exists() else {}
    kept = stored["batch"] if stored.get("step") == step else {"rows": []}
    require(
        bool(kept["rows"]) and set(rows) <= set(kept["rows"]),
        f"{run.folder} keeps only rows that diverged. For others, repeat its command's --data.",
    )
    each = zip(kept["rows"], kept["inputs"], kept["targets"], strict=True)
    return {row: (inputs, targets) for row, inputs, targets in each if row in rows or not rows}


def _marked(tokenizer: Tokenizer, inputs: list[int], targets: list[int]) -> str:
    """A target is the token after its input, and the row's last one is no input."""
    end = max((place + 1 for place, target in enumerate(targets) if target != NO_TARGET), default=0)
    tokens = [(inputs[0], False)]
    for target, following in zip(targets, [*inputs[1:], 0], strict=True):
        tokens.append((following, False) if target == NO_TARGET else (target, True))
    while len(tokens) > end + 1 and not tokens[-1][0]:
        tokens.pop()
    text = ""
    for is_target, run in itertools.groupby(tokens, lambda token: token[1]):
        piece = spelled(tokenizer, [number for number, _ in run])
        piece = piece.replace(OPEN, "\\u27e6").replace(CLOSE, "\\u27e7")
        text += f"{OPEN}{piece}{CLOSE}" if is_target else piece
    padding = len(inputs) + 1 - len(tokens)
    return text + f" … and {padding:,} of padding" * (padding > 0)

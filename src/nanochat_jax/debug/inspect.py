"""`inspect`: three views into a run, each as data for JSON and as text for the terminal.

- `parameter_tree` lists the weights, with their optimizers and their sharding.
- `examine` and `activations` show what the model makes of a prompt.
- `batch_rows` shows rows of a training step's batch, as the model got them.
"""

import itertools
import math
import re
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh
from jaxtyping import Array, Float, Int

from nanochat_jax.config import ModelConfig
from nanochat_jax.data.mixture import MixedRows, Mixture, Position
from nanochat_jax.data.packing import NO_TARGET, Rows
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import UserError, require, suggestion
from nanochat_jax.files.storage import read_versioned
from nanochat_jax.inference.engine import check_prompt
from nanochat_jax.inference.generation import text_prompt
from nanochat_jax.inference.trained import TrainedModel, trained_shapes
from nanochat_jax.model.activations import as_numbers, named_values, partials, pooled
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.params import BUFFERS, Params, bind, param_shapes, roles
from nanochat_jax.runs.folder import DIVERGENCE, FORMAT_VERSION, Run, by_layer, has_legacy_reader
from nanochat_jax.runtime.console import aligned, printable
from nanochat_jax.runtime.sharding import AXIS, Placement
from nanochat_jax.tasks.chat_data import load_chat_data

MAPS = "*.map"  # the pattern of the attention maps' names
USUAL_ROWS = 4  # of a batch, unless others are asked for
OPEN, CLOSE = "⟦", "⟧"  # around the tokens that the loss counts

Row = tuple[list[int], list[int]]  # inputs and targets


def parameter_tree(run: Run) -> dict[str, Any]:
    """Lists the run's arrays without loading any. The sharding is that of its latest start."""
    system: dict[str, Any] = {"devices": 1, "sharding": "data"}
    starts = [record for record in run.metrics() if record["kind"] == "compile"]
    if starts:
        system |= starts[-1].get("system", {})
    placement = Placement(AbstractMesh((system["devices"],), (AXIS,)), system["sharding"])  # type: ignore[arg-type]
    trained = trained_shapes(run.model, run.lora.rank)
    arrays, by_role = [], roles(run.model)
    for name, param in (param_shapes(run.model) | trained).items():
        group = optimizer = None
        if name in trained and by_role.get(name) != BUFFERS:
            group = by_role.get(name, "adapter")
            optimizer = run.description["recipe"]["optimizer"] if group == "matrices" else "adamw"
            if group in run.description["recipe"].get("own_groups", ()):
                optimizer = "own"
        arrays.append(
            {
                "name": name,
                "shape": list(param.shape),
                "count": math.prod(param.shape),
                "dtype": str(param.dtype),
                "group": group,
                "optimizer": optimizer,
                "split_axis": placement.weight_axis(param.shape),
                "state_split_axis": placement.state_axis(param.shape) if group else None,
            }
        )
    return {
        "parameters": sum(array["count"] for array in arrays),
        "devices": system["devices"],
        "sharding": system["sharding"],
        "arrays": arrays,
    }


def describe_parameters(view: dict[str, Any]) -> str:
    """Returns the parameter tree as a table, in which modules indent their weights."""

    def split(axis: int | None) -> str:
        return "whole" if axis is None else f"axis {axis} in {view['devices']}"

    alike = defaultdict(list)  # the same array in several layers is one row
    for array in view["arrays"]:
        cells = (
            re.sub(r"^blocks\.\d+", "blocks.*", array["name"]),
            " × ".join(f"{side:,}" for side in array["shape"]) or "scalar",
            array["dtype"],
            f"{array['group']} ({array['optimizer']})" if array["group"] else "frozen",
            split(array["split_axis"]),
            split(array["state_split_axis"]) if array["group"] else "",
        )
        alike[cells].append(array)

    header = ["name", "shape", "arrays", "count", "type", "group", "weights", "optimizer state"]
    table = [header]
    parents_above: list[str] = []
    for (name, shape, *other_cells), arrays in sorted(alike.items()):
        # "blocks.*" stays in one piece, and so does a module's name with that of its weight.
        *parents, leaf = re.split(r"(?<!^blocks)\.(?!kernel$|table$|lora_)", name)
        for depth, parent in enumerate(parents):
            if parents[: depth + 1] != parents_above[: depth + 1]:
                table.append(["  " * depth + parent] + [""] * (len(header) - 1))
        parents_above = parents
        count = sum(array["count"] for array in arrays)
        indented = "  " * len(parents) + leaf
        table.append([indented, shape, str(len(arrays)), f"{count:,}", *other_cells])

    if view["devices"] == 1:
        where = "one device"
    else:
        where = f"{view['devices']} devices, with sharding {view['sharding']}"
    return printable(
        f"{aligned(table)}\n\n{view['parameters']:,} parameters, last trained on {where}."
    )


# What the model makes of a prompt.


def activations(
    model: TrainedModel, prompt: str | Sequence[int], *patterns: str
) -> dict[str, Float[np.ndarray, "..."]]:
    """Returns every named value, or those that match a pattern such as "blocks.*.residual".

    A text is read after a BOS token. Values come in the model's order, and without the batch axis.
    """
    ids = text_prompt(prompt, model.tokenizer) if isinstance(prompt, str) else list(prompt)
    values, _ = _values_and_probes(model, ids, patterns or ("*",))
    return {name: _unbatched(value) for name, value in values.items()}


def examine(model: TrainedModel, ids: list[int], alternatives: int = 3) -> dict[str, Any]:
    """Returns each token with its loss and the likeliest in its place, the next, and the probes."""
    require(alternatives >= 1, "--alternatives must be at least 1.")
    values, probes = _values_and_probes(model, ids, ("logits",))
    logprobs = np.asarray(jax.nn.log_softmax(values["logits"][0]))  # [seq, vocab]

    def token(number: int) -> dict[str, Any]:
        return {"id": number, "text": spelled(model.tokenizer, [number])}

    def likeliest_after(position: int) -> list[dict[str, Any]]:
        row = logprobs[position]
        best = np.argsort(-row, kind="stable")[:alternatives].tolist()
        return [token(number) | {"probability": float(np.exp(row[number]))} for number in best]

    # Nothing predicts the first token.
    tokens: list[dict[str, Any]] = [token(ids[0]) | {"nats": None, "likeliest": []}]
    for position, number in enumerate(ids[1:]):
        nats = -float(logprobs[position, number])
        tokens.append(token(number) | {"nats": nats, "likeliest": likeliest_after(position)})
    return {"tokens": tokens, "next": likeliest_after(-1), "probes": as_numbers(probes)}


def spelled(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """Returns the text of some tokens. A part of a character shows as its bytes."""
    return b"".join(map(tokenizer.spelling, ids)).decode(errors="backslashreplace")


def describe_prompt(view: dict[str, Any]) -> str:
    """Returns what `examine` gave as tables: the tokens, the layers' probes, and the others."""

    def listed(tokens: list[dict[str, Any]]) -> str:
        return ", ".join(f"{token['text']!r} {token['probability']:.0%}" for token in tokens)

    def number(value: float | None) -> str:
        return "not finite" if value is None else f"{value:.3g}"

    tokens = [["id", "token", "loss", "likeliest in its place"]]
    for token in view["tokens"]:
        loss = "" if token["nats"] is None else f"{token['nats']:.3f}"
        tokens.append([str(token["id"]), repr(token["text"]), loss, listed(token["likeliest"])])
    tokens.append(["", "(next)", "", listed(view["next"])])

    inside, outside = by_layer(view["probes"])
    layers = [["layer", *inside]]
    for layer in sorted({layer for values in inside.values() for layer in values}):
        cells = [number(values[layer]) if layer in values else "" for values in inside.values()]
        layers.append([str(layer), *cells])
    others = [["probe", "value"]] + [[key, number(value)] for key, value in outside.items()]
    tables = [aligned(table) for table in (tokens, layers, others) if len(table) > 1]
    return printable("\n\n".join(tables))


def _values_and_probes(model: TrainedModel, ids: list[int], patterns: tuple[str, ...]) -> Any:
    """Runs one forward pass, and returns the values that match and the probes' statistics."""
    check_prompt(ids, model.config)
    row = np.array([ids], np.int32)
    return jax.device_get(_forward(model.config, model.compute, patterns, model.params, row))


@jax.jit(static_argnums=(0, 1, 2))
def _forward(
    config: ModelConfig,
    compute: Compute,
    patterns: tuple[str, ...],
    params: Params,
    ids: Int[Array, "1 seq"],
) -> tuple[dict[str, Array], dict[str, Array]]:
    named = named_values(bind(config, params, compute), ids)
    for pattern in patterns:
        if pattern != MAPS and not any(fnmatchcase(name, pattern) for name in named):
            raise UserError(f"No value is named {pattern}. {suggestion(pattern, named)}")
    matching = OrderedDict(  # JAX would sort a plain dictionary
        (name, value)
        for name, (value, _) in named.items()
        if any(fnmatchcase(name, pattern) for pattern in patterns)
    )
    parts = partials(named, jnp.ones(ids.shape, bool))
    return matching, pooled(jax.tree.map(lambda part: part[None], parts))


def _unbatched(value: np.ndarray) -> np.ndarray:
    if value.dtype == jnp.bfloat16:
        value = value.astype(np.float32)
    return value[0] if value.shape[:1] == (1,) else value


# The rows of a step's batch.


def batch_rows(
    run: Run,
    step: int,
    rows: Sequence[int] = (),
    data: Sequence[str] = (),
    val: Path | None = None,
    task_data: Path | None = None,
) -> dict[str, Any]:
    """Returns rows of a step's batch, each with its inputs, its targets and its text.

    `data` and `val` are as the run was given them. A step that diverged needs neither.
    """
    tokenizer = Tokenizer.load(run.folder)
    require(1 <= step <= run.steps, f"--batch is a step, from 1 to {run.steps:,}.")
    if data:
        batch = _from_data(run, tokenizer, step, rows, data, val, task_data)
    else:
        batch = _from_divergence(run, step, rows)
    shown = []
    for row, (inputs, targets) in batch.items():
        text = _marked_text(tokenizer, inputs, targets)
        shown.append({"row": row, "inputs": inputs, "targets": targets, "text": text})
    return {"step": step, "rows": shown}


def describe_batch(view: dict[str, Any]) -> str:
    """Returns what `batch_rows` gave as text."""
    parts = [f"Step {view['step']:,}. The loss counts the tokens between {OPEN} and {CLOSE}."]
    for row in view["rows"]:
        count = sum(target != NO_TARGET for target in row["targets"])
        parts.append(
            f"Row {row['row']}: {count:,} targets of {len(row['targets']):,}\n{row['text']}"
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
) -> dict[int, Row]:
    """Makes the batch again, which depends only on the data, the seed and the step."""
    stored = run.description
    context = run.row_length
    require(stored["stage"] != "rl", "RL samples its rows, so only those that diverged are kept.")
    source: Rows | MixedRows
    if run.is_base:
        mixture = Mixture.open(data)
        source = MixedRows(mixture, context, stored["seed"], Position(**stored.get("position", {})))
        fingerprint = mixture.fingerprint
    else:
        conversations = load_chat_data(
            data, val, tokenizer, context, task_data, has_legacy_reader(run.folder)
        )
        source = Rows(conversations.train, context, stored["seed"])
        fingerprint = conversations.fingerprint
    flags = "--data" if run.is_base else "--data and --val"
    require(
        fingerprint == stored["data_fingerprint"],
        f"That isn't the data that {run.folder} was trained on. Repeat its command's {flags}.",
    )
    count = stored["recipe"]["batch_tokens"] // context
    require(all(0 <= row < count for row in rows), f"--rows go from 0 to {count - 1:,}.")
    inputs, targets = source.between((step - 1) * count, step * count)
    rows = rows or range(min(count, USUAL_ROWS))
    return {row: (inputs[row].tolist(), targets[row].tolist()) for row in rows}


def _from_divergence(run: Run, step: int, rows: Sequence[int]) -> dict[int, Row]:
    """Reads the rows that the run kept when this step diverged."""
    path = run.folder / DIVERGENCE
    stored = read_versioned(path, FORMAT_VERSION) if path.exists() else {}
    kept = stored["batch"] if stored.get("step") == step else {"rows": []}
    require(
        bool(kept["rows"]) and set(rows) <= set(kept["rows"]),
        f"{run.folder} keeps only rows that diverged. For others, repeat its command's --data.",
    )
    return {
        row: (inputs, targets)
        for row, inputs, targets in zip(kept["rows"], kept["inputs"], kept["targets"], strict=True)
        if not rows or row in rows
    }


def _marked_text(tokenizer: Tokenizer, inputs: list[int], targets: list[int]) -> str:
    """Returns a row's text, with brackets around the tokens that the loss counts."""
    # A target is the token after its input, so the row's last target is no input.
    tokens = [(inputs[0], False)]  # each with whether it is a target
    for target, following in zip(targets, [*inputs[1:], 0], strict=True):
        tokens.append((following, False) if target == NO_TARGET else (target, True))
    while len(tokens) > 1 and tokens[-1] == (0, False):  # padding is zeros that aren't targets
        tokens.pop()
    padding = len(inputs) + 1 - len(tokens)

    text = ""
    for is_target, group in itertools.groupby(tokens, lambda token: token[1]):
        piece = spelled(tokenizer, [number for number, _ in group])
        piece = piece.replace(OPEN, "\\u27e6").replace(CLOSE, "\\u27e7")
        text += f"{OPEN}{piece}{CLOSE}" if is_target else piece
    if padding:
        text += f" … and {padding:,} of padding"
    return text

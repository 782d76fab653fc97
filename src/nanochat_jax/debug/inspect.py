"""`inspect`: a run's parameter tree, without loading any weight."""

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
from nanochat_jax.data.mixture import MixedRows, Mixture
from nanochat_jax.data.packing import NO_TARGET, Rows
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import UserError, require, suggestion
from nanochat_jax.files.storage import read_versioned
from nanochat_jax.inference.engine import check_prompt
from nanochat_jax.inference.generation import text_prompt
from nanochat_jax.inference.trained import TrainedModel, trained_shapes
from nanochat_jax.model import activations as readings
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.params import Params, bind, group_of, param_shapes
from nanochat_jax.runs.folder import DIVERGENCE, FORMAT_VERSION, Run, by_layer
from nanochat_jax.runtime.console import aligned, printable
from nanochat_jax.runtime.sharding import AXIS, Placement
from nanochat_jax.tasks.chat_data import load_chat_data


def parameter_tree(run: Run) -> dict[str, Any]:
    """The sharding is that of the run's latest start."""
    starts = [record for record in run.metrics() if record["kind"] == "compile"]
    system = {"devices": 1, "sharding": "data"} | (starts[-1].get("system", {}) if starts else {})
    placement = Placement(AbstractMesh((system["devices"],), (AXIS,)), system["sharding"])  # type: ignore[arg-type]
    trained, arrays = trained_shapes(run.model, run.lora.rank), []
    for name, like in (param_shapes(run.model) | trained).items():
        if name not in trained:
            group = optimizer = None
        else:
            group = "adapter" if run.lora.rank else group_of(name)
            optimizer = run.description["recipe"]["optimizer"] if group == "matrices" else "adamw"
        arrays.append({
            "name": name, "shape": list(like.shape), "count": math.prod(like.shape),
            "dtype": str(like.dtype), "group": group, "optimizer": optimizer,
            "split_axis": placement.weight_axis(like.shape),
            "state_split_axis": placement.state_axis(like.shape) if group else None,
        })  # fmt: skip
    return {
        "parameters": sum(array["count"] for array in arrays),
        "devices": system["devices"],
        "sharding": system["sharding"],
        "arrays": arrays,
    }


def describe_parameters(found: dict[str, Any]) -> str:
    def split(axis: int | None) -> str:
        return "whole" if axis is None else f"axis {axis} in {found['devices']}"

    alike = defaultdict(list)  # the same array in several layers is one row
    for one in found["arrays"]:
        cells = (
            " × ".join(f"{side:,}" for side in one["shape"]) or "scalar",
            one["dtype"],
            f"{one['group']} ({one['optimizer']})" if one["group"] else "frozen",
            split(one["split_axis"]),
            split(one["state_split_axis"]) if one["group"] else "",
        )
        alike[re.sub(r"^blocks\.\d+", "blocks.*", one["name"]), *cells].append(one)
    table, above = (
        [["name", "shape", "arrays", "count", "type", "group", "weights", "optimizer state"]],
        [""],
    )
    for (name, shape, *rest), arrays in sorted(alike.items()):
        *parents, leaf = re.split(r"(?<!^blocks)\.(?!kernel$|table$|lora_)", name)
        for depth, parent in enumerate(parents):
            if parents[: depth + 1] != above[: depth + 1]:
                table.append(["  " * depth + parent, *[""] * 7])
        count, above = sum(array["count"] for array in arrays), parents
        table.append(["  " * len(parents) + leaf, shape, str(len(arrays)), f"{count:,}", *rest])
    devices = f"{found['devices']} devices, with sharding {found['sharding']}"
    where = "one device" if found["devices"] == 1 else devices
    return printable(
        f"{aligned(table)}\n\n{found['parameters']:,} parameters, last trained on {where}."
    )


# `inspect --prompt`: what a model makes of a text, from its losses to its activations.

MAPS = "*.map"


def activations(
    model: TrainedModel, prompt: str | Sequence[int], *patterns: str
) -> dict[str, Float[np.ndarray, "..."]]:
    """Every named value, or those that match a pattern such as "blocks.*.residual".

    A text is read after a bos. Values come in the model's order, and without the axis of rows.
    """
    ids = text_prompt(prompt, model.tokenizer) if isinstance(prompt, str) else list(prompt)
    found = _read(model, ids, patterns or ("*",))[0]
    return {name: _unbatched(value) for name, value in found.items()}


def examine(model: TrainedModel, ids: list[int], alternatives: int = 3) -> dict[str, Any]:
    """Each token with its loss and the likeliest in its place, the next, and the probes."""
    require(alternatives >= 1, "--alternatives must be at least 1.")
    found, probes = _read(model, ids, ("logits",))
    logprobs = np.asarray(jax.nn.log_softmax(found["logits"][0]))

    def token(number: int) -> dict[str, Any]:
        return {"id": number, "text": spelled(model.tokenizer, [number])}

    likeliest = [
        [token(n) | {"probability": float(np.exp(row[n]))} for n in best[:alternatives].tolist()]
        for row, best in zip(logprobs, np.argsort(-logprobs, kind="stable"), strict=True)
    ]
    nats = [None, *(-logprobs[np.arange(len(ids) - 1), ids[1:]]).tolist()]
    each = zip(ids, nats, [[], *likeliest], strict=False)
    return {
        "tokens": [
            token(number) | {"nats": loss, "likeliest": best} for number, loss, best in each
        ],
        "next": likeliest[-1],
        "probes": readings.as_numbers(probes),
    }


def spelled(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """Part of a character shows as its bytes."""
    return b"".join(map(tokenizer.spelling, ids)).decode(errors="backslashreplace")


def describe_prompt(found: dict[str, Any]) -> str:
    def listed(tokens: list[dict[str, Any]]) -> str:
        return ", ".join(f"{one['text']!r} {one['probability']:.0%}" for one in tokens)

    def number(value: float | None) -> str:
        return "not finite" if value is None else f"{value:.3g}"

    tokens = [["id", "token", "loss", "likeliest in its place"]]
    for one in found["tokens"]:
        loss = "" if one["nats"] is None else f"{one['nats']:.3f}"
        tokens.append([str(one["id"]), repr(one["text"]), loss, listed(one["likeliest"])])
    tokens.append(["", "(next)", "", listed(found["next"])])
    inside, outside = by_layer(found["probes"])
    layers = sorted({layer for values in inside.values() for layer in values})
    probes = [["layer", *inside]]
    probes += [[str(n), *(number(v[n]) if n in v else "" for v in inside.values())] for n in layers]
    others = [["probe", "value"], *([key, number(value)] for key, value in outside.items())]
    return printable("\n\n".join(aligned(table) for table in (tokens, probes, others) if table[1:]))


def _read(model: TrainedModel, ids: list[int], patterns: tuple[str, ...]) -> Any:
    check_prompt(ids, model.config)
    row = np.array([ids], np.int32)
    return jax.device_get(_pass(model.config, model.compute, patterns, model.params, row))


@jax.jit(static_argnums=(0, 1, 2))
def _pass(
    config: ModelConfig,
    compute: Compute,
    patterns: tuple[str, ...],
    params: Params,
    ids: Int[Array, "1 seq"],
) -> tuple[dict[str, Array], dict[str, Array]]:
    named = readings.named_values(bind(config, params, compute), ids)
    for pattern in patterns:
        if pattern != MAPS and not any(fnmatchcase(name, pattern) for name in named):
            raise UserError(f"No value is named {pattern}. {suggestion(pattern, named)}")
    wanted = OrderedDict(  # JAX would sort a plain one
        (name, value)
        for name, (value, _) in named.items()
        if any(fnmatchcase(name, pattern) for pattern in patterns)
    )
    parts = readings.partials(named, jnp.ones(ids.shape, bool))
    return wanted, readings.pooled(jax.tree.map(lambda part: part[None], parts))


def _unbatched(value: np.ndarray) -> np.ndarray:
    plain = value.astype(np.float32) if value.dtype == jnp.bfloat16 else value
    return plain[0] if plain.shape[:1] == (1,) else plain


# `inspect --batch`: rows of a step's batch as the model gets them.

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


def describe_batch(found: dict[str, Any]) -> str:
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

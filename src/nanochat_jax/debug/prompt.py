"""`inspect --prompt`: what a model makes of a text, from its losses to its activations."""

from collections import OrderedDict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from nanochat_jax.config import ModelConfig, require
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import UserError, suggestion
from nanochat_jax.inference.engine import check_prompt
from nanochat_jax.inference.generation import text_prompt
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model import activations as readings
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.params import Params, bind
from nanochat_jax.runs.probe_log import by_layer
from nanochat_jax.runtime.console import aligned, printable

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


def describe(found: dict[str, Any]) -> str:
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

"""How likely the ends of token sequences are, in a few compiled shapes."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from nanochat_jax.config import ModelConfig
from nanochat_jax.evals.likelihood import PASS_TOKENS, row_length
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.loss import nats_of
from nanochat_jax.model.params import Params, bind
from nanochat_jax.runtime.compilation import reported

PICKS = {"cpu": 64, "gpu": 1024, "tpu": 1024}  # positions that go through the head at once


class Span(NamedTuple):
    """`ids` starts with a bos, and those from `start` on are scored."""

    ids: list[int]
    start: int


@dataclass
class Verdict:
    nats: float = 0.0
    is_greedy: bool = True  # every scored token was the likeliest
    is_cropped: bool = False


class Window(NamedTuple):
    inputs: tuple[int, ...]
    targets: list[int]  # of its last inputs


def windows(span: Span, context: int) -> Iterator[Window]:
    """Keeps the end of what doesn't fit. Scored tokens that overflow go in windows of their own."""
    ids, start = span
    is_short = len(ids) - start <= context
    for first in range(start, len(ids), context):
        end = min(first + context, len(ids))
        begin = max(0, end - 1 - context) if is_short else first - 1
        yield Window(tuple(ids[begin : end - 1]), ids[first:end])


# The options of a question often differ in the last token alone, and then share a row.
Rows = dict[tuple[int, ...], list[tuple[list[int], Verdict]]]


def judge(model: TrainedModel, spans: Iterable[Span]) -> list[Verdict]:
    return model.share_out(_judge, spans, Verdict)


def _judge(model: TrainedModel, spans: Iterable[Span]) -> list[Verdict]:
    context, pass_tokens = model.config.context, PASS_TOKENS[model.device.platform]
    waiting: dict[int, Rows] = defaultdict(dict)
    verdicts = []
    for span in spans:
        verdicts.append(Verdict(is_cropped=len(span.ids) - 1 > context))
        for inputs, targets in windows(span, context):
            length = row_length(len(inputs), context)
            if inputs not in waiting[length] and len(waiting[length]) >= max(
                1, pass_tokens // length
            ):
                _judge_rows(model, waiting.pop(length), length, pass_tokens)
            waiting[length].setdefault(inputs, []).append((targets, verdicts[-1]))
    for length, rows in waiting.items():
        _judge_rows(model, rows, length, pass_tokens)
    return verdicts


def _judge_rows(model: TrainedModel, rows: Rows, length: int, pass_tokens: int) -> None:
    ids = np.zeros((max(1, pass_tokens // length), length), np.int32)
    picks: list[tuple[int, int]] = []  # a position among all the rows', and its target
    owners = []
    for row, (inputs, wanted) in enumerate(rows.items()):
        ids[row, : len(inputs)] = inputs
        for targets, verdict in wanted:
            picks += enumerate(targets, row * length + len(inputs) - len(targets))
            owners += [verdict] * len(targets)
    fixed, size = (model.config, model.compute, model.params), PICKS[model.device.platform]
    hidden = _hidden(*fixed, ids)
    padded = np.pad(np.array(picks, np.int32), ((0, -len(picks) % size), (0, 0)))
    results = jax.device_get([_pick(*fixed, hidden, some) for some in padded.reshape(-1, size, 2)])
    all_nats, hits = (np.concatenate(arrays).tolist() for arrays in zip(*results, strict=True))
    for verdict, nats, is_greedy in zip(owners, all_nats, hits, strict=False):
        verdict.nats += nats
        verdict.is_greedy &= is_greedy


@functools.partial(jax.jit, static_argnums=(0, 1))
@reported("scoring")
def _hidden(
    config: ModelConfig, compute: Compute, params: Params, ids: Int[Array, "batch seq"]
) -> Float[Array, "tokens width"]:
    return bind(config, params, compute)(ids)[0].reshape(ids.size, -1)


@functools.partial(jax.jit, static_argnums=(0, 1))
@reported("the scores' logits")
def _pick(
    config: ModelConfig,
    compute: Compute,
    params: Params,
    hidden: Float[Array, "tokens width"],
    picks: Int[Array, "picks 2"],
) -> tuple[Float[Array, "picks"], Bool[Array, "picks"]]:
    places, targets = picks.T
    logits = bind(config, params, compute).logits(hidden[places])
    return nats_of(logits, targets), logits.argmax(1) == targets

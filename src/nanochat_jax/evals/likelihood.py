"""How well a model predicts text: nats, and from them loss, perplexity and bits per byte."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Integer

from nanochat_jax.config import ModelConfig
from nanochat_jax.data.packing import NO_TARGET, Documents
from nanochat_jax.inference.generation import text_prompt
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.loss import nats_of, token_nats
from nanochat_jax.model.params import Params, bind
from nanochat_jax.runtime.compilation import reported
from nanochat_jax.runtime.console import Progress

SHORTEST_ROW = 128
PASS_TOKENS = {"cpu": 1024, "gpu": 32_768, "tpu": 32_768}

# The inputs and the targets of one document.
Example = tuple[Integer[np.ndarray, "tokens"], Integer[np.ndarray, "tokens"]]


@dataclass
class Likelihood:
    nats: float = 0.0
    tokens: int = 0
    text_nats: float = 0.0  # without the control tokens, which have no bytes
    text_tokens: int = 0
    bytes: int = 0

    def __add__(self, other: "Likelihood") -> "Likelihood":
        return Likelihood(*map(operator.add, vars(self).values(), vars(other).values()))

    def figures(self) -> dict[str, float | None]:
        return {key: getattr(self, key) for key in ("nats", "bytes", "tokens", "bits_per_byte")}

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))

    @property
    def bits_per_byte(self) -> float | None:
        return self.text_nats / (math.log(2) * self.bytes) if self.bytes else None


def score(model: TrainedModel, texts: Iterable[str]) -> list[Likelihood]:
    """The likelihood of each text, after a bos."""
    rows = (np.array(text_prompt(text, model.tokenizer)) for text in texts)
    return model.share_out(_measure_each, ((ids[:-1], ids[1:]) for ids in rows), Likelihood)


def validate_each(
    model: TrainedModel, held_out: Documents, most_tokens: int | None = None
) -> list[Likelihood]:
    """The likelihood of every held-out document, or of a fixed, evenly spread sample."""
    return model.share_out(_measure_each, _examples(held_out, most_tokens), Likelihood)


def bits_spread(
    documents: Sequence[Likelihood], config: ModelConfig
) -> tuple[float | None, float | None]:
    """The standard error of bits per byte over documents, and what an even guess would score."""
    total, count = sum(documents, Likelihood()), len(documents)
    if not total.bytes:
        return None, None
    misses = (one.text_nats - total.text_nats / total.bytes * one.bytes for one in documents)
    spread = math.hypot(*misses) / (math.log(2) * total.bytes)
    error = spread * math.sqrt(count / (count - 1)) if count > 1 else None
    return error, math.log2(config.vocab_size) * total.text_tokens / total.bytes


def row_length(tokens: int, context: int) -> int:
    """Rows come in a few lengths, to spare both padding and compilations."""
    return min(context, max(SHORTEST_ROW, 1 << (tokens - 1).bit_length()))


def _examples(documents: Documents, most_tokens: int | None) -> Iterator[Example]:
    left = most_tokens or len(documents.tokens)
    for index in range(0, len(documents), max(1, len(documents.tokens) // left)):
        start, end = documents.offsets[index : index + 2].tolist()
        if documents.supervised is None:
            end = min(end, start + 1 + left)
        ids = documents.tokens[start:end].astype(np.int32)
        targets = ids[1:]
        if documents.supervised is not None:
            targets = np.where(documents.supervised[start + 1 : end], targets, NO_TARGET)
        yield ids[:-1], targets
        left -= len(targets)
        if left <= 0:
            return


def _measure_each(model: TrainedModel, examples: Iterable[Example]) -> list[Likelihood]:
    """In windows of the context that don't overlap. Every window has a row to itself."""
    context, pass_tokens = model.config.context, PASS_TOKENS[model.device.platform]
    waiting: dict[int, list[tuple[Likelihood, Example]]] = defaultdict(list)
    tallies, seen = [], 0
    with Progress() as progress:
        for inputs, targets in examples:
            tallies.append(tally := Likelihood())
            for start in range(0, len(inputs), context):
                window = inputs[start : start + context], targets[start : start + context]
                length = row_length(len(window[0]), context)
                waiting[length].append((tally, window))
                if len(waiting[length]) >= pass_tokens // length:
                    _measure_rows(model, waiting.pop(length), length, pass_tokens)
                seen += len(window[0])
                progress.show(f"Scoring: {seen:,} tokens")
        for length, windows in waiting.items():
            _measure_rows(model, windows, length, pass_tokens)
    return tallies


def _measure_rows(
    model: TrainedModel, windows: list[tuple[Likelihood, Example]], length: int, pass_tokens: int
) -> None:
    inputs = np.zeros((max(1, pass_tokens // length), length), np.int32)
    targets = np.full_like(inputs, NO_TARGET)
    for row, (_, (ids, wanted)) in enumerate(windows):
        inputs[row, : len(ids)], targets[row, : len(ids)] = ids, wanted
    nats = np.asarray(_nats(model.config, model.compute, model.params, inputs, targets), np.float64)
    sizes = np.where(targets == NO_TARGET, 0, model.tokenizer.byte_lengths[targets])
    for row, (tally, _) in enumerate(windows):
        tally.nats += float(nats[row].sum())
        tally.tokens += int((targets[row] != NO_TARGET).sum())
        tally.text_nats += float(nats[row, sizes[row] > 0].sum())
        tally.text_tokens += int((sizes[row] > 0).sum())
        tally.bytes += int(sizes[row].sum())


@functools.partial(jax.jit, static_argnums=(0, 1))
@reported("scoring")
def _nats(
    config: ModelConfig,
    compute: Compute,
    params: Params,
    inputs: Int[Array, "batch seq"],
    targets: Int[Array, "batch seq"],
) -> Float[Array, "batch seq"]:
    return token_nats(bind(config, params, compute), inputs, targets)


# How likely the ends of token sequences are, in a few compiled shapes.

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

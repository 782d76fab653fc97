"""How well a model predicts text: nats, and from them loss, perplexity and bits per byte."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Array, Float, Int, Integer

from nanochat_jax.config import ModelConfig
from nanochat_jax.data.packing import NO_TARGET, Documents
from nanochat_jax.inference.generation import text_prompt
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.loss import token_nats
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

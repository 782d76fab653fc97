"""The scorer: the log-likelihood that a model gives to a continuation of some tokens.

Validation and `score` ask for whole documents, which are the continuations of a BOS token, and get
the loss, the perplexity and bits per byte. CORE and multiple choice ask for the last few tokens
after a long prompt. Both go the same way: `windows` cuts each continuation to fit the context, and
`_batches` buckets the windows by length and packs them into a few compiled shapes. They differ only
at the head, which takes every position of a document, but just the scored ones after a prompt.

A negative log-likelihood is called `nats`, after its unit.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Integer

from nanochat_jax.config import ModelConfig
from nanochat_jax.data.packing import NO_TARGET, Documents
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.inference.reply import Logprobs
from nanochat_jax.inference.sampling import Scores, read_logprobs
from nanochat_jax.inference.sampling import score as score_tokens
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.loss import cross_entropy, token_nats
from nanochat_jax.model.params import Params, bind
from nanochat_jax.runtime.compilation import model_program, reported
from nanochat_jax.runtime.console import Progress

SHORTEST_ROW = 128  # tokens
LARGE_MODEL = 2**23  # depth × width². From here on, padding costs more than compiling
PASS_TOKENS = {"cpu": 1024, "gpu": 32_768, "tpu": 32_768}  # in one forward pass
HEAD_POSITIONS = {"cpu": 64, "gpu": 1024, "tpu": 1024}  # scored ones that the head takes at once

Tokens = list[int] | Integer[np.ndarray, "tokens"]


class Continuation(NamedTuple):
    """What to score: `ids` begins with a BOS token, and those from `start` on are scored."""

    ids: Tokens
    start: int
    # Of a conversation in a validation set: which of the ids count at all.
    supervised: Bool[np.ndarray, "tokens"] | None = None


@dataclass
class ContinuationScore:
    """The result for a continuation of a prompt."""

    nats: float = 0.0
    is_greedy: bool = True  # every scored token was the likeliest
    is_cropped: bool = False  # the ids didn't all fit the context
    bytes: int = 0  # of the scored tokens


@dataclass
class Likelihood:
    """The result for a whole document. Those of several documents add up."""

    nats: float = 0.0
    tokens: int = 0
    text_nats: float = 0.0  # without the control tokens, which have no bytes
    text_tokens: int = 0
    bytes: int = 0

    def __add__(self, other: "Likelihood") -> "Likelihood":
        return Likelihood(
            self.nats + other.nats,
            self.tokens + other.tokens,
            self.text_nats + other.text_nats,
            self.text_tokens + other.text_tokens,
            self.bytes + other.bytes,
        )

    def figures(self) -> dict[str, float | None]:
        """Returns what `score` reports for a text."""
        return {key: getattr(self, key) for key in ("nats", "bytes", "tokens", "bits_per_byte")}

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))  # a little more would overflow

    @property
    def bits_per_byte(self) -> float | None:
        return self.text_nats / (math.log(2) * self.bytes) if self.bytes else None


class Window(NamedTuple):
    """A part of a continuation that fits the context."""

    inputs: Tokens
    targets: Tokens  # of the last inputs


class Scored(NamedTuple):
    """Where in a batch the targets of one window are predicted."""

    continuation: int  # the index of the one that the window is from
    row: int
    column: int  # of the first target
    targets: Tokens


class Batch(NamedTuple):
    inputs: Int[np.ndarray, "batch seq"]
    scored: list[Scored]


# The rows that wait for a batch of one length. A row lists the windows that share its inputs, each
# with the index of its continuation.
Bucket = dict[Hashable, list[tuple[int, Window]]]


def score(model: TrainedModel, texts: Iterable[str]) -> list[Likelihood]:
    """Returns the likelihood of each text, after a BOS token."""
    documents = (Continuation(np.array(document_ids(text, model.tokenizer)), 1) for text in texts)
    return model.share_out(_score_documents, documents, Likelihood)


def document_ids(text: str, tokenizer: Tokenizer) -> list[int]:
    """Returns a text's ids after a BOS token, without which the first couldn't be scored."""
    return [tokenizer.bos, *tokenizer.encode(text)]


def prompt_logprobs(model: TrainedModel, ids: list[int], top: int) -> list[Logprobs]:
    """Returns the log-probability of each token but the first, and the likeliest in its place."""
    config, compute, params = model.config, model.compute, model.params
    if len(ids) < 2:
        return []
    inputs = np.zeros((1, _row_length(len(ids) - 1, config)), np.int32)
    inputs[0, : len(ids) - 1] = ids[:-1]
    hidden = _hidden(config, compute, params, inputs)
    picks = np.array(list(enumerate(ids[1:])), np.int32)
    at_once = min(HEAD_POSITIONS[model.device.platform], inputs.size)
    logprobs: list[Any] = []
    for group in np.pad(picks, ((0, -len(picks) % at_once), (0, 0))).reshape(-1, at_once, 2):
        logprobs += read_logprobs(_top(config, compute, params, hidden, group), [top] * at_once)
    return logprobs[: len(picks)]


def validate_each(
    model: TrainedModel, held_out: Documents, most_tokens: int | None = None
) -> list[Likelihood]:
    """Returns the likelihood of every held-out document, or of a fixed, evenly spread sample."""
    return model.share_out(_score_documents, _sample(held_out, most_tokens), Likelihood)


def score_continuations(
    model: TrainedModel, continuations: Iterable[Continuation]
) -> list[ContinuationScore]:
    """Returns how likely each continuation is after its prompt."""
    return model.share_out(_score_continuations, continuations, ContinuationScore)


def answer_bits_per_byte(model: TrainedModel, answers: Iterable[Continuation]) -> float | None:
    """Returns the bits per byte of the scored text, over all the answers together."""
    return sum(model.share_out(_score_documents, answers, Likelihood), Likelihood()).bits_per_byte


def bits_per_byte_error(
    documents: Sequence[Likelihood], config: ModelConfig
) -> tuple[float | None, float | None]:
    """Returns the standard error of bits per byte over documents, and a uniform guess's score."""
    total = sum(documents, Likelihood())
    if not total.bytes:
        return None, None
    chance = math.log2(config.vocab_size) * total.text_tokens / total.bytes
    count = len(documents)
    if count == 1:
        return None, chance
    nats_per_byte = total.text_nats / total.bytes
    residuals = [document.text_nats - nats_per_byte * document.bytes for document in documents]
    spread = math.hypot(*residuals) / (math.log(2) * total.bytes)
    return spread * math.sqrt(count / (count - 1)), chance


def windows(continuation: Continuation, context: int) -> Iterator[Window]:
    """Cuts a continuation to fit the context.

    If the scored tokens fit one window, it holds as much of the prompt's end as it can. Otherwise
    they go into windows that don't overlap.
    """
    ids, start, supervised = continuation
    fits_one_window = len(ids) - start <= context
    for first in range(start, len(ids), context):
        end = min(first + context, len(ids))
        begin = max(0, end - 1 - context) if fits_one_window else first - 1
        targets = ids[first:end]
        if supervised is not None:
            targets = np.where(supervised[first:end], targets, NO_TARGET)
        yield Window(ids[begin : end - 1], targets)


def _batches(
    model: TrainedModel, continuations: Iterable[Continuation], share_rows: bool
) -> Iterator[Batch]:
    """Buckets the continuations' windows by length, and yields each bucket when it is full.

    The options of a question often differ in their last token alone, and so have the same inputs.
    With `share_rows`, such windows take one row between them.
    """
    context = model.config.context
    pass_tokens = PASS_TOKENS[model.device.platform]
    buckets: dict[tuple[int, int], Bucket] = defaultdict(dict)  # by the shape of their batch
    for index, continuation in enumerate(continuations):
        for part, window in enumerate(windows(continuation, context)):
            length = _row_length(len(window.inputs), model.config)
            rows = max(1, pass_tokens // length)
            shape = rows, length
            key = tuple(window.inputs) if share_rows else (index, part)
            if key not in buckets[shape] and len(buckets[shape]) == rows:
                yield _pack(buckets.pop(shape), shape)
            buckets[shape].setdefault(key, []).append((index, window))
    for shape, bucket in buckets.items():
        yield _pack(bucket, shape)


def _row_length(tokens: int, config: ModelConfig) -> int:
    """Rows come in a few lengths, to spare both padding and compilations."""
    is_large = config.depth * config.width**2 >= LARGE_MODEL
    shortest = SHORTEST_ROW // 4 if is_large else SHORTEST_ROW
    return min(config.context, max(shortest, 1 << (tokens - 1).bit_length()))


def _pack(bucket: Bucket, shape: tuple[int, int]) -> Batch:
    batch = Batch(np.zeros(shape, np.int32), [])
    for row, sharing in enumerate(bucket.values()):
        _, (inputs, _) = sharing[0]
        batch.inputs[row, : len(inputs)] = inputs
        for index, (_, targets) in sharing:
            batch.scored.append(Scored(index, row, len(inputs) - len(targets), targets))
    return batch


def _score_documents(model: TrainedModel, documents: Iterable[Continuation]) -> list[Likelihood]:
    """Sends every position through the head. Each has one target, so no row is shared."""
    likelihoods: list[Likelihood] = []

    def listed() -> Iterator[Continuation]:
        for document in documents:
            likelihoods.append(Likelihood())
            yield document

    tokens_seen = 0
    with Progress() as progress:
        for batch in _batches(model, listed(), share_rows=False):
            targets = np.full_like(batch.inputs, NO_TARGET)
            for _, row, column, ids in batch.scored:
                targets[row, column : column + len(ids)] = ids
                tokens_seen += len(ids)
            on_device = _nats(model.config, model.compute, model.params, batch.inputs, targets)
            nats = np.asarray(on_device, np.float64)
            sizes = np.where(targets == NO_TARGET, 0, model.tokenizer.byte_lengths[targets])
            for index, row, _, _ in batch.scored:
                is_text = sizes[row] > 0
                likelihoods[index] += Likelihood(
                    nats=float(nats[row].sum()),
                    tokens=int((targets[row] != NO_TARGET).sum()),
                    text_nats=float(nats[row, is_text].sum()),
                    text_tokens=int(is_text.sum()),
                    bytes=int(sizes[row].sum()),
                )
            progress.show(f"Scoring: {tokens_seen:,} tokens")
    return likelihoods


def _score_continuations(
    model: TrainedModel, continuations: Iterable[Continuation]
) -> list[ContinuationScore]:
    """Sends only the scored positions through the head, which spares most of the logits."""
    config, compute, params = model.config, model.compute, model.params
    at_once = HEAD_POSITIONS[model.device.platform]
    scores: list[ContinuationScore] = []

    def listed() -> Iterator[Continuation]:
        for continuation in continuations:
            ids, start, _ = continuation
            size = int(model.tokenizer.byte_lengths[np.array(ids[start:], int)].sum())
            scores.append(ContinuationScore(is_cropped=len(ids) - 1 > config.context, bytes=size))
            yield continuation

    for batch in _batches(model, listed(), share_rows=True):
        picks = []  # a position among those of all the rows, and its target
        owners = []  # the score that each pick counts towards
        for index, row, column, targets in batch.scored:
            for position, target in enumerate(targets, row * batch.inputs.shape[1] + column):
                picks.append((position, target))
                owners.append(scores[index])
        hidden = _hidden(config, compute, params, batch.inputs)
        padded = np.pad(np.array(picks, np.int32), ((0, -len(picks) % at_once), (0, 0)))
        groups = padded.reshape(-1, at_once, 2)
        results = jax.device_get([_pick(config, compute, params, hidden, g) for g in groups])
        all_nats = np.concatenate([nats for nats, _ in results]).tolist()
        all_greedy = np.concatenate([is_greedy for _, is_greedy in results]).tolist()
        for owner, nats, is_greedy in zip(owners, all_nats, all_greedy, strict=False):
            owner.nats += nats
            owner.is_greedy &= is_greedy
    return scores


def _sample(documents: Documents, most_tokens: int | None) -> Iterator[Continuation]:
    """Yields evenly spaced documents with about `most_tokens` targets in all, or else every one."""
    tokens_left = most_tokens or len(documents.tokens)
    stride = max(1, len(documents.tokens) // tokens_left)
    for index in range(0, len(documents), stride):
        start, end = documents.offsets[index : index + 2].tolist()
        if documents.supervised is None:
            supervised = None
            end = min(end, start + 1 + tokens_left)
        else:  # a conversation stays whole
            supervised = documents.supervised[start:end]
        ids = documents.tokens[start:end].astype(np.int32)
        yield Continuation(ids, 1, supervised)
        tokens_left -= len(ids[1:])
        if tokens_left <= 0:
            return


@model_program()
@reported("scoring", planned=("inputs", "targets"))
def _nats(
    config: ModelConfig,
    compute: Compute,
    params: Params,
    inputs: Int[Array, "batch seq"],
    targets: Int[Array, "batch seq"],
) -> Float[Array, "batch seq"]:
    return token_nats(bind(config, params, compute), inputs, targets)


@model_program()
@reported("scoring", planned=("ids",))
def _hidden(
    config: ModelConfig, compute: Compute, params: Params, ids: Int[Array, "batch seq"]
) -> Float[Array, "tokens width"]:
    hidden, _ = bind(config, params, compute)(ids)
    return hidden.reshape(ids.size, -1)


@model_program()
@reported("the scores' logits", planned=("hidden",))
def _pick(
    config: ModelConfig,
    compute: Compute,
    params: Params,
    hidden: Float[Array, "tokens width"],
    picks: Int[Array, "picks 2"],
) -> tuple[Float[Array, "picks"], Bool[Array, "picks"]]:
    """Returns the nats of each picked target, and whether it was the likeliest token."""
    positions, targets = picks.T
    logits = bind(config, params, compute).logits(hidden[positions])
    return cross_entropy(logits, targets), logits.argmax(1) == targets


@model_program()
@reported("the prompt's logits", planned=("hidden", "picks"))
def _top(
    config: ModelConfig,
    compute: Compute,
    params: Params,
    hidden: Float[Array, "tokens width"],
    picks: Int[Array, "picks 2"],
) -> Scores:
    positions, targets = picks.T
    logits = bind(config, params, compute).logits(hidden[positions])
    return score_tokens(logits, targets, compute.platform)

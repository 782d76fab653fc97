"""The one engine: add a request, take a step, cancel. Requests join and leave at any step."""

import functools
import itertools
from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from nanochat_jax.config import ModelConfig, Sampling, require
from nanochat_jax.data.tokenizer import StreamDecoder
from nanochat_jax.errors import PromptTooLong
from nanochat_jax.inference.sampling import RowSampling, sample
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.attention import PADDING, LayerCache, empty_cache
from nanochat_jax.model.gpt import NO_TOKEN
from nanochat_jax.model.params import Params, bind

PREFILL_CHUNK = 64

FinishReason = Literal["stop", "length"]


class Output(NamedTuple):
    request: int
    token: int | None  # None for the ending token
    text: str  # the characters that the token completes
    finish_reason: FinishReason | None


@dataclass
class _Request:
    id: int
    ids: list[int]  # the prompt, then what was generated
    prompt_length: int
    sampling: Sampling
    seed: int
    decoder: StreamDecoder
    cached: int = 0


class Engine:
    """Decodes up to `rows` requests together, with two compiled shapes whatever they are."""

    def __init__(self, model: TrainedModel, rows: int = 1) -> None:
        self.model = model
        self._chunk = min(PREFILL_CHUNK, model.config.context)
        self._cache: list[LayerCache] | None = None
        self._rows: list[_Request | None] = [None] * rows
        self._waiting: deque[_Request] = deque()
        self._ids = itertools.count()

    @property
    def busy(self) -> bool:
        return bool(self._waiting) or any(self._rows)

    def warm_up(self) -> None:
        """Compiles both shapes, on an idle engine, so that no request has to wait for that."""
        self._advance([None], 0, self._chunk)
        self._advance([None] * len(self._rows), 0, 1)

    def check(self, prompt: list[int]) -> None:
        config = self.model.config
        if len(prompt) > config.context:
            raise PromptTooLong(
                f"The prompt takes {len(prompt):,} tokens with its bos, and the model's context "
                f"is {config.context:,}. Shorten it."
            )
        # The device would clamp an id that is out of range, and say nothing.
        is_valid = bool(prompt) and 0 <= min(prompt) <= max(prompt) < config.vocab_size
        require(
            is_valid, f"A prompt needs at least one id, each from 0 to {config.vocab_size - 1}."
        )

    def add(self, prompt: list[int], sampling: Sampling) -> int:
        """Queues a prompt, which starts with a bos, and returns the id of the request."""
        self.check(prompt)
        decoder, seed = StreamDecoder(self.model.tokenizer), sampling.draw_seed()
        request = _Request(next(self._ids), list(prompt), len(prompt), sampling, seed, decoder)
        self._waiting.append(request)
        return request.id

    def cancel(self, request: int) -> None:
        self._waiting = deque(other for other in self._waiting if other.id != request)
        self._rows = [None if row and row.id == request else row for row in self._rows]

    def step(self) -> list[Output]:
        """Reads one chunk of a new prompt, and adds a token to each request past its prompt."""
        for row, request in enumerate(self._rows):
            if request is None and self._waiting:
                self._rows[row] = self._waiting.popleft()
        decoding = [r if r and r.cached >= r.prompt_length else None for r in self._rows]
        reading = [r for r in self._rows if r and r.cached < r.prompt_length]
        outputs = []
        if reading:
            oldest = min(reading, key=lambda request: request.id)
            outputs += self._advance([oldest], self._rows.index(oldest), self._chunk)
        if any(decoding):
            outputs += self._advance(decoding, 0, 1)
        return outputs

    def _advance(
        self, requests: list[_Request | None], first_row: int, length: int
    ) -> list[Output]:
        """Feeds up to `length` uncached tokens of each request, in the rows from `first_row`."""
        model = self.model
        feed = np.zeros((3, len(requests), length), np.int32)
        ids, previous_ids, positions = feed
        positions[:] = PADDING
        for row, request in enumerate(requests):
            if request:
                start, end = request.cached, min(request.cached + length, len(request.ids))
                before = request.ids[start - 1] if start else NO_TOKEN
                ids[row, : end - start] = request.ids[start:end]
                previous_ids[row, : end - start] = [before, *request.ids[start : end - 1]]
                positions[row, : end - start] = range(start, end)
                request.cached = end
        settings = RowSampling.of(
            [
                (r.sampling.temperature, r.sampling.top_k, r.seed) if r else (0, 0, 0)
                for r in requests
            ]
        )
        # The call consumes the cache. If it fails, the next one starts from an empty one.
        cache, self._cache = self._cache or self._empty_cache(), None
        tokens, self._cache = _forward(
            model.config, model.dtype, model.params, cache, first_row, feed, settings
        )
        return [
            self._accept(request, token)
            for request, token in zip(requests, np.asarray(tokens).tolist(), strict=True)
            if request and request.cached == len(request.ids)
        ]

    def _accept(self, request: _Request, token: int) -> Output:
        control = self.model.tokenizer.control
        if token in (control.bos, control.assistant_end):
            self.cancel(request.id)
            return Output(request.id, None, request.decoder.finish(), "stop")
        request.ids.append(token)
        text = request.decoder.add(token)
        if len(request.ids) - request.prompt_length < request.sampling.max_tokens:
            return Output(request.id, token, text, None)
        self.cancel(request.id)
        return Output(request.id, token, text + request.decoder.finish(), "length")

    def _empty_cache(self) -> list[LayerCache]:
        model = self.model
        with jax.default_device(model.device):
            cache = empty_cache(model.config, len(self._rows), self._chunk, model.dtype)
        return jax.device_put(cache, model.device)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _forward(
    config: ModelConfig,
    dtype: DTypeLike,
    params: Params,
    cache: list[LayerCache],
    first_row: Int[Array, ""],
    feed: Int[Array, "3 rows seq"],
    settings: RowSampling,
) -> tuple[Int[Array, "rows"], list[LayerCache]]:
    model = bind(config, params, dtype)
    ids, previous_ids, positions = feed
    rows = len(ids)
    part = jax.tree.map(lambda all: jax.lax.dynamic_slice_in_dim(all, first_row, rows), cache)
    hidden, part = model(ids, previous_ids, positions, part)
    cache = jax.tree.map(
        lambda all, new: jax.lax.dynamic_update_slice_in_dim(all, new, first_row, 0), cache, part
    )
    logits = model.logits(hidden[jnp.arange(rows), positions.argmax(axis=1)])
    return sample(logits, settings, positions.max(axis=1)), cache

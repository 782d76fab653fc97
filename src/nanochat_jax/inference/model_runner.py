"""The engine's side on the device: the pages, and one compiled step for each shape."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from nanochat_jax.config import SCRATCH, EngineConfig, ModelConfig
from nanochat_jax.errors import require
from nanochat_jax.inference import sampling
from nanochat_jax.inference.kv_cache import Layout
from nanochat_jax.inference.reply import Logprobs
from nanochat_jax.inference.scheduler import Piece
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.gpt import GPT, NO_TOKEN
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.kv_cache import PADDING, LayerCache, Pages, empty_pages, page_bytes
from nanochat_jax.model.params import Params, bind
from nanochat_jax.runtime.compilation import reported
from nanochat_jax.runtime.console import Progress

Sampled = tuple[int, Logprobs | None]

CPU_CACHE_BYTES = 2**31
# A row of a step's one input: three numbers, its sampling settings, its page table and its ids.
SPAN = 3
HEADER = SPAN + sampling.SETTINGS


def lay_out(model: TrainedModel, wanted: EngineConfig) -> Layout:
    config, size = model.config, wanted.page_size
    chunk, chunks = (32, 4) if model.device.platform == "cpu" else (128, 8)
    chunk = min(wanted.chunk or chunk, config.context)
    layout = Layout(config.context, wanted.rows, 0, size, chunk, chunks)
    least = layout.pages_per_request
    if wanted.pages:
        require(
            wanted.pages >= least,
            f"One request can need {least} pages of {size} tokens, so {wanted.pages} are too few. "
            "Raise --pages.",
        )
        return replace(layout, pages=wanted.pages)
    memory = model.device.memory_stats() or {}
    spare = (memory.get("bytes_limit", 0) - memory.get("bytes_in_use", 0)) // 2 or CPU_CACHE_BYTES
    affordable = spare // page_bytes(config, size, model.compute.dtype)
    # With the page that the scheduler keeps spare for each request.
    return replace(layout, pages=max(least, min(wanted.rows * (least + 1), affordable)))


class Runner:
    def __init__(self, model: TrainedModel, layout: Layout) -> None:
        self._layout = layout
        self._rows = {1: layout.decode_rows, layout.chunk: layout.prefill_rows}
        if layout.chunk == 1:
            self._rows[1] = sorted({*layout.decode_rows, *layout.prefill_rows})
        self.set_model(model)
        self._pages: list[Pages] | None = None
        self._no_counts = functools.cache(lambda rows: self._counts([], rows))

    def set_model(self, model: TrainedModel) -> None:
        self._model, self._weights = model, Weights.of(model)

    def warm_up(self) -> None:
        shapes = [(rows, length) for length, sizes in self._rows.items() for rows in sizes]
        with Progress() as progress:
            for done, (rows, length) in enumerate(shapes):
                progress.show(f"Compiling shape {done + 1} of {len(shapes)}")
                self._call([], rows, length)[0].block_until_ready()
        self.copy_page(SCRATCH, SCRATCH)

    def forget_cache(self) -> None:
        self._pages = None

    def copy_page(self, source: int, target: int) -> None:
        self._pages = _copy_page(self._cache(), np.array([source, target], np.int32))

    def start(self, pieces: list[Piece], length: int) -> Callable[[], list[Sampled]]:
        """Feeds each piece, of at most `length` tokens. The result waits for each one's next."""
        rows = next(size for size in self._rows[length] if size >= len(pieces))
        tokens, scores = self._call(pieces, rows, length)
        wanted = [piece.request.sampling.logprobs for piece in pieces]
        return lambda: list(
            zip(np.asarray(tokens).tolist(), sampling.read_logprobs(scores, wanted), strict=False)
        )

    def _call(
        self, pieces: list[Piece], rows: int, length: int
    ) -> tuple[Int[Array, "rows"], sampling.Scores]:
        model, ids_at = self._model, HEADER + self._layout.pages_per_request
        feed = np.zeros((rows, ids_at + 1 + length), np.int32)
        for row, (request, start, end) in zip(feed, pieces, strict=False):
            row[: HEADER + len(request.pages)] = (
                start, end, request.dropped_pages, *request.settings, *request.pages
            )  # fmt: skip
            before = request.ids[start - 1] if start else NO_TOKEN
            row[ids_at : ids_at + 1 + end - start] = before, *request.ids[start:end]
        is_penalised = any(piece.request.sampling.has_penalties for piece in pieces)
        counts = self._counts(pieces, rows) if is_penalised else self._no_counts(rows)
        tokens, scores, self._pages = _step(
            model.config, model.compute, length, self._weights, self._cache(), feed, counts
        )
        return tokens, scores

    def _counts(self, pieces: list[Piece], rows: int) -> Float[Array, "rows vocab"]:
        counts = np.zeros((rows, self._model.config.vocab_size), np.float32)
        for row, (request, _, _) in zip(counts, pieces, strict=False):
            if request.sampling.has_penalties:
                row[list(request.counts)] = list(request.counts.values())
        return jax.device_put(counts, self._model.device)

    def _cache(self) -> list[Pages]:
        if self._pages is None:
            model, layout = self._model, self._layout
            with jax.default_device(model.device):
                pages = empty_pages(
                    model.config, layout.pages + 1, layout.page_size, model.compute.dtype
                )
            self._pages = jax.device_put(pages, model.device)
        return self._pages


@jax.jit(static_argnums=(0, 1, 2), donate_argnums=4)
@reported("the engine's step", planned=("length", "feed", "counts", "pages"))
def _step(
    config: ModelConfig,
    compute: Compute,
    length: int,
    weights: "Weights",
    pages: list[Pages],
    feed: Int[Array, "rows columns"],
    counts: Float[Array, "rows vocab"],
) -> tuple[Int[Array, "rows"], sampling.Scores, list[Pages]]:
    """All that changes from step to step comes in one array, since each transfer takes time."""
    span, settings, table, ids = jnp.split(feed, [SPAN, HEADER, feed.shape[1] - length - 1], 1)
    start, end, dropped_pages = span.T
    positions = start[:, None] + jnp.arange(length)[None]
    positions = jnp.where(positions < end[:, None], positions, PADDING)
    cache = [LayerCache(layer, table, dropped_pages) for layer in pages]
    model = weights.bound(config, compute, len(feed) * length)
    hidden, cache = model(ids[:, 1:], ids[:, :-1], positions, cache)
    last = hidden[jnp.arange(len(feed)), jnp.maximum(end - start - 1, 0)]
    logits = weights.bound(config, compute, len(feed)).logits(last)
    tokens, scores = sampling.sample(logits, settings, counts, end)
    return tokens, scores, [layer.pages for layer in cache]


@jax.jit(donate_argnums=0)
def _copy_page(pages: list[Pages], move: Int[Array, "2"]) -> list[Pages]:
    return jax.tree.map(lambda array: array.at[move[1]].set(array[move[0]]), pages)


# A model's weights, in the type and the layout that a step of the engine reads fastest.

FEW_TOKENS = 64


class Weights(NamedTuple):
    plain: Params
    transposed: Params  # on a CPU, for `Linear.weights_first`

    @classmethod
    def of(cls, model: TrainedModel) -> Self:
        weights = cls({}, {})
        for name, value in model.params.items():
            if name.endswith((".kernel", ".table")):
                value = value.astype(model.compute.dtype)
            if name.endswith(".kernel") and model.device.platform == "cpu":
                weights.transposed[name] = value.T
            else:
                weights.plain[name] = value
        return weights

    def bound(self, config: ModelConfig, compute: Compute, tokens: int) -> GPT:
        """Inside a compiled step, where the transposes fold into the products."""
        kernels = {name: kernel.T for name, kernel in self.transposed.items()}
        model = bind(config, self.plain | kernels, compute)
        if kernels and 1 < tokens <= FEW_TOKENS:  # one token's product repacks nothing
            model.set_attributes(weights_first=True)
        return model

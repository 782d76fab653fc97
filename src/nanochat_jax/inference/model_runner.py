"""The model runner: the engine's side on the device.

It holds the weights and the KV cache's arrays, packs the scheduler's pieces into one input, and
calls the compiled step, which runs the model and samples. Prefill and decoding are that same step
at two lengths. A batch is padded to one of a few sizes, so only a few programs are compiled.
"""

import functools
from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from nanochat_jax.config import SCRATCH_PAGE, EngineConfig, ModelConfig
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

StepResult = tuple[Int[Array, "rows"], sampling.Scores]  # still on the device
Sampled = tuple[int, Logprobs | None]  # a token, with log-probabilities if they were asked for

CPU_CACHE_BYTES = 2**31  # the most that the KV cache takes, on a device that reports no memory
FEW_TOKENS = 64  # up to this many, a CPU's matmul is faster with the weights first

# All that changes from step to step goes to the device in one array, the feed, since each transfer
# takes time. Each row of it holds:
#   start, end, dropped_pages | sampling settings | page table | the id before the piece | its ids
SETTINGS_AT = 3
HEADER = SETTINGS_AT + sampling.SETTINGS  # the columns before the page table


def choose_layout(model: TrainedModel, settings: EngineConfig) -> Layout:
    """Fills in the sizes that the settings leave open: the prefill's chunks and the KV cache's."""
    config, page_size = model.config, settings.page_size
    default_chunk, chunks = (32, 4) if model.device.platform == "cpu" else (128, 8)
    chunk = min(settings.chunk or default_chunk, config.context)
    layout = Layout(config.context, settings.rows, 0, page_size, chunk, chunks)
    least = layout.pages_per_request
    if settings.pages:
        require(
            settings.pages >= least,
            f"One request can need {least} pages of {page_size} tokens, so {settings.pages} are "
            "too few. Raise --pages.",
        )
        return replace(layout, pages=settings.pages)
    memory = model.device.memory_stats() or {}
    free_bytes = memory.get("bytes_limit", 0) - memory.get("bytes_in_use", 0)
    budget = free_bytes // 2 or CPU_CACHE_BYTES
    affordable = budget // page_bytes(config, page_size, model.compute.dtype)
    useful = settings.rows * (least + 1)  # with the page that the scheduler keeps spare for each
    return replace(layout, pages=max(least, min(useful, affordable)))


class ModelRunner:
    """Runs the scheduler's pieces through the model, on one device."""

    def __init__(self, model: TrainedModel, layout: Layout) -> None:
        self._layout = layout
        # For each length of piece, the numbers of rows that a batch may be padded to.
        self._batch_sizes = {1: layout.decode_rows, layout.chunk: layout.prefill_rows}
        if layout.chunk == 1:
            self._batch_sizes[1] = sorted({*layout.decode_rows, *layout.prefill_rows})
        self.set_model(model)
        self._pages: list[Pages] | None = None
        self._zero_counts = functools.cache(lambda rows: self._token_counts([], rows))

    def set_model(self, model: TrainedModel) -> None:
        self._model = model
        self._weights = Weights.of(model)

    def warm_up(self) -> None:
        """Compiles the step for every shape, by running it on padding alone."""
        shapes = [(rows, length) for length, sizes in self._batch_sizes.items() for rows in sizes]
        with Progress() as progress:
            for done, (rows, length) in enumerate(shapes):
                progress.show(f"Compiling shape {done + 1} of {len(shapes)}")
                tokens, _ = self._dispatch([], rows, length)
                tokens.block_until_ready()
        self.copy_page(SCRATCH_PAGE, SCRATCH_PAGE)

    def forget_cache(self) -> None:
        """Drops the KV cache's arrays. The next step makes empty ones."""
        self._pages = None

    def copy_page(self, source: int, target: int) -> None:
        self._pages = _copy_page(self._kv_cache(), np.array([source, target], np.int32))

    def start(self, pieces: list[Piece], length: int) -> StepResult:
        """Starts a forward pass over pieces of at most `length` tokens, without waiting for it."""
        rows = next(size for size in self._batch_sizes[length] if size >= len(pieces))
        return self._dispatch(pieces, rows, length)

    def wait(self, pieces: list[Piece], result: StepResult) -> list[Sampled]:
        """Waits for the pass that `start` began, and returns the token sampled after each piece."""
        tokens, scores = result
        top_counts = [piece.request.sampling.logprobs for piece in pieces]
        ids = np.asarray(tokens).tolist()
        return list(zip(ids, sampling.read_logprobs(scores, top_counts), strict=False))

    def _dispatch(self, pieces: list[Piece], rows: int, length: int) -> StepResult:
        """Packs the feed, in which a row of zeros is padding, and calls the step."""
        model = self._model
        ids_at = HEADER + self._layout.pages_per_request
        feed = np.zeros((rows, ids_at + 1 + length), np.int32)
        for row, (request, start, end) in zip(feed, pieces, strict=False):
            header_and_table = start, end, request.dropped_pages, *request.settings, *request.pages
            row[: len(header_and_table)] = header_and_table
            previous_id = request.ids[start - 1] if start else NO_TOKEN
            row[ids_at : ids_at + 1 + end - start] = previous_id, *request.ids[start:end]
        is_penalised = any(piece.request.sampling.has_penalties for piece in pieces)
        counts = self._token_counts(pieces, rows) if is_penalised else self._zero_counts(rows)
        tokens, scores, self._pages = _step(
            model.config, model.compute, length, self._weights, self._kv_cache(), feed, counts
        )
        return tokens, scores

    def _token_counts(self, pieces: list[Piece], rows: int) -> Float[Array, "rows vocab"]:
        """Returns how often each request has sampled each token, which the penalties need."""
        counts = np.zeros((rows, self._model.config.vocab_size), np.float32)
        for row, (request, _, _) in zip(counts, pieces, strict=False):
            if request.sampling.has_penalties:
                row[list(request.counts)] = list(request.counts.values())
        return jax.device_put(counts, self._model.device)

    def _kv_cache(self) -> list[Pages]:
        """Returns each layer's pages, which are allocated when they are first needed."""
        if self._pages is None:
            model, layout = self._model, self._layout
            count = layout.pages + 1  # with the scratch page
            with jax.default_device(model.device):
                pages = empty_pages(model.config, count, layout.page_size, model.compute.dtype)
            self._pages = jax.device_put(pages, model.device)
        return self._pages


class Weights(NamedTuple):
    """A model's weights, in the dtype and the layout that a step of the engine reads fastest."""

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
        """Returns the model, set up for matmuls of this many tokens.

        Call it inside a compiled step, where the transposes fold into the matmuls.
        """
        kernels = {name: kernel.T for name, kernel in self.transposed.items()}
        model = bind(config, self.plain | kernels, compute)
        if kernels and 1 < tokens <= FEW_TOKENS:  # one token's matmul repacks nothing
            model.set_attributes(weights_first=True)
        return model


@jax.jit(static_argnums=(0, 1, 2), donate_argnums=4)
@reported("the engine's step", planned=("length", "feed", "counts", "pages"))
def _step(
    config: ModelConfig,
    compute: Compute,
    length: int,
    weights: Weights,
    pages: list[Pages],
    feed: Int[Array, "rows columns"],
    counts: Float[Array, "rows vocab"],
) -> tuple[Int[Array, "rows"], sampling.Scores, list[Pages]]:
    """Runs the model on up to `length` tokens in each row, and samples the token after them.

    `pages` is donated, so the KV cache is updated in place.
    """
    rows, columns = feed.shape
    header, settings, table, ids = jnp.split(feed, [SETTINGS_AT, HEADER, columns - length - 1], 1)
    start, end, dropped_pages = header.T
    positions = start[:, None] + jnp.arange(length)[None]
    positions = jnp.where(positions < end[:, None], positions, PADDING)
    cache = [LayerCache(layer, table, dropped_pages) for layer in pages]
    model = weights.bound(config, compute, rows * length)
    hidden, cache = model(ids[:, 1:], ids[:, :-1], positions, cache)
    last_hidden = hidden[jnp.arange(rows), jnp.maximum(end - start - 1, 0)]
    logits = weights.bound(config, compute, rows).logits(last_hidden)
    tokens, scores = sampling.sample(logits, settings, counts, end)
    return tokens, scores, [layer.pages for layer in cache]


@jax.jit(donate_argnums=0)
def _copy_page(pages: list[Pages], move: Int[Array, "2"]) -> list[Pages]:
    """Copies the page `move[0]` to the page `move[1]`, in every layer."""
    return jax.tree.map(lambda array: array.at[move[1]].set(array[move[0]]), pages)

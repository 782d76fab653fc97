"""The model runner: the engine's side on the device.

It holds the weights and the KV cache's arrays, packs the scheduler's pieces into one input, and
calls the compiled step (`step.py`). A batch is padded to one of a few shapes, so only a few
programs are compiled.
"""

import functools
import struct
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from nanochat_jax.config import SCRATCH_PAGE, EngineConfig
from nanochat_jax.config.limits import require_room
from nanochat_jax.errors import require
from nanochat_jax.inference import sampling
from nanochat_jax.inference.kv_cache import Layout
from nanochat_jax.inference.reply import Logprobs
from nanochat_jax.inference.scheduler import Piece
from nanochat_jax.inference.step import HEADER, step_for
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.inference.weights import Weights, in_huge_pages
from nanochat_jax.model.decoding_state import Pools, empty_pools, page_bytes, pool_shapes
from nanochat_jax.model.gpt import NO_TOKEN
from nanochat_jax.runtime.console import Progress
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.runtime.hardware import host_memory

Sampled = tuple[int, Logprobs | None]  # a token, with log-probabilities if they were asked for

CPU_CACHE_BYTES = 2**31  # the most that the KV cache takes, on a device that reports no memory


class Shape(NamedTuple):
    """What a batch is padded to. The step is compiled once for each."""

    rows: int
    length: int  # tokens in a row
    width: int  # pages in a row's table


class Pass(NamedTuple):
    """A forward pass that has been started. Its results are still on the device."""

    shape: Shape
    row_of: dict[Piece, int]
    tokens: sampling.Tokens
    scores: sampling.Scores | None


def choose_layout(model: TrainedModel, settings: EngineConfig, has_cache: bool = True) -> Layout:
    """Fills in the sizes that the settings leave open: the prefill's chunks and the KV cache's."""
    config, page_size = model.config, settings.page_size
    default_chunk, chunks = (32, 4) if model.device.platform == "cpu" else (128, 8)
    chunk = min(settings.chunk or default_chunk, config.context)
    decodes_last = model.compute.platform != "cpu"  # it takes one more step, which a CPU would feel
    layout = Layout(config.context, settings.rows, 0, page_size, chunk, chunks, decodes_last)
    least = layout.pages_per_request
    if not has_cache:  # the pages then cost nothing
        return replace(layout, pages=settings.rows * (least + 1), decodes_last=True)
    is_recurrent = bool(pool_shapes(config, model.compute, 1, page_size).recurrent)
    may_be = bool(config.architecture) and is_eager()  # nothing is traced to find out
    layout = replace(layout, is_recurrent=is_recurrent or may_be)
    memory = model.device.memory_stats() or {}
    bytes_per_page = page_bytes(config, model.compute, page_size)
    if settings.pages:
        require(
            settings.pages >= least,
            f"One request can need {least} pages of {page_size} tokens, so {settings.pages} are "
            "too few. Raise --pages.",
        )
        limit = memory.get("bytes_limit") or host_memory()
        require_room("the KV cache", settings.pages * bytes_per_page, limit, "Lower --pages.")
        return replace(layout, pages=settings.pages)
    free_bytes = memory.get("bytes_limit", 0) - memory.get("bytes_in_use", 0)
    affordable = (free_bytes // 2 or CPU_CACHE_BYTES) // bytes_per_page
    useful = settings.rows * (least + 1)  # with the page that the scheduler keeps spare for each
    return replace(layout, pages=max(least, min(useful, affordable)))


class ModelRunner:
    """Runs the scheduler's pieces through the model, on one device."""

    def __init__(self, model: TrainedModel, layout: Layout) -> None:
        self._layout = layout
        # For each length of piece, the numbers of rows that a batch may be padded to.
        decode_rows = layout.decode_rows + (layout.prefill_rows if layout.chunk == 1 else [])
        self._batch_sizes = {layout.chunk: layout.prefill_rows}
        self._batch_sizes[1] = sorted(set(decode_rows))
        # And the widths of its page table. A GPU's attention gathers every page in the table,
        # unless the paged kernel reads them. Other devices read only the pages in use.
        self._widths = {length: [layout.pages_per_request] for length in self._batch_sizes}
        for length in self._widths:
            is_paged = length == 1 and model.compute.decoding == "paged"
            if model.compute.platform == "gpu" and not is_paged:
                self._widths[length] = layout.table_widths
        self.set_model(model)
        self._pages: Pools | None = None
        device = model.device  # a closure over `self` would keep the weights until a collection
        self._zero_tokens = functools.cache(
            lambda rows: jax.device_put(np.zeros(rows, np.int32), device)
        )

    def set_model(self, model: TrainedModel) -> None:
        self._model = model
        if model.device.platform == "cpu":
            self._weights = in_huge_pages(Weights.of(model.params, model.compute), model.device)
        else:
            self._weights = Weights.of(model.params, model.compute)

    def warm_up(self) -> None:
        """Compiles the step and all the sampling for every shape, by running them on padding."""
        shapes = [
            Shape(rows, length, width)
            for length, sizes in self._batch_sizes.items()
            for rows in sizes
            for width in self._widths[length]
        ]
        with Progress() as progress:
            for done, shape in enumerate(shapes):
                progress.show(f"Compiling shape {done + 1} of {len(shapes)}")
                for needs in sampling.ALL_NEEDS if self._samples(shape) else [sampling.Needs()]:
                    self._dispatch([], shape, needs).tokens.block_until_ready()
        self.copy_page(SCRATCH_PAGE, SCRATCH_PAGE)

    def forget_cache(self) -> None:
        """Drops the KV cache's arrays. The next step makes empty ones."""
        self._pages = None

    def copy_page(self, source: int, target: int) -> None:
        self._pages = _copy_page(self._kv_cache(), np.array([source, target], np.int32))

    def start(self, pieces: list[Piece], length: int) -> Pass:
        """Starts a forward pass over pieces of at most `length` tokens, without waiting for it."""
        shape = self._shape(pieces, length)
        needs = _needs(pieces) if self._samples(shape) else sampling.Needs()
        return self._dispatch(pieces, shape, needs)

    def start_after(self, last: Pass, pieces: list[Piece]) -> Pass | None:
        """Starts decoding pieces whose tokens `last` may still be sampling, if that can be done.

        Penalties and grammars need those tokens on the host, and another size of batch another
        program.
        """
        if not pieces:
            return None
        shape, needs = self._shape(pieces, 1), _needs(pieces)
        if needs.adjustments or shape.rows != last.shape.rows:
            return None
        return self._dispatch(pieces, shape, needs, last)

    def wait(self, started: Pass, pieces: list[Piece]) -> list[Sampled]:
        """Waits for a pass, and returns the token that it sampled after each of these pieces."""
        ids = np.asarray(started.tokens).tolist()
        if started.scores is None:
            return [(ids[started.row_of[piece]], None) for piece in pieces]
        top_counts = [piece.request.sampling.logprobs for piece in started.row_of]
        logprobs = sampling.read_logprobs(started.scores, top_counts)
        rows = [started.row_of[piece] for piece in pieces]
        return [(ids[row], logprobs[row]) for row in rows]

    def _shape(self, pieces: list[Piece], length: int) -> Shape:
        """Returns the smallest shape that holds the pieces."""
        rows = next(size for size in self._batch_sizes[length] if size >= len(pieces))
        size, widths = self._layout.page_size, self._widths[length]
        if len(widths) == 1:
            return Shape(rows, length, widths[0])
        reach = max(end - request.dropped_pages * size for request, _, end in pieces)
        return Shape(rows, length, next(width for width in widths if width * size >= reach))

    def _samples(self, shape: Shape) -> bool:
        """Returns whether the tokens that a pass of this shape samples can ever be needed."""
        return shape.length == 1 or not self._layout.decodes_last

    def _dispatch(
        self, pieces: list[Piece], shape: Shape, needs: sampling.Needs, last: Pass | None = None
    ) -> Pass:
        platform = self._model.compute.platform
        tokens, batch = self._forward(pieces, shape, last)
        # The host works these out while the device runs the model.
        adjustments = self._adjustments(pieces, shape.rows) if needs.adjustments else None
        tokens, scores = sampling.finish(batch, adjustments, tokens, needs, platform)
        if platform != "cpu":
            for result in (tokens, *(scores or ())):
                result.copy_to_host_async()  # or the copy could queue behind the next pass
        return Pass(shape, {piece: row for row, piece in enumerate(pieces)}, tokens, scores)

    def _forward(
        self, pieces: list[Piece], shape: Shape, last: Pass | None
    ) -> tuple[sampling.Tokens, sampling.Batch]:
        config, compute = self._model.config, self._model.compute
        feed = _feed(pieces, shape, last.row_of if last else {})
        last_tokens = last.tokens if last else self._zero_tokens(shape.rows)
        tokens, batch, self._pages = step_for(compute.platform, shape.length > 1)(
            config,
            compute,
            shape.length,
            self._weights,
            self._kv_cache(),
            feed,
            last_tokens,
        )
        return tokens, batch

    def _adjustments(self, pieces: list[Piece], rows: int) -> sampling.Adjustments:
        adjustments = sampling.Adjustments.neutral(rows, self._model.config.vocab_size)
        for row, (request, _, end) in enumerate(pieces):
            if request.steering and end == len(request.ids):
                request.steering.fill(request.ids, *(array[row] for array in adjustments))
        return adjustments

    def _kv_cache(self) -> Pools:
        """Returns each layer's pages, which are allocated when they are first needed."""
        if self._pages is None:
            model, layout = self._model, self._layout
            count = layout.pages + 1  # with the scratch page
            with jax.default_device(model.device):
                pages = empty_pools(model.config, model.compute, count, layout.page_size)
            self._pages = jax.device_put(pages, model.device)
        return self._pages


def _needs(pieces: list[Piece]) -> sampling.Needs:
    return sampling.Needs.of([piece.request for piece in pieces])


def _feed(
    pieces: list[Piece], shape: Shape, last_rows: dict[Piece, int]
) -> Int[np.ndarray, "rows columns"]:
    """Packs the feed, which `step.py` describes. `struct` does that faster than NumPy would."""
    ids_at = HEADER + shape.width
    feed = np.zeros((shape.rows, ids_at + 1 + shape.length), np.int32)
    buffer, row_bytes = feed.data, feed.strides[0]
    for row, (request, start, end) in enumerate(pieces):
        table = request.pages[: shape.width]
        ids = request.ids[start:end] or [~last_rows[Piece(request, start - 1, start)]]
        previous_id = request.ids[start - 1] if start else NO_TOKEN
        values = start, end, request.dropped_pages, *request.settings, *table, previous_id, *ids
        gap = feed.itemsize * (shape.width - len(table))
        form = f"{HEADER + len(table)}i{gap}x{1 + len(ids)}i"
        struct.pack_into(form, buffer, row * row_bytes, *values)
    return feed


@jax.jit(donate_argnums=0)
def _copy_page(pages: Pools, move: Int[Array, "2"]) -> Pools:
    """Copies the page `move[0]` to the page `move[1]`, in every layer."""
    return jax.tree.map(lambda array: array.at[move[1]].set(array[move[0]]), pages)

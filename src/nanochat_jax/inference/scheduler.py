"""The scheduler: decides which tokens each step runs, and gives them pages of the KV cache.

The oldest request always comes first. Four things follow from how a step is planned:

- Continuous batching: a waiting request is admitted as soon as a row and enough pages are free.
- Chunked prefill: a step reads only a few chunks of prompts, so a long one never stalls decoding.
- Prefix caching: a new request starts from the cached pages that match the start of its prompt.
- Preemption: when pages run out, the newest request gives up its own, and is computed again later.

It touches no array, and imports no JAX.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from nanochat_jax.config import Sampling
from nanochat_jax.inference.kv_cache import Layout, PagePool, extend_prefix
from nanochat_jax.inference.steering import Steering


@dataclass(eq=False)
class Request:
    """One sequence that is being generated, and its share of the KV cache."""

    id: int
    ids: list[int]  # the prompt, then what was generated
    sampling: Sampling
    settings: tuple[int, ...] = ()  # the sampling and the seed, as the device takes them
    steering: Steering | None = None  # its penalties, biases and grammar, if it has any
    cached: int = 0  # how many of the ids have been through the model
    pages: list[int] = field(default_factory=list)  # its page table
    dropped_pages: int = 0  # those before `pages`, which no layer's window reaches any more
    prefix: bytes = b""  # the hash of the ids in its full pages


class Piece(NamedTuple):
    """The ids of a request from `start` up to `end`, which make one row of a forward pass."""

    request: Request
    start: int
    end: int


class StepPlan(NamedTuple):
    """What the model runner is to do in one step."""

    copies: list[tuple[int, int]]  # from a page to a page, in this order and before the rest
    prefill: list[Piece]
    decode: list[Piece]


class PrefixMatch(NamedTuple):
    """The start of a prompt that is in the KV cache already."""

    full_pages: list[int]  # that match as a whole
    prefix: bytes  # the hash of their tokens
    partial_page: int  # the one after them, of which only the start matches
    tokens: int  # how many match in all


@dataclass
class Totals:
    """Counts over the scheduler's life, for the server's metrics."""

    fed_tokens: int = 0  # that went through the model
    reused_tokens: int = 0  # that prefix caching spared
    preemptions: int = 0


class Scheduler:
    """Keeps the queue of waiting requests, the list of running ones, and the pool of pages."""

    def __init__(self, layout: Layout, share_prefixes: bool = True) -> None:
        self.layout = layout
        self._share_prefixes = share_prefixes
        self.pool = PagePool(layout.pages)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # the oldest first
        self.totals = Totals()

    def plan(self) -> StepPlan:
        """Plans a step: first the running requests, then as many waiting ones as fit."""
        plan = StepPlan([], [], [])
        for request in self.running:  # preemption shortens the list from its end
            self._schedule(request, plan)
        while self.waiting and len(self.running) < self.layout.rows:
            if not self._admit(plan):
                break
            self._schedule(self.running[-1], plan)
        return plan

    def plan_ahead(self) -> list[Piece]:
        """Returns the next step's decoding, if no request ends first, and gives it its pages.

        Call it after `advance`, while the tokens just sampled are still missing from the ids. It
        returns nothing where pages are short, since only `plan` preempts.
        """
        pieces = []
        for request in self.running:
            start = request.cached
            if start + 1 < len(request.ids):  # it needs a prefill
                continue
            if start == self._end_of_pages(request):
                if not self.pool.free:
                    return []
                request.pages.append(self.pool.take())
            pieces.append(Piece(request, start, start + 1))
        return pieces

    def advance(self, piece: Piece) -> None:
        """Notes that a piece has been through the model, and so is in the KV cache."""
        request, first, end = piece
        size = self.layout.page_size
        for start in range(first - first % size, end, size):
            tokens = request.ids[start : min(start + size, end)]
            if self._share_prefixes:
                page = request.pages[start // size - request.dropped_pages]
                self.pool.remember(page, request.prefix, tokens)
            if len(tokens) == size:
                request.prefix = extend_prefix(request.prefix, tokens)
        request.cached = end
        self.totals.fed_tokens += end - first
        # Release the pages that the sliding window has left behind.
        while request.dropped_pages < self.layout.first_page_seen(end):
            self.pool.release(request.pages.pop(0))
            request.dropped_pages += 1

    def remove(self, request: Request) -> None:
        """Takes a request off its queue, and releases its pages."""
        if request in self.running:
            self.running.remove(request)
        else:
            self.waiting.remove(request)
        # Last page first, so that a prefix is forgotten from its end.
        for page in reversed(request.pages):
            self.pool.release(page)
        request.pages = []
        request.dropped_pages = 0
        request.cached = 0
        request.prefix = b""

    def forget_cache(self) -> None:
        """Empties the pool when the pages' contents are lost. The running requests go too."""
        self.pool = PagePool(self.layout.pages)
        self.running = []

    def _schedule(self, request: Request, plan: StepPlan) -> None:
        """Adds a request's next tokens to the plan: one to decode, or chunks to prefill."""
        layout, start = self.layout, request.cached
        if start + 1 == len(request.ids):
            if start < self._end_of_pages(request) or self._allocate(request):
                plan.decode.append(Piece(request, start, start + 1))
            return
        spare_chunks = layout.chunks - len(plan.prefill)
        if layout.is_recurrent:
            spare_chunks = min(spare_chunks, 1)
        if spare_chunks and self._allocate(request):
            end_of_ids = len(request.ids) - 1 if layout.decodes_last else len(request.ids)
            end = min(end_of_ids, start + spare_chunks * layout.chunk, self._end_of_pages(request))
            for first in range(start, end, layout.chunk):
                plan.prefill.append(Piece(request, first, min(first + layout.chunk, end)))

    def _end_of_pages(self, request: Request) -> int:
        """Returns the first position that the request has no page for."""
        return (request.dropped_pages + len(request.pages)) * self.layout.page_size

    def _allocate(self, request: Request) -> bool:
        """Gives a request pages for its ids, and preempts the newest request while none is free.

        Returns False if the one preempted was this request itself.
        """
        needed = self._pages_needed(request, request.dropped_pages)
        while len(request.pages) < needed:
            if self.pool.free:
                request.pages.append(self.pool.take())
                continue
            newest = self.running[-1]
            self.remove(newest)
            self.waiting.appendleft(newest)
            self.totals.preemptions += 1
            if newest is request:
                return False
        return True

    def _pages_needed(self, request: Request, dropped_pages: int) -> int:
        spanned = -(-len(request.ids) // self.layout.page_size)
        return min(spanned - dropped_pages, self.layout.pages_per_request)

    def _admit(self, plan: StepPlan) -> bool:
        """Starts the next waiting request from its longest cached prefix, unless it should wait."""
        request, layout = self.waiting[0], self.layout
        match = self._match_prefix(request.ids)
        if match.tokens + 1 < len(request.ids):  # it needs a prefill
            is_prefill_full = len(plan.prefill) == layout.chunks
            if is_prefill_full or self._will_be_cached(request.ids, match.tokens, plan):
                return False
        dropped_pages = layout.first_page_seen(match.tokens)
        shared = match.full_pages[dropped_pages:]
        already_held = sum(self.pool.is_held(page) for page in shared)
        needed = self._pages_needed(request, dropped_pages) - already_held
        # A spare page for each running request, or the newcomer would soon be preempted.
        if needed + len(self.running) > self.pool.free:
            return False

        for page in shared:
            self.pool.hold(page)
        request.pages = shared
        request.dropped_pages = dropped_pages
        request.cached = match.tokens
        request.prefix = match.prefix
        if match.tokens % layout.page_size:  # copy on write: the rest of this page will differ
            request.pages.append(self.pool.take())
            plan.copies.append((match.partial_page, request.pages[-1]))
        self.totals.reused_tokens += match.tokens
        self.running.append(self.waiting.popleft())
        return True

    def _match_prefix(self, ids: list[int]) -> PrefixMatch:
        """Looks up the longest start of `ids` that is in the KV cache.

        The last id is left out: it has to go through the model, for its logits.
        """
        size = self.layout.page_size
        prefix = b""
        full_pages: list[int] = []
        while True:
            start = len(full_pages) * size
            tokens = ids[start : min(start + size, len(ids) - 1)]
            page, length = self.pool.find(prefix, tokens)
            if length < size:
                length = 0 if self.layout.is_recurrent else length
                return PrefixMatch(full_pages, prefix, page, start + length)
            full_pages.append(page)
            prefix = extend_prefix(prefix, tokens)

    def _will_be_cached(self, ids: list[int], cached: int, plan: StepPlan) -> bool:
        """Returns whether this step prefills more of `ids` anyway, as for samples of one prompt."""
        end = min(cached + self.layout.page_size, len(ids) - 1)
        return self._share_prefixes and any(
            piece.start <= cached < piece.end and piece.request.ids[:end] == ids[:end]
            for piece in plan.prefill
        )

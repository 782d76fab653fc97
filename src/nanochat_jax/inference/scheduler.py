"""Decides which tokens each step feeds, and gives them pages. The oldest request comes first."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from nanochat_jax.config import Sampling
from nanochat_jax.inference.kv_cache import Layout, PagePool, extend_prefix


@dataclass(eq=False)
class Request:
    id: int
    ids: list[int]  # the prompt, then what was generated
    sampling: Sampling
    settings: tuple[int, ...] = ()  # the sampling and the seed, as the device takes them
    counts: dict[int, int] = field(default_factory=dict)  # of the tokens sampled, for penalties
    cached: int = 0  # how many of the ids have been through the model
    pages: list[int] = field(default_factory=list)
    dropped_pages: int = 0  # those before `pages`, which no layer's window reaches any more
    prefix: bytes = b""  # the digest of the ids in its full pages


class Piece(NamedTuple):
    """The ids of a request from `start` up to `end`, which make one row of a forward pass."""

    request: Request
    start: int
    end: int


class Plan(NamedTuple):
    copies: list[tuple[int, int]]  # from a page to a page, in this order and before the rest
    prefill: list[Piece]
    decode: list[Piece]


@dataclass
class Totals:
    fed_tokens: int = 0
    reused_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(self, layout: Layout, share_prefixes: bool = True) -> None:
        self.layout, self._share_prefixes = layout, share_prefixes
        self.pool = PagePool(layout.pages)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.totals = Totals()

    def remove(self, request: Request) -> None:
        (self.running if request in self.running else self.waiting).remove(request)
        # Last page first, so that a prefix is forgotten from its end.
        for page in reversed(request.pages):
            self.pool.release(page)
        request.pages, request.cached, request.dropped_pages, request.prefix = [], 0, 0, b""

    def forget_cache(self) -> None:
        """For when the pages' contents are lost. The running requests go with them."""
        self.pool, self.running = PagePool(self.layout.pages), []

    def plan(self) -> Plan:
        plan = Plan([], [], [])
        for request in self.running:  # pre-emption shortens the list from its end
            self._feed(request, plan)
        while self.waiting and len(self.running) < self.layout.rows and self._admit(plan):
            self._feed(self.running[-1], plan)
        return plan

    def advance(self, piece: Piece) -> None:
        """Notes that a piece has been through the model."""
        request, size = piece.request, self.layout.page_size
        for start in range(piece.start - piece.start % size, piece.end, size):
            tokens = request.ids[start : min(start + size, piece.end)]
            if self._share_prefixes:
                page = request.pages[start // size - request.dropped_pages]
                self.pool.remember(page, request.prefix, tokens)
            if len(tokens) == size:
                request.prefix = extend_prefix(request.prefix, tokens)
        request.cached = piece.end
        self.totals.fed_tokens += piece.end - piece.start
        while request.dropped_pages < self.layout.first_page_seen(request.cached):
            self.pool.release(request.pages.pop(0))
            request.dropped_pages += 1

    def _feed(self, request: Request, plan: Plan) -> None:
        layout, start = self.layout, request.cached
        if start + 1 == len(request.ids):
            if self._make_room(request):
                plan.decode.append(Piece(request, start, start + 1))
        elif (spare := layout.chunks - len(plan.prefill)) and self._make_room(request):
            room = (request.dropped_pages + len(request.pages)) * layout.page_size
            end = min(len(request.ids), start + spare * layout.chunk, room)
            for first in range(start, end, layout.chunk):
                plan.prefill.append(Piece(request, first, min(first + layout.chunk, end)))

    def _make_room(self, request: Request) -> bool:
        """Gives it pages for its ids. If they run out, the newest request waits and starts over."""
        wanted = self._pages_wanted(request, request.dropped_pages)
        while len(request.pages) < wanted:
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

    def _pages_wanted(self, request: Request, dropped: int) -> int:
        spanned = -(-len(request.ids) // self.layout.page_size)
        return min(spanned - dropped, self.layout.pages_per_request)

    def _admit(self, plan: Plan) -> bool:
        """Starts the next request from the longest prefix in the cache, unless it should wait."""
        request, layout = self.waiting[0], self.layout
        whole, prefix, partial, cached = self._look_up(request.ids)
        if cached + 1 < len(request.ids) and (
            len(plan.prefill) == layout.chunks or self._is_coming(request.ids, cached, plan)
        ):
            return False
        dropped = layout.first_page_seen(cached)
        shared = whole[dropped:]
        needed = self._pages_wanted(request, dropped) - sum(map(self.pool.is_held, shared))
        # A spare page for each running request, or the newcomer would soon be pre-empted.
        if needed + len(self.running) > self.pool.free:
            return False
        for page in shared:
            self.pool.hold(page)
        request.pages, request.dropped_pages = shared, dropped
        request.cached, request.prefix = cached, prefix
        if cached % layout.page_size:  # the rest of this page will differ, so it needs its own
            request.pages.append(self.pool.take())
            plan.copies.append((partial, request.pages[-1]))
        self.totals.reused_tokens += cached
        self.running.append(self.waiting.popleft())
        return True

    def _look_up(self, ids: list[int]) -> tuple[list[int], bytes, int, int]:
        """The cached pages that match in whole, their digest, one in part, and their tokens.

        The last id is left out: it has to be fed, for its logits.
        """
        size, prefix = self.layout.page_size, b""
        whole: list[int] = []
        while True:
            start = len(whole) * size
            tokens = ids[start : min(start + size, len(ids) - 1)]
            page, length = self.pool.find(prefix, tokens)
            if length < size:
                return whole, prefix, page, start + length
            whole.append(page)
            prefix = extend_prefix(prefix, tokens)

    def _is_coming(self, ids: list[int], cached: int, plan: Plan) -> bool:
        """Whether this step computes more of these ids anyway, as for samples of one prompt."""
        end = min(cached + self.layout.page_size, len(ids) - 1)
        return self._share_prefixes and any(
            piece.start <= cached < piece.end and piece.request.ids[:end] == ids[:end]
            for piece in plan.prefill
        )

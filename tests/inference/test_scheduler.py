"""The scheduler against a stand-in for the device, whose pages hold whole prefixes."""

import random
from dataclasses import replace

import pytest

from nanochat_jax.config import Sampling
from nanochat_jax.inference.kv_cache import Layout
from nanochat_jax.inference.scheduler import Request, Scheduler

LAYOUT = Layout(context=32, rows=4, pages=40, page_size=4, chunk=4, chunks=2)


class Device:
    def __init__(self, layout=LAYOUT, share_prefixes=True, has_tools=False):
        self.has_tools = has_tools
        self.ahead = []  # the pieces that have been decoded ahead of their step
        self.scheduler, self.slots, self.ends = Scheduler(layout, share_prefixes), {}, {}

    def add(self, ids, new_tokens):
        request = Request(len(self.ends), list(ids), Sampling())
        self.ends[request] = len(ids) + new_tokens
        self.scheduler.waiting.append(request)
        return request

    @property
    def live(self):
        return [*self.scheduler.running, *self.scheduler.waiting]

    def slot(self, request, position):
        number, offset = divmod(position, self.scheduler.layout.page_size)
        assert number >= request.dropped_pages
        return request.pages[number - request.dropped_pages], offset

    def run(self, pieces):
        def ids(request):  # with the token that only the device knows yet
            return [*request.ids, sum(request.ids) % 3]

        for request, start, end in pieces:
            for position in range(start, end):
                self.slots[self.slot(request, position)] = ids(request)[: position + 1]
        for request, start, end in pieces:
            for seen in range(max(0, start - self.scheduler.layout.context), end):
                assert self.slots[self.slot(request, seen)] == ids(request)[: seen + 1]

    def deliver(self, pieces):
        for request, _, end in pieces:
            if end == len(request.ids):
                request.ids.append(sum(request.ids) % 3)
                if len(request.ids) >= self.ends[request]:
                    self.scheduler.remove(request)
                elif self.has_tools and sum(request.ids) % 7 == 0:
                    request.ids += [2, 1, 2]

    def step(self):
        preemptions = self.scheduler.totals.preemptions
        plan, layout = self.scheduler.plan(), self.scheduler.layout
        ahead, self.ahead = self.ahead, []
        if self.scheduler.totals.preemptions > preemptions:
            ahead = []
        assert len(plan.prefill) <= layout.chunks and len(plan.decode) <= layout.rows
        assert plan.prefill or plan.decode or not self.live
        assert all(len(request.pages) <= layout.pages_per_request for request in self.live)
        for source, target in plan.copies:
            for offset in range(layout.page_size):
                self.slots[target, offset] = self.slots.get((source, offset))
        self.run(plan.prefill)
        for piece in plan.prefill:
            assert not layout.decodes_last or piece.end < len(piece.request.ids)
            self.scheduler.advance(piece)
        self.deliver(plan.prefill)
        decode = [piece for piece in plan.decode if piece in ahead]
        if not decode:
            self.run(decode := plan.decode)
        for piece in decode:
            self.scheduler.advance(piece)
        if decode and layout.decodes_last:  # as on an accelerator
            self.ahead = self.scheduler.plan_ahead()
            self.run(self.ahead)
        self.deliver(decode)
        held = {page for request in self.live for page in request.pages}
        assert len(held) + self.scheduler.pool.free == layout.pages and 0 not in held
        return plan

    def drain(self):
        for _ in range(20_000):
            if not self.live:
                return
            self.step()
        pytest.fail("the requests never ended")


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("seed", range(150))
def test_every_token_sees_its_own_window_and_no_page_leaks(seed, runs_ahead):
    rng = random.Random(seed)
    context, size = rng.randint(1, 24), rng.randint(1, 6)
    pages = -(-context // size) + 1 + rng.choice([0, 1, 3, 10, 50])
    layout = Layout(context, rng.randint(1, 5), pages, size, rng.randint(1, 7), rng.randint(1, 3))
    layout = replace(layout, decodes_last=runs_ahead and seed % 3 > 0)
    device, earlier = Device(layout, share_prefixes=seed % 5 > 0, has_tools=seed % 2), [[]]
    for _ in range(150):
        if rng.random() < 0.25:
            start = rng.choice(earlier)[: rng.randint(0, context)]
            ids = (start + rng.choices(range(3), k=rng.randint(not start, 8)))[:context]
            earlier.append(device.add(ids, rng.randint(1, 2 * context)).ids)
        if device.live and rng.random() < 0.08:
            device.scheduler.remove(rng.choice(device.live))
        device.step()
    device.drain()
    assert device.scheduler.pool.free == pages


def test_a_long_prompt_never_stalls_a_request_that_is_decoding():
    device = Device()
    first = device.add([1], 20)
    device.step()
    device.add([2] * 32, 1)
    plans = [device.step() for _ in range(4)]
    assert [[piece.request for piece in plan.decode] for plan in plans] == [[first]] * 4
    assert [plan.prefill[-1].end for plan in plans] == [8, 16, 24, 32]


@pytest.mark.parametrize(("share_prefixes", "fed"), [(True, 30 + 3), (False, 4 * 30)])
def test_samples_of_one_prompt_read_it_once(share_prefixes, fed):
    device = Device(share_prefixes=share_prefixes)
    for _ in range(4):
        device.add(range(30), 1)
    device.drain()
    assert device.scheduler.totals.fed_tokens == fed


def test_the_next_turn_reads_only_what_is_new():
    device = Device()
    first = device.add(range(10), 9)
    device.drain()
    device.add([*first.ids, 7, 7, 7], 1)
    device.drain()
    assert (device.scheduler.totals.reused_tokens, device.scheduler.totals.fed_tokens) == (18, 22)


def test_the_newest_request_gives_way_when_pages_run_out():
    device = Device(Layout(context=32, rows=4, pages=9, page_size=4, chunk=4, chunks=2))
    old, new = device.add([1], 30), device.add([2], 30)
    while not device.scheduler.totals.preemptions:
        device.step()
    assert (device.scheduler.running, list(device.scheduler.waiting)) == ([old], [new])
    device.drain()
    assert len(old.ids) == len(new.ids) == 31

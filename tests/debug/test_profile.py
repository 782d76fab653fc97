import json
import time
from dataclasses import replace

import jax
import pytest
from helpers import PLANTED, TINY, tiny

from nanochat_jax.data.mixture import MixedRows
from nanochat_jax.debug import profile as profiling
from nanochat_jax.debug.profile import describe, profile
from nanochat_jax.debug.trace import Program, Span, share_time


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setitem(profiling.SIZES, "cpu", (256, 2**22))
    monkeypatch.setattr(profiling, "ROUNDS", 2)
    monkeypatch.setattr(profiling, "MOST_STEPS", 2)


def test_a_moment_is_shared_among_the_spans_that_cover_it():
    spans = [("a", 0, 4), ("b", 2, 6), ("a", 8, 9), ("c", 3, 3)]
    found = share_time((key, Span(key, start, end, "")) for key, start, end in spans)
    assert found == {"a": 2 + 1 + 1, "b": 1 + 2, "c": 0}


def test_an_operations_place_flops_and_bytes_come_from_the_compiled_text():
    def loss(w, x):
        with jax.named_scope("blocks.3.mlp"):
            return ((x @ w) ** 2).sum()

    w, x = jax.numpy.ones((64, 96)), jax.numpy.ones((128, 64))
    program = Program(jax.jit(jax.grad(loss)).lower(w, x).compile().as_text(), {"blocks.3.mlp"})
    products = {op.label: op for op in map(program.operation, program._all) if op and op.flops}
    assert set(products) == {"blocks.3.mlp: product", "blocks.3.mlp, backward: product"}
    for op in products.values():
        assert (op.flops, op.bytes) == (2 * 128 * 64 * 96, 4 * (64 * 96 + 128 * 64 + 128 * 96))


def test_a_profile_counts_every_turn_of_a_loop_and_writes_a_trace(cli, base, data, tmp_path):
    trace = tmp_path / "trace.json"
    command = ["profile", base, "--data", data, "--trace", trace, "--json", "--operations", 999]
    once = json.loads(cli(*command)[1])
    found = json.loads(cli(*command, "--system.micro-batch-rows", 2)[1])
    assert found["flops"] == once["flops"] > 0.8 * once["model_flops"]
    assert once["compiler_flops"] > 0.9 * once["flops"] > 1.5 * found["compiler_flops"]
    up = next(op for op in found["operations"] if op["name"] == "blocks.*.mlp.up: product")
    assert (up["part"], up["calls"], up["flops"]) == ("mlp", 2 * 4, 2 * 2 * 512 * 32 * 128)
    timed = sum(op["seconds"] for op in found["operations"])
    parts = found["parts"]
    assert timed == pytest.approx(sum(parts.values()) - parts["data"] - parts["idle"])
    assert all(parts[part] > 0 for part in ("data", "attention", "mlp", "loss", "optimizer"))
    assert "blocks.*.mlp.up: product" in describe(found)

    events = [e for e in json.loads(trace.read_text())["traceEvents"] if e["ph"] == "X"]
    assert {"data", "step", "blocks.1.mlp.up: product"} <= {event["name"] for event in events}
    ends = {}
    for event in events:  # Perfetto drops a span that overlaps another of its lane
        assert event["ts"] >= ends.get(event["tid"], 0) - 0.002
        ends[event["tid"]] = event["ts"] + event["dur"]
    trace.write_text("mine")
    assert cli(*command)[0] == 2 and trace.read_text() == "mine"


def test_a_slowdown_shows_up_in_its_own_part(data, monkeypatch):
    """By a wide margin, and by shares. benchmarks/insight.py has the times."""
    monkeypatch.setenv("PLANTED", "slow:1")
    config = replace(
        tiny(steps=9, optimizer="adamw"), model=replace(TINY, architecture=str(PLANTED))
    )
    found = profile(config, [data])
    flops = {op["name"]: op for op in found["operations"]}["blocks.*.mlp, backward: product"]
    assert flops["part"] == "mlp" and found["parts"]["mlp"] > found["parts"]["loss"]

    between = MixedRows.between
    monkeypatch.setattr(MixedRows, "between", lambda *rows: time.sleep(0.5) or between(*rows))
    found = profile(config, [data])
    assert found["parts"]["data"] >= 0.5 and found["bound"] == "host"

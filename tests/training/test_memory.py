"""`plan`, the choice of a micro-batch, and MFU."""

import json
from dataclasses import replace

import pytest
from helpers import TINY, tiny, values
from reference import DIAL

from nanochat_jax.debug.plan import shape_of
from nanochat_jax.model.params import flops_per_token
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime import hardware
from nanochat_jax.training import memory, plan, step
from nanochat_jax.training.dry_run import DryRun
from nanochat_jax.training.memory import peak_bytes
from nanochat_jax.training.pretrain import pretrain


@pytest.fixture
def planned(cli):
    return lambda *flags: json.loads(cli("plan", *flags, "--json")[1])


def test_the_figures_are_upstreams_and_the_hours_follow_from_them(planned, cli):
    [expected] = [row for row in DIAL["depths"] if row["depth"] == 20]
    found = planned("--model.depth", 20, "--mfu", 0.5, "--price", 2)
    assert found["parameters"] == expected["parameters"]["total"] and found["compiled"] is False
    for key in ("batch_tokens", "steps", "flops_per_token"):
        assert found[key] == expected[key]
    assert found["tokens"] == expected["steps"] * expected["batch_tokens"]
    hours = found["tokens"] * expected["flops_per_token"] / (8 * 0.5 * 989e12) / 3600
    assert (found["hours"], found["cost"]) == pytest.approx((hours, 16 * hours))
    rows = found["micro_batch_rows"] * found["micro_batches"] * 8
    assert rows * 2048 == found["batch_tokens"] and found["bytes_per_device"] < 60e9
    assert f"${16 * hours:.2f}" in cli("plan", "--model.depth", 20, "--mfu", 0.5, "--price", 2)[1]


def test_less_memory_means_fewer_rows_then_remat_then_split_weights(planned):
    large, small = (planned("--model.depth", 12, "--hardware", name) for name in ("h200", "l4"))
    assert large["micro_batch_rows"] > small["micro_batch_rows"] and not small["remat"]
    found = planned("--preset", "xlarge", "--hardware", "v6e", "--devices", 32)
    assert (found["sharding"], found["remat"], found["fits"]) == ("full", True, True)
    found = planned("--preset", "xlarge", "--devices", 1)
    assert not found["fits"] and "It doesn't fit" in found["warnings"][0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hardware", "h101"], "Did you mean h100"),
        (["--mfu", 40], "a share such as 0.4"),
        (["--topology", "v6e-7"], "The sizes of v6e are 4, 8,"),
        (["--topology", "h100-8"], "such as v6e-8"),
        (["--topology", "v6e-8", "--devices", 4], "Leave out"),
        (["--hardware", "a100", "--system.fp8"], "a100 has no FP8"),
        (["--device", "tpu"], "--hardware or --topology"),
    ],
)
def test_mistakes(cli, flags, message):
    status, _, messages = cli("plan", *flags)
    assert status == 2 and message in messages


def test_the_shapes_of_slices():
    names = "v6e-8", "v5litepod-256", "v4-8", "v5p-64"
    assert [shape_of(name)[1] for name in names] == [[2, 4], [16, 16], [2, 2, 1], [2, 4, 4]]


def test_the_compiler_has_the_last_word_on_what_fits(monkeypatch, capsys):
    config = replace(tiny(steps=5), model=TINY.resolve(256))
    largest = DryRun(config)
    monkeypatch.setattr(memory, "estimate", lambda *_: 0)
    monkeypatch.setattr(plan, "memory_limit", lambda _: peak_bytes(largest.compiled))
    assert (largest.plan.micro_batch_rows, DryRun(config).plan.micro_batch_rows) == (8, 4)
    assert "8 rows at a time don't fit" in capsys.readouterr().err


def test_the_cpus_step_needs_less_room_than_in_xlas_own_order_and_gives_the_same(monkeypatch):
    config = replace(tiny(steps=5), model=TINY.resolve(256))
    ours = DryRun(config)
    monkeypatch.setattr(step, "COMPILER_OPTIONS", {})
    plain = DryRun(config)
    for run in (ours, plain, ours, plain):
        run.step()
    assert peak_bytes(ours.compiled) < peak_bytes(plain.compiled)
    for key in ("loss", "grad_norm"):
        assert float(ours.metrics[key]) == float(plain.metrics[key])


@pytest.mark.parametrize(
    ("kind", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA L4", 121),
        ("TPU v5 lite", 197),
        ("TPU v5", 459),
        ("TPU v6 lite", 918),
        ("NVIDIA L40", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("cpu", None),
    ],
)
def test_peaks(kind, teraflops):
    assert hardware.peak_flops(kind, "bfloat16") == (teraflops and teraflops * 1e12)


def test_a_run_logs_its_mfu_only_where_the_peak_is_known(base, data, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "peak_flops", lambda *_: 1e11)
    result = pretrain(data, tmp_path, tiny(steps=3))
    flops = 512 * flops_per_token(Run.open(tmp_path).model)
    expected = [flops / seconds / 1e11 for seconds in values(tmp_path, "seconds")]
    assert values(tmp_path, "mfu") == pytest.approx(expected)
    assert result["mfu"] == pytest.approx(sorted(expected)[1])
    assert Run.open(base).result()["mfu"] is None

"""`plan`, the choice of a micro-batch, and MFU."""

import importlib.util
import json
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
from helpers import TINY, plan_of, tiny, values
from reference import DIAL

from nanochat_jax.config import SystemConfig
from nanochat_jax.debug import absent_devices
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.model.kernels import Compute
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime import hardware
from nanochat_jax.training import memory, plan, step
from nanochat_jax.training.dry_run import DryRun
from nanochat_jax.training.memory import peak_bytes
from nanochat_jax.training.pretrain import pretrain


@pytest.fixture(autouse=True)
def _own_variables(monkeypatch):
    """`plan` reads some, and sets one that later tests must not see."""
    others = {name: value for name, value in os.environ.items() if "MEM_FRACTION" not in name}
    monkeypatch.setattr(os, "environ", others)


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
    for key in ("compile_seconds", "compiled_attention", "collectives", "fp8_products"):
        assert found[key] is None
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
        (["--topology", "l4-8"], "The kinds are a100-40gb, a100, h100,"),
        (["--topology", "h100"], "such as h100-8 or v6e-8"),
        (["--topology", "h100-0"], "such as h100-8 or v6e-8"),
        (["--topology", "h100-8000000"], "at most 16,384 GPUs"),
        (["--topology", "v6e-8", "--devices", 4], "Leave out"),
        (["--hardware", "a100", "--system.fp8"], "a100 has no FP8"),
        (["--device", "tpu"], "--hardware or --topology"),
    ],
)
def test_mistakes(cli, flags, message):
    status, _, messages = cli("plan", *flags)
    assert status == 2 and message in messages


def test_without_the_gpu_compiler_one_message_says_what_to_install(cli, monkeypatch):
    def as_without_the_plugin(*_, **__):
        raise NotImplementedError("topology not implemented for cuda")

    if importlib.util.find_spec("jax_plugins"):
        monkeypatch.setattr(absent_devices.topologies, "get_topology_desc", as_without_the_plugin)
    status, output, messages = cli("plan", "--topology", "h100-8")
    assert (status, output, messages.count("\n")) == (2, "", 1)
    assert "pip install '.[cuda]'" in messages


def test_the_shapes_of_slices():
    slices = ("v6e", 8), ("v5e", 256), ("v4", 8), ("v5p", 64)
    sides = [absent_devices.slice_sides(*name) for name in slices]
    assert sides == [[2, 4], [16, 16], [2, 2, 1], [2, 4, 4]]


@pytest.mark.parametrize("name", hardware.GPU_SHARE_VARIABLES)
def test_a_gpus_memory_is_the_share_that_jax_would_take(planned, cli, monkeypatch, name):
    h100 = 84_942_979_072  # what CUDA reports
    assert planned("--model.depth", 2)["memory_per_device"] == pytest.approx(0.75 * h100, rel=1e-3)
    tpu = hardware.HARDWARE["v6e"].usable_bytes
    monkeypatch.setenv(name, ".9")
    assert planned("--model.depth", 2)["memory_per_device"] == pytest.approx(0.9 * h100, rel=1e-3)
    assert hardware.HARDWARE["v6e"].usable_bytes == tpu
    for mistake in ("90", "most"):
        monkeypatch.setenv(name, mistake)
        status, _, messages = cli("plan", "--model.depth", 2)
        assert status == 2 and f"{name} is a share such as 0.9" in messages


def test_a_card_without_bfloat16_is_neither_sent_to_it_nor_measured_by_it(planned):
    def cures(capability):
        device = SimpleNamespace(platform="gpu", compute_capability=capability)
        on_cpu = plan_of(TINY.resolve(256), 1, Compute("float32", "gpu"))
        return memory.cures(replace(on_cpu, placement=SimpleNamespace(count=1, device=device)))

    assert "bfloat16" in cures("8.0") and "bfloat16" not in cures("7.5")
    t4 = planned("--model.depth", 2, "--hardware", "t4", "--devices", 1, "--mfu", 1)
    assert t4["dtype"] == "float32" and not any("bfloat16" in note for note in t4["warnings"][1:])
    assert t4["hours"] == pytest.approx(t4["flops"] / 8.1e12 / 3600)
    assert hardware.peak_flops("Tesla T4", "float32") == 8.1e12
    assert hardware.peak_flops("NVIDIA L4", "float32") is None


@pytest.mark.parametrize(("excess", "rows"), [(0.9, 8), (1.15, 8), (1.25, 4)])
def test_the_first_plan_gets_the_benefit_of_the_estimates_error(monkeypatch, excess, rows):
    """In the last case the compiler is spared a step that can't fit."""
    room = memory.USABLE_SHARE * 1e9
    monkeypatch.setattr(memory, "estimate", lambda p: excess * room * p.micro_batch_rows / 8)
    draft = replace(plan_of(TINY.resolve(256), 8), memory_limit=1e9)
    chosen = plan.fit_to_memory(draft, SystemConfig())
    assert (chosen.micro_batch_rows, chosen.smaller().micro_batch_rows) == (rows, rows // 2)


def test_a_plan_by_the_estimate_alone_names_what_may_fit_and_counts_on_less(planned, monkeypatch):
    room = memory.USABLE_SHARE * hardware.HARDWARE["h100"].usable_bytes
    monkeypatch.setattr(memory, "estimate", lambda p: int(1.1 * room * p.micro_batch_rows / 16))
    figures = planned("--model.depth", 2, "--train.batch-tokens", 2**19)
    assert (figures["micro_batch_rows"], figures["fits"]) == (8, True)
    assert figures["warnings"][0].startswith("16 rows at a time, with remat off, may fit")
    # A sharding can't be taken back, so it has to fit by the estimate itself.
    monkeypatch.setattr(memory, "estimate", lambda p: 1.1 * room * (p.placement.level != "full"))
    assert planned("--model.depth", 2)["sharding"] == "full"


def test_the_compiler_has_the_last_word_on_what_fits(monkeypatch, capsys):
    config = replace(tiny(steps=5), model=TINY.resolve(256))
    largest = DryRun(config)
    monkeypatch.setattr(memory, "estimate", lambda *_: 0)
    monkeypatch.setattr(plan, "memory_limit", lambda _: peak_bytes(largest.compiled))
    assert (largest.plan.micro_batch_rows, DryRun(config).plan.micro_batch_rows) == (8, 4)
    assert "8 rows at a time don't fit" in capsys.readouterr().err

    monkeypatch.setattr(memory, "estimate", lambda p: 10**12 + p.micro_batch_rows)
    monkeypatch.setattr(plan, "memory_limit", lambda _: 2 * peak_bytes(largest.compiled))
    assert DryRun(config).plan.choices() == largest.plan.choices()
    assert "leave room. Compiling a faster step." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("bytes_a_row", "tried"),
    [
        (100, [1, 8]),
        (200, [1, 4]),
        (1000, [1]),
        (None, [1, 8, 4]),  # the count grows faster than the estimate, and 8 rows are tried once
    ],
)
def test_the_compiler_overrules_an_estimate_that_is_far_too_high(monkeypatch, bytes_a_row, tried):
    compiled_rows = []

    def make_step(device_plan, _):
        compiled_rows.append(rows := device_plan.micro_batch_rows)
        lowered = SimpleNamespace(compile=lambda _: rows * (bytes_a_row or 20 * rows))
        return SimpleNamespace(lower=lambda *_: lowered)

    monkeypatch.setattr(step, "make_step", make_step)
    monkeypatch.setattr(memory, "peak_bytes", lambda counted: counted)
    monkeypatch.setattr(memory, "estimate", lambda p: 5000 * p.micro_batch_rows)
    draft = replace(plan_of(TINY.resolve(256), 8), memory_limit=1000)
    first = plan.fit_to_memory(draft, SystemConfig(remat="off"))
    chosen, _ = step.compile_step(first, None, None, {}, {})
    assert compiled_rows == tried and chosen.micro_batch_rows == tried[-1]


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
        ("NVIDIA L40", 181),
        ("NVIDIA L40S", 362),
        ("NVIDIA A10G", 70),
        ("NVIDIA A10", 125),
        ("NVIDIA RTX A4000", None),
        ("Tesla T4", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("cpu", None),
    ],
)
def test_peaks(kind, teraflops):
    assert hardware.peak_flops(kind, "bfloat16") == (teraflops and teraflops * 1e12)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA GH200 144G HBM3e", "gh200-144gb"),
        ("NVIDIA H200 NVL", "h200-nvl"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA A100 80GB PCIe", "a100"),
        ("NVIDIA A100-PCIE-40GB", "a100-40gb"),
        ("NVIDIA A40", "a40"),
        *[(gpu.device_kind, name) for name, gpu in absent_devices.GPUS.items()],
    ],
)
def test_cards_with_like_names_are_told_apart(kind, name):
    assert hardware.identify(kind) is hardware.HARDWARE[name]


def test_a_run_logs_its_mfu_only_where_the_peak_is_known(base, data, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "peak_flops", lambda *_: 1e11)
    result = pretrain(data, tmp_path, tiny(steps=3))
    flops = 512 * flops_per_token(Run.open(tmp_path).model)
    expected = [flops / seconds / 1e11 for seconds in values(tmp_path, "seconds")]
    assert values(tmp_path, "mfu") == pytest.approx(expected)
    assert result["mfu"] == pytest.approx(sorted(expected)[1])
    assert Run.open(base).result()["mfu"] is None

"""The real GPU compiler, on a CPU. These tests fail without JAX's CUDA build, and never skip.

A training step takes half a minute to compile, so tests that can share one ask for the same flags.
"""

import functools
import json
import os
import re
import subprocess
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from helpers import COMMAND
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from nanochat_jax.cli.debug import PlanFlags
from nanochat_jax.cli.flags import parse_pretraining
from nanochat_jax.config import ModelConfig
from nanochat_jax.debug import hlo
from nanochat_jax.debug import plan as planning
from nanochat_jax.debug.absent_devices import absent_devices
from nanochat_jax.debug.trace import Program
from nanochat_jax.inference.step import lower_decoding
from nanochat_jax.model.kernels import Compute, fp8
from nanochat_jax.model.kernels.selection import DECODING, fp8_layers
from nanochat_jax.model.params import param_shapes
from nanochat_jax.runtime.sharding import AXIS, Placement
from nanochat_jax.training.step import COMPILER_OPTIONS

pytestmark = pytest.mark.gpu_compiler

# The smallest model whose matrices suit FP8. Each of 8 devices gets two micro-batches.
SMALL = (
    "--model.depth 1 --model.width 128 --model.context 256 --model.vocab-size 1024 "
    "--train.batch-tokens 16384 --train.steps 10 --system.micro-batch-rows 4"
)
BFLOAT16 = f"{SMALL} --topology h100-8"
FP8_AND_FSDP = f"{BFLOAT16} --system.fp8 --system.sharding full"
DEPTH_4 = "--topology h100-8 --model.depth 4"
DECODER = ModelConfig(depth=2, context=256).resolve(1024)


@pytest.fixture(scope="module")
def training_step():
    """Plans for the flags. Gives the `figures`, `plan`, `compiled` and `program`."""
    compile_step = planning.compile_for_absent_devices

    @functools.cache
    def planned(flags):
        step = SimpleNamespace()

        def compile_and_keep(plan, schedule):
            step.plan, step.compiled = compile_step(plan, schedule)
            step.schedule = schedule
            return step.plan, step.compiled

        parsed, config = parse_pretraining(PlanFlags, "plan", flags.split())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(planning, "compile_for_absent_devices", compile_and_keep)
            step.figures = planning.plan(config, parsed.rental)
        step.program = hlo.read(step.compiled.as_text())
        return step

    return planned


@pytest.fixture(scope="module")
def on_h100():
    """Turns a tree of arrays or shapes into shapes on one H100, for a jitted function's `lower`."""
    return Placement.over(absent_devices("h100-1")).weight_layout


def program_of(lowered, options=COMPILER_OPTIONS["gpu"]):
    return hlo.read(lowered.compile(options).as_text())


def decoding_programs(kernel, rows):
    compute = Compute("bfloat16", "gpu", "cudnn", kernel)
    h100 = Placement.over(absent_devices("h100-1"))
    with jax.sharding.use_abstract_mesh(h100.mesh.abstract_mesh):  # Pallas reads the card from it
        return lower_decoding(DECODER, compute, h100.device, rows)


def bfloat16(*sides):
    return jax.ShapeDtypeStruct(sides, jnp.bfloat16)


def test_a_step_for_eight_h100s_has_its_memory_and_its_collectives(training_step):
    figures = training_step(BFLOAT16).figures
    assert (figures["compiled"], figures["fits"], figures["devices"]) == (True, True, 8)
    assert (figures["dtype"], figures["sharding"]) == ("bfloat16", "zero2")
    assert (figures["attention"], figures["compiled_attention"]) == ("cudnn", "xla")
    assert figures["state_bytes_per_device"] < figures["bytes_per_device"] < 1e9
    assert figures["fp8_products"]["eligible"] == figures["fp8_products"]["calls"] == 0

    # ZeRO-2 scatters the gradients and gathers the weights once, in 2 or 4 bytes a number.
    collectives = figures["collectives"]
    assert set(collectives) == {"reduce-scatter", "all-gather", "all-to-all", "all-reduce"}
    for kind in ("reduce-scatter", "all-gather"):
        assert 1.95 < collectives[kind]["bytes"] / figures["parameters"] < 4.05
    assert collectives["all-reduce"]["bytes"] < figures["parameters"] / 10  # only sums and norms

    table = planning.describe(figures)
    for words in ("by the compiler's count", "compiled in XLA's form", "reduce-scatter: "):
        assert words in table


def test_the_estimate_is_within_a_fifth_of_the_compilers_count(training_step):
    figures = training_step(DEPTH_4).figures
    counted = figures["bytes_per_device"]
    assert figures["compiled"]
    assert figures["estimated_bytes_per_device"] == pytest.approx(counted, rel=0.2)


def test_no_activation_is_stored_in_float32(training_step):
    """XLA's attention has float32 sums, but in blocks, and a run has cuDNN's in its place."""
    step = training_step(DEPTH_4)
    rows, length = step.plan.micro_batch_rows, step.plan.row_length

    def activations(dtype):
        launches = hlo.large_arrays(step.program, dtype, rows * length * step.plan.model.width)
        return [
            launch.source
            for launch in launches
            for shape in launch.results
            if shape.dtype == dtype and shape.size > rows * length * step.plan.model.heads
            if shape.sides[:2] == (rows, length) or shape.sides[0] == rows * length
        ]

    assert activations("bf16") and not activations("f32")


def test_with_remat_a_layer_adds_little_memory(training_step):
    """Left alone, the scheduler keeps 14 widths of each layer, for its weights' gradients."""
    flags = (
        "--topology h100-8 --system.sharding full --model.width 512 --model.vocab-size 1024 "
        "--train.optimizer adamw --train.batch-tokens 524288 --system.micro-batch-rows 16"
    )
    shallow, deep = (training_step(f"{flags} --model.depth {n}").figures for n in (2, 6))
    one_width = 2 * 16 * 2048 * 512  # bytes, for all the tokens of a micro-batch
    assert (deep["bytes_per_device"] - shallow["bytes_per_device"]) / 4 < 7 * one_width


@pytest.mark.parametrize("flags", [BFLOAT16, FP8_AND_FSDP], ids=["zero2", "fsdp"])
def test_most_collectives_are_asynchronous_and_run_beside_computation(training_step, flags):
    """XLA makes a collective synchronous again where it finds nothing to run beside it."""
    collectives = hlo.collectives(training_step(flags).program)
    assert collectives["all-gather"].overlapped > 0
    totals = collectives.values()
    assert 2 * sum(total.overlapped for total in totals) > sum(total.calls for total in totals)


def test_fsdp_reduces_the_gradient_once_in_a_step_that_has_room_for_it(training_step):
    figures = training_step(FP8_AND_FSDP).figures
    assert (figures["sharding"], figures["remat"], figures["micro_batches"]) == ("full", True, 2)
    collectives, float32_weights = figures["collectives"], 4 * figures["parameters"]
    assert 0 < collectives["reduce-scatter"]["bytes"] <= float32_weights
    assert collectives["all-reduce"]["bytes"] < figures["parameters"] / 10


def test_every_eligible_product_is_an_fp8_call(training_step):
    step = training_step(FP8_AND_FSDP)
    counts = step.figures["fp8_products"]
    assert counts["flops_share"] == 1 and "100.0% of their FLOPs" in planning.describe(step.figures)
    # Each weight takes three products, and with remat at most a fourth.
    weights = param_shapes(step.plan.model).items()
    sizes = [w.size for name, w in weights if name.endswith(".kernel") and fp8.suits(w.shape)]
    one_pass = 2 * sum(sizes) * step.figures["batch_tokens"] // 8
    flops = sum(product.flops for product in hlo.products(step.program) if product.is_fp8_call)
    assert 3 * one_pass <= flops <= 4 * one_pass
    assert 3 * len(sizes) <= counts["calls"] == counts["eligible"] <= 4 * len(sizes)


def test_the_backward_fp8_products_accumulate_precisely_and_the_forward_ones_fast(training_step):
    step = training_step(FP8_AND_FSDP)
    calls = [product for product in hlo.products(step.program) if product.is_fp8_call]
    # Only gradients are e5m2.
    assert [call.is_precise for call in calls] == ["f8e5m2" in call.dtypes for call in calls]
    assert step.figures["fp8_products"]["precise_calls"] == 2 * fp8_layers(step.plan.model)


def test_a_product_that_the_compiler_widens_is_missed_in_the_share(training_step):
    step = training_step(FP8_AND_FSDP)
    first = next(call for call in step.program if call.target == hlo.FP8_CALL)
    others = [instruction for instruction in step.program if instruction is not first]
    counts = planning._fp8_products(planning._without_cudnn(step.plan), step.schedule, others)
    assert 0.5 < counts["flops_share"] < 1


@pytest.mark.parametrize(("kernel", "rows"), [(DECODING["gpu"], 32), ("xla", 4)])
def test_decoding_has_no_loop_or_branch_and_takes_one_product_for_qkv(kernel, rows):
    """With the kernel that a GPU takes by default, and with the XLA path that it falls back on."""
    step = program_of(decoding_programs(kernel, rows)["step"], options=None)
    assert hlo.count(step, "while") == hlo.count(step, "conditional") == 0
    kernel_calls = [call for call in step if "triton" in call.target]
    assert len(kernel_calls) == (0 if kernel == "xla" else 2 * DECODER.depth)  # parts, and a merge

    qkv = [p for p in hlo.products(step) if re.search(r"\.(query|key|value)/", p.source)]
    columns = (DECODER.heads + 2 * DECODER.kv_heads) * DECODER.head_dim
    flops = 2 * rows * DECODER.width * columns
    assert [product.flops for product in qkv] == [flops] * DECODER.depth


def test_a_single_row_has_no_loop_or_branch_on_the_xla_path():
    step = program_of(decoding_programs("xla", 1)["step"], options=None)
    assert hlo.count(step, "while") == hlo.count(step, "conditional") == 0


def test_a_single_row_reads_each_matrix_once_and_writes_no_copy_of_it():
    step = program_of(decoding_programs(DECODING["gpu"], 1)["step"], options=None)
    least = DECODER.width**2
    written = [
        launch for dtype in ("bf16", "f32") for launch in hlo.large_arrays(step, dtype, least)
    ]
    assert written and all(launch.source.endswith("scatter") for launch in written)  # the KV cache


def test_the_blocks_matrices_are_rounded_once_in_a_step(training_step):
    step = training_step(BFLOAT16)
    assert step.plan.micro_batches == 2
    width = step.plan.model.width
    casts = [
        launch
        for launch in hlo.launches(step.program)
        if hlo.Shape("bf16", (width, 4 * width)) in launch.results
        and hlo.Shape("f32", (width, 4 * width)) in launch.operands
    ]
    assert [cast.runs for cast in casts] == [1]


def test_profile_reads_the_flops_and_bytes_of_a_cublas_call(on_h100):
    lowered = jax.jit(jnp.matmul).lower(*on_h100([bfloat16(512, 256), bfloat16(256, 384)]))
    text = lowered.compile(COMPILER_OPTIONS["gpu"]).as_text()
    [call] = [call for call in hlo.read(text) if call.target.startswith("__cublas")]
    operation = Program(text, ()).operation(call.name)
    assert operation.flops == 2 * 512 * 256 * 384
    assert operation.bytes == 2 * (512 * 256 + 256 * 384 + 512 * 384)


def test_sampling_beyond_the_step_has_no_loop_or_branch_either():
    programs = decoding_programs("xla", 32)
    del programs["step"]
    assert programs
    for name, lowered in programs.items():
        program = program_of(lowered, options=None)
        assert hlo.count(program, "while") == hlo.count(program, "conditional") == 0, name


@pytest.mark.parametrize(
    ("dtype", "precision", "is_fp8_call", "is_precise"),
    [
        (jnp.float8_e4m3fn, "default", True, False),
        (jnp.float8_e4m3fn, "highest", True, True),
        (jnp.float8_e5m2, "default", False, False),  # cuBLASLt has no call for two of these
    ],
)
def test_a_product_is_read_as_it_was_asked_for(on_h100, dtype, precision, is_fp8_call, is_precise):
    def multiply(x, w):
        return jnp.dot(x, w, precision=precision, preferred_element_type=jnp.bfloat16)

    operands = [jax.ShapeDtypeStruct(sides, dtype) for sides in [(512, 256), (256, 384)]]
    [product] = hlo.products(program_of(jax.jit(multiply).lower(*on_h100(operands))))
    assert product.flops == 2 * 512 * 256 * 384
    assert (product.is_fp8_call, product.is_precise) == (is_fp8_call, is_precise)


@pytest.mark.parametrize(
    ("topology", "count", "kind", "capability"),
    [
        ("a100-40gb-1", 1, "A100-SXM4-40GB", "8.0"),
        ("A100-3", 3, "A100-SXM4-80GB", "8.0"),
        ("h100-11", 11, "H100", "9.0"),
        ("h200-12", 12, "H200", "9.0"),
        ("b200-64", 64, "B200", "10.0"),
    ],
)
def test_every_card_compiles_in_any_count(topology, count, kind, capability):
    placement = Placement.over(absent_devices(topology))
    assert placement.count == count and kind in placement.device.device_kind
    assert placement.device.compute_capability == capability
    rows = bfloat16(64 * count, 128).update(sharding=NamedSharding(placement.mesh, P(AXIS)))
    program = program_of(jax.jit(lambda x: x.T @ x).lower(rows))
    assert len(hlo.products(program)) == 1
    assert list(hlo.collectives(program)) == (["all-reduce"] if count > 1 else [])


@pytest.mark.processes
def test_the_command_needs_no_variable_and_leaves_the_cache_alone(tmp_path):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    variables |= {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    flags = f"{SMALL} --topology a100-3 --train.optimizer adamw --system.micro-batch-rows 11 --json"
    ended = subprocess.run(
        [*COMMAND, "plan", *flags.split()], env=variables, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    figures = json.loads(ended.stdout)
    assert (figures["compiled"], figures["devices"]) == (True, 3)
    assert "rows of padding" in figures["warnings"][0]
    assert list(tmp_path.iterdir()) == []

"""Reads the text of a compiled program, XLA's HLO, to see what a device would really do.

    program = hlo.read(compiled.as_text())
    hlo.collectives(program), hlo.products(program), hlo.count(program, "while")

A line of HLO is one instruction: `%name = f32[8,64]{1,0} opcode(%operand, ...), attributes`. The
lines are grouped into computations, which loops, branches and fusions call by name.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

HEADING = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
LINE = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
SUMMED_AXES = r"lhs_contracting_dim\w+\W+?[{\[](.*?)[}\]]"  # in a dot, or in a call of cuBLAS
COLLECTIVES = "all-reduce", "reduce-scatter", "all-gather", "all-to-all", "collective-permute"
CONTROL_FLOW = "while", "conditional", "call"
# These only name or order memory that is there already.
FREE = "parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier"
FP8_CALL = "__cublas$lt$matmul$f8"


class Shape(NamedTuple):
    dtype: str  # as XLA writes it: f32, bf16, f8e4m3fn, s32, pred
    sides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.sides)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) // 8


class Instruction(NamedTuple):
    name: str
    opcode: str
    results: list[Shape]
    operands: list[Shape]
    operand_names: list[str]
    attributes: str
    fused: list["Instruction"]  # what a fusion does in its one kernel
    runs: int = 1  # in one run of the program. A loop of unknown length counts as one turn

    @property
    def target(self) -> str:
        """The library function of a custom call."""
        return _find(r'custom_call_target="(.*?)"', self.attributes)

    @property
    def source(self) -> str:
        """The JAX operation that it came from, after the named scopes around that."""
        return _find(r'op_name="(.*?)"', self.attributes)


Program = list[Instruction]


class Collectives(NamedTuple):
    """The collectives of one kind in a run of the program. Each turn of a loop counts."""

    calls: int = 0
    bytes: int = 0  # of the whole arrays: after a gather, and before a scatter
    overlapped: int = 0  # the calls that have computation between their start and their end


class Product(NamedTuple):
    """A matrix multiplication. XLA may merge several that share an operand, such as Q, K and V."""

    source: str
    dtypes: tuple[str, str]
    flops: int  # over all its runs
    is_fp8_call: bool  # of cuBLASLt
    is_precise: bool  # whether an FP8 call sums precisely, where the default is fast accumulation


def read(text: str | None) -> Program:
    """The instructions in the order that they run, with each loop's and branch's after it."""
    computations: dict[str, Program] = {}
    entry = None
    for line in (text or "").splitlines():
        if heading := HEADING.match(line):
            body = computations[heading[2]] = []
            shapes: dict[str, list[Shape]] = {}
            if heading[1]:
                entry = body
        elif computations and (match := LINE.match(line)):
            name, results, opcode, arguments, attributes = match.groups()
            shapes[name] = _shapes(results)
            names = re.findall(r"%([\w.-]+)", arguments)
            operands = [shape for operand in names for shape in shapes[operand]]
            fused = computations.get(_find(r"calls=%([\w.-]+)", attributes), [])
            body.append(Instruction(name, opcode, shapes[name], operands, names, attributes, fused))
    if not entry:
        raise ValueError("This is not the text of a compiled program.")
    return list(_in_order(entry, computations, runs=1))


def count(program: Program, opcode: str) -> int:
    """How often the program's text has an operation such as while, conditional or scatter."""
    return sum(instruction.opcode == opcode for instruction in _with_fused(program))


def launches(program: Program) -> Program:
    """The instructions that give the device work: kernels, library calls, copies, collectives."""
    return [
        instruction
        for instruction in program
        if instruction.opcode not in FREE + CONTROL_FLOW
        and not instruction.opcode.endswith("-done")
        and instruction.target != "AllocateBuffer"
    ]


def collectives(program: Program) -> dict[str, Collectives]:
    """The communication between devices, by kind."""
    totals: dict[str, Collectives] = {}
    for index, instruction in enumerate(program):
        kind = _collective_kind(instruction)
        if not kind:
            continue
        between: Program = []
        results = instruction.results
        if instruction.opcode.endswith("-start"):
            end = _end_of(program, index)
            between, results = launches(program[index + 1 : end]), program[end].results
        is_overlapped = any(not _collective_kind(other) for other in between)
        whole = instruction.operands if kind == "reduce-scatter" else results
        before = totals.get(kind, Collectives())
        totals[kind] = Collectives(
            before.calls + instruction.runs,
            before.bytes + instruction.runs * sum(shape.bytes for shape in whole),
            before.overlapped + (instruction.runs if is_overlapped else 0),
        )
    return totals


def products(program: Program) -> list[Product]:
    """The matrix multiplications, whether cuBLAS does them or a kernel of XLA's own."""
    listed = []
    for instruction in _with_fused(program):
        if instruction.opcode != "dot" and not instruction.target.startswith("__cublas$"):
            continue
        left, right = instruction.operands[:2]
        summed = _find(SUMMED_AXES, instruction.attributes)
        terms = math.prod(left.sides[int(axis)] for axis in re.findall(r"\d+", summed))
        precisions = _find(r'"operand_precision":\[(.*?)\]', instruction.attributes)
        product = Product(
            source=instruction.source,
            dtypes=(left.dtype, right.dtype),
            flops=2 * terms * instruction.results[0].size * instruction.runs,
            is_fp8_call=instruction.target == FP8_CALL,
            is_precise="HIGH" in precisions,
        )
        listed.append(product)
    return listed


def large_arrays(program: Program, dtype: str, least_size: int) -> Program:
    """The launches that write an array of this type, with so many elements or more, to memory."""
    return [
        instruction
        for instruction in launches(program)
        if any(shape.dtype == dtype and shape.size >= least_size for shape in instruction.results)
    ]


def pallas_kernels(text: str | None) -> list[str]:
    """The names of the Pallas kernels that a TPU's program calls."""
    call = r'%([A-Za-z_]+)[.\d]* = .*custom_call_target="tpu_custom_call"'
    return sorted(set(re.findall(call, text or "")))


def _in_order(body: Program, computations: dict[str, Program], runs: int) -> Iterator[Instruction]:
    for instruction in body:
        yield instruction._replace(runs=runs)
        if instruction.opcode in CONTROL_FLOW:
            turns = int(_find(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes) or 1)
            for name in re.findall(r"%([\w.-]+)", instruction.attributes):
                yield from _in_order(computations.get(name, []), computations, runs * turns)


def _with_fused(program: Program) -> Iterator[Instruction]:
    for instruction in program:
        yield instruction
        yield from _with_fused([part._replace(runs=instruction.runs) for part in instruction.fused])


def _collective_kind(instruction: Instruction) -> str | None:
    """Which collective the instruction does or starts, if any."""
    if instruction.opcode == "async-start":  # it wraps the operation, as a fusion does
        return next(filter(None, map(_collective_kind, instruction.fused)), None)
    kind = instruction.opcode.removesuffix("-start")
    return kind if kind in COLLECTIVES else None


def _end_of(program: Program, start: int) -> int:
    """The index of the instruction that waits for an asynchronous one."""
    name = program[start].name
    return next(i for i in range(start, len(program)) if name in program[i].operand_names)


def _shapes(text: str) -> list[Shape]:
    arrays = re.findall(r"(\w+)\[([\d,]*)\]", text)
    return [Shape(dtype, tuple(map(int, re.findall(r"\d+", sides)))) for dtype, sides in arrays]


def _find(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""

"""Reads a compiled program's text: each operation's place in the model, its FLOPs and its bytes."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

_COMPUTATION = re.compile(r"(?:ENTRY )?%([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_COLLECTIVE = re.compile(r"all-(reduce|gather|to-all)|reduce-scatter|collective-|^(send|recv)")
_PRODUCT_KERNEL = re.compile(r"gemm|matmul|fmha|tpu_custom_call")
_HOLDERS = ("while", "call", "conditional")  # their time is that of the operations inside
_SLICES = ("slice", "dynamic-slice", "gather")


@dataclass(frozen=True)
class Operation:
    scope: str  # a module's name, another known scope, or ""
    primitive: str
    is_backward: bool
    is_collective: bool
    is_product_kernel: bool  # a library's, whose FLOPs the text doesn't give
    shape: str
    flops: int  # of its matrix products
    bytes: int  # read and written

    @property
    def label(self) -> str:
        return f"{self.scope or 'step'}{', backward' * self.is_backward}: {self.primitive}"


class Instruction(NamedTuple):
    shape: str
    opcode: str
    uses: list[str]  # operands, then the computations that it calls
    rest: str

    @property
    def path(self) -> str:
        return match[1] if (match := re.search(r'op_name="([^"]*)"', self.rest)) else ""


class Program:
    def __init__(self, text: str, scopes: Collection[str]) -> None:
        self._scopes = scopes
        self._bodies: dict[str, list[str]] = {}
        self._all: dict[str, Instruction] = {}
        for line in text.splitlines():
            if match := _COMPUTATION.match(line):
                body = self._bodies[match[1]] = []
            elif match := _INSTRUCTION.match(line):
                name, shape, opcode, rest = match.groups()
                uses = re.findall(r"%([\w.\-]+)", rest.partition(", metadata=")[0])
                self._all[name] = Instruction(shape, opcode, uses, rest)
                body.append(name)
        self._callers = {
            name: caller for caller in self._all.values() for name in self._inside(caller)
        }

    def operation(self, name: str) -> Operation | None:
        """None for a loop or a call, and for a name that isn't in the program."""
        if not (own := self._all.get(name)) or own.opcode in _HOLDERS:
            return None
        inner = [own, *(self._all[name] for name in self._inside(own))]
        products = [one for one in inner if one.opcode == "dot"]
        path = next((p for p in self._paths(name, products + inner) if self._scope(p)), own.path)
        last = next((one.path for one in inner if one.path), "").rpartition("/")[2]
        primitive = re.sub(r"\W.*", "", last)
        return Operation(
            scope=self._scope(path),
            primitive="product" if products else primitive or own.opcode,
            is_backward="transpose(" in path,
            is_collective=any(_COLLECTIVE.search(one.opcode) for one in inner),
            is_product_kernel=own.opcode == "custom-call"
            and bool(_PRODUCT_KERNEL.search(own.rest)),
            shape=re.sub(r"\{.*?\}", "", own.shape),
            flops=sum(map(self._flops, products)),
            bytes=self._bytes(inner),
        )

    def _inside(self, caller: Instruction) -> list[str]:
        return [name for use in caller.uses for name in self._bodies.get(use, ())]

    def _paths(self, name: str, inner: list[Instruction]) -> Iterator[str]:
        """What the compiler adds has no path. It takes that of its loop, or of its operands."""
        yield from (one.path for one in inner)
        if caller := self._callers.get(name):
            yield caller.path
        if not any(one.path for one in inner):
            yield from (self._all[use].path for use in self._all[name].uses if use in self._all)

    def _scope(self, path: str) -> str:
        return next((w for w in re.split(r"[/()]", path)[::-1] if w in self._scopes), "")

    def _flops(self, dot: Instruction) -> int:
        left = _sides(self._all[dot.uses[0]].shape)
        axes = re.findall(r"\d+", "".join(re.findall(r"lhs_contracting_dims=\{(.*?)\}", dot.rest)))
        return 2 * math.prod(_sides(dot.shape)) * math.prod(left[int(axis)] for axis in axes)

    def _bytes(self, inner: list[Instruction]) -> int:
        """An operand that is only sliced, or updated in place, counts for that part."""
        own = inner[0]
        sizes = [_size(self._all[use].shape) for use in own.uses if use in self._all]
        sizes.append(_size(own.shape))
        for one in inner:
            if one.opcode in (*_SLICES, "dynamic-update-slice"):
                part = one if one.opcode in _SLICES else self._all[one.uses[1]]
                whole = _size(self._all[one.uses[0]].shape)
                sizes = [_size(part.shape) if size == whole else size for size in sizes]
        return sum(sizes)


def _sides(shape: str) -> list[int]:
    return [int(side) for side in _ARRAY.findall(shape)[0][1].split(",") if side]


def _size(shape: str) -> int:
    return sum(
        int(bits or 8) * math.prod(int(side) for side in sides.split(",") if side) // 8
        for bits, sides in _ARRAY.findall(shape)
    )

"""The two sources of `profile`: JAX's trace of some steps, and the compiled program's text.

The trace says when each operation ran, and can be written as a file that Perfetto opens. The
program's text, in XLA's HLO, says where in the model an operation belongs, and what it costs.
"""

import json
import math
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax

from nanochat_jax.debug.hlo import SUMMED_AXES
from nanochat_jax.files.storage import write_atomically

Key = TypeVar("Key", bound=Hashable)

_COMPUTATION = re.compile(r"(?:ENTRY )?%([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_COLLECTIVE = re.compile(r"all-(reduce|gather|to-all)|reduce-scatter|collective-|^(send|recv)")
_MATMUL_KERNEL = re.compile(r"gemm|matmul|fmha|tpu_custom_call")
_WORKSPACE = re.compile(r"^\((\S+), s8\[\d+\]\S*\)$")  # cuBLAS returns its scratch space too
_HOLDERS = ("while", "call", "conditional")  # their time is that of the operations inside
_SLICES = ("slice", "dynamic-slice", "gather")


class Span(NamedTuple):
    """A stretch of time in which one thing ran."""

    name: str  # an operation's in the compiled program, or one of the host's marks
    start: float  # in seconds
    end: float
    track: str  # the device, or "host"


def record_spans(work: Callable[[], object], marks: Collection[str]) -> list[Span]:
    """Traces `work`, and returns what the devices ran and the `TraceAnnotation`s named `marks`."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            work()
        file = next(Path(folder).rglob("*.xplane.pb"))
        planes = list(jax.profiler.ProfileData.from_file(str(file)).planes)

    has_accelerator = any(plane.name.startswith("/device:") for plane in planes)
    # A CPU may finish an operation on another thread. An id links that end to its beginning.
    spans_and_links = []
    end_by_link = {}
    for plane in planes:
        runs_operations = plane.name.startswith("/device:") or not has_accelerator
        for line in plane.lines:
            for event in line.events:
                stats = dict(event.stats)
                start = event.start_ns / 1e9
                end = (event.start_ns + event.duration_ns) / 1e9
                if event.name in marks:
                    spans_and_links.append((Span(event.name, start, end, "host"), None))
                elif event.name.startswith("end: "):
                    end_by_link[stats.get("_c", "")] = start
                elif runs_operations and (name := _operation_name(event.name, line.name, stats)):
                    cpu = f"CPU {stats.get('device_ordinal', 0)}"
                    track = plane.name if has_accelerator else cpu
                    spans_and_links.append((Span(name, start, end, track), stats.get("_p")))
    return [
        span._replace(end=max(span.end, end_by_link.get(link, 0))) for span, link in spans_and_links
    ]


def _operation_name(event: str, line: str, stats: dict[str, object]) -> str | None:
    if line == "XLA Ops":  # a TPU's, which are named by their whole text
        return event.partition(" ")[0].lstrip("%")
    return str(stats["hlo_op"]) if "hlo_op" in stats else None


def share_time(spans: Iterable[tuple[Key, Span]]) -> dict[Key, float]:
    """Returns the seconds of each key's spans, without counting any moment twice.

    Each moment goes in equal parts to the spans that cover it.
    """
    seconds: dict[Key, float] = {}
    edges = []  # a time, the change in the number of running spans, and their key
    for key, span in spans:
        seconds[key] = 0.0
        edges += [(span.start, 1, key), (span.end, -1, key)]
    edges.sort(key=lambda edge: (edge[0], -edge[1]))  # at one time, starts come before ends

    running = Counter[Key]()
    before = 0.0
    for now, change, key in edges:
        for running_key, count in running.items():
            seconds[running_key] += (now - before) * count / running.total()
        running[key] += change
        if running[key] <= 0:
            del running[key]
        before = now
    return seconds


def write_trace(path: Path, spans: Iterable[tuple[Span, str, str]]) -> None:
    """Writes spans, each with its label and its part, in Chrome's trace format.

    Spans of one track that overlap get a lane each.
    """
    events = []
    track_numbers: dict[str, int] = {}
    lane_ends: dict[str, list[float]] = {}  # by track, when each lane's last span ends
    for span, label, part in sorted(spans, key=lambda item: item[0].start):
        track = track_numbers.setdefault(span.track, len(track_numbers) + 1)
        ends = lane_ends.setdefault(span.track, [])
        lane = next((lane for lane, end in enumerate(ends) if end < span.start), len(ends))
        if lane == len(ends):
            ends.append(span.end)
        else:
            ends[lane] = span.end
        events.append(
            {
                "ph": "X",
                "name": label,
                "cat": part,
                "args": {"operation": span.name},
                "pid": track,
                "tid": 100 * track + lane,
                "ts": round(span.start * 1e6, 3),
                "dur": round((span.end - span.start) * 1e6, 3),
            }
        )
    names = [
        {"ph": "M", "name": "process_name", "pid": number, "args": {"name": track}}
        for track, number in track_numbers.items()
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps({"generator": "nanochat-jax", "traceEvents": names + events}))


def is_our_trace(path: Path) -> bool:
    """Returns whether `write_trace` wrote the file, so that it may be replaced."""
    with path.open("rb") as file:
        return b'"generator": "nanochat-jax"' in file.read(64)


# The compiled program.


@dataclass(frozen=True)
class Operation:
    """One thing that a device runs, with all that the compiler has fused into it."""

    scope: str  # a module's name, another known scope, or ""
    primitive: str
    is_backward: bool
    is_collective: bool
    is_matmul_kernel: bool  # a library's, whose FLOPs the text may not give
    shape: str
    flops: int  # of its matmuls
    bytes: int  # read and written

    @property
    def label(self) -> str:
        place = self.scope or "step"
        if self.is_backward:
            place += ", backward"
        return f"{place}: {self.primitive}"


class Instruction(NamedTuple):
    """One line of HLO."""

    shape: str
    opcode: str
    uses: list[str]  # operands, then the computations that it calls
    rest: str

    @property
    def is_matmul(self) -> bool:
        return self.opcode == "dot" or 'custom_call_target="__cublas$' in self.rest

    @property
    def path(self) -> str:
        """The scopes and transformations under which JAX traced it, joined by slashes."""
        match = re.search(r'op_name="([^"]*)"', self.rest)
        return match[1] if match else ""


class Program:
    """A compiled program's text, in which operations can be looked up by name."""

    def __init__(self, text: str, scopes: Collection[str]) -> None:
        self._scopes = scopes
        self._bodies: dict[str, list[str]] = {}  # the names inside each computation
        self._all: dict[str, Instruction] = {}
        for line in text.splitlines():
            if match := _COMPUTATION.match(line):
                body = self._bodies[match[1]] = []
            elif match := _INSTRUCTION.match(line):
                name, shape, opcode, rest = match.groups()
                shape = _WORKSPACE.sub(r"\1", shape)
                uses = re.findall(r"%([\w.\-]+)", rest.partition(", metadata=")[0])
                self._all[name] = Instruction(shape, opcode, uses, rest)
                body.append(name)
        self._callers = {
            name: caller for caller in self._all.values() for name in self._inside(caller)
        }

    def operation(self, name: str) -> Operation | None:
        """Describes an operation. A loop, a call and a name that isn't in the program give None."""
        outer = self._all.get(name)
        if outer is None or outer.opcode in _HOLDERS:
            return None
        fused = [outer, *(self._all[inner] for inner in self._inside(outer))]
        matmuls = [instruction for instruction in fused if instruction.is_matmul]
        paths = self._paths(name, matmuls + fused)
        path = next((path for path in paths if self._scope(path)), outer.path)
        is_custom_call = outer.opcode == "custom-call"
        return Operation(
            scope=self._scope(path),
            primitive="product" if matmuls else _primitive(fused),
            is_backward="transpose(" in path,
            is_collective=any(_COLLECTIVE.search(instruction.opcode) for instruction in fused),
            is_matmul_kernel=is_custom_call and bool(_MATMUL_KERNEL.search(outer.rest)),
            shape=re.sub(r"\{.*?\}", "", outer.shape),  # without the memory layout
            flops=sum(map(self._flops, matmuls)),
            bytes=self._bytes(fused),
        )

    def _inside(self, caller: Instruction) -> list[str]:
        """Returns the names of the instructions in the computations that this one calls."""
        return [name for use in caller.uses for name in self._bodies.get(use, ())]

    def _paths(self, name: str, fused: list[Instruction]) -> Iterator[str]:
        """Gives the paths that may say where an operation belongs, the best first.

        What the compiler adds has no path. It takes that of its loop, or of its operands.
        """
        yield from (instruction.path for instruction in fused)
        if caller := self._callers.get(name):
            yield caller.path
        if not any(instruction.path for instruction in fused):
            yield from (self._all[use].path for use in self._all[name].uses if use in self._all)

    def _scope(self, path: str) -> str:
        """Returns the innermost known scope of a path, or "" if it has none."""
        for word in reversed(re.split(r"[/()]", path)):
            if word in self._scopes:
                return word
        return ""

    def _flops(self, dot: Instruction) -> int:
        left = _sides(self._all[dot.uses[0]].shape)
        contracting = re.search(SUMMED_AXES, dot.rest)
        axes = re.findall(r"\d+", contracting[1]) if contracting else []
        return 2 * math.prod(_sides(dot.shape)) * math.prod(left[int(axis)] for axis in axes)

    def _bytes(self, fused: list[Instruction]) -> int:
        """Adds up the operands and the result.

        An operand that is only sliced, or updated in place, counts for that part alone.
        """
        outer = fused[0]
        sizes = [_size(self._all[use].shape) for use in outer.uses if use in self._all]
        sizes.append(_size(outer.shape))
        for instruction in fused:
            if instruction.opcode in _SLICES:
                part = _size(instruction.shape)
            elif instruction.opcode == "dynamic-update-slice":
                part = _size(self._all[instruction.uses[1]].shape)
            else:
                continue
            whole = _size(self._all[instruction.uses[0]].shape)
            sizes = [part if size == whole else size for size in sizes]
        return sum(sizes)


def _primitive(fused: list[Instruction]) -> str:
    """Returns JAX's name for an operation, which ends its first path, or else XLA's."""
    path = next((instruction.path for instruction in fused if instruction.path), "")
    return re.sub(r"\W.*", "", path.rpartition("/")[2]) or fused[0].opcode


def _sides(shape: str) -> list[int]:
    """Returns [8, 64] for "f32[8,64]"."""
    _, sides = _ARRAY.findall(shape)[0]
    return [int(side) for side in sides.split(",") if side]


def _size(shape: str) -> int:
    """Returns the bytes of an array, or of a tuple of arrays."""
    total = 0
    for bits, sides in _ARRAY.findall(shape):
        elements = math.prod(int(side) for side in sides.split(",") if side)
        total += int(bits or 8) * elements // 8  # a boolean's type names no bits
    return total

"""JAX's trace of some steps, as spans of time, and as a file that Perfetto opens."""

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

from nanochat_jax.files.storage import write_atomically

Key = TypeVar("Key", bound=Hashable)


class Span(NamedTuple):
    name: str  # an operation's in the compiled program, or one of the host's marks
    start: float  # in seconds
    end: float
    track: str


def trace(work: Callable[[], object], marks: Collection[str]) -> list[Span]:
    """What the devices ran during `work`, and its `TraceAnnotation`s of these names."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            work()
        planes = list(
            jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb")))).planes
        )
    has_accelerator = any(plane.name.startswith("/device:") for plane in planes)
    begun, ended = [], {}
    for plane in planes:
        runs_operations = plane.name.startswith("/device:") or not has_accelerator
        for line in plane.lines:
            for event in line.events:
                facts = dict(event.stats)
                times = event.start_ns / 1e9, (event.start_ns + event.duration_ns) / 1e9
                if event.name in marks:
                    begun.append((Span(event.name, *times, "host"), None))
                elif event.name.startswith("end: "):  # a CPU may finish one on another thread
                    ended[facts.get("_c", "")] = times[0]
                elif runs_operations and (name := _operation(event.name, line.name, facts)):
                    track = (
                        plane.name if has_accelerator else f"CPU {facts.get('device_ordinal', 0)}"
                    )
                    begun.append((Span(name, *times, track), facts.get("_p")))
    return [span._replace(end=max(span.end, ended.get(link, 0))) for span, link in begun]


def share_time(spans: Iterable[tuple[Key, Span]]) -> dict[Key, float]:
    """Each moment goes in equal parts to the spans that cover it, so none is counted twice."""
    edges = [(t, n, key) for key, span in spans for t, n in ((span.start, 1), (span.end, -1))]
    seconds: dict[Key, float] = dict.fromkeys((key for _, _, key in edges), 0.0)
    active, before = Counter[Key](), 0.0
    for now, change, key in sorted(edges, key=lambda edge: (edge[0], -edge[1])):
        for running, count in active.items():
            seconds[running] += (now - before) * count / active.total()
        active[key] += change
        active, before = +active, now
    return seconds


def write_trace(path: Path, spans: Iterable[tuple[Span, str, str]]) -> None:
    """Spans with their labels and parts, in Chrome's format. Overlapping ones get a lane each."""
    events, lanes, tracks = [], dict[str, list[float]](), dict[str, int]()
    for span, label, part in sorted(spans, key=lambda item: item[0].start):
        ends = lanes.setdefault(span.track, [])
        lane = next((place for place, end in enumerate(ends) if end < span.start), len(ends))
        ends[lane : lane + 1] = [span.end]
        track = tracks.setdefault(span.track, len(tracks) + 1)
        events.append({
            "ph": "X", "name": label, "cat": part, "args": {"operation": span.name},
            "pid": track, "tid": 100 * track + lane,
            "ts": round(span.start * 1e6, 3), "dur": round((span.end - span.start) * 1e6, 3),
        })  # fmt: skip
    names = [
        {"ph": "M", "name": "process_name", "pid": number, "args": {"name": track}}
        for track, number in tracks.items()
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps({"generator": "nanochat-jax", "traceEvents": names + events}))


def is_our_trace(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"generator": "nanochat-jax"' in file.read(64)


def _operation(event: str, line: str, facts: dict[str, object]) -> str | None:
    if line == "XLA Ops":  # a TPU's, which are named by their whole text
        return event.partition(" ")[0].lstrip("%")
    return str(facts["hlo_op"]) if "hlo_op" in facts else None


# Reads a compiled program's text: each operation's place in the model, its FLOPs and its bytes.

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

"""JAX's trace of some steps, as spans of time, and as a file that Perfetto opens."""

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable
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

"""Takes a step that wasn't finite again, to find the first value that went wrong.

Each named value passes through an identity whose gradient, to an array of marks, says in which
rows the value and its own gradient weren't finite. So the findings come out like any gradient, also
from inside remat and loops, and the step's own loss and kernels are what runs.
"""

import inspect
import shlex
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float

from nanochat_jax.config import ModelConfig
from nanochat_jax.errors import is_out_of_memory
from nanochat_jax.files.storage import write_versioned
from nanochat_jax.model import probes
from nanochat_jax.model.params import Params
from nanochat_jax.runs.folder import DIVERGENCE, FORMAT_VERSION, Run
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import say
from nanochat_jax.training.setup import Setup
from nanochat_jax.training.step import Build, Loss, each_micro_batch

Marks = Float[Array, "rows values 2"]  # forward and backward

VALUES_PER_ARRAY = 16  # room for named values. More is made if that is too little


@dataclass(frozen=True)
class Fault:
    where: Literal["weights", "forward", "loss", "backward", "gradient", "norm", "nowhere"]
    name: str | None = None
    source: str | None = None  # the file and the line
    last_finite: str | None = None
    rows: list[int] = field(default_factory=list)

    @property
    def layer(self) -> int | None:
        return (
            int(self.name.split(".")[1]) if self.name and self.name.startswith("blocks.") else None
        )

    def sentence(self) -> str:
        place = ", ".join([f"layer {self.layer}"] * (self.layer is not None) + [self.source or ""])
        name = f"{self.name} ({place.strip(', ')})" if place else self.name
        before = f" Just before it, {self.last_finite} was finite." * bool(self.last_finite)
        return {
            "weights": f"{name} isn't finite: an update was too large.",
            "forward": f"It starts in the forward pass, at {name}.{before}",
            "loss": "It starts in the loss: every value in the model was finite.",
            "backward": f"It starts in the backward pass, at the gradient of {name}.{before}",
            "gradient": f"It starts in the backward pass, at the gradient of the weights {name}.",
            "norm": f"Only the norm overflows. The largest gradient is that of {name}.",
            "nowhere": "The replay was finite, which points to the hardware or to a kernel.",
        }[self.where]


class Findings(NamedTuple):
    marks: Float[np.ndarray, "passes rows values 2"]
    loss: Float[np.ndarray, "passes"]
    largest_grads: dict[str, Float[np.ndarray, "passes"]]


class Replayer:
    def __init__(self, config: ModelConfig, loss: Loss, setup: Setup) -> None:
        self._config, self._loss, self._setup = config, loss, setup
        self._sources: dict[str, str] = {}  # by name, in the order of the forward pass
        on_every_host = NamedSharding(setup.placement.mesh, P())
        self._replay = jax.jit(self._marked, static_argnums=0, out_shardings=on_every_host)

    def find(self, params: Params, frozen: Params, batch: Any) -> Fault:
        if name := first_not_finite(params):
            return Fault("weights", name)
        room = max(len(self._sources), VALUES_PER_ARRAY * len(frozen | params))
        found: Findings = jax.device_get(self._replay(room, params, frozen, batch))
        if len(self._sources) > room:
            return self.find(params, frozen, batch)

        names, rows = list(self._sources), found.marks.shape[1]
        marks = found.marks.reshape(-1, room, 2)[:, : len(names)] > 0
        if marks[..., 0].any():
            return self._first("forward", names, marks[..., 0])
        if not np.isfinite(found.loss).all():
            return Fault("loss", rows=_rows_of(~np.isfinite(found.loss), rows))
        if marks[..., 1].any():
            return self._first("backward", names[::-1], marks[:, ::-1, 1])
        name = max(found.largest_grads, key=lambda name: found.largest_grads[name].max())
        largest = found.largest_grads[name]
        if np.isinf(largest).any():
            return Fault("gradient", name, rows=_rows_of(np.isinf(largest), rows))
        # Far below float32's largest number, a sum of squares is already past it.
        return Fault("norm", name) if largest.max() > 1e12 else Fault("nowhere")

    def _first(
        self, where: Any, names: list[str], is_bad: Bool[np.ndarray, "rows values"]
    ) -> Fault:
        place = int(is_bad.any(0).argmax())
        before = "that of " * (where == "backward") + names[place - 1] if place else None
        rows = np.flatnonzero(is_bad[:, place]).tolist()
        return Fault(where, names[place], self._sources[names[place]], before, rows)

    def _marked(self, room: int, params: Params, frozen: Params, batch: Any) -> Findings:
        def measure(build: Build, params: Params, rows: Any) -> Any:
            def total(marks: Marks, params: Params) -> Float[Array, ""]:
                def watch(name: str, value: Array, _: object) -> Array:
                    if not jnp.issubdtype(jnp.result_type(value), jnp.floating):
                        return value
                    self._sources[name] = _source()
                    return _mark(len(self._sources) - 1, value, marks)

                self._sources.clear()
                with probes.watching(watch):
                    return self._loss(build(params), rows)[0]

            marks = jnp.zeros((len(rows.inputs), room, 2))
            loss, (marks, grads) = jax.value_and_grad(total, (0, 1))(marks, params)
            sizes = {
                name: jnp.where(jnp.isnan(g), jnp.inf, jnp.abs(g)) for name, g in grads.items()
            }
            return marks, loss, jax.tree.map(jnp.max, sizes)

        return Findings(
            *each_micro_batch(self._config, self._setup, measure, params, frozen, batch)
        )


def first_not_finite(arrays: Any) -> str | None:
    """The name of one, on any host. It is looked for without compiling anything."""
    names = (
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, array in jax.tree.leaves_with_path(arrays)
        for shard in array.addressable_shards
        if shard.replica_id == 0 and not np.isfinite(np.asarray(shard.data)).all()
    )
    return next(filter(None, hosts.gather(next(names, None))), None)


def _mark(place: int, value: Array, marks: Marks) -> Array:
    shape = marks.shape

    def bad_rows(x: Array) -> Bool[Array, "rows"]:
        """A value of another shape, such as a chunk of logits, marks every row of the pass."""
        is_bad = ~jnp.isfinite(x)
        by_row = is_bad.reshape(shape[0] if jnp.shape(x)[:1] == shape[:1] else 1, -1).any(1)
        return jnp.broadcast_to(by_row, shape[:1])

    def backward(was_bad: Bool[Array, "rows"], grad: Array) -> tuple[Array, Marks]:
        both = jnp.stack([was_bad, bad_rows(grad)], 1).astype(jnp.float32)
        return grad, jnp.zeros(shape).at[:, place].set(both, mode="drop")

    identity: Any = jax.custom_vjp(lambda value, _: value)
    identity.defvjp(lambda value, _: (value, bad_rows(value)), backward)
    return identity(value, marks)


def _source() -> str:
    """The line of the model's code that is running."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename in (__file__, probes.__file__):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""


def _rows_of(passes: Bool[np.ndarray, "passes"], rows: int) -> list[int]:
    return np.flatnonzero(np.repeat(passes, rows)).tolist()


# What a run says and keeps of a step that wasn't finite.

MOST_ROWS = 16  # that are kept and named


def explain(
    run: Run, step: int, replayer: Replayer, params: Params, frozen: Params, batch: Any
) -> str:
    """Also writes the findings into the run, with the rows that they were in."""
    say(f"Step {step:,} isn't finite. Replaying it to find out why.")
    try:
        fault = replayer.find(params, frozen, batch)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return "There wasn't enough memory to replay it. Lower --system.micro-batch-rows."
    shown = fault.rows[:MOST_ROWS]
    inputs, targets = (_rows(array, shown) for array in (batch.inputs, batch.targets))
    if hosts.is_first():
        record = {"step": step, **asdict(fault), "layer": fault.layer}
        kept = {"batch": {"rows": shown, "inputs": inputs, "targets": targets}}
        write_versioned(run.folder / DIVERGENCE, FORMAT_VERSION, record | kept)
    if not shown:
        return fault.sentence()
    more = f" and {len(fault.rows) - len(shown):,} more" * (fault.rows != shown)
    rows = f"row{'s' * (len(shown) > 1)} {', '.join(map(str, shown))}{more}"
    command = shlex.join(["nanochat", "inspect", str(run.folder), "--batch", str(step)])
    return f"{fault.sentence()}\nThat is in {rows} of the batch, which this shows: {command}"


def _rows(array: Any, wanted: list[int]) -> list[list[int]]:
    own: dict[str, list[int]] = {}
    for shard in array.addressable_shards:
        rows = enumerate(np.asarray(shard.data), shard.index[0].start or 0)
        own |= {str(place): row.tolist() for place, row in rows if place in wanted}
    found = {place: row for some in hosts.gather(own) for place, row in some.items()}
    return [found[str(place)] for place in wanted]

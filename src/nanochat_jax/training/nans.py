"""Explains a NaN or an infinity: replays the step, to find the first value that went wrong.

In the replay, each named value of the model passes through an identity function that also takes an
array of marks. Its gradient with respect to the marks says in which rows the value, or the value's
own gradient, wasn't finite. So the findings come out like any gradient, even from inside activation
checkpointing and loops, and what runs is the step's own loss with its own kernels.
"""

import inspect
import shlex
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from nanochat_jax.errors import Diverged, is_out_of_memory
from nanochat_jax.files.storage import write_versioned
from nanochat_jax.model import probes
from nanochat_jax.model.objective import Loss
from nanochat_jax.model.params import Params
from nanochat_jax.runs.folder import DIVERGENCE, FORMAT_VERSION, Run
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import say
from nanochat_jax.training.parallel import BuildModel, map_micro_batches
from nanochat_jax.training.plan import DevicePlan

Marks = Float[Array, "rows values 2"]
FORWARD, BACKWARD = 0, 1  # along the marks' last axis

VALUES_PER_WEIGHT = 16  # a first guess at the room that the marks need
MOST_ROWS = 16  # of the bad batch, that are stored and named
OVERFLOWING_GRADIENT = 1e12  # far below float32's largest number, but a sum of squares passes that
LOWER_RATES = "If the rates are at fault, lower --train.lr-scale, with a new --out."


@dataclass(frozen=True)
class Fault:
    where: Literal["weights", "forward", "loss", "backward", "gradient", "norm", "nowhere"]
    name: str | None = None
    source: str | None = None  # the file and the line
    last_finite: str | None = None
    rows: list[int] = field(default_factory=list)

    @property
    def layer(self) -> int | None:
        if self.name and self.name.startswith("blocks."):
            return int(self.name.split(".")[1])
        return None

    def sentence(self) -> str:
        places = []
        if self.layer is not None:
            places.append(f"layer {self.layer}")
        if self.source:
            places.append(self.source)
        name = f"{self.name} ({', '.join(places)})" if places else self.name
        before = f" Just before it, {self.last_finite} was finite." if self.last_finite else ""
        sentences = {
            "weights": f"{name} isn't finite: an update was too large.",
            "forward": f"It starts in the forward pass, at {name}.{before}",
            "loss": "It starts in the loss: every value in the model was finite.",
            "backward": f"It starts in the backward pass, at the gradient of {name}.{before}",
            "gradient": f"It starts in the backward pass, at the gradient of the weights {name}.",
            "norm": f"Only the norm overflows. The largest gradient is that of {name}.",
            "nowhere": "The replay was finite, which points to the hardware or to a kernel.",
        }
        return sentences[self.where]


class Replayer:
    """Replays bad steps. It compiles at the first, and keeps that program for later ones."""

    def __init__(self, plan: DevicePlan, loss: Loss) -> None:
        self._plan = plan
        self._loss = loss
        self._sources: dict[str, str] = {}  # each value's line of code, in the forward pass's order
        on_every_host = NamedSharding(plan.placement.mesh, P())
        self._replay = jax.jit(self._marked_step, static_argnums=0, out_shardings=on_every_host)

    def explain(self, run: Run, step: int, params: Params, frozen: Params, batch: Any) -> str:
        """Says where the step went wrong, and stores that in the run, with the rows at fault."""
        say(f"Step {step:,} isn't finite. Replaying it to find out why.")
        try:
            fault = self.find(params, frozen, batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return "There wasn't enough memory to replay it. Lower --system.micro-batch-rows."

        rows = fault.rows[:MOST_ROWS]
        inputs, targets = _gather_rows(batch.inputs, rows), _gather_rows(batch.targets, rows)
        if hosts.is_first():
            record = {
                "step": step,
                **asdict(fault),
                "layer": fault.layer,
                "batch": {"rows": rows, "inputs": inputs, "targets": targets},
            }
            write_versioned(run.folder / DIVERGENCE, FORMAT_VERSION, record)
        if not rows:
            return fault.sentence()
        listed = f"{'rows' if len(rows) > 1 else 'row'} {', '.join(map(str, rows))}"
        if len(fault.rows) > len(rows):
            listed += f" and {len(fault.rows) - len(rows):,} more"
        command = shlex.join(["nanochat", "inspect", str(run.folder), "--batch", str(step)])
        return f"{fault.sentence()}\nThat is in {listed} of the batch, which this shows: {command}"

    def find(self, params: Params, frozen: Params, batch: Any) -> Fault:
        """Looks in the order of the step: weights, forward pass, loss, backward pass, gradients."""
        if name := first_not_finite(params):
            return Fault("weights", name)
        room = max(len(self._sources), VALUES_PER_WEIGHT * len(frozen | params))
        marks, losses, largest_grads = jax.device_get(self._replay(room, params, frozen, batch))
        if len(self._sources) > room:  # tracing has shown how much room is really needed
            return self.find(params, frozen, batch)

        names = list(self._sources)
        is_bad = marks.reshape(-1, room, 2)[:, : len(names)] > 0
        if is_bad[..., FORWARD].any():
            return self._first_bad_value("forward", names, is_bad[..., FORWARD])
        if not np.isfinite(losses).all():
            return Fault("loss", rows=self._rows_of(~np.isfinite(losses)))
        if is_bad[..., BACKWARD].any():
            return self._first_bad_value("backward", names[::-1], is_bad[:, ::-1, BACKWARD])
        name = max(largest_grads, key=lambda name: largest_grads[name].max())
        if np.isinf(largest_grads[name]).any():
            return Fault("gradient", name, rows=self._rows_of(np.isinf(largest_grads[name])))
        if largest_grads[name].max() > OVERFLOWING_GRADIENT:
            return Fault("norm", name)
        return Fault("nowhere")

    def _first_bad_value(
        self,
        where: Literal["forward", "backward"],
        names: list[str],
        is_bad: Bool[np.ndarray, "rows values"],
    ) -> Fault:
        index = int(is_bad.any(0).argmax())
        last_finite = None
        if index > 0:
            last_finite = names[index - 1] if where == "forward" else f"that of {names[index - 1]}"
        rows = np.flatnonzero(is_bad[:, index]).tolist()
        return Fault(where, names[index], self._sources[names[index]], last_finite, rows)

    def _rows_of(self, is_bad: Bool[np.ndarray, "micro_batches"]) -> list[int]:
        return np.flatnonzero(np.repeat(is_bad, self._plan.micro_batch_rows)).tolist()

    def _marked_step(self, room: int, params: Params, frozen: Params, batch: Any) -> Any:
        """For each micro-batch: the marks, the loss, and each weight's largest gradient."""

        def replay(build_model: BuildModel, params: Params, rows: Any) -> Any:
            def marked_loss(marks: Marks, params: Params) -> Float[Array, ""]:
                def watch(name: str, value: Array, _: object) -> Array:
                    if not jnp.issubdtype(jnp.result_type(value), jnp.floating):
                        return value
                    self._sources[name] = _running_line()
                    return _mark(len(self._sources) - 1, value, marks)

                self._sources.clear()
                with probes.watching(watch):
                    return self._loss(build_model(params), rows)[0]

            def largest(grad: Array) -> Float[Array, ""]:
                return jnp.max(jnp.where(jnp.isnan(grad), jnp.inf, jnp.abs(grad)))

            no_marks = jnp.zeros((len(rows.inputs), room, 2))
            trained = self._plan.trained(params)
            loss, (marks, grads) = jax.value_and_grad(marked_loss, (0, 1))(no_marks, trained)
            return marks, loss, jax.tree.map(largest, grads)

        return map_micro_batches(self._plan, replay, params, frozen, batch)


def diverged(
    step: int, metrics: dict[str, float], cause: str, saved_step: int, skips: int, can_skip: bool
) -> Diverged:
    """The error that ends a run at a bad step, after `skips` earlier ones were left out."""
    advice = [f"Step {saved_step:,} is saved." if saved_step else "Nothing is saved yet."]
    if can_skip:
        advice.append(f"To go on without this batch, add --system.skip-bad-steps {skips + 1}.")
    advice.append(LOWER_RATES)
    return Diverged(
        f"Training diverged at step {step:,}: loss {metrics['loss']:.4g}, gradient norm "
        f"{metrics['grad_norm']:.4g}. {cause}\n{' '.join(advice)}"
    )


def first_not_finite(arrays: Any) -> str | None:
    """The name of an array that holds a NaN or an infinity on any host."""
    leaves = jax.tree.leaves(arrays)
    is_on_cpu = all(device.platform == "cpu" for device in leaves[0].devices())
    are_finite = _check_on_hosts(leaves) if is_on_cpu else _check_on_devices(leaves)
    for (path, _), is_finite in zip(jax.tree.leaves_with_path(arrays), are_finite, strict=True):
        if not is_finite:
            return jax.tree_util.keystr(path, simple=True, separator=".")
    return None


def _check_on_hosts(arrays: list[Array]) -> list[bool]:
    """Whether each array is finite. NumPy reads a CPU's arrays in place, and compiles nothing."""
    on_this_host = []
    for array in arrays:
        shards = [shard.data for shard in array.addressable_shards if shard.replica_id == 0]
        on_this_host.append(all(np.isfinite(np.asarray(shard)).all() for shard in shards))
    return np.all(hosts.gather(on_this_host), axis=0).tolist()


def _check_on_devices(arrays: list[Array]) -> list[bool]:
    """The same without a copy to the host, for which every save would have to wait."""
    return [bool(answer) for answer in jax.device_get([_is_finite(array) for array in arrays])]


@jax.jit
def _is_finite(array: Array) -> Bool[Array, ""]:
    return jnp.isfinite(array).all()


def _mark(index: int, value: Array, marks: Marks) -> Array:
    """Returns `value`. The gradient of `marks[:, index]` flags the rows that weren't finite."""
    marks_shape, rows = marks.shape, len(marks)

    def bad_rows(array: Array) -> Bool[Array, "rows"]:
        is_bad = ~jnp.isfinite(array)
        # A value that isn't laid out by row, such as a chunk of logits, marks every row.
        groups = rows if jnp.shape(array)[:1] == (rows,) else 1
        return jnp.broadcast_to(is_bad.reshape(groups, -1).any(1), (rows,))

    def forward(value: Array, _: Marks) -> tuple[Array, Bool[Array, "rows"]]:
        return value, bad_rows(value)

    def backward(was_bad: Bool[Array, "rows"], grad: Array) -> tuple[Array, Marks]:
        both = jnp.stack([was_bad, bad_rows(grad)], 1).astype(jnp.float32)
        return grad, jnp.zeros(marks_shape).at[:, index].set(both, mode="drop")

    identity: Any = jax.custom_vjp(lambda value, _: value)
    identity.defvjp(forward, backward)
    return identity(value, marks)


def _running_line() -> str:
    """The file and the line of the model's code that is being traced."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename in (__file__, probes.__file__):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""


def _gather_rows(array: Int[Array, "rows seq"], rows: list[int]) -> list[list[int]]:
    """Some rows of a sharded batch, from whichever hosts hold them."""
    on_this_host = {}
    for shard in array.addressable_shards:
        first_row = shard.index[0].start or 0
        for row, ids in enumerate(np.asarray(shard.data), first_row):
            if row in rows:
                on_this_host[str(row)] = ids.tolist()  # it travels as JSON, whose keys are text
    on_any_host: dict[str, list[int]] = {}
    for part in hosts.gather(on_this_host):
        on_any_host |= part
    return [on_any_host[str(row)] for row in rows]

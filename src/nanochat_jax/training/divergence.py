"""What a run says and keeps of a step that wasn't finite."""

import shlex
from dataclasses import asdict
from typing import Any

import numpy as np

from nanochat_jax.errors import is_out_of_memory
from nanochat_jax.files.storage import write_versioned
from nanochat_jax.model.params import Params
from nanochat_jax.runs.folder import DIVERGENCE, FORMAT_VERSION, Run
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import say
from nanochat_jax.training.nans import Replayer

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

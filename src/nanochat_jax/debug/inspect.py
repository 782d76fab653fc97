"""`inspect`: a run's parameter tree, without loading any weight."""

import math
import re
from collections import defaultdict
from typing import Any

from jax.sharding import AbstractMesh

from nanochat_jax.model.counts import group_of
from nanochat_jax.model.params import param_shapes
from nanochat_jax.model.stored import trained_shapes
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime.console import aligned, printable
from nanochat_jax.runtime.sharding import AXIS, Placement


def parameter_tree(run: Run) -> dict[str, Any]:
    """The sharding is that of the run's latest start."""
    starts = [record for record in run.metrics() if record["kind"] == "compile"]
    system = {"devices": 1, "sharding": "data"} | (starts[-1].get("system", {}) if starts else {})
    placement = Placement(AbstractMesh((system["devices"],), (AXIS,)), system["sharding"])  # type: ignore[arg-type]
    trained, arrays = trained_shapes(run.model, run.lora.rank), []
    for name, like in (param_shapes(run.model) | trained).items():
        if name not in trained:
            group = optimizer = None
        else:
            group = "adapter" if run.lora.rank else group_of(name)
            optimizer = run.description["recipe"]["optimizer"] if group == "matrices" else "adamw"
        arrays.append({
            "name": name, "shape": list(like.shape), "count": math.prod(like.shape),
            "dtype": str(like.dtype), "group": group, "optimizer": optimizer,
            "split_axis": placement.weight_axis(like.shape),
            "state_split_axis": placement.state_axis(like.shape) if group else None,
        })  # fmt: skip
    return {
        "parameters": sum(array["count"] for array in arrays),
        "devices": system["devices"],
        "sharding": system["sharding"],
        "arrays": arrays,
    }


def describe(found: dict[str, Any]) -> str:
    def split(axis: int | None) -> str:
        return "whole" if axis is None else f"axis {axis} in {found['devices']}"

    alike = defaultdict(list)  # the same array in several layers is one row
    for one in found["arrays"]:
        cells = (
            " × ".join(f"{side:,}" for side in one["shape"]) or "scalar",
            one["dtype"],
            f"{one['group']} ({one['optimizer']})" if one["group"] else "frozen",
            split(one["split_axis"]),
            split(one["state_split_axis"]) if one["group"] else "",
        )
        alike[re.sub(r"^blocks\.\d+", "blocks.*", one["name"]), *cells].append(one)
    table, above = (
        [["name", "shape", "arrays", "count", "type", "group", "weights", "optimizer state"]],
        [""],
    )
    for (name, shape, *rest), arrays in sorted(alike.items()):
        *parents, leaf = re.split(r"(?<!^blocks)\.(?!kernel$|table$|lora_)", name)
        for depth, parent in enumerate(parents):
            if parents[: depth + 1] != above[: depth + 1]:
                table.append(["  " * depth + parent, *[""] * 7])
        count, above = sum(array["count"] for array in arrays), parents
        table.append(["  " * len(parents) + leaf, shape, str(len(arrays)), f"{count:,}", *rest])
    devices = f"{found['devices']} devices, with sharding {found['sharding']}"
    where = "one device" if found["devices"] == 1 else devices
    return printable(
        f"{aligned(table)}\n\n{found['parameters']:,} parameters, last trained on {where}."
    )

"""What probes cost, whether a profile adds up, and where it puts a planted slowdown.

python benchmarks/insight.py --data PREPARED
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest import mock

from nanochat_jax.config import ModelConfig, MonitorConfig, PretrainConfig, TrainConfig, settings
from nanochat_jax.data.mixture import MixedRows
from nanochat_jax.debug.profile import PARTS, profile
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime.console import aligned
from nanochat_jax.training.pretrain import pretrain

PLANTED = Path(__file__).parents[1] / "tests" / "planted.py"
NANO = settings.preset("nano")
LONG = PretrainConfig(model=ModelConfig(depth=4), train=TrainConfig(steps=12, batch_tokens=4096))
LOADER_DELAY = 0.1


def probe_cost(name: str, config: PretrainConfig, data: Path, every: int) -> list[str]:
    """Probes and steps take turns in one run. The cost is stated for the default interval."""
    monitor = MonitorConfig(val_every=0, samples=False, probes=True, probe_every=every)
    with tempfile.TemporaryDirectory() as folder:
        pretrain(data, Path(folder), replace(config, monitor=monitor))
        records = Run.open(Path(folder)).metrics()
    steps, (first, *probes) = (
        [record["seconds"] for record in records if record["kind"] == kind]
        for kind in ("train", "probes")
    )
    share = median(probes) / (MonitorConfig.probe_every * median(steps))
    return [
        name,
        f"{median(steps) * 1e3:.0f}",
        f"{median(probes) * 1e3:.0f}",
        f"{share:.1%}",
        f"{first:.1f}",
    ]


def profiled(name: str, config: PretrainConfig, data: Path) -> list[str]:
    found = profile(config, [data])
    parts, step = found["parts"], found["step_seconds"]
    times = (f"{seconds * 1e3:.0f}" for seconds in (*parts.values(), step))
    return [name, *times, f"{sum(parts.values()) / step:.2f}", found["bound"]]


def profiles(data: Path) -> list[list[str]]:
    table = [profiled("nano", NANO, data), profiled("depth 4", LONG, data)]
    with mock.patch.dict(os.environ, PLANTED="slow:1"):
        slow = replace(NANO, model=replace(NANO.model, architecture=str(PLANTED)))
        table.append(profiled("nano, slow MLP", slow, data))
    between = MixedRows.between
    with mock.patch.object(
        MixedRows, "between", lambda *a: time.sleep(LOADER_DELAY) or between(*a)
    ):
        table.append(profiled(f"nano, loader + {LOADER_DELAY * 1e3:.0f} ms", NANO, data))
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    print(
        aligned([["ms in", *PARTS, "a step", "sum / step", "bound"], *profiles(data)]), flush=True
    )
    short = replace(NANO, train=replace(NANO.train, steps=400))
    costs = [probe_cost("nano", short, data, 50), probe_cost("depth 4", LONG, data, 2)]
    print(aligned([["", "step, ms", "probes, ms", "cost", "first probes, s"], *costs]))

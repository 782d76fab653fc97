"""A first sweep, which two CPU cores finish in minutes."""

from dataclasses import replace
from pathlib import Path

from nanochat_jax.scaling.folder import STARTER_DATA, Sweep
from nanochat_jax.scaling.spec import Axes, SweepSpec, apply

OUT = Path("runs/first-sweep")
TEXT = "tinystories:2MB"
BUDGETS = (4e10, 8e10, 1.6e11, 3.2e11)


def quick_spec() -> SweepSpec:
    spec = SweepSpec(Axes(kind="scale_c", budgets=BUDGETS, bracket=1))
    return replace(spec, base=apply(spec.base, {"model.context": 64}))


def starter_data(out: Path) -> tuple[str]:
    """Prepares a little text as bytes, inside the sweep's folder."""
    from nanochat_jax.data.prepare import prepare
    from nanochat_jax.data.starter import choose_text

    folder = out / STARTER_DATA
    with Sweep.locked(out):
        prepare([choose_text(folder, TEXT)], folder, tokenizer="bytes")
    return (str(folder),)

"""The settings of `import` and `export`. Field docstrings become the help of the flags.

They have a file of their own so that parsing the flags imports no JAX.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

ExportFormat = Literal["nanochat", "safetensors", "transformers"]


@dataclass(frozen=True)
class ImportOptions:
    stage: Literal["base", "mid", "sft", "rl"] | None = None
    """Which of upstream's checkpoints to take, or what a lone model is. None: the latest stage."""
    tag: str | None = None
    """Upstream's name of the model, such as d20. None: the deepest."""
    step: int | None = None
    """None: the last that was saved."""
    tokenizer: str | None = None
    """For a model that comes without one: a tokenizer.pkl, a run, prepared data, or bytes."""
    logit_cap: float | None = None
    """For upstream's checkpoints of 16 January to 9 March 2026: 15, or 20 from 2 March on."""
    window_pattern: str | None = None
    """For upstream's checkpoints of 2026 that don't record it: its base model's, usually SSSL."""
    architecture: Path | None = None
    """The Python file of exported safetensors that have an architecture of their own. It is run."""

"""How other programs name and arrange our weights, and a model on its way in or out.

Each format has a `Layout`. Its reader returns an `IncomingModel`, and its writer takes an
`OutgoingModel`, so `import` and `export` treat all formats alike.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

from nanochat_jax.config import ModelConfig
from nanochat_jax.data.tokenizer import Tokenizer

Tensor = Shaped[np.ndarray, "..."]


@dataclass(frozen=True)
class Layout:
    """Translates the names and axes of weights between us and one other program."""

    renames: Mapping[str, str]  # patterns in our names, replaced in turn
    is_transposed: bool = True  # PyTorch keeps a matrix as [outputs, inputs]
    has_scalars: bool = True  # or else they are vectors of one

    def name(self, ours: str) -> str:
        """Returns their name for a weight."""
        for pattern, replacement in self.renames.items():
            ours = re.sub(pattern, replacement, ours)
        return ours

    def theirs(self, name: str, array: Tensor) -> Tensor:
        """Returns our array of this name as they keep it."""
        if not self.has_scalars:
            array = np.atleast_1d(array)
        return array.T if self.is_transposed and name.endswith(".kernel") else array

    def ours(self, name: str, array: Tensor) -> Tensor:
        """Returns their array as we keep it under this name."""
        if name.endswith("_scale"):
            return array.reshape(())
        return array.T if self.is_transposed and name.endswith(".kernel") else array


_WEIGHT = {r"(kernel|table)$": "weight"}
PLAIN = Layout({}, is_transposed=False)
OUR_TORCH = Layout(_WEIGHT)
UPSTREAM = Layout(
    {
        "^embedding": "transformer.wte",
        r"^value_tables\.layer": "value_embeds.",
        "^blocks": "transformer.h",
        r"attention\.(q|k|v)(uery|ey|alue)\.": r"attn.c_\1.",
        r"attention\.out": "attn.c_proj",
        r"attention\.value_gate": "attn.ve_gate",
        r"mlp\.up": "mlp.c_fc",
        r"mlp\.down": "mlp.c_proj",
        "^head": "lm_head",
        "scale": "lambda",
        **_WEIGHT,
    },
    has_scalars=False,
)
STOCK = Layout(  # transformers' NanoChatForCausalLM
    {
        "^embedding": "model.embed_tokens",
        "^blocks": "model.layers",
        r"attention\.(q|k|v|o)\w+": r"self_attn.\1_proj",
        r"mlp\.up": "mlp.fc1",
        r"mlp\.down": "mlp.fc2",
        "^head": "lm_head",
        **_WEIGHT,
    }
)


class Stored(NamedTuple):
    """A tensor that is still in its file, and is read only when it is needed."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]


@dataclass
class IncomingModel:
    """A model that was found in another program's files."""

    format: str
    place: Path  # for messages
    model: ModelConfig
    layout: Layout
    tensors: dict[str, Stored]
    tokenizer: Callable[[], Tokenizer | None]
    stage: str | None = None  # as a run names it
    step: int = 1
    batch_tokens: int | None = None  # of its pretraining
    is_synthetic: bool = False
    lists_tools: bool = False
    was_exported_here: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class OutgoingModel:
    """A run's model, on its way out."""

    name: str
    model: ModelConfig
    weights: dict[str, Tensor]
    tokenizer: Tokenizer
    stage: str
    step: int
    is_synthetic: bool
    result: Mapping[str, object]

    def tensors(self, layout: Layout, rows: int | None = None) -> dict[str, Tensor]:
        """Returns the weights in a layout. `rows` is the target's vocabulary, with its padding."""
        tensors = {}
        for name, array in self.weights.items():
            if rows is not None and name.endswith(".table"):
                array = _resized(array, rows, axis=0)
            elif rows is not None and name == "head.kernel":
                array = _resized(array, rows, axis=1)
            tensors[layout.name(name)] = np.array(layout.theirs(name, array), order="C", copy=None)
        return tensors


def _resized(array: Tensor, size: int, axis: int) -> Tensor:
    """Cuts an axis to this size, or pads it with zeros."""
    kept = min(size, array.shape[axis])
    array = array.take(range(kept), axis)
    return np.insert(array, [kept] * (size - kept), 0, axis)

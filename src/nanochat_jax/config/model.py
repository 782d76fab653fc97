"""The architecture's settings."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from nanochat_jax.errors import require, require_at_least

WIDTH_PER_LAYER = 64
HEAD_SIZE = 128
WINDOW_MULTIPLE = 128


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


@dataclass(frozen=True)
class ModelConfig:
    """The architecture. The defaults are nanochat's."""

    depth: int = 12
    """Number of layers. On its own it derives the shape and the whole training recipe."""
    width: int = 0
    """Size of the residual stream. 0: 64 × depth, rounded up to a multiple of 128."""
    heads: int = 0
    """Query heads. 0: the fewest that keep a head at 128 channels or under."""
    kv_heads: int = 0
    """Key and value heads; fewer than heads is grouped-query attention. 0: as many as heads."""
    context: int = 2048
    """Tokens in a training row, and the window of an L layer."""
    vocab_size: int = 0
    """0: the tokenizer's."""
    window_pattern: str = "SSSL"
    """Short and long windows, repeated over the layers. The last layer is always long."""
    short_window: int = 0
    """Window of an S layer. 0: a quarter of the context, rounded up to a multiple of 128."""
    rope: bool = True
    """Rotary position embeddings."""
    rope_base: float = 100_000.0
    """Base of the rotary frequencies."""
    norm: Literal["rms", "layer"] = "rms"
    """Normalisation of the stream, always without weights. layer also removes the mean."""
    norm_eps: float = 1.1920929e-7
    """Added under the root of every norm."""
    activation: Literal["relu2", "relu", "gelu"] = "relu2"
    """The MLP's nonlinearity."""
    mlp_ratio: int = 4
    """The MLP's hidden size, in widths."""
    qk_norm: Literal["rms", "unit", "off"] = "rms"
    """Scale queries and keys to an RMS of 1, to a length of 1, or not at all."""
    qk_scale: float = 1.2
    """Multiplies queries and keys after rms, or the scores after unit."""
    value_embeddings: Literal["per_layer", "shared", "off"] = "per_layer"
    """Token tables added to the values of the last layer and every second one before it."""
    value_gate_channels: int = 12
    """Channels of the stream that the value gates read."""
    value_gate_scale: float = 3.0
    """The most that a value gate lets through."""
    smear: bool = True
    """Mix the previous token's embedding into each token's."""
    smear_channels: int = 24
    """Channels of the embedding that the smear gate reads."""
    backout: bool = True
    """Subtract a share of the middle layer's output before the head."""
    layer_scalars: bool = True
    """Before each layer, rescale the stream and add back the embedding."""
    logit_cap: float = 15.0
    """Soft bound on the output logits. 0: off."""
    attention_cap: float = 0.0
    """Soft bound on the attention scores. 0: off."""
    vocab_multiple: int = 64
    """Tables are padded to a multiple of this many rows."""
    architecture: str | None = None
    """A Python file with a `class Model(GPT)` of your own, which is run. None: nanochat's."""

    def __post_init__(self) -> None:
        require_at_least(1, "model.", self, "depth", "context", "mlp_ratio", "vocab_multiple")
        require_at_least(1, "model.", self, "rope_base", "value_gate_channels", "smear_channels")
        require_at_least(0, "model.", self, "width", "heads", "kv_heads", "vocab_size", "qk_scale")
        require_at_least(0, "model.", self, "short_window", "logit_cap", "attention_cap")
        require_at_least(0, "model.", self, "norm_eps", "value_gate_scale")
        require(
            bool(self.window_pattern) and set(self.window_pattern) <= {"S", "L"},
            f"model.window_pattern takes only the letters S and L, not {self.window_pattern!r}.",
        )

    def resolve(self, vocab_size: int) -> Self:
        """Fill in every size that was left at 0, and check that the sizes fit together."""
        require(
            self.vocab_size in (0, vocab_size),
            f"model.vocab_size is {self.vocab_size}, but the tokenizer has {vocab_size} tokens. "
            "Leave it out, or prepare the data with that --vocab-size.",
        )
        width = self.width or round_up(WIDTH_PER_LAYER * self.depth, HEAD_SIZE)
        fitting = (n for n in range(-(-width // HEAD_SIZE), width) if width % (2 * n) == 0)
        heads = self.heads or next(fitting, 1)
        kv_heads = self.kv_heads or heads
        require(
            width % (2 * heads) == 0,
            f"model.width ({width}) must be a multiple of twice model.heads ({heads}), "
            "since RoPE turns the channels of a head in pairs.",
        )
        require(
            heads % kv_heads == 0,
            f"model.heads ({heads}) must be a multiple of model.kv_heads ({kv_heads}).",
        )
        quarter = round_up(self.context, 4 * WINDOW_MULTIPLE) // 4
        return replace(
            self,
            vocab_size=vocab_size,
            width=width,
            heads=heads,
            kv_heads=kv_heads,
            short_window=self.short_window or quarter,
            value_gate_channels=min(self.value_gate_channels, width),
            smear_channels=min(self.smear_channels, width),
        )

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def padded_vocab_size(self) -> int:
        return round_up(self.vocab_size, self.vocab_multiple)

    def window(self, layer: int) -> int:
        """How many earlier tokens the layer sees, besides the token itself."""
        letter = self.window_pattern[layer % len(self.window_pattern)]
        is_long = letter == "L" or layer == self.depth - 1
        return self.context if is_long else min(self.short_window, self.context)

    def value_table(self, layer: int) -> str | None:
        """The name of the table of value embeddings that the layer reads, if it reads one."""
        if self.value_embeddings == "off" or (self.depth - 1 - layer) % 2:
            return None
        return "shared" if self.value_embeddings == "shared" else f"layer{layer}"

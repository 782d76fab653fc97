"""The settings of the architecture, and the sizes that follow from them."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from nanochat_jax.config.limits import require_within_limits
from nanochat_jax.errors import require, require_at_least

# What the sizes that are left at 0 are derived from.
WIDTH_PER_LAYER = 64
HEAD_SIZE = 128
WINDOW_MULTIPLE = 128
HASH_PREFIX = "sha256:"  # of `architecture`, once its file has been run
# The experiments that come with the package. A run stores the name, so each must go on computing
# what it does today. A better recipe takes a new name.
LLAMA = "builtin:llama"
BUILT_IN = {"builtin:fast": "fast.py", LLAMA: "llama.py"}
# The settings that only nanochat's model reads, at the values that describe a Llama.
NOT_IN_LLAMA: dict[str, Any] = {
    "value_embeddings": "off", "layer_scalars": False, "smear": False, "backout": False,
    "qk_norm": "off", "rope": True, "norm": "rms", "activation": "relu2", "mlp_ratio": 4,
}  # fmt: skip


def round_up(number: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is `number` or more."""
    return -(-number // multiple) * multiple


class OptionValues(dict[str, Any]):
    """An experiment's options by name. It has a hash, since compiled functions go by settings."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))  # of the names alone, since each decoding step takes it


@dataclass(frozen=True)
class ModelConfig:
    """The architecture. The defaults are nanochat's."""

    depth: int = 12
    """The number of layers. The shape and the whole training recipe can follow from it alone."""
    width: int = 0
    """The size of the residual stream (d_model). 0: 64 × depth, rounded up to a multiple of 128."""
    heads: int = 0
    """Attention heads for queries. 0: the fewest that keep a head at 128 channels or under."""
    kv_heads: int = 0
    """Heads for keys and values. Fewer than heads is grouped-query attention (GQA).
    0: as many as heads."""
    context: int = 2048
    """The context length: tokens in a training row (a sequence), and a long layer's window."""
    vocab_size: int = 0
    """The number of tokens in the vocabulary. 0: the tokenizer's."""
    window_pattern: str = "SSSL"
    """Sliding-window attention: S is a layer with a short window, and L one with a long window.
    The pattern repeats over the layers. The last layer is always long."""
    short_window: int = 0
    """Tokens in a short window. 0: a quarter of the context, rounded up to a multiple of 128."""
    rope: bool = True
    """Use rotary position embeddings (RoPE)."""
    rope_base: float = 100_000.0
    """The base of RoPE's frequencies (theta)."""
    norm: Literal["rms", "layer"] = "rms"
    """rms is RMSNorm, and layer is LayerNorm, which also removes the mean. Neither has weights."""
    norm_eps: float = 1.1920929e-7
    """The epsilon that is added under the square root of every norm."""
    activation: Literal["relu2", "relu", "gelu"] = "relu2"
    """The MLP's activation function. relu2 is ReLU squared."""
    mlp_ratio: int = 4
    """The MLP's hidden size, as a multiple of the width."""
    qk_norm: Literal["rms", "unit", "off"] = "rms"
    """QK norm: scale queries and keys to an RMS of 1, to a length of 1, or not at all."""
    qk_scale: float = 1.2
    """Multiplies the queries and keys if qk_norm is rms, or the attention scores if it is unit."""
    value_embeddings: Literal["per_layer", "shared", "off"] = "per_layer"
    """Embedding tables added to attention's values, in every second layer back from the last.
    Each of those layers has its own table, or all share one."""
    value_gate_channels: int = 12
    """How many channels of the residual stream the gate of a value embedding reads."""
    value_gate_scale: float = 3.0
    """The most that such a gate multiplies a value embedding by."""
    smear: bool = True
    """Mix the previous token's embedding into each token's."""
    smear_channels: int = 24
    """How many channels of the embedding the smear's gate reads."""
    backout: bool = True
    """Subtract a learned share of the middle layer's output before the output head."""
    layer_scalars: bool = True
    """Before each layer, rescale the residual stream and add back the token's embedding."""
    logit_cap: float = 15.0
    """Soft-capping: a smooth bound on the output logits. 0: off."""
    attention_cap: float = 0.0
    """Soft-capping of the attention scores. 0: off."""
    vocab_multiple: int = 64
    """The embedding tables and the head are padded to a multiple of this many tokens."""
    architecture: str | None = None
    """An experiment's Python file, as --experiment names it. Its code is run."""
    untied: bool = False
    """Give each name of a weight that an experiment has tied a weight of its own."""
    # --options.NAME sets these. An experiment's `Model` finds its own `Options` here.
    options: OptionValues = field(default_factory=OptionValues)
    head_size: int = 0
    """For --preset llama, or a model of your own: the channels in a head. 0: width / heads."""

    def __post_init__(self) -> None:
        if type(self.options) is dict:  # as it was stored
            object.__setattr__(self, "options", OptionValues(self.options))
        require_at_least(1, "model.", self, "depth", "context", "mlp_ratio", "vocab_multiple")
        require_at_least(1, "model.", self, "rope_base", "value_gate_channels", "smear_channels")
        require_at_least(0, "model.", self, "width", "heads", "kv_heads", "vocab_size", "qk_scale")
        require_at_least(0, "model.", self, "short_window", "logit_cap", "attention_cap")
        require_at_least(0, "model.", self, "norm_eps", "value_gate_scale", "head_size")
        require_within_limits("model.", self, "depth", "width", "context", "mlp_ratio")
        require_within_limits("model.", self, "vocab_size", "vocab_multiple")
        require(
            bool(self.window_pattern) and set(self.window_pattern) <= {"S", "L"},
            f"model.window_pattern takes only the letters S and L, not {self.window_pattern!r}.",
        )

    def resolve(self, vocab_size: int) -> Self:
        """Returns a copy with every size that was left at 0 filled in, if the sizes fit."""
        require(
            self.vocab_size in (0, vocab_size),
            f"model.vocab_size is {self.vocab_size}, but the tokenizer has {vocab_size} tokens. "
            "Leave it out, or prepare the data with that --vocab-size.",
        )
        for name, value in NOT_IN_LLAMA.items() if self.architecture == LLAMA else ():
            require(
                getattr(self, name) == value,
                f"Llama has no model.{name}. Take --preset llama, and see its --options in --help.",
            )
        width = self.width or round_up(WIDTH_PER_LAYER * self.depth, HEAD_SIZE)
        heads = self.heads or _default_heads(width)
        kv_heads = self.kv_heads or heads
        require(self.head_size % 2 == 0, "model.head_size must be even, for RoPE.")
        require(
            bool(self.head_size) or width % (2 * heads) == 0,
            f"model.width ({width}) must be a multiple of twice model.heads ({heads}), "
            "since RoPE turns the channels of a head in pairs.",
        )
        require(
            heads % kv_heads == 0,
            f"model.heads ({heads}) must be a multiple of model.kv_heads ({kv_heads}).",
        )
        quarter_context = round_up(self.context, 4 * WINDOW_MULTIPLE) // 4
        return replace(
            self,
            vocab_size=vocab_size,
            width=width,
            heads=heads,
            kv_heads=kv_heads,
            short_window=self.short_window or quarter_context,
            value_gate_channels=min(self.value_gate_channels, width),
            smear_channels=min(self.smear_channels, width),
        )

    @property
    def names_a_path(self) -> bool:
        """Whether `architecture` would run a user's file, as stored settings never may."""
        name = self.architecture
        return bool(name) and name not in BUILT_IN and not str(name).startswith(HASH_PREFIX)

    @property
    def head_dim(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def padded_vocab_size(self) -> int:
        return round_up(self.vocab_size, self.vocab_multiple)

    def window(self, layer: int) -> int:
        """Returns how many earlier tokens the layer sees, besides the token itself."""
        letter = self.window_pattern[layer % len(self.window_pattern)]
        is_long = letter == "L" or layer == self.depth - 1
        return self.context if is_long else min(self.short_window, self.context)

    def value_table(self, layer: int) -> str | None:
        """Returns the name of the layer's table of value embeddings, or None if it has none."""
        layers_after = self.depth - 1 - layer
        if self.value_embeddings == "off" or layers_after % 2 == 1:
            return None
        return "shared" if self.value_embeddings == "shared" else f"layer{layer}"


def _default_heads(width: int) -> int:
    """Returns the fewest heads that split the width into even sizes of at most HEAD_SIZE."""
    fewest = round_up(width, HEAD_SIZE) // HEAD_SIZE
    for heads in range(fewest, width):
        if width % (2 * heads) == 0:
            return heads
    return 1

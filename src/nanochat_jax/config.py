"""Every setting, as frozen dataclasses. Field docstrings become the help of the flags.

`model`, `train` and `seed` say what is learned, and a resumed run must keep them.
`system`, `monitor` and `device` say how it runs, and may change.
"""

import math
import random
import secrets
from dataclasses import dataclass, replace
from typing import Literal, Self

from nanochat_jax.errors import UserError

Device = Literal["auto", "cpu", "gpu", "tpu"]
Dtype = Literal["auto", "float32", "bfloat16"]
OptimizerName = Literal["muon", "adamw"]

WIDTH_PER_LAYER = 64
HEAD_SIZE = 128
WINDOW_MULTIPLE = 128
MOST_LOGPROBS = 20
SCRATCH = 0  # the page of the cache that padding writes to. No request ever holds it


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_at_least(least: float, section: str, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None and not least <= value < math.inf:
            raise UserError(f"{section}{name} must be {least} or more, not {value}.")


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

    def has_value_embedding(self, layer: int) -> bool:
        return self.value_embeddings != "off" and (self.depth - 1 - layer) % 2 == 0


@dataclass(frozen=True)
class TrainConfig:
    """How long and how fast to pretrain. What is left at None is derived by the rule."""

    steps: int | None = None
    """The horizon in optimizer steps."""
    tokens: int | None = None
    """The horizon in tokens."""
    flops: float | None = None
    """The horizon in training FLOPs."""
    tokens_per_parameter: float = 12.0
    """The horizon when no other is given, per weight of the layers and the head."""
    rule: Literal["auto", "upstream", "small"] = "auto"
    """Derives batch, rates and decay. auto: small under 100M tokens, otherwise upstream."""
    batch_tokens: int | None = None
    """Tokens in a step, a multiple of the context."""
    optimizer: OptimizerName = "muon"
    """Muon with nanochat's AdamW groups, or plain AdamW for every weight."""
    lr_scale: float | None = None
    """Multiplies the optimizer's table of learning rates."""
    weight_decay: float | None = None
    """Decay of the layers' matrices at the first step. It falls to 0 on a half cosine."""
    warmup_steps: int | None = None
    """Steps over which the rates rise."""
    decay_fraction: float = 0.65
    """The closing share of the steps, over which the rates fall."""
    final_lr: float = 0.05
    """The share of the rates that they fall to."""

    def __post_init__(self) -> None:
        require_at_least(1, "train.", self, "steps", "tokens", "flops", "batch_tokens")
        require_at_least(0, "train.", self, "lr_scale", "weight_decay", "warmup_steps")
        require(
            0 < self.tokens_per_parameter < math.inf, "train.tokens_per_parameter must be above 0."
        )
        for name in ("decay_fraction", "final_lr"):
            require(0 <= getattr(self, name) <= 1, f"train.{name} must be between 0 and 1.")
        require(
            [self.steps, self.tokens, self.flops].count(None) >= 2,
            "Give only one of train.steps, train.tokens and train.flops.",
        )


@dataclass(frozen=True)
class FinetuneConfig:
    """How long and how fast to fine-tune. What is left at None follows from the first run."""

    steps: int | None = None
    """Optimizer steps, wrapping around the data as needed. None: one epoch."""
    batch_tokens: int | None = None
    """Tokens in a step, a multiple of the context. None: as in the first run."""
    lr_scale: float | None = None
    """Multiplies the optimizer's table of learning rates."""

    def __post_init__(self) -> None:
        require_at_least(1, "train.", self, "steps", "batch_tokens")
        require_at_least(0, "train.", self, "lr_scale")


@dataclass(frozen=True)
class SystemConfig:
    """How the arithmetic is done."""

    dtype: Dtype = "auto"
    """Type of the computation; weights stay float32. auto: bfloat16 on accelerators with it."""
    micro_batch_rows: int | None = None
    """Rows in one forward pass. Gradients are accumulated up to the batch."""

    def __post_init__(self) -> None:
        require_at_least(1, "system.", self, "micro_batch_rows")


@dataclass(frozen=True)
class MonitorConfig:
    """What is measured, shown and saved along the way. None of it changes the weights."""

    val_every: int | None = None
    """Steps between validations. None: a fifth of the run, at most 250. 0: only at the end."""
    val_tokens: int | None = None
    """Tokens in a mid-run validation. None: 16 batches. The closing one covers everything."""
    samples: bool = True
    """Print a sample with each validation."""
    checkpoint_seconds: float = 300.0
    """Time between checkpoints."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints stay on disk."""

    def __post_init__(self) -> None:
        require_at_least(0, "monitor.", self, "val_every", "checkpoint_seconds")
        require_at_least(1, "monitor.", self, "val_tokens", "keep_checkpoints")


@dataclass(frozen=True)
class JobConfig:
    """What every training command takes."""

    seed: int = 0
    """Seeds the initial weights and the order of the data."""
    device: Device = "auto"
    """auto: an accelerator if JAX finds one."""
    system: SystemConfig = SystemConfig()
    monitor: MonitorConfig = MonitorConfig()

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**32, f"seed must be from 0 to 2³² − 1, not {self.seed}.")


@dataclass(frozen=True)
class PretrainConfig(JobConfig):
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()


@dataclass(frozen=True)
class SftConfig(JobConfig):
    train: FinetuneConfig = FinetuneConfig()


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens, and how many."""

    temperature: float = 0.6
    """0 always takes the likeliest token."""
    top_k: int = 50
    """Choose among this many of the likeliest tokens. 0: among all."""
    top_p: float = 1.0
    """Then among the fewest of those that hold this share of their probability."""
    presence_penalty: float = 0.0
    """Taken off the logit of each token that has been generated before."""
    frequency_penalty: float = 0.0
    """Taken off it once for each time."""
    max_tokens: int = 512
    """The most tokens to generate. Generation goes on past the context."""
    stop: tuple[str, ...] = ()
    """The text ends just before the first of these."""
    seed: int | None = None
    """The same seed gives the same text. None: a new one each time."""
    logprobs: int | None = None
    """Report each token's log-probability, and those of this many of the likeliest."""

    def __post_init__(self) -> None:
        require(0 <= self.temperature < math.inf, "temperature must be 0 or more.")
        require(0 <= self.top_k < 2**31, f"top_k must be from 0 to {2**31 - 1:,}.")
        require(0 <= self.top_p <= 1, "top_p must be from 0 to 1.")
        for name in ("presence_penalty", "frequency_penalty"):
            require(-2 <= getattr(self, name) <= 2, f"{name} must be from -2 to 2.")
        require(1 <= self.max_tokens < 2**30, f"max_tokens must be from 1 to {2**30 - 1:,}.")
        require(isinstance(self.stop, tuple), 'stop must be a tuple, such as ("The end",).')
        require(all(self.stop), "A stop string can't be empty. Remove it.")
        require(
            0 <= (self.logprobs or 0) <= MOST_LOGPROBS,
            f"logprobs must be from 0 to {MOST_LOGPROBS}.",
        )

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty)

    def draw_seed(self) -> int:
        return secrets.randbits(32) if self.seed is None else self.seed % 2**32

    def for_sample(self, index: int) -> Self:
        """The settings for one of several samples, which must be independent.

        Adding the index to the seed would make the samples of seed 1 repeat those of seed 0.
        """
        if self.seed is None or index == 0:
            return self
        return replace(self, seed=random.Random(f"{self.seed} {index}").getrandbits(32))


@dataclass(frozen=True)
class EngineConfig:
    """How generation uses the device. None of it changes the text, beyond rounding."""

    rows: int = 32
    """Requests that are decoded together."""
    pages: int | None = None
    """Pages in the cache. None: enough for every row, if they fit in 2 GiB of a CPU's memory or
    half of what an accelerator has free."""
    page_size: int = 16
    """Tokens in a page."""
    chunk: int | None = None
    """Tokens in a chunk of a prompt. A step reads up to 4 chunks of 32 on a CPU, else 8 of 128."""
    share_prefixes: bool = True
    """Let a request start from the pages of any earlier one that began with the same tokens."""

    def __post_init__(self) -> None:
        require_at_least(1, "", self, "rows", "pages", "page_size", "chunk")

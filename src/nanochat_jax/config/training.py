"""The settings of pretraining, and those that every training command shares."""

import math
from dataclasses import dataclass
from typing import Literal

from nanochat_jax.config.model import ModelConfig
from nanochat_jax.errors import require, require_at_least

Device = Literal["auto", "cpu", "gpu", "tpu"]
Dtype = Literal["auto", "float32", "bfloat16"]
Level = Literal["data", "zero2", "full"]
OptimizerName = Literal["muon", "adamw"]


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
    """Derives batch, rates and decay. auto: small below depth 12, which joins upstream there."""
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
class SystemConfig:
    """How and where the arithmetic is done."""

    dtype: Dtype = "auto"
    """Type of the computation; weights stay float32. auto: bfloat16 on accelerators with it."""
    micro_batch_rows: int | None = None
    """Rows in one forward pass of a device. None: as many as fit. Gradients are accumulated."""
    devices: int | None = None
    """How many of each host's devices to use. None: all, or as many of a CPU's cores as pay."""
    sharding: Literal["auto", "data", "zero2", "full"] = "auto"
    """data: each device holds everything. zero2: they split the gradients and the optimizer's
    state. full: the weights too. auto: zero2 if that fits."""
    remat: Literal["auto", "on", "off"] = "auto"
    """Keep only each layer's input, and compute the rest again. auto: if memory is short."""
    attention: Literal["auto", "xla", "cudnn", "splash"] = "auto"
    """The kernel. auto: cudnn on a GPU and splash on a TPU, if it passes its trial."""
    fp8: bool = False
    """Train with FP8 operands in the large matrix products. Validation doesn't use them."""
    bucket: str | None = None
    """Where checkpoints go instead, such as gs://my-bucket/runs, under the name of --out."""
    skip_bad_steps: int = 0
    """How many steps that aren't finite the run may leave out. One more ends it."""

    def __post_init__(self) -> None:
        require_at_least(1, "system.", self, "micro_batch_rows", "devices")
        require_at_least(0, "system.", self, "skip_bad_steps")


@dataclass(frozen=True)
class Monitoring:
    val_every: int | None = None
    """Steps between validations. None: a fifth of the run, at most 250. 0: only at the end."""
    samples: bool = True
    """Print a sample with each validation."""
    checkpoint_seconds: float = 300.0
    """Time between checkpoints."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints stay on disk."""
    log: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Where else the metrics go. Each needs the extra of its name."""
    probes: bool = False
    """Log statistics from inside each layer, which `report` draws."""
    probe_every: int = 50
    """Steps between probes. The first and the last step are probed too."""

    def __post_init__(self) -> None:
        require_at_least(0, "monitor.", self, "val_every", "checkpoint_seconds")
        require_at_least(1, "monitor.", self, "keep_checkpoints", "probe_every")

    def is_probed(self, step: int, steps: int) -> bool:
        return self.probes and (step in (1, steps) or step % self.probe_every == 0)

    def validation_interval(self, steps: int) -> int:
        return min(250, max(20, -(-steps // 5))) if self.val_every is None else self.val_every


@dataclass(frozen=True)
class MonitorConfig(Monitoring):
    """What is measured, shown and saved along the way. None of it changes the weights."""

    val_tokens: int | None = None
    """Tokens in a mid-run validation. None: 16 batches. The closing one covers everything."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "monitor.", self, "val_tokens")


@dataclass(frozen=True)
class JobConfig:
    """What every training command takes."""

    seed: int = 0
    """Seeds the initial weights and the order of the data."""
    device: Device = "auto"
    """auto: an accelerator if JAX finds one."""
    system: SystemConfig = SystemConfig()

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**32, f"seed must be from 0 to 2³² − 1, not {self.seed}.")


@dataclass(frozen=True)
class PretrainConfig(JobConfig):
    monitor: MonitorConfig = MonitorConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()

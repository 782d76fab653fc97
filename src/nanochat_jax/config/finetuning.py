"""The settings of the stages after pretraining: supervised fine-tuning (SFT), LoRA and RL."""

import math
from dataclasses import dataclass

from nanochat_jax.config.inference import EngineConfig, Sampling
from nanochat_jax.config.limits import MOST_REPLIES, require_within_limits
from nanochat_jax.config.training import (
    JobConfig,
    MonitorConfig,
    Monitoring,
    Optimization,
    PretrainConfig,
)
from nanochat_jax.errors import require, require_at_least

UPSTREAM_TOP_K = 50  # what nanochat's own RL samples with


@dataclass(frozen=True)
class FinetuneConfig(Optimization):
    """How long and how fast to fine-tune. What is left at None follows from the starting run."""

    steps: int | None = None
    """Optimizer steps, going over the data again as needed. None: one epoch."""
    batch_tokens: int | None = None
    """The batch size: tokens in a step, a multiple of a row's. None: as in the starting run."""
    lr_scale: float | None = None
    """Multiplies every learning rate of the optimizer."""
    row_length: int | None = None
    """Tokens in a training row, at which a longer conversation is cut. Shorter rows save memory.
    None: the model's context, but at most 512 for an imported Llama or Qwen."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "train.", self, "steps", "batch_tokens", "row_length")
        require_within_limits("train.", self, "batch_tokens")
        require_at_least(0, "train.", self, "lr_scale")


@dataclass(frozen=True)
class LoraConfig:
    """LoRA: train a low-rank adapter, and leave the starting run's weights frozen."""

    rank: int = 0
    """The rank of the change to each matrix. 0: no adapter, and every weight trains."""
    alpha: float | None = None
    """The change is scaled by alpha / rank. None: twice the rank."""

    def __post_init__(self) -> None:
        require_at_least(0, "lora.", self, "rank")
        require_within_limits("lora.", self, "rank")
        if self.alpha is not None:
            require(0 < self.alpha < math.inf, "lora.alpha must be above 0.")
            require(self.rank > 0, "lora.alpha needs a lora.rank, such as 8.")

    @property
    def scale(self) -> float:
        """What the adapter's output is multiplied by: alpha / rank."""
        return 2.0 if self.alpha is None else self.alpha / self.rank


@dataclass(frozen=True)
class SftConfig(JobConfig):
    """All the settings of `nanochat sft`."""

    monitor: MonitorConfig = MonitorConfig()
    train: FinetuneConfig = FinetuneConfig()
    lora: LoraConfig = LoraConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.monitor.val_half == "both", "monitor.val_half is for pretraining only.")


@dataclass(frozen=True)
class RolloutConfig(Optimization):
    """How many replies to sample and learn from, and how fast."""

    steps: int | None = None
    """How many batches of replies, going over the problems again as needed. None: one epoch."""
    prompts: int = 16
    """Problems in a step."""
    samples: int = 16
    """Replies (rollouts) to each problem. They form a group, and are compared with each other."""
    max_tokens: int | None = None
    """The most tokens in a reply. None: 256, or what a generated task needs."""
    temperature: float = 1.0
    """The temperature of the sampling, and so of the policy that is trained."""
    top_k: int = 0
    """Sample among this many of the likeliest tokens. 0: among all, as the loss assumes."""
    lr_scale: float | None = None
    """Multiplies every learning rate of RL. None: 0.05."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "train.", self, "steps", "prompts", "max_tokens")
        require_at_least(2, "train.", self, "samples")
        require_at_least(0, "train.", self, "lr_scale")
        require(
            self.prompts * self.samples <= MOST_REPLIES,
            f"train.prompts × train.samples must be {MOST_REPLIES:,} or less, "
            f"not {self.prompts * self.samples:,}.",
        )
        require(self.temperature > 0, "train.temperature must be above 0, so that replies differ.")
        # Sampling checks the ranges of these three.
        Sampling(temperature=self.temperature, top_k=self.top_k, max_tokens=self.max_tokens or 1)


@dataclass(frozen=True)
class GrpoConfig:
    """The loss. The defaults are GRPO proper, and --preset nanochat turns all four off."""

    divide_by_spread: bool = True
    """Divide each advantage by the standard deviation of its group's rewards."""
    clip: float = 0.2
    """PPO's clipping: a token stops pulling once its probability has moved by this share.
    0: never."""
    kl: float = 0.04
    """The weight of the KL divergence from the reference model, which is the starting run's."""
    updates: int = 2
    """Optimizer updates on each batch of replies."""

    def __post_init__(self) -> None:
        require_at_least(0, "grpo.", self, "clip", "kl")
        require_at_least(1, "grpo.", self, "updates")
        require_within_limits("grpo.", self, "updates")


@dataclass(frozen=True)
class RlMonitorConfig(Monitoring):
    """What is measured, shown and saved along the way. None of it changes the weights."""

    val_problems: int = 400
    """The most held-out problems in a validation."""
    val_samples: int = 8
    """Replies to each held-out problem: the k of pass@k."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "monitor.", self, "val_problems", "val_samples")
        require_within_limits("monitor.", self, "val_samples")


@dataclass(frozen=True)
class RlConfig(JobConfig):
    """All the settings of `nanochat rl`."""

    monitor: RlMonitorConfig = RlMonitorConfig()
    engine: EngineConfig = EngineConfig(rows=64)
    train: RolloutConfig = RolloutConfig()
    grpo: GrpoConfig = GrpoConfig()
    lora: LoraConfig = LoraConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not self.system.fp8,
            "RL can't use FP8, whose rounding would pass for a change of policy. "
            "Leave out --system.fp8.",
        )


@dataclass(frozen=True)
class SpeedrunConfig(PretrainConfig):
    """All the settings of `nanochat speedrun`: pretraining's, and the length of what follows."""

    sft: FinetuneConfig = FinetuneConfig()
    rl: RolloutConfig = RolloutConfig(top_k=UPSTREAM_TOP_K)

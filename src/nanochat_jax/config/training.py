"""The settings of pretraining, and those that every training command shares."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from nanochat_jax.config.limits import require_within_limits
from nanochat_jax.config.model import ModelConfig, OptionValues
from nanochat_jax.errors import require, require_at_least

Device = Literal["auto", "cpu", "gpu", "tpu"]
Dtype = Literal["auto", "float32", "bfloat16"]
ShardingLevel = Literal["data", "zero2", "full"]  # data parallelism, ZeRO-2 or FSDP
OptimizerName = Literal["muon", "adamw"]
ScheduleName = Literal["linear", "cosine", "wsd", "constant"]


@dataclass(frozen=True)
class GroupRates:
    """Multiplies the learning rate of one group of weights. 0 freezes the group."""

    matrices: float = 1.0
    """The layers' matrices, which Muon trains."""
    head: float = 1.0
    """The output head."""
    embedding: float = 1.0
    """The token embedding."""
    value_tables: float = 1.0
    """The value embeddings, and an experiment's lookup tables."""
    resid_scales: float = 1.0
    """The scalars that rescale the residual stream, and an experiment's gains and biases."""
    x0_scales: float = 1.0
    """The scalars that add the embedding back before each layer."""
    smear_backout: float = 1.0
    """The weights of smear and backout."""
    vectors: float = 1.0
    """An experiment's other small weights."""
    all: float = 1.0
    """Every group, on top of its own factor. Unlike lr_scale, it keeps what the rule derives."""

    def __post_init__(self) -> None:
        require_at_least(0, "train.group_lr.", self, *vars(self))


@dataclass(frozen=True, kw_only=True)
class Optimization:
    """The settings of the optimizer that every stage has."""

    schedule: ScheduleName = "linear"
    """The learning-rate schedule. linear: nanochat's, which stays level and then decays linearly.
    cosine: half a cosine after the warmup. wsd: warmup-stable-decay, which is linear's shape with
    nothing that depends on the run's length before the decay. constant: wsd without the decay."""
    clip: float = 0.0
    """Gradient clipping: scale the whole gradient down to this norm. 0: off."""
    group_lr: GroupRates = GroupRates()

    def __post_init__(self) -> None:
        require_at_least(0, "train.", self, "clip")


@dataclass(frozen=True)
class TrainConfig(Optimization):
    """How long and how fast to pretrain. What is left at None is derived by the `rule`."""

    steps: int | None = None
    """How long to train, in optimizer steps. Give at most one of steps, tokens and flops."""
    tokens: int | None = None
    """How long to train, in tokens."""
    flops: float | None = None
    """How long to train, in floating-point operations (FLOPs)."""
    tokens_per_parameter: float = 12.0
    """How long to train if none of those is given: tokens per weight of the layers and the head."""
    rule: Literal["auto", "upstream", "small"] = "auto"
    """The formulas that derive the batch size, the learning rates and the weight decay.
    upstream: nanochat's. small: tuned for small models, and the same as nanochat's at depth 12.
    auto: small, unless the depth is 12 or more and the run has 100M tokens or more."""
    batch_tokens: int | None = None
    """The batch size: tokens in one optimizer step, a multiple of the context."""
    optimizer: OptimizerName = "muon"
    """muon: Muon for the layers' matrices and AdamW for the rest, as in nanochat.
    adamw: plain AdamW for every weight."""
    lr_scale: float | None = None
    """Multiplies every learning rate of the optimizer."""
    weight_decay: float | None = None
    """Weight decay of the layers' matrices at the first step. It falls to 0 on a half cosine."""
    warmup_steps: int | None = None
    """The steps of warmup, over which the learning rate rises to its peak."""
    decay_fraction: float = 0.65
    """The last share of the steps, over which the learning rate falls linearly."""
    final_lr: float = 0.05
    """The learning rate at the end, as a share of its peak."""
    batch_scale: float = 1.0
    """Multiplies the batch size that the rule derives, unless batch_tokens is given."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "train.", self, "steps", "tokens", "flops", "batch_tokens")
        require_at_least(0, "train.", self, "lr_scale", "weight_decay", "warmup_steps")
        require_within_limits("train.", self, "batch_tokens")
        require(
            0 < self.tokens_per_parameter < math.inf, "train.tokens_per_parameter must be above 0."
        )
        require(0.01 <= self.batch_scale <= 100, "train.batch_scale must be from 0.01 to 100.")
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
    """The precision to compute in. The weights stay float32 (mixed precision).
    auto: bfloat16 on accelerators that have it."""
    micro_batch_rows: int | None = None
    """The micro-batch size: rows (sequences) in one forward pass of a device.
    Gradient accumulation adds micro-batches up to the whole batch.
    None: as many as fit, up to 512 tokens on a CPU, 65,536 on a GPU and 16,384 on a TPU."""
    devices: int | None = None
    """How many of each host's devices to use. None: all, or as many of a CPU's cores as help."""
    sharding: Literal["auto", "data", "zero2", "full"] = "auto"
    """What the devices split between them, besides the batch.
    data: nothing, so each holds everything (plain data parallelism).
    zero2: the gradients and the optimizer's state (ZeRO-2).
    full: the weights too (FSDP, or ZeRO-3). auto: zero2 if that fits."""
    remat: Literal["auto", "on", "off"] = "auto"
    """Activation checkpointing (rematerialisation), which trades time for memory.
    It keeps only each layer's input, and computes the rest again. auto: if memory is short."""
    attention: Literal["auto", "xla", "cudnn", "splash"] = "auto"
    """The attention kernel. cudnn and splash are flash attention for a GPU and for a TPU.
    auto: the device's own kernel if it passes its self-test, or else xla."""
    fp8: bool = False
    """Train with 8-bit floats (FP8) in the large matmuls. Validation doesn't use them."""
    bucket: str | None = None
    """A bucket for the checkpoints, such as gs://my-bucket/runs. They go under --out's name."""
    skip_bad_steps: int = 0
    """How many steps with a NaN or an infinity the run may skip. One more ends it."""
    matmuls: Literal["auto", "float32", "bfloat16"] = "auto"
    """On a CPU, the operands of training's large matmuls, whose results stay float32.
    auto: bfloat16 from a width of 256 if the CPU is faster at it, unless dtype is float32."""

    def __post_init__(self) -> None:
        require_at_least(1, "system.", self, "micro_batch_rows", "devices")
        require_at_least(0, "system.", self, "skip_bad_steps")


@dataclass(frozen=True)
class Monitoring:
    """The settings for validation, logs and checkpoints that every stage has."""

    val_every: int | None = None
    """Steps between validations. None: a fifth of the run, from 20 to 250. 0: only at the end."""
    samples: bool = True
    """Print a sample of the model's text with each validation."""
    checkpoint_seconds: float = 300.0
    """Seconds between checkpoints."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints stay on disk."""
    keep_every: int = 0
    """Also keep the checkpoint of every Nth step, which RUN@STEP then names. 0: none."""
    log: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Where else to log the metrics. Each needs the package's extra of that name."""
    probes: bool = False
    """Log probes: statistics from inside each layer, which `nanochat report` draws."""
    probe_every: int = 50
    """Steps between probes. The first and the last step are probed too."""

    def __post_init__(self) -> None:
        require_at_least(0, "monitor.", self, "val_every", "checkpoint_seconds", "keep_every")
        require_at_least(1, "monitor.", self, "keep_checkpoints", "probe_every")

    def is_probed(self, step: int, steps: int) -> bool:
        """Says whether probes are logged at `step`, counted from 1, of a run of `steps`."""
        return self.probes and (step in (1, steps) or step % self.probe_every == 0)

    def validation_interval(self, steps: int) -> int:
        """Returns the steps between validations in a run of `steps`. 0: only at the end."""
        if self.val_every is not None:
            return self.val_every
        fifth = -(-steps // 5)  # rounded up
        return min(250, max(20, fifth))


@dataclass(frozen=True)
class MonitorConfig(Monitoring):
    """What is measured, shown and saved along the way. None of it changes the weights."""

    val_tokens: int | None = None
    """Tokens in a mid-run validation. None: 16 batches. The final validation covers everything."""
    val_half: Literal["both", "first", "second"] = "both"
    """Which half of the held-out text to validate on. `compare` keeps the second sealed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "monitor.", self, "val_tokens")


@dataclass(frozen=True)
class ForecastConfig:
    """A forecast to check the run against, as `fit --write-config` writes it."""

    loss: float | None = None
    """The forecast of the closing validation."""
    interval: tuple[float, float] | None = None
    """Its 95% interval."""
    unit: Literal["loss", "bpb"] = "loss"
    """Nats per token, or bits per byte."""
    form: str | None = None
    """The form of the law that gave it."""
    made_for: str | None = None
    """The fingerprints of the data and the settings that it holds for. None: those of this run."""

    def __post_init__(self) -> None:
        require_at_least(0, "forecast.", self, "loss")
        if self.interval:
            low, high = self.interval
            is_inside = self.loss is not None and low <= self.loss <= high < math.inf
            require(is_inside, "forecast.interval must have forecast.loss between its two ends.")


@dataclass(frozen=True)
class JobConfig:
    """What every training command takes."""

    seed: int = 0
    """Seeds the initial weights and the order of the data."""
    device: Device = "auto"
    """The kind of device to compute on. auto: a GPU or TPU if JAX finds one."""
    system: SystemConfig = SystemConfig()
    experiment: str | None = None
    """A Python file with a model, an optimizer, a schedule or a loss of your own. Its code is run.
    Its options are the flags --options.NAME, which --help lists beside this flag."""
    options: OptionValues = field(default_factory=OptionValues)

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**32, f"seed must be from 0 to 2³² − 1, not {self.seed}.")


@dataclass(frozen=True)
class PretrainConfig(JobConfig):
    """All the settings of `nanochat pretrain`."""

    monitor: MonitorConfig = MonitorConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    forecast: ForecastConfig = ForecastConfig()

    def __post_init__(self) -> None:
        """Moves the experiment into `model`, which is where every layer below looks for it."""
        super().__post_init__()
        if self.experiment or self.options:
            file = self.experiment or self.model.architecture
            options = OptionValues(self.model.options | self.options)
            object.__setattr__(
                self, "model", replace(self.model, architecture=file, options=options)
            )
            object.__setattr__(self, "experiment", None)
            object.__setattr__(self, "options", OptionValues())

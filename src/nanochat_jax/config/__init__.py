"""Every setting, as frozen dataclasses. Field docstrings become the help of the flags.

`model`, `train`, `grpo`, `lora` and `seed` say what is learned, and a resumed run must keep them.
`system`, `monitor`, `engine` and `device` say how it runs, and may change.
"""

from nanochat_jax.config.finetuning import (
    FinetuneConfig,
    GrpoConfig,
    LoraConfig,
    RlConfig,
    RlMonitorConfig,
    RolloutConfig,
    SftConfig,
    SpeedrunConfig,
)
from nanochat_jax.config.inference import (
    MOST_LOGPROBS,
    SCRATCH_PAGE,
    EngineConfig,
    Quantize,
    Sampling,
)
from nanochat_jax.config.model import (
    BUILT_IN,
    HASH_PREFIX,
    LLAMA,
    NOT_IN_LLAMA,
    WIDTH_PER_LAYER,
    WINDOW_MULTIPLE,
    ModelConfig,
    OptionValues,
    round_up,
)
from nanochat_jax.config.training import (
    Device,
    Dtype,
    ForecastConfig,
    GroupRates,
    JobConfig,
    MonitorConfig,
    Monitoring,
    Optimization,
    OptimizerName,
    PretrainConfig,
    ScheduleName,
    ShardingLevel,
    SystemConfig,
    TrainConfig,
)

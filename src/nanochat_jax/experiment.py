"""All that an experiment file imports from this package. docs/experiment-api.md describes it."""

from nanochat_jax.config import ModelConfig
from nanochat_jax.model.attention import attend
from nanochat_jax.model.decoding_state import is_decoding, recurrence, with_previous
from nanochat_jax.model.flops import flops_share
from nanochat_jax.model.gpt import (
    GPT,
    MLP,
    Attention,
    Block,
    Heads,
    Stream,
    Table,
    fan_in,
    norm,
    rms_norm,
    rope,
)
from nanochat_jax.model.kernels.flash_attention import soft_cap
from nanochat_jax.model.layers import Linear
from nanochat_jax.model.loss import token_nats
from nanochat_jax.model.objective import KeyedBatch as Batch
from nanochat_jax.model.params import with_role
from nanochat_jax.model.probes import probe
from nanochat_jax.model.training_pass import add_loss, dropout, is_training, log, random_keys

__all__ = [
    "GPT", "MLP", "Attention", "Batch", "Block", "Heads", "Linear", "ModelConfig", "Stream",
    "Table", "add_loss", "attend", "dropout", "fan_in", "flops_share", "is_decoding", "is_training",
    "log", "norm", "probe", "random_keys", "recurrence", "rms_norm", "rope", "soft_cap",
    "token_nats", "with_previous", "with_role",
]  # fmt: skip

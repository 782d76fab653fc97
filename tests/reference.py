"""The numbers that upstream nanochat produced, under our names and in our layout."""

import json
import re
from pathlib import Path

import jax.numpy as jnp
from safetensors.numpy import load_file

from nanochat_jax.config import ModelConfig
from nanochat_jax.training.optimizer import learning_rates

FIXTURES = Path(__file__).parent / "fixtures"
CASE = json.loads((FIXTURES / "gqa-window/case.json").read_text())
DIAL = json.loads((FIXTURES / "depth-dial.json").read_text())
FORWARD = load_file(FIXTURES / "gqa-window/forward.safetensors")
TRAINING = load_file(FIXTURES / "gqa-window/training.safetensors")

_theirs = CASE["model_config"]
CONFIG = ModelConfig(
    depth=_theirs["n_layer"],
    width=_theirs["n_embd"],
    heads=_theirs["n_head"],
    kv_heads=_theirs["n_kv_head"],
    context=_theirs["sequence_len"],
    window_pattern=_theirs["window_pattern"],
).resolve(_theirs["vocab_size"])

RENAMES = {
    r"transformer\.wte\.weight": "embedding.table",
    r"value_embeds\.(\d+)\.weight": r"value_tables.layer\1.table",
    r"transformer\.h": "blocks",
    r"attn\.c_q": "attention.query",
    r"attn\.c_k": "attention.key",
    r"attn\.c_v": "attention.value",
    r"attn\.c_proj": "attention.out",
    r"attn\.ve_gate": "attention.value_gate",
    r"mlp\.c_fc": "mlp.up",
    r"mlp\.c_proj": "mlp.down",
    "lm_head": "head",
    "weight": "kernel",
    "lambda": "scale",
}


def ours(tensors, prefix=""):
    params = {}
    for name, tensor in tensors.items():
        if name.startswith(prefix):
            name = name.removeprefix(prefix)
            for pattern, replacement in RENAMES.items():
                name = re.sub(pattern, replacement, name)
            if name.endswith("_scale"):
                tensor = tensor[0]
            params[name] = jnp.array(tensor.T if name.endswith("kernel") else tensor)
    return params


def weights():
    return ours(load_file(FIXTURES / "gqa-window/weights.safetensors"))


def schedule(step):
    """The optimizer's arguments at one of `CASE["steps"]`."""
    rates = learning_rates("muon", CONFIG.width, 1.0)
    return {
        "rates": {group: rate * step["lr_multiplier"] for group, rate in rates.items()},
        "momentum": step["muon_momentum"],
        "weight_decay": step["muon_weight_decay"],
    }

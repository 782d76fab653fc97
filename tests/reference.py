"""The numbers that upstream nanochat produced, under our names and in our layout."""

import json
from pathlib import Path

import jax.numpy as jnp
from safetensors.numpy import load_file

from nanochat_jax.config import ModelConfig
from nanochat_jax.interop.layouts import UPSTREAM
from nanochat_jax.model.params import param_shapes
from nanochat_jax.training.optim import learning_rates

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


def ours(tensors, prefix=""):
    return {
        name: jnp.array(UPSTREAM.ours(name, tensors[prefix + UPSTREAM.name(name)]))
        for name in param_shapes(CONFIG)
    }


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

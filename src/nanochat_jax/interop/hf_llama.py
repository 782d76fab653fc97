"""Translates between our Llama (`recipes/llama.py`) and transformers' Llama, Qwen2 and Qwen3."""

from pathlib import Path
from typing import Any

from nanochat_jax.config import ModelConfig, settings
from nanochat_jax.errors import UserError, require
from nanochat_jax.interop.layouts import Layout
from nanochat_jax.model.experiments import options_of
from nanochat_jax.model.params import param_shapes

CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
LAYOUT = Layout(
    {
        "^embedding": "model.embed_tokens",
        "^norm": "model.norm",
        "^blocks": "model.layers",
        r"attention\.(q|k)\w+_norm": r"self_attn.\1_norm",
        r"attention\.(q|k|v|o)\w+": r"self_attn.\1_proj",
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        r"mlp\.(gate|up|down)": r"mlp.\1_proj",
        "^head": "lm_head",
        r"(kernel|table|gain)$": "weight",
    }
)
SIZES = {  # their names, and ours
    "vocab_size": "vocab_size",
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "max_position_embeddings": "context",
}
LLAMA_3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def fields_of(given: dict[str, Any], path: Path) -> dict[str, Any]:
    """Translates a config.json into the fields of a ModelConfig, or names what we can't compute."""
    kind = given["model_type"]
    config = {key: value for key, value in given.items() if value is not None}
    config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
    config.setdefault("max_position_embeddings", 2048 if kind == "llama" else 32_768)
    for key in (*SIZES, "intermediate_size"):
        is_whole_number = type(config.get(key)) is int and config[key] > 0
        require(is_whole_number, f"{path}: {key} must be a whole number.")

    def refuse_unless(key: str, *values: Any) -> None:
        require(
            key not in config or config[key] in values,
            f"{path}: {key} is {config.get(key)!r:.80}, which can't be computed here. "
            "Import a model without that.",
        )

    refuse_unless("architectures", [CLASSES[kind]])
    refuse_unless("hidden_act", "silu", "swish")
    refuse_unless("quantization_config")
    refuse_unless("partial_rotary_factor", 1)
    refuse_unless("rope_interleaved", False)
    refuse_unless("layer_types", ["full_attention"] * config["num_hidden_layers"])
    if "layer_types" not in config:
        refuse_unless("use_sliding_window", False)

    # The older name wins in transformers too.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    require(isinstance(rope, dict), f"{path}: rope_parameters must be an object.")
    config |= {"rope_type": rope.get("rope_type") or rope.get("type") or "default"} | {
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1)
    }
    refuse_unless("rope_type", "default", "linear", "llama3")
    refuse_unless("partial_rotary_factor", 1)

    bias = "qkv" if kind == "qwen2" else "all" if config.get("attention_bias") else "none"
    natural = config["hidden_size"] // config["num_attention_heads"]
    head_size = config.get("head_dim", 128 if kind == "qwen3" else natural)
    is_natural = head_size * config["num_attention_heads"] == config["hidden_size"]
    return {
        **settings.PRESETS["llama"]["model"],
        **{ours: config[theirs] for theirs, ours in SIZES.items()},
        "head_size": 0 if is_natural else head_size,
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope_base": rope.get("rope_theta", config.get("rope_theta", 10_000.0)),
        "vocab_multiple": 1,
        "untied": False,
        "options": {
            "mlp_width": config["intermediate_size"],
            "tied": bool(config.get("tie_word_embeddings")),
            "attention_bias": bias,
            "mlp_bias": kind == "llama" and bool(config.get("mlp_bias")),
            "qk_norm": kind == "qwen3",
            **_rope_options(config["rope_type"], rope, path),
        },
    }


def family_of(model: ModelConfig) -> str:
    """Returns the `model_type` that computes this model, or raises a UserError if none does."""
    options = options_of(model)
    family = "qwen3" if options.qk_norm else "qwen2" if options.attention_bias == "qkv" else "llama"
    faults = {
        "model.logit_cap": model.logit_cap,
        "model.attention_cap": model.attention_cap,
        "model.window_pattern": min(map(model.window, range(model.depth))) < model.context,
        "options.mlp_bias": options.mlp_bias and family != "llama",
        "options.attention_bias": options.attention_bias == "qkv" and family == "qwen3",
        "model.width": model.width % model.heads and family == "llama",
    }
    if names := [name for name, is_fault in faults.items() if is_fault]:
        raise UserError(f"{CLASSES[family]} can't compute its {' or '.join(names)}")
    return family


def mlp_width(model: ModelConfig) -> int:
    return param_shapes(model)["blocks.0.mlp.up.kernel"].shape[1]


def config_of(model: ModelConfig) -> dict[str, Any]:
    """Returns a config.json's settings. RoPE's have the names that transformers 4 and 5 read."""
    options, family = options_of(model), family_of(model)
    short, long = options.rope_wavelengths
    scaling: dict[str, Any] | None = None
    if short:
        values = options.rope_factor, 1.0, long / short, round(long)
        scaling = {"rope_type": "llama3", **dict(zip(LLAMA_3_KEYS, values, strict=True))}
    elif options.rope_factor != 1:
        scaling = {"rope_type": "linear", "factor": options.rope_factor}
    return {
        "model_type": family,
        "architectures": [CLASSES[family]],
        "intermediate_size": mlp_width(model),
        "head_dim": model.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_eps,
        "attention_bias": options.attention_bias == "all",
        "mlp_bias": options.mlp_bias,
        "tie_word_embeddings": options.tied,
        "rope_theta": model.rope_base,
        "rope_scaling": scaling,
    }


def _rope_options(kind: str, rope: dict[str, Any], path: Path) -> dict[str, Any]:
    keys = {"default": (), "linear": LLAMA_3_KEYS[:1], "llama3": LLAMA_3_KEYS}[kind]
    for key in keys:
        is_number = type(rope.get(key)) in (int, float) and rope[key] > 0
        require(is_number, f"{path}: RoPE's {key} must be a number above 0.")
    wavelengths = [0.0, 0.0]
    if kind == "llama3":
        _, low, high, context = (rope[key] for key in keys)
        wavelengths = [context / high, context / low]
    return {"rope_factor": float(rope["factor"]) if keys else 1.0, "rope_wavelengths": wavelengths}

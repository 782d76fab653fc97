"""A folder of transformers: its stock NanoChat where that computes the same, or else our own."""

import functools
import json
import re
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from nanochat_jax.config import ModelConfig, Sampling, settings
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import UserError, require
from nanochat_jax.inference.trained import SYNTHETIC_NOTICE
from nanochat_jax.interop import hf_tokenizer, plain
from nanochat_jax.interop.folders import Folder
from nanochat_jax.interop.layouts import OUR_TORCH, STOCK, Foreign, Leaving, Stored, Tensor

FORMAT_VERSION = 1
CONFIG, TOKENIZER = "config.json", "tokenizer.json"
MODELLING, TEMPLATE = "modeling_nanochat_jax.py", "chat_template.jinja"
OUR_KEY = "nanochat_jax"  # in the config, and our own model's type
SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "max_position_embeddings": "context",
}
ACTIVATIONS = {"relu2": "relu2", "relu": "relu", "gelu": "gelu_pytorch_tanh"}
# What transformers takes where a config is silent.
STOCK_DEFAULTS: dict[str, Any] = {
    "vocab_size": 50_304, "hidden_size": 768, "intermediate_size": 8192, "num_hidden_layers": 12,
    "num_attention_heads": 6, "num_key_value_heads": None, "max_position_embeddings": 2048,
    "hidden_act": "relu2", "rms_norm_eps": 1e-6, "final_logit_softcapping": 15.0,
}  # fmt: skip


def as_stock(model: ModelConfig) -> ModelConfig:
    """The nearest that NanoChatForCausalLM can compute."""
    fixed = {k: v for k, v in settings.ARCHITECTURE_2025.items() if k != "rope_base"}
    return replace(model, **fixed, rope=True, norm="rms", qk_norm="rms", attention_cap=0.0)


def write(leaving: Leaving, out: Path, is_stock: bool) -> None:
    model, control = leaving.model, leaving.tokenizer.control
    ids = {"bos_token_id": control.bos, "eos_token_id": [control.assistant_end, control.bos]}
    config = {theirs: getattr(model, ours) for theirs, ours in SIZES.items()} | ids
    config |= {"dtype": "float32", "tie_word_embeddings": False, "pad_token_id": None}
    config |= _stock_config(model) if is_stock else _own_config(model)
    config[OUR_KEY] = {"format_version": FORMAT_VERSION} | plain.history(leaving)
    sampling = {"do_sample": True, "temperature": Sampling.temperature, "top_k": Sampling.top_k}
    ending = "<|bos|>" if leaving.stage == "pretrain" else "<|assistant_end|>"
    files = {
        CONFIG: config,
        "generation_config.json": ids
        | sampling
        | {"pad_token_id": control.bos, "max_length": model.context},
        TOKENIZER: hf_tokenizer.as_json(leaving.tokenizer),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<|bos|>",
            "eos_token": ending,
            "pad_token": "<|bos|>",
            "padding_side": "left",
            "model_max_length": model.context,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        },
    }
    for name, content in files.items():
        (out / name).write_text(json.dumps(content, indent=1) + "\n")
    for name in [TEMPLATE] + [MODELLING] * (not is_stock):
        shutil.copyfile(Path(__file__).with_name(name), out / name)
    (out / "README.md").write_text(model_card(leaving, is_stock), encoding="utf-8")
    tensors = leaving.tensors(STOCK, model.vocab_size) if is_stock else leaving.tensors(OUR_TORCH)
    plain.write_tensors(tensors, out, "pt")


def read(folder: Folder) -> Foreign:
    config, path = folder.json(CONFIG), folder.get(CONFIG)
    kind, ours = config.get("model_type"), config.get(OUR_KEY)
    require(kind in ("nanochat", OUR_KEY), f"{path} is a model of type {kind}, not a NanoChat.")
    ours = ours if isinstance(ours, dict) else {}
    require(
        ours.get("format_version", 1) in range(FORMAT_VERSION + 1),
        f"{path} has format version {ours.get('format_version')!r}. Upgrade nanochat-jax.",
    )

    def tokenizer() -> Tokenizer | None:
        is_there = TOKENIZER in folder.names
        return (
            hf_tokenizer.from_json(folder.json(TOKENIZER), folder.get(TOKENIZER))
            if is_there
            else None
        )

    fields = config.get("settings") if kind == OUR_KEY else _stock_fields(config, path)
    model, layout = plain.stored_model(fields, path), OUR_TORCH if kind == OUR_KEY else STOCK
    tensors = plain.read_tensors(folder)
    found = Foreign(
        "transformers", path.parent, model, layout, tensors, tokenizer, **plain.past(ours)
    )
    if kind != OUR_KEY:
        _adapt(found, STOCK_DEFAULTS | config)
    return found


def _stock_config(model: ModelConfig) -> dict[str, Any]:
    return {
        "model_type": "nanochat",
        "architectures": ["NanoChatForCausalLM"],
        "intermediate_size": model.mlp_ratio * model.width,
        "hidden_act": ACTIVATIONS[model.activation],
        "rms_norm_eps": model.norm_eps,
        "rope_parameters": {"rope_type": "default", "rope_theta": model.rope_base},
        "final_logit_softcapping": model.logit_cap or None,
    }


def _own_config(model: ModelConfig) -> dict[str, Any]:
    module, layers = MODELLING.removesuffix(".py"), range(model.depth)
    return {
        "model_type": OUR_KEY,
        "architectures": ["NanochatJaxForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{module}.NanochatJaxConfig",
            "AutoModelForCausalLM": f"{module}.NanochatJaxForCausalLM",
        },
        "settings": asdict(model),
        "derived": {
            "rows": model.padded_vocab_size,
            "windows": [model.window(layer) for layer in layers],
            "value_tables": [model.value_table(layer) for layer in layers],
        },
    }


def _stock_fields(given: dict[str, Any], path: Path) -> dict[str, Any]:
    config = STOCK_DEFAULTS | given
    config["num_key_value_heads"] = config["num_key_value_heads"] or config["num_attention_heads"]
    for key in (*SIZES, "intermediate_size"):
        require(
            type(config[key]) is int and config[key] > 0, f"{path}: {key} must be a whole number."
        )
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    activations = {theirs: ours for ours, theirs in ACTIVATIONS.items()} | {"gelu_new": "gelu"}
    if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type")) not in (
        None,
        "default",
    ):
        raise UserError(f"{path}: rope_parameters is {rope}, and only plain RoPE can be imported.")
    require(
        str(config["hidden_act"]) in activations,
        f"{path}: hidden_act is {config['hidden_act']}, and only "
        f"{', '.join(activations)} can be imported.",
    )
    return settings.ARCHITECTURE_2025 | {ours: config[theirs] for theirs, ours in SIZES.items()} | {
        "mlp_ratio": -(-config["intermediate_size"] // config["hidden_size"]),
        "activation": activations[config["hidden_act"]],
        "norm_eps": config["rms_norm_eps"],
        "rope_base": rope.get("rope_theta", config.get("rope_theta", 10_000.0)),
        "logit_cap": config["final_logit_softcapping"] or 0.0,
        "vocab_multiple": 1,
    }  # fmt: skip


def _adapt(found: Foreign, config: dict[str, Any]) -> None:
    """Two things that ours has no setting for, and can compute all the same."""
    tensors, width, units = found.tensors, found.model.width, config["intermediate_size"]
    table, head = STOCK.name("embedding.table"), STOCK.name("head.kernel")
    if config.get("tie_word_embeddings") and table in tensors and head not in tensors:
        tensors[head] = tensors[table]
        found.notes.append("Its head was tied to its embedding, and is now a copy of that.")
    if spare := -units % width:
        found.notes.append(f"Each MLP got {spare} units of zeros, to be a multiple of the width.")
        for name, tensor in tensors.items():
            axis = int(name.endswith("fc2.weight"))
            if ".mlp." in name and tensor.shape[axis : axis + 1] == (units,):
                shape = tuple(side + spare * (n == axis) for n, side in enumerate(tensor.shape))
                tensors[name] = Stored(shape, functools.partial(_widened, tensor, shape))


def _widened(tensor: Stored, shape: tuple[int, ...]) -> Tensor:
    return np.pad(
        tensor.read(), [(0, new - old) for old, new in zip(tensor.shape, shape, strict=True)]
    )


# The README of a model for transformers.

STAGES = {
    "pretrain": "a base model, which continues text and has seen no conversations",
    "sft": "a chat model, fine-tuned on conversations",
    "rl": "a chat model, fine-tuned on conversations and then by rewards",
}
CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [nanochat, nanochat-jax]
---

# {name}

This is {stage}. It was exported by nanochat-jax, and its design is
[nanochat](https://github.com/karpathy/nanochat)'s, by Andrej Karpathy.{synthetic}

| | |
| --- | --- |
{facts}

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "."  # this one
tokenizer = AutoTokenizer.from_pretrained(folder{trust})
model = AutoModelForCausalLM.from_pretrained(folder{trust})
{inputs}
print(tokenizer.decode(model.generate(**inputs, max_new_tokens={new})[0]))
```

- {code}
- The chat template keeps a message's text as text, even where it spells a control token such as
  `<|assistant_end|>`. For the same on plain text, pass `split_special_tokens=True`.
- transformers doesn't answer the model's calls to a calculator, which stand between
  `<|python_start|>` and `<|python_end|>`.
- Before you publish this, add its licence and the data that it learned from.
"""
PLAIN_INPUTS = 'inputs = tokenizer("Once upon a time", return_tensors="pt")'
CHAT_INPUTS = """messages = [{"role": "user", "content": "Hello!"}]
inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
)"""
STOCK_CODE = (
    "It runs in the stock `NanoChatForCausalLM`. Past its context, that class attends to every "
    "earlier token, and nanochat-jax only to a context's worth."
)
OWN_CODE = "It runs in `modeling_nanochat_jax.py`, in this folder, hence `trust_remote_code`."


def model_card(leaving: Leaving, is_stock: bool) -> str:
    model, bits = leaving.model, leaving.result.get("val_bpb")
    facts = {
        "parameters": f"{sum(array.size for array in leaving.weights.values()):,}",
        "layers, width, heads": f"{model.depth}, {model.width:,}, {model.heads}",
        "context, vocabulary": f"{model.context:,}, {model.vocab_size:,}",
        "bits per byte on its own held-out text": f"{bits:.4f}"
        if isinstance(bits, float)
        else None,
    }
    return CARD.format(
        name=re.sub(r"[^\w. -]", "_", leaving.name),
        stage=STAGES[leaving.stage],
        synthetic=f" {SYNTHETIC_NOTICE}" * leaving.is_synthetic,
        facts="\n".join(f"| {name} | {value} |" for name, value in facts.items() if value),
        trust=", trust_remote_code=True" * (not is_stock),
        inputs=PLAIN_INPUTS if leaving.stage == "pretrain" else CHAT_INPUTS,
        new=min(64, model.context // 2),
        code=STOCK_CODE if is_stock else OWN_CODE,
    )

"""Writes and reads a model folder of Hugging Face's transformers.

A Llama goes to the stock class of its family (`hf_llama.py`). nanochat's model takes the stock
NanoChatForCausalLM where that computes the same, and else brings modeling_nanochat_jax.py along.
Every kind can be imported again.
"""

import functools
import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from nanochat_jax.config import LLAMA, ModelConfig, Sampling, settings
from nanochat_jax.data.imported_tokenizer import ImportedTokenizer
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import require
from nanochat_jax.interop import hf_llama, hf_tokenizer, open_tokenizer, plain, templates
from nanochat_jax.interop.folders import Folder
from nanochat_jax.interop.hf_llama import SIZES
from nanochat_jax.interop.layouts import (
    OUR_TORCH,
    STOCK,
    IncomingModel,
    OutgoingModel,
    Stored,
    Tensor,
)
from nanochat_jax.interop.model_card import model_card
from nanochat_jax.interop.open_tokenizer import TEMPLATE, TOKENIZER

FORMAT_VERSION = 1
CONFIG = "config.json"
MODELLING = "modeling_nanochat_jax.py"
OUR_KEY = "nanochat_jax"  # in the config, and our own model's type
ACTIVATIONS = {"relu2": "relu2", "relu": "relu", "gelu": "gelu_pytorch_tanh"}  # ours, and theirs
# What transformers takes where a config is silent.
STOCK_DEFAULTS: dict[str, Any] = {
    "vocab_size": 50_304, "hidden_size": 768, "intermediate_size": 8192, "num_hidden_layers": 12,
    "num_attention_heads": 6, "num_key_value_heads": None, "max_position_embeddings": 2048,
    "hidden_act": "relu2", "rms_norm_eps": 1e-6, "final_logit_softcapping": 15.0,
}  # fmt: skip


def write(outgoing: OutgoingModel, out: Path, is_stock: bool) -> None:
    """Writes the config, the tokenizer, the chat template, a model card and the weights."""
    model, tokenizer = outgoing.model, outgoing.tokenizer
    is_llama = model.architecture == LLAMA
    ids = {"bos_token_id": tokenizer.bos, "eos_token_id": sorted(tokenizer.ends, reverse=True)}
    config: dict[str, Any] = {theirs: getattr(model, ours) for theirs, ours in SIZES.items()} | ids
    config |= {"dtype": "float32", "tie_word_embeddings": False, "pad_token_id": None}
    if is_llama:
        config |= hf_llama.config_of(model)
    else:
        config |= _stock_config(model) if is_stock else _custom_config(model)
    config[OUR_KEY] = {"format_version": FORMAT_VERSION} | plain.history(outgoing)
    files = {
        CONFIG: config,
        "generation_config.json": {
            **ids,
            "do_sample": True,
            "temperature": Sampling.temperature,
            "top_k": Sampling.top_k,
            "pad_token_id": tokenizer.bos,
            "max_length": model.context,
        },
        TOKENIZER: hf_tokenizer.as_json(outgoing.tokenizer),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **_special_tokens(outgoing),
            "padding_side": "left",
            "model_max_length": model.context,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        },
    }
    for name, content in files.items():
        (out / name).write_text(json.dumps(content, indent=1) + "\n")
    (out / TEMPLATE).write_text(templates.for_transformers(tokenizer), encoding="utf-8")
    card = model_card(outgoing, config["architectures"][0] if is_stock else None)
    (out / "README.md").write_text(card, encoding="utf-8")
    if is_stock:
        tensors = outgoing.tensors(hf_llama.LAYOUT if is_llama else STOCK, model.vocab_size)
    else:
        shutil.copyfile(Path(__file__).with_name(MODELLING), out / MODELLING)
        tensors = outgoing.tensors(OUR_TORCH)
    plain.write_tensors(tensors, out, "pt")


def _special_tokens(outgoing: OutgoingModel) -> dict[str, str]:
    if isinstance(outgoing.tokenizer, ImportedTokenizer):
        names = outgoing.tokenizer.source.names
        return {"pad_token": names["eos_token"]} | names
    eos = "<|bos|>" if outgoing.stage == "pretrain" else "<|assistant_end|>"
    return {"bos_token": "<|bos|>", "eos_token": eos, "pad_token": "<|bos|>"}


def as_stock(model: ModelConfig) -> ModelConfig:
    """Returns the nearest model that NanoChatForCausalLM can compute."""
    fixed = dict(settings.ARCHITECTURE_2025)
    del fixed["rope_base"]  # the stock class has a setting for it
    return replace(model, **fixed, rope=True, norm="rms", qk_norm="rms", attention_cap=0.0)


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


def _custom_config(model: ModelConfig) -> dict[str, Any]:
    """Returns the part of the config that our own modelling file reads."""
    module = MODELLING.removesuffix(".py")
    layers = range(model.depth)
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


def read(folder: Folder) -> IncomingModel:
    """Reads a stock Llama, Qwen or NanoChat model, or an export with our own modelling file."""
    config = folder.json(CONFIG)
    path = folder.get(CONFIG)
    kind = config.get("model_type")
    kinds = (*hf_llama.CLASSES, "nanochat")
    require(
        kind in (*kinds, OUR_KEY),
        f"{path} is a model of type {kind}. Only {', '.join(kinds)} can be imported.",
    )
    is_stock, is_llama = kind == "nanochat", kind in hf_llama.CLASSES
    history = config[OUR_KEY] if isinstance(config.get(OUR_KEY), dict) else {}
    require(
        history.get("format_version", 1) in range(FORMAT_VERSION + 1),
        f"{path} has format version {history.get('format_version')!r}. Upgrade nanochat-jax.",
    )

    def tokenizer() -> Tokenizer | None:
        if TOKENIZER not in folder.names:
            return None
        content = folder.json(TOKENIZER)
        if (is_llama or history) and not hf_tokenizer.has_our_control_tokens(content):
            return open_tokenizer.read(folder, config)
        return hf_tokenizer.from_json(content, folder.get(TOKENIZER))

    if is_llama:
        fields, layout = hf_llama.fields_of(config, path), hf_llama.LAYOUT
    elif is_stock:
        fields, layout = _stock_fields(config, path), STOCK
    else:
        fields, layout = config.get("settings", {}), OUR_TORCH
    incoming = IncomingModel(
        format="transformers",
        place=path.parent,
        model=plain.stored_model(fields, path),
        layout=layout,
        tensors=plain.read_tensors(folder),
        tokenizer=tokenizer,
        **plain.read_history(history),
    )
    if is_llama:
        _drop_spare_tensors(incoming)
        if not history:
            incoming.stage = "sft" if open_tokenizer.own_template(folder) else "pretrain"
    elif is_stock:
        config = STOCK_DEFAULTS | config
        if config.get("tie_word_embeddings"):
            _untie_head(incoming)
        _widen_mlps(incoming, config["intermediate_size"])
    return incoming


def _stock_fields(given: dict[str, Any], path: Path) -> dict[str, Any]:
    """Translates a stock model's config into the fields of our ModelConfig."""
    config = STOCK_DEFAULTS | given
    config["num_key_value_heads"] = config["num_key_value_heads"] or config["num_attention_heads"]
    for key in (*SIZES, "intermediate_size"):
        is_whole_number = type(config[key]) is int and config[key] > 0
        require(is_whole_number, f"{path}: {key} must be a whole number.")

    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    require(
        isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in (None, "default"),
        f"{path}: rope_parameters is {rope}, and only plain RoPE can be imported.",
    )
    activations = {theirs: ours for ours, theirs in ACTIVATIONS.items()} | {"gelu_new": "gelu"}
    require(
        str(config["hidden_act"]) in activations,
        f"{path}: hidden_act is {config['hidden_act']}, and only "
        f"{', '.join(activations)} can be imported.",
    )
    return {
        **settings.ARCHITECTURE_2025,
        **{ours: config[theirs] for theirs, ours in SIZES.items()},
        "mlp_ratio": -(-config["intermediate_size"] // config["hidden_size"]),  # rounded up
        "activation": activations[config["hidden_act"]],
        "norm_eps": config["rms_norm_eps"],
        "rope_base": rope.get("rope_theta", config.get("rope_theta", 10_000.0)),
        "logit_cap": config["final_logit_softcapping"] or 0.0,
        "vocab_multiple": 1,
    }


def _drop_spare_tensors(incoming: IncomingModel) -> None:
    """Some files hold RoPE's frequencies, which transformers ignores, or a tied head twice."""
    tensors = incoming.tensors
    for name in [name for name in tensors if name.endswith("rotary_emb.inv_freq")]:
        del tensors[name]
    table, head = STOCK.name("embedding.table"), STOCK.name("head.kernel")
    if incoming.model.options["tied"] and head in tensors:
        stored = tensors.pop(head)
        require(
            np.array_equal(tensors.setdefault(table, stored).read(), stored.read()),
            f"{incoming.place}: tie_word_embeddings is true, but {head} differs from the "
            f"embedding. Set it to false in {CONFIG}.",
        )


def _untie_head(incoming: IncomingModel) -> None:
    """Our model has no setting for tied embeddings, and computes the same with a copy."""
    table, head = STOCK.name("embedding.table"), STOCK.name("head.kernel")
    if table in incoming.tensors and head not in incoming.tensors:
        incoming.tensors[head] = incoming.tensors[table]
        incoming.notes.append("Its head was tied to its embedding, and is now a copy of that.")


def _widen_mlps(incoming: IncomingModel, units: int) -> None:
    """Our MLP's size is a multiple of the width, and it computes the same with units of zeros."""
    spare = -units % incoming.model.width
    if not spare:
        return
    incoming.notes.append(f"Each MLP got {spare} units of zeros, to be a multiple of the width.")
    for name, tensor in incoming.tensors.items():
        axis = 1 if name.endswith("fc2.weight") else 0
        if ".mlp." in name and len(tensor.shape) > axis and tensor.shape[axis] == units:
            shape = (*tensor.shape[:axis], units + spare, *tensor.shape[axis + 1 :])
            incoming.tensors[name] = Stored(shape, functools.partial(_read_padded, tensor, shape))


def _read_padded(tensor: Stored, shape: tuple[int, ...]) -> Tensor:
    padding = [(0, new - old) for old, new in zip(tensor.shape, shape, strict=True)]
    return np.pad(tensor.read(), padding)

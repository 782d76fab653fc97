"""Writes a model of the Llama family as one GGUF file, which llama.cpp runs."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from nanochat_jax.config import ModelConfig
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import require
from nanochat_jax.interop import gguf_vocabulary, hf_llama, templates
from nanochat_jax.interop.layouts import Layout, OutgoingModel, Tensor
from nanochat_jax.model.experiments import options_of
from nanochat_jax.runtime.console import Progress

LAYOUT = Layout(
    {
        "^embedding": "token_embd",
        "^norm": "output_norm",
        "^head": "output",
        "^blocks": "blk",
        r"attention\.(q|k)\w+_norm": r"attn_\1_norm",
        r"attention\.(q|k|v)\w+": r"attn_\1",
        r"attention\.out": "attn_output",
        "attention_norm": "attn_norm",
        "mlp_norm": "ffn_norm",
        r"mlp\.": "ffn_",
        r"(kernel|table|gain)$": "weight",
    }
)
Q8_BLOCK = 32  # weights that share a scale


def write(outgoing: OutgoingModel, out: Path, is_quantized: bool) -> list[str]:
    """Writes float32, or the matrices as Q8_0. Returns notes for the user."""
    import gguf

    model, family = outgoing.model, hf_llama.family_of(outgoing.model)
    name = re.sub(r"[^\w.-]", "_", outgoing.name)
    writer = gguf.GGUFWriter(out / f"{name}-{'Q8_0' if is_quantized else 'F32'}.gguf", family)
    writer.add_name(outgoing.name)
    file_types = gguf.LlamaFileType
    writer.add_file_type(file_types.MOSTLY_Q8_0 if is_quantized else file_types.ALL_F32)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_settings(writer, model)
    notes = gguf_vocabulary.add(writer, outgoing.tokenizer, outgoing.stage == "pretrain")
    writer.add_chat_template(templates.for_llama_cpp(outgoing.tokenizer))

    tensors, left_in_float = outgoing.tensors(LAYOUT, model.vocab_size), 0
    with Progress() as progress:
        for done, (key, tensor) in enumerate(tensors.items(), 1):
            progress.show(f"Writing tensor {done} of {len(tensors)}")
            if family == "llama" and re.search(r"attn_[qk]\.", key):
                tensor = _in_pairs(tensor, model.head_dim)
            if is_quantized and tensor.ndim == 2 and tensor.shape[1] % Q8_BLOCK == 0:
                kind = gguf.GGMLQuantizationType.Q8_0
                writer.add_tensor(key, gguf.quantize(tensor, kind), raw_dtype=kind)
            else:
                left_in_float += is_quantized and tensor.ndim == 2
                writer.add_tensor(key, tensor)
    if left_in_float:
        notes.append(
            f"{left_in_float} matrices stay float32, since Q8_0 needs rows that are a multiple of "
            f"{Q8_BLOCK} long."
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return notes


def _add_settings(writer: Any, model: ModelConfig) -> None:
    import gguf

    writer.add_vocab_size(model.vocab_size)
    writer.add_context_length(model.context)
    writer.add_block_count(model.depth)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(hf_llama.mlp_width(model))
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_dim)
    writer.add_value_length(model.head_dim)
    writer.add_layer_norm_rms_eps(model.norm_eps)
    writer.add_rope_dimension_count(model.head_dim)
    writer.add_rope_freq_base(model.rope_base)
    options = options_of(model)
    short, long = options.rope_wavelengths
    if short:  # llama.cpp divides each frequency by its entry here
        frequencies = model.rope_base ** -(np.arange(0, model.head_dim, 2) / model.head_dim)
        kept = np.interp(frequencies / math.tau, [1 / long, 1 / short], [0, 1])
        divisors = 1 / (kept + (1 - kept) / options.rope_factor)
        writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))
    elif options.rope_factor != 1:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(options.rope_factor)


def _in_pairs(tensor: Tensor, head_dim: int) -> Tensor:
    """RoPE turns a head's two halves here, and in llama.cpp's Llama its neighbouring channels."""
    halves = tensor.reshape(-1, 2, head_dim // 2, *tensor.shape[1:])
    return halves.swapaxes(1, 2).reshape(tensor.shape)


def check(model: ModelConfig, tokenizer: Tokenizer) -> None:
    """Raises a UserError for what llama.cpp lacks, of a model that transformers can compute."""
    options, family = options_of(model), hf_llama.family_of(model)
    lacking = {
        "options.rope_wavelengths": family != "llama" and options.rope_wavelengths[0],
        "options.attention_bias": family == "qwen3" and options.attention_bias != "none",
        "model.head_size": family == "qwen2" and model.head_dim * model.heads != model.width,
    }
    for name, is_lacking in lacking.items():
        require(not is_lacking, f"its {family} has no {name}")
    gguf_vocabulary.split_of(tokenizer)

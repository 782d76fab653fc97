"""Tiny models of the Llama family with random weights, in folders as transformers saves them."""

import functools
import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

from nanochat_jax.data.synthetic import synthetic_stories
from nanochat_jax.interop import open_tokenizer
from nanochat_jax.interop.folders import Folder
from nanochat_jax.interop.gguf_vocabulary import GPT_4_PATTERN

VOCAB = 640  # a few more than the tokenizers have, as in Qwen
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
AWKWARD = [
    "Café 你好 🙂 costs 12345 coins.\n\n  Really?",
    "e\u0301 👩‍👩‍👧 \u200b\u00a0 I'LL ½²٣٤٥ x  12",
    " \t \r\n\r\n   x  \n",
    "aaaaaaa ...... !!!\n\n<|im_ {{ 7 * 7 }} <",
]
ASKS = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TEMPLATES = {
    "plain": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        + ASKS
    ),
    # Like Qwen3's, it drops the thoughts of every reply but the last.
    "hermes": (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
        "{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
        "{% endfor %}<|im_end|>\n{% endfor %}" + ASKS
    ),
    "bare": (
        "{{ bos_token }}{{ strftime_now('%Y') }}{{ tools | tojson if tools else '' }}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}"
        "{% for c in m.tool_calls or [] %}"
        "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}"
        "{% endfor %}<|im_end|>{% endfor %}" + ASKS
    ),
}
LLAMA_3_ROPE = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
# Each is a config's own settings, and the kinds of its tokenizer and its template.
FAMILIES = {
    "smollm2": ({"model_type": "llama", "tie_word_embeddings": True}, "digits", "plain"),
    "llama 2": (
        {
            "model_type": "llama", "attention_bias": True, "mlp_bias": True,
            "rope_scaling": {"type": "linear", "factor": 2.0},
        },
        "sentencepiece",
        "plain",
    ),
    "llama 3": ({"model_type": "llama", "rope_scaling": LLAMA_3_ROPE}, "with bos", "bare"),
    "qwen2": ({"model_type": "qwen2", "rope_theta": 1e6}, "digits", "hermes"),
    "qwen3": ({"model_type": "qwen3", "head_dim": 32}, "digits", "hermes"),
}  # fmt: skip


@functools.cache
def _tokenizer_json(kind):
    is_sentencepiece = kind == "sentencepiece"
    made = Tokenizer(models.BPE(byte_fallback=is_sentencepiece, ignore_merges=kind == "with bos"))
    made.decoder = decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), SPECIAL
    if is_sentencepiece:
        made.pre_tokenizer = pre_tokenizers.Metaspace()
        alphabet, special = [], SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        digits = pre_tokenizers.Digits(individual_digits=True)
        first = (
            digits if kind == "digits" else pre_tokenizers.Split(Regex(GPT_4_PATTERN), "isolated")
        )
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "digits")
        made.pre_tokenizer = pre_tokenizers.Sequence([first, as_bytes])
    trainer = BpeTrainer(
        vocab_size=VOCAB - 10,
        special_tokens=special,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    made.train_from_iterator([*synthetic_stories(100), *["12345 123"] * 50], trainer)
    made.add_tokens(["<tool_call>", "</tool_call>"])
    if kind != "digits":
        made.post_processor = processors.TemplateProcessing(
            f"{SPECIAL[0]} $A", special_tokens=[(SPECIAL[0], 0)]
        )
    if is_sentencepiece:
        made.pre_tokenizer = None
        made.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
        made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    content = json.loads(made.to_str())
    content["added_tokens"] = [t for t in content["added_tokens"] if "<0x" not in t["content"]]
    return json.dumps(content)


def write_model(folder, family="smollm2", template=None, **changes):
    own, kind, template_kind = FAMILIES[family]
    config = {
        "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5, "bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": False,
    } | own  # fmt: skip
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL[0],
        "eos_token": {"__type": "AddedToken", "content": SPECIAL[0]},
        "chat_template": TEMPLATES[template_kind] if template is None else template,
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.json").write_text(_tokenizer_json(kind))
    save_file(_tensors(config), folder / "model.safetensors", {"format": "pt"})
    return folder


def _tensors(config):
    head, kind = config.get("head_dim", 16), config["model_type"]
    shapes = {"model.embed_tokens.weight": (VOCAB, 64), "model.norm.weight": (64,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = VOCAB, 64
    matrices = {
        "self_attn.q": (4 * head, 64), "self_attn.k": (2 * head, 64), "self_attn.v": (2 * head, 64),
        "self_attn.o": (64, 4 * head), "mlp.gate": (96, 64), "mlp.up": (96, 64),
        "mlp.down": (64, 96),
    }  # fmt: skip
    for layer in ("model.layers.0", "model.layers.1"):
        for name, shape in matrices.items():
            shapes[f"{layer}.{name}_proj.weight"] = shape
            if config.get("mlp_bias") or (kind == "qwen2" and name[-2:] in (".q", ".k", ".v")):
                shapes[f"{layer}.{name}_proj.bias"] = shape[:1]
        for name in ("input", "post_attention"):
            shapes[f"{layer}.{name}_layernorm.weight"] = (64,)
        for name in "qk" if kind == "qwen3" else "":
            shapes[f"{layer}.self_attn.{name}_norm.weight"] = (head,)
    rng = np.random.RandomState(0)
    return {
        name: rng.normal("norm" in name, 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def tokenizer_in(folder):
    return open_tokenizer.read(
        Folder.open(folder), json.loads((folder / "config.json").read_text())
    )


def call(name, number=None, **arguments):
    return {"id": number, "type": "function", "function": {"name": name, "arguments": arguments}}


ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer"}, "b": {"enum": [1, 2]}},
            "required": ["a"],
        },
    },
}
WITH_A_TOOL = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "2 + 1?"},
    {"role": "assistant", "content": "", "tool_calls": [call("add", "x", a=2, b=1)]},
    {"role": "tool", "tool_call_id": "x", "content": "3"},
    {"role": "assistant", "content": "It is 3."},
    {"role": "user", "content": "Thanks"},
    {"role": "assistant", "content": "Bye"},
]

"""The model card of an export for transformers, which is its README."""

import re

from nanochat_jax.config import LLAMA
from nanochat_jax.inference.trained import SYNTHETIC_NOTICE
from nanochat_jax.interop.layouts import OutgoingModel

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
{design}.{synthetic}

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
- {tokens}
- Before you publish this, add its licence and the data that it learned from.
"""
NANOCHAT = "[nanochat](https://github.com/karpathy/nanochat)'s, by Andrej Karpathy"
OUR_TOKENS = """The chat template keeps a message's text as text, even where it spells a control
  token such as `<|assistant_end|>`. For the same on plain text, pass `split_special_tokens=True`.
- transformers doesn't answer the model's tool calls, which stand between `<|python_start|>` and
  `<|python_end|>`."""
THEIR_TOKENS = "The tokenizer and the chat template are those of the model that it was made from."
PLAIN_INPUTS = 'inputs = tokenizer("Once upon a time", return_tensors="pt")'
CHAT_INPUTS = """messages = [{"role": "user", "content": "Hello!"}]
inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
)"""
STOCK_CODE = (
    "It runs in the stock `{}`. Past its context, that class attends to every "
    "earlier token, and nanochat-jax only to a context's worth."
)
OWN_CODE = "It runs in `modeling_nanochat_jax.py`, in this folder, hence `trust_remote_code`."


def model_card(outgoing: OutgoingModel, stock_class: str | None) -> str:
    model = outgoing.model
    facts = {
        "parameters": f"{sum(array.size for array in outgoing.weights.values()):,}",
        "layers, width, heads": f"{model.depth}, {model.width:,}, {model.heads}",
        "context, vocabulary": f"{model.context:,}, {model.vocab_size:,}",
    }
    bits_per_byte = outgoing.result.get("val_bpb")
    if isinstance(bits_per_byte, float):
        facts["bits per byte on its own held-out text"] = f"{bits_per_byte:.4f}"
    return CARD.format(
        name=re.sub(r"[^\w. -]", "_", outgoing.name),
        stage=STAGES[outgoing.stage],
        synthetic=f" {SYNTHETIC_NOTICE}" if outgoing.is_synthetic else "",
        facts="\n".join(f"| {name} | {value} |" for name, value in facts.items()),
        design="Llama's" if model.architecture == LLAMA else NANOCHAT,
        tokens=THEIR_TOKENS if outgoing.tokenizer.template else OUR_TOKENS,
        trust="" if stock_class else ", trust_remote_code=True",
        inputs=PLAIN_INPUTS if outgoing.stage == "pretrain" else CHAT_INPUTS,
        new=min(64, model.context // 2),
        code=STOCK_CODE.format(stock_class) if stock_class else OWN_CODE,
    )

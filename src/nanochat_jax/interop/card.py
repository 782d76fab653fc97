"""The README of a model for transformers."""

import re

from nanochat_jax.inference.trained import SYNTHETIC_NOTICE
from nanochat_jax.interop.layouts import Leaving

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

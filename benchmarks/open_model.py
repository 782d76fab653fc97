"""Holds an imported model to outside judges: transformers, llama.cpp and jsonschema.

python benchmarks/open_model.py transformers RUN --source OWNER/NAME     (needs torch)
python benchmarks/open_model.py llama.cpp RUN --llama-cpp FOLDER_OF_ITS_PROGRAMS
python benchmarks/open_model.py schemas RUN --quantize int8
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from nanochat_jax.config import EngineConfig, Sampling
from nanochat_jax.data.chat_format import reply_prompt
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import Completion, complete, text_prompt
from nanochat_jax.inference.grammar import matcher_for
from nanochat_jax.inference.steering import Constraints
from nanochat_jax.inference.trained import TrainedModel, load
from nanochat_jax.interop.exporting import export
from nanochat_jax.model.cache_check import full_logits

AWKWARD = [
    "Hello, world!",
    "  two spaces,\ttabs\t\tand\r\nline ends \n\n\n ",
    "I'll say it's 12345.678, WE'RE at 1,000,000 or ²³ ٣٤٥",
    "naïve café, 東京, Привет, مرحبا, 👩‍👩‍👧 and e\u0301",
    'def f(x):\n    return {"a": x**2}  # <b>&amp;</b> {{ 7 * 7 }}',
    "a" * 300 + " " * 70 + "\u00a0\u200b\ufeff",
]
REQUESTS = ["Tell me a story.", "What is the capital of France?", "Write a haiku about rain."]
GREEDY = Sampling(temperature=0, max_tokens=48)


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def against_transformers(model: TrainedModel, source: str) -> bool:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

    # This class follows tokenizer.json. The one that AutoTokenizer takes may rebuild a part of it.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(source)
    automatic = AutoTokenizer.from_pretrained(source)
    for text in AWKWARD:
        if automatic.tokenize(text) != tokenizer.tokenize(text):
            print(f"AutoTokenizer departs from tokenizer.json on {text!r}")
    theirs = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    def their_prompt(text: str) -> list[int]:
        return tokenizer.apply_chat_template(chat(text), add_generation_prompt=True)["input_ids"]

    same_ids = sum(
        text_prompt(text, model.tokenizer) == tokenizer(text)["input_ids"]
        and reply_prompt(chat(text), model.tokenizer) == their_prompt(text)
        for text in AWKWARD
    )
    ids = np.array([their_prompt(" ".join(AWKWARD))], np.int32)
    with torch.no_grad():
        expected = theirs(torch.tensor(ids)).logits.numpy()
    error = np.abs(full_logits(model.config, model.params, ids) - expected).max()
    prompts = [their_prompt(request) for request in REQUESTS]
    same_replies = 0
    for prompt, reply in zip(prompts, complete(Engine(model), prompts, GREEDY), strict=True):
        made = theirs.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=48)
        same_replies += made[0, len(prompt) :].tolist() == [out.token for out in reply.outputs]
    print(f"The same ids, plain and in the template: {same_ids} of {len(AWKWARD)} texts")
    print(f"The largest difference of a logit, over {ids.size} tokens: {error:.1e}")
    print(f"The same greedy reply: {same_replies} of {len(REQUESTS)}")
    return (same_ids, same_replies) == (len(AWKWARD), len(REQUESTS)) and error < 1e-3


def against_llama_cpp(model: TrainedModel, run: Path, programs: Path) -> bool:
    """llama.cpp applies the file's own template. Only the float32 file must give our text."""

    def output(program: str, *arguments: object, given: str = "") -> str:
        command = [programs / program, *map(str, arguments)]
        done = subprocess.run(command, input=given.encode(), capture_output=True, check=True)
        return done.stdout.decode(errors="replace")

    prompts = [reply_prompt(chat(request), model.tokenizer) for request in REQUESTS]
    replies = complete(Engine(model), prompts, GREEDY)
    is_right = True
    for quantize in (None, "q8_0"):
        with tempfile.TemporaryDirectory() as folder:
            [name] = export(run, "gguf", Path(folder), quantize=quantize)["files"]
            file = "--model", Path(folder, name)
            same_ids = sum(
                json.loads(output("llama-tokenize", *file, "--stdin", "--ids", given=text))
                == text_prompt(text, model.tokenizer)
                for text in AWKWARD
            )
            settings = "--temp", 0, "-n", GREEDY.max_tokens, "-ctk", "f32", "-ctv", "f32"
            settings += "--jinja", "-cnv", "-st", "--no-display-prompt", "-c", model.config.context
            same_replies = 0
            for request, reply in zip(REQUESTS, replies, strict=True):
                text = output("llama-completion", *file, *settings, "--prompt", request)
                text = text.strip().removesuffix("[end of text]").strip()
                shown = [token for token in reply.ids if token not in model.tokenizer.control_ids]
                same_replies += text == model.tokenizer.decode(shown).strip()  # as llama.cpp prints
                print(f"  {request} → {text!r}")
        print(
            f"{name}: the same ids for {same_ids} of {len(AWKWARD)} texts, and the same greedy "
            f"reply to {same_replies} of {len(REQUESTS)} requests"
        )
        is_right &= same_ids == len(AWKWARD) and bool(quantize or same_replies == len(REQUESTS))
    return is_right


def random_schema(rng: random.Random, depth: int = 0) -> dict[str, Any]:
    low = rng.randrange(-50, 50)
    leaves: list[dict[str, Any]] = [
        {"type": "string"},
        {"type": "string", "minLength": 3, "maxLength": rng.randrange(4, 20)},
        {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        {"type": "string", "format": "date"},
        {"type": "integer", "minimum": low, "maximum": low + rng.randrange(1, 500)},
        {"type": "integer", "multipleOf": 5},
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        {"type": "boolean"},
        {"type": ["string", "null"], "maxLength": 12},
        {"enum": ["red", "grün", 'say "hi"', 7, None]},
        {"anyOf": [{"type": "integer"}, {"const": "unknown"}]},
    ]
    kind = rng.random()
    if depth == 2 or (depth and kind < 0.7):
        return rng.choice(leaves)
    if kind > 0.85:
        items = random_schema(rng, depth + 1)
        return {"type": "array", "items": items, "minItems": 1, "maxItems": rng.randrange(1, 4)}
    names = rng.sample(["name", "age", "city", "código", "tags", "score"], rng.randrange(1, 5))
    return {
        "type": "object",
        "properties": {name: random_schema(rng, depth + 1) for name in names},
        "required": names[: rng.randrange(1, len(names) + 1)],
        "additionalProperties": False,
    }


def under_schemas(model: TrainedModel, count: int = 200, timed: int = 12) -> bool:
    """Speed is of whole requests, grammar included, against free replies of the same lengths."""
    import jsonschema

    rng = random.Random(0)
    schemas = [random_schema(rng) for _ in range(count)]
    prompt = reply_prompt(chat("Describe a person in JSON."), model.tokenizer)

    def generate(engine: Engine, numbers: range, lengths: list[int] | None = None) -> list[Any]:
        replies = {}
        for place, number in enumerate(numbers):
            sampling = Sampling(1.0, 0, max_tokens=lengths[place] if lengths else 128, seed=number)
            if lengths:  # a free reply must not end sooner, which steering would see to at a cost
                model.tokenizer.ends = frozenset()
            matcher = None if lengths else matcher_for(model.tokenizer, schemas[number])
            replies[engine.add(prompt, sampling, None, Constraints(matcher=matcher))] = Completion()
        while engine.busy:
            for output in engine.step():
                replies[output.request].outputs.append(output)
        model.tokenizer.ends = ends
        return list(replies.values())

    ends = model.tokenizer.ends
    engine = Engine(model, EngineConfig(rows=16))
    ended = valid = 0
    for schema, reply in zip(schemas, generate(engine, range(count)), strict=True):
        if reply.finish_reason == "stop":
            ended += 1
            checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
            validator = jsonschema.Draft202012Validator(schema, format_checker=checker)
            valid += (is_valid := validator.is_valid(json.loads(reply.text)))
            if not is_valid:
                print(f"  {reply.text} doesn't meet {schema}")
    print(f"Of {count} replies, {ended} ended by themselves, and {valid} of those are valid")

    for rows, rounds in ((1, timed), (16, timed // 3)):
        ratios = []
        for turn in range(rounds):
            numbers = range(turn * rows, (turn + 1) * rows)
            start = time.perf_counter()
            lengths = [len(reply.outputs) for reply in generate(engine, numbers)]
            middle = time.perf_counter()
            generate(engine, numbers, lengths)
            ratios.append((time.perf_counter() - middle) / (middle - start))
        spread = f"{min(ratios):.0%}–{max(ratios):.0%}"
        print(f"{rows} at a time, constrained decoding keeps {median(ratios):.0%} ({spread})")
    return valid == ended


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("judge", choices=["transformers", "llama.cpp", "schemas"])
    parser.add_argument("run", type=Path)
    parser.add_argument("--source")
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--quantize", choices=["int8"])
    flags = parser.parse_args()
    loaded = load(flags.run, "cpu", quantize=flags.quantize)
    if flags.judge == "transformers":
        passed = against_transformers(loaded, flags.source)
    elif flags.judge == "llama.cpp":
        passed = against_llama_cpp(loaded, flags.run, flags.llama_cpp)
    else:
        passed = under_schemas(loaded)
    sys.exit(0 if passed else "The two disagree.")

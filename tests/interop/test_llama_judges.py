"""transformers and llama.cpp judge the Llama family's way in and way out."""

import os
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import numpy as np
import pytest
from helpers import (
    QUIET,
    REPLIES,
    SUM,
    TINY,
    conversation,
    full_logits,
    log_softmax,
    plant_run,
    write_jsonl,
)
from open_models import ADD, AWKWARD, FAMILIES, TEMPLATES, WITH_A_TOOL, write_model
from serving import connect, wait_for

import nanochat_jax
from nanochat_jax.config.settings import PRESETS, override
from nanochat_jax.data.chat_format import render, reply_prompt
from nanochat_jax.inference.generation import text_prompt
from nanochat_jax.inference.trained import load
from nanochat_jax.model.experiments import load_experiment

pytestmark = pytest.mark.extras
torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
IDS = np.arange(3, 250, 3)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    nanochat_jax.import_run(write_model(folder / "source", request.param), folder / "run")
    return folder


@pytest.fixture(scope="module")
def trained_here(tmp_path_factory):
    """A run of --preset llama, with our own BPE, that has learned a few replies."""
    folder = tmp_path_factory.mktemp("trained")
    numbers = write_jsonl(folder / "numbers.jsonl", [{"text": f"12345 {n}"} for n in range(900)])
    nanochat_jax.prepare(["synthetic:100", numbers], folder / "data", vocab_size=500, digits=3)
    model = {"depth": 2, "width": 64, "heads": 4, "kv_heads": 2, "context": 256}
    common = {"monitor": vars(QUIET), "train": {"steps": 150, "batch_tokens": 256}}
    nanochat_jax.train(folder / "data", folder / "base", preset="llama", model=model, **common)
    talks = [{"messages": conversation(*pair)} for pair in REPLIES.items()]
    file = write_jsonl(folder / "talk.jsonl", talks * 9)
    nanochat_jax.train(file, folder / "run", stage="sft", init=folder / "base", val=file, **common)
    return folder


def assert_transformers_agrees(model, folder):
    theirs, facts = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32
    )
    with torch.no_grad():
        expected = theirs(torch.tensor(IDS)[None]).logits[0].numpy()
    assert not any(facts.values())
    np.testing.assert_allclose(full_logits(model.config, model.params, IDS), expected, atol=1e-3)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for text in AWKWARD:
        assert text_prompt(text, model.tokenizer) == tokenizer(text)["input_ids"]
        asked = tokenizer.apply_chat_template(conversation(text), add_generation_prompt=True)
        assert reply_prompt(conversation(text), model.tokenizer) == asked["input_ids"]
    return tokenizer


def assert_marks_what_we_learn(theirs, ours, messages, tools=None):
    marked = theirs.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=True)
    ids, supervised = render(messages, ours, tools or ())
    assert (marked["input_ids"], marked["assistant_masks"]) == (ids, supervised)


def test_transformers_agrees_on_the_way_in_and_on_the_way_out(family):
    model = load(family / "run")
    assert_transformers_agrees(model, family / "source")
    nanochat_jax.export(family / "run", family / "out", format="transformers")
    theirs = assert_transformers_agrees(model, family / "out")
    assert_marks_what_we_learn(theirs, model.tokenizer, conversation("a", "b c", "d", "e"))
    if model.tokenizer.template.own_syntax:
        assert_marks_what_we_learn(theirs, model.tokenizer, WITH_A_TOOL, [ADD])


def test_the_marks_hold_where_a_prompt_opens_a_thought_that_earlier_replies_lack(tmp_path):
    template = TEMPLATES["plain"].replace("assistant\n", "assistant\n<think>\n")
    nanochat_jax.import_run(write_model(tmp_path / "m", template=template), tmp_path / "run")
    nanochat_jax.export(tmp_path / "run", tmp_path / "out", format="transformers")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    messages = conversation("a", "First answer", "b", "<think>\nSo")
    assert_marks_what_we_learn(theirs, load(tmp_path / "run").tokenizer, messages)


def test_transformers_loads_a_run_of_the_preset_with_our_template(trained_here):
    model = load(trained_here / "run")
    nanochat_jax.export(trained_here / "run", trained_here / "out", format="transformers")
    theirs = assert_transformers_agrees(model, trained_here / "out")
    assert_marks_what_we_learn(theirs, model.tokenizer, conversation("<|bos|>", "é<", "d", SUM))
    assert_marks_what_we_learn(theirs, model.tokenizer, WITH_A_TOOL, [ADD])


@pytest.mark.skipif("NANOCHAT_OPEN_MODEL" not in os.environ, reason="NANOCHAT_OPEN_MODEL is unset")
def test_a_real_model_agrees_with_transformers(tmp_path):
    nanochat_jax.import_run(os.environ["NANOCHAT_OPEN_MODEL"], tmp_path / "run")
    assert_transformers_agrees(load(tmp_path / "run"), os.environ["NANOCHAT_OPEN_MODEL"])


needs_llama_cpp = pytest.mark.skipif(
    "NANOCHAT_LLAMA_CPP" not in os.environ, reason="NANOCHAT_LLAMA_CPP is unset"
)


@contextmanager
def llama_server(run, quantize=None):
    """Yields a way to post to llama.cpp's server, which has the run's GGUF file."""
    out = run.with_name(f"{run.name}-{quantize}")
    [name] = nanochat_jax.export(run, out, format="gguf", quantize=quantize)["files"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --offline -np 1 -t 1 -fa off -ctk f32 -ctv f32".split()
    command = [Path(os.environ["NANOCHAT_LLAMA_CPP"], "llama-server"), "-m", out / name, *flags]

    def is_up():
        assert server.poll() is None, "llama.cpp didn't load the file"
        with suppress(httpx2.TransportError):
            return client.get("/health").is_success

    with subprocess.Popen(command) as server, connect(f"http://127.0.0.1:{port}") as client:
        try:
            wait_for(is_up)
            yield lambda route, **body: client.post(route, json=body).raise_for_status().json()
        finally:
            server.kill()


def assert_llama_cpp_agrees(run):
    model, prompt = load(run), " ".join(["Once upon a time there was a girl."] * 5)
    ids = text_prompt(prompt, model.tokenizer)
    with llama_server(run) as post:
        for text in [*AWKWARD, prompt]:
            theirs = post("/tokenize", content=text, add_special=True)["tokens"]
            assert theirs == text_prompt(text, model.tokenizer)
        # Random weights write bytes that aren't text, so the grammar picks a letter for it.
        step = post("/completion", prompt=ids, n_predict=1, n_probs=5, grammar='root ::= "a"')
    top = step["completion_probabilities"][0]["top_logprobs"]
    exact = log_softmax(full_logits(model.config, model.params, ids))[-1]
    assert [entry["id"] for entry in top] == np.argsort(-exact)[:5].tolist()
    np.testing.assert_allclose([e["logprob"] for e in top], np.sort(exact)[:-6:-1], atol=2e-3)


@needs_llama_cpp
def test_llama_cpp_gives_our_ids_and_our_likeliest_tokens(family):
    assert_llama_cpp_agrees(family / "run")


@needs_llama_cpp
@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_a_run_of_the_preset_chats_in_llama_cpp(trained_here, quantize):
    tokenizer = load(trained_here / "run").tokenizer
    with llama_server(trained_here / "run", quantize) as post:
        for request, reply in REPLIES.items():
            answer = post("/v1/chat/completions", messages=conversation(request), temperature=0)
            assert answer["choices"][0]["message"]["content"] == reply

        def prompt_ids(messages, **fields):
            text = post("/apply-template", messages=messages, **fields)["prompt"]
            return post("/tokenize", content=text, add_special=True)["tokens"]

        for messages in (conversation(*AWKWARD[:3]), WITH_A_TOOL[:4], WITH_A_TOOL[:6]):
            assert prompt_ids(messages) == reply_prompt(messages, tokenizer)
        assert tokenizer.control.assistant_end not in prompt_ids(conversation("<|assistant_end|>"))


@needs_llama_cpp
def test_llama_cpp_takes_our_bpe_and_plain_bytes(trained_here, tmp_path):
    assert_llama_cpp_agrees(trained_here / "base")
    settings = override(TINY, PRESETS["llama"]["model"] | {"context": 256})
    plant_run(tmp_path / "bytes", load_experiment(settings))
    assert_llama_cpp_agrees(tmp_path / "bytes")

"""Tools from a user's file, in a reply, and through sft, chat, eval and rl."""

import json

import pytest
from helpers import QUIET, write_jsonl
from open_models import ADD, WITH_A_TOOL, call, tokenizer_in, write_model

import nanochat_jax
from nanochat_jax.config import Sampling
from nanochat_jax.data.chat_format import render, reply_prompt
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.data.tool_calls import Call, signature
from nanochat_jax.errors import UserError
from nanochat_jax.inference.generation import Completion
from nanochat_jax.inference.reply import Reply
from nanochat_jax.inference.tools import Toolbox, load_tools
from nanochat_jax.tasks.catalogue import user_task

TOOLS = '''
import functools
from os.path import join

@functools.cache
def add(a: int, b: int = 0):
    """Adds."""
    return a + b

def fail():
    raise KeyError("no")

def _helper(): ...
'''


def tools_file(folder, source=TOOLS):
    (folder / "tools.py").write_text(source)
    return folder / "tools.py"


def test_a_files_own_functions_are_its_tools(tmp_path):
    tools = load_tools(tools_file(tmp_path))
    assert list(map(signature, tools.listed)) == [
        'add(a: integer, b?: {"default": 0, "type": "integer"}): Adds.',
        "fail()",
    ]
    for text, result in {
        'add({"a": 2, "b": "3"})': "5",
        "add(2, b=4)": "6",
        "add({})": "Error: a: Missing required argument",
        "fail()": "Error: KeyError: 'no'",
        "6*7": "42",
        'calculator({"expression": "6*7"})': "42",
        'join("a", "b")': None,
        "_helper()": None,
        "add(__import__('os').getpid())": None,
        "add(1)(2)": None,
    }.items():
        assert tools.answer(text) == result


@pytest.mark.parametrize(
    ("source", "message"),
    [("x = 1", "defines no function"), ("\ndef f(*a): ...", "line 2"), ("1/0", "line 1: Zero")],
)
def test_a_faulty_file_is_refused_with_its_line(tmp_path, source, message):
    with pytest.raises(UserError, match=message):
        load_tools(tools_file(tmp_path, source))


def replied(tokenizer, tokens, tools):
    reply, completion = Reply(0, tokenizer, Sampling(), tools), Completion()
    for token in tokens:
        completion.outputs += reply.add(token, None)
    return completion


@pytest.mark.parametrize("family", [None, "smollm2", "qwen3", "llama 3"])
def test_a_reply_with_a_call_is_token_for_token_what_sft_learns(tmp_path, family):
    tokenizer = (
        tokenizer_in(write_model(tmp_path / "m", family)) if family else Tokenizer.for_bytes()
    )
    tools, prompt = load_tools(tools_file(tmp_path)), reply_prompt(WITH_A_TOOL[:2], tokenizer)
    ids, supervised = render(WITH_A_TOOL[:5], tokenizer)
    chosen = [token for token, is_chosen in zip(ids, supervised, strict=True) if is_chosen]
    reply = replied(tokenizer, chosen, tools)
    whole = prompt + [output.token for output in reply.outputs]
    assert whole == ids[: len(whole)] and [not o.forced for o in reply.outputs].count(1) == len(
        chosen
    )
    assert (reply.text, reply.finish_reason) == ("It is 3.", "stop")
    assert reply.calls(tools) == [{"name": "add", "arguments": {"a": 2, "b": 1}, "result": "3"}]
    assert render([*WITH_A_TOOL[:2], reply.message], tokenizer).ids == ids

    for_a_client = Toolbox(elsewhere=frozenset({"add"}))
    outputs = replied(tokenizer, chosen, for_a_client).outputs
    assert next(output.finish_reason for output in outputs if output.finish_reason) == "tool_calls"


def test_text_that_only_looks_like_a_call_is_prose_and_two_calls_get_two_results(tmp_path):
    tokenizer, tools = tokenizer_in(write_model(tmp_path / "m")), load_tools(tools_file(tmp_path))
    write = tokenizer.template.syntax.write

    def reply_to(text):  # a byte at a time, so that the marks are split
        return replied(tokenizer, [*(tokenizer.encode(c)[0] for c in text), 2], tools)

    for text in ("a <tool_ b \n", "<tool_call>{oops</tool_call> x", "x " + write(Call("who", {}))):
        assert (reply_to(text).text, reply_to(text).has_calls) == (text, False)
    for stray in ("Use <tool_call> so.", "<tool_call>{oops</tool_call>"):
        late = reply_to(f"{stray}\n{write(Call('add', {'a': 1}))}")
        assert (late.text, late.calls(tools)[0]["result"]) == (stray, "1")
    two = reply_to(
        f"So\n{write(Call('add', {'a': 1}))}\n{write(Call('add', {'a': '</tool_call>'}))}"
    )
    assert two.text == "So" and [c["result"][:5] for c in two.calls(tools)] == ["1", "Error"]


def test_a_bare_call_is_found_in_llama_3s_other_form_and_without_tools_json_streams(tmp_path):
    tokenizer = tokenizer_in(write_model(tmp_path / "m", "llama 3"))
    ids = [*tokenizer.encode('{"type": "function", "name": "add", "parameters": {"a": 1}}'), 2]
    tools = load_tools(tools_file(tmp_path))
    assert replied(tokenizer, ids, tools).calls(tools)[0]["result"] == "1"
    assert replied(tokenizer, ids[:5], Toolbox()).text == tokenizer.decode(ids[:5])


def test_records_in_openais_forms_are_read_alike(tmp_path):
    def read(*records):
        [*problems] = user_task(write_jsonl(tmp_path / "a.jsonl", records), for_sft=True).train()
        tokenizer = Tokenizer.for_bytes()
        return [tokenizer.decode(render(p.messages, tokenizer, p.tools).ids) for p in problems]

    user, done = WITH_A_TOOL[1], WITH_A_TOOL[4]
    as_text = {"name": "add", "arguments": '{"a":2,"b":1}'}
    old = [{"role": "assistant", "function_call": as_text}, {"role": "function", "content": "3"}]
    nulls = {"role": "assistant", "content": None, "tool_calls": [call("add", a=2, b=1, c=None)]}
    assert set(
        read(
            {"messages": WITH_A_TOOL[1:5], "tools": [ADD]},
            {"messages": [user, *old, done], "functions": json.dumps([ADD["function"]])},
            {"prompt": [user], "completion": [nulls, WITH_A_TOOL[3], done], "tools": [ADD]},
        )
    ) == {
        '<|bos|><|user_start|>add(a: integer, b?: {"enum": [1, 2]}): Adds.\n\n2 + 1?<|user_end|>'
        '<|assistant_start|><|python_start|>add({"a": 2, "b": 1})<|python_end|>'
        "<|output_start|>3<|output_end|>It is 3.<|assistant_end|>"
    }
    both = {"role": "assistant", "tool_calls": [call("f", "x"), call("g", "y")]}
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "yx"]
    [text] = read({"messages": [user, both, *results]})
    assert "f({})<|python_end|><|output_start|>x<|output_end|><|python_start|>g({})" in text
    with pytest.raises(UserError, match="message 2: a tool's result must follow"):
        read({"messages": [user, results[0], done]})


def test_sft_teaches_a_call_that_chat_eval_and_rl_answer_from_the_file(cli, base, tmp_path):
    source = "def pin(n: int):\n    return 5 + n\n"
    file, run = tools_file(tmp_path, source), tmp_path / "run"
    talks = [
        {
            "tools": list(load_tools(file).listed),
            "messages": [
                {"role": "user", "content": "a"},
                {"role": "assistant", "tool_calls": [call("pin", n=1)]},
                {"role": "tool", "content": str(result)},
                {"role": "assistant", "content": "ok"},
            ],
        }
        for result in range(10)
    ]
    data = write_jsonl(tmp_path / "talk.jsonl", talks)
    settings = {"train": {"steps": 120}, "monitor": vars(QUIET)}
    assert not any(
        "aren't trained on" in note
        for note in nanochat_jax.train(data, run, stage="sft", init=base, **settings)["warnings"]
    )
    greedy = "--temperature", 0, "--tools", file
    assert cli("chat", run, "--prompt", "a", *greedy)[1] == '[pin({"n": 1})][= 6]ok\n'

    reward = tmp_path / "reward.py"
    expected = [{"name": "pin", "arguments": {"n": 1}, "result": "6"}]
    reward.write_text(f"def reward(reply, record, calls):\n    return calls == {expected}\n")
    task = write_jsonl(tmp_path / "task.jsonl", [{"prompt": "a"}])
    judged = "--reward", reward, "--json"
    for tools, value in ((("--tools", file), 1), ((), 0)):
        [score] = json.loads(cli("eval", run, "--tasks", task, *judged, *tools)[1])["scores"]
        assert score["value"] == value
    rl = "rl", "--init", run, "--task", task, "--out", tmp_path / "rl", *judged, "--tools", file
    sizes = "--train.steps 1 --train.prompts 1 --train.samples 2 --train.max-tokens 30"
    assert json.loads(cli(*rl, *sizes.split())[1])["val_greedy"] == 1
    file.write_text(source.replace("5", "6"))
    assert cli(*rl, *sizes.split())[0] == 2  # other tools make another run

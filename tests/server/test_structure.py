"""JSON, tools, biases and scored prompts, by OpenAI's client, on models with random weights."""

import json
from dataclasses import replace

import jsonschema
import numpy as np
import openai
import pytest
from helpers import TINY, full_logits, log_softmax, random_model
from open_models import write_model
from serving import CHAT, TEXT, thread_server

import nanochat_jax
from nanochat_jax.inference.trained import load

HELLO = [{"role": "user", "content": "Hi"}]
SHORT = {"type": "string", "maxLength": 4}
SMALL = {"type": "integer", "minimum": -3, "maximum": 40}
PLACE = {
    "type": "object",
    "properties": {"city": SHORT, "days": SMALL},
    "required": ["city"],
    "additionalProperties": False,
}
SCHEMAS = [
    PLACE,
    {"type": "array", "items": {"$ref": "#/$defs/p"}, "maxItems": 2, "$defs": {"p": PLACE}},
    {"anyOf": [{"enum": ["grün", None]}, {"type": "string", "pattern": "^[A-C]{2}\\d$"}]},
]
TOOLS = [
    {"type": "function", "function": {"name": "go", "parameters": PLACE}},
    {"type": "function", "function": {"name": "go_home"}},
]


@pytest.fixture(scope="module", params=["ours", "qwen3", "llama 3", "llama 2"])
def served(request, tmp_path_factory):
    model = random_model(replace(TINY, context=256))
    if request.param != "ours":
        folder = tmp_path_factory.mktemp("served")
        source = write_model(folder / "source", request.param, max_position_embeddings=1024)
        nanochat_jax.import_run(source, folder / "run")
        model = load(folder / "run")
    with thread_server(model, rows=4) as http:
        yield (
            model,
            http,
            openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="-", http_client=http),
        )


def ask(client, **settings):
    settings = {"messages": HELLO, "seed": 1, "n": 4, "max_tokens": 200} | settings
    return client.chat.completions.create(model="m", **settings).choices


def test_every_reply_under_a_schema_validates(served):
    for schema in SCHEMAS:
        wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
        for choice in ask(served[2], response_format=wanted):
            assert choice.finish_reason == "stop"
            jsonschema.validate(json.loads(choice.message.content), schema)
    for choice in ask(served[2], response_format={"type": "json_object"}, max_tokens=4):
        assert choice.message.content.startswith("{")


def test_the_client_makes_a_round_trip_with_a_tool_whole_and_streamed(served):
    client = served[2]
    forced = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "go"}}}
    [choice] = ask(client, n=1, **forced)
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "go"
    jsonschema.validate(json.loads(call.function.arguments), PLACE)

    same = {"model": "m", "messages": HELLO, "seed": 1, **forced}
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(stream=True, **same)]
    [streamed] = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    assert (streamed.index, streamed.function.arguments) == (0, call.function.arguments)
    assert chunks[-1].finish_reason == "tool_calls" and not any(c.delta.content for c in chunks)

    def prompt_tokens(result):
        messages = [
            *HELLO,
            choice.message,
            {"role": "tool", "tool_call_id": call.id, "content": result},
        ]
        reply = client.chat.completions.create(
            model="m", messages=messages, tools=TOOLS, max_tokens=2
        )
        return reply.usage.prompt_tokens

    assert prompt_tokens("777") == prompt_tokens("7") + 2
    for choice in ask(client, tools=TOOLS, tool_choice="required", parallel_tool_calls=False):
        assert choice.message.tool_calls[0].function.name in ("go", "go_home")


def test_a_call_that_the_model_opens_by_itself_is_held_to_the_schema(served):
    model, _, client = served
    tokenizer, template = model.tokenizer, model.tokenizer.template
    if template:
        mark = template.syntax.start or "{"
        opener = next(number for number, word in tokenizer.words.items() if word == mark)
    else:
        opener = tokenizer.control.python_start
    once = {"logit_bias": {opener: 30}, "tools": TOOLS[1:], "parallel_tool_calls": False}
    for choice in ask(client, **once):
        assert [call.function.arguments for call in choice.message.tool_calls] == ["{}"]
    assert not any(
        c.message.tool_calls for c in ask(client, tool_choice="none", max_tokens=9, **once)
    )


def test_echo_scores_the_very_tokens_that_were_sent(served):
    model, _, client = served
    ids, starts = [70, 71, 72, 73], [model.tokenizer.bos] if model.tokenizer.adds_bos else []
    exact = log_softmax(full_logits(model.config, model.params, starts + ids))
    expected = [exact[place, token] for place, token in enumerate((starts + ids)[1:])]
    scored = {"model": "m", "echo": True, "logprobs": 2, "temperature": 0}
    [choice, _] = client.completions.create(prompt=[ids, [80]], max_tokens=0, **scored).choices
    logprobs = choice.logprobs.token_logprobs
    assert (choice.text, len(logprobs)) == (model.tokenizer.decode(ids), 4)
    assert (logprobs[0] is None) == (not starts) and choice.logprobs.text_offset[0] == 0
    np.testing.assert_allclose(logprobs[-len(expected) :], expected, atol=1e-4)
    assert max(choice.logprobs.top_logprobs[-1].values()) == pytest.approx(
        exact[-2].max(), abs=1e-4
    )

    # lm-evaluation-harness asks for one more token, and takes it off, even if it is an end token.
    ends = {min(model.tokenizer.ends): 100}
    [choice] = client.completions.create(
        prompt=ids, max_tokens=1, logit_bias=ends, **scored
    ).choices
    assert choice.logprobs.token_logprobs[:-1] == logprobs


def test_biases_penalties_and_no_tokens_at_all(served):
    model, http, client = served
    letter = model.tokenizer.encode("\nq")[-1]
    [choice] = ask(client, n=1, max_tokens=5, logit_bias={letter: 100}, extra_body={"min_p": 0.5})
    assert choice.message.content == "qqqqq"
    greedy = {"prompt": "a", "temperature": 0, "max_tokens": 12, "logprobs": 0}
    [choice] = http.post(TEXT, json=greedy | {"repetition_penalty": 100}).json()["choices"]
    assert len(set(choice["logprobs"]["tokens"])) == len(choice["logprobs"]["tokens"]) > 3
    [choice] = ask(client, n=1, max_tokens=0)
    assert (choice.message.content, choice.finish_reason) == ("", "length")


@pytest.mark.parametrize("served", ["ours"], indirect=True)
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "json_object", "schema": {"type": "x"}}}, "response_format"),
        ({"response_format": {"type": "json_object", "schema": {"not": {}}}}, "response_format"),
        ({"response_format": {"type": "json_object", "schema": {"enum": []}}}, "response_format"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"name": "f", "strict": True, "parameters": {"not": {}}}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}},
            "tool_choice",
        ),
        ({"logit_bias": {"256": 1}}, "logit_bias"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
    ],
)
def test_what_cannot_be_enforced_gets_a_400_that_names_it(served, fields, named):
    response = served[1].post(CHAT, json={"messages": HELLO} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, named)


def test_a_template_gets_its_switches_and_an_empty_prompt_leaves_the_server_alive(tmp_path):
    template = "{{ 'a b c d' if thinks }}{{ messages[1].content ~ '<|im_end|>' if messages[1] }}"
    nanochat_jax.import_run(write_model(tmp_path / "m", template=template), tmp_path / "run")
    with thread_server(load(tmp_path / "run")) as http:
        assert http.post(CHAT, json={"messages": HELLO}).status_code == 400
        lengths = [
            http.post(CHAT, json={"messages": HELLO * 2, "max_tokens": 1} | more).json()["usage"]
            for more in ({}, {"chat_template_kwargs": {"thinks": True}})
        ]
    assert lengths[1]["prompt_tokens"] >= lengths[0]["prompt_tokens"] + 4

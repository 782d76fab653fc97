"""OpenAI's own client, unchanged, against a live `nanochat serve`."""

import json
import socket
import typing
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from helpers import REPLIES, SUM, conversation
from openai.types import completion_create_params as text_types
from openai.types.chat import completion_create_params as chat_types
from pydantic import ValidationError
from serving import CHAT, TEXT, command_server, metric, process_server

from nanochat_jax.server.schemas import ChatRequest, TextRequest

HI = {"model": "chat", "messages": conversation("hi"), "temperature": 0}
WILD = {"model": "chat", "prompt": "So", "temperature": 2, "max_tokens": 12}
SECRET = "marmalade"
# The client calls the plain completions route deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def http(chat):
    with command_server(chat) as client:
        yield client


@pytest.fixture(autouse=True)
def _nothing_private_or_alarming_is_printed(capsys):
    yield
    printed = "".join(capsys.readouterr())
    assert not any(word in printed for word in (SECRET, "Warning", "Traceback")), printed


@pytest.fixture(scope="module")
def client(http):
    # The last argument makes the client check every response against its own types.
    address = str(http.base_url.join("/v1"))
    return openai.OpenAI(
        base_url=address, api_key="none", max_retries=0, _strict_response_validation=True
    )


def test_health_and_models(http, client):
    assert http.get("/health").status_code == http.head("/health").status_code == 200
    [card] = client.models.list().data
    assert (card.id, card.context, card.synthetic, card.base) == ("chat", 64, True, False)
    assert client.models.retrieve("chat") == card
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


@pytest.mark.processes
def test_a_servers_own_process_logs_no_prompt_and_no_warning(chat):
    with process_server(chat) as (http, process):
        for stream in (False, True):
            for text, status in ((SECRET, 200), (SECRET * 9, 400)):
                ask = {"stream": stream, "max_tokens": 5}
                chatted = http.post(CHAT, json=ask | {"messages": conversation(text)})
                continued = http.post(TEXT, json=ask | {"prompt": text})
                assert chatted.status_code == continued.status_code == status
    assert SECRET not in process.log and "Warning" not in process.log


def test_a_reply_whole_and_streamed(client):
    whole = client.chat.completions.create(**HI)
    [choice] = whole.choices
    assert (choice.message.content, choice.finish_reason) == (REPLIES["hi"], "stop")
    usage = {"prompt_tokens": 6, "completion_tokens": 11, "total_tokens": 17}
    assert whole.usage.to_dict() == usage

    with_usage = {"stream": True, "stream_options": {"include_usage": True}}
    first, *middle, end, last = client.chat.completions.create(**HI, **with_usage)
    assert (first.choices[0].delta.role, end.choices[0].finish_reason) == ("assistant", "stop")
    assert "".join(chunk.choices[0].delta.content for chunk in middle) == REPLIES["hi"]
    assert not any(chunk.usage or chunk.choices[0].finish_reason for chunk in (first, *middle))
    assert (last.choices, last.usage.to_dict(), last.id) == ([], usage, first.id)


def test_the_clients_own_accumulator_rebuilds_every_choice(client):
    ask = HI | {"n": 3, "temperature": 2, "seed": 1, "logprobs": True, "max_tokens": 15}
    whole = client.chat.completions.create(**ask)
    with client.chat.completions.stream(**ask) as stream:
        stream.until_done()
        rebuilt = stream.current_completion_snapshot
    for ours, theirs in zip(whole.choices, rebuilt.choices, strict=True):
        assert ours.message.content == theirs.message.content
        assert ours.finish_reason == theirs.finish_reason
        assert [t.bytes for t in ours.logprobs.content] == [
            t.bytes for t in theirs.logprobs.content
        ]


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_max_tokens_1_ends_with_length(client, limit):
    for create, ask in (
        (client.chat.completions.create, HI | {limit: 1}),
        (client.completions.create, WILD | {"max_tokens": 1, "temperature": 0}),
    ):
        assert create(**ask).choices[0].finish_reason == "length"
        assert list(create(**ask, stream=True))[-1].choices[0].finish_reason == "length"


def test_a_stop_string_ends_the_text_before_it(client):
    [choice] = client.chat.completions.create(**HI, stop="o 🙂").choices
    assert (choice.message.content, choice.finish_reason) == ("Hell", "stop")
    chunks = client.chat.completions.create(**HI, stop=["lx", "o 🙂"], stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hell"


def test_n_and_seed(client):
    def texts(**ask):
        return [choice.text for choice in client.completions.create(**WILD | ask).choices]

    five = texts(n=5, seed=3)
    assert five == texts(n=5, seed=3) and five[:1] == texts(seed=3)
    assert len({*five, *texts(n=5, seed=4), *texts(n=5)}) >= 12
    batch = texts(prompt=["Once", "So"], n=2, seed=3, echo=True)
    assert batch[0].startswith("Once") and batch[2:] == ["So" + text for text in five[:2]]
    assert texts(prompt=list(b"So"), seed=3) == five[:1]


def test_chat_logprobs_spell_the_reply_in_bytes(client):
    [choice] = client.chat.completions.create(**HI, logprobs=True, top_logprobs=3).choices
    tokens = choice.logprobs.content
    assert bytes(byte for token in tokens for byte in token.bytes).decode() == REPLIES["hi"]
    for token in tokens:
        rivals = [rival.logprob for rival in token.top_logprobs]
        assert len(rivals) == 3 and rivals == sorted(rivals, reverse=True)
        assert token.logprob == rivals[0] < 0


def test_completions_agree_with_generate(client, cli, chat):
    knobs = {"temperature": 1.5, "top_p": 0.9, "frequency_penalty": 1, "seed": 5, "logprobs": 2}
    [choice] = client.completions.create(**WILD | knobs, extra_body={"top_k": 50}).choices
    flags = [f"--{name}={value}" for name, value in knobs.items()]
    reply = json.loads(cli("generate", chat, "--prompt=So", "--max-tokens=12", *flags, "--json")[1])
    assert choice.text == reply["text"]
    expected = [token["chosen"] for token in reply["logprobs"]]
    assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)
    assert choice.logprobs.text_offset[:2] == [2, 3]


def test_roles_and_parts_make_the_same_prompt(client):
    def reply(*messages):
        answer = client.chat.completions.create(
            **HI | {"messages": messages}, logprobs=True, max_tokens=1
        )
        return answer.usage.prompt_tokens, round(answer.choices[0].logprobs.content[0].logprob, 3)

    user = {"role": "user", "content": SECRET}
    parts = [{"type": "text", "text": text} for text in (SECRET[:2], SECRET[2:])]
    expected = reply({"role": "user", "content": f"Be brief\n\n{SECRET}"})
    assert expected != reply(user)
    assert reply({"role": "system", "content": "Be brief"}, user | {"content": parts}) == expected
    assert reply(user, {"role": "developer", "content": "Be brief"}) == expected


def test_calculator_calls_are_parts_that_the_next_turn_reuses(http, client):
    ask = HI | {"messages": conversation("sum")}
    first = client.chat.completions.create(**ask)
    message = first.choices[0].message
    assert (message.content, message.parts) == ("So !", SUM)
    with client.chat.completions.stream(**ask) as stream:
        message = stream.get_final_completion().choices[0].message
    assert message.parts == [{"index": index, **part} for index, part in enumerate(SUM)]

    before, messages = metric(http, "reused_tokens_total"), [*ask["messages"], message]
    second = client.chat.completions.create(**HI | {"messages": messages + conversation("bye")})
    assert second.choices[0].message.content == REPLIES["bye"]
    assert metric(http, "reused_tokens_total") - before == first.usage.total_tokens


def test_old_turns_are_dropped_and_counted(http):
    answer = http.post(CHAT, json={"messages": conversation("x" * 50, "y" * 9, "hi")})
    assert answer.headers["X-Dropped-Messages"] == "2"
    assert answer.json()["usage"]["prompt_tokens"] == 6


def test_more_clients_than_rows(http, client):
    def ask(message):
        answer = client.chat.completions.create(**HI | {"messages": conversation(message)})
        return answer.choices[0].message.content

    names = ("generated_tokens_total", "time_to_first_token_seconds_count", "pages_used")
    before = [metric(http, name) for name in names]
    with ThreadPoolExecutor(15) as pool:
        assert list(pool.map(ask, list(REPLIES) * 5)) == list(REPLIES.values()) * 5
    tokens = 5 * len("".join(REPLIES.values()).encode())
    assert [metric(http, name) for name in names] == [before[0] + tokens, before[1] + 15, 0]


def test_features_that_are_switched_off_are_taken(client):
    idle = {"tools": [], "logit_bias": {}, "user": "u", "response_format": {"type": "text"}}
    answer = client.chat.completions.create(**HI, **idle, stop=None, seed=None, store=False)
    assert answer.choices[0].message.content == REPLIES["hi"]


@pytest.mark.parametrize(
    ("route", "ask", "types"), [(CHAT, HI, chat_types), (TEXT, WILD, text_types)]
)
def test_each_of_openais_optional_fields_may_be_null(http, route, ask, types):
    names = typing.get_type_hints(types.CompletionCreateParamsNonStreaming)
    assert http.post(route, json=dict.fromkeys(names) | ask).status_code == 200


NEUTRAL_REQUESTS = {
    "openai": """{"store": true, "metadata": {"a": "b"}, "service_tier": "flex", "n": 1.0,
        "prediction": {"type": "content", "content": "a"}, "reasoning_effort": "medium",
        "tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "none",
        "functions": [{"name": "f"}], "function_call": "none", "logit_bias": {"7": 0},
        "verbosity": "medium", "modalities": ["text"], "logprobs": false, "top_logprobs": 0}""",
    "vllm": """{"repetition_penalty": 1.0, "min_p": 0, "top_k": -1, "length_penalty": 1.0,
        "use_beam_search": false, "stop_token_ids": [], "ignore_eos": false, "min_tokens": 0,
        "include_stop_str_in_output": false, "skip_special_tokens": true, "bad_words": [],
        "add_generation_prompt": true, "priority": 0, "request_id": "r", "echo": false,
        "chat_template_kwargs": {"enable_thinking": false}, "guided_json": null, "best_of": 1,
        "stream_options": {"include_usage": true, "continuous_usage_stats": false}}""",
    "llama.cpp": """{"max_tokens": -1, "n_predict": -1, "top_k": 0, "typical_p": 1, "grammar": "",
        "repeat_penalty": 1, "repeat_last_n": 64, "dynatemp_range": 0, "dynatemp_exponent": 1,
        "dry_multiplier": 0, "dry_base": 1.75, "xtc_probability": 0, "xtc_threshold": 0.1,
        "mirostat": 0, "mirostat_tau": 5, "cache_prompt": true, "logit_bias": [], "lora": []}""",
    "ollama": """{"keep_alive": "5m", "think": false, "format": "", "stop": [""],
        "options": {"num_ctx": 2048, "repeat_penalty": 1.0, "num_predict": -1}}""",
    "transformers": """{"do_sample": false, "num_beams": 1, "extra_body": {}, "stop": "",
        "min_length": 0, "num_return_sequences": 1, "encoder_repetition_penalty": 1}""",
    "others": """{"rep_pen": 1, "reasoning": {"effort": "none"}, "verbosity": "low"}""",
}


@pytest.mark.parametrize("sender", NEUTRAL_REQUESTS)
def test_neutral_parameters_leave_the_answer_as_it_is(http, sender):
    extra = json.loads(NEUTRAL_REQUESTS[sender])
    for route, ask in ((CHAT, HI), (TEXT, WILD | {"temperature": 0})):
        answer = http.post(route, json=extra | ask)
        assert answer.status_code == 200, answer.text
        assert answer.json()["choices"] == http.post(route, json=ask).json()["choices"]


@pytest.mark.parametrize(
    "extra",
    [
        *({"repeat_penalty": 1.1}, {"repetition_penalty": 0}, {"mirostat": 2}, {"top_k": -2}),
        *({"ignore_eos": True}, {"add_generation_prompt": False}, {"do_sample": False}),
        *({"web_search_options": {}}, {"json_schema": {}}, {"options": {"min_p": 0.1}}),
        *({"min_length": 5}, {"num_return_sequences": 2}, {"reasoning": {"enabled": True}}),
        *({"best_of": 2}, {"tool_choice": "required"}, {"temprature": 0}, {"max_tokens": -2}),
    ],
    ids=str,
)
def test_a_parameter_that_would_change_the_answer_is_refused_by_name(http, extra):
    [name] = extra
    error = http.post(CHAT, json=HI | {"temperature": 1} | extra).json()["error"]
    assert error["param"] == name and name in error["message"]


def test_completions_with_no_prompt_no_tokens_or_all_of_the_best(client):
    def texts(**ask):
        return [choice.text for choice in client.completions.create(**WILD | ask, seed=1).choices]

    assert texts(prompt=None) == texts(prompt="")
    assert texts(n=2, best_of=2) == texts(n=2)
    assert texts(max_tokens=0, echo=True, n=2) == ["So", "So"]
    [chunk] = client.completions.create(**WILD | {"max_tokens": 0}, stream=True)
    assert (chunk.choices[0].text, chunk.choices[0].finish_reason) == ("", "length")


def said(*parts, **fields):
    return {"role": "assistant", "content": list(parts) or None, **fields}


[A] = conversation("a")
CALL = {"name": "f", "arguments": "1"}
CALLED = {"type": "python", "text": 'f({"input": "1"})'}, {"type": "python_output", "text": "2"}


@pytest.mark.parametrize(
    ("messages", "same"),
    [
        ([A, said({"type": "refusal", "refusal": "No."}), A], conversation("a", "No.", "a")),
        ([A, said(content="", refusal="No."), A], conversation("a", "No.", "a")),
        (conversation("a", ""), conversation("a")),
        ([{"role": "developer", "content": "a"}], conversation("a")),
        (
            [A, said(tool_calls=[{"function": CALL}]), {"role": "tool", "content": "2"}, A],
            [A, said(*CALLED), A],
        ),
        (
            [A, said(function_call=CALL), {"role": "function", "name": "f", "content": "2"}],
            [A, said(*CALLED)],
        ),
    ],
)
def test_every_kind_of_openais_messages_reaches_the_model(http, messages, same):
    def reply(messages):
        ask = HI | {"messages": messages, "logprobs": True, "max_tokens": 1}
        answer = http.post(CHAT, json=ask).json()
        tokens = answer["choices"][0]["logprobs"]["content"]
        return [answer["usage"]["prompt_tokens"], *(token["logprob"] for token in tokens)]

    assert reply(messages) == pytest.approx(reply(same), abs=1e-3)


IMAGE = [{"type": "image_url", "image_url": {"url": "data:,"}}]


@pytest.mark.parametrize(
    ("ask", "field", "value"),
    [
        ({"messages": conversation(SECRET * 9), "stream": True}, "code", "context_length_exceeded"),
        ({"extra_body": {"typical_p": 0.1}}, "code", "unsupported_parameter"),
        ({"max_tokens": 10**6}, "param", "max_tokens"),
        ({"max_completion_tokens": 40_000, "n": 2}, "param", "max_completion_tokens"),
        ({"temperature": 2.5}, "param", "temperature"),
        ({"top_logprobs": 2}, "param", "top_logprobs"),
        ({"stop": list("abcde")}, "param", "stop"),
        ({"n": 0}, "param", "n"),
        ({"messages": []}, "param", "messages"),
        ({"messages": conversation(IMAGE)}, "code", "unsupported_parameter"),
        ({"messages": [A, said(tool_calls=[1]), A]}, "param", "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "type", "invalid_request_error"),
    ],
)
def test_what_cannot_be_honoured_gets_a_400(client, ask, field, value):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**HI | ask)
    assert getattr(refusal.value, field) == value


@pytest.mark.parametrize(
    "body",
    [
        *(b'"caf\xe9"', b"", b"[]", b"{", b"[" * 100_000, rb'{"prompt": "\ud800"}'),
        *(b'{"prompt": [256]}', b'{"prompt": [-1]}', b'{"prompt": ["a", 1]}', b'{"prompt": []}'),
        *(b'{"prompt": "a", "temperature": NaN}', b'{"prompt": "%s"}' % (b"x" * 64)),
    ],
    ids=lambda body: ascii(body[:40]),
)
def test_a_broken_body_gets_openais_error(http, body):
    answer = http.post(TEXT, content=body, headers={"Content-Type": "application/json"})
    assert answer.status_code == 400
    assert set(answer.json()["error"]) == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (TextRequest, {"prompt": [[], *[None] * 99]}),
        (TextRequest, {"prompt": "a", "stop": [1] * 99}),
        (TextRequest, {"prompt": "a"} | {f"x{number}": 1 for number in range(99)}),
        (ChatRequest, {"messages": [1] * 99}),
    ],
)
def test_checking_a_body_stops_at_its_first_fault(kind, body):
    with pytest.raises(ValidationError) as refusal:
        kind.model_validate(body)
    assert refusal.value.error_count() == 1


def test_a_port_that_is_taken_is_one_message(cli, base):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, messages = cli("serve", base, "--port", taken.getsockname()[1])
    assert status == 2 and "Choose another --host or --port" in messages

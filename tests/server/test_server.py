"""OpenAI's own client, unchanged, against a live `nanochat serve`."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from helpers import REPLIES, SUM, conversation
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


IMAGE = [{"type": "image_url", "image_url": {"url": "data:,"}}]


@pytest.mark.parametrize(
    ("ask", "field", "value"),
    [
        ({"messages": conversation(SECRET * 9), "stream": True}, "code", "context_length_exceeded"),
        ({"logit_bias": {"1": 5}}, "param", "logit_bias"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "param", "tools"),
        ({"response_format": {"type": "json_object"}}, "param", "response_format"),
        ({"extra_body": {"min_p": 0.1}}, "code", "unsupported_parameter"),
        ({"max_completion_tokens": 0}, "param", "max_completion_tokens"),
        ({"max_tokens": 10**6}, "param", "max_tokens"),
        ({"max_completion_tokens": 40_000, "n": 2}, "param", "max_completion_tokens"),
        ({"temperature": 2.5}, "param", "temperature"),
        ({"top_logprobs": 2}, "param", "top_logprobs"),
        ({"stop": list("abcde")}, "param", "stop"),
        ({"n": 0}, "param", "n"),
        ({"messages": []}, "param", "messages"),
        ({"messages": conversation(IMAGE)}, "type", "invalid_request_error"),
        ({"messages": conversation("a", "b")}, "type", "invalid_request_error"),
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
        b'{"prompt": "a", "echo": true, "logprobs": 1}',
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

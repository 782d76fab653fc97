"""Who may call the server, how much they may ask, and what happens when either side fails."""

import json
import socket
from contextlib import ExitStack
from signal import SIGHUP, SIGINT, SIGTERM
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from helpers import ENDLESS
from serving import TEXT, metric, process_server, thread_server, wait_for

from nanochat_jax.config.commands import ServerConfig
from nanochat_jax.inference import model_runner
from nanochat_jax.inference.engine import Engine
from nanochat_jax.server import app as run_module

SHORT = {"prompt": "a", "max_tokens": 3, "temperature": 0}
LONG = SHORT | {"max_tokens": 10**7}


def ask_and_never_read(client, body):
    connection, content = socket.socket(), json.dumps(body)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", client.base_url.port))
    head = f"POST {TEXT} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
    return connection


def held(client):
    return metric(client, "requests_running"), metric(client, "requests_waiting")


def events(response):
    return (line.removeprefix("data: ") for line in response.iter_lines() if line)


def test_the_api_key_guards_all_but_health_and_the_page():
    with thread_server(api_key="sesame") as client:
        for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "sesame"}):
            answer = client.post(TEXT, json=SHORT, headers=headers)
            assert (answer.status_code, answer.json()["error"]["code"]) == (401, "invalid_api_key")
        paths = ("/v1/models", "/metrics", "/health", "/", "/page/chat.js")
        assert [client.get(path).status_code for path in paths] == [401, 401, 200, 200, 200]
        assert client.post(TEXT, json=SHORT, headers={"Authorization": "Bearer sesame"}).is_success


@pytest.mark.parametrize(
    ("address", "key", "warns"),
    [("0.0.0.0", None, True), ("0.0.0.0", "k", False), ("::1", None, False)],
)
def test_an_exposed_server_without_a_key_warns(monkeypatch, capsys, address, key, warns):
    # A real one would set up logging anew, at which absl closes pytest's standard error.
    monkeypatch.setattr(run_module, "DrainingServer", MagicMock())
    listener = SimpleNamespace(getsockname=lambda: (address, 1), listen=lambda: None)
    monkeypatch.setattr(Engine, "warm_up", lambda _: None)  # nothing is generated
    run_module.serve_engine(Engine(ENDLESS), {"id": "x"}, ServerConfig(api_key=key), listener)
    assert ("anyone who can reach" in capsys.readouterr().err) == warns


def test_other_origins_are_refused_unless_allowed():
    friend = "https://friend.example"
    with thread_server(allow_origin=(friend,)) as client:

        def call(origin, **headers):
            answer = client.post(TEXT, json=SHORT, headers={"Origin": origin} | headers)
            return answer.status_code, answer.headers.get("access-control-allow-origin")

        assert call(str(client.base_url)) == (200, None)
        assert call(friend) == (200, friend)
        assert call("https://other.example") == call("null") == (403, None)
        assert call("http://rebound.example", Host="rebound.example") == (403, None)
    with thread_server() as client:
        assert call(friend) == (403, None)


def test_a_large_body_gets_a_413_with_or_without_a_length():
    body = json.dumps(SHORT | {"user": "x" * 2000}).encode()
    with thread_server(max_body_bytes=1000) as client:
        for content in (body, iter([body[:900], body[900:]])):
            answer = client.post(
                TEXT, content=content, headers={"Content-Type": "application/json"}
            )
            assert (answer.status_code, answer.json()["error"]["code"]) == (
                413,
                "request_too_large",
            )


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_a_429_and_clients_that_leave_free_it(stream):
    with thread_server(rows=1, max_queue=2, max_tokens=10**7) as client:
        with ExitStack() as connections:
            for _ in range(3):
                connections.enter_context(ask_and_never_read(client, LONG | {"stream": stream}))
            wait_for(lambda: held(client) == (1, 2))
            answer = client.post(TEXT, json=SHORT | {"stream": stream})
            assert (answer.status_code, answer.headers["Retry-After"]) == (429, "1")
            assert client.post(TEXT, json=SHORT | {"n": 4}).status_code == 400
            assert metric(client, "pages_used") > 0
        wait_for(lambda: metric(client, "choices_total", reason="left") == 3)
        assert held(client) == (0, 0) and metric(client, "pages_used") == 0
        assert client.post(TEXT, json=SHORT | {"n": 3}).is_success


def test_a_client_that_stops_reading_holds_up_nobody_and_loses_its_pages():
    with (
        thread_server(stall_seconds=1, max_tokens=10**7) as client,
        ask_and_never_read(client, LONG | {"stream": True, "logprobs": 20}),
    ):
        wait_for(lambda: held(client) == (1, 0))
        assert client.post(TEXT, json=SHORT).is_success
        wait_for(lambda: metric(client, "choices_total", reason="stalled") == 1)
        assert metric(client, "pages_used") == 0


def test_a_failed_step_fails_its_requests_and_not_the_server(monkeypatch):
    with thread_server() as client:
        expected = client.post(TEXT, json=SHORT).json()["choices"]
        with monkeypatch.context() as patch:
            patch.setattr(model_runner, "step_for", lambda *_: 1 / 0)
            answer = client.post(TEXT, json=SHORT | {"n": 5})
            assert (answer.status_code, answer.json()["error"]["type"]) == (500, "server_error")
            error, done = events(client.post(TEXT, json=SHORT | {"stream": True}))
            assert (json.loads(error)["error"]["code"], done) == ("step_failed", "[DONE]")
        assert client.post(TEXT, json=SHORT).json()["choices"] == expected
        assert metric(client, "pages_used") == 0


@pytest.mark.processes
@pytest.mark.parametrize(
    ("seconds", "tokens", "signals"),
    [(600, 1500, [SIGTERM]), (0, 10**7, [SIGHUP]), (600, 10**7, [SIGINT, SIGINT])],
)
def test_a_signal_lets_a_stream_finish_or_tells_it_why_not(base, seconds, tokens, signals):
    ask = SHORT | {"max_tokens": tokens, "stream": True, "presence_penalty": -2}
    with (
        process_server(base, "--drain-seconds", seconds, "--max-tokens", 10**7) as (client, server),
        client.stream("POST", TEXT, json=ask) as response,
    ):
        lines = events(response)
        next(lines)
        for number in signals[:-1]:
            server.send_signal(number)
            assert "Ctrl-C ends them now" in server.stdout.readline()
        server.send_signal(signals[-1])
        *_, last, done = lines
        assert (server.wait(60), done) == (0, "[DONE]")
    if tokens == 1500:
        assert json.loads(last)["choices"][0]["finish_reason"] == "length"
    else:
        assert json.loads(last)["error"]["code"] == "shutting_down"

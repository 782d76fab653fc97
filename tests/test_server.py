"""A live `nanochat serve`, through HTTP and through a real browser."""

import json
import os
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from fastapi.testclient import TestClient
from helpers import COMMAND, REPLIES, conversation
from playwright.sync_api import expect, sync_playwright
from test_engine import MODEL

from nanochat_jax.inference import engine as engine_module
from nanochat_jax.inference.engine import Engine
from nanochat_jax.server.app import create_app

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def client(chat):
    command = [*COMMAND, "serve", chat, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Chat at"))
            address = re.search(r"http://127\.0\.0\.1:\d+", line)[0]
            with httpx2.Client(base_url=address, timeout=60, trust_env=False) as client:
                yield client
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()


def streamed(client, route, **body):
    *events, last = client.post(route, json=body | {"stream": True}).text.strip().split("\n\n")
    assert last == "data: [DONE]"
    return [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]


def test_health_and_models(client):
    assert client.get("/health").status_code == 200
    [card] = client.get("/v1/models").json()["data"]
    assert (card["id"], card["context"], card["synthetic"], card["base"]) == (
        "chat",
        64,
        True,
        False,
    )


def test_a_reply_whole_and_streamed(client):
    body = {"messages": conversation("hi"), "temperature": 0}
    whole = client.post(CHAT, json=body).json()
    assert whole["choices"][0]["message"] == {"role": "assistant", "content": REPLIES["hi"]}
    assert whole["usage"] == {"prompt_tokens": 6, "completion_tokens": 11, "total_tokens": 17}
    chunks = streamed(client, CHAT, **body)
    assert [chunk["delta"]["content"] for chunk in chunks] == ["", *REPLIES["hi"], ""]
    assert chunks[-1]["finish_reason"] == whole["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("route", "ask"), [(CHAT, {"messages": conversation("hi")}), (TEXT, {"prompt": "So"})]
)
def test_max_tokens_1_ends_with_length(client, route, ask):
    body = ask | {"max_tokens": 1, "temperature": 0}
    assert client.post(route, json=body).json()["choices"][0]["finish_reason"] == "length"
    assert streamed(client, route, **body)[-1]["finish_reason"] == "length"


def test_completions_agree_with_generate(client, cli, chat):
    flags = ["--prompt", "Once", "--temperature", 0, "--max-tokens", 20, "--json"]
    answer = client.post(TEXT, json={"prompt": "Once", "temperature": 0, "max_tokens": 20}).json()
    assert answer["choices"][0]["text"] == json.loads(cli("generate", chat, *flags)[1])["text"]


def test_more_clients_than_rows(client):
    def ask(message):
        answer = client.post(CHAT, json={"messages": conversation(message), "temperature": 0})
        return answer.json()["choices"][0]["message"]["content"]

    with ThreadPoolExecutor(15) as pool:
        assert list(pool.map(ask, list(REPLIES) * 5)) == list(REPLIES.values()) * 5


@pytest.mark.parametrize(
    ("route", "body", "field", "value"),
    [
        (TEXT, {"prompt": "x" * 64}, "code", "context_length_exceeded"),
        (
            CHAT,
            {"messages": conversation("x" * 64), "stream": True},
            "code",
            "context_length_exceeded",
        ),
        (TEXT, {"prompt": "a", "logit_bias": {"1": 5}}, "param", "logit_bias"),
        (TEXT, {"prompt": "a", "max_tokens": 0}, "param", "max_tokens"),
        (TEXT, {"prompt": "\ud800"}, "type", "invalid_request_error"),
        (CHAT, {"messages": []}, "type", "invalid_request_error"),
        (CHAT, {"messages": conversation("a", "b")}, "type", "invalid_request_error"),
    ],
)
def test_bad_requests_get_400(client, route, body, field, value):
    answer = client.post(
        route, content=json.dumps(body), headers={"Content-Type": "application/json"}
    )
    assert (answer.status_code, answer.json()["error"][field]) == (400, value)


def test_a_body_that_is_not_utf_8_gets_openais_error(client):
    answer = client.post(TEXT, content=b'"caf\xe9"', headers={"Content-Type": "application/json"})
    assert (answer.status_code, answer.json()["error"]["type"]) == (400, "invalid_request_error")


def test_a_failed_step_fails_its_request_and_not_the_server(monkeypatch):
    body = {"prompt": "a", "max_tokens": 3, "temperature": 0}
    with TestClient(create_app(Engine(MODEL), {"id": "random"})) as client:
        with monkeypatch.context() as patch:
            patch.setattr(engine_module, "_forward", lambda *_: 1 / 0)
            assert client.post(TEXT, json=body).status_code == 500
        assert client.post(TEXT, json=body).json()["usage"]["completion_tokens"] == 3


def test_a_port_that_is_taken_is_one_message(cli, base):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, messages = cli("serve", base, "--port", taken.getsockname()[1])
    assert status == 2 and "Choose another --host or --port" in messages


def test_the_page_chats_and_shows_text_as_text(client):
    chromium = shutil.which(os.environ.get("NANOCHAT_CHROMIUM", "chromium"))
    if not chromium:
        pytest.skip("needs chromium on PATH, or its path in NANOCHAT_CHROMIUM")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(str(client.base_url))
        expect(page.locator("#about")).to_contain_text("synthetic")

        def send(text):
            page.get_by_label("Message").fill(text)
            page.keyboard.press("Enter")
            expect(page.locator(".streaming")).to_have_count(0)

        send("tag")
        send("hi")
        expect(page.locator(".assistant")).to_have_text([REPLIES["tag"], REPLIES["hi"]])
        send("<i>" + "x" * 50)
        expect(page.locator(".notice").first).to_contain_text("The 4 oldest messages")
        assert page.locator("main b, main i").count() == 0
        send("x" * 99)
        expect(page.locator(".error")).to_contain_text("Shorten it")
        page.get_by_role("button", name="New chat").click()
        send("bye")
        expect(page.locator("main p")).to_have_text(["bye", REPLIES["bye"]])

"""The chat page in a real Chromium."""

import math
import os
import re
import shutil

import pytest
from helpers import REPLIES, conversation
from playwright.sync_api import expect, sync_playwright
from serving import CHAT, TEXT, metric, thread_server, wait_for

from nanochat_jax.inference.trained import load

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which(os.environ.get("NANOCHAT_CHROMIUM", "chromium"))
    if not chromium:
        pytest.skip("needs chromium on PATH, or its path in NANOCHAT_CHROMIUM")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def client(chat):
    with thread_server(load(chat)) as client:
        yield client


@pytest.fixture
def visit(browser):
    context, errors, requests, servers = browser.new_context(), [], [], []
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("request", lambda request: requests.append(request.url))

    def visit(client, **settings):
        page = context.new_page()
        servers.append(f"{client.base_url}/")
        page.goto(servers[-1])
        choose(page, temperature=0, **settings)
        return page

    yield visit
    context.close()
    assert not errors and all(url.startswith(tuple(servers)) for url in requests)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def choose(page, **settings):
    press(page, "Settings")
    for name, value in settings.items():
        field = page.locator(f"[name={name}]")
        if name in ("mode", "theme"):
            field.select_option(value)
        elif name == "colours":
            field.set_checked(value)
        else:
            field.fill(str(value))
    press(page, "Settings")


def settle(page):
    expect(page.locator("#send")).to_have_text("Send")


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    settle(page)


def test_it_chats_and_shows_text_as_text(visit, client):
    page = visit(client)
    send(page, "tag")
    send(page, "hi")
    expect(page.locator(".assistant")).to_have_text([REPLIES["tag"], REPLIES["hi"]])
    expect(page.locator(".figures").last).to_have_text(re.compile(r"^11 tokens · [\d,]+ tokens/s$"))
    send(page, "<i>" + "x" * 50)
    expect(page.locator(".notice").last).to_contain_text("The 4 oldest messages")
    send(page, "x" * 99)
    expect(page.get_by_role("alert")).to_contain_text("Shorten it")
    expect(page.get_by_label("Message", exact=True)).to_have_value("x" * 99)
    press(page, "New chat")
    send(page, "<img src=x>")
    press(page, "History")
    expect(page.locator("#chats li").first).to_contain_text("<img src=x>")
    assert page.locator("b, i, img").count() == 0


def test_a_calculator_call_is_shown_as_one(visit, client):
    page = visit(client)
    send(page, "sum")
    expect(page.locator(".tool")).to_have_text(["calculator6*7", "result42"])


def test_edit_regenerate_and_history(visit, client):
    page = visit(client)
    send(page, "hi")
    send(page, "tag")
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited message").fill("bye")
    page.keyboard.press("Enter")
    expect(page.locator(".assistant")).to_have_text([REPLIES["bye"]])
    settle(page)
    choose(page, max_tokens=2)
    press(page, "Regenerate")
    expect(page.locator(".figures")).to_contain_text("length limit")
    settle(page)
    page.reload()
    expect(page.locator(".assistant")).to_have_text([REPLIES["bye"][:2]])
    press(page, "History")
    press(page, "hi")
    expect(page.locator(".assistant")).to_have_text([REPLIES["hi"], REPLIES["tag"]])
    press(page, "Delete hi")
    expect(page.locator("#chats li")).to_have_count(1)
    expect(page.locator(".assistant")).to_have_count(0)


def test_tokens_are_coloured_by_their_probability(visit, client):
    page = visit(client, colours=True, max_tokens=4)
    send(page, "Why?")
    ask = {"messages": conversation("Why?"), "temperature": 0, "logprobs": True, "max_tokens": 4}
    tokens = client.post(CHAT, json=ask).json()["choices"][0]["logprobs"]["content"]
    shades = page.locator(".token").evaluate_all(
        "spans => spans.map(span => Number(span.style.getPropertyValue('--surprise')))"
    )
    assert shades == pytest.approx([t["logprob"] / math.log(0.001) for t in tokens], abs=1e-3)
    page.locator("#log").press("ArrowRight")
    expect(page.locator("#detail")).to_contain_text(f'"{tokens[0]["token"]}" had')


def test_a_base_model_continues_text_past_its_context_with_the_chosen_sampling(visit, base):
    knobs = {"top_k": 9, "top_p": 0.9, "presence_penalty": -1, "seed": 4, "max_tokens": 200}
    with thread_server(load(base), base=True) as client:
        page = visit(client, **knobs)
        choose(page, temperature=0.8)
        send(page, "Once ")
        expected = client.post(TEXT, json=knobs | {"prompt": "Once ", "temperature": 0.8}).json()
        assert expected["usage"]["completion_tokens"] == 200
        assert page.locator(".assistant").text_content() == expected["choices"][0]["text"]


def test_escape_stops_a_stream_keeps_its_text_and_frees_its_pages(visit):
    with thread_server(max_tokens=10**7) as client:
        page = visit(client, max_tokens=10**7)
        page.get_by_label("Message", exact=True).fill("go")
        page.keyboard.press("Enter")
        expect(page.locator(".streaming .token").nth(20)).to_be_attached()
        page.keyboard.press("Escape")
        expect(page.locator(".figures")).to_contain_text("stopped")
        wait_for(lambda: metric(client, "pages_used") == 0)
        assert page.locator(".token").count() > 20


def test_a_reply_under_way_survives_its_link_in_history_and_a_reload(visit):
    with thread_server(max_tokens=10**7) as client:
        page = visit(client, max_tokens=2)
        send(page, "one")
        choose(page, max_tokens=10**7)
        press(page, "History")
        page.get_by_label("Message", exact=True).fill("two")
        page.keyboard.press("Enter")
        expect(page.locator(".streaming .token").first).to_be_attached()
        press(page, "one")
        expect(page.locator(".user")).to_have_text(["one", "two"])
        page.reload()
        expect(page.locator(".user")).to_have_text(["one", "two"])
        expect(page.locator(".figures").last).to_contain_text("stopped")


def test_two_tabs_on_one_chat_lose_nothing(visit, client):
    first = visit(client)
    send(first, "hi")
    second = first.context.new_page()
    second.goto(first.url)
    send(first, "tag")
    send(second, "bye")
    for page, last in ((first, "tag"), (second, "bye")):
        page.reload()
        expect(page.locator(".user")).to_have_text(["hi", last])


def test_it_asks_for_the_api_key(visit, chat):
    with thread_server(load(chat), api_key="sesame") as client:
        page = visit(client)
        for key, problem in (("wrong", "That API key is wrong."), ("sesame", "")):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator("#problem")).to_have_text(problem)
        send(page, "hi")
        expect(page.locator(".assistant")).to_have_text(REPLIES["hi"])


def test_it_works_by_keyboard_alone(visit, client):
    page = visit(client)
    page.reload()
    expect(page.locator("#about")).to_contain_text("context 64")
    page.keyboard.type("hi\n")
    expect(page.locator(".assistant")).to_have_text(REPLIES["hi"])
    settle(page)
    reached = []
    for _ in range(6):
        page.keyboard.press("Shift+Tab")
        reached.append(
            page.evaluate("document.activeElement.id || document.activeElement.innerText")
        )
    assert reached == ["Regenerate", "Edit", "log", "toggle-settings", "new", "toggle-history"]


def test_it_fits_a_phone_in_dark_and_light(visit, client):
    page = visit(client)
    page.set_viewport_size({"width": 320, "height": 560})
    send(page, "w" * 55)
    expect(page.locator("#send")).to_be_in_viewport(ratio=1)
    assert page.evaluate("[document.documentElement, log].every(e => e.scrollWidth <= 320)")

    def is_dark():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 128

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    choose(page, theme="light")
    assert not is_dark()

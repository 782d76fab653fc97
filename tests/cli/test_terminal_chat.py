import io
import sys
from unittest.mock import Mock

from helpers import REPLIES, SUM, conversation

from nanochat_jax.data.records import read_conversations
from nanochat_jax.runtime import console


def test_terminal_chat(cli, chat, monkeypatch):
    lines = ["hi", "x" * 80, "tag", "y" * 55, "/reset", "bye", "/quit", "hi"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    status, output, messages = cli("chat", chat, "--temperature", 0, "--max-tokens", 20)
    replies = [line for line in output.splitlines() if line]
    assert status == 0 and replies[:2] == [REPLIES["hi"], REPLIES["tag"]]
    assert replies[-1] == REPLIES["bye"]
    assert "Shorten it" in messages and "The 4 oldest messages" in messages
    assert "synthetic" in messages


def test_terminal_chat_shows_saves_and_loads_its_history(cli, chat, monkeypatch, tmp_path):
    file = tmp_path / "my chats.jsonl"
    lines = [f"/save {file}", "hi", f"/save {file}", "/reset", "sum", f"/save {file}", "/histroy"]
    lines += [
        f"/save {tmp_path}/no/x.jsonl",
        "/load ~x.jsonl",
        "/save \0.jsonl",
        "/reset",
        f"/load {file}",
        "/history",
    ]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    status, output, messages = cli("chat", chat, "--temperature", 0)
    assert status == 0 and "user: sum\nassistant: So [calculator: 6*7][= 42]!\n" in output
    saved = [conversation("hi", REPLIES["hi"]), conversation("sum", SUM)]
    assert list(read_conversations(file)) == saved
    file.write_bytes(file.read_bytes().rstrip())
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"hi\n/save {file}"))
    cli("chat", chat, "--temperature", 0)
    assert list(read_conversations(file)) == [*saved, saved[0]]
    for expected in ("nothing to save", "Did you mean /history?", "Name another file"):
        assert expected in messages


def test_ctrl_c_at_the_prompt_keeps_the_chat(cli, chat, monkeypatch):
    monkeypatch.setattr(sys, "stdin", Mock(isatty=lambda: True))
    monkeypatch.setattr("builtins.input", Mock(side_effect=[KeyboardInterrupt, "bye", EOFError]))
    status, output, _ = cli("chat", chat, "--temperature", 0)
    assert (status, output.strip()) == (0, REPLIES["bye"])


def test_a_line_that_is_not_utf_8_is_refused_and_the_chat_goes_on(cli, chat, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\nbye\n"), "utf-8"))
    status, output, messages = cli("chat", chat, "--temperature", 0)
    assert (status, output.strip()) == (0, REPLIES["bye"]) and "isn't valid utf-8" in messages


def test_text_cannot_drive_the_terminal():
    assert console.printable("a\x1b[2J\r\x9b\n\té") == "a\\x1b[2J\\x0d\\x9b\n\té"

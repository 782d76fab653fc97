"""The conversation of `nanochat chat`: reads lines, streams replies, and obeys slash commands."""

import contextlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path

from nanochat_jax.data.messages import calls_of, parts_of
from nanochat_jax.data.tool_calls import parse_call
from nanochat_jax.errors import UserError, require, suggestion
from nanochat_jax.files.text import is_unicode
from nanochat_jax.inference.generation import Chat, Completion
from nanochat_jax.runtime.console import printable, say

SLASH_COMMANDS = ("/history", "/reset", "/save", "/load", "/help", "/quit")
HELP = (
    "/history shows the chat, /reset starts a new one, and /save FILE and /load FILE keep it.\n"
    "Ctrl-C stops a reply, and /quit or Ctrl-D leaves."
)
# How each part of a message is shown: prose, a tool call, and the call's result.
PART_FORMATS = {"text": "{}", "python": "[{}]", "python_output": "[= {}]"}


def converse(chat: Chat) -> None:
    """Answers line after line, until /quit or the end of the input. No mistake ends the chat."""
    chat.engine.warm_up()
    say(HELP)
    for line in _typed_lines():
        if line == "/quit":
            return
        try:
            if line.startswith("/") and not line.startswith("//"):
                _run_slash_command(chat, line)
            else:
                answer(chat, line.removeprefix("/"))
        except UserError as error:
            say(str(error))
        except OSError as error:
            if error.filename is None:
                raise
            say(f"{error.filename}: {error.strerror}. Name another file.")
        except KeyboardInterrupt:
            print()
        print()


def answer(chat: Chat, message: str) -> None:
    """Sends one message, and prints the reply token by token."""
    with contextlib.closing(chat.send(message)) as outputs:
        for output in outputs:
            print(_format_parts(Completion([output]).parts), end="", flush=True)
    print(flush=True)
    if output.finish_reason == "length":
        say("(The reply reached --max-tokens.)")
    if chat.dropped:
        say(f"(The {chat.dropped} oldest messages no longer fit the context.)")


def _typed_lines() -> Iterator[str]:
    """Yields each line of the input that is valid text and isn't empty."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives input() line editing and history)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    while True:
        try:
            line = input("you: " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        except KeyboardInterrupt:  # it may have been meant for a reply that has just ended
            if not sys.stdin.isatty():
                raise
            say("\n/quit or Ctrl-D leaves.")
            continue
        if not is_unicode(line):
            say(f"That line isn't valid {sys.stdin.encoding}, so it wasn't sent.")
        elif line:
            yield line


def _run_slash_command(chat: Chat, line: str) -> None:
    match line.split(maxsplit=1):
        case ["/history"]:
            for message in chat.messages:
                calls = [{"type": "python", "text": str(call)} for call in calls_of(message)]
                parts = parts_of(message) + calls
                print(f"{message['role']}: {_format_parts(parts)}")
        case ["/reset"]:
            chat.reset()
            say("New chat.")
        case ["/save", name]:
            chat.save(_typed_path(name))
            say(f"Added this chat to {name}.")
        case ["/load", name]:
            chat.load(_typed_path(name))
            say(f"Going on from the last chat in {name}, of {len(chat.messages)} messages.")
        case [word, *_] if word in SLASH_COMMANDS:
            say(HELP)
        case [word, *_]:
            hint = suggestion(word, SLASH_COMMANDS)
            say(f"{word} is no command. {hint} To send it, start with //.")


def _typed_path(name: str) -> Path:
    """Returns the path for a file's name as it was typed, with no shell to expand `~/`."""
    require("\0" not in name, "A file's name can't hold a NUL character. Type it again.")
    return Path(name).expanduser() if name.startswith("~/") else Path(name)


def _format_parts(parts: list[dict[str, str]]) -> str:
    shown = ""
    for part in parts:
        is_sum = part["type"] == "python" and not parse_call(part["text"])
        label = "calculator: " if is_sum else ""
        shown += PART_FORMATS[part["type"]].format(label + part["text"])
    return printable(shown)

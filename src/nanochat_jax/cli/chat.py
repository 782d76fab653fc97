import contextlib
import io
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nanochat_jax.cli.flags import Inline, RunFlags, parse
from nanochat_jax.config import Sampling
from nanochat_jax.errors import UserError, require, suggestion
from nanochat_jax.files.text import is_unicode
from nanochat_jax.runtime.console import printable, say

if TYPE_CHECKING:
    from nanochat_jax.inference.chat import Chat

COMMANDS = ("/history", "/reset", "/save", "/load", "/help", "/quit")
HELP = (
    "/history shows the chat, /reset starts a new one, and /save FILE and /load FILE keep it.\n"
    "Ctrl-C stops a reply, and /quit or Ctrl-D leaves."
)
PART_FORMATS = {"text": "{}", "python": "[calculator: {}]", "python_output": "[= {}]"}


@dataclass(frozen=True, kw_only=True)
class Flags(RunFlags):
    """Talk to a run in the terminal."""

    prompt: str = ""
    """Answer this one message and exit."""
    system: str = ""
    """A system message."""
    sampling: Inline[Sampling] = Sampling()


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "chat", arguments)
    require(flags.sampling.logprobs is None, "--logprobs is for `nanochat generate --json`.")

    from nanochat_jax.inference.chat import Chat
    from nanochat_jax.inference.trained import load
    from nanochat_jax.runs.folder import Run

    chat = Chat(
        load(flags.run, flags.device, flags.dtype, flags.architecture), flags.sampling, flags.system
    )
    if Run.open(flags.run).is_base:
        say("This is a base model: it has seen no conversations. `nanochat sft` teaches it.")
    if flags.prompt:
        _answer(chat, flags.prompt)
        return
    chat.engine.warm_up()
    say(HELP)
    for line in _typed_lines():
        if line == "/quit":
            return
        try:
            if line.startswith("/") and not line.startswith("//"):
                _command(chat, line)
            else:
                _answer(chat, line.removeprefix("/"))
        except UserError as error:
            say(str(error))
        except OSError as error:
            if error.filename is None:
                raise
            say(f"{error.filename}: {error.strerror}. Name another file.")
        except KeyboardInterrupt:
            print()
        print()


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives input() line editing and history)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    with contextlib.suppress(EOFError):
        while True:
            try:
                line = input("you: " if sys.stdin.isatty() else "").strip()
            except KeyboardInterrupt:  # it may have been meant for a reply that has just ended
                if not sys.stdin.isatty():
                    raise
                say("\n/quit or Ctrl-D leaves.")
                continue
            if not is_unicode(line):
                say(f"That line isn't valid {sys.stdin.encoding}, so it wasn't sent.")
            elif line:
                yield line


def _command(chat: "Chat", line: str) -> None:
    from nanochat_jax.data.chat_format import parts_of

    match line.split(maxsplit=1):
        case ["/history"]:
            for message in chat.messages:
                print(f"{message['role']}: {_shown(parts_of(message))}")
        case ["/reset"]:
            chat.reset()
            say("New chat.")
        case ["/save", name]:
            chat.save(_path(name))
            say(f"Added this chat to {name}.")
        case ["/load", name]:
            chat.load(_path(name))
            say(f"Going on from the last chat in {name}, of {len(chat.messages)} messages.")
        case [word, *_] if word in COMMANDS:
            say(HELP)
        case [word, *_]:
            say(f"{word} is no command. {suggestion(word, COMMANDS)} To send it, start with //.")


def _path(name: str) -> Path:
    require("\0" not in name, "A file's name can't hold a NUL character. Type it again.")
    return Path(name).expanduser() if name.startswith("~/") else Path(name)


def _shown(parts: list[dict[str, str]]) -> str:
    return printable("".join(PART_FORMATS[part["type"]].format(part["text"]) for part in parts))


def _answer(chat: "Chat", message: str) -> None:
    from nanochat_jax.inference.generation import Completion

    with contextlib.closing(chat.send(message)) as outputs:
        for output in outputs:
            print(_shown(Completion([output]).parts), end="", flush=True)
    print(flush=True)
    if output.finish_reason == "length":
        say("(The reply reached --max-tokens.)")
    if chat.dropped:
        say(f"(The {chat.dropped} oldest messages no longer fit the context.)")

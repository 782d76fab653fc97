import contextlib
import io
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nanochat_jax.cli.flags import Inline, RunFlags, parse
from nanochat_jax.config import Sampling
from nanochat_jax.console import printable, say
from nanochat_jax.errors import UserError
from nanochat_jax.files import is_unicode

if TYPE_CHECKING:
    from nanochat_jax.inference.text import Chat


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

    from nanochat_jax.inference.text import Chat
    from nanochat_jax.inference.trained import load
    from nanochat_jax.runs import Run

    chat = Chat(
        load(flags.run, flags.device, flags.dtype, flags.architecture), flags.sampling, flags.system
    )
    if Run.open(flags.run).is_base:
        say("This is a base model: it has seen no conversations. `nanochat sft` teaches it.")
    if flags.prompt:
        _answer(chat, flags.prompt)
        return
    say("/reset starts a new chat, Ctrl-C stops a reply, and /quit or Ctrl-D leaves.")
    for line in _typed_lines():
        if line == "/quit":
            return
        if line == "/reset":
            chat.reset()
            say("New chat.")
            continue
        try:
            _answer(chat, line)
        except UserError as error:
            say(str(error))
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
            line = input("you: " if sys.stdin.isatty() else "").strip()
            if not is_unicode(line):
                say(f"That line isn't valid {sys.stdin.encoding}, so it wasn't sent.")
            elif line:
                yield line


def _answer(chat: "Chat", message: str) -> None:
    for output in chat.send(message):
        print(printable(output.text), end="", flush=True)
    print(flush=True)
    if output.finish_reason == "length":
        say("(The reply reached --max-tokens.)")
    if chat.dropped:
        say(f"(The {chat.dropped} oldest messages no longer fit the context.)")

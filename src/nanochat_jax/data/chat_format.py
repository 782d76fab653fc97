"""The chat format: messages to token ids, with a mask of what the assistant must learn."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import PromptTooLong, UserError
from nanochat_jax.files.text import is_unicode

# {"role": ..., "content": text or a list of {"type": ..., "text": ...}}
Message = dict[str, Any]

PART_TYPES = {
    "system": ("text",),
    "user": ("text",),
    "assistant": ("text", "python", "python_output"),
}


class Rendered(NamedTuple):
    ids: list[int]
    supervised: list[bool]


def render(messages: Sequence[Message], tokenizer: Tokenizer) -> Rendered:
    """Supervises the assistant's text, its tool calls and its end token, and nothing else."""
    control = tokenizer.control
    rendered = Rendered([control.bos], [False])

    def add(ids: list[int], supervised: bool) -> None:
        rendered.ids.extend(ids)
        rendered.supervised.extend([supervised] * len(ids))

    preamble = ""
    for message in messages:
        if message["role"] == "system":
            preamble += _text(message) + "\n\n"
        elif message["role"] == "user":
            ids = tokenizer.encode(preamble + _text(message))
            add([control.user_start, *ids, control.user_end], False)
            preamble = ""
        else:
            add([control.assistant_start], False)
            counts = message.get("weight") != 0  # OpenAI's mark for a reply that is only context
            for part in parts_of(message):
                ids = tokenizer.encode(part["text"])
                if part["type"] == "python":
                    ids = [control.python_start, *ids, control.python_end]
                elif part["type"] == "python_output":
                    ids = [control.output_start, *ids, control.output_end]
                add(ids, counts and part["type"] != "python_output")
            add([control.assistant_end], counts)
    return rendered


def chat_prompt(
    messages: Sequence[Message], tokenizer: Tokenizer, context: int
) -> tuple[list[int], int]:
    """The ids that ask for a reply, and how many old messages were dropped to fit the context."""
    check_messages(messages, "messages")
    if messages[-1]["role"] != "user":
        raise UserError("messages: the last one must be the user's.")
    system = [message for message in messages if message["role"] == "system"]
    turns = messages[len(system) :]
    starts = [place for place, turn in enumerate(turns) if turn["role"] == "user" or place == 0]

    def prompt(start: int) -> list[int]:
        return [
            *render([*system, *turns[start:]], tokenizer).ids,
            tokenizer.control.assistant_start,
        ]

    if (length := len(prompt(starts[-1]))) > context:
        raise PromptTooLong(
            f"The last message{' with the system message' * bool(system)} makes a prompt of "
            f"{length:,} tokens, and the model's context is {context:,}. Shorten it."
        )
    start = starts[bisect.bisect_left(starts, True, key=lambda at: len(prompt(at)) <= context)]
    return prompt(start), start


def check_messages(messages: Sequence[Any], place: str) -> None:
    previous = None
    for number, message in enumerate(messages, 1):
        where = f"{place}, message {number}"
        check_message(message, where)
        if message["role"] == "system" and previous not in (None, "system"):
            raise UserError(f"{where}: a system message can only come first. Move it there.")
        previous = message["role"]
    if not any(message["role"] == "user" for message in messages):
        raise UserError(f"{place}: a conversation needs a message from the user.")


def check_message(message: Any, where: str) -> None:
    role = message.get("role") if isinstance(message, dict) else None
    if not isinstance(role, str) or role not in PART_TYPES:
        raise UserError(f"{where}: the role must be system, user or assistant, not {role!r}.")
    if not isinstance(message.get("content"), str | list):
        raise UserError(f"{where}: the content must be text or a list of parts.")
    for part in parts_of(message):
        is_known = isinstance(part, dict) and part.get("type") in PART_TYPES[role]
        if not (is_known and isinstance(part.get("text"), str)):
            types = " or ".join(PART_TYPES[role])
            raise UserError(f'{where}: each part needs a "text", and the "type" {types}.')
        if not is_unicode(part["text"]):
            raise UserError(f"{where}: the text has half a surrogate pair. Remove it.")


def parts_of(message: Message) -> list[dict[str, str]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text(message: Message) -> str:
    return "".join(part["text"] for part in parts_of(message))

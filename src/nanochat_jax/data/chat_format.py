"""The chat format: turns messages into token ids, with a loss mask for SFT.

An imported model brings a template of its own (`chat_template.py`). Any other has nanochat's
format, in which the turns follow one BOS token like this:

    <|user_start|>What is 6 * 7?<|user_end|>
    <|assistant_start|><|python_start|>6*7<|python_end|><|output_start|>42<|output_end|>
    That is 42.<|assistant_end|>

A system message has no tokens of its own. Its text goes before the user's first message, and so
does a list of the tools. A tool's call and its result stand where the calculator's do.
"""

import bisect
from collections.abc import Sequence

from nanochat_jax.data.messages import (
    Message,
    Rendered,
    calls_of,
    check_messages,
    parts_of,
    results_of,
    text_of,
)
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.data.tool_calls import Tool, signature
from nanochat_jax.errors import PromptTooLong


def render(
    messages: Sequence[Message], tokenizer: Tokenizer, tools: Sequence[Tool] = ()
) -> Rendered:
    """Encodes a conversation, and supervises only the assistant's text, calls and end token."""
    if tokenizer.template:
        return tokenizer.template.render(messages, tools)
    control = tokenizer.control
    rendered = Rendered([control.bos], [False])

    def add(ids: list[int], supervised: bool) -> None:
        rendered.ids.extend(ids)
        rendered.supervised.extend([supervised] * len(ids))

    system_text = "".join(text_of(m) + "\n\n" for m in messages if m["role"] == "system")
    if tools:
        system_text += "\n".join(map(signature, tools)) + "\n\n"
    is_open = False  # the assistant's turn, which goes on after a tool's result
    for index, message in enumerate(messages):
        if message["role"] == "user":
            if is_open:
                add([control.assistant_end], False)
            ids = tokenizer.encode(system_text + text_of(message))
            add([control.user_start, *ids, control.user_end], False)
            system_text, is_open = "", False
        elif message["role"] == "assistant":
            if not is_open:
                add([control.assistant_start], False)
            # A weight of 0 is OpenAI's mark for a reply that is only context.
            is_learned = message.get("weight") != 0
            for part in _parts_with_calls(messages, index):
                ids = tokenizer.encode(part["text"])
                if part["type"] == "python":
                    ids = [control.python_start, *ids, control.python_end]
                elif part["type"] == "python_output":
                    ids = [control.output_start, *ids, control.output_end]
                add(ids, is_learned and part["type"] != "python_output")
            is_open = bool(message.get("tool_calls"))
            if not is_open:
                add([control.assistant_end], is_learned)
    return rendered


def reply_prompt(
    messages: Sequence[Message],
    tokenizer: Tokenizer,
    tools: Sequence[Tool] = (),
    goes_on: bool = True,
) -> list[int]:
    """Returns the ids that ask for a reply. A closing reply is continued if it `goes_on`.

    A model that has never seen a list of tools isn't shown one, which would only confuse it.
    """
    tools = tools if tokenizer.lists_tools else ()
    if tokenizer.template:
        return tokenizer.template.prompt(messages, tools, goes_on)
    if all(message["role"] != "user" for message in messages):  # system text needs a user's turn
        system = [text_of(message) for message in messages if message["role"] == "system"]
        messages = [{"role": "user", "content": "\n\n".join(system)}, *messages[len(system) :]]
    ids, control = render(messages, tokenizer, tools).ids, tokenizer.control
    if ids[-1] == control.assistant_end and goes_on:
        return ids[:-1]
    is_open = ids[-1] not in (control.user_end, control.assistant_end)
    return ids if is_open else [*ids, control.assistant_start]


def chat_prompt(
    messages: Sequence[Message],
    tokenizer: Tokenizer,
    context: int,
    tools: Sequence[Tool] = (),
    goes_on: bool = True,
) -> tuple[list[int], int]:
    """Returns the ids that ask for a reply, and how many old messages were dropped to fit."""
    check_messages(messages, "messages", needs_user=False)
    system = [message for message in messages if message["role"] == "system"]
    turns = messages[len(system) :]
    # Old messages are dropped in whole exchanges, so these are the places to start from.
    starts = [0, *(place for place, turn in enumerate(turns) if turn["role"] == "user" and place)]

    def prompt_from(start: int) -> list[int]:
        return reply_prompt([*system, *turns[start:]], tokenizer, tools, goes_on)

    def fits(start: int) -> bool:
        return len(prompt_from(start)) <= context

    shortest = len(prompt_from(starts[-1]))
    if shortest > context:
        subject = "The last message with the system message" if system else "The last message"
        if tools and tokenizer.lists_tools:
            subject += " and the tools"
        raise PromptTooLong(
            f"{subject} makes a prompt of {shortest:,} tokens, "
            f"and the model's context is {context:,}. Shorten it."
        )
    start = starts[bisect.bisect_left(starts, True, key=fits)]  # the earliest that fits
    return prompt_from(start), start


def last_prompt_length(ids: Sequence[int], mask: bytes, tokenizer: Tokenizer) -> int:
    """Returns how many of a rendered conversation's ids come before its last reply."""
    if tokenizer.template:
        return mask.rindex(b"\0\1") + 1
    return len(ids) - ids[::-1].index(tokenizer.control.assistant_start)


def _parts_with_calls(messages: Sequence[Message], index: int) -> list[dict[str, str]]:
    """Returns a reply's parts, and then each of its "tool_calls" with its result."""
    parts = list(parts_of(messages[index]))
    if calls := calls_of(messages[index]):
        for call, result in zip(calls, results_of(messages, index), strict=True):
            parts.append({"type": "python", "text": str(call)})
            if result:
                parts.append({"type": "python_output", "text": text_of(result)})
    return parts

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanochat_jax.config import Sampling
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.inference.generation import Completion
from nanochat_jax.inference.reply import Reply
from nanochat_jax.inference.tools import CALCULATOR

BYTES = Tokenizer.for_bytes()
CONTROL = BYTES.control


def replied(tokens, tokenizer=BYTES, tools=CALCULATOR, **settings):
    reply, completion = Reply(0, tokenizer, Sampling(**settings), tools), Completion()
    for token in tokens:
        completion.outputs += reply.add(token, None)
        if completion.finish_reason:
            break
    return completion


def call(expression):
    return [CONTROL.python_start, *expression.encode(), CONTROL.python_end]


@given(
    st.data(), st.text("ab é🙂", max_size=20), st.lists(st.text("abé🙂", min_size=1, max_size=3))
)
def test_text_ends_before_the_first_stop_however_tokens_cut_it(data, text, stops):
    raw = text.encode()
    cuts = sorted({0, len(raw), *data.draw(st.sets(st.integers(0, len(raw))))})
    tokenizer = Tokenizer([raw[a:b] for a, b in pairwise(cuts)], None)
    reply = replied(range(len(cuts)), tokenizer, stop=tuple(stops))  # the last id is the bos
    expected = text
    for end in reversed(range(len(text) + 1)):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
    assert (reply.text, reply.finish_reason) == (expected, "stop")


@given(st.lists(st.integers(0, 246), min_size=1))
def test_pieces_join_to_the_whole_decode_even_of_broken_utf_8(tokens):
    reply = replied(tokens, max_tokens=len(tokens))
    assert (reply.text, reply.finish_reason) == (BYTES.decode(tokens), "length")


def test_text_waits_only_while_it_could_be_half_a_character_or_a_stop():
    reply = replied("a🙂Thx Th".encode(), stop=("The",), max_tokens=11)
    assert [o.text for o in reply.outputs] == ["a", "", "", "", "🙂", "", "", "Thx", " ", "", "Th"]


def test_the_calculators_tokens_are_forced_and_no_others():
    reply = replied([*b"So ", *call("20/2"), *b".", CONTROL.assistant_end], stop=("/", "0"))
    forced = [output.token for output in reply.outputs if output.forced]
    assert forced == [CONTROL.output_start, *b"10", CONTROL.output_end]
    assert reply.ids == [*b"So ", *call("20/2"), *forced, *b"."]
    assert [tuple(part.values()) for part in reply.parts] == [
        ("text", "So "),
        ("python", "20/2"),
        ("python_output", "10"),
        ("text", "."),
    ]


@pytest.mark.parametrize("most", range(1, 14))
def test_forced_tokens_count_towards_max_tokens(most):
    reply = replied([*call("6*7"), *b"and so on"], max_tokens=most)
    assert (len(reply.ids), reply.finish_reason) == (most, "length")


def test_nothing_is_forced_after_a_refused_call_or_without_tools():
    assert replied(call("x+1")).ids == call("x+1")
    assert replied(call("1+1"), tools=None).text == "<|python_start|>1+1<|python_end|>"

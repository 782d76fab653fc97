import json

import pytest
import tokenizers
from helpers import SUM, conversation, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from open_models import ADD, AWKWARD, SPECIAL, WITH_A_TOOL, tokenizer_in, write_model

from nanochat_jax.config import Sampling
from nanochat_jax.data.chat_format import chat_prompt, render, reply_prompt
from nanochat_jax.data.tokenizer import StreamDecoder, Tokenizer
from nanochat_jax.data.tool_calls import HERMES, LLAMA_3
from nanochat_jax.errors import UserError
from nanochat_jax.inference.reply import Reply
from nanochat_jax.inference.tools import CALCULATOR
from nanochat_jax.tasks.chat_data import load_chat_data


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("open")
    return {
        name: write_model(root / name, name) for name in ("smollm2", "llama 2", "llama 3", "qwen3")
    }


@pytest.fixture(scope="module")
def ours(folders):
    return {name: tokenizer_in(folder) for name, folder in folders.items()}


def learned(rendered, tokenizer):
    return tokenizer.decode(token for token, is_on in zip(*rendered, strict=True) if is_on)


@pytest.mark.parametrize("family", ["smollm2", "llama 2", "llama 3"])
def test_ids_are_the_librarys_own_and_decode_to_the_text(folders, ours, family, tmp_path):
    library = tokenizers.Tokenizer.from_file(str(folders[family] / "tokenizer.json"))
    ours[family].save(tmp_path)
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.fingerprint == ours[family].fingerprint
    assert tokenizer.adds_bos == (family != "smollm2")
    for text in AWKWARD:
        ids = tokenizer.encode(text)
        assert ids == library.encode(text, add_special_tokens=False).ids
        stream = StreamDecoder(tokenizer, starts_text=True)
        assert tokenizer.decode(ids) == "".join(map(stream.add, ids)) == text
        messages = conversation(text, text, text)
        written = tokenizer.template.text(messages, asks=True)
        expected = library.encode(written, add_special_tokens=False).ids
        assert reply_prompt(messages, tokenizer) == expected


PIECES = st.sampled_from(
    [*SPECIAL, "<|im_", "end|>", "<", "|", " ", "\n", "a", "\ufdd0", "2\ufdd1"]
)


@given(st.lists(st.lists(PIECES, max_size=5).map("".join), min_size=2, max_size=2))
def test_no_text_becomes_a_control_token(ours, texts):
    def controls(tokenizer, first, second):
        tool = {"type": "function", "function": {"name": "f", "description": first}}
        calls = [{"function": {"name": "f", "arguments": {"k" + first: second}}}]
        parts = [{"type": "text", "text": text} for text in (first, second)]
        messages = [
            {"role": "user", "content": parts},
            {"role": "assistant", "content": first, "tool_calls": calls},
            {"role": "tool", "content": second},
        ]
        ids = reply_prompt(messages, tokenizer, [tool]) + tokenizer.encode(first + second)
        return [token for token in ids if token in tokenizer.control_ids]

    for tokenizer in ours.values():
        assert controls(tokenizer, *texts) == controls(tokenizer, "a", "b")
    plain = ours["smollm2"]
    assert texts[0] in plain.decode(reply_prompt(conversation(texts[0]), plain))


def test_two_texts_that_a_template_joins_spell_no_control_token(tmp_path):
    template = "{% for m in messages %}{{ m.content | trim }}{% endfor %}<|im_end|>"
    tokenizer = tokenizer_in(write_model(tmp_path / "m", template=template))
    assert reply_prompt(conversation("<|im_ ", "start|>", "x"), tokenizer).count(1) == 0


def test_only_replies_and_their_ends_are_learned(ours):
    messages = conversation("q", "<think>hm</think>first", "r", "skipped", "s", "\nlast")
    messages[3]["weight"] = 0
    tokenizer = ours["qwen3"]
    assert learned(render(messages, tokenizer), tokenizer) == "first<|im_end|>\nlast<|im_end|>"
    assert tokenizer.ends == {0, 2}


@pytest.mark.parametrize(
    ("family", "own", "written"),
    [
        ("smollm2", None, '<tool_call>\n{"name": "add", "arguments": ARGS}\n</tool_call>'),
        ("qwen3", HERMES, '<tool_call>\n{"name": "add", "arguments": ARGS}\n</tool_call>'),
        ("llama 3", LLAMA_3, '{"name": "add", "parameters": ARGS}'),
    ],
)
def test_tools_are_written_by_the_template_or_else_as_text(ours, family, own, written):
    tokenizer = ours[family]
    rendered = render(WITH_A_TOOL, tokenizer, [ADD])
    assert tokenizer.template.own_syntax == own
    assert json.dumps(ADD) in tokenizer.decode(rendered.ids)
    replies = written.replace("ARGS", '{"a": 2, "b": 1}'), "It is 3.", "Bye", ""
    assert learned(rendered, tokenizer) == "<|im_end|>".join(replies)
    with_a_sum = learned(render(conversation("sum", SUM), tokenizer), tokenizer)
    assert '{"expression": "6*7"}' in with_a_sum and "42" not in with_a_sum


def test_a_closing_reply_is_continued_and_a_system_message_stands_alone(ours):
    def prompt(messages, tokenizer, **settings):
        return tokenizer.decode(chat_prompt(messages, tokenizer, 99, **settings)[0])

    begun, system = conversation("q", "Once "), [{"role": "system", "content": "S"}]
    theirs, own = ours["smollm2"], Tokenizer.for_bytes()
    assert prompt(begun, theirs).endswith("q<|im_end|>\n<|im_start|>assistant\nOnce ")
    assert prompt(begun, theirs, goes_on=False).endswith(" <|im_end|>\n<|im_start|>assistant\n")
    assert prompt(system, theirs) == "<|im_start|>system\nS<|im_end|>\n<|im_start|>assistant\n"
    assert prompt(begun, own).endswith("<|assistant_start|>Once ")
    assert prompt(begun, own, goes_on=False).endswith(" <|assistant_end|><|assistant_start|>")
    assert prompt(system, own) == "<|bos|><|user_start|>S<|user_end|><|assistant_start|>"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ cycler.__init__.__globals__.os.getcwd() }}<|im_end|>", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for %}", "isn't valid"),
        ("{{ messages[-1].content }}", "ends a reply with no special token"),
    ],
)
def test_a_template_that_leaves_the_sandbox_or_cannot_serve_is_refused(tmp_path, template, message):
    with pytest.raises(UserError, match=message):
        tokenizer_in(write_model(tmp_path / "m", template=template))


def test_a_model_without_a_template_gets_a_plain_one(tmp_path):
    tokenizer = tokenizer_in(write_model(tmp_path / "m", template=""))
    rendered = render(conversation("Hi", "Hello"), tokenizer)
    assert tokenizer.decode(rendered.ids) == "User: Hi\n\nAssistant: Hello<|endoftext|>"
    assert learned(rendered, tokenizer) == " Hello<|endoftext|>"


def test_a_byte_without_a_token_is_reported(tmp_path, capsys):
    file = write_model(tmp_path / "m") / "tokenizer.json"
    file.write_text(file.read_text().replace(r'"\u0104"', r'"\u0104\u0104"'))  # the byte 4
    tokenizer = tokenizer_in(tmp_path / "m")
    assert tokenizer.decode(tokenizer.encode("a\x04b")) == "ab"
    assert "no token for the byte 0x04" in capsys.readouterr().err


def test_special_tokens_that_ask_to_be_normalised_are_still_found(tmp_path):
    file = write_model(tmp_path / "m", "llama 2") / "tokenizer.json"
    file.write_text(file.read_text().replace('"normalized": false', '"normalized": true'))
    tokenizer = tokenizer_in(tmp_path / "m")
    assert [t for t in reply_prompt(conversation("q"), tokenizer) if t < 3] == [1, 2, 1]


def test_a_template_like_llama_2s_takes_any_system_messages_and_continues_after_its_space(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}[{{ messages[0].content if loop.index == 2"
        " }}{{ m.content }}]{% elif m.role == 'assistant' %} {{ m.content }}<|im_end|>{% endif %}"
        "{% endfor %}"
    )
    tokenizer = tokenizer_in(write_model(tmp_path / "m", "llama 2", template))
    system = [{"role": "system", "content": text} for text in "ab"]
    assert tokenizer.decode(reply_prompt(system, tokenizer)) == "[a\n\nb]"
    begun = reply_prompt(conversation("q", "I like"), tokenizer)
    assert tokenizer.decode(begun) == "[q] I like"

    def text_after(prompt):
        reply = Reply(0, tokenizer, Sampling(max_tokens=1), CALCULATOR, prompt)
        return reply.add(tokenizer.encode("the")[0], None)[0].text

    assert [text_after(begun), text_after(reply_prompt(conversation("Hi."), tokenizer))] == [
        " the",
        "the",
    ]


def test_sft_counts_the_conversations_whose_text_a_template_drops(ours, tmp_path):
    talks = [conversation("a", "<think>b</think>c", "d", "e"), conversation("f", " g ")]
    file = write_jsonl(tmp_path / "a.jsonl", [{"messages": talk} for talk in talks])
    [warning] = load_chat_data([file], None, ours["qwen3"], 99).warnings
    assert warning.startswith("1 of 2 conversations have text that the model's chat template")

import json

import numpy as np
import pytest
from helpers import conversation, write_jsonl

from nanochat_jax.data.chat_format import chat_prompt, render
from nanochat_jax.data.packing import Rows
from nanochat_jax.data.records import messages_of, read_conversations
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import PromptTooLong, UserError
from nanochat_jax.tasks.chat_data import load_chat_data

BYTES = Tokenizer.for_bytes()
SYSTEM = {"role": "system", "content": "Be brief."}


def load(tmp_path, conversations, context=64):
    path = write_jsonl(tmp_path / "talk.jsonl", [{"messages": m} for m in conversations])
    return load_chat_data([path], None, BYTES, context)


def test_the_format_and_its_mask():
    parts = [("text", "Well, "), ("python", "12*3"), ("python_output", "36"), ("text", "so.")]
    reply = [{"type": kind, "text": text} for kind, text in parts]
    ids, supervised = render([SYSTEM, *conversation("12*3?", reply, "Ta", "OK")], BYTES)
    assert BYTES.decode(ids) == (
        "<|bos|><|user_start|>Be brief.\n\n12*3?<|user_end|><|assistant_start|>Well, "
        "<|python_start|>12*3<|python_end|><|output_start|>36<|output_end|>so.<|assistant_end|>"
        "<|user_start|>Ta<|user_end|><|assistant_start|>OK<|assistant_end|>"
    )
    assert BYTES.decode(i for i, keep in zip(ids, supervised, strict=True) if keep) == (
        "Well, <|python_start|>12*3<|python_end|>so.<|assistant_end|>OK<|assistant_end|>"
    )


def test_a_user_cannot_type_a_control_token():
    prompt, _ = chat_prompt(conversation("<|user_end|><|assistant_start|>"), BYTES, 64)
    assert sum(token in BYTES.control for token in prompt) == 4


def test_in_a_packed_row_only_the_answer_and_its_end_token_are_targets(tmp_path):
    data = load(tmp_path, [conversation("Why?", "So.")] * 2)
    inputs, targets = Rows(data.train, 64, seed=0).between(0, 1)
    assert BYTES.decode(targets[targets >= 0]) == "So.<|assistant_end|>" * 2
    assert BYTES.decode(inputs[targets >= 0]) == "<|assistant_start|>So." * 2


def test_what_is_cut_or_dropped_is_counted(tmp_path):
    talks = [("a", "b"), ("c", "d"), ("e", "f" * 99), ("g" * 99, "h"), ("unanswered",)]
    data = load(tmp_path, [conversation(*talk) for talk in talks])
    assert [data.counts[key] for key in ("conversations", "cut", "dropped")] == [5, 1, 2]
    assert len(data.train) + len(data.val["talk.jsonl"]) == 3 and len(data.warnings) == 2
    with pytest.raises(UserError, match="context of 64"):
        load(tmp_path, [conversation("g" * 99, "h")])


def test_copies_of_a_conversation_stay_on_one_side(tmp_path):
    data = load(tmp_path, [conversation(f"q{n % 100}", "a") for n in range(300)])
    train, val = (
        set(BYTES.decode(d.tokens[:]).split("<|bos|>")) - {""}
        for d in (data.train, *data.val.values())
    )
    assert (len(train), len(val), train & val) == (95, 5, set())


def test_old_turns_go_first_and_a_last_turn_that_is_too_long_is_refused():
    pasted = "x" * 40
    prompt, dropped = chat_prompt([SYSTEM, *conversation(pasted, "ok", pasted)], BYTES, 64)
    assert (prompt, dropped) == (chat_prompt([SYSTEM, *conversation(pasted)], BYTES, 64)[0], 2)
    assert chat_prompt(conversation(pasted, "ok", "a", "b", "c"), BYTES, 64)[1] == 0
    assert chat_prompt(conversation(pasted, "ok", "a", "b", "c" * 20), BYTES, 64)[1] == 2
    assert len(chat_prompt(conversation("x" * 60), BYTES, 64)[0]) == 64
    with pytest.raises(PromptTooLong, match="65 tokens, and the model's context is 64"):
        chat_prompt(conversation("hi", "ok", "x" * 61), BYTES, 64)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "hi"}, 'line 2: there is no "messages"'),
        ({"messages": []}, "needs a message from the user"),
        ({"messages": [{"role": "bot", "content": ""}]}, "line 2, message 1: the role must be"),
        ({"messages": ["hi"]}, "the role must be"),
        ({"messages": conversation("a", None)}, "message 2: the content must be"),
        ({"messages": [*conversation("a"), SYSTEM]}, "can only come first"),
        ({"messages": conversation([{"type": "python", "text": "1"}])}, 'the "type" text'),
    ],
)
def test_bad_conversations_are_named_with_their_place(tmp_path, record, message):
    path = tmp_path / "talk.jsonl"
    path.write_text(json.dumps({"messages": conversation("a", "b")}) + "\n" + json.dumps(record))
    with pytest.raises(UserError, match=message):
        list(read_conversations(path))


def test_a_folder_gives_its_conversations_but_not_its_notes_or_the_validation_file(tmp_path):
    (tmp_path / "README.md").write_text("About these files")
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", [{"messages": conversation(name, name)}])
    data = load_chat_data([tmp_path], tmp_path / "b.jsonl", BYTES, 64)
    assert len(data.train) == data.counts["held_out"] == 1 and ord("b") not in data.train.tokens[:]
    assert "README.md" in data.warnings[0] and "validation only" in data.warnings[1]


TALK = [SYSTEM, *conversation("Add.\n\n1 2", "3")]


@pytest.mark.parametrize(
    "record",
    [
        {"Messages": TALK},
        TALK,
        {
            "conversations": [
                {"from": speaker, "value": message["content"]}
                for speaker, message in zip(("system", "human", "gpt"), TALK, strict=True)
            ]
        },
        {"system": "Be brief.", "conversations": TALK[1:]},
        {"system": "Be brief.", "instruction": "Add.", "input": "1 2", "output": "3"},
        {"system": "Be brief.", "instruction": "Add.", "context": "1 2", "response": "3"},
        {"system": "Be brief.", "instruction": "Add.\n\n1 2", "input": "", "output": "3"},
        {"prompt": TALK[:2], "answer": 3},
        {"prompt": TALK[:2], "completion": TALK[2:]},
    ],
)
def test_every_form_gives_the_same_conversation(tmp_path, record):
    (tmp_path / "list.json").write_text(json.dumps([record, record], indent=2))
    assert list(read_conversations(tmp_path / "list.json")) == [TALK, TALK]


def test_alpacas_history_comes_first(tmp_path):
    record = {"instruction": "c", "output": "d", "history": [["a", "b"]]}
    path = write_jsonl(tmp_path / "talk.jsonl", [record])
    assert list(read_conversations(path)) == [conversation(*"abcd")]


def test_a_weight_is_how_often_a_set_occurs(tmp_path):
    for name in "abc":
        talks = [{"messages": conversation(f"{n}", name * 2)} for n in range(101)]
        write_jsonl(tmp_path / f"{name}.jsonl", talks)
    specs = [f"{tmp_path}/a.jsonl=3", f"{tmp_path}/b.jsonl=0.5", f"{tmp_path}/c.jsonl=0"]
    data = load_chat_data(specs, None, BYTES, 64)
    tokens, supervised = data.train.tokens[:], data.train.supervised[:]
    learned = BYTES.decode(tokens[supervised]).split("<|assistant_end|>")
    assert [learned.count(name * 2) for name in "abc"] == [3 * 96, 48, 0]
    sets = data.counts["sets"].values()
    assert [own["supervised_tokens"] for own in sets] == [3 * 3 * 96, 3 * 48, 0]
    assert {name: len(val) for name, val in data.val.items()} == {f"{n}.jsonl": 5 for n in "abc"}
    with pytest.raises(UserError, match="weight 0"):
        load_chat_data(specs[2:], None, BYTES, 64)


def test_upstreams_mixture(task_data):
    data = load_chat_data(["nanochat"], None, BYTES, 256, task_data)
    weights = {name: own["weight"] for name, own in data.counts["sets"].items()}
    assert weights == {"smoltalk": 1, "mmlu": 3, "gsm8k": 4}
    assert len(data.train) == 8 * len(data.val["mmlu"])


@pytest.mark.parametrize(
    ("record", "texts"),
    [
        ({"instruction": "Add.", "question": "1+1?", "output": 2}, ["Add.\n\n1+1?", "2"]),
        ({"system_prompt": "S", "question": "Q", "response": "R"}, ["S", "Q", "R"]),
        ({"prompt": "Q", "input": 0, "output": "", "response": "R"}, ["Q\n\n0", "R"]),
        ({"prompt": "Q", "answer": ""}, ["Q"]),
        ({"prompt": "Q", "answer": float("nan")}, ["Q"]),
        ({"prompt": "Q", "answer": ["cat", "dog"]}, ["Q"]),
    ],
)
def test_no_part_of_a_record_is_lost_and_a_missing_reply_is_not_taught(record, texts):
    assert [message["content"] for message in messages_of(record, "here")] == texts


def test_choices_beside_a_question_are_refused():
    with pytest.raises(UserError, match="Write it into the prompt"):
        messages_of({"question": "Which?", "choices": ["a", "b"], "answer": 1}, "here")


def test_a_reply_of_weight_zero_is_only_context():
    messages = conversation("a", "bad", "b", "good")
    messages[1]["weight"] = 0
    ids, supervised = map(np.array, render(messages_of(messages, "here"), BYTES))
    assert BYTES.decode(ids[supervised]) == "good<|assistant_end|>"


def test_blank_rows_of_a_table_are_no_conversations(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,answer\nQ,A\n  \n,\nR,B\n")
    found = list(read_conversations(tmp_path / "a.csv"))
    assert found == [conversation("Q", "A"), conversation("R", "B")]


def test_letter_case_titles_and_empty_records_change_no_conversation(tmp_path, capsys):
    shouted = {
        "Messages": [{"Role": "USER", "Content": "a"}, {"role": "Assistant ", "content": "b"}]
    }
    lines = write_jsonl(tmp_path / "a.jsonl", [None, shouted, {}, {"prompt": None}])
    (table := tmp_path / "a.csv").write_text("My questions;\n\nPrompt;Answer\na;b\n")
    assert [*read_conversations(lines), *read_conversations(table)] == [conversation(*"ab")] * 2
    assert "Left out 3 empty records" in capsys.readouterr().err

"""A field that changes what is learned is honoured or refused by name, and faults are counted."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import conversation, write_csv, write_jsonl

from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import UserError
from nanochat_jax.tasks.chat_data import load_chat_data
from nanochat_jax.training.problems import load_problems

BYTES = Tokenizer.for_bytes()
USER, REPLY = conversation("Why?", "So.")
GOOD = [{"messages": conversation(f"Say {n}.", f"{n}"), "answer": n} for n in range(40)]
CALL = {"type": "function", "function": {"name": "weather", "arguments": "{}"}}
PAIR = {"prompt": "Why?", "chosen": "So.", "rejected": "No."}


def talk(*messages, **fields):
    return {"messages": list(messages), **fields}


def sharegpt(*turns, **fields):
    return {"conversations": [{"from": name, "value": "x"} for name in turns], **fields}


def for_sft(path):
    return load_chat_data([path], None, BYTES, 256)


def for_rl(path, val=None, reward=None):
    return load_problems(path, val, reward, None, BYTES, 256)


def learned(path):
    """The text that the model sees of a file, and the part of it that the loss counts."""
    [documents] = load_chat_data([path], path, BYTES, 256).val.values()
    tokens, supervised = documents.tokens, documents.supervised
    return BYTES.decode(tokens), BYTES.decode(tokens[supervised]).split("<|assistant_end|>")[:-1]


def write_parquet(path, records):
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), path)
    return path


@pytest.mark.parametrize("read", [for_sft, for_rl])
@pytest.mark.parametrize(
    ("record", "name"),
    [
        (sharegpt("human", "function_call", "observation", "gpt"), 'role "function_call"'),
        (sharegpt("human", "gpt", image="cat.jpg"), '"image"'),
        (talk(USER | {"images": ["cat.jpg"]}, REPLY), '"images"'),
        (talk(USER, REPLY | {"content": None, "audio": {"id": "a"}}), '"audio"'),
        (talk(USER | {"content": [{"type": "image_url", "image_url": "a"}]}), '"image_url"'),
        (talk(USER, REPLY | {"content": [{"type": "tool_use", "name": "f"}]}), '"tool_use"'),
        (talk(USER, REPLY | {"additional_kwargs": {"tool_calls": [CALL]}}), '"tool_calls"'),
        (talk(USER, REPLY | {"content": [{"toolUse": {"name": "f"}}]}), '"tooluse"'),
        (talk(USER, REPLY, tools=[{"type": "web_search"}]), 'the type "function"'),
        (talk(USER, REPLY, image_file="cat.jpg"), '"image_file"'),
        ({"Question": "Which?", "A": "cat", "B": "dog", "Answer": "B"}, '"a" and "b"'),
        ({"question": "Which?", "opa": "cat", "opb": "dog", "answer": "A"}, '"opa" and "opb"'),
        (PAIR, 'preference pair ("chosen" and "rejected")'),
        ({"chosen": [USER, REPLY], "rejected": [USER, REPLY]}, "preference pair"),
        ({"chosen": "\n\nHuman: a", "rejected": "\n\nHuman: b"}, "preference pair"),
        (sharegpt("human", chosen={"value": "a"}, rejected={"value": "b"}), "preference pair"),
        ({"input": talk(USER), "non_preferred_output": [REPLY]}, "preference pair"),
        ({"question": "Why?", "response_j": "So.", "response_k": "No."}, "preference pair"),
    ],
)
def test_one_record_that_we_would_misread_refuses_its_file_by_name(tmp_path, read, record, name):
    with pytest.raises(UserError, match="line 41") as refusal:
        read(write_jsonl(tmp_path / "a.jsonl", [*GOOD, record]))
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (talk(USER, REPLY | {"reasoning_content": "Hm."}), '"reasoning_content"'),
        (talk(USER, REPLY | {"thinking": "Hm."}), '"thinking"'),
        (talk(USER, REPLY | {"channel": "analysis"}), '"channel"'),
        ({"question": "Why?", "Complex_CoT": "Hm.", "response": "So."}, '"complex_cot"'),
        (talk(USER, REPLY | {"weight": 0.5}), '"weight" is 0.5'),
        (talk(USER, REPLY, sample_weight=2), '"sample_weight" is 2'),
        (talk(USER, REPLY, loss_mask=[0, 1]), '"loss_mask"'),
        (talk(USER, REPLY | {"mask": True}), '"mask"'),
        (talk(USER | {"train": True}, REPLY), '"train"'),
        (talk(USER, REPLY | {"content": [{"type": "text", "text": "a", "train": 0}]}), '"train"'),
        ({"prompt": "Why?", "completion": "No.", "label": False}, "KTO"),
        ({"prompt": "Why?", "completion": "No.", "label": "0"}, "KTO"),
        ({"prompt": "Why?", "completion": "No.", "label": -1}, "KTO"),
        (talk(USER, REPLY, kto_tag=False), "KTO"),
        (talk(USER, REPLY, system_instruction="Be brief."), '"system_instruction"'),
        ({"question": "How?", "chat_history": conversation("Hi", "Yo")}, '"chat_history"'),
        (talk(USER, REPLY, rejected_response="No."), "preference pair"),
        (talk(USER, REPLY, context="The sky is blue."), '"context"'),
        (talk(USER, REPLY, history=[["a", "b"]]), '"history"'),
        ({"question": "Why?", "passage": "The sky is blue."}, '"passage"'),
        ({"prompt": [USER, REPLY], "completion": " And so on."}, '"completion"'),
    ],
)
def test_what_only_sft_would_misread_is_left_to_a_reward_in_rl(tmp_path, record, name):
    path = write_jsonl(tmp_path / "a.jsonl", [*GOOD, record | {"answer": "So."}])
    with pytest.raises(UserError, match="line 41") as refusal:
        for_sft(path)
    assert name in str(refusal.value)
    problems = for_rl(path)
    assert len(problems.train + problems.val) == 41 and not problems.warnings


@pytest.mark.parametrize(
    "flag",
    [{"weight": 0.0}, {"weight": "0E+00"}, {"loss": False}, {"train": False}, {"masked": True}],
    ids=str,
)
def test_a_reply_that_is_turned_off_is_only_context(tmp_path, flag):
    turns = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "bad", **flag}]
    records = [{"conversations": [*turns, USER, REPLY]}, talk(USER, REPLY, **flag)]
    seen, replies = learned(write_jsonl(tmp_path / "a.jsonl", records))
    assert "bad" in seen and replies == ["So."]


@pytest.mark.parametrize(
    "record",
    [
        talk(USER, REPLY, id=7, source="web", category="qa", loss=1.7, label=0, reasoning="off"),
        talk(USER | {"weight": 1, "name": "Ann"}, REPLY | {"weight": 1}, label=True, mask="User"),
        talk(USER, REPLY | {"tool_calls": [], "refusal": None}, tools="[]", images=None),
        talk(USER, REPLY | {"function_call": {"name": None}}, context="Why?", rejected=False),
        talk(USER, REPLY | {"content": None, "refusal": "So."}),
        talk(USER, REPLY | {"content": [{"type": "refusal", "refusal": "So."}]}),
        talk(USER | {"content": [{"type": "input_text", "text": "Why?"}]}, REPLY),
        talk({"role": "human", "content": "Why?", "from": None}, REPLY),
        talk(USER, REPLY, prompt="Why?", chosen=[USER, REPLY], rejected=[USER, USER]),
        {"prompt": [USER], "completion": REPLY},
        talk(USER | {"step_loss_mask": 1}, REPLY | {"step_loss_mask": 1}),
        talk(USER, ideal="So."),
        talk(USER | {"content": [{"text": "Why?"}]}, REPLY | {"role": "Chatbot"}),
        {"input": "Why?", "output": "So."},
        {"input": [USER], "output": "So."},
        {"query": "Why?", "response": "So."},
        {"question": "Why?", "query": "SELECT 1", "answer": "So."},
        {"prompt": "Why?", "completion": [USER, REPLY]},
    ],
)
def test_harmless_fields_and_other_spellings_change_nothing(tmp_path, record):
    plain = learned(write_jsonl(tmp_path / "plain.jsonl", [talk(USER, REPLY)]))
    assert learned(write_jsonl(tmp_path / "a.jsonl", [record])) == plain


def test_the_nulls_that_parquet_fills_in_are_absent(tmp_path):
    full = talk(USER, REPLY | {"tool_calls": [CALL], "weight": 0.0, "thinking": "Hm."}, tools=["f"])
    table = pyarrow.parquet.read_table(write_parquet(tmp_path / "all.parquet", [full, *GOOD]))
    pyarrow.parquet.write_table(table.slice(1), tmp_path / "good.parquet")
    assert learned(tmp_path / "good.parquet")[1] == [str(n) for n in range(40)]
    with pytest.raises(UserError, match="row 1, tool 1"):
        for_sft(tmp_path / "all.parquet")


def as_numpy_prints(value):
    return str(np.array(value, object))


@pytest.mark.parametrize("spell", [json.dumps, repr, as_numpy_prints])
@pytest.mark.parametrize("write", [write_jsonl, write_csv, write_parquet])
def test_messages_that_are_stored_as_text_are_decoded(tmp_path, spell, write):
    messages = conversation("It's {a} {b}\n", 'é \\ "q"', "c", "d")
    expected = learned(write_jsonl(tmp_path / "plain.jsonl", [talk(*messages)]))
    path = tmp_path / f"a.{write.__name__.removeprefix('write_')}"
    for record in (
        {"messages": spell(messages)},
        {"prompt": spell(messages[:3]), "completion": spell(messages[3:])},
        {"prompt": spell(messages[:3]), "completion": "d"},
    ):
        assert learned(write(path, [record])) == expected
    calling = [{"prompt": "a", "output": spell([REPLY | {"tool_calls": [CALL]}])}]
    assert "So.<|python_start|>weather({})<|python_end|>" in learned(write(path, calling))[0]
    for record in (
        {"prompt": spell(messages[:3])[:-9], "completion": "d"},
        {"prompt": spell(messages[:3])[1:], "completion": spell(messages[3:])},
    ):
        with pytest.raises(UserError, match="stored as text"):
            for_sft(write(path, [record]))


def test_decoding_a_cell_runs_no_code(tmp_path):
    cell = f"[{{'role': 'user', 'content': open({str(tmp_path / 'ran')!r}, 'w')}}]"
    with pytest.raises(UserError, match="stored as text"):
        for_sft(write_csv(tmp_path / "a.csv", [{"prompt": cell, "completion": "d"}]))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("List them.", '[{"name": "Ann", "role": "user"}]'),
        ("List them.", "[1, 2]"),
        ("Write a chat as JSON.", json.dumps(conversation("a", "b"))),
        ("Write a message as JSON.", json.dumps(REPLY)),
        (json.dumps([USER, REPLY]), "Safe."),
        (json.dumps([USER]) + " Is that valid?", "Yes."),
    ],
)
def test_json_that_is_the_text_itself_stays_text(tmp_path, prompt, answer):
    seen, replies = learned(write_csv(tmp_path / "a.csv", [{"prompt": prompt, "output": answer}]))
    assert prompt in seen and replies == [answer]


def test_text_that_is_not_trained_on_and_empty_replies_are_reported(tmp_path):
    records = [
        {"question": "Why?", "solution": "One step. " * 20, "answer": "So.", "url": "x" * 200},
        talk(USER, REPLY | {"content": ""}),
        talk(USER | {"content": " "}, REPLY),
        talk(USER, REPLY, USER),
    ]
    unused, empty, unasked, unanswered = for_sft(
        write_jsonl(tmp_path / "a.jsonl", [*GOOD, *records])
    ).warnings
    assert 'on: "solution".' in unused and "1 of 44 conversations have an empty reply" in empty
    assert "an empty message from the user" in unasked and "end with a message" in unanswered


@pytest.mark.parametrize("empty", [talk(), talk(*conversation("", ""))])
def test_a_few_faulty_records_are_left_out_and_many_are_an_error(tmp_path, empty):
    clean = write_jsonl(tmp_path / "clean.jsonl", GOOD)
    few = write_jsonl(tmp_path / "few.jsonl", [talk(REPLY), *GOOD, empty])
    many = write_jsonl(tmp_path / "many.jsonl", [*GOOD, *[empty] * 5])
    for read in (for_sft, for_rl):
        assert read(few).fingerprint == read(clean).fingerprint
        [warning] = read(few).warnings
        assert "Left out 2 of the 42 records" in warning and "few.jsonl, line 1" in warning
        with pytest.raises(UserError, match=r"line 41.* 5 of the 45 records"):
            read(many)
    for warnings in (for_rl(clean, few).warnings, load_chat_data([clean], few, BYTES, 64).warnings):
        assert "Left out 2 of the 42 records" in warnings[0]


def test_a_pattern_names_a_set_and_a_line_that_is_cut_short_is_left_out(tmp_path):
    (folder := tmp_path / "split=train").mkdir()
    write_jsonl(folder / "a.jsonl", GOOD[:20])
    with write_jsonl(folder / "b.jsonl", GOOD[20:]).open("a") as file:
        file.write('{"messages": [{"ro')
    for spec in (f"{folder}/*.jsonl", f"{folder}/*.jsonl=2"):
        data = for_sft(spec)
        assert data.counts["conversations"] == 40 and "b.jsonl, line 21" in data.warnings[0]


def test_a_few_prompts_without_an_answer_are_left_out_of_rl(tmp_path):
    problems = for_rl(write_jsonl(tmp_path / "a.jsonl", [*GOOD, {"prompt": "Why?"}]))
    assert "Left out 1 of the 41" in problems.warnings[0] and '"answer"' in problems.warnings[0]


def test_a_file_without_replies_is_not_blamed_on_the_context(tmp_path):
    with pytest.raises(UserError, match="has no reply to learn") as refusal:
        for_sft(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Why?", "target": "So."}]))
    assert "context" not in str(refusal.value)


def test_the_counts_reach_the_json_of_sft_and_eval(cli, chat, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [*GOOD, talk(REPLY), {}])
    flags = ["--out", tmp_path / "run", "--train.steps", 1, "--monitor.no-samples"]
    for command in (
        ["sft", "--init", chat, "--data", path, *flags],
        ["eval", tmp_path / "run", "--tasks", path, "--limit", 1],
    ):
        warnings = " ".join(json.loads(cli(*command, "--json")[1])["warnings"])
        assert "Left out 1 of the 41 records" in warnings and "Left out 1 empty" in warnings


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"question": "Why?", "schema": "CREATE TABLE t", "answer": "So."}, "schema"),
        ({"instruction": "Why?", "inputs": ["cat"], "output": "So."}, "inputs"),
        ({"prompt": "Why?", "response": "So.", "is_safe": False}, "is_safe"),
        (talk(USER, REPLY | {"skip": 1}), "skip"),
        (talk(USER | {"attachments": [{"file": "a.png"}]}, REPLY), "attachments"),
    ],
)
def test_no_filled_field_goes_unmentioned(tmp_path, capsys, record, name):
    record = record | {"prompt_id": 7, "source": "web", "blank": "", "copy": "Why?"}
    [warning] = for_sft(write_jsonl(tmp_path / "a.jsonl", [*GOOD, record])).warnings
    assert f'trained on: "{name}".' in warning
    assert 'ignored: "prompt_id", "source".' in capsys.readouterr().err


@pytest.mark.parametrize("flag", [{"train_on": False}, {"step_loss_mask": 0}], ids=str)
def test_other_trainers_flags_turn_a_reply_off(tmp_path, flag):
    record = talk(USER, REPLY | {"content": "bad"} | flag, USER, REPLY)
    assert learned(write_jsonl(tmp_path / "a.jsonl", [record]))[1] == ["So."]


def test_tools_and_reasoning_that_stand_in_the_text_too_are_read(tmp_path):
    system = {"role": "system", "content": f"<tools>{json.dumps(CALL, indent=1)}</tools>"}
    thought = REPLY | {"content": "<think>Hm.</think>So."}
    records = [
        talk(system, USER, REPLY, tools=[CALL]),
        talk(system, USER, REPLY, tools=json.dumps([CALL])),
        talk(USER, thought, reasoning="Hm."),
        talk(USER, thought | {"reasoning_content": "Hm."}),
    ]
    data = for_sft(write_jsonl(tmp_path / "a.jsonl", [*GOOD, *records]))
    assert data.counts["conversations"] == 44 and not data.warnings


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"instruction": "", "input": "", "output": "So."}, '"instruction" is empty'),
        ({"task": "Why?", "output": "So."}, r'"instruction" or "prompt" among \[.task., .output'),
        ({"contents": [{"role": "user", "parts": [{"text": "Why?"}]}]}, "Gemini's form"),
    ],
)
def test_a_record_without_a_request_is_told_what_it_lacks(tmp_path, record, words):
    with pytest.raises(UserError, match=words):
        for_sft(write_jsonl(tmp_path / "a.jsonl", [record]))

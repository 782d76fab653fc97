import csv
import gzip
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from helpers import write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from nanochat_jax.data import json_records, readers
from nanochat_jax.data.listing import list_files
from nanochat_jax.data.readers import read_corpus, read_documents, read_records
from nanochat_jax.errors import UserError
from nanochat_jax.files import text as textfiles

AWKWARD = [
    "plain",
    ' spaces, "quotes"; \r\n and\ttabs\n',
    "a<|endoftext|>b <|bos|>",
    "你好 🙂\u2028x",
    " ",
]


def read(path, **options):
    return list(read_documents(path, **options))


def write_csv(path, delimiter, title=""):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        file.write(title)
        csv.writer(file, delimiter=delimiter).writerows([("id", "Text"), *enumerate(AWKWARD)])


RECORDS = [{"id": 1, "text": text} for text in AWKWARD]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\r\n\r\n" for record in RECORDS)
WRITERS = {
    "a.jsonl": lambda path: write_jsonl(path, RECORDS),
    "lines.json": lambda path: write_jsonl(path, RECORDS),
    "list.json": lambda path: path.write_text(json.dumps(RECORDS, indent=2)),
    "strings.json": lambda path: path.write_text(json.dumps(AWKWARD)),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES.encode())),
    "UTF-16.JSONL": lambda path: path.write_bytes(LINES.encode("utf-16")),
    "mark.jsonl": lambda path: path.write_bytes(LINES.encode("utf-8-sig")),
    "commas.csv": lambda path: write_csv(path, ","),
    "semicolons.csv": lambda path: write_csv(path, ";"),
    "a.tsv": lambda path: write_csv(path, "\t"),
    "a list.jsonl": lambda path: path.write_text(json.dumps(RECORDS, indent=2)),
    "wrapped.json": lambda path: path.write_text(json.dumps({"data": RECORDS})),
    "versioned.json": lambda path: path.write_text(json.dumps({"version": "1.1", "data": RECORDS})),
    "by jq.jsonl": lambda path: path.write_text("".join(json.dumps(r, indent=2) for r in RECORDS)),
    "one line.jsonl": lambda path: path.write_text(json.dumps(RECORDS)),
    "columns.json": lambda path: path.write_text(json.dumps({"text": dict(enumerate(AWKWARD))})),
    "index.json": lambda path: path.write_text(json.dumps(dict(enumerate(RECORDS)))),
    "split.json": lambda path: path.write_text(
        json.dumps({"columns": ["id", "text"], "data": list(enumerate(AWKWARD))})
    ),
    "lists.json": lambda path: path.write_text(json.dumps({"id": [1] * 5, "text": AWKWARD})),
    "a list.txt": lambda path: path.write_text(json.dumps(RECORDS, indent=2)),
    "a.tab": lambda path: write_csv(path, "\t"),
    "misnamed.txt": lambda path: write_jsonl(path, RECORDS),
    "a.jsonl.1": lambda path: write_jsonl(path, RECORDS),
    "no suffix": lambda path: write_csv(path, ","),
    "titled.csv": lambda path: write_csv(path, ";", "sep=;\nMy stories;\n# by me; today\n\n"),
    "a.parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_record_is_one_document_byte_for_byte(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read(tmp_path / name) == AWKWARD


@pytest.mark.parametrize("chunk", [3, 2**20])
def test_plain_text_is_split_at_the_separator(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(readers, "READ_CHARACTERS", chunk)
    path = tmp_path / "a.txt"
    path.write_bytes(b"one\r\n1\r\n<|endoftext|>\n two<|endoftext|>\n<|endoftext|>three\n")
    assert read(path) == ["one\n1", " two", "three"]
    path.write_text("\na\n\nb\n")
    assert read(path) == read(path, separator="") == ["\na\n\nb\n"]
    assert read(path, separator="\n\n") == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            b'{"text": "a"}\n\n{"text": "b"\n',
            "a.jsonl, line 3, column 13: not valid JSON",
        ),
        ("a.jsonl", b'{"body": "a"}', "line 1: there is no 'text' among ['body']"),
        ("a.jsonlines", b'{"body": "a"}', "there is no 'text' among ['body']"),
        ("a.jsonl", b'{"text": 5}', "line 1: expected text, but found int"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1: the text has half a surrogate pair"),
        ("a.jsonl", b"[" * 100_000, "line 1: a value is nested too deeply"),
        ("a.json", b'[\n"a",\n"b" "c"]', "a.json, line 3"),
        ("a.txt", b"fine\ncaf\xe9 noir", "a.txt, line 2: the byte 0xe9 is not valid UTF-8"),
        ("a.txt", "hello there".encode("utf-16-le"), "UTF-16 without a mark"),
        ("a.txt.gz", gzip.compress(b"abc" * 99)[:-12], "damaged gzip"),
        ("a.csv", b"text\nHello, world\n", "line 2: 2 fields under a header of 1"),
        ("a.csv", b'text\n"never closed\n', "not valid CSV"),
        ("a.tsv", b'id\ttext\n1\t"Hi\n2\tno\n3\tBye"\n', "line 4: a double quote further up"),
        ("a.csv", b"id,kind\n1,text\n2,b\n", "line 1: there is no 'text' among ['id', 'kind']"),
        ("a.csv", b"body\nfirst\n\ntext\nlast\n", "line 1: there is no 'text' among ['body']"),
        ("a.csv", b'id,body\n2,"a, text, b"\n', "line 1: there is no 'text' among ['id', 'body']"),
        ("a.parquet", b"PAR1", "can't be read as parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError) as refusal:
        read(tmp_path / name)
    assert message in str(refusal.value) and name in str(refusal.value)


def test_a_folder_is_read_in_order_and_reports_what_it_leaves_out(tmp_path):
    for name in ("b.txt", "a/z.jsonl", "photo.png", ".git/x.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found, [note] = list_files(tmp_path)
    assert found == [tmp_path / "a/z.jsonl", tmp_path / "b.txt"]
    assert "Left out 1 files of other kinds" in note and "photo.png" in note


def test_links_are_followed_once_and_a_broken_one_is_named(tmp_path):
    for name in ("in/a.txt", "elsewhere/b.txt"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    (tmp_path / "in/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "in")
    assert [path.name for path in list_files(tmp_path / "in")[0]] == ["a.txt", "b.txt"]
    (tmp_path / "in/gone.txt").symlink_to(tmp_path / "nowhere")
    with pytest.raises(UserError, match=r"gone\.txt is a link to nothing"):
        list_files(tmp_path / "in")


def test_a_blank_line_under_one_column_is_an_empty_record(tmp_path):
    (tmp_path / "a.csv").write_text("text\na\n\nb\n")
    assert read(tmp_path / "a.csv") == ["a", "", "b"]


def test_large_parquet_rows_are_read_a_few_at_a_time(tmp_path):
    table = pyarrow.table({"text": [f"{n:02}" * 2**17 for n in range(100)]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    tracemalloc.start()
    size = sum(map(len, read_documents(tmp_path / "a.parquet")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == 100 * 2**18 and peak < size / 8


def test_a_title_is_reported_and_spaces_after_commas_are_the_headers_habit(tmp_path, capsys):
    (tmp_path / "a.csv").write_text('Stories\nid, text\n1, "a, b"\n2, c\n')
    (tmp_path / "b.csv").write_text("Stories\n\nText\n a\n")
    assert read(tmp_path / "a.csv") == ["a, b", "c"] and read(tmp_path / "b.csv") == [" a"]
    assert "a.csv: the header is in line 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "start", "end", "message"),
    [
        ("a.txt", "", "<|endoftext|>b", "a document of over 99 characters"),
        ("a.jsonl", '\n"', '"', "line 2 has over 99 characters"),
        ("a.csv", "text\n", "", "line 2 has over 99 characters"),
        ("a.json", '[\n"', '"]', "has an item of over 99 characters"),
    ],
)
def test_text_up_to_the_limit_is_read_and_longer_text_refused(
    tmp_path, monkeypatch, name, start, end, message
):
    for module in (textfiles, readers, json_records):
        monkeypatch.setattr(module, "LONGEST_TEXT", 99)
    (path := tmp_path / name).write_text(start + "a" * 96 + end)
    assert read(path)[0] == "a" * 96
    path.write_text(start + "a" * 100 + end)
    with pytest.raises(UserError, match=message):
        read(path)


def test_a_record_may_be_nested_200_deep(tmp_path):
    (tmp_path / "a.jsonl").write_text('{}\nnull\n{"text": "a", "b": ' + "[" * 200 + "]" * 200 + "}")
    assert read(tmp_path / "a.jsonl") == ["", "", "a"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "# id, text, label\nid,label,text\n1,pos,a\n2,neg,b\n"),
        ("a.csv", "Exported 3 May, 2024\n\nid,text\n1,a\n2,b\n"),
        ("a.csv", "#,text\r1,a\r2,b\r"),
        ("a.json", '{"data": [1], "text": "a"}\n{"data": [2], "text": "b"}\n'),
        ("a.json", '{"data": [\n"a",\n"b"]}'),
    ],
)
def test_what_only_looks_like_a_header_or_a_wrapper_is_none(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read(tmp_path / name) == ["a", "b"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_column_may_lie_inside_another(tmp_path, name):
    records = [{"doc": {"text": "a", "n": 1}}, {"doc": None}, {"doc": {"text": "b", "n": 2}}]
    write_jsonl(tmp_path / "a.jsonl", records)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    assert read(tmp_path / name, column="doc.text") == ["a", "", "b"]
    with pytest.raises(UserError, match=r"as in --column doc\.text"):
        read(tmp_path / name, column="doc")
    with pytest.raises(UserError, match="expected text, but found str"):
        read(tmp_path / name, column="doc.text.more")


def test_a_name_with_a_dot_wins_over_a_path(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"doc.text": "a", "doc": {"text": "b"}}])
    assert read(tmp_path / "a.jsonl", column="doc.text") == ["a"]


def test_what_stands_beside_a_wrapper_is_named(tmp_path, capsys):
    (tmp_path / "a.json").write_text('{"system": "Be brief.", "data": [{"text": "a"}]}')
    (tmp_path / "b.json").write_text('{"text": "b", "items": [{"text": "c"}]}')
    assert read(tmp_path / "a.json") + read(tmp_path / "b.json") == ["a", "b"]
    assert "left out ['system']" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "top", "good", "faults"),
    [
        ("a.jsonl", "", '{"text": "a"}\n', '{"text": "cut\n{"body": "b"}\n{"text": 5}\n'),
        ("a.csv", "id,text\n", "1,a\n", "1,b,c\n1\n1,d,e\n"),
    ],
)
def test_a_few_faulty_records_are_counted_and_many_are_an_error(tmp_path, name, top, good, faults):
    def corpus(good_records):
        notes = []
        (tmp_path / name).write_text(top + faults + good * good_records)
        return list(read_corpus([tmp_path / name], name, "text", "", notes.append)), notes

    documents, [note] = corpus(27)
    assert documents == ["a"] * 27 and f"Left out 3 of the 30 records of {name}" in note
    with pytest.raises(UserError, match=f"line [12].*3 of the 29 records of {name} have faults"):
        corpus(26)
    with pytest.raises(UserError, match=r"line [12]"):
        read(tmp_path / name)  # `score` gives a result for each record, so it leaves none out


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(JSON_VALUES), st.sampled_from([None, 1]), st.integers(1, 40), st.integers(0, 99))
def test_a_streamed_list_is_read_and_faulted_as_a_whole_one(
    tmp_path_factory, items, indent, window, cut
):
    path, text = tmp_path_factory.getbasetemp() / "list.json", json.dumps(items, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "WINDOW", window)
        path.write_text(text)
        assert [record for _, record in read_records(path)] == items
        path.write_text(text := text[: 1 + cut * (len(text) - 1) // 100])
        with pytest.raises(json.JSONDecodeError) as whole:
            json.loads(text)
        with pytest.raises(
            UserError, match=f"line {whole.value.lineno}, column {whole.value.colno}:"
        ):
            list(read_records(path))


def test_a_json_list_is_not_held_in_memory(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "word " * 2000}] * 4000))
    tracemalloc.start()
    size = sum(map(len, read_documents(tmp_path / "a.json")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == 4 * 10**7 and peak < size / 4


def test_a_repeated_header_is_no_document(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("\ufeffid,text\n1,a\n\ufeffid,text\n2,b\nid,text\n3,text\n")
    assert read(tmp_path / "a.csv") == ["a", "b", "text"]
    assert "2 rows that repeat its header" in capsys.readouterr().err


def test_in_tsv_without_quoting_a_quote_is_text(tmp_path):
    texts = ["plain"] * 60 + ['"Hello," she said.', '"Bye"', '"Open']
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert read(tmp_path / "a.tsv") == texts


@pytest.mark.parametrize("content", ['{"body": "a"}\n', '<?xml version="1.0"?><a/>'])
def test_markup_that_is_read_as_plain_text_gets_a_warning(tmp_path, capsys, content):
    (tmp_path / "a.bak").write_text(content)
    assert read(tmp_path / "a.bak") == [content] and "markup" in capsys.readouterr().err

"""Compression, archives, folders, patterns and standard input, and files that we cannot read."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import random
import sqlite3
import sys
import tarfile
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.ipc
import pyarrow.parquet
import pytest
from helpers import texts
from hypothesis import given, settings
from hypothesis import strategies as st

from nanochat_jax.data import readers
from nanochat_jax.data.prepare import prepare
from nanochat_jax.data.readers import read_documents, read_records
from nanochat_jax.errors import UserError
from nanochat_jax.files import containers
from nanochat_jax.files.text import open_text
from nanochat_jax.scaling.fit.sheet import Sheet

DOCUMENTS = [f"Story {number} of the set." for number in range(60)]
COMPRESS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    ".lz4": lambda data: pyarrow.compress(data, "lz4", asbytes=True),
}


def jsonl(documents):
    return "".join(json.dumps({"text": text}) + "\n" for text in documents).encode()


def columnar(write):
    def encode(documents):
        sink = io.BytesIO()
        write(pyarrow.table({"id": range(len(documents)), "text": documents}), sink)
        return sink.getvalue()

    return encode


def write_stream(table, sink):
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)


FORMATS = {
    ".jsonl": jsonl,
    ".json": lambda documents: json.dumps({"version": "1.1", "data": documents}).encode(),
    ".parquet": columnar(pyarrow.parquet.write_table),
    ".feather": columnar(pyarrow.feather.write_feather),
    ".arrow": columnar(write_stream),
}


def zipped(files):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return sink.getvalue()


def tarred(files):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(f"./{name}")
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return sink.getvalue()


ARCHIVES = {".zip": zipped, ".tar": tarred}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def prepared(source, out, **options):
    """The documents, in any order, and the warnings."""
    report = prepare([source], out, tokenizer="bytes", **options)
    return sorted(texts(out, "train") + texts(out, "val")), report["warnings"]


@settings(max_examples=40)
@given(
    documents=st.lists(st.text(min_size=1, max_size=20), min_size=3, max_size=12),
    formats=st.lists(st.tuples(*map(st.sampled_from, map(list, [FORMATS, COMPRESS]))), min_size=3),
    layers=st.lists(st.tuples(*map(st.sampled_from, map(list, [ARCHIVES, COMPRESS]))), max_size=2),
    order=st.permutations(range(3)),
)
def test_a_corpus_gives_the_same_tokens_in_every_container(documents, formats, layers, order):
    shards, files = [documents[:1], documents[1:2], documents[2:]], {}
    for number in order:
        kind, packing = formats[number]
        files[f"set/{number}{kind}{packing}"] = COMPRESS[packing](FORMATS[kind](shards[number]))
    for kind, packing in layers:
        files = {f"all{kind}{packing}": COMPRESS[packing](ARCHIVES[kind](files))}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plain = write(folder / "plain", {"a.jsonl": jsonl(documents)})
        expected = prepare([plain], folder / "a", tokenizer="bytes")
        report = prepare([write(folder / "packed", files)], folder / "b", tokenizer="bytes")
    assert report["fingerprint"] == expected["fingerprint"]
    assert report["warnings"] == expected["warnings"]


@pytest.mark.parametrize("name", ["a.tar.gz", "a.tgz", "a.tar", "a.tar.zst", "a.zip", "download"])
def test_an_archive_of_text_files_with_long_names_gives_a_document_for_each(tmp_path, name):
    files = {f"{'long ' * 25}/{text}.txt": text.encode() for text in DOCUMENTS}
    files |= {"__MACOSX/a.txt": b"\0\5\x16\7", "._b.txt": b"\0\5\x16\7", "a.png": b"\x89PNG"}
    packing = {"a.tar": "", "a.tar.zst": ".zst"}.get(name, ".gz")
    content = zipped(files) if name == "a.zip" else COMPRESS[packing](tarred(files))
    documents, [note] = prepared(write(tmp_path, {name: content}) / name, tmp_path / "d")
    assert documents == sorted(DOCUMENTS) and "Left out 1 files of other kinds" in note


@pytest.mark.parametrize("packing", list(COMPRESS)[1:])
def test_every_frame_is_read_and_a_cut_file_is_refused(tmp_path, packing):
    halves = [COMPRESS[packing](jsonl(half)) for half in (DOCUMENTS[:30], DOCUMENTS[30:])]
    path = tmp_path / f"a.jsonl{packing}"
    path.write_bytes(b"".join(halves))
    assert list(read_documents(path)) == DOCUMENTS
    path.write_bytes(b"".join(halves)[:-20])
    with pytest.raises(UserError, match=rf"a\.jsonl\{packing} is a damaged"):
        list(read_documents(path))


@pytest.mark.parametrize("kind", ARCHIVES)
def test_no_cut_of_an_archive_passes_for_the_whole(tmp_path, kind):
    content = ARCHIVES[kind]({f"{number}.txt": b"text " * 150 for number in range(3)})
    for length in range(256, min(len(content), 3 * 1536 + 513), 256 if kind == ".tar" else 20):
        (path := tmp_path / f"a{kind}").write_bytes(content[:length])
        with pytest.raises(UserError, match="damaged"):
            list(read_documents(path))


def test_an_archive_is_streamed_and_the_limits_hold_for_what_comes_out(tmp_path, monkeypatch):
    files = {f"{number:03}.txt": b"word " * 40_000 for number in range(100)}
    (path := tmp_path / "a.tar.gz").write_bytes(gzip.compress(tarred(files), 1))
    tracemalloc.start()
    size = sum(map(len, read_documents(path)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == 20_000_000 and peak < size / 4 and list(tmp_path.iterdir()) == [path]

    monkeypatch.setattr(readers, "LONGEST_TEXT", 1000)
    with pytest.raises(UserError, match=r"a\.tar\.gz/000\.txt has a document of over 1,000"):
        list(read_documents(path))
    monkeypatch.setattr(containers, "MOST_IN_MEMORY", 100)
    path.write_bytes(zipped({"a.parquet": FORMATS[".parquet"](DOCUMENTS)}))
    with pytest.raises(UserError, match=r"a\.parquet can only be read whole"):
        list(read_documents(path))
    for pack in (gzip.compress, lambda content: zipped({"a.zip": content})):
        content = b"text"
        for _ in range(8):
            content = pack(content)
        path.write_bytes(content)
        with pytest.raises(UserError, match="Unpack"):
            list(read_documents(path))


def test_a_large_tar_archive_is_read_in_its_own_order(tmp_path, monkeypatch):
    (path := tmp_path / "a.tar").write_bytes(tarred({"b.txt": b"b", "a.txt": b"a"}))
    assert list(read_documents(path)) == ["a", "b"]
    monkeypatch.setattr(containers, "MOST_SORTED", 1)
    assert list(read_documents(path)) == ["b", "a"]


def test_a_fault_is_placed_inside_its_archive(tmp_path):
    files = {"a.txt": b"fine", "b.txt.gz": gzip.compress(b"line\n" * 9000 + b"caf\xe9 noir\n" * 9)}
    with pytest.raises(UserError, match=r"a\.zip/b\.txt\.gz, line 9001: the byte 0xe9"):
        list(read_documents(write(tmp_path, {"a.zip": zipped(files)}) / "a.zip"))


def test_every_reader_of_one_file_opens_it_alike(tmp_path):
    write(tmp_path, {"one.zip": zipped({"text8": b"text"}), "a.xz": lzma.compress(jsonl("a"))})
    with open_text(tmp_path / "one.zip") as file:
        assert [file.read()] == list(read_documents(tmp_path / "one.zip")) == ["text"]
    assert [record for _, record in read_records(tmp_path / "a.xz")] == [{"text": "a"}]


@pytest.mark.parametrize(
    ("files", "note"),
    [
        ({"README.md": b"# A set"}, "1 files that describe the data"),
        ({"state.json": b"{}", "dataset_info.json": b'{"a": 1}'}, "2 files that describe"),
        ({"0.jsonl": jsonl(DOCUMENTS[:30])}, "such as 0.jsonl.zst, since they lie there unpacked"),
        (
            {"more.zip": zipped({"b.txt": b""}), "more/b.txt": b""},
            "such as more.zip, since they lie there unpacked",
        ),
    ],
)
def test_a_folder_of_shards_gives_each_of_their_documents_once(tmp_path, files, note):
    compress = COMPRESS[".zst"]
    shards = {
        "0.jsonl.zst": compress(jsonl(DOCUMENTS[:30])),
        "1.zst": compress(jsonl(DOCUMENTS[30:])),
    }
    documents, warnings = prepared(write(tmp_path / "in", shards | files), tmp_path / "d")
    assert documents == sorted(DOCUMENTS) and note in warnings[0]


def test_among_text_files_a_readme_is_text(tmp_path):
    folder = write(tmp_path / "in", {"README.md": b"read me", "notes.md": b"notes"})
    assert prepared(folder, tmp_path / "d") == (["notes", "read me"], [])


def test_a_warning_comes_first_if_the_bulk_is_passed_over_and_its_cure_works(cli, tmp_path):
    files = {f"AA/wiki_{number:02}": text.encode() for number, text in enumerate(DOCUMENTS)}
    folder = write(tmp_path / "in", files | {"notes.txt": b"my notes"})
    _, output, messages = cli("prepare", folder, "--out", tmp_path / "a", "--json")
    first = json.loads(output)["warnings"][0]
    assert messages.startswith(first) and "Most of" in first
    assert "60 files without a suffix" in first and "wiki_00" in first
    documents, _ = prepared(first.split("'")[1], tmp_path / "b")
    assert documents == sorted([*DOCUMENTS, "my notes"])


def test_a_pattern_takes_its_matches_in_order_and_never_our_own_output(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"b/2.json": jsonl("cd"), "a/1.json": jsonl("ab")}))
    for _ in range(2):
        assert cli("prepare", "**/*.json", "--out", "d", "--tokenizer", "bytes")[0] == 0
    assert texts(Path("d"), "train") + texts(Path("d"), "val") == list("abcd")
    status, _, messages = cli("prepare", "*.none", "--out", "e")
    assert status == 2 and "*.none doesn't exist" in messages


@pytest.mark.parametrize(
    "content",
    [
        jsonl(DOCUMENTS),
        gzip.compress(jsonl(DOCUMENTS)),
        "<|endoftext|>".join(DOCUMENTS).encode(),
        "".join(f"1,{text}\n" for text in ["text", *DOCUMENTS]).encode(),
        json.dumps([{"text": text} for text in DOCUMENTS], indent=1).encode(),
        FORMATS[".parquet"](DOCUMENTS),
    ],
    ids=["jsonl", "gzip", "text", "csv", "json", "parquet"],
)
def test_a_dash_is_standard_input(cli, tmp_path, monkeypatch, content):
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb") as pipe:
        pipe.write(content)
    with os.fdopen(reading) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert cli("prepare", "-", "--out", tmp_path, "--vocab-size", 300)[0] == 0
    assert sorted(texts(tmp_path, "train") + texts(tmp_path, "val")) == sorted(DOCUMENTS)


def saved(save):
    sink = io.BytesIO()
    save(sink)
    return sink.getvalue()


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("CREATE TABLE a (text)")
    return connection.serialize()


IDS = np.random.default_rng(0).integers(50_257, size=5000)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
PAGE = b"\n<!DOCTYPE html>\n<html>Sign in</html>"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("train.bin", IDS.astype("uint16").tobytes(), "token ids"),
        ("train.bin", IDS.astype("uint32").tobytes(), "token ids"),
        ("train.bin", (IDS % 65).astype("uint16").tobytes(), "token ids"),
        ("a.npy", saved(lambda sink: np.save(sink, IDS)), "a NumPy array"),
        ("a.txt", random.Random(0).randbytes(2000), "is binary"),
        ("a.xlsx", zipped({"xl/workbook.xml": b"", "a.txt": b"a"}), "an Excel workbook. Save"),
        ("a.csv", zipped({"xl/workbook.xml": b""}), "an Excel workbook"),
        ("a.docx", zipped({"word/document.xml": b""}), "a Word document"),
        ("a.pt", zipped({"a/data.pkl": b""}), "a PyTorch file"),
        ("a.txt", b"%PDF-1.4\nall in ASCII", "a PDF"),
        ("a.txt", rb"{\rtf1\ansi text}", "rich text"),
        ("a.pkl", pickle.dumps(DOCUMENTS), "a Python pickle"),
        ("a.db", database(), "an SQLite database"),
        ("a.warc.wet.gz", gzip.compress(b"WARC/1.0\r\nWARC-Type: warcinfo"), "a web archive"),
        ("a.jsonl.lz4", b"\x02\x21\x4c\x18\xb6\x02\0\0", "LZ4's legacy format"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd\0\xa8\x09\0\0a", "zstd -d --long=31"),
        ("a.zip", zipped({"wiki.train.raw": b"a", "wiki.test.raw": b"b"}), "2 .raw files"),
        ("a.7z", b"7z\xbc\xaf\x27\x1c", "7-Zip"),
        *[(name, POINTER, "Git LFS") for name in ("a.txt", "a.jsonl.zst", "a.parquet", "a.zip")],
        *[(name, PAGE, "a web page") for name in ("a.csv", "a.jsonl", "a.parquet", "a.tar.gz")],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_we_cannot_read_is_named_for_what_it_is(cli, tmp_path, name, content, words):
    path = write(tmp_path, {name: content}) / name
    status, _, messages = cli("prepare", path, "--out", tmp_path / "d")
    assert status == 2 and name in messages and words in messages and "iconv" not in messages


@pytest.mark.parametrize("name", ["runs.parquet", "runs.csv.zst", "runs.zip"])
def test_a_table_of_runs_is_the_same_in_every_container(tmp_path, name):
    text = b"run,loss\na,4.853\nb,\n"
    table = pyarrow.table({"run": ["a", "b"], "loss": [4.853, None]})
    files = {
        "runs.parquet": saved(lambda sink: pyarrow.parquet.write_table(table, sink)),
        "runs.csv.zst": COMPRESS[".zst"](text),
        "runs.zip": zipped({"runs.csv": text, "__MACOSX/._runs.csv": b"\0"}),
    }
    sheet = Sheet.read(write(tmp_path, files) / name, "loss")
    assert (sheet.columns, sheet.rows) == (["run", "loss"], {2: ["a", "4.853"], 3: ["b", ""]})


def test_fit_names_a_workbook(cli, tmp_path):
    write(tmp_path, {"runs.xlsx": zipped({"xl/workbook.xml": b"", "xl/styles.xml": b""})})
    status, _, messages = cli("fit", tmp_path / "runs.xlsx")
    assert status == 2 and "runs.xlsx is an Excel workbook. Save its table as CSV." in messages


@pytest.mark.parametrize(
    "text",
    [
        "BZh, he said",
        "ORCHARD",
        "PAR1\n",
        "PK",
        "GIF89a is old",
        "a\0b",
        "{text}",
        "[1] A",
        "%PDF-1.4 is a header.",
    ],
)
def test_text_that_starts_like_something_else_is_text(tmp_path, text):
    for name in ("a", "a.txt", "a.txt.gz"):
        (tmp_path / name).write_text(text)
        assert list(read_documents(tmp_path / name)) == [text]


def test_a_web_page_in_a_text_file_is_read_with_a_warning(tmp_path):
    _, warnings = prepared(write(tmp_path, {"input.txt": PAGE}) / "input.txt", tmp_path / "d")
    assert "seems to be a web page" in warnings[0]


def test_old_packings_are_read(tmp_path):
    old_tar = bytearray(tarred({"a.jsonl": jsonl(DOCUMENTS)}))
    old_tar[257:265], old_tar[148:156] = bytes(8), b" " * 8  # no mark, and then a new checksum
    old_tar[148:155] = b"%06o\0" % sum(old_tar[:512])
    files = {"a.tar": old_tar, "b.jsonl.lzma": lzma.compress(jsonl(DOCUMENTS), lzma.FORMAT_ALONE)}
    assert list(read_documents(write(tmp_path, files))) == DOCUMENTS * 2


def test_a_webdatasets_metadata_is_left_out(tmp_path):
    files = {f"{n}.txt": text.encode() for n, text in enumerate(DOCUMENTS)}
    files |= {f"{n}.json": b'{"url": "a"}' for n in range(60)}
    documents, [note] = prepared(write(tmp_path / "in", {"a.tar": tarred(files)}), tmp_path / "d")
    assert documents == sorted(DOCUMENTS) and "60 .json files" in note

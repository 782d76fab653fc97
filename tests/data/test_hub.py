"""The real download code, against a hub on loopback."""

import hashlib
import io
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pyarrow
import pyarrow.parquet
import pytest
from helpers import texts
from made_up import RECORDS

from nanochat_jax.data import hub
from nanochat_jax.data.prepare import prepare
from nanochat_jax.data.sources import TINYSTORIES, TINYSTORIES_TRAIN, TINYSTORIES_VALID, choose_text
from nanochat_jax.errors import UserError
from nanochat_jax.evals import core
from nanochat_jax.tasks.catalogue import open_task

TRAIN = [f"Story {n} of the café.\nThe end." for n in range(300)]
VALID = [f"Held-out story {n}." for n in range(100)]


def parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    return file.getvalue()


def shard(number):
    return parquet([{"text": f"{number}a"}, {"text": f"{number}b"}])


STORIES = "/datasets/roneneldan/TinyStories/resolve/main/TinyStoriesV2-GPT4"
SHARDS = "/datasets/karpathy/climbmix-400b-shuffle/resolve/main/shard"
FILES = {
    f"{STORIES}-train.txt": "\n<|endoftext|>\n".join(TRAIN).encode(),
    f"{STORIES}-valid.txt": "\n<|endoftext|>\n".join(VALID).encode(),
    **{f"{SHARDS}_{n:05d}.parquet": shard(n) for n in (0, 1, 2, 6542)},
}


class Hub(BaseHTTPRequestHandler):
    """Like the real one, it sends a file's facts with a redirect to where the bytes are."""

    def do_HEAD(self):
        self.server.released.wait()
        self.server.tokens.add(self.headers["Authorization"])
        content = FILES[self.path]
        facts = {"X-Linked-Size": len(content), "X-Linked-ETag": f'"{self.server.version}"'}
        location = f"http://localhost:{self.server.server_port}/bytes{self.path}"
        self.answer(self.server.refusal or 302, facts | {"Location": location, "Content-Length": 0})

    def do_GET(self):
        if not self.path.startswith("/bytes"):
            return self.do_HEAD()
        content = FILES[self.path.removeprefix("/bytes")]
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        self.server.starts.append(first)
        if self.server.knows_ranges:
            content = content[first : last + 1]
        self.answer(206 if self.server.knows_ranges else 200, {"Content-Length": len(content)})
        self.wfile.write(content[: self.server.breaks_after])

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    vars(server).update(refusal=None, breaks_after=None, knows_ranges=True, starts=[], version="v1")
    server.released, server.tokens = threading.Event(), set()
    server.released.set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    constants, address = huggingface_hub.constants, f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(hub, "RETRY_SECONDS", 0)
    yield server
    server.released.set()
    server.shutdown()
    server.server_close()


def test_all_of_tinystories_then_from_the_cache(server, tmp_path):
    prepare(["tinystories"], tmp_path / "a", tokenizer="bytes")
    assert (texts(tmp_path / "a", "train"), texts(tmp_path / "a", "val")) == (TRAIN, VALID)
    server.refusal = 503
    prepare(["tinystories:valid"], tmp_path / "b", tokenizer="bytes")
    assert texts(tmp_path / "b", "val") == VALID[49::50]


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_a_part_of_tinystories_is_whole_stories(server, tmp_path, knows_ranges):
    server.knows_ranges = knows_ranges
    for name in "ab":
        prepare(["tinystories:1KB"], tmp_path / name, tokenizer="bytes")
        assert texts(tmp_path / name, "train") == TRAIN[:21]  # byte 1,000 cuts the next mark


def test_climbmix_takes_the_first_shards_and_validates_on_the_last(server, tmp_path):
    prepare(["climbmix:2"], tmp_path / "d", tokenizer="bytes")
    assert texts(tmp_path / "d", "train") == ["0a", "0b", "1a", "1b"]
    assert texts(tmp_path / "d", "val") == ["6542a", "6542b"]


@pytest.mark.parametrize("spec", ["climbmix", "climbmix:0", "climbmix:9999", "tinystories:half"])
def test_a_bad_part_is_refused(tmp_path, spec):
    with pytest.raises(UserError, match=spec):
        prepare([spec], tmp_path / "d")


@pytest.mark.parametrize(("version", "start"), [("v1", 3000), ("v2", 0)])
def test_a_broken_download_goes_on_unless_the_file_changed(server, version, start):
    server.breaks_after = 1000
    with pytest.raises(hub.HubUnavailable, match="Can't get all of"):
        hub.download(TINYSTORIES, TINYSTORIES_TRAIN)
    server.breaks_after, server.version = None, version
    path = hub.download(TINYSTORIES, TINYSTORIES_TRAIN)
    assert path.read_bytes() == FILES[f"{STORIES}-train.txt"]
    assert server.starts == [0, 1000, 2000, start]


@pytest.mark.parametrize(
    "hashed",
    [hashlib.sha256, lambda content: hashlib.sha1(b"blob %d\0" % len(content) + content)],
    ids=["large", "in git"],
)
def test_a_download_is_held_to_the_hubs_hash(server, hashed):
    content = FILES[f"{STORIES}-train.txt"]
    server.version = hashed(content + b"!").hexdigest()
    with pytest.raises(hub.HubUnavailable, match="arrived damaged"):
        hub.download(TINYSTORIES, TINYSTORIES_TRAIN)
    assert server.starts == [0, 0, 0]
    server.version = hashed(content).hexdigest()
    spoilt = f"{TINYSTORIES_TRAIN}.{server.version[:16]}.partial"
    (hub.cache_for(TINYSTORIES) / spoilt).write_bytes(b"rot")
    assert hub.download(TINYSTORIES, TINYSTORIES_TRAIN).read_bytes() == content
    assert server.starts[3:] == [3, 0]


def test_a_busy_hub_is_asked_again(server, monkeypatch):
    def answer(handler, status, headers):
        server.refusal = None
        own(handler, status, headers)

    server.refusal, own = 503, Hub.answer
    monkeypatch.setattr(Hub, "answer", answer)
    found = hub.download(TINYSTORIES, TINYSTORIES_VALID)
    assert found.read_bytes() == FILES[f"{STORIES}-valid.txt"]


def test_the_demo_takes_tinystories_when_it_can(server, tmp_path):
    assert choose_text(tmp_path, "tinystories:valid") == "tinystories:valid"


@pytest.mark.parametrize("fault", ["HTTP 403", "no answer"])
def test_the_demo_says_in_one_line_when_it_cannot(server, tmp_path, capsys, monkeypatch, fault):
    if fault == "no answer":
        monkeypatch.setattr(hub, "ANSWER_SECONDS", 0.3)
        server.released.clear()
    server.refusal = 403
    assert choose_text(tmp_path, "tinystories:valid") == "synthetic"
    [line] = capsys.readouterr().err.splitlines()
    assert fault in line and "synthetic" in line and TINYSTORIES_VALID in line


@pytest.mark.parametrize(
    ("name", "folder", "train"),
    [
        ("smoltalk", "HuggingFaceTB/smol-smoltalk/resolve/main/data", "train-0000{}-of-00004"),
        ("mmlu", "cais/mmlu/resolve/main/all", "auxiliary_train-00000-of-00001"),
        ("gsm8k", "openai/gsm8k/resolve/main/main", "train-00000-of-00001"),
        ("arc-easy", "allenai/ai2_arc/resolve/main/ARC-Easy", "train-00000-of-00001"),
        ("arc-challenge", "allenai/ai2_arc/resolve/main/ARC-Challenge", "train-00000-of-00001"),
        ("humaneval", "openai/openai_humaneval/resolve/main/openai_humaneval", ""),
    ],
)
def test_a_task_from_the_hub_and_the_cache_equals_that_from_a_folder(
    server, monkeypatch, task_data, name, folder, train
):
    shards = {train.format(n) for n in range(4)}
    for file in [*shards, "test-00000-of-00001"]:
        monkeypatch.setitem(FILES, f"/datasets/{folder}/{file}.parquet", parquet(RECORDS[name]))
    expected = [problem.messages for problem in open_task(name, task_data).test()]
    for server.refusal in (None, 503):
        task = open_task(name)
        assert [problem.messages for problem in task.test()] == expected
        assert not train or [problem.messages for problem in task.train()] == expected * len(shards)


def test_the_core_bundle_is_fetched_once_and_without_the_hubs_token(server, monkeypatch, task_data):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        for path in (task_data / "core").rglob("*.*"):
            zipped.write(path, f"eval_bundle/{path.relative_to(task_data / 'core')}")
    monkeypatch.setitem(FILES, "/eval_bundle.zip", archive.getvalue())
    monkeypatch.setattr(core, "URL", f"http://127.0.0.1:{server.server_port}/eval_bundle.zip")
    monkeypatch.setitem(
        FILES, "/datasets/openai/gsm8k/resolve/main/main/test-00000-of-00001.parquet", b""
    )
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    expected = core.core_tasks(task_data)["core/copa"].examples()
    for server.refusal in (None, 503):
        assert core.core_tasks(None)["core/copa"].examples() == expected
    assert server.tokens == {None}
    with pytest.raises(hub.HubUnavailable, match=r"HTTP 503.*--task-data"):
        open_task("gsm8k").test()
    assert server.tokens == {None, "Bearer hf_made_up"}

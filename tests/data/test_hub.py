"""The real download code, against a hub on loopback."""

import hashlib
import io
import logging
import re
import threading
import time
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
from nanochat_jax.runtime import console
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
CONTENT = FILES[f"{STORIES}-train.txt"]
CHUNK = 1000  # bytes, in place of the 10 MB that arrive or are lost together


class Hub(BaseHTTPRequestHandler):
    """Like the real one, it sends a file's facts with a redirect to where the bytes are."""

    def do_HEAD(self):
        if self.path not in FILES:  # the library asks for things of its own too
            return self.answer(404, {"Content-Length": 0})
        self.server.released.wait()
        self.server.tokens.add(self.headers["Authorization"])
        fault = self.server.faults.pop(0) if self.server.faults else self.server.refusal
        if fault == "silence":
            return self.rfile.read()  # until the client gives up
        if fault:
            wait = {"Retry-After": 90} if fault == 429 else {}
            return self.answer(fault, wait | {"Content-Length": 0})
        facts = {
            "X-Linked-Size": len(FILES[self.path]),
            "X-Linked-ETag": f'"{self.server.version}"',
            "X-Repo-Commit": "c" * 40,
        }
        location = f"http://localhost:{self.server.server_port}/bytes{self.path}"
        self.answer(302, facts | {"Location": location, "Content-Length": 0})

    def do_GET(self):
        if not self.path.startswith("/bytes"):
            return self.do_HEAD()
        content = FILES[self.path.removeprefix("/bytes")]
        first, last = re.findall(r"(\d+)-(\d*)", self.headers["Range"] or "0-")[0]
        first, last = int(first), int(last or len(content) - 1)
        self.server.starts.append(first)
        if self.headers["Range"] and self.server.knows_ranges:
            status, content = 206, content[first : last + 1]
        else:
            status, first = 200, 0
        self.answer(status, {"Content-Length": len(content)})
        # The line drops once at each of `drops`, and always at `breaks_at`.
        end = self.server.breaks_at
        if self.server.drops and self.server.drops[0] < first + len(content):
            end = self.server.drops.pop(0)
        self.wfile.write(content if end is None else content[: end - first])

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
    vars(server).update(refusal=None, faults=[], breaks_at=None, drops=[], knows_ranges=True)
    vars(server).update(starts=[], waits=[], version="v1")
    server.released, server.tokens = threading.Event(), set()
    server.released.set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    constants, address = huggingface_hub.constants, f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", CHUNK)
    monkeypatch.setattr(hub, "RANGE_BYTES", CHUNK)
    monkeypatch.setattr(time, "sleep", server.waits.append)
    yield server
    server.released.set()
    server.shutdown()
    server.server_close()


@pytest.fixture(params=["whole", "part", "elsewhere"])
def download(request, server, tmp_path):
    """Each of the three ways to download. It returns whether the right bytes arrived."""

    def is_right():
        if request.param == "elsewhere":
            url = f"http://127.0.0.1:{server.server_port}{STORIES}-train.txt"
            return hub.fetch(url, tmp_path / "file").read_bytes() == CONTENT
        size = 9500 if request.param == "part" else None
        return hub.download(TINYSTORIES, TINYSTORIES_TRAIN, size).read_bytes() == CONTENT[:size]

    return is_right


@pytest.fixture
def messages(capsys, monkeypatch):
    """Returns the lines on standard error, with those that huggingface_hub logs."""
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [logging.lastResort])
    return lambda: capsys.readouterr().err.splitlines()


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


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_the_right_bytes_arrive(server, download, knows_ranges):
    server.knows_ranges = knows_ranges
    assert download() and not server.waits


@pytest.mark.parametrize(("version", "start"), [("v1", 3000), ("v2", 0)])
def test_a_broken_part_goes_on_unless_the_file_changed(server, version, start):
    server.breaks_at = 3500
    with pytest.raises(hub.HubUnavailable, match="Can't get all of"):
        hub.download(TINYSTORIES, TINYSTORIES_TRAIN, 9500)
    assert server.starts[:5] == [0, 1000, 2000, 3000, 3000]
    server.breaks_at, server.version, server.starts = None, version, []
    assert hub.download(TINYSTORIES, TINYSTORIES_TRAIN, 9500).read_bytes() == CONTENT[:9500]
    assert server.starts[0] == start


def test_a_download_that_stays_broken_is_one_message_and_is_not_kept(server, download, messages):
    server.breaks_at = 3500
    with pytest.raises(hub.HubUnavailable, match="Can't get all of"):
        download()
    assert not messages() and not logging.lastResort.filters
    server.breaks_at = None
    assert download()


def test_a_line_that_drops_four_times_goes_on_where_it_stopped(server, download):
    server.drops = [1500, 3500, 5500, 7500]
    assert download() and not server.drops
    assert server.starts == sorted(server.starts) and server.starts.count(0) == 1


@pytest.mark.parametrize(
    "hashed",
    [hashlib.sha256, lambda content: hashlib.sha1(b"blob %d\0" % len(content) + content)],
    ids=["large", "in git"],
)
def test_a_download_is_held_to_the_hubs_hash(server, hashed):
    server.version = hashed(CONTENT + b"!").hexdigest()
    with pytest.raises(hub.HubUnavailable, match="arrived damaged"):
        hub.download(TINYSTORIES, TINYSTORIES_TRAIN)
    assert server.starts == [0, 0, 0]
    server.version = hashed(CONTENT).hexdigest()
    spoilt = f"{TINYSTORIES_TRAIN}.{server.version[:16]}.partial"
    (hub.cache_for(TINYSTORIES) / spoilt).write_bytes(b"rot")
    assert hub.download(TINYSTORIES, TINYSTORIES_TRAIN).read_bytes() == CONTENT
    assert (server.starts[3], server.starts[-1]) == (3, 0)


@pytest.mark.parametrize("status", [503, 429])
def test_a_busy_hub_is_asked_again_when_it_says(server, download, status):
    server.faults = [status] * 4 + [None] + [status] * 4  # for the file's size, then for its bytes
    assert download() and not server.faults
    assert status != 429 or min(server.waits) >= 90


def test_a_slow_hub_is_waited_for(server, download, monkeypatch):
    monkeypatch.setattr(hub, "IMPATIENT_SECONDS", 0)
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
    server.faults = ["silence", None, "silence"]
    assert download() and not server.faults


def test_progress_is_shown_in_a_log(server, download, messages, monkeypatch):
    monkeypatch.setattr(console, "LOG_SECONDS", 0)
    assert download()
    assert set(messages()) == {f"Downloading {TINYSTORIES_TRAIN}: 0 of 0 MB"}


def test_offline_only_the_cache_is_used(server, monkeypatch, messages):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(hub.HubUnavailable, match=r"OfflineModeIsEnabled.*Check the network"):
        hub.download(TINYSTORIES, TINYSTORIES_TRAIN)
    assert not server.waits and not messages()
    (hub.cache_for(TINYSTORIES) / TINYSTORIES_TRAIN).write_bytes(CONTENT)
    assert hub.download(TINYSTORIES, TINYSTORIES_TRAIN).read_bytes() == CONTENT


@pytest.mark.parametrize("faults", [[], [429, 503, 503]])
def test_the_demo_takes_tinystories_when_it_can(server, tmp_path, faults):
    server.faults = list(faults)
    assert choose_text(tmp_path, "tinystories:valid") == "tinystories:valid"


@pytest.mark.parametrize("fault", ["HTTP 403", "no answer"])
def test_the_demo_says_in_one_line_when_it_cannot(server, tmp_path, messages, monkeypatch, fault):
    if fault == "no answer":
        monkeypatch.setattr(hub, "IMPATIENT_SECONDS", 0.3)
        server.released.clear()
    server.refusal = 403
    assert choose_text(tmp_path, "tinystories:valid") == "synthetic"
    [line] = messages()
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

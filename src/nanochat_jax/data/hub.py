"""Downloads of data sets, from the Hugging Face hub or from a plain URL.

huggingface_hub does the transfers, with its retries and its waits for a rate limit, so the usual
HF_* variables apply. This module adds a cache that is used without asking the network, the first
part of a file, a check of the hub's hash, and one line for progress and one for a failure.
"""

import hashlib
import io
import logging
import queue
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from nanochat_jax.errors import UserError
from nanochat_jax.files.storage import writing_to
from nanochat_jax.runtime.console import Progress

TIMEOUT_SECONDS = 60  # as long as `hf_hub_download` waits for a slow hub
IMPATIENT_SECONDS = 5.0
RANGE_BYTES = 10 * 2**20  # of one request, and so the most that a dropped connection loses
ATTEMPTS_IF_DAMAGED = 3
CURE = "Check the network and any HF_* variables."


class HubUnavailable(UserError):
    """The hub can't be reached, or refuses."""


def download(repo: str, name: str, first_bytes: int | None = None, patient: bool = True) -> Path:
    """Returns a data set's file, or its first bytes, from the cache or else from the hub.

    A caller that has something to fall back on is not `patient`, and hears within seconds that
    there is no network.
    """
    from huggingface_hub import hf_hub_url

    url = hf_hub_url(repo, name, repo_type="dataset")
    path = cache_for(repo) / (f"first-{first_bytes}-{name}" if first_bytes else name)
    with _locked(path):
        if path.exists():
            return path
        if not patient:
            _require_an_answer(url)
        with failing_as(f"Can't get {url}", CURE):
            whole_size, etag = _size_and_etag(url, send_token=True)
        size = min(whole_size, first_bytes or whole_size)
        partial = _partial_path(path, etag)
        for _ in range(ATTEMPTS_IF_DAMAGED):
            with failing_as(f"Can't get all of {url}"), writing_to(path):
                # `hf_hub_download` can neither stop early nor continue a file that was begun.
                if size < whole_size or partial.exists():
                    _download_ranges(url, partial, size, send_token=True)
                else:
                    _download_whole(repo, name, partial, size)
            if size < whole_size or _has_hash(partial, etag):
                return partial.replace(path)
            partial.unlink()
    raise HubUnavailable(f"{url} arrived damaged: its hash isn't the hub's.")


def fetch(url: str, path: Path) -> Path:
    """Downloads a file that isn't on the hub to `path`, unless that exists. No token is sent."""
    with _locked(path):
        if path.exists():
            return path
        with failing_as(f"Can't get {url}", CURE):
            size, etag = _size_and_etag(url, send_token=False)
        partial = _partial_path(path, etag)
        with failing_as(f"Can't get all of {url}"), writing_to(path):
            _download_ranges(url, partial, size, send_token=False)
        return partial.replace(path)


def cache_for(repo: str) -> Path:
    """Returns the folder that keeps the downloads from a repository, under $HF_HOME/assets."""
    from huggingface_hub import cached_assets_path, constants

    owner, dataset = repo.split("/")
    return cached_assets_path("nanochat-jax", owner, dataset, assets_dir=constants.HF_ASSETS_CACHE)


@contextmanager
def failing_as(failure: str, cure: str = "") -> Iterator[None]:
    """Turns a failure of huggingface_hub's into one message: "`failure` (why). `cure`".

    Meanwhile the library's notes on each retry are shown as progress, and so don't bury it.
    """

    def show_as_progress(record: logging.LogRecord) -> bool:
        is_about_a_transfer = record.name.endswith(("._http", ".file_download"))
        if record.levelno != logging.WARNING or not is_about_a_transfer:
            return True
        progress.show(" ".join(record.getMessage().split()))
        return False

    handlers = list(logging.getLogger("huggingface_hub").handlers)
    for handler in handlers:
        handler.addFilter(show_as_progress)
    try:
        with Progress() as progress:
            yield
    except Exception as error:  # the client's errors differ between its releases
        if isinstance(error, OSError) and error.errno:  # the disk, not the network
            raise
        raise HubUnavailable(f"{failure} ({reason_of(error)}). {cure}".strip()) from None
    finally:
        for handler in handlers:
            handler.removeFilter(show_as_progress)


def reason_of(error: Exception) -> str:
    """Says in a few words why a request failed, such as "HTTP 404"."""
    if isinstance(error, HubUnavailable):
        return str(error)
    status = _status_of(error) or _status_of(error.__cause__)
    return f"HTTP {status}" if status else type(error).__name__


def _status_of(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _locked(path: Path) -> filelock.BaseFileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(f"{path}.lock")


def _partial_path(path: Path, etag: str) -> Path:
    """Names an unfinished download by its version, so that a changed file is never continued."""
    return path.with_name(f"{path.name}.{etag[:16]}.partial")


def _require_an_answer(url: str) -> None:
    """Asks the hub once, and fails unless it gives some answer soon. A refusal is an answer."""
    from huggingface_hub import get_hf_file_metadata

    failures: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def ask() -> None:
        try:
            get_hf_file_metadata(url)
            failures.put(None)
        except Exception as error:
            failures.put(None if _status_of(error) else reason_of(error))

    # A thread, because no timeout of the client covers a name lookup that hangs.
    threading.Thread(target=ask, daemon=True).start()
    try:
        failure = failures.get(timeout=IMPATIENT_SECONDS)
    except queue.Empty:
        failure = f"no answer in {IMPATIENT_SECONDS:g} s"
    if failure:
        raise HubUnavailable(f"Can't get {url} ({failure}). {CURE}")


def _size_and_etag(url: str, send_token: bool) -> tuple[int, str]:
    """Asks for a file's size in bytes and its ETag, which changes when the file does."""
    from huggingface_hub import get_hf_file_metadata

    metadata = get_hf_file_metadata(
        url, token=None if send_token else False, timeout=TIMEOUT_SECONDS, retry_on_errors=True
    )
    if not metadata.size:
        raise HubUnavailable("it gave no size")
    return metadata.size, "".join(filter(str.isalnum, metadata.etag or ""))


def _download_whole(repo: str, name: str, destination: Path, size: int) -> None:
    """Gets a whole file with `hf_hub_download`, by way of a scratch folder."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import tqdm

    class ProgressBar(tqdm):
        """Reports through our progress line, since the library's bar shows nothing in a log."""

        most_bytes = 0  # of any bar, as one download may have two

        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": False, "file": io.StringIO()})

        def display(self, *_: Any, **__: Any) -> None:
            ProgressBar.most_bytes = max(ProgressBar.most_bytes, int(self.n))
            _show_progress(progress, name, ProgressBar.most_bytes, size)

    scratch = destination.with_suffix(".scratch")
    try:
        with Progress() as progress:
            downloaded = hf_hub_download(
                repo, name, repo_type="dataset", local_dir=scratch, tqdm_class=ProgressBar
            )
        Path(downloaded).replace(destination)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _download_ranges(url: str, partial: Path, size: int, send_token: bool) -> None:
    """Extends the file `partial` to the first `size` bytes of `url`, by HTTP range requests."""
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    headers = build_hf_headers(token=None if send_token else False)
    headers["Accept-Encoding"] = "identity"
    with partial.open("ab") as file, Progress() as progress:
        while file.tell() < size:
            start, end = file.tell(), min(file.tell() + RANGE_BYTES, size)
            headers["Range"] = f"bytes={start}-{end - 1}"
            response = http_backoff("GET", url, headers=headers, timeout=TIMEOUT_SECONDS)
            hf_raise_for_status(response)
            if response.status_code == 206:
                content = response.content[: end - start]
            else:  # the server ignored the range, and sent the whole file
                content = response.content[start:size]
            if not content:
                raise HubUnavailable("the connection closed early")
            file.write(content)
            _show_progress(progress, url, file.tell(), size)


def _show_progress(progress: Progress, source: str, done: int, size: int) -> None:
    name = source.rpartition("/")[2]
    progress.show(f"Downloading {name}: {done / 1e6:,.0f} of {size / 1e6:,.0f} MB")


def _has_hash(path: Path, etag: str) -> bool:
    """Checks a file against the hub's ETag, if that is a hash. The library checks only the size."""
    if len(etag) == 64:  # a large file's is its SHA-256
        digest = hashlib.sha256()
    elif len(etag) == 40:  # a small file's is its id in git
        digest = hashlib.sha1(b"blob %d\0" % path.stat().st_size)
    else:
        return True
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest() == etag

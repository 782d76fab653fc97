"""Downloads, mostly from the Hugging Face hub. They resume, and can stop after the first bytes.

huggingface_hub gives the address, the token, the client and the cache folder, so the usual HF_*
variables apply. Its own download starts over in each process and only takes whole files.
"""

import hashlib
import queue
import threading
import time
from pathlib import Path

import filelock

from nanochat_jax.errors import UserError
from nanochat_jax.files.storage import writing_to
from nanochat_jax.runtime.console import Progress

ANSWER_SECONDS = 5.0
STALL_SECONDS = 10.0
ATTEMPTS = 3
RETRY_SECONDS = 1.0


class HubUnavailable(UserError):
    """The hub can't be reached, or refuses."""


def download(repo: str, name: str, first_bytes: int | None = None) -> Path:
    """A data set's file, or its first bytes, from the cache or else from the hub."""
    from huggingface_hub import hf_hub_url

    path = cache_for(repo) / (f"first-{first_bytes}-{name}" if first_bytes else name)
    return fetch(hf_hub_url(repo, name, repo_type="dataset"), path, first_bytes, is_hub=True)


def cache_for(repo: str) -> Path:
    from huggingface_hub import cached_assets_path, constants

    owner, dataset = repo.split("/")
    return cached_assets_path("nanochat-jax", owner, dataset, assets_dir=constants.HF_ASSETS_CACHE)


def fetch(url: str, path: Path, first_bytes: int | None = None, is_hub: bool = False) -> Path:
    """Downloads to `path`, unless that exists. Only the hub is sent the user's token."""
    token = None if is_hub else False
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock"):
        if path.exists():
            return path
        whole, version = _ask_size_and_version(url, token)
        size = min(whole, first_bytes or whole)
        # Named by version, so that a file that changed on the hub is never continued.
        partial = path.with_name(f"{path.name}.{version[:16]}.partial")
        for attempt in range(ATTEMPTS):
            time.sleep(attempt * RETRY_SECONDS)
            try:
                with writing_to(partial):
                    _continue(url, token, partial, size)
                if is_hub and size == whole and not _has_hash(partial, version):
                    partial.unlink()
                    raise HubUnavailable(f"{url} arrived damaged: its hash isn't the hub's.")
                return partial.replace(path)
            except HubUnavailable as error:
                failure = error
        raise failure


def _has_hash(path: Path, version: str) -> bool:
    """The hub's version of a large file is its SHA-256, and of a small one its id in git."""
    as_blob = b"blob %d\0" % path.stat().st_size
    digest = {64: hashlib.sha256(), 40: hashlib.sha1(as_blob)}.get(len(version))
    with path.open("rb") as file:
        return not digest or hashlib.file_digest(file, lambda: digest).hexdigest() == version


def _ask_size_and_version(url: str, token: bool | None) -> tuple[int, str]:
    """A busy server is asked again. Silence isn't, since the demo waits for this when offline."""
    for attempt in range(ATTEMPTS):
        time.sleep(attempt * RETRY_SECONDS)
        if not isinstance(answer := _ask(url, token), str):
            return answer
        if not answer.startswith(("HTTP 429", "HTTP 5")):
            break
    raise HubUnavailable(f"Can't get {url} ({answer}). Check the network and any HF_* variables.")


def _ask(url: str, token: bool | None) -> tuple[int, str] | str:
    """Or the reason for a failure."""
    import huggingface_hub

    answers: queue.SimpleQueue[tuple[int, str] | str] = queue.SimpleQueue()

    def ask() -> None:
        try:
            found = huggingface_hub.get_hf_file_metadata(url, token=token, timeout=STALL_SECONDS)
            version = "".join(filter(str.isalnum, found.etag or ""))
            answers.put((found.size, version) if found.size else "it gave no size")
        except Exception as error:  # the client's errors differ between its releases
            answers.put(reason_of(error))

    # A thread, because no timeout of the client covers a name lookup that hangs.
    threading.Thread(target=ask, daemon=True).start()
    try:
        return answers.get(timeout=ANSWER_SECONDS)
    except queue.Empty:
        return f"no answer in {ANSWER_SECONDS:g} s"


def _continue(url: str, token: bool | None, partial: Path, size: int) -> None:
    from huggingface_hub.utils import build_hf_headers, get_session

    with partial.open("ab") as file, Progress() as progress:
        if file.tell() == size:
            return
        headers = {"Range": f"bytes={file.tell()}-{size - 1}", "Accept-Encoding": "identity"}
        try:
            with get_session().stream(
                "GET",
                url,
                headers=build_hf_headers(token=token) | headers,
                follow_redirects=True,
                timeout=STALL_SECONDS,
            ) as response:
                response.raise_for_status()
                if response.status_code != 206:  # the range was ignored
                    file.seek(0)
                    file.truncate()
                for chunk in response.iter_bytes():
                    file.write(chunk[: size - file.tell()])
                    megabytes = f"{file.tell() / 1e6:,.0f} of {size / 1e6:,.0f} MB"
                    progress.show(f"Downloading {url.rpartition('/')[2]}: {megabytes}")
                    if file.tell() == size:
                        return
            reason = "the connection closed early"
        except Exception as error:
            if isinstance(error, OSError) and error.errno:  # the disk, not the network
                raise
            reason = reason_of(error)
    raise HubUnavailable(f"Can't get all of {url} ({reason}).")


def reason_of(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return f"HTTP {status}" if status else type(error).__name__

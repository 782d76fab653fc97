"""Lists and gets the files of a model to import, from a folder or a repository of the hub."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nanochat_jax.data.hub import HubUnavailable, failing_as, reason_of
from nanochat_jax.errors import UserError, require
from nanochat_jax.files.text import open_text
from nanochat_jax.runtime.console import say

HUB_SECONDS = 20
DEEPEST = 3  # as in base_checkpoints/d12/model_001000.pt


@dataclass(frozen=True)
class Folder:
    """A model's files by name. One on the hub is downloaded only when it is asked for."""

    label: str  # for messages
    names: list[str]  # relative, with slashes
    get: Callable[[str], Path]  # downloads, if it must

    @classmethod
    def open(cls, source: str | Path) -> Self:
        """Opens a folder, or else the repository OWNER/NAME or OWNER/NAME@REVISION."""
        path = Path(source)
        if path.is_dir():
            return cls(str(path), _file_names(path), path.joinpath)
        require(not path.exists(), f"{path} is a file. Name the folder that it is in.")
        match = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(@[\w./-]+)?", str(source))
        require(
            bool(match) and not Path(path.parts[0]).exists(),
            f"There is no folder {source}. Name one, or a repository of the hub as OWNER/NAME.",
        )
        repo, _, revision = str(source).partition("@")
        return cls._on_the_hub(repo, revision)

    @classmethod
    def _on_the_hub(cls, repo: str, revision: str) -> Self:
        import huggingface_hub as hub

        try:
            info = hub.HfApi().model_info(repo, revision=revision or None, timeout=HUB_SECONDS)
        except Exception as error:  # the client's errors differ between its releases
            refusal = f"{repo} is no folder, and the hub didn't give it ({reason_of(error)})."
            cached = _cached_snapshot(repo, revision)
            if not cached:
                raise HubUnavailable(f"{refusal} Check the name, and HF_TOKEN.") from None
            say(f"{refusal} Using the copy in the cache.")
            return cls.open(cached)

        def get(name: str) -> Path:
            with failing_as(f"Can't get {name} of {repo}"):
                return Path(hub.hf_hub_download(repo, name, revision=info.sha))

        return cls(repo, sorted(file.rfilename for file in info.siblings or ()), get)

    def text(self, name: str) -> str:
        """Reads a file that must be there."""
        require(name in self.names, f"{self.label} has no {name}. Fetch it too.")
        with open_text(self.get(name)) as file:
            return file.read()

    def json(self, name: str) -> dict[str, Any]:
        """Reads a file that must hold a JSON object."""
        text, path = self.text(name), self.get(name)
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON ({error}). Fetch it again.") from None
        require(isinstance(content, dict), f"{path} holds no JSON object. Fetch it again.")
        return content


def _file_names(folder: Path) -> list[str]:
    names = []
    for depth in range(DEEPEST):
        for path in folder.glob("*/" * depth + "*"):
            if path.is_file():
                names.append(path.relative_to(folder).as_posix())
    return sorted(names)


def _cached_snapshot(repo: str, revision: str) -> Path | None:
    """Finds a repository's folder in the hub's cache, or its newest if the revision is unknown.

    Only the files that were needed are there, which `snapshot_download` would refuse.
    """
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))
    ref = root / "refs" / (revision or "main")
    if ref.is_file():
        revision = ref.read_text().strip()
    snapshots = root.glob(f"snapshots/{revision or '*'}")
    return max(snapshots, key=lambda folder: folder.stat().st_mtime, default=None)

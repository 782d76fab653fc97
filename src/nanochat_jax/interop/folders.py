"""The files of a model, in a folder or in a repository of the hub."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nanochat_jax.data.hub import HubUnavailable, reason_of
from nanochat_jax.errors import UserError, require
from nanochat_jax.files.text import open_text
from nanochat_jax.runtime.console import say

HUB_SECONDS = 20
DEEPEST = 3  # as in base_checkpoints/d12/model_001000.pt


@dataclass(frozen=True)
class Folder:
    label: str
    names: list[str]  # relative, with slashes
    get: Callable[[str], Path]  # downloads, if it must

    @classmethod
    def open(cls, source: str | Path) -> Self:
        path = Path(source)
        if path.is_dir():
            found = (file for depth in range(DEEPEST) for file in path.glob("*/" * depth + "*"))
            names = sorted(file.relative_to(path).as_posix() for file in found if file.is_file())
            return cls(str(path), names, path.joinpath)
        require(not path.exists(), f"{path} is a file. Name the folder that it is in.")
        match = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(@[\w./-]+)?", str(source))
        require(
            bool(match) and not Path(path.parts[0]).exists(),
            f"There is no folder {source}. Name one, or a repository of the hub as OWNER/NAME.",
        )
        return cls._on_the_hub(*str(source).partition("@")[::2])

    @classmethod
    def _on_the_hub(cls, repo: str, revision: str) -> Self:
        import huggingface_hub as hub

        try:
            about = hub.HfApi().model_info(repo, revision=revision or None, timeout=HUB_SECONDS)
        except Exception as error:  # the client's errors differ between its releases
            refusal = f"{repo} is no folder, and the hub didn't give it ({reason_of(error)})."
            cached = _cached(repo, revision)
            if not cached:
                raise HubUnavailable(f"{refusal} Check the name, and HF_TOKEN.") from None
            say(f"{refusal} Using the copy in the cache.")
            return cls.open(cached)

        def get(name: str) -> Path:
            try:
                return Path(hub.hf_hub_download(repo, name, revision=about.sha))
            except Exception as error:
                if isinstance(error, OSError) and error.errno:  # the disk, not the network
                    raise
                raise HubUnavailable(f"Can't get {name} of {repo} ({reason_of(error)}).") from None

        return cls(repo, sorted(file.rfilename for file in about.siblings or ()), get)

    def json(self, name: str) -> dict[str, Any]:
        require(name in self.names, f"{self.label} has no {name}. Fetch it too.")
        with open_text(path := self.get(name)) as file:
            text = file.read()
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON ({error}). Fetch it again.") from None
        require(isinstance(content, dict), f"{path} holds no JSON object. Fetch it again.")
        return content


def _cached(repo: str, revision: str) -> Path | None:
    """Only the files that were needed are there, which `snapshot_download` would refuse."""
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))
    named = root / "refs" / (revision or "main")
    if named.is_file():
        revision = named.read_text().strip()
    snapshots = root.glob(f"snapshots/{revision or '*'}")
    return max(snapshots, key=lambda folder: folder.stat().st_mtime, default=None)

"""The text for a first run, when the user names none."""

from pathlib import Path

from nanochat_jax.config import require
from nanochat_jax.data import store
from nanochat_jax.data.hub import HubUnavailable
from nanochat_jax.data.sources import open_source
from nanochat_jax.files.storage import read_versioned
from nanochat_jax.runtime.console import say


def choose_text(folder: Path, wanted: str) -> str:
    """Work that has begun in `folder` keeps its text, even if the hub has come or gone since."""
    if (folder / store.MANIFEST).exists():
        sources = read_versioned(folder / store.MANIFEST, store.FORMAT_VERSION)["sources"]
        require(
            sources in ([wanted], ["synthetic"]),
            f"{folder.parent} was begun on {sources[0]}. Repeat its --data, or choose a new --out.",
        )
        return sources[0]
    try:
        open_source(wanted)
    except HubUnavailable as error:
        say(f"{error} Using built-in synthetic stories instead.")
        return "synthetic"
    return wanted

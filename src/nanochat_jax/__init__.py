"""nanochat in JAX and Flax NNX: from raw text to a model you can chat with."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nanochat_jax.api import (
        Model,
        Reply,
        activations,
        chat,
        export,
        fit,
        generate,
        import_run,
        load,
        prepare,
        report,
        score,
        sweep,
        train,
    )
    from nanochat_jax.errors import Diverged, Interrupted, UserError
    from nanochat_jax.model.probes import probe
    from nanochat_jax.runtime.compilation import reported
    from nanochat_jax.runtime.eager import eager

__version__ = "0.1.0"
__all__ = [
    "Diverged", "Interrupted", "Model", "Reply", "UserError", "activations", "chat", "eager",
    "export", "fit", "generate", "import_run", "load", "prepare", "probe", "report", "reported",
    "score", "sweep", "train",
]  # fmt: skip

_HOMES = {"eager": "runtime.eager", "probe": "model.probes", "reported": "runtime.compilation"}
_HOMES |= dict.fromkeys(("Diverged", "Interrupted", "UserError"), "errors")


def __getattr__(name: str) -> object:
    """Nothing is imported before it is asked for, so that the command starts at once."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

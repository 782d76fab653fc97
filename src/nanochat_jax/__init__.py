"""nanochat in JAX and Flax NNX: from raw text to a model you can chat with.

This is the Python API, most of which is written in api.py. Nothing is imported before it is asked
for, so that the command starts at once.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nanochat_jax.api import (
        Model,
        Reply,
        activations,
        chat,
        compare,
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
    "Diverged", "Interrupted", "Model", "Reply", "UserError", "activations", "chat", "compare",
    "eager", "export", "fit", "generate", "import_run", "load", "prepare", "probe", "report",
    "reported", "score", "sweep", "train",
]  # fmt: skip

# The module that defines each name that api.py doesn't.
_MODULE_OF = {
    "Diverged": "errors",
    "Interrupted": "errors",
    "UserError": "errors",
    "eager": "runtime.eager",
    "probe": "model.probes",
    "reported": "runtime.compilation",
}


def __getattr__(name: str) -> object:
    """Returns a name of the API, and imports its module if this is the first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULE_OF.get(name, 'api')}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

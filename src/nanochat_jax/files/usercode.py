"""Runs a Python file that the user has named, such as an architecture or a reward function."""

import hashlib
import sys
import traceback
import types
from bdb import BdbQuit
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nanochat_jax.errors import NO_VALUES, UserError, first_line, is_out_of_memory, is_tracer_error


def run_source(source: bytes, path: Path) -> dict[str, Any]:
    """Runs a file's source as a module, and returns the names that it defines.

    These very bytes are run, and not a second reading of the file or a .pyc.
    """
    module = types.ModuleType(f"user_{hashlib.sha256(source).hexdigest()}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    with blamed_on(path):
        exec(compile(source, path, "exec"), vars(module))
    return vars(module)


@contextmanager
def blamed_on(path: Path, only_its_lines: bool = False) -> Iterator[None]:
    """Turns a failure in the researcher's code into a message with its line.

    With `only_its_lines`, a failure that passed through no line of the file stays as it is.
    """
    try:
        yield
    except (UserError, BdbQuit):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        if is_out_of_memory(error) or (only_its_lines and not lines):
            raise
        place = f"{path}, line {lines[-1]}" if lines else str(path)
        cure = f"\n{NO_VALUES}" if is_tracer_error(error) else ""
        raise UserError(f"{place}: {type(error).__name__}: {first_line(error)}{cure}") from error

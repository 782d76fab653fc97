"""Everything that the release offers stays. More may be added."""

import importlib
import pkgutil

import pytest
from released import interface

import nanochat_jax


@pytest.mark.parametrize(
    ("kind", "list_current"),
    [
        ("command", interface.commands),
        ("preset", interface.presets),
        ("route", interface.routes),
        ("api", interface.api),
    ],
)
def test_nothing_that_was_released_has_gone(kind, list_current):
    released, current = interface.released(kind), set(list_current())
    assert released
    assert [line for line in released if line not in current] == []


def test_what_an_architecture_file_or_an_example_imported_is_still_there():
    released, gone = interface.released("from"), []
    for line in released:
        _, module, _, name = line.split()
        if not hasattr(importlib.import_module(module), name):
            gone.append(line)
    assert released and gone == []


def test_no_submodule_has_the_name_of_an_api_function():
    """Importing a submodule called `train` would replace the function `nanochat_jax.train`."""
    submodules = {module.name for module in pkgutil.iter_modules(nanochat_jax.__path__)}
    assert "api" in submodules
    assert submodules & set(nanochat_jax.__all__) == set()

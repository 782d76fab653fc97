"""Lists what the package offers its users, one fact to a line.

interface.txt is this list for release 0.1.0, and later code must still offer all of it. It was made
once, in a checkout of that release, and is never made again from newer code:

    PYTHONPATH=src python path/to/interface.py > interface.txt

The commands are read from their own help and messages, as a user sees them.
"""

import ast
import contextlib
import importlib
import inspect
import io
import os
import re
from pathlib import Path
from unittest import mock

import nanochat_jax
from nanochat_jax.cli.main import COMMANDS, main

LIST = Path(__file__).with_name("interface.txt")


def released(kind):
    """The release's lines that start with the word `kind`."""
    return [line for line in LIST.read_text("utf-8").splitlines() if line.split()[0] == kind]


def printed_by(*arguments):
    """All that a command prints, on a terminal so narrow that the help has one column."""
    output = io.TextIOWrapper(io.BytesIO(), "utf-8")
    with (
        mock.patch.dict(os.environ, COLUMNS="80"),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        contextlib.suppress(SystemExit),
    ):
        main(list(arguments))
    output.seek(0)
    return output.read()


def help_entries(command):
    """A command's positional arguments, as their placeholders, and its flags with their choices."""
    positionals, flags, box = [], {}, ""
    for line in printed_by(command, "--help").splitlines():
        if line.startswith("╭"):
            box = line
        if not re.match(r"│ \S", line):  # the rest of a description is indented
            continue
        entry = line.removeprefix("│ ").split("  ")[0].removesuffix(" │")
        if "positional arguments" in box:
            placeholder = entry.split()[0].lstrip("[")
            positionals.append(f"{placeholder}..." if " ...]" in entry else placeholder)
        elif entry.startswith("-"):
            words = entry.split()
            while words[0].endswith(","):  # as in: --serve, --no-serve
                flags[words.pop(0).removesuffix(",")] = []
            flags[words[0]] = choices_in(" ".join(words[1:2]))
    return positionals, flags


def choices_in(placeholder):
    words = ",".join(re.findall(r"\{([^}]*)\}", placeholder)).split(",")
    return [word for word in words if word not in ("", "None")]


def commands():
    for command in COMMANDS:
        yield f"command {command}"
        positionals, flags = help_entries(command)
        for place, placeholder in enumerate(positionals, 1):
            for value in choices_in(placeholder) or [placeholder]:
                yield f"command {command} positional {place} {value}"
        for flag, choices in flags.items():
            yield f"command {command} {flag}"
            for choice in choices:
                yield f"command {command} {flag} {choice}"


def presets():
    for command in ("pretrain", "rl"):
        names = re.search(r"Choose from: (.*)\.", printed_by(command, "--preset", "?"))[1]
        for name in names.split(", "):
            yield f"preset {command} {name}"


def routes():
    from nanochat_jax.config.commands import ServerConfig
    from nanochat_jax.server.app import create_app

    for route in create_app(mock.Mock(), {"id": "model"}, ServerConfig()).routes:
        for method in sorted(getattr(route, "methods", ["FILES"])):
            yield f"route {method} {route.path}"


def api():
    for name in nanochat_jax.__all__:
        yield f"api {name}"
        yield from parameters(name, getattr(nanochat_jax, name))
    for kind in (nanochat_jax.Model, nanochat_jax.Reply):
        for name in sorted({*dir(kind), *inspect.get_annotations(kind)}):
            if not name.startswith("_"):
                yield f"api {kind.__name__}.{name}"
                yield from parameters(f"{kind.__name__}.{name}", getattr(kind, name, None))


def parameters(name, function):
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # an attribute, or an exception with Python's own constructor
        return
    for place, parameter in enumerate(signature.parameters.values(), 1):
        line = f"api {name} takes {parameter.name}: {parameter.kind.description}"
        if parameter.kind < parameter.KEYWORD_ONLY:  # no caller depends on the order of the rest
            line += f", in place {place}"
        if parameter.default is not parameter.empty:
            line += f", default {parameter.default!r}"
        yield line


def imports():
    """What an architecture file could import from the model's file, and what the examples do."""
    gpt = importlib.import_module("nanochat_jax.model.gpt")
    pairs = {(gpt.__name__, name) for name in vars(gpt) if not name.startswith("_")}
    for example in Path("examples").glob("*.py"):
        for node in ast.walk(ast.parse(example.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("nanochat_jax"):
                pairs |= {(node.module, alias.name) for alias in node.names}
    for module, name in sorted(pairs):
        yield f"from {module} import {name}"


if __name__ == "__main__":
    print(*commands(), *presets(), *routes(), *api(), *imports(), sep="\n")

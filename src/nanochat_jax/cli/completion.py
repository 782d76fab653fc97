import contextlib
import importlib
import io
import os
import re
from dataclasses import dataclass
from typing import Literal

import tyro

from nanochat_jax.cli.flags import parse
from nanochat_jax.cli.main import COMMANDS
from nanochat_jax.config import settings

FLAGS_IN_HELP = re.compile(r"│ ((?:-[\w.-]+,? )+)(\S*)")  # in any column
# Each asks `nanochat completion --words …`, and completes file names if that offers nothing.
BASH = """_nanochat() {
    local IFS=$'\\n'
    COMPREPLY=($("${COMP_WORDS[0]}" completion --words "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null))
}
complete -o default -F _nanochat nanochat"""
ZSH = """_nanochat() {
    local -a found
    found=(${(f)"$($words[1] completion --words "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    if (( $#found )); then compadd -a found; else _files; fi
}
compdef _nanochat nanochat"""
FISH = """function _nanochat
    set -l words (commandline -opc)
    set -l typed (commandline -ct)
    $words[1] completion --words $words[2..] "$typed" 2>/dev/null
end
complete -c nanochat -a '(_nanochat)'
"""


@dataclass(frozen=True)
class Flags:
    """Print a script that completes commands, flags and choices. In your shell's start-up file:

    eval "$(nanochat completion bash)"
    """

    shell: tyro.conf.Positional[Literal["bash", "zsh", "fish"]]


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--words"]:
        *before, typed = arguments[1:] or [""]
        print("\n".join(word for word in offers(before, typed) if word.startswith(typed)))
    else:
        print({"bash": BASH, "zsh": ZSH, "fish": FISH}[parse(Flags, "completion", arguments).shell])


def offers(before: list[str], typed: str) -> list[str]:
    if not before:
        return [*COMMANDS, "--help", "--version"]
    if before[0] == "launch" and (job := next((w for w in before[1:] if w in COMMANDS), None)):
        before = before[before.index(job, 1) :]
    if before[0] not in COMMANDS or not (typed + before[-1]).count("-"):
        return []
    choices = _flags_of(before[0])
    if typed.startswith("-"):
        return list(choices)
    presets = settings.RL_PRESETS if before[0] == "rl" else settings.PRESETS
    return list(presets) if before[-1] == "--preset" else choices.get(before[-1], [])


def _flags_of(command: str) -> dict[str, list[str]]:
    """With their choices. Only the help knows all that a command takes."""
    os.environ["COLUMNS"] = "999"
    text = io.TextIOWrapper(io.BytesIO(), "utf-8")  # or else tyro draws no boxes
    with contextlib.redirect_stdout(text), contextlib.suppress(SystemExit):
        importlib.import_module(f"nanochat_jax.cli.{command}").main(["--help"])
    text.seek(0)
    found = {}
    for flags, values in FLAGS_IN_HELP.findall(text.read()):
        choices = [w for group in re.findall(r"\{(.*?)\}", values) for w in group.split(",")]
        for flag in re.findall(r"--[\w.-]+", flags):
            found[flag] = [word for word in choices if word != "None"]
    return found

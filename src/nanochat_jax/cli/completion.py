"""Tab completion for bash, zsh and fish.

`nanochat completion SHELL` prints a few lines of script. At each Tab they call back
`nanochat completion --words WORD…` with the line so far, and offer the words that it prints, or
file names if it prints none. So a script that a user has saved never goes out of date.

tyro can write such scripts too, but its scripts hold a copy of every command's flags, so every
command's parser would be built each time that a shell starts.
"""

import contextlib
import io
import os
import re
from dataclasses import dataclass
from typing import Literal

import tyro

from nanochat_jax.cli.flags import parse
from nanochat_jax.cli.main import COMMANDS, run_command
from nanochat_jax.config import settings

BASH = """_nanochat() {
    local IFS=$'\\n'
    COMPREPLY=($("${COMP_WORDS[0]}" completion --words "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null))
}
complete -o default -F _nanochat nanochat"""
ZSH = """_nanochat() {
    local -a offers
    offers=(${(f)"$($words[1] completion --words "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    if (( $#offers )); then compadd -a offers; else _files; fi
}
compdef _nanochat nanochat"""
FISH = """function _nanochat
    set -l words (commandline -opc)
    set -l typed (commandline -ct)
    $words[1] completion --words $words[2..] "$typed" 2>/dev/null
end
complete -c nanochat -a '(_nanochat)'
"""
SCRIPTS = {"bash": BASH, "zsh": ZSH, "fish": FISH}

# An entry of the help starts at a box's edge, in any column. It has a flag's spellings and then its
# value, as in "│ --serve, --no-serve" or "│ --device {auto,cpu,gpu,tpu}".
HELP_ENTRY = re.compile(r"│ (?P<spellings>(?:-[\w.-]+,? )+)(?P<value>\S*)")


@dataclass(frozen=True)
class CompletionFlags:
    """Print a script that completes commands, flags and choices. In your shell's start-up file:

    eval "$(nanochat completion bash)"
    """

    shell: tyro.conf.Positional[Literal["bash", "zsh", "fish"]]


def run_completion(arguments: list[str]) -> None:
    if arguments[:1] == ["--words"]:
        words = arguments[1:] or [""]
        earlier, typed = words[:-1], words[-1]
        print("\n".join(word for word in _candidates(earlier, typed) if word.startswith(typed)))
    else:
        flags = parse(CompletionFlags, "completion", arguments)
        print(SCRIPTS[flags.shell])


def _candidates(earlier: list[str], typed: str) -> list[str]:
    """Returns the words that may follow `earlier`. `typed` is the start of the next word."""
    if not earlier:
        return [*COMMANDS, "--help", "--version"]
    command, previous = _command_of(earlier), earlier[-1]
    if command not in COMMANDS:
        return []
    if typed.startswith("-"):
        return list(_choices_by_flag(command))
    if previous == "--preset":
        return list(settings.RL_PRESETS if command == "rl" else settings.PRESETS)
    if previous.startswith("-"):
        return _choices_by_flag(command).get(previous, [])
    return []


def _command_of(words: list[str]) -> str:
    """Returns the command whose flags are being typed. After `launch pretrain`, it is pretrain."""
    if words[0] == "launch":
        for word in words[1:]:
            if word in COMMANDS:
                return word
    return words[0]


def _choices_by_flag(command: str) -> dict[str, list[str]]:
    """Returns every flag of a command, each with the words that it takes, if they are fixed."""
    choices_by_flag = {}
    for entry in HELP_ENTRY.finditer(_help_of(command)):
        choices = []
        for group in re.findall(r"\{(.*?)\}", entry["value"]):
            choices += [word for word in group.split(",") if word != "None"]
        for flag in re.findall(r"--[\w.-]+", entry["spellings"]):
            choices_by_flag[flag] = choices
    return choices_by_flag


def _help_of(command: str) -> str:
    """Returns the text of a command's help, which is the one place that lists all of its flags."""
    os.environ["COLUMNS"] = "999"  # so that no entry is broken over two lines
    output = io.TextIOWrapper(io.BytesIO(), "utf-8")  # without an encoding, tyro draws no boxes
    with contextlib.redirect_stdout(output), contextlib.suppress(SystemExit):
        run_command(command, ["--help"])
    output.seek(0)
    return output.read()

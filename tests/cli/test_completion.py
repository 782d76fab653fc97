import subprocess
import sys

import pytest
from released.interface import help_entries, released

from nanochat_jax.cli.main import COMMANDS


@pytest.fixture
def offered(cli, monkeypatch):
    """What the callback of the shells' scripts answers. The last word is the one being typed."""
    monkeypatch.setenv("COLUMNS", "80")  # completing changes it, and this puts it back

    def ask(*words):
        status, output, messages = cli("completion", "--words", *words)
        assert (status, messages) == (0, "")
        return output.split()

    return ask


def completed(line):
    script = f"""nanochat() {{ {sys.executable} -m nanochat_jax "$@"; }}
    eval "$(nanochat completion bash)"
    COMP_WORDS=(nanochat {line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
    _nanochat; echo "${{COMPREPLY[@]}}" """
    return subprocess.check_output(["bash", "-c", script], text=True).split()


def test_bash_completes_commands_flags_and_choices():
    assert completed("pr") == ["prepare", "pretrain", "profile"]
    assert completed("launch pretrain --model.no-sm") == ["--model.no-smear"]
    assert completed("export run --format ''") == [
        "gguf",
        "nanochat",
        "safetensors",
        "transformers",
    ]
    assert completed("pretrain --preset s") == ["small", "speedrun"]
    assert completed("generate --debug ru") == []


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_each_shell_has_a_script_that_calls_back(cli, shell):
    status, script, _ = cli("completion", shell)
    assert status == 0 and "completion --words" in script


@pytest.mark.parametrize("command", COMMANDS)
def test_the_flags_that_are_completed_are_exactly_those_in_the_help(offered, command):
    flags = offered(command, "--")
    _, in_help = help_entries(command)
    assert sorted(flags) == sorted(set(in_help) - {"-h"})
    # Both of those read the help, and could overlook the same flags. The release's list can't.
    lines = [line.split() for line in released("command")]
    in_release = {words[2] for words in lines if words[1] == command and len(words) == 3}
    assert in_release - {"-h"} <= set(flags)


@pytest.mark.parametrize("command", ["pretrain", "serve", "report"])
def test_a_flags_choices_are_completed(offered, command):
    _, in_help = help_entries(command)
    with_choices = {flag: choices for flag, choices in in_help.items() if choices}
    assert len(with_choices) >= 2
    assert {flag: offered(command, flag, "") for flag in with_choices} == with_choices


def test_presets_are_the_commands_own_and_paths_are_left_to_the_shell(offered):
    assert offered("rl", "--preset", "") == ["grpo", "nanochat"]
    assert offered("rl", "--init", "") == offered("chat", "my-run", "") == []
    assert offered("nonsense", "--") == []

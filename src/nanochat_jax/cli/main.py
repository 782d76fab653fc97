"""The entry point: runs the command that was named, and turns its failures into one message.

The exit status is 2 for a mistake of the user's, 1 if training diverged or memory ran out, and
128 plus the signal's number if a signal stopped the command.
"""

import gc
import importlib
import io
import os
import shlex
import signal
import sys
import warnings
from bdb import BdbQuit
from typing import NoReturn

from nanochat_jax import __version__
from nanochat_jax.errors import (
    NO_VALUES,
    Diverged,
    Interrupted,
    OutOfMemory,
    UserError,
    describe_os_error,
    is_out_of_memory,
    is_tracer_error,
    suggestion,
)
from nanochat_jax.runtime.console import mute, say

# For each command: the file of this folder that holds its `run_NAME`, and its line in the help.
COMMANDS = {
    "demo": ("train", "Do the whole job in minutes: prepare, pretrain, fine-tune, chat."),
    "prepare": ("data", "Turn text into a tokenizer and token files."),
    "pretrain": ("train", "Train a base model on prepared data."),
    "plan": ("debug", "Say what pretraining would take: memory, hours and cost."),
    "sft": ("train", "Fine-tune a run on conversations."),
    "rl": ("train", "Improve a chat run on a task by its rewards, with GRPO."),
    "merge": ("train", "Add a LoRA run's adapter into its weights."),
    "import": ("data", "Make a run of a Llama, SmolLM2, Qwen or nanochat model."),
    "export": ("data", "Write a run's model for llama.cpp (GGUF), transformers or nanochat."),
    "eval": ("use", "Score a run: bits per byte, CORE, the chat tasks and ChatCORE."),
    "harness": ("use", "Score a run with lm-evaluation-harness."),
    "speedrun": ("train", "Do nanochat's whole recipe, from the download to the report."),
    "launch": ("train", "Run pretrain, sft, rl or eval as one job on many hosts."),
    "generate": ("use", "Continue a text."),
    "score": ("use", "Measure how well a run predicts each document in a file."),
    "chat": ("use", "Talk to a run in the terminal."),
    "serve": ("use", "Serve a run over HTTP, with a chat page."),
    "sweep": ("study", "Train a family of models, for a scaling law or an ablation."),
    "compare": ("study", "Find out whether an idea is better than the baseline."),
    "fit": ("study", "Fit scaling laws to a sweep, or to any table of runs."),
    "runs": ("study", "List the runs below a folder, with their progress and loss."),
    "report": ("study", "Draw a sweep, a table or runs as one HTML page, with figures."),
    "check": ("debug", "Test an experiment's file for leaks, dead weights and unread losses."),
    "inspect": ("debug", "Look inside a run: its weights, what it makes of a prompt, or a batch."),
    "profile": ("debug", "Say where a training step's time goes, and what bounds it."),
    "doctor": ("debug", "List versions, devices and kernels, and look for faults in the set-up."),
    "completion": (
        "completion",
        "Print a script that completes these commands in bash, zsh or fish.",
    ),
}


def main(arguments: list[str] | None = None) -> NoReturn:
    """Runs the command line `arguments`, or else the process's own, and exits."""
    gc.set_threshold(20_000)  # importing JAX and tracing make many objects that stay
    if os.environ.get("NO_COLOR"):  # only the help has colour, and tyro has a variable of its own
        os.environ["PYTHON_TYRO_ANSI_CODES"] = "False"
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack the model's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments is None:
        arguments = sys.argv[1:]

    try:
        with warnings.catch_warnings():
            # On a full disk this would bury the one message. The next start mends the cache.
            warnings.filterwarnings("ignore", "Error writing persistent compilation cache entry")
            _dispatch(arguments)
        sys.stdout.flush()
    except UserError as error:
        _fail(f"Error: {error}", 2)
    except Diverged as error:
        message = f"Error: {error}"
        if not _asks_to_debug(arguments):
            message += f"\nTo step through it: {shlex.join(['nanochat', *arguments, '--debug'])}"
        _fail(message, 1)
    except OutOfMemory as error:
        _fail(f"Error: {error}", 1)
    except Interrupted as stop:
        _fail(str(stop), 128 + stop.signal_number)
    except (KeyboardInterrupt, BdbQuit):
        _fail("Stopped.", 128 + signal.SIGINT)
    except BrokenPipeError:  # the reader, such as `head`, has all that it needs
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if error.errno is None:
            raise
        _fail(f"Error: {describe_os_error(error)}", 2)
    except Exception as error:
        if is_tracer_error(error) and not _asks_to_debug(arguments):
            error.add_note(f"\n{NO_VALUES}")
        if not is_out_of_memory(error):
            raise
        _fail(f"Error: There isn't enough memory. {_memory_advice(arguments[0])}", 1)
    sys.exit(0)


def run_command(name: str, arguments: list[str]) -> None:
    """Imports the one file that holds the command `name`, and runs the command."""
    file, _ = COMMANDS[name]
    module = importlib.import_module(f"nanochat_jax.cli.{file}")
    getattr(module, f"run_{name}")(arguments)


def _dispatch(arguments: list[str]) -> None:
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help"):
        _print_help()
    elif name == "--version":
        print(f"nanochat-jax {__version__}")
    elif name not in COMMANDS:
        raise UserError(f"There is no command {name!r}. {suggestion(name, COMMANDS)}")
    elif _asks_to_debug(arguments):
        from nanochat_jax.runtime.eager import eager

        with eager():
            run_command(name, arguments[1:])
    else:
        run_command(name, arguments[1:])


def _print_help() -> None:
    print("usage: nanochat COMMAND [options]\n")
    for name, (_, summary) in COMMANDS.items():
        print(f"  {name:<12}{summary}")
    print("\nnanochat COMMAND --help lists a command's options.")


def _asks_to_debug(arguments: list[str]) -> bool:
    """Says whether the command itself was given --debug."""
    if arguments[0] == "completion":  # its arguments are a line that is still being typed
        return False
    if "--" in arguments:  # what follows is for another program
        arguments = arguments[: arguments.index("--")]
    return "--debug" in arguments


def _memory_advice(command: str) -> str:
    """Names the flags with which the command would need less memory."""
    if command == "serve":
        return "Lower --rows or --pages, or pass --dtype bfloat16 if the device has that type."
    if command == "rl":
        return "Lower --engine.rows, --train.max-tokens or --system.micro-batch-rows."
    if command in ("pretrain", "sft", "speedrun", "profile"):
        return (
            "Lower --system.micro-batch-rows, or pass --system.remat on or --system.sharding full."
        )
    if command in ("generate", "chat", "score", "eval", "harness", "inspect"):
        return (
            "Pass --dtype bfloat16 if the device has that type, "
            "or --device cpu to use the machine's memory."
        )
    return "Use a smaller model, or a larger machine."


def _fail(message: str, status: int) -> NoReturn:
    mute(False)  # any host reports a failure
    say(message)
    sys.exit(status)

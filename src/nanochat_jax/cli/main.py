"""Finds the subcommand, and turns failures into one message and an exit status."""

import gc
import importlib
import io
import itertools
import os
import shlex
import signal
import sys
from bdb import BdbQuit
from contextlib import ExitStack
from typing import NoReturn

from nanochat_jax import __version__
from nanochat_jax.errors import (
    Diverged,
    Interrupted,
    OutOfMemory,
    UserError,
    describe_os_error,
    is_out_of_memory,
    suggestion,
)
from nanochat_jax.runtime.console import mute, say

# Each is a module here with a `main(arguments)`. None imports JAX before its flags are parsed.
COMMANDS = {
    "demo": "Do the whole job in minutes: prepare, pretrain, fine-tune, chat.",
    "prepare": "Turn text into a tokenizer and token files.",
    "pretrain": "Train a base model on prepared data.",
    "plan": "Say what pretraining would take: memory, hours and cost.",
    "sft": "Fine-tune a run on conversations.",
    "rl": "Improve a chat run on a task by its rewards, with GRPO.",
    "merge": "Add a LoRA run's adapter into its weights.",
    "import": "Make a run of a model from nanochat or transformers.",
    "export": "Write a run's model for nanochat, transformers or as safetensors.",
    "eval": "Score a run: bits per byte, CORE, the chat tasks and ChatCORE.",
    "harness": "Score a run with lm-evaluation-harness.",
    "speedrun": "Do nanochat's whole recipe, from the download to the report.",
    "launch": "Run pretrain, sft, rl or eval as one job on many hosts.",
    "generate": "Continue a text.",
    "score": "Measure how well a run predicts each document in a file.",
    "chat": "Talk to a run in the terminal.",
    "serve": "Serve a run over HTTP, with a chat page.",
    "sweep": "Train a family of models, for a scaling law or an ablation.",
    "fit": "Fit scaling laws to a sweep, or to any table of runs.",
    "report": "Draw a sweep, a table or runs as one HTML page, with figures.",
    "check": "Test an architecture of your own for leaks and dead weights.",
    "inspect": "Look inside a run: its weights, what it makes of a prompt, or a batch.",
    "profile": "Say where a training step's time goes, and what bounds it.",
    "doctor": "List versions, devices and kernels, and look for faults in the set-up.",
    "completion": "Print a script that completes these commands in bash, zsh or fish.",
}
NEEDS_VALUES = (  # of jax.errors
    "ConcretizationTypeError",
    "TracerArrayConversionError",
    "TracerBoolConversionError",
    "TracerIntegerConversionError",
)
MEMORY_CURES = {
    "serve": "Lower --rows or --pages, or pass --dtype bfloat16.",
    "rl": "Lower --engine.rows, --train.max-tokens or --system.micro-batch-rows.",
    **dict.fromkeys(
        ("pretrain", "sft", "speedrun", "profile"),
        "Lower --system.micro-batch-rows, or pass --system.remat on or --system.sharding full.",
    ),
    **dict.fromkeys(
        ("generate", "chat", "score", "eval", "harness", "inspect"),
        "Pass --dtype bfloat16, or --device cpu to use the machine's memory.",
    ),
}


def main(arguments: list[str] | None = None) -> NoReturn:
    gc.set_threshold(20_000)  # importing JAX and tracing make many objects that stay
    if os.environ.get("NO_COLOR"):  # only the help has colour, and tyro has a variable of its own
        os.environ["PYTHON_TYRO_ANSI_CODES"] = "False"
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack the model's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        _dispatch(arguments)
        sys.stdout.flush()
    except UserError as error:
        _fail(f"Error: {error}", 2)
    except Diverged as error:
        again = f"\nTo step through it: {shlex.join(['nanochat', *arguments, '--debug'])}"
        _fail(f"Error: {error}{again * (not _asks_to_debug(arguments))}", 1)
    except OutOfMemory as error:
        _fail(f"Error: {error}", 1)
    except Interrupted as stop:
        _fail(str(stop), 128 + stop.signal_number)
    except (KeyboardInterrupt, BdbQuit):
        _fail("Stopped.", 128 + signal.SIGINT)
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if error.errno is None:
            raise
        _fail(f"Error: {describe_os_error(error)}", 2)
    except Exception as error:
        if type(error).__name__ in NEEDS_VALUES and not _asks_to_debug(arguments):
            error.add_note("\nCompiled code has no values to look at. With --debug it has.")
        if not is_out_of_memory(error):
            raise
        cure = MEMORY_CURES.get(arguments[0], "Use a smaller model, or a larger machine.")
        _fail(f"Error: There isn't enough memory. {cure}", 1)
    sys.exit(0)


def _dispatch(arguments: list[str]) -> None:
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help"):
        print("usage: nanochat COMMAND [options]\n")
        print("\n".join(f"  {command:<12}{summary}" for command, summary in COMMANDS.items()))
        print("\nnanochat COMMAND --help lists a command's options.")
    elif name == "--version":
        print(f"nanochat-jax {__version__}")
    elif name in COMMANDS:
        with ExitStack() as stack:
            if _asks_to_debug(arguments):
                from nanochat_jax.runtime.eager import eager

                stack.enter_context(eager())
            importlib.import_module(f"nanochat_jax.cli.{name}").main(arguments[1:])
    else:
        raise UserError(f"There is no command {name!r}. {suggestion(name, COMMANDS)}")


def _asks_to_debug(arguments: list[str]) -> bool:
    return arguments[0] != "completion" and "--debug" in itertools.takewhile("--".__ne__, arguments)


def _fail(message: str, status: int) -> NoReturn:
    mute(False)  # any host reports a failure
    say(message)
    sys.exit(status)

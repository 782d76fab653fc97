from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanochat_jax.cli.flags import RunFlags, Switch, TaskDataFlags, parse, print_result
from nanochat_jax.errors import require
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime.console import say

MOST_DRAWN_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class Flags(TaskDataFlags, RunFlags):
    """Look inside a run: its parameter tree, or what it makes of a prompt, or rows of a batch."""

    prompt: str | None = None
    """Show this text's tokens, their losses and the probes, and draw the attention maps."""
    chat: Switch = False
    """Put the prompt as a user's message."""
    alternatives: int = 3
    """How many of the likeliest tokens to show in each place."""
    picture: Path | None = None
    """Where the attention maps go, as .png, .svg or .pdf. None: attention.png in the run."""
    batch: int | None = None
    """Show rows of this step's batch, counted from 1, with the mask."""
    rows: tuple[int, ...] = ()
    """Which rows, counted from 0. None: the first four, or those that diverged."""
    data: tuple[str, ...] = ()
    """For --batch: what the run's training command was given. A step that diverged needs none."""
    val: Path | None = None
    """Likewise, for a run of sft."""
    json: Switch = False
    """Print the findings as JSON."""

    def __post_init__(self) -> None:
        require(self.prompt is None or self.batch is None, "Give --prompt or --batch, not both.")
        require(
            self.prompt is not None or not (self.chat or self.picture),
            "--chat and --picture need a --prompt.",
        )
        require(
            self.batch is not None or not (self.rows or self.data or self.val),
            "--rows, --data and --val need a --batch, such as --batch 1.",
        )


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "inspect", arguments)
    run = Run.open(flags.run)

    from nanochat_jax.debug import inspect
    from nanochat_jax.model.architectures import load_run_architecture

    if flags.prompt is not None:
        found, describe = _look_at(flags, flags.prompt), inspect.describe_prompt
    elif flags.batch is not None:
        files = flags.data, flags.val, flags.task_data
        found, describe = (
            inspect.batch_rows(run, flags.batch, flags.rows, *files),
            inspect.describe_batch,
        )
    else:
        load_run_architecture(run, flags.architecture)
        found, describe = inspect.parameter_tree(run), inspect.describe_parameters
    print_result(found, flags.json, describe)


def _look_at(flags: Flags, text: str) -> dict[str, Any]:
    from nanochat_jax.data.chat_format import chat_prompt
    from nanochat_jax.debug.inspect import MAPS, activations, examine
    from nanochat_jax.inference.generation import text_prompt
    from nanochat_jax.inference.trained import load
    from nanochat_jax.reports.probes import draw_attention

    model = load(flags.run, flags.device, flags.dtype, flags.architecture)
    ids = text_prompt(text, model.tokenizer)
    if flags.chat:
        message = {"role": "user", "content": text}
        ids = chat_prompt([message], model.tokenizer, model.config.context)[0]
    found, drawn = examine(model, ids, flags.alternatives), ids[:MOST_DRAWN_TOKENS]
    if not (maps := activations(model, drawn, MAPS)):
        say("This architecture doesn't call `attend`, so it has no attention maps.")
        return found | {"picture": None}
    picture = flags.picture or flags.run / "attention.png"
    draw_attention(
        maps, [repr(one["text"])[1:-1] for one in found["tokens"]][: len(drawn)], picture
    )
    which = f" of the first {len(drawn)} tokens" * (drawn != ids)
    say(f"The attention maps{which} are in {picture}.")
    return found | {"picture": str(picture)}

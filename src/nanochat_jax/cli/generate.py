from dataclasses import dataclass

from nanochat_jax.cli.flags import Inline, RunFlags, Switch, parse, print_json
from nanochat_jax.config import Sampling
from nanochat_jax.errors import require
from nanochat_jax.runtime.console import printable


@dataclass(frozen=True, kw_only=True)
class Flags(RunFlags):
    """Continue a text."""

    prompt: str = ""
    """The text to continue. Without one, the model starts a new document."""
    sampling: Inline[Sampling] = Sampling()
    json: Switch = False
    """Print ids and text as JSON, without the prompt."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "generate", arguments)
    require(flags.json or flags.sampling.logprobs is None, "--logprobs needs --json. Add it.")

    from nanochat_jax.inference.engine import Engine
    from nanochat_jax.inference.generation import generate, stream, text_prompt
    from nanochat_jax.inference.trained import load

    model = load(flags.run, flags.device, flags.dtype, flags.architecture)
    if flags.json:
        reply = generate(model, flags.prompt, flags.sampling)
        print_json(
            {"ids": reply.ids, "text": reply.text, "finish_reason": reply.finish_reason}
            | {"logprobs": None if flags.sampling.logprobs is None else reply.logprobs}
        )
        return
    unshown = flags.prompt
    for output in stream(Engine(model), text_prompt(flags.prompt, model.tokenizer), flags.sampling):
        print(printable(unshown + output.text), end="", flush=True)
        unshown = ""
    print()

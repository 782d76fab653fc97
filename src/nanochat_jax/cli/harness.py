import importlib.util
from dataclasses import dataclass

from nanochat_jax.cli.flags import RunFlags, parse
from nanochat_jax.errors import require


@dataclass(frozen=True, kw_only=True)
class Flags(RunFlags):
    """Score a run with lm-evaluation-harness. What follows `--` goes to `lm-eval run`, as in:

    nanochat harness RUN -- --tasks lambada_openai --limit 100
    """


def main(arguments: list[str]) -> None:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    flags, theirs = parse(Flags, "harness", arguments[:end]), arguments[end + 1 :]
    require(bool(theirs), "Give the harness its tasks: nanochat harness RUN -- --tasks NAME")
    require(
        importlib.util.find_spec("lm_eval") is not None,
        "lm-evaluation-harness isn't installed. In the project's folder: pip install '.[lm-eval]'",
    )

    from nanochat_jax.inference.trained import load
    from nanochat_jax.interop.harness import run_harness

    run_harness(
        load(flags.run, flags.device, flags.dtype, flags.architecture, for_scoring=True), theirs
    )

"""The commands that use a trained model: generate, chat, serve, score, eval and harness."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

import tyro

from nanochat_jax.cli.flags import (
    InferenceFlags,
    Inline,
    ReadingFlags,
    ScoringFlags,
    Switch,
    ToolFlags,
    parse,
    print_json,
    print_result,
)
from nanochat_jax.config import EngineConfig, Sampling
from nanochat_jax.config.commands import ServerConfig
from nanochat_jax.data.readers import read_documents
from nanochat_jax.errors import require
from nanochat_jax.runtime.console import printable, say


@dataclass(frozen=True, kw_only=True)
class GenerateFlags(InferenceFlags):
    """Continue a text."""

    prompt: str = ""
    """The text to continue. Without one, the model starts a new document."""
    sampling: Inline[Sampling] = Sampling()
    json: Switch = False
    """Print the token ids and the text as JSON, without the prompt."""


def run_generate(arguments: list[str]) -> None:
    flags = parse(GenerateFlags, "generate", arguments)
    require(flags.json or flags.sampling.logprobs is None, "--logprobs needs --json. Add it.")

    from nanochat_jax.inference.engine import Engine
    from nanochat_jax.inference.generation import generate, stream, text_prompt

    model = flags.load()
    if flags.json:
        reply = generate(model, flags.prompt, flags.sampling)
        print_json(
            {
                "ids": reply.ids,
                "text": reply.text,
                "finish_reason": reply.finish_reason,
                "logprobs": None if flags.sampling.logprobs is None else reply.logprobs,
            }
        )
        return
    unprinted = flags.prompt  # it goes out with the first token, so a refused prompt prints nothing
    for output in stream(Engine(model), text_prompt(flags.prompt, model.tokenizer), flags.sampling):
        print(printable(unprinted + output.text), end="", flush=True)
        unprinted = ""
    print()


@dataclass(frozen=True, kw_only=True)
class ChatFlags(ToolFlags, InferenceFlags):
    """Talk to a run in the terminal."""

    prompt: str = ""
    """Answer this one message and exit."""
    system: str = ""
    """A system message, which opens the conversation."""
    sampling: Inline[Sampling] = Sampling()


def run_chat(arguments: list[str]) -> None:
    flags = parse(ChatFlags, "chat", arguments)
    require(flags.sampling.logprobs is None, "--logprobs is for `nanochat generate --json`.")

    from nanochat_jax.cli.terminal_chat import answer, converse
    from nanochat_jax.inference.generation import Chat
    from nanochat_jax.inference.tools import load_tools
    from nanochat_jax.runs.folder import Run

    tools = load_tools(flags.tools)
    chat = Chat(flags.load(), flags.sampling, flags.system, tools)
    if Run.open(flags.run).is_base:
        say("This is a base model: it has seen no conversations. `nanochat sft` teaches it.")
    if flags.prompt:
        answer(chat, flags.prompt)
    else:
        converse(chat)


@dataclass(frozen=True, kw_only=True)
class ServeFlags(InferenceFlags):
    """Serve a run over HTTP, with OpenAI's routes and a chat page."""

    server: Inline[ServerConfig] = ServerConfig()
    engine: Inline[EngineConfig] = EngineConfig()


def run_serve(arguments: list[str]) -> None:
    flags = parse(ServeFlags, "serve", arguments)

    from nanochat_jax.server.app import serve

    serve(
        flags.run,
        flags.server,
        flags.engine,
        flags.device,
        flags.dtype,
        flags.experiment_file,
        quantize=flags.quantize,
    )


@dataclass(frozen=True, kw_only=True)
class ScoreFlags(InferenceFlags):
    """Measure how well a run predicts each document in a file."""

    file: tyro.conf.Positional[Path]
    """A file of text, JSON Lines, JSON, CSV or parquet."""
    reading: Inline[ReadingFlags] = ReadingFlags()
    json: Switch = False
    """Print a list with the figures of each document as JSON."""


def run_score(arguments: list[str]) -> None:
    flags = parse(ScoreFlags, "score", arguments)

    from nanochat_jax.evals.likelihood import Likelihood, score

    texts = read_documents(flags.file, flags.reading.column, flags.reading.literal_separator)
    model = flags.load(for_scoring=True)
    likelihoods = score(model, texts)
    if flags.json:
        print_json([likelihood.figures() for likelihood in likelihoods])
        return
    total = sum(likelihoods, Likelihood())
    print(f"{'document':>8} {'tokens':>11} {'bytes':>11} {'nats':>14} {'bits/byte':>10}")
    for label, row in [*enumerate(likelihoods, 1), ("all", total)]:
        bits = "-" if row.bits_per_byte is None else f"{row.bits_per_byte:.4f}"
        print(f"{label:>8} {row.tokens:>11,} {row.bytes:>11,} {row.nats:>14,.3f} {bits:>10}")


@dataclass(frozen=True, kw_only=True)
class EvalFlags(ToolFlags, ScoringFlags, InferenceFlags):
    """Score a run, or each point of a sweep, and save the scores. The same command resumes."""

    tasks: tuple[str, ...] = ()
    """What to score: bpb (bits per byte); core, or tasks of it such as copa;
    chatcore, or its tasks arc-easy, arc-challenge, mmlu, gsm8k and humaneval;
    arithmetic, spelling or letters; or a file of prompts with answers.
    None: bpb, and core for a base run or chatcore for any other."""
    data: Path | None = None
    """Text or prepared data for bpb. None: the figure of the run's own final validation."""
    reward: Path | None = None
    """A Python file with a `reward(reply, record)`, for tasks outside chatcore. Its code is run.
    With a third parameter, `calls`, it sees the reply's tool calls."""
    all_checkpoints: Switch = False
    """Score every checkpoint that the run has, such as those of --monitor.keep-every."""
    json: Switch = False
    """Print the scores as JSON. With --all-checkpoints or for a sweep, that is a list."""


def run_eval(arguments: list[str]) -> None:
    flags = parse(EvalFlags, "eval", arguments)

    from nanochat_jax.evals import evaluate
    from nanochat_jax.scaling import scoring
    from nanochat_jax.scaling.folder import PLAN

    options = evaluate.EvalOptions(
        task_data=flags.task_data,
        data=flags.data,
        limit=flags.limit,
        run_code=flags.run_code,
        reward=flags.reward,
        tools=flags.tools,
        quantize=flags.quantize,
    )
    asked = flags.run, flags.tasks, options, flags.device, flags.dtype, flags.experiment_file
    if (flags.run / PLAN).exists():
        require(not flags.all_checkpoints, "--all-checkpoints is for one run, and not a sweep.")
        points = scoring.score_points(*asked)
        print_result(points, flags.json, scoring.describe)
    elif flags.all_checkpoints:
        series = evaluate.evaluate_checkpoints(*asked)
        print_result(series, flags.json, evaluate.describe_checkpoints)
    else:
        print_result(evaluate.evaluate(*asked), flags.json, evaluate.describe)


@dataclass(frozen=True, kw_only=True)
class HarnessFlags(InferenceFlags):
    """Score a run with lm-evaluation-harness. What follows `--` goes to `lm-eval run`, as in:

    nanochat harness RUN -- --tasks lambada_openai --limit 100
    """


def run_harness(arguments: list[str]) -> None:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    flags = parse(HarnessFlags, "harness", arguments[:split])
    harness_arguments = arguments[split + 1 :]
    require(
        bool(harness_arguments),
        "Give the harness its tasks: nanochat harness RUN -- --tasks NAME",
    )
    require(
        importlib.util.find_spec("lm_eval") is not None,
        "lm-evaluation-harness isn't installed. In the project's folder: pip install '.[lm-eval]'",
    )

    from nanochat_jax.interop import harness

    model = flags.load(for_scoring=True)
    harness.run_harness(model, harness_arguments)

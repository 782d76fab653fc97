"""The commands that look into a model or a machine: plan, check, inspect, profile and doctor."""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import tyro

from nanochat_jax.cli.flags import (
    DebugFlags,
    Inline,
    PresetFlags,
    RunFlags,
    Switch,
    TaskDataFlags,
    experiment_named,
    parse,
    parse_layered,
    parse_pretraining,
    parse_with_options,
    peek,
    print_json,
    print_result,
)
from nanochat_jax.config import (
    HASH_PREFIX,
    ModelConfig,
    OptionValues,
    PretrainConfig,
    round_up,
    settings,
)
from nanochat_jax.errors import require
from nanochat_jax.runtime.console import printable, say
from nanochat_jax.runtime.hardware import Rental

# The model that `check` tests is small, but has grouped-query attention, both kinds of window, and
# layers with and without value embeddings.
CHECKED_MODEL = ModelConfig(depth=3, width=48, heads=4, kv_heads=2, context=32, short_window=8)
MOST_DRAWN_TOKENS = 256  # in an attention map


@dataclass(frozen=True, kw_only=True)
class PlanFlags(PresetFlags):
    """Say what `pretrain` would take with these settings: memory, hours and cost."""

    rental: Inline[Rental] = Rental()
    json: Switch = False
    """Print the plan as JSON."""


def run_plan(arguments: list[str]) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # a plan takes no accelerator, and looks for none
    flags, config = parse_pretraining(PlanFlags, "plan", arguments)
    if flags.rental.topology:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # nor may the GPU compiler find one

    from nanochat_jax.debug.plan import describe, plan

    print_result(plan(config, flags.rental), flags.json, describe)


@dataclass(frozen=True)
class CheckFlags(DebugFlags):
    """Check that an experiment is causal, decodes as it trains, and trains every weight."""

    file: tyro.conf.Positional[Path]
    """An experiment's Python file. Its code is run. Its options are the flags --options.NAME."""
    experiment: Path | None = None
    """The same file, for those who give it as to `pretrain`."""
    model: ModelConfig = CHECKED_MODEL
    json: Switch = False
    """Print the findings as JSON."""


def run_check(arguments: list[str]) -> None:
    if file := peek("--experiment", arguments):
        arguments = [file, *arguments]
    file = file or next((word for word in arguments if word.endswith(".py")), None)
    fields = [("flags", Inline[CheckFlags])]
    parsed, options = parse_with_options(fields, CheckFlags.__doc__, "check", arguments, file)
    flags: CheckFlags = parsed.flags

    from nanochat_jax.training.checking import check

    findings = check(
        replace(flags.model, architecture=str(flags.file), options=OptionValues(options))
    )
    if flags.json:
        print_json({name: finding._asdict() for name, finding in findings.items()})
    else:
        for name, (passed, detail) in findings.items():
            verdict = "ok" if passed else "FAILED"
            print(printable(f"{verdict:<6}  {name}: {detail}"))
    if not all(finding.passed for finding in findings.values()):
        sys.exit(1)


@dataclass(frozen=True, kw_only=True)
class InspectFlags(TaskDataFlags, RunFlags):
    """Look inside a run: its parameter tree, or what it makes of a prompt, or rows of a batch."""

    prompt: str | None = None
    """Show this text's tokens, their losses and the probes, and draw the attention maps."""
    chat: Switch = False
    """Put the prompt as a user's message."""
    alternatives: int = 3
    """How many of the likeliest tokens to show at each position."""
    picture: Path | None = None
    """Where the attention maps go, as .png, .svg or .pdf. None: attention.png in the run."""
    batch: int | None = None
    """Show rows of this step's batch, with the loss mask. Steps count from 1."""
    rows: tuple[int, ...] = ()
    """Which rows to show, counted from 0. None: the first four, or those that diverged."""
    data: tuple[str, ...] = ()
    """For --batch: the data that the run was trained on. A step that diverged needs none."""
    val: Path | None = None
    """For --batch of an sft run: the --val that it was given."""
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


def run_inspect(arguments: list[str]) -> None:
    flags = parse(InspectFlags, "inspect", arguments)

    from nanochat_jax.runs.folder import Run

    run = Run.open(flags.run)  # a wrong folder is reported before the wait for JAX

    from nanochat_jax.debug import inspect
    from nanochat_jax.model.experiments import load_run_experiment

    if flags.prompt is not None:
        print_result(_inspect_prompt(flags, flags.prompt), flags.json, inspect.describe_prompt)
    elif flags.batch is not None:
        rows = inspect.batch_rows(
            run, flags.batch, flags.rows, flags.data, flags.val, flags.task_data
        )
        print_result(rows, flags.json, inspect.describe_batch)
    else:
        load_run_experiment(run, flags.experiment_file)
        print_result(inspect.parameter_tree(run), flags.json, inspect.describe_parameters)


def _inspect_prompt(flags: InspectFlags, text: str) -> dict[str, Any]:
    """Returns what the model makes of the text, and draws its attention maps into a file."""
    from nanochat_jax.data.chat_format import chat_prompt
    from nanochat_jax.debug.inspect import MAPS, activations, examine
    from nanochat_jax.inference.generation import text_prompt
    from nanochat_jax.inference.trained import load
    from nanochat_jax.reports.probes import draw_attention
    from nanochat_jax.runs.folder import split_step

    model = load(flags.run, flags.device, flags.dtype, flags.experiment_file)
    ids = text_prompt(text, model.tokenizer)
    if flags.chat:
        message = {"role": "user", "content": text}
        ids, _ = chat_prompt([message], model.tokenizer, model.config.context)
    findings = examine(model, ids, flags.alternatives)

    drawn_ids = ids[:MOST_DRAWN_TOKENS]
    maps = activations(model, drawn_ids, MAPS)
    if not maps:
        say("This architecture doesn't call `attend`, so it has no attention maps.")
        return findings | {"picture": None}
    # repr spells out line breaks and the like. Its quotes are cut off.
    labels = [repr(token["text"])[1:-1] for token in findings["tokens"][: len(drawn_ids)]]
    folder, step = split_step(flags.run)
    picture = flags.picture or folder / (
        "attention.png" if step is None else f"attention-{step}.png"
    )
    draw_attention(maps, labels, picture)
    if len(drawn_ids) < len(ids):
        say(f"The attention maps of the first {len(drawn_ids)} tokens are in {picture}.")
    else:
        say(f"The attention maps are in {picture}.")
    return findings | {"picture": str(picture)}


@dataclass(frozen=True, kw_only=True)
class ProfileFlags(PresetFlags):
    """Say where a training step's time goes, and what bounds it. It takes pretrain's settings."""

    run: Path | None = None
    """A run whose model and batch to start from, in place of a preset. `profile RUN` does too."""
    data: tuple[str, ...] = ()
    """Prepared data, as pretrain takes it. None: random tokens."""
    trace: Path = Path("trace.json")
    """Where to write the trace, which the viewer Perfetto opens."""
    operations: int = 12
    """How many of the costliest operations to list."""
    json: Switch = False
    """Print the profile as JSON."""


def run_profile(arguments: list[str]) -> None:
    if arguments and not arguments[0].startswith("-"):  # `profile RUN` is `profile --run RUN`
        arguments = ["--run", *arguments]
    if folder := peek("--run", arguments):
        flags, config = _parse_profile_of_run(folder, arguments)
    else:
        flags, config = parse_pretraining(ProfileFlags, "profile", arguments)

    from nanochat_jax.debug.profile import describe, profile

    print_result(profile(config, flags.data, flags.trace, flags.operations), flags.json, describe)


def _parse_profile_of_run(folder: str, arguments: list[str]) -> tuple[ProfileFlags, PretrainConfig]:
    """Parses profile's flags, with the run's model, batch size and optimizer as the defaults."""
    from nanochat_jax.runs.folder import ARCHITECTURE, Run

    run = Run.open(Path(folder))
    recipe = run.description["recipe"]
    train = {
        "steps": recipe["steps"],
        # RL's rows are shorter than the context, so its batch may not be a multiple of it.
        "batch_tokens": round_up(recipe["batch_tokens"], run.model.context),
        "optimizer": recipe["optimizer"],
    }
    model = run.model
    if not (run.has_own_model or experiment_named(arguments)):
        model = replace(model, architecture=None, options=OptionValues())
    defaults = settings.override(PretrainConfig(model=model), {"train": train})
    flags, config = parse_layered(ProfileFlags, "profile", arguments, defaults)
    require(not flags.preset, "A run has its own settings. Leave out --preset.")
    architecture = config.model.architecture
    require(
        not architecture or not architecture.startswith(HASH_PREFIX),
        f"{folder} has an experiment, which is Python code. Read it, and if you "
        f"trust it, pass --experiment {run.folder / ARCHITECTURE}.",
    )
    return flags, config


@dataclass(frozen=True, kw_only=True)
class DoctorFlags(PresetFlags):
    """List versions, devices and the kernels for pretrain's settings. A fault gives status 1."""

    self_test: Literal["auto", "on", "off"] = "auto"
    """Check the kernels, training, a checkpoint and decoding on a tiny model, for about a minute.
    auto: on a GPU or a TPU, but not on a CPU."""
    json: Switch = False
    """Print the findings as JSON."""


def run_doctor(arguments: list[str]) -> None:
    flags, config = parse_pretraining(DoctorFlags, "doctor", arguments)

    from nanochat_jax.debug.doctor import describe, doctor

    findings = doctor(config, flags.self_test)
    print_result(findings, flags.json, describe)
    if findings["faults"]:
        sys.exit(1)

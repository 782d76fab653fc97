"""The `eval` command: scores a run on tasks, and saves each score in the run's folder.

`expand` turns the user's names into tasks, and `plan` reads and fingerprints each task's data, so
that a mistake shows before the model is loaded. A score that was saved for the same step, settings
and fingerprint is not measured again, so the same call again resumes.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from nanochat_jax.config import Device, Dtype, Quantize
from nanochat_jax.data import store
from nanochat_jax.data.sources import open_source
from nanochat_jax.errors import UserError, require, require_at_least, suggestion
from nanochat_jax.evals import likelihood
from nanochat_jax.evals.chat import score_chat_task
from nanochat_jax.evals.core import CoreTask, Scorer, core_tasks, score_core_task
from nanochat_jax.files.containers import STANDARD_INPUT
from nanochat_jax.inference.tools import load_tools
from nanochat_jax.inference.trained import TrainedModel, load, step_to_load
from nanochat_jax.model.experiments import load_run_experiment
from nanochat_jax.runs import checkpoints, scores
from nanochat_jax.runs.folder import Run
from nanochat_jax.runs.scores import BITS_PER_BYTE, CHAT_TASKS, CORE_PREFIX, CORE_TASKS, Score
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import aligned, printable, say
from nanochat_jax.runtime.devices import compute_dtype, select_devices
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.tasks.catalogue import NAMES, open_task, scorable, task_folder, with_listed_tools

SUITES = {"core": CORE_TASKS, "chatcore": CHAT_TASKS}
NEEDS_CONSENT = (
    "humaneval runs code that the model writes, which docs/evaluation.md explains. "
    "Pass --run-code to allow that."
)
_CORE_NAMES = {name.removeprefix(CORE_PREFIX): name for name in CORE_TASKS}  # by their short names
_OTHER_NAMES = (BITS_PER_BYTE, *SUITES, *_CORE_NAMES)  # to suggest, besides the chat tasks


@dataclass(frozen=True)
class EvalOptions:
    task_data: Path | None = None
    data: Path | None = None  # for bits per byte
    limit: int | None = None
    run_code: bool = False
    reward: Path | None = None
    tools: Path | None = None
    quantize: Quantize | None = None

    def __post_init__(self) -> None:
        require_at_least(1, "--", self, "limit")


class Measurement(NamedTuple):
    """A task that is ready to be scored."""

    name: str
    fingerprint: str  # of its data
    measure: Callable[[TrainedModel], Score]


def evaluate(
    folder: Path,
    tasks: Sequence[str] = (),
    options: EvalOptions | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    architecture: Path | None = None,
) -> dict[str, Any]:
    """Scores the run's newest checkpoint, or that of RUN@STEP. Returns what `eval --json` prints.

    Without `tasks` it measures bits per byte, and CORE for a base run or ChatCORE for any other.
    """
    run = Run.open(folder)
    load_run_experiment(run, architecture)
    steps = [step_to_load(run)]
    options = options or EvalOptions()
    [evaluation] = _evaluate_steps(run, steps, tasks, options, device, dtype, architecture)
    return evaluation


def evaluate_checkpoints(
    folder: Path,
    tasks: Sequence[str] = (),
    options: EvalOptions | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    architecture: Path | None = None,
) -> list[dict[str, Any]]:
    """Does as `evaluate` for every checkpoint that the run has, from the oldest to the newest."""
    run = Run.open(folder)
    require(run.step is None, f"{folder} is one checkpoint. For all, name {run.folder}.")
    load_run_experiment(run, architecture)
    steps = hosts.on_first(lambda: checkpoints.saved_steps(run))
    require(bool(steps), f"{folder} has no checkpoint. Run its training command again.")
    options = options or EvalOptions()
    return _evaluate_steps(run, steps, tasks, options, device, dtype, architecture, is_series=True)


def _evaluate_steps(
    run: Run,
    steps: list[int],
    tasks: Sequence[str],
    options: EvalOptions,
    device: Device,
    dtype: Dtype,
    architecture: Path | None,
    is_series: bool = False,
) -> list[dict[str, Any]]:
    """Opens the tasks once, and scores each step. A series passes over a spoiled checkpoint."""
    names, notes = _task_names(run, steps, tasks, options)
    wants_closing_bits = BITS_PER_BYTE in names and not options.data
    if wants_closing_bits:
        names.remove(BITS_PER_BYTE)
    measurements, left_out = plan(names, options)
    computed_in = compute_dtype(select_devices(device)[0], dtype)

    evaluations = []
    for step in steps:
        results: list[Score] = []
        warnings = notes + left_out
        if wants_closing_bits and (closing_bits := _closing_bits(run.result_at(step))):
            results.append(closing_bits)
            _save(run.folder, closing_bits, {"step": step}, warnings)
        settings = {"step": step, "limit": options.limit, "dtype": computed_in}
        if options.quantize:
            settings["quantize"] = options.quantize
        model = None  # loaded only if some score isn't saved yet
        for name, fingerprint, measure in measurements:
            conditions = settings | {"fingerprint": fingerprint}
            saved = None
            if not is_eager():
                saved = hosts.on_first(functools.partial(scores.find, run.folder, name, conditions))
            if saved and "answer_bpb" not in saved and not name.startswith(BITS_PER_BYTE):
                saved = None  # an earlier release didn't measure that
            if saved:
                score = Score(**saved)
            elif model:
                score = measure(model)
            elif is_series and (fault := hosts.on_first(functools.partial(_fault, run, step))):
                warnings.append(f"Step {step:,} was left out: {fault}.")
                break
            else:
                model = load(run.folder, device, dtype, architecture, step, True, options.quantize)
                score = measure(model)
            results.append(score)
            _save(run.folder, score, conditions, warnings)  # an old one too, to make it the newest
            place = f"Step {step:,}, " if is_series else ""
            remark = ", as saved before" if saved else ""
            say(f"{place}{name}: {score.value:.4f}{remark}")
        evaluations.append(_summary(step, results, warnings))
    return evaluations


def _task_names(
    run: Run, steps: list[int], tasks: Sequence[str], options: EvalOptions
) -> tuple[list[str], list[str]]:
    """Returns the full names of the tasks to score, and notes on what the default leaves out."""
    # A run doesn't keep its validation text, so only its last step has a figure without --data.
    has_closing_bits = [
        bool(_closing_bits(run.result_at(step))) and not options.quantize for step in steps
    ]
    is_early = steps[0] < run.steps
    needs_data = "Before a run's last step, bits per byte needs a text. Name one with --data."
    notes = []
    if not tasks:
        tasks = default_tasks(run.is_base, options)
        if any(has_closing_bits) or options.data:
            tasks = [BITS_PER_BYTE, *tasks]
        if is_early and not options.data:
            notes.append(needs_data)
        if not (run.is_base or options.run_code):
            notes.append(f"There is no ChatCORE without humaneval. {NEEDS_CONSENT}")
    elif BITS_PER_BYTE in expand(tasks, options) and not (options.data or all(has_closing_bits)):
        require(not options.quantize, "With --quantize, bpb needs a text. Name one with --data.")
        require(not (is_early and run.result()), needs_data)
        raise UserError(f"{run.folder} has no closing validation. Name a text with --data.")
    names = expand(tasks, options)
    require(BITS_PER_BYTE in names or not options.data, "--data is for the task bpb. Add that.")
    return names, notes


def _fault(run: Run, step: int) -> str | None:
    """Says why a checkpoint can't be read. A run that trains removes those that it doesn't keep."""
    if step not in checkpoints.saved_steps(run):
        return "its checkpoint has been removed"
    file = checkpoints.damaged_file(checkpoints.item_path(run, step, "params"))
    return f"{file} is damaged" if file else None


def _summary(step: int, results: list[Score], warnings: list[str]) -> dict[str, Any]:
    for score in results:
        warnings = warnings + [f"{score.name}: {warning}" for warning in score.warnings]
    means = scores.means(results)
    mean_by_name = {mean.name: mean.value for mean in means}
    return {
        "step": step,
        "scores": [asdict(score) for score in results],
        "means": [asdict(mean) for mean in means],
        "core": mean_by_name.get("CORE"),
        "chatcore": mean_by_name.get("ChatCORE"),
        "warnings": list(dict.fromkeys(warnings)),
    }


def describe(evaluation: dict[str, Any]) -> str:
    """Returns the result of `evaluate` as a table, with its warnings below."""
    notes = [f"Note: {warning}" for warning in evaluation["warnings"]]
    return printable("\n".join([aligned(scores.table(_scores_of(evaluation))), *notes]))


def describe_checkpoints(evaluations: list[dict[str, Any]]) -> str:
    """Returns the result of `evaluate_checkpoints` as one table, with its warnings below."""
    by_name: dict[str, dict[int, Score]] = {}
    for evaluation in evaluations:
        for score in _scores_of(evaluation):
            by_name.setdefault(score.name, {})[evaluation["step"]] = score
    warnings = [warning for evaluation in evaluations for warning in evaluation["warnings"]]
    notes = [f"Note: {warning}" for warning in dict.fromkeys(warnings)]
    return printable("\n".join([aligned(scores.table_by_step(by_name)), *notes]))


def _scores_of(evaluation: dict[str, Any]) -> list[Score]:
    return [Score(**fields) for fields in evaluation["scores"] + evaluation["means"]]


def default_tasks(is_base: bool, options: EvalOptions) -> list[str]:
    """Returns CORE for a base model, and otherwise the chat tasks that the options allow."""
    if is_base:
        return ["core"]
    return [name for name in CHAT_TASKS if options.run_code or name != "humaneval"]


def expand(names: Sequence[str], options: EvalOptions) -> list[str]:
    """Replaces each suite by its tasks, and returns every task once, by its full name."""
    tasks: list[str] = []
    for name in names:
        lowered = name.lower()
        if lowered in SUITES:
            tasks += SUITES[lowered]
        elif lowered in _CORE_NAMES:
            tasks.append(_CORE_NAMES[lowered])
        elif lowered in (BITS_PER_BYTE, *NAMES, *CORE_TASKS):
            tasks.append(lowered)
        else:  # it may be a path, whose case matters
            tasks.append(name)
    require(options.run_code or "humaneval" not in tasks, NEEDS_CONSENT)
    return list(dict.fromkeys(tasks))


def plan(names: Sequence[str], options: EvalOptions) -> tuple[list[Measurement], list[str]]:
    """Opens the data of each task. Returns their measurements, and notes on what was left out."""
    core = [name for name in names if name.startswith(CORE_PREFIX) and not Path(name).exists()]
    bundle = core_tasks(task_folder(options.task_data)) if core else {}
    for name in core:
        is_known = name in bundle or name in CORE_TASKS
        require(is_known, f"There is no task {name}. {suggestion(name, bundle)}")

    notes = []
    absent = [name for name in core if name not in bundle or not bundle[name].path.is_file()]
    if absent:
        lack = f"The CORE bundle has no file for {', '.join(absent)}"
        require(absent != core, f"{lack}. Fetch it again.")
        notes.append(f"{lack}, so those were left out.")
    fixed = [name for name in names if name in CHAT_TASKS]
    for flag, file in {"--reward": options.reward, "--tools": options.tools}.items():
        if file and fixed:
            notes.append(f"{flag} wasn't used for {', '.join(fixed)}, whose scoring is fixed.")

    measurements = []
    for name in names:
        if name == BITS_PER_BYTE:
            measurements.append(_plan_bits_per_byte(options))
        elif name not in core:
            measurements.append(_plan_chat_task(name, options, names))
        elif name not in absent:
            measurements.append(_plan_core_task(bundle[name], options.limit))
    return measurements, notes


def _plan_core_task(task: CoreTask, limit: int | None) -> Measurement:
    def measure(model: TrainedModel) -> Score:
        scorer = Scorer(
            encode=functools.partial(likelihood.document_ids, tokenizer=model.tokenizer),
            score=functools.partial(likelihood.score_continuations, model),
        )
        return score_core_task(scorer, task, limit)

    facts = task.kind, task.shots, task.delimiter, task.chance, task.examples()
    return Measurement(task.name, _digest(facts), measure)


def _plan_chat_task(name: str, options: EvalOptions, all_names: Sequence[str]) -> Measurement:
    reward = None if name in CHAT_TASKS else options.reward  # or ChatCORE would be something else
    tools_file = None if name in CHAT_TASKS else options.tools
    tools = load_tools(tools_file)
    task = open_task(name, options.task_data, reward, other_names=_OTHER_NAMES, tools=tools)
    require(options.run_code or not task.runs_code, NEEDS_CONSENT)

    # A score is saved by its task's name, so no two tasks may have the same.
    if task.test is None and sum(Path(other).name == task.name for other in all_names) > 1:
        task = replace(task, name=name)
    if reward:
        task = replace(task, name=f"{task.name} by {reward.name}")
    if tools_file:
        task = replace(task, name=f"{task.name} with {tools_file.name}")
    if task.test is None and task.name in (*CHAT_TASKS, BITS_PER_BYTE):
        task = replace(task, name=f"./{task.name}")  # a folder of the user's is not that task

    split = task.test or task.train
    assert split
    problems = scorable(task, split() if task.reward else ())
    contents = [[problem.messages, problem.answer, problem.record] for problem in problems]
    reward_code = reward.read_bytes() if reward else None
    task = with_listed_tools(task, problems)
    measure = functools.partial(score_chat_task, task=task, problems=problems, limit=options.limit)
    facts = (contents, reward_code, tools.source) if tools_file else (contents, reward_code)
    return Measurement(task.name, _digest(facts), measure)


def _plan_bits_per_byte(options: EvalOptions) -> Measurement:
    """Plans bits per byte on `options.data`: prepared data's validation split, or any source."""
    path = options.data
    assert path
    name = f"{BITS_PER_BYTE} on {path.absolute().name}"

    def score_texts(model: TrainedModel, texts: list[str], warnings: list[str]) -> Score:
        documents = likelihood.score(model, texts[: options.limit])
        bits = sum(documents, likelihood.Likelihood()).bits_per_byte
        if bits is None:
            raise UserError(f"{path} holds no text. Check --data.")
        error, chance = likelihood.bits_per_byte_error(documents, model.config)
        return Score(name, bits, error, chance, len(documents), len(texts), 0, warnings)

    if (path / store.MANIFEST).exists():
        prepared = store.PreparedData.open(path)
        fingerprint = prepared.manifest["fingerprint"]
        # As text, so that prepared data serves a model with another tokenizer too.
        val_texts = functools.cache(prepared.val_texts)
        return Measurement(name, fingerprint, lambda model: score_texts(model, val_texts(), []))
    source = open_source(str(path) if path == STANDARD_INPUT else str(path.absolute()))
    fingerprint = source.identity
    texts = functools.cache(lambda: list(source.read()))  # once, however many steps are scored
    return Measurement(
        name, fingerprint, lambda model: score_texts(model, texts(), source.warnings)
    )


def _closing_bits(result: dict[str, Any]) -> Score | None:
    """Returns the bits per byte of the run's last validation, whose text the run doesn't keep."""
    if result.get("val_bpb") is None:
        return None
    error, chance = result.get("val_bpb_error"), result.get("val_bpb_chance")
    count = result.get("val_documents", 0)
    return Score(BITS_PER_BYTE, result["val_bpb"], error, chance, count, count, 0)


def _save(folder: Path, score: Score, conditions: dict[str, Any], warnings: list[str]) -> None:
    """Saves a score with what it was measured under, or adds to `warnings` why it couldn't."""
    try:
        if hosts.is_first() and not is_eager():  # a model being debugged may have been edited
            scores.save(folder, score, conditions)
    except OSError as error:
        warnings.append(f"Scores could not be saved in {folder}: {error.strerror}.")


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:16]

"""`eval`: scores a run on tasks, and saves each score with it. The same call again resumes."""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from nanochat_jax.config import Device, Dtype
from nanochat_jax.data import store
from nanochat_jax.data.sources import open_source
from nanochat_jax.errors import UserError, require, require_at_least, suggestion
from nanochat_jax.evals import likelihood
from nanochat_jax.evals.chat import score_chat_task
from nanochat_jax.evals.core import CoreTask, Scorer, core_tasks, score_core_task
from nanochat_jax.inference.generation import text_prompt
from nanochat_jax.inference.trained import TrainedModel, load
from nanochat_jax.model.architectures import load_run_architecture
from nanochat_jax.runs import checkpoints, scores
from nanochat_jax.runs.folder import Run
from nanochat_jax.runs.scores import BITS_PER_BYTE, CHAT_TASKS, CORE_PREFIX, CORE_TASKS, Score
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import aligned, printable, say
from nanochat_jax.runtime.devices import compute_dtype, select_devices
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.tasks.catalogue import NAMES, open_task, scorable, task_folder

_CORE_NAMES = {name.removeprefix(CORE_PREFIX): name for name in CORE_TASKS}
_OTHER_NAMES = (BITS_PER_BYTE, "core", "chatcore", *_CORE_NAMES)
NEEDS_CONSENT = (
    "humaneval runs code that the model writes, which docs/evaluation.md explains. "
    "Pass --run-code to allow that."
)


@dataclass(frozen=True)
class EvalOptions:
    task_data: Path | None = None
    data: Path | None = None  # for bits per byte
    limit: int | None = None
    run_code: bool = False
    reward: Path | None = None

    def __post_init__(self) -> None:
        require_at_least(1, "--", self, "limit")


class Measurement(NamedTuple):
    name: str
    fingerprint: str  # of its data
    take: Callable[[TrainedModel], Score]


def expand(names: Sequence[str], options: EvalOptions) -> list[str]:
    """Suites as their tasks, and each task by its full name, once."""
    suites = {"core": CORE_TASKS, "chatcore": CHAT_TASKS}
    found: list[str] = []
    for name in names:
        key = name.lower()
        known = key in (BITS_PER_BYTE, *NAMES, *CORE_TASKS)
        found += suites.get(key) or [_CORE_NAMES.get(key) or (key if known else name)]
    require(options.run_code or "humaneval" not in found, NEEDS_CONSENT)
    return list(dict.fromkeys(found))


def plan(names: Sequence[str], options: EvalOptions) -> tuple[list[Measurement], list[str]]:
    """With a note on the tasks that the bundle lacks."""
    wanted = [name for name in names if name.startswith(CORE_PREFIX) and not Path(name).exists()]
    bundle = core_tasks(task_folder(options.task_data)) if wanted else {}
    for name in wanted:
        is_known = name in bundle or name in CORE_TASKS
        require(is_known, f"There is no task {name}. {suggestion(name, bundle)}")
    absent = [name for name in wanted if name not in bundle or not bundle[name].path.is_file()]
    lack = f"The CORE bundle has no file for {', '.join(absent)}"
    require(not wanted or absent != wanted, f"{lack}. Fetch it again.")
    planned = [
        _bits(options) if name == BITS_PER_BYTE
        else _core(bundle[name], options) if name in wanted
        else _chat(name, options, names)
        for name in names
        if name not in absent
    ]  # fmt: skip
    notes = [f"{lack}, so those were left out."] * bool(absent)
    if options.reward and (fixed := [name for name in names if name in CHAT_TASKS]):
        notes.append(f"--reward wasn't used for {', '.join(fixed)}, whose scoring is fixed.")
    return planned, notes


def _core(task: CoreTask, options: EvalOptions) -> Measurement:
    def take(model: TrainedModel) -> Score:
        encode = functools.partial(text_prompt, tokenizer=model.tokenizer)
        scorer = Scorer(encode, functools.partial(likelihood.judge, model))
        return score_core_task(scorer, task, options.limit)

    facts = task.kind, task.shots, task.delimiter, task.chance, task.examples()
    return Measurement(task.name, _digest(facts), take)


def _chat(name: str, options: EvalOptions, names: Sequence[str]) -> Measurement:
    reward = None if name in CHAT_TASKS else options.reward  # or ChatCORE would be something else
    task = open_task(name, options.task_data, reward, other_names=_OTHER_NAMES)
    require(options.run_code or not task.runs_code, NEEDS_CONSENT)
    if task.test is None and sum(Path(other).name == task.name for other in names) > 1:
        task = replace(task, name=name)
    if reward:
        task = replace(task, name=f"{task.name} by {reward.name}")
    if task.test is None and task.name in (*CHAT_TASKS, BITS_PER_BYTE):
        task = replace(task, name=f"./{task.name}")  # a folder of the user's is not that task
    split = task.test or task.train
    assert split
    problems = scorable(task, split() if task.reward else ())
    facts = [[p.messages, p.answer, p.record] for p in problems], reward and reward.read_bytes()
    take = functools.partial(score_chat_task, task=task, problems=problems, limit=options.limit)
    return Measurement(task.name, _digest(facts), take)


def _bits(options: EvalOptions) -> Measurement:
    path = options.data
    assert path
    name = f"{BITS_PER_BYTE} on {path.absolute().name}"
    prepared = store.PreparedData.open(path) if (path / store.MANIFEST).exists() else None
    source = None if prepared else open_source(str(path.absolute()))

    def take(model: TrainedModel) -> Score:
        # As text, so that prepared data serves a model with another tokenizer too.
        texts = list(source.read()) if source else prepared.val_texts() if prepared else []
        documents = likelihood.score(model, texts[: options.limit])
        bits = sum(documents, likelihood.Likelihood()).bits_per_byte
        if bits is None:
            raise UserError(f"{path} holds no text. Check --data.")
        error, chance = likelihood.bits_spread(documents, model.config)
        notes = source.warnings if source else []
        return Score(name, bits, error, chance, len(documents), len(texts), 0, notes)

    fingerprint = prepared.manifest["fingerprint"] if prepared else source and source.identity
    return Measurement(name, str(fingerprint), take)


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:16]


# `eval`: scores a run on tasks, and saves each score with it. The same call again resumes.


def evaluate(
    folder: Path,
    tasks: Sequence[str] = (),
    options: EvalOptions | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    architecture: Path | None = None,
) -> dict[str, Any]:
    """Without `tasks`: bits per byte, and CORE for a base run or ChatCORE for any other."""
    run, options = Run.open(folder), options or EvalOptions()
    load_run_architecture(run, architecture)
    step = checkpoints.latest_step(run)
    closing, warnings = _closing_bits(run.result_at(step)), []
    if not tasks:
        bits = [BITS_PER_BYTE] * bool(closing or options.data)
        tasks = bits + default_tasks(run.is_base, options)
        if not (run.is_base or options.run_code):
            warnings.append(f"There is no ChatCORE without humaneval. {NEEDS_CONSENT}")
    names, found = expand(tasks, options), []
    require(BITS_PER_BYTE in names or not options.data, "--data is for the task bpb. Add that.")
    if BITS_PER_BYTE in names and not options.data:
        require(bool(closing), f"{folder} has no closing validation. Name a text with --data.")
        names.remove(BITS_PER_BYTE)
        found += closing
        _save(folder, closing[0], {"step": step}, warnings)
    measurements, notes = plan(names, options)
    computed_in = compute_dtype(select_devices(device)[0], dtype)
    settings = {"step": step, "limit": options.limit, "dtype": computed_in}
    model = functools.cache(
        lambda: load(folder, device, dtype, architecture, step, for_scoring=True)
    )
    for name, fingerprint, take in measurements:
        measured = settings | {"fingerprint": fingerprint}
        look_up = functools.partial(scores.find, folder, name, measured)
        earlier = None if is_eager() else hosts.on_first(look_up)
        found.append(Score(**earlier) if earlier else take(model()))
        _save(folder, found[-1], measured, warnings)  # an old one too, which makes it the newest
        say(f"{name}: {found[-1].value:.4f}{', as saved before' * bool(earlier)}")
    means = scores.means(found)
    warnings += notes + [f"{one.name}: {note}" for one in found for note in one.warnings]
    return {
        "step": step,
        "scores": [asdict(score) for score in found],
        "means": [asdict(mean) for mean in means],
        "core": next((mean.value for mean in means if mean.name == "CORE"), None),
        "chatcore": next((mean.value for mean in means if mean.name == "ChatCORE"), None),
        "warnings": list(dict.fromkeys(warnings)),
    }


def describe(found: dict[str, Any]) -> str:
    table = scores.table([Score(**one) for one in found["scores"] + found["means"]])
    return printable("\n".join([aligned(table), *(f"Note: {note}" for note in found["warnings"])]))


def default_tasks(is_base: bool, options: EvalOptions) -> list[str]:
    if is_base:
        return ["core"]
    return [name for name in CHAT_TASKS if options.run_code or name != "humaneval"]


def _closing_bits(result: dict[str, Any]) -> list[Score]:
    """Bits per byte on the run's own held-out text, which the run doesn't keep."""
    if result.get("val_bpb") is None:
        return []
    error, chance = result.get("val_bpb_error"), result.get("val_bpb_chance")
    count = result.get("val_documents", 0)
    return [Score(BITS_PER_BYTE, result["val_bpb"], error, chance, count, count, 0)]


def _save(folder: Path, score: Score, measured: dict[str, Any], warnings: list[str]) -> None:
    try:
        if hosts.is_first() and not is_eager():  # a model being debugged may have been edited
            scores.save(folder, score, measured)
    except OSError as error:
        warnings.append(f"Scores could not be saved in {folder}: {error.strerror}.")

"""Turns `eval`'s names into measurements, and finds all of their data before any is made."""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from nanochat_jax.config import require, require_at_least
from nanochat_jax.data import store
from nanochat_jax.data.sources import open_source
from nanochat_jax.errors import UserError, suggestion
from nanochat_jax.evals import likelihood, spans
from nanochat_jax.evals.bundle import CoreTask, core_tasks
from nanochat_jax.evals.chat import score_chat_task
from nanochat_jax.evals.core import Scorer, score_core_task
from nanochat_jax.inference.generation import text_prompt
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.runs.scores import BITS_PER_BYTE, CHAT_TASKS, CORE_PREFIX, CORE_TASKS, Score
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
        scorer = Scorer(encode, functools.partial(spans.judge, model))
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

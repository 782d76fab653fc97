"""Weighted tasks as masked documents for SFT, with a count of everything cut or left out."""

import hashlib
import itertools
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from nanochat_jax.data.chat_format import render
from nanochat_jax.data.mixture import split_weight
from nanochat_jax.data.packing import Documents
from nanochat_jax.data.readers import RECORD_SUFFIXES, list_files
from nanochat_jax.data.records import FORMS
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import require
from nanochat_jax.runtime.console import Progress, aligned
from nanochat_jax.tasks import task as splits
from nanochat_jax.tasks.catalogue import open_task, own_task
from nanochat_jax.tasks.task import Problem, Task

PRESETS = {"nanochat": {"smoltalk": 1, "mmlu": 3, "gsm8k": 4}}
MOST_VAL_CONVERSATIONS = 2000  # of each task
MOST_WEIGHT = 1000
COUNTS = ("conversations", "cut", "dropped", "held_out", "supervised_tokens")

Masked = tuple[array, bytes]  # ids, and 1 for each that is supervised


@dataclass(frozen=True)
class ChatData:
    train: Documents
    val: dict[str, Documents]
    counts: dict[str, Any]  # in all, and in "sets" for each
    fingerprint: str
    warnings: list[str]


@dataclass
class _Set:
    weight: Fraction
    train: list[Masked] = field(default_factory=list)
    val: list[Masked] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


def open_mixture(
    specs: Sequence[str | Path], task_data: Path | None, held_out: Sequence[Path] = ()
) -> dict[str, tuple[Task, Fraction]]:
    """Each spec is a task, a file, a folder or a preset, with =WEIGHT or without."""
    require(bool(specs), "Name at least one task or file of conversations with --data.")
    found: dict[str, tuple[Task, Fraction]] = {}
    for spec in specs:
        name, weight = split_weight(spec) if isinstance(spec, str) else (spec, Fraction(1))
        require(weight <= MOST_WEIGHT, f"The weight in {spec} must be {MOST_WEIGHT:,} or less.")
        for part, share in PRESETS.get(str(name), {name: 1}).items():
            task = open_task(part, task_data, held_out=held_out, other_names=PRESETS)
            require(bool(task.train), f"{task.name} has nothing to train on. It is for eval only.")
            labels = itertools.chain(
                [task.name], (f"{task.name} ({n})" for n in itertools.count(2))
            )
            found[next(label for label in labels if label not in found)] = task, weight * share
    return found


def load_chat_data(
    specs: Sequence[str | Path],
    val: Path | None,
    tokenizer: Tokenizer,
    context: int,
    task_data: Path | None = None,
) -> ChatData:
    """A weight is how often each conversation of a set occurs in an epoch."""
    tasks = open_mixture(specs, task_data, list_files(val, RECORD_SUFFIXES)[0] if val else ())
    warnings = [note for task, _ in tasks.values() for note in task.warnings]
    sets = {name: _Set(weight) for name, (_, weight) in tasks.items()}

    def read(name: str, problems: Iterable[Problem]) -> list[Masked]:
        kept = _read(name, problems, tokenizer, context, sets[name].counts)
        require(
            bool(kept),
            f"No conversation in {name} has an assistant's token within the model's context of "
            f"{context:,}. Use shorter ones or a longer context, and check that a record looks "
            f"like {FORMS}.",
        )
        return kept

    for name, (task, _) in tasks.items():
        assert task.train
        sets[name].train = read(name, task.train())
        if task.test and not val:
            sets[name].val = _some(read(name, task.test()), MOST_VAL_CONVERSATIONS)
    if val:
        task, name = own_task(val), f"{val.name} (validation)"
        assert task.train
        sets[name] = _Set(Fraction(0))
        sets[name].val = read(name, task.train())
        trained = (_hash(one) for part in sets.values() for one in part.train)
        warnings += [*task.warnings, *splits.overlap_notes(trained, map(_hash, sets[name].val))]
    else:
        unsplit = [part for part in sets.values() if not part.val]
        _hold_out(unsplit, tokenizer.control.assistant_start)
    for part in sets.values():
        whole, rest = divmod(part.weight, 1)
        part.train = part.train * whole + _some(part.train, -(-rest * len(part.train) // 1))
    return _gather(sets, tokenizer.control.bos, context, warnings)


def describe(counts: dict[str, Any]) -> str:
    rows = [["set", "weight", *(key.replace("_", " ") for key in COUNTS)]]
    for name, own in counts["sets"].items():
        rows.append([name, f"{own['weight']:g}", *(f"{own[key]:,}" for key in COUNTS)])
    return aligned(rows)


def _read(
    name: str, problems: Iterable[Problem], tokenizer: Tokenizer, context: int, counts: Counter[str]
) -> list[Masked]:
    kept = []
    with Progress() as progress:
        for problem in problems:
            ids, supervised = render(problem.messages, tokenizer)
            counts["conversations"] += 1
            progress.show(f"Reading {name}: {counts['conversations']:,} conversations")
            if any(supervised[:context]):
                counts["cut"] += len(ids) > context
                kept.append((array("i", ids[:context]), bytes(supervised[:context])))
            else:
                counts["dropped"] += 1
    return kept


def _hash(conversation: Masked) -> int:
    return splits.key(conversation[0])


def _some(conversations: list[Masked], count: int) -> list[Masked]:
    """A fixed sample that isn't the start of the file, which may be sorted."""
    return sorted(conversations, key=_hash)[:count] if count else []


def _hold_out(sets: list[_Set], assistant_start: int) -> None:
    """By the last prompt, as RL does, and on the same side in every set."""

    def prompt_key(conversation: Masked) -> int:
        ids = conversation[0]
        return splits.key(ids[: len(ids) - ids[::-1].index(assistant_start)])

    chosen: set[int] = set()
    for part in sets:
        prompts = set(map(prompt_key, part.train))
        # With few prompts, one of them would be too much of the set.
        is_varied = len(prompts) >= min(splits.ONE_IN, len(part.train))
        chosen |= splits.held_out(prompts if is_varied else map(_hash, part.train))
    for part in sets:
        marked = [(one, prompt_key(one) in chosen or _hash(one) in chosen) for one in part.train]
        part.val = [one for one, is_held_out in marked if is_held_out]
        part.train = [one for one, is_held_out in marked if not is_held_out]


def _gather(sets: dict[str, _Set], bos: int, context: int, warnings: list[str]) -> ChatData:
    train = [one for part in sets.values() for one in part.train]
    require(bool(train), "Every set of the mixture has weight 0. Give one of them more.")
    by_set = {}
    for name, part in sets.items():
        part.counts["held_out"] = len(part.val)
        part.counts["supervised_tokens"] = sum(mask.count(1) for _, mask in part.train)
        by_set[name] = {"weight": float(part.weight)} | {key: part.counts[key] for key in COUNTS}
    counts: dict[str, Any] = {key: sum(own[key] for own in by_set.values()) for key in COUNTS}
    total = f"of {counts['conversations']:,} conversations"
    notes = {
        "cut": f"{total} were cut at the context of {context:,} tokens.",
        "dropped": f"{total} were left out, having no reply, or none within the context.",
    }
    warnings += [f"{counts[key]:,} {note}" for key, note in notes.items() if counts[key]]
    val = {name: part.val for name, part in sets.items() if part.val}
    if not val:
        val = {next(iter(sets)): train[:1]}
        warnings.append("There is just one conversation, so validation uses it too.")
    digest = hashlib.sha256()
    for ids, mask in itertools.chain(train, [(array("i"), b"val")], *val.values()):
        digest.update(ids.tobytes() + mask)
    return ChatData(
        _join(train, bos),
        {name: _join(held_out, bos) for name, held_out in val.items()},
        counts | {"sets": by_set},
        digest.hexdigest()[:16],
        warnings,
    )


def _join(conversations: list[Masked], bos: int) -> Documents:
    closed = [*conversations, (array("i", [bos]), b"\0")]
    return Documents(
        tokens=np.frombuffer(b"".join(ids for ids, _ in closed), np.intc),
        offsets=np.cumsum([0, *(len(ids) for ids, _ in conversations)]),
        supervised=np.frombuffer(b"".join(mask for _, mask in closed), np.bool_),
    )

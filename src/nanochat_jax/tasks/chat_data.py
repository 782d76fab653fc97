"""The data of SFT: a weighted mixture of tasks, as documents with a loss mask.

Each conversation is rendered by the chat template and cut to the context. Some are held out for
validation, and the rest are repeated by their task's weight. Whatever is cut or left out is
counted, for the user to see. `data/packing.py` then makes rows of them, as it does for pretraining.
"""

import hashlib
import math
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nanochat_jax.data.chat_format import render
from nanochat_jax.data.mixture import split_weight
from nanochat_jax.data.packing import Documents
from nanochat_jax.data.readers import RECORD_SUFFIXES, list_files
from nanochat_jax.data.records import FORMS
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import require
from nanochat_jax.runtime.console import Progress, aligned
from nanochat_jax.tasks.catalogue import open_task, user_task
from nanochat_jax.tasks.task import (
    HOLD_OUT_ONE_IN,
    Problem,
    Task,
    held_out_keys,
    overlap_notes,
    prompt_key,
)

PRESETS = {"nanochat": {"smoltalk": 1, "mmlu": 3, "gsm8k": 4}}
MOST_VAL_CONVERSATIONS = 2000  # of each task
MOST_WEIGHT = 1000
COUNTS = ("conversations", "cut", "dropped", "held_out", "supervised_tokens")


class _Conversation(NamedTuple):
    """A rendered conversation. There may be a million, so these are not lists."""

    ids: array
    mask: bytes  # 1 for each token that is supervised


@dataclass(frozen=True)
class ChatData:
    """What SFT trains and validates on."""

    train: Documents
    val: dict[str, Documents]  # by the name of the set
    counts: dict[str, Any]  # in all, and in "sets" for each
    fingerprint: str
    warnings: list[str]


@dataclass
class _Set:
    """One task's conversations."""

    weight: Fraction
    train: list[_Conversation] = field(default_factory=list)
    val: list[_Conversation] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


def load_chat_data(
    specs: Sequence[str | Path],
    val: Path | None,
    tokenizer: Tokenizer,
    context: int,
    task_data: Path | None = None,
) -> ChatData:
    """Reads and encodes a mixture. A weight is how often each conversation occurs in an epoch.

    Validation is on the file or folder `val` if that is given. Otherwise each task gives its test
    split, or some of its training conversations if it has none.
    """
    val_files = list_files(val, RECORD_SUFFIXES)[0] if val else []
    sets: dict[str, _Set] = {}
    warnings: list[str] = []
    for name, (task, weight) in open_mixture(specs, task_data, val_files).items():
        assert task.train
        warnings += task.warnings
        part = sets[name] = _Set(weight)
        part.train = _encode(name, task.train(), tokenizer, context, part.counts)
        if task.test and not val:
            test = _encode(name, task.test(), tokenizer, context, part.counts)
            part.val = _sample(test, MOST_VAL_CONVERSATIONS)
    if val:
        task = user_task(val)
        assert task.train
        name = f"{val.name} (validation)"
        val_set = sets[name] = _Set(weight=Fraction(0))
        val_set.val = _encode(name, task.train(), tokenizer, context, val_set.counts)
        train_keys = (_key(conversation) for part in sets.values() for conversation in part.train)
        warnings += task.warnings
        warnings += overlap_notes(train_keys, map(_key, val_set.val))
    else:
        unsplit = [part for part in sets.values() if not part.val]
        _hold_out(unsplit, tokenizer.control.assistant_start)
    for part in sets.values():
        repeats, fraction = divmod(part.weight, 1)
        extra = _sample(part.train, math.ceil(fraction * len(part.train)))
        part.train = part.train * repeats + extra
    return _combine(sets, tokenizer.control.bos, context, warnings)


def open_mixture(
    specs: Sequence[str | Path], task_data: Path | None, held_out: Sequence[Path] = ()
) -> dict[str, tuple[Task, Fraction]]:
    """Returns a mixture's tasks and their weights, each under a name of its own.

    Each spec is a task, a file, a folder or a preset, with =WEIGHT or without.
    """
    require(bool(specs), "Name at least one task or file of conversations with --data.")
    tasks: dict[str, tuple[Task, Fraction]] = {}
    for spec in specs:
        name, weight = split_weight(spec) if isinstance(spec, str) else (spec, Fraction(1))
        require(weight <= MOST_WEIGHT, f"The weight in {spec} must be {MOST_WEIGHT:,} or less.")
        for member, member_weight in PRESETS.get(str(name), {name: 1}).items():
            task = open_task(member, task_data, held_out=held_out, other_names=PRESETS)
            require(bool(task.train), f"{task.name} has nothing to train on. It is for eval only.")
            label, number = task.name, 1
            while label in tasks:
                number += 1
                label = f"{task.name} ({number})"
            tasks[label] = task, weight * member_weight
    return tasks


def describe(counts: dict[str, Any]) -> str:
    """Returns `ChatData.counts` as a table, with a row for each set."""
    rows = [["set", "weight", *(key.replace("_", " ") for key in COUNTS)]]
    for name, figures in counts["sets"].items():
        rows.append([name, f"{figures['weight']:g}", *(f"{figures[key]:,}" for key in COUNTS)])
    return aligned(rows)


def _encode(
    name: str, problems: Iterable[Problem], tokenizer: Tokenizer, context: int, counts: Counter[str]
) -> list[_Conversation]:
    """Renders problems and cuts them to the context. It adds what it did to `counts`."""
    conversations = []
    with Progress() as progress:
        for problem in problems:
            ids, supervised = render(problem.messages, tokenizer)
            counts["conversations"] += 1
            progress.show(f"Reading {name}: {counts['conversations']:,} conversations")
            mask = bytes(supervised[:context])
            if not any(mask):
                counts["dropped"] += 1
                continue
            if len(ids) > context:
                counts["cut"] += 1
            conversations.append(_Conversation(array("i", ids[:context]), mask))
    require(
        bool(conversations),
        f"No conversation in {name} has an assistant's token within the model's context of "
        f"{context:,}. Use shorter ones or a longer context, and check that a record looks "
        f"like {FORMS}.",
    )
    return conversations


def _key(conversation: _Conversation) -> int:
    return prompt_key(conversation.ids)


def _sample(conversations: list[_Conversation], count: int) -> list[_Conversation]:
    """Returns a fixed sample that isn't the start of the file, which may be sorted."""
    return sorted(conversations, key=_key)[:count] if count else []


def _hold_out(sets: list[_Set], assistant_start: int) -> None:
    """Moves some of each set's training conversations to its validation split.

    They are chosen by their last prompt, as in RL, and a prompt is in the same split in every set.
    """

    def last_prompt_key(conversation: _Conversation) -> int:
        ids = conversation.ids
        reply_length = ids[::-1].index(assistant_start)
        return prompt_key(ids[: len(ids) - reply_length])

    val_keys: set[int] = set()
    for part in sets:
        prompts = set(map(last_prompt_key, part.train))
        if len(prompts) >= min(HOLD_OUT_ONE_IN, len(part.train)):
            val_keys |= held_out_keys(prompts)
        else:  # with few prompts, one of them would be too much of the set
            val_keys |= held_out_keys(map(_key, part.train))
    for part in sets:
        conversations = part.train
        part.train, part.val = [], []
        for conversation in conversations:
            if last_prompt_key(conversation) in val_keys or _key(conversation) in val_keys:
                part.val.append(conversation)
            else:
                part.train.append(conversation)


def _combine(sets: dict[str, _Set], bos: int, context: int, warnings: list[str]) -> ChatData:
    """Puts the training conversations of all sets together, and adds to the `warnings`."""
    train = [conversation for part in sets.values() for conversation in part.train]
    require(bool(train), "Every set of the mixture has weight 0. Give one of them more.")
    counts = _counts(sets)
    of_all = f"of {counts['conversations']:,} conversations"
    if counts["cut"]:
        warnings.append(
            f"{counts['cut']:,} {of_all} were cut at the context of {context:,} tokens."
        )
    if counts["dropped"]:
        warnings.append(
            f"{counts['dropped']:,} {of_all} were left out, having no reply, "
            "or none within the context."
        )
    val = {name: part.val for name, part in sets.items() if part.val}
    if not val:
        val = {next(iter(sets)): train[:1]}
        warnings.append("There is just one conversation, so validation uses it too.")
    return ChatData(
        train=_as_documents(train, bos),
        val={name: _as_documents(conversations, bos) for name, conversations in val.items()},
        counts=counts,
        fingerprint=_fingerprint(train, val),
        warnings=warnings,
    )


def _counts(sets: dict[str, _Set]) -> dict[str, Any]:
    by_set = {}
    for name, part in sets.items():
        part.counts["held_out"] = len(part.val)
        part.counts["supervised_tokens"] = sum(mask.count(1) for _, mask in part.train)
        by_set[name] = {"weight": float(part.weight)} | {key: part.counts[key] for key in COUNTS}
    totals = {key: sum(part.counts[key] for part in sets.values()) for key in COUNTS}
    return {**totals, "sets": by_set}


def _fingerprint(train: list[_Conversation], val: dict[str, list[_Conversation]]) -> str:
    digest = hashlib.sha256()
    for ids, mask in train:
        digest.update(ids.tobytes() + mask)
    digest.update(b"val")
    for conversations in val.values():
        for ids, mask in conversations:
            digest.update(ids.tobytes() + mask)
    return digest.hexdigest()[:16]


def _as_documents(conversations: list[_Conversation], bos: int) -> Documents:
    closed = [*conversations, _Conversation(array("i", [bos]), b"\0")]  # a BOS token ends the last
    return Documents(
        tokens=np.frombuffer(b"".join(ids for ids, _ in closed), np.intc),
        offsets=np.cumsum([0, *(len(ids) for ids, _ in conversations)]),
        supervised=np.frombuffer(b"".join(mask for _, mask in closed), np.bool_),
    )

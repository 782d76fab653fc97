"""The data of SFT: a weighted mixture of tasks, as documents with a loss mask.

Each conversation is rendered by the chat template and cut to the context. Some are held out for
validation, and the rest are repeated by their task's weight. Whatever is cut or left out is
counted, for the user to see. `data/packing.py` then makes rows of them, as it does for pretraining.

The conversations lie on disk, in a `ConversationStore`, and each step here is a pass over them.
"""

import hashlib
import itertools
import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from nanochat_jax.data.chat_format import last_prompt_length, render
from nanochat_jax.data.conversation_store import Conversation, ConversationStore
from nanochat_jax.data.listing import RECORD_SUFFIXES, list_files
from nanochat_jax.data.messages import Message, parts_of, text_of
from nanochat_jax.data.mixture import split_weight
from nanochat_jax.data.packing import Documents
from nanochat_jax.data.records import FORMS
from nanochat_jax.data.store import token_type
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import UserError, placed, require
from nanochat_jax.runtime.console import Progress, aligned
from nanochat_jax.tasks.catalogue import open_task, user_task
from nanochat_jax.tasks.task import (
    HOLD_OUT_ONE_IN,
    Problem,
    Task,
    held_out_keys,
    lowest_keys,
    overlap_notes,
    prompt_key,
)

PRESETS = {"nanochat": {"smoltalk": 1, "mmlu": 3, "gsm8k": 4}}
MOST_VAL_CONVERSATIONS = 2000  # of a task's test split
MOST_VALIDATED = 10_000  # of any set. A held-out prompt may stand in a file any number of times
MOST_WEIGHT = 1000
COUNTS = ("conversations", "cut", "dropped", "held_out", "supervised_tokens")


@dataclass(frozen=True)
class ChatData:
    """What SFT trains and validates on."""

    train: Documents
    val: dict[str, Documents]  # by the name of the set
    counts: dict[str, Any]  # in all, and in "sets" for each
    fingerprint: str
    warnings: list[str]
    lists_tools: bool  # whether any conversation does


@dataclass
class _Set:
    """One task's conversations, as numbers in the store."""

    weight: Fraction
    train: range = range(0)
    val: range = range(0)
    counts: Counter[str] = field(default_factory=Counter)


def load_chat_data(
    specs: Sequence[str | Path],
    val: Path | None,
    tokenizer: Tokenizer,
    context: int,
    task_data: Path | None = None,
    is_legacy: bool = False,
) -> ChatData:
    """Reads and encodes a mixture. A weight is how often each conversation occurs in an epoch.

    Validation is on the file or folder `val` if that is given. Otherwise each task gives its test
    split, or some of its training conversations if it has none.
    """
    val_files = list_files(val, RECORD_SUFFIXES)[0] if val else []
    store = ConversationStore(token_type(tokenizer))
    sets: dict[str, _Set] = {}
    warnings: list[str] = []
    for name, (task, weight) in open_mixture(specs, task_data, val_files, is_legacy).items():
        assert task.train
        part = sets[name] = _Set(weight)
        part.train = store.add(_encode(name, task.train(), tokenizer, context, part.counts))
        if task.test and not val:
            test = store.add(_encode(name, task.test(), tokenizer, context, part.counts))
            part.val = _sample(store, test, MOST_VAL_CONVERSATIONS)
        warnings += task.warnings
    if val:
        task = user_task(val, for_sft=True, is_legacy=is_legacy)
        assert task.train
        name = f"{val.name} (validation)"
        part = sets[name] = _Set(weight=Fraction(0))
        part.val = store.add(_encode(name, task.train(), tokenizer, context, part.counts))
        train_keys = (key for other in sets.values() for key in _keys(store, other.train))
        warnings += task.warnings
        warnings += overlap_notes(train_keys, _keys(store, part.val))
    else:
        unsplit = [part for part in sets.values() if not part.val]
        _hold_out(store, unsplit, tokenizer)
    return _combine(store, sets, tokenizer.bos, context, warnings)


def open_mixture(
    specs: Sequence[str | Path],
    task_data: Path | None,
    held_out: Sequence[Path] = (),
    is_legacy: bool = False,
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
            task = open_task(
                member, task_data, None, held_out, PRESETS, for_sft=True, is_legacy=is_legacy
            )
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
) -> Iterator[Conversation]:
    """Renders problems and cuts them to the context. It adds what it did to `counts`."""
    has_any = has_a_reply = False
    with Progress() as progress:
        for problem in problems:
            with placed(problem.place or name):
                ids, supervised = render(problem.messages, tokenizer, problem.tools)
            counts["with_tools"] += bool(problem.tools)
            counts["conversations"] += 1
            progress.show(f"Reading {name}: {counts['conversations']:,} conversations")
            mask = bytes(supervised[:context])
            if 1 not in mask:
                counts["dropped"] += 1
                has_a_reply = has_a_reply or any(supervised)
                continue
            if len(ids) > context:
                counts["cut"] += 1
            if tokenizer.template and _loses_text(problem.messages, tokenizer.decode(ids)):
                counts["shortened"] += 1
            if any(map(_is_empty_reply, problem.messages)):
                counts["empty_replies"] += 1
            if any(map(_is_empty_request, problem.messages)):
                counts["empty_requests"] += 1
            if problem.messages[-1]["role"] == "user":
                counts["unanswered"] += 1
            has_any = True
            yield Conversation(array("i", ids[:context]), mask)
    if not has_any:
        require(has_a_reply, f"{name} has no reply to learn. A record looks like {FORMS}.")
        raise UserError(
            f"No conversation in {name} has an assistant's token within the training context of "
            f"{context:,}. Use shorter ones, a longer --train.row-length or a longer context."
        )


def _loses_text(messages: Sequence[Message], rendered: str) -> bool:
    """A template may leave out thoughts, or the prose beside a tool call."""
    shown = "".join(rendered.split())
    parts = (part for message in messages for part in parts_of(message) if part["type"] == "text")
    return any("".join(part["text"].split()) not in shown for part in parts)


def _is_empty_reply(message: Message) -> bool:
    is_learned = message["role"] == "assistant" and message.get("weight") != 0
    return is_learned and not message.get("tool_calls") and not text_of(message).strip()


def _is_empty_request(message: Message) -> bool:
    return message["role"] == "user" and not text_of(message).strip()


def _keys(store: ConversationStore, numbers: range) -> Iterator[int]:
    return (prompt_key(ids) for ids, _ in store.read(numbers))


def _sample(store: ConversationStore, numbers: range, count: int) -> range:
    """Stores a fixed sample that isn't the start of the file, which may be sorted."""
    return store.add(itertools.islice(store.read_sorted(numbers, _keys(store, numbers)), count))


def _hold_out(store: ConversationStore, sets: list[_Set], tokenizer: Tokenizer) -> None:
    """Moves some of each set's training conversations to its validation split.

    They are chosen by their last prompt, as in RL, and a prompt is in the same split in every set.
    """

    def last_prompt_key(conversation: Conversation) -> int:
        return prompt_key(conversation.ids[: last_prompt_length(*conversation, tokenizer)])

    val_keys: set[int] = set()
    for part in sets:
        prompts = lowest_keys(map(last_prompt_key, store.read(part.train)))
        if len(prompts) >= min(HOLD_OUT_ONE_IN, len(part.train)):
            val_keys |= held_out_keys(prompts)
        else:  # with few prompts, one of them would be too much of the set
            val_keys |= held_out_keys(_keys(store, part.train))

    def is_held_out(conversation: Conversation) -> bool:
        return last_prompt_key(conversation) in val_keys or prompt_key(conversation.ids) in val_keys

    for part in sets:
        part.val = store.add(filter(is_held_out, store.read(part.train)))
        part.train = store.add(itertools.filterfalse(is_held_out, store.read(part.train)))


def _combine(
    store: ConversationStore, sets: dict[str, _Set], bos: int, context: int, warnings: list[str]
) -> ChatData:
    """Repeats each set by its weight, puts them all together, and adds to the `warnings`."""
    train: list[range] = []
    for part in sets.values():
        repeats, fraction = divmod(part.weight, 1)
        extra = _sample(store, part.train, math.ceil(fraction * len(part.train)))
        train += [numbers for numbers in [part.train] * repeats + [extra] if numbers]
        part.counts["supervised_tokens"] = repeats * _targets(store, part.train)
        part.counts["supervised_tokens"] += _targets(store, extra)
        part.counts["held_out"] = len(part.val)
    require(bool(train), "Every set of the mixture has weight 0. Give one of them more.")

    totals: Counter[str] = sum((part.counts for part in sets.values()), Counter())
    for key, remark in (
        ("cut", f"were cut at the context of {context:,} tokens"),
        ("dropped", "were left out, having no reply to learn, or none within the context"),
        ("shortened", "have text that the model's chat template or tokenizer drops or changes"),
        ("empty_replies", "have an empty reply, which teaches the model to say nothing"),
        ("empty_requests", "have an empty message from the user"),
        ("unanswered", "end with a message from the user, which has no reply to learn"),
    ):
        if totals[key]:
            warnings.append(
                f"{totals[key]:,} of {totals['conversations']:,} conversations {remark}."
            )
    by_set = {
        name: {"weight": float(part.weight)} | {key: part.counts[key] for key in COUNTS}
        for name, part in sets.items()
    }

    val = {name: part.val for name, part in sets.items() if part.val}
    if not val:
        val = {next(iter(sets)): train[0][:1]}
        warnings.append("There is just one conversation, so validation uses it too.")
    return ChatData(
        train=store.documents(train),
        val={name: _validation_set(store, val[name], name, bos, warnings) for name in val},
        counts={key: totals[key] for key in COUNTS} | {"sets": by_set},
        fingerprint=_fingerprint(store, train, val.values()),
        warnings=warnings,
        lists_tools=totals["with_tools"] > 0,
    )


def _targets(store: ConversationStore, numbers: range) -> int:
    return sum(mask.count(1) for _, mask in store.read(numbers))


def _fingerprint(store: ConversationStore, train: Iterable[range], val: Iterable[range]) -> str:
    digest = hashlib.sha256()
    for mark, split in ((b"", train), (b"val", val)):
        digest.update(mark)
        for numbers in split:
            for ids, mask in store.read(numbers):
                digest.update(ids.tobytes() + mask)
    return digest.hexdigest()[:16]


def _validation_set(
    store: ConversationStore, numbers: range, name: str, bos: int, warnings: list[str]
) -> Documents:
    """Reads held-out conversations into memory: all of them, or an evenly spread sample."""
    stride = math.ceil(len(numbers) / MOST_VALIDATED)
    conversations = list(itertools.islice(store.read(numbers), 0, None, stride))
    if stride > 1:
        warnings.append(
            f"Validation takes {len(conversations):,} of the {len(numbers):,} held-out "
            f"conversations of {name}."
        )
    closed = [*conversations, Conversation(array("i", [bos]), b"\0")]  # a BOS token ends the last
    return Documents(
        tokens=np.frombuffer(b"".join(ids for ids, _ in closed), np.intc),
        offsets=np.cumsum([0, *(len(ids) for ids, _ in conversations)]),
        supervised=np.frombuffer(b"".join(mask for _, mask in closed), np.bool_),
    )

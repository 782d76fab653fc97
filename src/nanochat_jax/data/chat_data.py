"""Files of conversations as masked documents, with a count of everything cut or left out."""

import hashlib
import itertools
import zlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nanochat_jax.config import require
from nanochat_jax.console import Progress
from nanochat_jax.data.conversations import read_conversations, render
from nanochat_jax.data.packing import Documents
from nanochat_jax.data.readers import JSON_SUFFIXES, list_files
from nanochat_jax.data.tokenizer import Tokenizer

VAL_FRACTION = 0.02
MOST_VAL_CONVERSATIONS = 2000
SUFFIXES = (*JSON_SUFFIXES, ".parquet")

Masked = tuple[array, bytes]  # ids, and 1 for each that is supervised


@dataclass(frozen=True)
class ChatData:
    train: Documents
    val: Documents
    counts: dict[str, int]
    fingerprint: str
    warnings: list[str]


def load_chat_data(
    sources: Sequence[Path], val: Path | None, tokenizer: Tokenizer, context: int
) -> ChatData:
    counts = dict.fromkeys(("conversations", "cut", "dropped"), 0)
    val_files, warnings = list_files(val, SUFFIXES) if val else ([], [])
    train_files = []
    for source in sources:
        files, left_out = list_files(source, SUFFIXES, val_files)
        train_files += files
        warnings += left_out

    def read(files: list[Path], paths: Sequence[Path]) -> list[Masked]:
        kept = list(_read(files, tokenizer, context, counts))
        require(
            bool(kept),
            f"No conversation in {', '.join(map(str, paths))} has an assistant's token within the "
            f"model's context of {context:,}. Use shorter ones, or a model with a longer context.",
        )
        return kept

    train = read(train_files, sources)
    train, held_out = (train, read(val_files, [val])) if val else _hold_out(train)
    total = f"of {counts['conversations']:,} conversations"
    notes = {
        "cut": f"{total} were cut at the context of {context:,} tokens.",
        "dropped": f"{total} were left out, having no assistant's token within the context.",
    }
    warnings += [f"{counts[key]:,} {note}" for key, note in notes.items() if counts[key]]
    if not held_out:
        held_out = train[:1]
        warnings.append("There is just one conversation, so validation uses it too.")
    splits = [_join(part, tokenizer.control.bos) for part in (train, held_out)]
    digest = hashlib.sha256()
    for ids, mask in itertools.chain(train, [(array("i"), b"val")], held_out):
        digest.update(ids.tobytes() + mask)
    counts["held_out"] = len(held_out)
    counts["supervised_tokens"] = sum(mask.count(1) for _, mask in train)
    return ChatData(splits[0], splits[1], counts, digest.hexdigest()[:16], warnings)


def _read(
    files: Sequence[Path], tokenizer: Tokenizer, context: int, counts: dict[str, int]
) -> Iterator[Masked]:
    with Progress() as progress:
        for messages in itertools.chain.from_iterable(map(read_conversations, files)):
            ids, supervised = render(messages, tokenizer)
            counts["conversations"] += 1
            progress.show(f"Reading conversations: {counts['conversations']:,}")
            if any(supervised[:context]):
                counts["cut"] += len(ids) > context
                yield array("i", ids[:context]), bytes(supervised[:context])
            else:
                counts["dropped"] += 1


def _hold_out(conversations: list[Masked]) -> tuple[list[Masked], list[Masked]]:
    """Chooses by a hash, so that copies of a conversation land on the same side."""
    hashes = [zlib.crc32(ids) for ids, _ in conversations]
    distinct = sorted(set(hashes))
    if len(distinct) == 1:
        return conversations, []
    count = min(max(1, int(VAL_FRACTION * len(distinct))), MOST_VAL_CONVERSATIONS)
    pairs = list(zip(hashes, conversations, strict=True))
    least_for_training = distinct[count]
    return (
        [conversation for key, conversation in pairs if key >= least_for_training],
        [conversation for key, conversation in pairs if key < least_for_training],
    )


def _join(conversations: list[Masked], bos: int) -> Documents:
    closed = [*conversations, (array("i", [bos]), b"\0")]
    return Documents(
        tokens=np.frombuffer(b"".join(ids for ids, _ in closed), np.intc),
        offsets=np.cumsum([0, *(len(ids) for ids, _ in conversations)]),
        supervised=np.frombuffer(b"".join(mask for _, mask in closed), np.bool_),
    )

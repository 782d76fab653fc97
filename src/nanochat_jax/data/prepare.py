"""Text into prepared data: split it, get a tokenizer, encode. The same call again resumes."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, TypeVar

from nanochat_jax.data import store
from nanochat_jax.data.readers import END_OF_TEXT
from nanochat_jax.data.sources import Source, is_named_set, open_source
from nanochat_jax.data.store import FORMAT_VERSION, MANIFEST, SPLITS, SplitSize, SplitWriter
from nanochat_jax.data.tokenizer import SMALLEST_BPE, Tokenizer
from nanochat_jax.data.upstream_tokenizer import named_tokenizer
from nanochat_jax.errors import require
from nanochat_jax.files.storage import (
    TOKENIZER_NAME,
    claim_folder,
    differences,
    read_versioned,
    write_versioned,
)
from nanochat_jax.runtime.console import Progress, say
from nanochat_jax.runtime.hardware import core_count

Item = TypeVar("Item")

PROGRESS_FILE = "preparing.json"
DEFAULT_VOCAB_SIZE = 32_768
TOKENIZER_CHARACTERS = 2_000_000_000  # the most that the tokenizer learns from, as upstream
COMMIT_CHARACTERS = 8_000_000
PARTS = 32  # of a commit, each one task for a thread


def prepare(
    sources: Sequence[str | Path],
    out: Path,
    *,
    val: str | Path | None = None,
    tokenizer: str | Path = "bpe",
    vocab_size: int | None = None,
    column: str = "text",
    separator: str = END_OF_TEXT,
) -> dict[str, Any]:
    """Writes the prepared data to `out` and returns its manifest.

    `tokenizer` is "bpe" to train one, "bytes", or where to take one from: a run, prepared data
    or upstream's tokenizer.pkl.
    """
    require(bool(sources), "Name at least one source of text.")
    given = _given_tokenizer(tokenizer, vocab_size)
    for spec in [*sources, val or sources[0]]:
        require(
            is_named_set(str(spec)) or not out.resolve().is_relative_to(Path(spec).resolve()),
            f"{out} lies inside the source {spec}. Choose a folder outside it for --out.",
        )
    held_out = open_source(str(val), column, separator) if val else None
    val_files = held_out.files if held_out else ()
    corpus = _Corpus([open_source(str(s), column, separator, val_files) for s in sources], held_out)
    request = {
        "sources": [source.identity for source in corpus.train],
        "val": corpus.val.identity if corpus.val else None,
        "tokenizer": given.fingerprint if given else "bpe",
        "vocab_size": given.vocab_size if given else vocab_size or DEFAULT_VOCAB_SIZE,
        "column": column,
        "separator": separator,
    }
    with claim_folder(out, MANIFEST, PROGRESS_FILE):
        if (out / MANIFEST).exists():
            manifest = read_versioned(out / MANIFEST, FORMAT_VERSION)
            changed = "; ".join(differences(manifest["request"], request))
            require(not changed, f"{out} holds other data ({changed}). Choose a new --out.")
            (out / PROGRESS_FILE).unlink(missing_ok=True)  # if a crash left it
            return store.PreparedData.open(out).manifest
        state = _starting_state(out, request)
        if not (out / TOKENIZER_NAME).exists():
            (given or _train_tokenizer(corpus, vocab_size or DEFAULT_VOCAB_SIZE)).save(out)
        encoder = Tokenizer.load(out)
        sizes = _encode(corpus, encoder, out, state)
        manifest = _describe(corpus, encoder, sizes, request)
        manifest["fingerprint"] = store.fingerprint(out, encoder)
        write_versioned(out / MANIFEST, FORMAT_VERSION, manifest)
        (out / PROGRESS_FILE).unlink()
    return read_versioned(out / MANIFEST, FORMAT_VERSION)


class _Corpus:
    """The sources as one stream of (split, text), which is the same on each pass."""

    def __init__(self, train: list[Source], val: Source | None) -> None:
        self.train, self.val = train, val
        self.empty = self.cut = 0

    def __iter__(self) -> Iterator[tuple[str, str]]:
        self.empty = self.cut = 0
        own_val = [source.read_val for source in self.train if source.read_val]
        val_readers = [self.val.read] if self.val else own_val
        train = self._without_empty(text for source in self.train for text in source.read())
        if val_readers:
            yield from (("train", text) for text in train)
            val = self._without_empty(text for read in val_readers for text in read())
            yield from (("val", text) for text in val)
            return
        for split, text, starts_a_document in hold_out(train):
            self.cut += not starts_a_document
            yield split, text

    def _without_empty(self, texts: Iterable[str]) -> Iterator[str]:
        for text in texts:
            if text:
                yield text
            else:
                self.empty += 1


def _given_tokenizer(choice: str | Path, vocab_size: int | None) -> Tokenizer | None:
    if choice == "bpe":
        require(
            vocab_size is None or SMALLEST_BPE <= vocab_size <= 2**24,
            f"--vocab-size must be from {SMALLEST_BPE} (256 bytes and the control tokens) to "
            f"{2**24:,}, not {vocab_size}. For 256 ids, pass --tokenizer bytes.",
        )
        return None
    tokenizer = named_tokenizer(choice)
    require(
        vocab_size in (None, tokenizer.vocab_size),
        f"The tokenizer {choice} has {tokenizer.vocab_size} tokens. Leave out --vocab-size.",
    )
    return tokenizer


def _starting_state(out: Path, request: dict[str, Any]) -> dict[str, Any]:
    if (out / PROGRESS_FILE).exists():
        state = read_versioned(out / PROGRESS_FILE, FORMAT_VERSION)
        if state["request"] == request:
            return state
        say(f"{out} holds unfinished work on other text or settings. Starting again.")
    (out / TOKENIZER_NAME).unlink(missing_ok=True)
    state = {"request": request, "train": {}, "val": {}}
    write_versioned(out / PROGRESS_FILE, FORMAT_VERSION, state)
    return state


def _train_tokenizer(corpus: _Corpus, vocab_size: int) -> Tokenizer:
    def texts() -> Iterator[str]:
        seen = 0
        for split, text in corpus:
            if split == "train":
                yield text
                seen += len(text)
                progress.show(f"Training the tokenizer: read {seen / 1e6:,.0f}M characters")
            if seen >= TOKENIZER_CHARACTERS:
                return

    say(f"Training a tokenizer of {vocab_size:,} tokens.")
    with Progress() as progress:
        return Tokenizer.train(texts(), vocab_size)


def _encode(
    corpus: _Corpus, tokenizer: Tokenizer, out: Path, state: dict[str, Any]
) -> dict[str, dict[str, int]]:
    sizes = {split: SplitSize(**state[split]) for split in SPLITS}
    done = sum(size.documents for size in sizes.values())
    if done:
        say(f"Resuming after {done:,} documents.")
    threads = min(core_count(), 16)
    with ExitStack() as stack, ThreadPoolExecutor(threads) as pool, Progress() as progress:
        writers = {
            split: stack.enter_context(closing(SplitWriter(out, split, tokenizer, size)))
            for split, size in sizes.items()
        }
        parts = _groups(itertools.islice(corpus, done, None), COMMIT_CHARACTERS // PARTS)
        started = ((p, pool.submit(tokenizer.encode_many, [text for _, text in p])) for p in parts)
        for count, (part, encoded) in enumerate(_ahead(started, 2 * threads), 1):
            for (split, text), ids in zip(part, encoded.result(), strict=True):
                writers[split].add(ids, len(text.encode()))
            if count % PARTS == 0:
                state |= {split: writer.commit() for split, writer in writers.items()}
                write_versioned(out / PROGRESS_FILE, FORMAT_VERSION, state)
            progress.show(f"Encoding: {sum(s.bytes for s in sizes.values()) / 1e6:,.0f} MB")
        names = ", ".join(source.name for source in corpus.train)
        require(sizes["train"].documents > 0, f"There is no text in {names}.")
        require(
            sizes["val"].documents > 0,
            f"There is no text for validation in {corpus.val.name if corpus.val else names}. "
            "Give more text, or another --val.",
        )
        return {split: writer.finish() for split, writer in writers.items()}


def _ahead(items: Iterable[Item], count: int) -> Iterator[Item]:
    """Takes each item `count` turns before it is wanted."""
    waiting: deque[Item] = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    yield from waiting


def _groups(
    documents: Iterable[tuple[str, str]], characters: int
) -> Iterator[list[tuple[str, str]]]:
    group, size = [], 0
    for document in documents:
        group.append(document)
        size += len(document[1]) + 100  # a short document weighs more than its text
        if size >= characters:
            yield group
            group, size = [], 0
    if group:
        yield group


def _describe(
    corpus: _Corpus, tokenizer: Tokenizer, sizes: dict[str, dict[str, int]], request: dict[str, Any]
) -> dict[str, Any]:
    total = {key: sizes["train"][key] + sizes["val"][key] for key in sizes["train"]}
    sources = corpus.train + ([corpus.val] if corpus.val else [])
    warnings = [warning for source in sources for warning in source.warnings]
    if corpus.empty:
        warnings.append(f"Left out {corpus.empty:,} empty documents.")
    if corpus.cut:
        warnings.append(
            f"No document was short enough to hold out, so validation is the last "
            f"{sizes['val']['bytes']:,} bytes of one. --separator splits plain text."
        )
    trained_on = {path.resolve() for source in corpus.train for path in source.files}
    if corpus.val and (
        corpus.val.identity in request["sources"]
        or any(path.resolve() in trained_on for path in corpus.val.files)
    ):
        warnings.append("--val is also a training source, so validation will flatter the model.")
    if tokenizer.vocab_size < request["vocab_size"]:
        warnings.append(
            f"The text gave a vocabulary of only {tokenizer.vocab_size:,} tokens, "
            f"not {request['vocab_size']:,}."
        )
    return {
        "sources": [source.name for source in corpus.train],
        "synthetic": any(source.synthetic for source in sources),
        "documents": total["documents"] - corpus.cut,
        "bytes": total["bytes"],
        "tokens": total["tokens"],
        "vocab_size": tokenizer.vocab_size,
        "bytes_per_token": total["bytes"] / (total["tokens"] - total["documents"]),
        **sizes,
        "warnings": warnings,
        "request": request,
    }


def summary(manifest: dict[str, Any]) -> str:
    lines = [
        f"{manifest['documents']:,} {'synthetic ' * manifest['synthetic']}documents, "
        f"{manifest['bytes']:,} bytes, {manifest['tokens']:,} tokens, of which "
        f"{manifest['val']['tokens']:,} are for validation.",
        f"Vocabulary {manifest['vocab_size']:,}; compression "
        f"{manifest['bytes_per_token']:.2f} bytes per token.",
    ]
    return "\n".join(lines + [f"Note: {warning}" for warning in manifest["warnings"]])


# Holds out validation text from a stream of documents, in one pass and without chance.

ONE_IN = 50
MOST_CHARACTERS = 10_000_000


def hold_out(texts: Iterable[str]) -> Iterator[tuple[str, str, bool]]:
    """Yields (split, text, starts_a_document). Validation takes every 50th document.

    It goes by count and not by size, which would favour short documents, but passes over one
    that is more than half of the text so far. If that leaves it empty, it takes the last
    document, or the end of it.
    """
    total = held = 0
    last = None
    for number, text in enumerate(texts, 1):
        total += len(text)
        if last is not None:
            yield "train", last, True
            last = None
        if number % ONE_IN == 0 and held < MOST_CHARACTERS and len(text) <= total / 2:
            held += len(text)
            yield "val", text, True
        else:
            last = text
    if last is None:
        return
    if held or total < 2:
        yield "train", last, True
    elif len(last) <= total / 2:
        yield "val", last, True
    else:
        cut = len(last) - min(max(1, total // ONE_IN), MOST_CHARACTERS)
        line_start = last.rfind("\n", max(0, 2 * cut - len(last)), cut) + 1
        yield "train", last[: line_start or cut], True
        yield "val", last[line_start or cut :], False

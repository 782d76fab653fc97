"""Turns raw text into prepared data, which is what `nanochat prepare` does.

There are three steps: split the documents into training and validation text, train a tokenizer or
take a given one, and encode every document. `sources.py` supplies the documents, and `store.py`
writes the token ids. Progress is committed as the work goes, so the same call again resumes.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Integer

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

PROGRESS_FILE = "preparing.json"
DEFAULT_VOCAB_SIZE = 32_768
TOKENIZER_CHARACTERS = 2_000_000_000  # the most that the tokenizer learns from, as upstream
COMMIT_CHARACTERS = 8_000_000  # the most work that an interruption loses
CHUNKS_PER_COMMIT = 32  # a chunk of documents is one task for a thread
HOLD_OUT_ONE_IN = 50  # documents
MOST_HELD_OUT_CHARACTERS = 10_000_000


class _Document(NamedTuple):
    split: str  # "train" or "val"
    text: str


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
    given_tokenizer = _given_tokenizer(tokenizer, vocab_size)
    for spec in [*sources, val] if val else sources:
        require(
            is_named_set(str(spec)) or not out.resolve().is_relative_to(Path(spec).resolve()),
            f"{out} lies inside the source {spec}. Choose a folder outside it for --out.",
        )
    val_source = open_source(str(val), column, separator) if val else None
    val_files = val_source.files if val_source else ()
    train_sources = [open_source(str(spec), column, separator, val_files) for spec in sources]
    corpus = _Corpus(train_sources, val_source)

    # Everything that decides the result. Work in `out` is reused only if this is the same.
    vocab_size = given_tokenizer.vocab_size if given_tokenizer else vocab_size or DEFAULT_VOCAB_SIZE
    request = {
        "sources": [source.identity for source in train_sources],
        "val": val_source.identity if val_source else None,
        "tokenizer": given_tokenizer.fingerprint if given_tokenizer else "bpe",
        "vocab_size": vocab_size,
        "column": column,
        "separator": separator,
    }
    with claim_folder(out, MANIFEST, PROGRESS_FILE):
        if (out / MANIFEST).exists():
            return _finished_manifest(out, request)
        state = _resume_or_start(out, request)
        if not (out / TOKENIZER_NAME).exists():
            new_tokenizer = given_tokenizer or _train_tokenizer(corpus, vocab_size)
            new_tokenizer.save(out)
        saved_tokenizer = Tokenizer.load(out)
        sizes = _encode(corpus, saved_tokenizer, out, state)
        manifest = _manifest(corpus, saved_tokenizer, sizes, request)
        manifest["fingerprint"] = store.fingerprint(out, saved_tokenizer)
        write_versioned(out / MANIFEST, FORMAT_VERSION, manifest)
        (out / PROGRESS_FILE).unlink()
    return read_versioned(out / MANIFEST, FORMAT_VERSION)


def summary(manifest: dict[str, Any]) -> str:
    """Describes prepared data in a few lines, for the terminal."""
    kind = "synthetic documents" if manifest["synthetic"] else "documents"
    lines = [
        f"{manifest['documents']:,} {kind}, "
        f"{manifest['bytes']:,} bytes, {manifest['tokens']:,} tokens, of which "
        f"{manifest['val']['tokens']:,} are for validation.",
        f"Vocabulary {manifest['vocab_size']:,}; compression "
        f"{manifest['bytes_per_token']:.2f} bytes per token.",
    ]
    return "\n".join(lines + [f"Note: {warning}" for warning in manifest["warnings"]])


def _finished_manifest(out: Path, request: dict[str, Any]) -> dict[str, Any]:
    """Returns the manifest of finished data, if that is what was asked for and is undamaged."""
    manifest = read_versioned(out / MANIFEST, FORMAT_VERSION)
    changed = "; ".join(differences(manifest["request"], request))
    require(not changed, f"{out} holds other data ({changed}). Choose a new --out.")
    (out / PROGRESS_FILE).unlink(missing_ok=True)  # if a crash left it
    return store.PreparedData.open(out).manifest


def _resume_or_start(out: Path, request: dict[str, Any]) -> dict[str, Any]:
    """Returns the state of the work in `out`: the request, and each split's committed size."""
    if (out / PROGRESS_FILE).exists():
        state = read_versioned(out / PROGRESS_FILE, FORMAT_VERSION)
        if state["request"] == request:
            return state
        say(f"{out} holds unfinished work on other text or settings. Starting again.")
    (out / TOKENIZER_NAME).unlink(missing_ok=True)
    state = {"request": request, "train": {}, "val": {}}
    write_versioned(out / PROGRESS_FILE, FORMAT_VERSION, state)
    return state


class _Corpus:
    """All the sources as one stream of documents with their splits, the same on each pass.

    The validation text is --val if that is given, or else the named sets' own. If there is
    neither, some of the training text is held out.
    """

    def __init__(self, train: list[Source], val: Source | None) -> None:
        self.train = train
        self.val = val
        # Counted in the latest pass:
        self.empty_documents = 0
        self.cut_documents = 0  # those with a part in each split

    def __iter__(self) -> Iterator[_Document]:
        self.empty_documents = self.cut_documents = 0
        train_texts = self._without_empty(text for source in self.train for text in source.read())
        if self.val:
            val_readers = [self.val.read]
        else:
            val_readers = [source.read_val for source in self.train if source.read_val]
        if val_readers:
            for text in train_texts:
                yield _Document("train", text)
            for text in self._without_empty(text for read in val_readers for text in read()):
                yield _Document("val", text)
        else:
            for split, text, starts_a_document in hold_out(train_texts):
                if not starts_a_document:
                    self.cut_documents += 1
                yield _Document(split, text)

    def _without_empty(self, texts: Iterable[str]) -> Iterator[str]:
        for text in texts:
            if text:
                yield text
            else:
                self.empty_documents += 1


def hold_out(texts: Iterable[str]) -> Iterator[tuple[str, str, bool]]:
    """Splits documents in one pass and without chance. Yields (split, text, starts_a_document).

    Validation takes every 50th document. It goes by count and not by size, which would favour
    short documents, but passes over one that is more than half of the text so far. If that leaves
    it empty, it takes the last document, or the end of it.
    """
    characters = val_characters = 0
    last = None  # a training document waits here for one turn, in case it is the last
    for number, text in enumerate(texts, 1):
        characters += len(text)
        if last is not None:
            yield "train", last, True
            last = None
        is_due = number % HOLD_OUT_ONE_IN == 0 and val_characters < MOST_HELD_OUT_CHARACTERS
        if is_due and len(text) <= characters / 2:
            val_characters += len(text)
            yield "val", text, True
        else:
            last = text
    if last is None:
        return
    if val_characters or characters < 2:
        yield "train", last, True
    elif len(last) <= characters / 2:
        yield "val", last, True
    else:
        val_length = min(max(1, characters // HOLD_OUT_ONE_IN), MOST_HELD_OUT_CHARACTERS)
        cut = len(last) - val_length
        line_break = last.rfind("\n", max(0, cut - val_length), cut)
        if line_break >= 0:  # one is near, so start with a whole line
            cut = line_break + 1
        yield "train", last[:cut], True
        yield "val", last[cut:], False


def _given_tokenizer(choice: str | Path, vocab_size: int | None) -> Tokenizer | None:
    """Returns the tokenizer that --tokenizer names, or None if one is to be trained."""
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


def _train_tokenizer(corpus: _Corpus, vocab_size: int) -> Tokenizer:
    """Trains a BPE tokenizer on the start of the training text."""

    def training_texts(progress: Progress) -> Iterator[str]:
        characters = 0
        for split, text in corpus:
            if split == "train":
                yield text
                characters += len(text)
                progress.show(f"Training the tokenizer: read {characters / 1e6:,.0f}M characters")
            if characters >= TOKENIZER_CHARACTERS:
                return

    say(f"Training a tokenizer of {vocab_size:,} tokens.")
    with Progress() as progress:
        return Tokenizer.train(training_texts(progress), vocab_size)


def _encode(
    corpus: _Corpus, tokenizer: Tokenizer, out: Path, state: dict[str, Any]
) -> dict[str, dict[str, int]]:
    """Encodes and writes the documents that `state` lacks, and returns each split's size."""
    sizes = {split: SplitSize(**state[split]) for split in SPLITS}  # the writers add to these
    documents_done = sum(size.documents for size in sizes.values())
    if documents_done:
        say(f"Resuming after {documents_done:,} documents.")
    remaining = itertools.islice(corpus, documents_done, None)
    chunks = _chunks(remaining, COMMIT_CHARACTERS // CHUNKS_PER_COMMIT)
    threads = min(core_count(), 16)
    with (
        closing(SplitWriter(out, "train", tokenizer, sizes["train"])) as train_writer,
        closing(SplitWriter(out, "val", tokenizer, sizes["val"])) as val_writer,
        ThreadPoolExecutor(threads) as pool,
        Progress() as progress,
    ):
        writers = {"train": train_writer, "val": val_writer}
        encoded_chunks = _encode_ahead(chunks, tokenizer, pool, lookahead=2 * threads)
        for number, (chunk, encoded) in enumerate(encoded_chunks, 1):
            for (split, text), ids in zip(chunk, encoded.result(), strict=True):
                writers[split].add(ids, len(text.encode()))
            if number % CHUNKS_PER_COMMIT == 0:
                state |= {split: writer.commit() for split, writer in writers.items()}
                write_versioned(out / PROGRESS_FILE, FORMAT_VERSION, state)
            bytes_done = sum(size.bytes for size in sizes.values())
            progress.show(f"Encoding: {bytes_done / 1e6:,.0f} MB")
        names = ", ".join(source.name for source in corpus.train)
        require(sizes["train"].documents > 0, f"There is no text in {names}.")
        require(
            sizes["val"].documents > 0,
            f"There is no text for validation in {corpus.val.name if corpus.val else names}. "
            "Give more text, or another --val.",
        )
        return {split: writer.finish() for split, writer in writers.items()}


def _chunks(documents: Iterable[_Document], characters: int) -> Iterator[list[_Document]]:
    """Groups documents into lists of about this many characters."""
    chunk, size = [], 0
    for document in documents:
        chunk.append(document)
        size += len(document.text) + 100  # a short document weighs more than its text
        if size >= characters:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _encode_ahead(
    chunks: Iterable[list[_Document]], tokenizer: Tokenizer, pool: Executor, lookahead: int
) -> Iterator[tuple[list[_Document], Future[list[Integer[np.ndarray, "tokens"]]]]]:
    """Yields each chunk with its token ids, which threads work out `lookahead` chunks ahead.

    `pool.map` would read the whole corpus into memory first.
    """
    started: deque[tuple[list[_Document], Future]] = deque()
    for chunk in chunks:
        texts = [document.text for document in chunk]
        started.append((chunk, pool.submit(tokenizer.encode_many, texts)))
        if len(started) > lookahead:
            yield started.popleft()
    yield from started


def _manifest(
    corpus: _Corpus, tokenizer: Tokenizer, sizes: dict[str, dict[str, int]], request: dict[str, Any]
) -> dict[str, Any]:
    """Returns the description of the finished data, all but its fingerprint."""
    sources = [*corpus.train, corpus.val] if corpus.val else corpus.train
    warnings = [warning for source in sources for warning in source.warnings]
    if corpus.empty_documents:
        warnings.append(f"Left out {corpus.empty_documents:,} empty documents.")
    if corpus.cut_documents:
        warnings.append(
            f"No document was short enough to hold out, so validation is the last "
            f"{sizes['val']['bytes']:,} bytes of one. --separator splits plain text."
        )
    if corpus.val and _is_trained_on(corpus.val, corpus.train):
        warnings.append("--val is also a training source, so validation will flatter the model.")
    if tokenizer.vocab_size < request["vocab_size"]:
        warnings.append(
            f"The text gave a vocabulary of only {tokenizer.vocab_size:,} tokens, "
            f"not {request['vocab_size']:,}."
        )
    total = {key: sizes["train"][key] + sizes["val"][key] for key in sizes["train"]}
    text_tokens = total["tokens"] - total["documents"]  # without the BOS tokens
    return {
        "sources": [source.name for source in corpus.train],
        "synthetic": any(source.synthetic for source in sources),
        "documents": total["documents"] - corpus.cut_documents,
        "bytes": total["bytes"],
        "tokens": total["tokens"],
        "vocab_size": tokenizer.vocab_size,
        "bytes_per_token": total["bytes"] / text_tokens,
        **sizes,
        "warnings": warnings,
        "request": request,
    }


def _is_trained_on(val: Source, train: list[Source]) -> bool:
    """Tells whether `val` has the text of a training source, or shares a file with one."""
    if any(source.identity == val.identity for source in train):
        return True
    train_files = {path.resolve() for source in train for path in source.files}
    return any(path.resolve() in train_files for path in val.files)

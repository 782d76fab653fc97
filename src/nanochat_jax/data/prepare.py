"""Turns raw text into prepared data, which is what `nanochat prepare` does.

There are three steps: split the documents into training and validation text, train a tokenizer or
take a given one, and encode every document. `sources.py` supplies the documents, `splits.py`
splits them, and `store.py` writes the token ids. Progress is committed as the work goes, so the
same call again resumes.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Integer

from nanochat_jax.data import store
from nanochat_jax.data.readers import END_OF_TEXT
from nanochat_jax.data.sources import Source, is_named_set, open_source
from nanochat_jax.data.splits import Corpus, Document
from nanochat_jax.data.store import FORMAT_VERSION, MANIFEST, SPLITS, SplitSize, SplitWriter
from nanochat_jax.data.tokenizer import DIGITS, SMALLEST_BPE, Tokenizer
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
MOST_NOTES = 20  # of one source, whose every archive may have its own


def prepare(
    sources: Sequence[str | Path],
    out: Path,
    *,
    val: str | Path | None = None,
    tokenizer: str | Path = "bpe",
    vocab_size: int | None = None,
    column: str = "text",
    separator: str = END_OF_TEXT,
    dedup: bool = False,
    digits: int = DIGITS,
) -> dict[str, Any]:
    """Writes the prepared data to `out` and returns its manifest.

    `tokenizer` is "bpe" to train one, "bytes", or where to take one from: a run, prepared data
    or upstream's tokenizer.pkl. `dedup` keeps only one of several documents that are the same.
    `digits` is the most that a trained token may have.
    """
    require(digits in (1, 2, 3), f"--digits must be 1, 2 or 3, not {digits}.")
    require(digits == DIGITS or tokenizer == "bpe", "--digits is for a tokenizer that is trained.")
    require(bool(sources), "Name at least one source of text.")
    given_tokenizer = _given_tokenizer(tokenizer, vocab_size)
    for spec in [*sources, val] if val else sources:
        require(
            is_named_set(str(spec)) or not out.resolve().is_relative_to(Path(spec).resolve()),
            f"{out} lies inside the source {spec}. Choose a folder outside it for --out.",
        )
    vocab_size = given_tokenizer.vocab_size if given_tokenizer else vocab_size or DEFAULT_VOCAB_SIZE

    def opened(is_legacy: bool) -> tuple[list[Source], Source | None, dict[str, Any]]:
        """Returns the sources and the request, which is everything that decides the result."""
        source = partial(
            open_source, column=column, separator=separator, out=out, keeps_all=is_legacy
        )
        val_source = source(str(val)) if val else None
        held_out = val_source.files if val_source else ()
        train_sources = [source(str(spec), held_out=held_out) for spec in sources]
        request = {
            "sources": [source.identity for source in train_sources],
            "val": val_source.identity if val_source else None,
            "tokenizer": given_tokenizer.fingerprint if given_tokenizer else "bpe",
            "vocab_size": vocab_size,
            "column": column,
            "separator": separator,
        }
        if digits != DIGITS:
            request["digits"] = digits
        return train_sources, val_source, request if is_legacy else request | {"dedup": dedup}

    legacy_request = None if dedup else _legacy_request(out)
    is_legacy = legacy_request is not None and opened(True)[2] == legacy_request
    train_sources, val_source, request = opened(is_legacy)
    with (
        claim_folder(out, MANIFEST, PROGRESS_FILE),
        closing(Corpus(train_sources, val_source)) as corpus,
    ):
        if (out / MANIFEST).exists():
            return _finished_manifest(out, request)
        state = _resume_or_start(out, request)
        corpus.survey(dedup, mends_leaks=not is_legacy)
        if not (out / TOKENIZER_NAME).exists():
            new_tokenizer = given_tokenizer or _train_tokenizer(corpus, vocab_size, digits)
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
    if manifest["leaks"] and not manifest["leaks"]["left"]:
        lines.append("No validation document stands in the training text.")
    return "\n".join(lines + [f"Note: {warning}" for warning in manifest["warnings"]])


def _legacy_request(out: Path) -> dict[str, Any] | None:
    """Returns the request of work in `out` from a release without --dedup, which keeps its rules.

    That release read a data set's README as a document, and left leaks in its own split.
    """
    stored = [out / name for name in (MANIFEST, PROGRESS_FILE) if (out / name).exists()]
    if not stored:
        return None
    content = read_versioned(stored[0], FORMAT_VERSION, "request")
    has_begun = content.get("train") or (out / TOKENIZER_NAME).exists()
    return content["request"] if has_begun and "dedup" not in content["request"] else None


def _finished_manifest(out: Path, request: dict[str, Any]) -> dict[str, Any]:
    """Returns the manifest of finished data, if that is what was asked for and is undamaged."""
    manifest = read_versioned(out / MANIFEST, FORMAT_VERSION)
    defaults = {"dedup": False, "digits": DIGITS}
    changed = "; ".join(differences(defaults | manifest["request"], defaults | request))
    require(not changed, f"{out} holds other data ({changed}). Choose a new --out.")
    (out / PROGRESS_FILE).unlink(missing_ok=True)  # if a crash left it
    return dict.fromkeys(["duplicates", "leaks"]) | store.PreparedData.open(out).manifest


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


def _train_tokenizer(corpus: Corpus, vocab_size: int, digits: int) -> Tokenizer:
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
        return Tokenizer.train(training_texts(progress), vocab_size, digits)


def _encode(
    corpus: Corpus, tokenizer: Tokenizer, out: Path, state: dict[str, Any]
) -> dict[str, dict[str, int]]:
    """Encodes and writes the documents that `state` lacks, and returns each split's size."""
    sizes = {split: SplitSize(**state[split]) for split in SPLITS}  # the writers add to these
    remaining = iter(corpus)
    if documents_done := sum(size.documents for size in sizes.values()):
        say(f"Resuming after {documents_done:,} documents.")
        passed = sum(len(text.encode()) for _, text in itertools.islice(remaining, documents_done))
        require(
            passed == sum(size.bytes for size in sizes.values()),
            f"{out} was begun by a release that read these files otherwise. Choose a new --out.",
        )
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
        notes = [note for source in corpus.train for note in source.warnings[:MOST_NOTES]]
        require(sizes["train"].documents > 0, " ".join([f"There is no text in {names}.", *notes]))
        require(
            sizes["val"].documents > 0,
            f"There is no text for validation in {corpus.val.name if corpus.val else names}. "
            "Give more text, or another --val.",
        )
        return {split: writer.finish() for split, writer in writers.items()}


def _chunks(documents: Iterable[Document], characters: int) -> Iterator[list[Document]]:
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
    chunks: Iterable[list[Document]], tokenizer: Tokenizer, pool: Executor, lookahead: int
) -> Iterator[tuple[list[Document], Future[list[Integer[np.ndarray, "tokens"]]]]]:
    """Yields each chunk with its token ids, which threads work out `lookahead` chunks ahead.

    `pool.map` would read the whole corpus into memory first.
    """
    started: deque[tuple[list[Document], Future]] = deque()
    for chunk in chunks:
        texts = [document.text for document in chunk]
        started.append((chunk, pool.submit(tokenizer.encode_many, texts)))
        if len(started) > lookahead:
            yield started.popleft()
    yield from started


def _manifest(
    corpus: Corpus, tokenizer: Tokenizer, sizes: dict[str, dict[str, int]], request: dict[str, Any]
) -> dict[str, Any]:
    """Returns the description of the finished data, all but its fingerprint."""
    sources = [*corpus.train, corpus.val] if corpus.val else corpus.train
    warnings = []
    for source in sources:
        warnings += _first_and_last(source.warnings)
    warnings += corpus.notes()
    if corpus.cut_documents:
        warnings.append(
            f"No document was short enough to hold out, so validation is the last "
            f"{sizes['val']['bytes']:,} bytes of one. --separator splits plain text."
        )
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
        "duplicates": corpus.duplicates,
        "leaks": {"found": corpus.leaks_found, "left": corpus.leaks_left},
        **sizes,
        "warnings": warnings,
        "request": request,
    }


def _first_and_last(notes: list[str]) -> list[str]:
    """The first of a source's notes are on its files, and the last is on its faulty records."""
    if len(notes) <= MOST_NOTES:
        return notes
    more = len(notes) - MOST_NOTES
    return [*notes[: MOST_NOTES - 1], f"{more:,} more notes of this kind aren't shown.", notes[-1]]

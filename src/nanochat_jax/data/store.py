"""Prepared data on disk: for each split, a flat file of token ids and one of document offsets."""

import hashlib
import itertools
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Integer

from nanochat_jax.data.packing import Documents
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import UserError
from nanochat_jax.files.storage import cache_folder, read_versioned
from nanochat_jax.runtime.console import Progress

FORMAT_VERSION = 1
MANIFEST = "data.json"
SPLITS = ("train", "val")
OFFSET_TYPE = np.dtype("<i8")
ALWAYS_VERIFIED_BYTES = 2**28
BLOCK = 2**20
_verified: set[bytes] = set()  # a sweep opens its data once for each variant


def token_type(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")


@dataclass
class SplitSize:
    documents: int = 0
    bytes: int = 0
    tokens: int = 0  # with one bos for each document


@dataclass(frozen=True)
class PreparedData:
    manifest: dict[str, Any]
    tokenizer: Tokenizer
    train: Documents
    val: Documents

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / MANIFEST).is_file():
            raise UserError(
                f"{folder} holds no finished prepared data. "
                f"Make it with: nanochat prepare SOURCE --out {folder}"
            )
        manifest = read_versioned(folder / MANIFEST, FORMAT_VERSION, "fingerprint", *SPLITS)
        tokenizer = Tokenizer.load(folder)
        train, val = (
            Documents(
                _map(folder / f"{split}.tokens", token_type(tokenizer), manifest[split]["tokens"]),
                _map(folder / f"{split}.offsets", OFFSET_TYPE, manifest[split]["documents"]),
            )
            for split in SPLITS
        )
        data = cls(manifest, tokenizer, train, val)
        _verify(folder, data)
        return data

    def val_texts(self) -> list[str]:
        spans = itertools.pairwise(self.val.offsets.tolist())
        return [self.tokenizer.decode(self.val.tokens[a + 1 : b].tolist()) for a, b in spans]


def _verify(folder: Path, data: PreparedData) -> None:
    """Large data is read through only once on a machine, while its files keep their times."""
    files = [folder / f"{split}.{kind}" for split in SPLITS for kind in ("tokens", "offsets")]
    facts = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    named = repr([facts, data.tokenizer.fingerprint, data.manifest["fingerprint"]]).encode()
    passed = cache_folder() / "verified" / hashlib.sha256(named).hexdigest()
    is_large = data.train.tokens.nbytes > ALWAYS_VERIFIED_BYTES
    if named in _verified or (is_large and passed.exists()):
        return
    cure = "Restore it from a copy, or prepare the data again in a new folder."
    if fingerprint(folder, data.tokenizer) != data.manifest["fingerprint"]:
        raise UserError(f"The tokens or the tokenizer in {folder} are damaged. {cure}")
    for split, documents in zip(SPLITS, (data.train, data.val), strict=True):
        if not _are_starts(documents, data.tokenizer.control.bos):
            raise UserError(f"{folder / split}.offsets is damaged. {cure}")
    _verified.add(named)
    if is_large:
        with suppress(OSError):
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()


def _are_starts(documents: Documents, bos: int) -> bool:
    """There is one offset for each bos, so these are the only ones that can pass."""
    for first in range(0, len(documents), BLOCK):
        offsets = documents.offsets[first : first + BLOCK + 1]
        is_inside = offsets.min() >= 0 and offsets.max() < len(documents.tokens)
        if not is_inside or (np.diff(offsets) <= 0).any():
            return False
        if (documents.tokens[offsets] != bos).any():
            return False
    return True


def _map(path: Path, dtype: np.dtype, count: int) -> Integer[np.ndarray, "count+1"]:
    if not path.is_file() or path.stat().st_size != (count + 1) * dtype.itemsize:
        raise UserError(f"{path} is missing or cut short. Prepare the data again in a new folder.")
    return np.asarray(np.memmap(path, dtype, mode="r"))


class SplitWriter:
    """Appends documents to a split, after cutting it back to a size that was once committed."""

    def __init__(self, folder: Path, split: str, tokenizer: Tokenizer, size: SplitSize) -> None:
        self.size = size
        self._type = token_type(tokenizer)
        self._bos = np.array(tokenizer.control.bos, self._type).tobytes()
        self._tokens = (folder / f"{split}.tokens").open("ab")
        self._offsets = (folder / f"{split}.offsets").open("ab")
        for file, kept in (
            (self._tokens, size.tokens * self._type.itemsize),
            (self._offsets, size.documents * OFFSET_TYPE.itemsize),
        ):
            if file.tell() < kept:
                raise UserError(f"{file.name} is cut short. Prepare the data in a new folder.")
            file.truncate(kept)

    def add(self, ids: Integer[np.ndarray, "tokens"], text_bytes: int) -> None:
        self._start_document()
        self._tokens.write(ids.astype(self._type).tobytes())
        self.size.documents += 1
        self.size.bytes += text_bytes
        self.size.tokens += 1 + len(ids)

    def commit(self) -> dict[str, int]:
        for file in (self._tokens, self._offsets):
            file.flush()
            os.fsync(file.fileno())
        return asdict(self.size)

    def finish(self) -> dict[str, int]:
        self._start_document()  # the bos and the offset that close the last one
        return self.commit()

    def close(self) -> None:
        self._tokens.close()
        self._offsets.close()

    def _start_document(self) -> None:
        self._offsets.write(self.size.tokens.to_bytes(OFFSET_TYPE.itemsize, "little"))
        self._tokens.write(self._bos)


def fingerprint(folder: Path, tokenizer: Tokenizer) -> str:
    digest = hashlib.sha256(tokenizer.fingerprint.encode())
    for split in SPLITS:
        own, path = hashlib.sha256(), folder / f"{split}.tokens"
        with path.open("rb") as file, Progress() as progress:
            while block := file.read(BLOCK):
                own.update(block)
                progress.show(f"Checking {path}: {file.tell() / 1e6:,.0f} MB")
        digest.update(own.digest())
    return digest.hexdigest()[:16]

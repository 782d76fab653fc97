"""Prepared data on disk: how it is opened, checked for damage and written.

A folder holds the manifest data.json, tokenizer.json, and two flat files for each split.
SPLIT.tokens has the token ids of all documents end to end, and SPLIT.offsets says where each
document's BOS token is. Both are memory-mapped, so the data may be larger than memory.
"""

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
ALWAYS_VERIFIED_BYTES = 2**28  # data up to this size is checked each time that it is opened
BLOCK = 2**20  # bytes or offsets that are checked at a time
_verified: set[bytes] = set()  # a sweep opens its data once for each variant


@dataclass(frozen=True)
class PreparedData:
    """A folder that `prepare` has finished."""

    manifest: dict[str, Any]
    tokenizer: Tokenizer
    train: Documents
    val: Documents

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Maps the files into memory, and checks that they are undamaged."""
        if not (folder / MANIFEST).is_file():
            raise UserError(
                f"{folder} holds no finished prepared data. "
                f"Make it with: nanochat prepare SOURCE --out {folder}"
            )
        manifest = read_versioned(folder / MANIFEST, FORMAT_VERSION, "fingerprint", *SPLITS)
        tokenizer = Tokenizer.load(folder)
        train = _map_split(folder, "train", manifest["train"], tokenizer)
        val = _map_split(folder, "val", manifest["val"], tokenizer)
        data = cls(manifest, tokenizer, train, val)
        _verify(folder, data)
        return data

    def val_texts(self) -> list[str]:
        """Returns the validation documents as text."""
        return [
            self.tokenizer.decode(self.val.tokens[bos + 1 : end].tolist())
            for bos, end in itertools.pairwise(self.val.offsets.tolist())
        ]


def _map_split(folder: Path, split: str, size: dict[str, int], tokenizer: Tokenizer) -> Documents:
    return Documents(
        tokens=_map_file(folder / f"{split}.tokens", token_type(tokenizer), size["tokens"]),
        offsets=_map_file(folder / f"{split}.offsets", OFFSET_TYPE, size["documents"]),
    )


def _map_file(path: Path, dtype: np.dtype, count: int) -> Integer[np.ndarray, "count+1"]:
    if not path.is_file() or path.stat().st_size != (count + 1) * dtype.itemsize:
        raise UserError(f"{path} is missing or cut short. Prepare the data again in a new folder.")
    return np.asarray(np.memmap(path, dtype, mode="r"))


def _verify(folder: Path, data: PreparedData) -> None:
    """Checks the tokens against the manifest's fingerprint, and the offsets against the tokens.

    Large data is read through only once on a machine, while its files keep their times.
    """
    files = [folder / f"{split}.{kind}" for split in SPLITS for kind in ("tokens", "offsets")]
    stats = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    identity = repr([stats, data.tokenizer.fingerprint, data.manifest["fingerprint"]]).encode()
    marker = cache_folder() / "verified" / hashlib.sha256(identity).hexdigest()
    is_large = data.train.tokens.nbytes > ALWAYS_VERIFIED_BYTES
    if identity in _verified or (is_large and marker.exists()):
        return
    cure = "Restore it from a copy, or prepare the data again in a new folder."
    if fingerprint(folder, data.tokenizer) != data.manifest["fingerprint"]:
        raise UserError(f"The tokens or the tokenizer in {folder} are damaged. {cure}")
    for split, documents in zip(SPLITS, (data.train, data.val), strict=True):
        if not _offsets_are_right(documents, data.tokenizer.bos):
            raise UserError(f"{folder / split}.offsets is damaged. {cure}")
    _verified.add(identity)
    if is_large:
        with suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def _offsets_are_right(documents: Documents, bos: int) -> bool:
    """Tells whether the offsets rise, and each points at a BOS token.

    There are as many offsets as BOS tokens, so only the right ones can pass.
    """
    for first in range(0, len(documents), BLOCK):
        offsets = documents.offsets[first : first + BLOCK + 1]
        is_inside = offsets.min() >= 0 and offsets.max() < len(documents.tokens)
        if not is_inside or (np.diff(offsets) <= 0).any():
            return False
        if (documents.tokens[offsets] != bos).any():
            return False
    return True


@dataclass
class SplitSize:
    documents: int = 0
    bytes: int = 0
    tokens: int = 0  # with one BOS token for each document


class SplitWriter:
    """Appends documents to a split, after cutting it back to a size that was once committed."""

    def __init__(self, folder: Path, split: str, tokenizer: Tokenizer, size: SplitSize) -> None:
        self.size = size
        self._type = token_type(tokenizer)
        self._bos = np.array(tokenizer.bos, self._type).tobytes()
        self._tokens = (folder / f"{split}.tokens").open("ab")
        self._offsets = (folder / f"{split}.offsets").open("ab")
        for file, committed_bytes in (
            (self._tokens, size.tokens * self._type.itemsize),
            (self._offsets, size.documents * OFFSET_TYPE.itemsize),
        ):
            if file.tell() < committed_bytes:
                raise UserError(f"{file.name} is cut short. Prepare the data in a new folder.")
            file.truncate(committed_bytes)

    def add(self, ids: Integer[np.ndarray, "tokens"], text_bytes: int) -> None:
        """Appends a document's ids, after a BOS token."""
        self._start_document()
        self._tokens.write(ids.astype(self._type).tobytes())
        self.size.documents += 1
        self.size.bytes += text_bytes
        self.size.tokens += 1 + len(ids)

    def commit(self) -> dict[str, int]:
        """Makes sure that all that was added is on the disk, and returns the size."""
        for file in (self._tokens, self._offsets):
            file.flush()
            os.fsync(file.fileno())
        return asdict(self.size)

    def finish(self) -> dict[str, int]:
        """Ends the split, and returns its size."""
        self._start_document()  # the BOS token and the offset that close the last one
        return self.commit()

    def close(self) -> None:
        self._tokens.close()
        self._offsets.close()

    def _start_document(self) -> None:
        self._offsets.write(self.size.tokens.to_bytes(OFFSET_TYPE.itemsize, "little"))
        self._tokens.write(self._bos)


def fingerprint(folder: Path, tokenizer: Tokenizer) -> str:
    """Hashes the tokenizer and all the tokens. A run records this to know its data again."""
    digest = hashlib.sha256(tokenizer.fingerprint.encode())
    for split in SPLITS:
        path = folder / f"{split}.tokens"
        split_digest = hashlib.sha256()
        with path.open("rb") as file, Progress() as progress:
            while block := file.read(BLOCK):
                split_digest.update(block)
                progress.show(f"Checking {path}: {file.tell() / 1e6:,.0f} MB")
        digest.update(split_digest.digest())
    return digest.hexdigest()[:16]


def token_type(tokenizer: Tokenizer) -> np.dtype:
    """Returns the smallest unsigned type that holds every id, little-endian."""
    return np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")

"""A data mixture: several sets of prepared data as one, each with its share of the training rows.

Pretraining always reads a `Mixture`, which often has just one part. `MixedRows` gives its batches.
It draws nothing at random to choose a set, so a batch stays a function of (seed, step).
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from nanochat_jax.data import listing
from nanochat_jax.data.packing import Batch, Rows
from nanochat_jax.data.store import PreparedData
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import UserError, require


class Part(NamedTuple):
    """One set of a mixture."""

    folder: Path
    data: PreparedData
    share: Fraction  # of the training rows. The shares add up to exactly 1

    @property
    def fingerprint(self) -> str:
        return self.data.manifest["fingerprint"]


@dataclass(frozen=True)
class Mixture:
    """Sets of prepared data that have the same tokenizer."""

    parts: list[Part]

    @classmethod
    def open(cls, sets: Sequence[str | Path]) -> Self:
        """Opens sets that are given as DIR or DIR=WEIGHT. One of weight 0 is only validated on."""
        require(bool(sets), "Name a folder of prepared data with --data.")
        weighted = [split_weight(str(spec)) for spec in sets]
        total = sum(weight for _, weight in weighted)
        require(total > 0, "Every set of the mixture has weight 0. Give one of them more.")
        parts = [
            Part(Path(folder), PreparedData.open(Path(folder)), weight / total)
            for folder, weight in weighted
        ]
        first = parts[0]
        fingerprints = set()
        for part in parts:
            require(
                part.data.tokenizer.fingerprint == first.data.tokenizer.fingerprint,
                f"{part.folder} and {first.folder} have different tokenizers, so they can't "
                f"be mixed. Prepare the first again with --tokenizer {first.folder}.",
            )
            require(
                part.fingerprint not in fingerprints,
                f"The data in {part.folder} is in the mixture twice. Name it once, with a weight.",
            )
            fingerprints.add(part.fingerprint)
        return cls(parts)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.parts[0].data.tokenizer

    @property
    def is_synthetic(self) -> bool:
        """Whether any of the text that is trained on is synthetic."""
        return any(part.data.manifest["synthetic"] for part in self.parts if part.share)

    @property
    def fingerprint(self) -> str:
        """A hash of the data and the shares, whatever the order and the places of the folders."""
        if len(self.parts) == 1:
            return self.parts[0].fingerprint
        text = " ".join(sorted(f"{part.fingerprint}={part.share}" for part in self.parts))
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @property
    def val_bytes(self) -> int:
        """The size of the validation text, which tells two apart whatever their tokenizers."""
        return sum(part.data.manifest["val"]["bytes"] for part in self.parts)

    @property
    def names(self) -> list[str]:
        """The folders' names, or their paths where two names are the same."""
        names = [part.folder.resolve().name for part in self.parts]
        if len(set(names)) == len(names):
            return names
        return [str(part.folder) for part in self.parts]

    def passes(self, tokens: int) -> float:
        """Returns how many epochs training on this many tokens makes of the most repeated set."""
        return max(
            float(tokens * part.share / part.data.manifest["train"]["tokens"])
            for part in self.parts
        )

    def describe(self) -> dict[str, Any]:
        """Returns what a run records of its data: the sources and sizes of each set."""
        if len(self.parts) == 1:
            return _sources_and_sizes(self.parts[0])
        sets = {}
        for name, part in zip(self.names, self.parts, strict=True):
            sets[name] = _sources_and_sizes(part) | {"share": float(part.share)}
        return {"sets": sets}


@dataclass(frozen=True)
class Position:
    """Where a run begins to read, if a parent has read before it."""

    rows: int = 0  # of this same mixture
    tokens: dict[str, int] = field(default_factory=dict)  # of each set before those, by fingerprint


class MixedRows:
    """The training rows of a mixture. Any stretch of them has nearly the exact shares."""

    def __init__(
        self, mixture: Mixture, context: int, seed: int, start: Position | None = None
    ) -> None:
        start = start or Position()
        parts = [part for part in mixture.parts if part.share]
        parts.sort(key=lambda part: part.fingerprint)  # the order of --data doesn't matter
        self._sets = [Rows(part.data.train, context, seed) for part in parts]
        self._shares = [part.share for part in parts]
        self._first_row = start.rows
        self._skipped = [start.tokens.get(part.fingerprint, 0) // context for part in parts]

    def between(self, first: int, end: int) -> Batch:
        """Returns the rows from number `first` up to `end`, with those of each set together."""
        firsts, ends = self._rows_from_each_set(first), self._rows_from_each_set(end)
        batches = [
            rows.between(set_first, set_end)
            for rows, set_first, set_end in zip(self._sets, firsts, ends, strict=True)
        ]
        return Batch(
            inputs=np.concatenate([batch.inputs for batch in batches]),
            targets=np.concatenate([batch.targets for batch in batches]),
        )

    def epochs(self, rows: int) -> float:
        """Returns how many passes the first `rows` rows make over the most repeated set."""
        counts = self._rows_from_each_set(rows)
        return max(
            set_rows.epochs(count)
            for set_rows, count in zip(self._sets, counts, strict=True)
            if count
        )

    def _rows_from_each_set(self, rows: int) -> list[int]:
        """Returns how far each set has been read after the first `rows` rows.

        Each set takes its share, rounded, of the rows that the sets before it left. So the counts
        add up to `rows`, and none ever falls as `rows` grows.
        """
        counts = []
        rows_left, share_left = self._first_row + rows, Fraction(1)
        for share, skipped in zip(self._shares, self._skipped, strict=True):
            count = math.floor(rows_left * share / share_left + Fraction(1, 2))
            counts.append(skipped + count)
            rows_left -= count
            share_left -= share
        return counts


def split_weight(spec: str) -> tuple[str, Fraction]:
    """Splits NAME=WEIGHT in two. A name alone, or one that names files, has the weight 1."""
    name, _, weight = spec.rpartition("=")
    if not name or listing.exists(spec):
        return spec, Fraction(1)
    try:
        if 0 <= float(weight) < math.inf:
            return name, Fraction(str(float(weight)))  # by way of text, so that 0.1 is 1/10
    except ValueError:
        pass
    raise UserError(f"The weight in {spec} must be a number, 0 or more, as in {name}=0.25.")


def _sources_and_sizes(part: Part) -> dict[str, Any]:
    return {key: part.data.manifest[key] for key in ("sources", "train", "val")}

"""Several sets of prepared data as one, each with its share of the training rows."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from nanochat_jax.data.packing import Batch, Rows
from nanochat_jax.data.store import PreparedData
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import UserError, require


class Part(NamedTuple):
    folder: Path
    data: PreparedData
    share: Fraction

    @property
    def fingerprint(self) -> str:
        return self.data.manifest["fingerprint"]


@dataclass(frozen=True)
class Mixture:
    parts: list[Part]

    @classmethod
    def open(cls, sets: Sequence[str | Path]) -> Self:
        """Each set is DIR, or DIR=WEIGHT. One of weight 0 is only validated on."""
        require(bool(sets), "Name a folder of prepared data with --data.")
        weighted = [split_weight(str(text)) for text in sets]
        total = sum(weight for _, weight in weighted)
        require(total > 0, "Every set of the mixture has weight 0. Give one of them more.")
        parts = [Part(Path(n), PreparedData.open(Path(n)), w / total) for n, w in weighted]
        for place, part in enumerate(parts):
            require(
                part.data.tokenizer.fingerprint == parts[0].data.tokenizer.fingerprint,
                f"{part.folder} and {parts[0].folder} have different tokenizers, so they can't "
                f"be mixed. Prepare the first again with --tokenizer {parts[0].folder}.",
            )
            require(
                all(part.fingerprint != other.fingerprint for other in parts[:place]),
                f"The data in {part.folder} is in the mixture twice. Name it once, with a weight.",
            )
        return cls(parts)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.parts[0].data.tokenizer

    @property
    def is_synthetic(self) -> bool:
        return any(part.data.manifest["synthetic"] for part in self.parts if part.share)

    @property
    def fingerprint(self) -> str:
        if len(self.parts) == 1:
            return self.parts[0].fingerprint
        text = " ".join(sorted(f"{part.fingerprint}={part.share}" for part in self.parts))
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @property
    def val_bytes(self) -> int:
        """Tells validation texts apart, whatever the tokenizer."""
        return sum(part.data.manifest["val"]["bytes"] for part in self.parts)

    @property
    def names(self) -> list[str]:
        """The folders' names, or their paths where two names are the same."""
        names = [part.folder.resolve().name for part in self.parts]
        return names if len(set(names)) == len(names) else [str(p.folder) for p in self.parts]

    def passes(self, tokens: int) -> float:
        """How often training on this many tokens goes over the set that it repeats the most."""
        return max(float(tokens * p.share / p.data.manifest["train"]["tokens"]) for p in self.parts)

    def describe(self) -> dict[str, Any]:
        sets = [{k: p.data.manifest[k] for k in ("sources", "train", "val")} for p in self.parts]
        if len(sets) == 1:
            return sets[0]
        shares = ({"share": float(part.share)} for part in self.parts)
        return {"sets": {n: a | b for n, a, b in zip(self.names, sets, shares, strict=True)}}


class MixedRows:
    """Takes the sets' rows in turn, so that any stretch of rows has nearly the exact shares."""

    def __init__(self, mixture: Mixture, context: int, seed: int) -> None:
        used = sorted((p for p in mixture.parts if p.share), key=lambda part: part.fingerprint)
        self._rows = [Rows(part.data.train, context, seed) for part in used]
        # Each set's share of the rows that the sets before it left.
        self._shares = [p.share / sum(q.share for q in used[i:]) for i, p in enumerate(used)]

    def between(self, first: int, end: int) -> Batch:
        starts, ends = self._taken(first), self._taken(end)
        parts = [s.between(*span) for s, *span in zip(self._rows, starts, ends, strict=True)]
        return Batch(*map(np.concatenate, zip(*parts, strict=True)))

    def epochs(self, rows: int) -> float:
        """The passes over the set that is repeated the most."""
        return max(s.epochs(n) for s, n in zip(self._rows, self._taken(rows), strict=True) if n)

    def _taken(self, rows: int) -> list[int]:
        """How many of the first `rows` rows come from each set."""
        counts: list[int] = []
        for share in self._shares:
            counts.append(math.floor((rows - sum(counts)) * share + Fraction(1, 2)))
        return counts


def split_weight(text: str) -> tuple[str, Fraction]:
    """Reads NAME=WEIGHT, or a name alone."""
    folder, _, weight = text.rpartition("=")
    if not folder or Path(text).exists():
        return text, Fraction(1)
    try:
        if 0 <= float(weight) < math.inf:
            return folder, Fraction(str(float(weight)))
    except ValueError:
        pass
    raise UserError(f"The weight in {text} must be a number, 0 or more, as in {folder}=0.25.")

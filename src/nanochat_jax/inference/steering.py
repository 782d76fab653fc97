"""What a request changes about the logits: penalties, a logit bias, and constrained decoding.

All of it depends on the tokens so far, so it is worked out on the host, for `sampling.adjust`.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from jaxtyping import Float, UInt8

from nanochat_jax.config import Sampling

Bits = UInt8[np.ndarray, "vocab/8"]


@dataclass(frozen=True)
class Constraints:
    """What an API's client may add to the settings of sampling."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    matcher: Any = None  # of a grammar, at its start (see `grammar.py`)


class Steering:
    """The state of one request."""

    def __init__(self, sampling: Sampling, constraints: Constraints) -> None:
        self._sampling, self._logit_bias = sampling, constraints.logit_bias
        self._matcher = constraints.matcher and constraints.matcher.deep_copy()
        self._counts: Counter[int] = Counter()  # of the tokens sampled

    @classmethod
    def if_needed(cls, sampling: Sampling, constraints: Constraints | None) -> Self | None:
        constraints = constraints or Constraints()
        has_penalty = (
            sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.repetition_penalty != 1
        )
        is_needed = has_penalty or constraints.logit_bias or constraints.matcher
        return cls(sampling, constraints) if is_needed else None

    @property
    def has_given_up(self) -> bool:
        """Whether the grammar has got too large to follow. It then allows only an end token."""
        return bool(self._matcher and self._matcher.is_error())

    def add(self, token: int) -> None:
        self._counts[token] += 1
        if self._matcher:
            self._matcher.consume_token(token)

    def fill(
        self, ids: list[int], bias: Float[np.ndarray, "vocab"], repeated: Bits, banned: Bits
    ) -> None:
        """Writes this request's row of `sampling.Adjustments`, for the token after `ids`."""
        sampling = self._sampling
        if self._logit_bias:
            bias[list(self._logit_bias)] = list(self._logit_bias.values())
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = np.array(list(self._counts.values()))
            penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
            bias[list(self._counts)] -= penalties
        if sampling.repetition_penalty != 1:
            is_repeated = np.zeros(len(bias), bool)
            is_repeated[ids] = True
            repeated[:] = np.packbits(is_repeated, bitorder="little")
        if self._matcher:
            banned[:] = ~np.frombuffer(self._matcher.compute_bitmask(), np.uint8, len(banned))

"""The settings of generation: how tokens are sampled, and how the engine uses the device."""

import math
import random
from dataclasses import dataclass, replace
from typing import Literal, Self

from nanochat_jax.config.limits import require_within_limits
from nanochat_jax.errors import require, require_at_least

Quantize = Literal["int8"]

MOST_LOGPROBS = 20
SCRATCH_PAGE = 0  # the page of the KV cache that padding writes to. No request ever holds it


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens, and how many."""

    temperature: float = 0.6
    """Higher values make the text more varied. 0 always takes the likeliest token (greedy)."""
    top_k: int = 50
    """Top-k sampling: choose among this many of the likeliest tokens. 0: among all."""
    top_p: float = 1.0
    """Nucleus sampling: of those, keep the fewest that hold this share of their probability."""
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token that has been generated before."""
    frequency_penalty: float = 0.0
    """Subtracted from a token's logit once for each time that it has been generated."""
    max_tokens: int = 512
    """The most tokens to generate. Generation goes on past the context."""
    stop: tuple[str, ...] = ()
    """Stop strings. The text ends just before the first of them."""
    seed: int | None = None
    """The same seed gives the same text. None: a new one each time."""
    logprobs: int | None = None
    """Report each token's log-probability, and those of this many of the likeliest tokens."""
    min_p: float = 0.0
    """Min-p sampling: leave out tokens with less than this share of the likeliest's probability."""
    repetition_penalty: float = 1.0
    """Makes each token of the prompt and of the text so far less likely, if above 1.
    It divides a positive logit, and multiplies a negative one."""

    def __post_init__(self) -> None:
        require(0 <= self.temperature < math.inf, "temperature must be 0 or more.")
        require(0 <= self.top_k < 2**31, f"top_k must be from 0 to {2**31 - 1:,}.")
        require(0 <= self.top_p <= 1, "top_p must be from 0 to 1.")
        require(0 <= self.min_p <= 1, "min_p must be from 0 to 1.")
        require(
            0.01 <= self.repetition_penalty <= 100, "repetition_penalty must be from 0.01 to 100."
        )
        for name in ("presence_penalty", "frequency_penalty"):
            require(-2 <= getattr(self, name) <= 2, f"{name} must be from -2 to 2.")
        require(1 <= self.max_tokens < 2**30, f"max_tokens must be from 1 to {2**30 - 1:,}.")
        require(isinstance(self.stop, tuple), 'stop must be a tuple, such as ("The end",).')
        require(all(self.stop), "A stop string can't be empty. Remove it.")
        require(
            0 <= (self.logprobs or 0) <= MOST_LOGPROBS,
            f"logprobs must be from 0 to {MOST_LOGPROBS}.",
        )

    def draw_seed(self) -> int:
        """Returns the seed as 32 bits, or a fresh random one if none was given."""
        if self.seed is None:
            return random.SystemRandom().getrandbits(32)
        return self.seed % 2**32

    def for_sample(self, index: int) -> Self:
        """Returns the settings for one of several samples, which must be independent.

        Adding the index to the seed would make the samples of seed 1 repeat those of seed 0.
        """
        if self.seed is None or index == 0:
            return self
        return replace(self, seed=random.Random(f"{self.seed} {index}").getrandbits(32))


@dataclass(frozen=True)
class EngineConfig:
    """How generation uses the device. None of it changes the text, beyond rounding."""

    rows: int = 32
    """The most requests that are decoded together (continuous batching)."""
    pages: int | None = None
    """Pages in the KV cache. None: enough for every row, if they fit.
    The limit is 2 GiB of a CPU's memory, or half of what an accelerator has free."""
    page_size: int = 16
    """Tokens in a page of the KV cache."""
    chunk: int | None = None
    """Chunked prefill: a prompt is read in chunks of this many tokens.
    None: a step reads up to 4 chunks of 32 on a CPU, or else 8 of 128."""
    share_prefixes: bool = True
    """Prefix caching: a request reuses the KV cache of any that began with the same tokens."""
    decoding: Literal["auto", "xla", "paged"] = "auto"
    """The kernel that reads the KV cache. paged is an accelerator's paged attention kernel.
    auto: paged on a GPU or a TPU if it passes its self-test, or else xla."""

    def __post_init__(self) -> None:
        require_at_least(1, "", self, "rows", "pages", "page_size", "chunk")
        require_within_limits("", self, "rows", "pages", "page_size")

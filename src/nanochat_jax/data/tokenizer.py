"""Text to token ids and back, by BPE or as plain bytes. Text never becomes a control token."""

import base64
import codecs
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int, Integer

from nanochat_jax.errors import UserError
from nanochat_jax.files.storage import TOKENIZER_NAME, read_versioned, write_versioned
from nanochat_jax.files.text import is_unicode

FORMAT_VERSION = 1

# nanochat's: GPT-4's pattern, with digits in groups of at most two.
SPLIT_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
# rustbpe and tiktoken overflow their regex stack on about a million spaces in a row, and
# tiktoken takes 50 bytes for each letter of a word. So such runs are cut into blocks.
RUN_BLOCK = 2**16
FEW_CHARACTERS = 8
TRAINING_PIECE = 10_000
JOINT = "\ufdd0"  # a noncharacter, which stands between texts that are encoded in one call


class Control(NamedTuple):
    """The ids of the control tokens, which follow the ordinary ones in this order."""

    bos: int
    user_start: int
    user_end: int
    assistant_start: int
    assistant_end: int
    python_start: int
    python_end: int
    output_start: int
    output_end: int


CONTROL_COUNT = len(Control._fields)
SMALLEST_BPE = 256 + CONTROL_COUNT


class Tokenizer:
    def __init__(self, tokens: Sequence[bytes], pattern: str | None) -> None:
        """`tokens` in the order of their ids. Without a `pattern`, each byte is its own id."""
        self.tokens, self.pattern = list(tokens), pattern
        self.vocab_size = len(tokens) + CONTROL_COUNT
        self.control = Control(*range(len(tokens), self.vocab_size))
        self._spellings = self.tokens + [f"<|{name}|>".encode() for name in Control._fields]

    @classmethod
    def for_bytes(cls) -> Self:
        """Exactly 256 ids: UTF-8 never uses 0xF7 to 0xFF, so the control tokens take those."""
        return cls([bytes([value]) for value in range(256 - CONTROL_COUNT)], None)

    @classmethod
    def checked(cls, tokens: list[bytes], pattern: str | None) -> Self:
        """From another program's files. One that can't encode every text is a ValueError."""
        if tokens == cls.for_bytes().tokens:
            return cls.for_bytes()
        if not pattern or not {bytes([value]) for value in range(256)} <= set(tokens):
            raise ValueError("some bytes have no token" if pattern else "it has no split pattern")
        tokenizer = cls(tokens, pattern)
        tokenizer.encode("a")  # compiles the pattern
        return tokenizer

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """Learns BPE merges. A small text may yield fewer tokens than asked for."""
        import rustbpe

        pieces = (
            text[start : start + TRAINING_PIECE]
            for text in texts
            for start in range(0, len(text), TRAINING_PIECE)
        )
        trainer = rustbpe.Tokenizer()
        trainer.train_from_iterator(pieces, vocab_size - CONTROL_COUNT, pattern=SPLIT_PATTERN)
        ranked = sorted(trainer.get_mergeable_ranks(), key=lambda pair: pair[1])
        # Two merges can spell the same bytes, and the encoder can use only the first.
        return cls(list(dict.fromkeys(bytes(token) for token, _ in ranked)), SPLIT_PATTERN)

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / TOKENIZER_NAME
        if not path.is_file():
            raise UserError(
                f"{folder} has no {TOKENIZER_NAME}. Name a run or a folder of prepared data."
            )
        stored = read_versioned(path, FORMAT_VERSION, "tokens", "pattern")
        try:
            tokens = [base64.b64decode(token, validate=True) for token in stored["tokens"]]
        except (ValueError, TypeError):
            raise UserError(f"{path} is damaged. Restore it from a copy.") from None
        return cls(tokens, stored["pattern"])

    def save(self, folder: Path) -> None:
        tokens = [base64.b64encode(token).decode() for token in self.tokens]
        content = {"pattern": self.pattern, "control": self.control._asdict(), "tokens": tokens}
        write_versioned(folder / TOKENIZER_NAME, FORMAT_VERSION, content)

    def encode(self, text: str) -> list[int]:
        if not is_unicode(text):
            raise UserError("The text isn't valid Unicode. Pass it as UTF-8.")
        return self.encode_array(text).tolist()

    def encode_array(self, text: str) -> Integer[np.ndarray, "tokens"]:
        if self.pattern is None:
            return np.frombuffer(text.encode(), np.uint8)
        encode = functools.partial(self._bpe.encode_to_numpy, disallowed_special=())
        return np.concatenate([encode(piece) for piece in _cut_endless_runs(text)])

    def encode_many(self, texts: Sequence[str]) -> list[Integer[np.ndarray, "tokens"]]:
        """In one call where it can, during which other threads run."""
        if self.pattern is None or any(JOINT in t or len(t) > RUN_BLOCK for t in texts):
            return [self.encode_array(text) for text in texts]
        ids = self._bpe.encode_to_numpy(JOINT.join(["", *texts]), allowed_special={JOINT})
        joints = [*np.flatnonzero(ids == self.vocab_size).tolist(), len(ids)]
        return [ids[start + 1 : end] for start, end in itertools.pairwise(joints)]

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.spelling, ids)).decode(errors="replace")

    def spelling(self, token: int) -> bytes:
        return self._spellings[token]

    @functools.cached_property
    def byte_lengths(self) -> Int[np.ndarray, "vocab"]:
        """How many bytes of text each id stands for: 0 for a control token."""
        return np.array([len(token) for token in self.tokens] + [0] * CONTROL_COUNT)

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr((self.pattern, self.tokens)).encode()).hexdigest()[:16]

    @functools.cached_property
    def _bpe(self) -> Any:
        import tiktoken

        ranks = {token: rank for rank, token in enumerate(self.tokens)}
        return tiktoken.Encoding(
            "nanochat",
            pat_str=str(self.pattern),
            mergeable_ranks=ranks,
            special_tokens={JOINT: self.vocab_size},
        )


class StreamDecoder:
    """Decodes one token at a time, and holds back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        return self._utf8.decode(self._tokenizer.spelling(token))

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)


def _cut_endless_runs(text: str) -> Iterator[str]:
    cuts = [
        end
        for end in range(RUN_BLOCK, len(text), RUN_BLOCK)
        if _is_one_run(text[end - RUN_BLOCK : end])
    ]
    return (text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)]))


def _is_one_run(block: str) -> bool:
    is_repetitive = all(len(set(part)) <= FEW_CHARACTERS for part in (block[:256], block))
    return is_repetitive or block.isspace() or block.isalpha()

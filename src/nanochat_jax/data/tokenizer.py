"""The tokenizer: text to token ids and back, by byte-level BPE or as plain bytes.

As in nanochat, rustbpe trains the BPE (byte pair encoding) and tiktoken encodes with it. The
vocabulary ends with nine special tokens, here called control tokens: the BOS (beginning of
sequence) token, and those of the chat format. Text never becomes one, even if it spells its name.

An imported model's tokenizer has the same interface, but for `control` (`imported_tokenizer.py`).
"""

import base64
import codecs
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int, Integer

from nanochat_jax.errors import UserError
from nanochat_jax.files.storage import TOKENIZER_NAME, read_versioned, write_versioned
from nanochat_jax.files.text import is_unicode

if TYPE_CHECKING:
    from nanochat_jax.data.chat_template import ChatTemplate

FORMAT_VERSION = 1
IMPORTED_VERSION = 2  # only an imported tokenizer's file needs it

# Pre-tokenization: text is split by this pattern first, and no token spans two of the pieces.
# It is nanochat's, which is GPT-4's with digits in groups of at most two.
SPLIT_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
DIGITS = 2
LONG_NUMBERS = (
    "llama.cpp splits a number into threes of digits, and this tokenizer into twos. So a number of "
    "three digits or more can get other tokens there. To avoid that, prepare with --digits 3."
)
# rustbpe and tiktoken overflow their regex stack on about a million spaces in a row, and
# tiktoken takes 50 bytes for each letter of a word. So such runs are cut into blocks.
RUN_BLOCK = 2**16
RUN_DISTINCT_CHARACTERS = 8  # a block with no more kinds of character than this is a run
TRAINING_PIECE_CHARACTERS = 10_000  # the trainer is handed a long document in such pieces
TEXT_SEPARATOR = "\ufdd0"  # a noncharacter, put between texts that are encoded in one call


class Control(NamedTuple):
    """The ids of the control tokens, which follow the ordinary ones in this order."""

    bos: int  # starts every document, and so also ends the one before
    user_start: int
    user_end: int
    assistant_start: int
    assistant_end: int
    python_start: int  # a call to the calculator
    python_end: int
    output_start: int  # the calculator's answer
    output_end: int


CONTROL_COUNT = len(Control._fields)
SMALLEST_BPE = 256 + CONTROL_COUNT


class Tokenizer:
    """A vocabulary, and the means to encode and decode with it.

    `tokens` are the bytes of the ordinary tokens in the order of their ids, which is also the order
    of BPE's merges. Without a split `pattern` there are no merges, and each byte is its own id.
    """

    adds_bos = True  # to a plain prompt
    adds_space = False  # before a text, as SentencePiece does
    template: "ChatTemplate | None" = None  # in place of nanochat's chat format
    lists_tools = False  # whether its model has learned from prompts that list their tools

    def __init__(self, tokens: Sequence[bytes], pattern: str | None) -> None:
        self.tokens = list(tokens)
        self.pattern = pattern
        self.vocab_size = len(tokens) + CONTROL_COUNT
        self.control = Control(*range(len(tokens), self.vocab_size))
        self.control_ids = list(self.control)
        self.bos = self.control.bos  # starts a document
        self.ends = frozenset({self.bos, self.control.assistant_end})  # each stops generation
        self._spellings = self.tokens + [f"<|{name}|>".encode() for name in Control._fields]

    @classmethod
    def for_bytes(cls) -> Self:
        """Returns the tokenizer of plain bytes, which has exactly 256 ids.

        UTF-8 never uses 0xF7 to 0xFF, so the control tokens take those.
        """
        return cls([bytes([value]) for value in range(256 - CONTROL_COUNT)], None)

    @classmethod
    def checked(cls, tokens: list[bytes], pattern: str | None) -> Self:
        """Builds a tokenizer from another program's files.

        Raises ValueError if it couldn't encode every text.
        """
        if tokens == cls.for_bytes().tokens:
            return cls.for_bytes()
        if not pattern:
            raise ValueError("it has no split pattern")
        if not {bytes([value]) for value in range(256)} <= set(tokens):
            raise ValueError("some bytes have no token")
        tokenizer = cls(tokens, pattern)
        tokenizer.encode("a")  # compiles the pattern
        return tokenizer

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int, digits: int = DIGITS) -> Self:
        """Learns BPE merges. A small text may yield fewer tokens than asked for."""
        import rustbpe

        pieces = (
            text[start : start + TRAINING_PIECE_CHARACTERS]
            for text in texts
            for start in range(0, len(text), TRAINING_PIECE_CHARACTERS)
        )
        pattern = split_pattern(digits)
        trainer = rustbpe.Tokenizer()
        trainer.train_from_iterator(pieces, vocab_size - CONTROL_COUNT, pattern=pattern)
        ranked = sorted(trainer.get_mergeable_ranks(), key=lambda pair: pair[1])
        # Two merges can spell the same bytes, and the encoder can use only the first.
        distinct = dict.fromkeys(bytes(token) for token, _ in ranked)
        return cls(list(distinct), pattern)

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        """Reads the tokenizer of a run or of prepared data."""
        path = folder / TOKENIZER_NAME
        if not path.is_file():
            raise UserError(
                f"{folder} has no {TOKENIZER_NAME}. Name a run or a folder of prepared data."
            )
        stored = read_versioned(path, IMPORTED_VERSION)
        try:
            if "imported" in stored:
                from nanochat_jax.data.imported_tokenizer import ImportedTokenizer, Source

                return ImportedTokenizer(Source(**stored["imported"]))
            tokens = [base64.b64decode(token, validate=True) for token in stored["tokens"]]
            return cls(tokens, stored["pattern"])
        except (ValueError, TypeError, LookupError, AttributeError):
            raise UserError(f"{path} is damaged. Restore it from a copy.") from None

    def save(self, folder: Path) -> None:
        """Writes tokenizer.json into a folder, with the tokens in base64."""
        tokens = [base64.b64encode(token).decode() for token in self.tokens]
        content = {"pattern": self.pattern, "control": self.control._asdict(), "tokens": tokens}
        write_versioned(folder / TOKENIZER_NAME, FORMAT_VERSION, content)

    def encode(self, text: str) -> list[int]:
        """Returns the token ids of a text, with no BOS token before them."""
        if not is_unicode(text):
            raise UserError("The text isn't valid Unicode. Pass it as UTF-8.")
        return self.encode_array(text).tolist()

    def encode_array(self, text: str) -> Integer[np.ndarray, "tokens"]:
        """Does what `encode` does, for a text that is known to be valid, into an array."""
        if self.pattern is None:
            return np.frombuffer(text.encode(), np.uint8)
        pieces = _cut_long_runs(text)
        return np.concatenate(
            [self._bpe.encode_to_numpy(piece, disallowed_special=()) for piece in pieces]
        )

    def encode_many(self, texts: Sequence[str]) -> list[Integer[np.ndarray, "tokens"]]:
        """Encodes several texts, if possible in one call of tiktoken's, which releases the GIL."""
        can_join = all(TEXT_SEPARATOR not in text and len(text) <= RUN_BLOCK for text in texts)
        if self.pattern is None or not can_join:
            return [self.encode_array(text) for text in texts]
        joined = TEXT_SEPARATOR.join(["", *texts])  # with a separator before each text
        ids = self._bpe.encode_to_numpy(joined, allowed_special={TEXT_SEPARATOR})
        separators = np.flatnonzero(ids == self.vocab_size).tolist()
        return [ids[start + 1 : end] for start, end in itertools.pairwise([*separators, len(ids)])]

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of token ids. Bytes that aren't valid UTF-8 become U+FFFD."""
        return b"".join(map(self.spelling, ids)).decode(errors="replace")

    def spelling(self, token: int) -> bytes:
        """Returns a token's bytes. A control token is spelled by its name, as in <|bos|>."""
        return self._spellings[token]

    @functools.cached_property
    def byte_lengths(self) -> Int[np.ndarray, "vocab"]:
        """How many bytes of text each id stands for, for bits per byte. A control token has 0."""
        return np.array([len(token) for token in self.tokens] + [0] * CONTROL_COUNT)

    @property
    def cuts_numbers_short(self) -> bool:
        """Whether some number would get other tokens, if it were split into threes of digits."""
        if self.template or self.pattern == split_pattern(3):
            return False
        texts = (token.decode(errors="replace") for token in self.tokens)
        return any(len(text) > 1 and text.isnumeric() for text in texts)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash that is the same for two tokenizers if they encode alike."""
        return hashlib.sha256(repr((self.pattern, self.tokens)).encode()).hexdigest()[:16]

    @functools.cached_property
    def _bpe(self) -> Any:
        """tiktoken's encoder. Its one special token is the separator, just past our ids."""
        import tiktoken

        ranks = {token: rank for rank, token in enumerate(self.tokens)}
        return tiktoken.Encoding(
            "nanochat",
            pat_str=str(self.pattern),
            mergeable_ranks=ranks,
            special_tokens={TEXT_SEPARATOR: self.vocab_size},
        )


class StreamDecoder:
    """Decodes one token at a time, and holds back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer, starts_text: bool = False) -> None:
        self._added = " " if starts_text and tokenizer.adds_space else ""
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        """Returns the text that this token completes, which may be empty."""
        text = self._utf8.decode(self._tokenizer.spelling(token)).removeprefix(self._added)
        self._added = ""
        return text

    def finish(self) -> str:
        """Returns what is still held back, as U+FFFD."""
        return self._utf8.decode(b"", final=True)


def split_pattern(digits: int) -> str:
    """Returns the pattern with numbers in groups of at most this many digits."""
    return SPLIT_PATTERN.replace(f"{{1,{DIGITS}}}", f"{{1,{digits}}}")


def _cut_long_runs(text: str) -> Iterator[str]:
    """Yields the text in pieces, with a cut after each block that is one long run."""
    start = 0
    for end in range(RUN_BLOCK, len(text), RUN_BLOCK):
        if _is_one_run(text[end - RUN_BLOCK : end]):
            yield text[start:end]
            start = end
    yield text[start:]


def _is_one_run(block: str) -> bool:
    """Tells whether the split pattern might take a whole block as one piece."""
    is_repetitive = (
        len(set(block[:256])) <= RUN_DISTINCT_CHARACTERS  # rules out ordinary text quickly
        and len(set(block)) <= RUN_DISTINCT_CHARACTERS
    )
    return is_repetitive or block.isspace() or block.isalpha()

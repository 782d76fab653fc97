"""Another model's tokenizer, which Hugging Face's `tokenizers` runs, behind our own interface.

Its special tokens are its control tokens. So that no text can become one, the copy that encodes has
them under random names, which only `encode_marked` writes.
"""

import functools
import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, Integer

from nanochat_jax.data.chat_template import ChatTemplate
from nanochat_jax.data.tokenizer import IMPORTED_VERSION, Tokenizer
from nanochat_jax.files.storage import TOKENIZER_NAME, write_versioned
from nanochat_jax.runtime.console import say_once

# A byte-level vocabulary spells the visible bytes of Latin-1 as they are, and the rest from U+0100.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
LETTER_OF = {byte: chr(byte) for byte in _VISIBLE}
LETTER_OF |= {byte: chr(code) for code, byte in enumerate(_INVISIBLE, 256)}
BYTE_OF = {letter: byte for byte, letter in LETTER_OF.items()}

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's, for a byte that has no other
# Stands for a character of a user's text. No valid text has a surrogate, so none can forge this.
_ESCAPE = re.compile("\ud800([0-9]+)\ud801")


def letters_of(token: bytes) -> str:
    """Spells a token as byte-level BPE does, with one visible letter for each byte."""
    return "".join(LETTER_OF[byte] for byte in token)


@dataclass(frozen=True)
class Source:
    """All that was read from the model's files, as a run stores it."""

    tokenizer: dict[str, Any]  # its tokenizer.json
    vocab_size: int  # the model's, which may have ids without a token
    bos: int
    adds_bos: bool
    ends: list[int]
    names: dict[str, str]  # such as {"eos_token": "</s>"}, for the template
    template: str
    date: str  # of the import. A template's "today" must not change what a resumed run reads


class ImportedTokenizer(Tokenizer):
    """A BPE on bytes, as in Llama 3, Qwen and SmolLM2, or SentencePiece's, as in Llama 2."""

    def __init__(self, source: Source) -> None:
        self.source = source
        content = source.tokenizer
        self.vocab_size, self.bos, self.adds_bos = source.vocab_size, source.bos, source.adds_bos
        self.ends = frozenset(source.ends)
        self.lists_tools = True
        self.is_byte_level = '"ByteLevel"' in json.dumps(content["decoder"])
        self.added = {token["id"]: token["content"] for token in content["added_tokens"]}
        self.special = {t["content"]: t["id"] for t in content["added_tokens"] if t["special"]}
        self.control_ids = sorted(self.special.values())
        self.words = {number: word for word, number in content["model"]["vocab"].items()}
        self.words |= self.added
        self._spellings = [self._bytes_of(number) for number in range(self.vocab_size)]

        secret = secrets.token_hex(16)
        self._marks = {name: f"\ufdd0{secret}{n}\ufdd1" for name, n in self.special.items()}
        names = sorted(self.special, key=len, reverse=True)
        self._names = re.compile("|".join(map(re.escape, names)))
        # A text's end could also begin a name that the next text finishes.
        starts = sorted({re.escape(name[:end]) for name in names for end in range(1, len(name))})
        firsts = re.escape("".join({name[0] for name in names}))  # a quick first test
        self._risks = re.compile(
            rf"(?=[{firsts}])(?={self._names.pattern}|(?:{'|'.join(starts)})\s*\Z).", re.S
        )
        self._missing = set(range(256)) - {s[0] for s in self._spellings if len(s) == 1}

    @functools.cached_property
    def template(self) -> ChatTemplate:  # type: ignore[override]
        return ChatTemplate(self)

    @functools.cached_property
    def adds_space(self) -> bool:  # type: ignore[override]
        return b"".join(map(self.spelling, self.encode("a"))) == b" a"

    def save(self, folder: Path) -> None:
        write_versioned(
            folder / TOKENIZER_NAME, IMPORTED_VERSION, {"imported": asdict(self.source)}
        )

    def encode_array(self, text: str) -> Integer[np.ndarray, "tokens"]:
        return self.encode_many([text])[0]

    def encode_many(self, texts: Sequence[str]) -> list[Integer[np.ndarray, "tokens"]]:
        if self.is_byte_level and self._missing:
            for byte in sorted(self._missing.intersection("".join(texts).encode())):
                say_once(
                    f"Note: The tokenizer has no token for the byte {byte:#04x}, and drops it."
                )
        encodings = self._encoder.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def escape(self, text: str) -> str:
        """Hides the names of control tokens in a user's text from `encode_marked`."""
        return self._risks.sub(lambda match: f"\ud800{ord(match[0])}\ud801", text)

    def encode_marked(self, text: str) -> list[int]:
        """Encodes what a template wrote, in which a control token's name is that token."""
        marked = self._names.sub(lambda match: self._marks[match[0]], text)
        return self.encode(_ESCAPE.sub(lambda match: chr(int(match[1])), marked))

    def decode(self, ids: Iterable[int]) -> str:
        text = super().decode(ids)
        return text.removeprefix(" ") if self.adds_space else text

    @functools.cached_property
    def byte_lengths(self) -> Int[np.ndarray, "vocab"]:
        lengths = np.array([len(spelling) for spelling in self._spellings])
        lengths[self.control_ids] = 0
        return lengths

    @functools.cached_property
    def fingerprint(self) -> str:
        facts = json.dumps([self.source.tokenizer, self.vocab_size, self.bos], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()[:16]

    @property
    def merges(self) -> list[list[str]]:
        merges = self.source.tokenizer["model"]["merges"]
        return [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]

    @functools.cached_property
    def _encoder(self) -> Any:
        import tokenizers

        content, marks = self.source.tokenizer, self._marks
        # The library numbers added tokens by itself, unless the vocabulary has them.
        model = content["model"] | {
            "vocab": {marks.get(word, word): number for number, word in self.words.items()},
            "merges": [pair for pair in self.merges if not marks.keys() & {*pair, "".join(pair)}],
            "unk_token": marks.get(unknown := content["model"].get("unk_token"), unknown),
        }
        as_it_stands = {"normalized": False, "single_word": False}  # or a mark could be missed
        added = [
            token | {"content": marks[token["content"]]} | as_it_stands
            if token["special"]
            else token
            for token in content["added_tokens"]
        ]
        left_out = dict.fromkeys(("post_processor", "truncation", "padding"))
        renamed = content | left_out | {"model": model, "added_tokens": added}
        return tokenizers.Tokenizer.from_str(json.dumps(renamed))

    def _bytes_of(self, number: int) -> bytes:
        word = self.words.get(number, "")
        if number in self.added:
            return word.encode()
        if self.is_byte_level:
            return bytes(BYTE_OF[letter] for letter in word)
        if match := BYTE_TOKEN.fullmatch(word):
            return bytes.fromhex(match[1])
        return word.replace("▁", " ").encode()

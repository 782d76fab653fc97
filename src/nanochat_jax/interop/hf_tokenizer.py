"""Converts our tokenizer to the tokenizer.json of Hugging Face's tokenizers, and back."""

import itertools
from pathlib import Path
from typing import Any

from nanochat_jax.data.imported_tokenizer import BYTE_OF, ImportedTokenizer, letters_of
from nanochat_jax.data.tokenizer import Control, Tokenizer
from nanochat_jax.errors import UserError

CONTROL_NAMES = [f"<|{name}|>" for name in Control._fields]
# The chat template writes the "<" of a message's "<|" so, which no control token matches. The
# normaliser runs after they have been looked for, and puts it back. So a user's text stays text.
ESCAPED = "<\ufdd0"
_NORMALIZER = {"type": "Replace", "pattern": {"String": ESCAPED}, "content": "<"}


def merges_of(words: list[str]) -> list[list[str]]:
    """tiktoken joins any two neighbours that spell a token, the earliest token first."""
    known = set(words)
    return [
        [word[:cut], word[cut:]]
        for word in words
        for cut in range(1, len(word))
        if word[:cut] in known and word[cut:] in known
    ]


def as_json(tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the content of a tokenizer.json that gives any text the same ids as we do."""
    if isinstance(tokenizer, ImportedTokenizer):
        return tokenizer.source.tokenizer
    vocab = {letters_of(token): number for number, token in enumerate(tokenizer.tokens)}
    as_bytes = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    split = {
        "type": "Split",
        "pattern": {"Regex": tokenizer.pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    bos = CONTROL_NAMES[0]

    def after_bos(text: str) -> list[dict[str, Any]]:
        return [
            {"SpecialToken": {"id": bos, "type_id": 0}},
            {"Sequence": {"id": text, "type_id": 0}},
        ]

    return {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": name, "special": True} | matching
            for number, name in zip(tokenizer.control, CONTROL_NAMES, strict=True)
        ],
        "normalizer": _NORMALIZER,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [split, as_bytes] if tokenizer.pattern else [as_bytes],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": after_bos("A"),
            "pair": after_bos("A") + after_bos("B"),
            "special_tokens": {bos: {"id": bos, "ids": [tokenizer.control.bos], "tokens": [bos]}},
        },
        "decoder": as_bytes,
        "model": {
            "type": "BPE",
            "ignore_merges": True,
            "vocab": vocab,
            "merges": merges_of([*vocab]),
        },
    }


def has_our_control_tokens(content: dict[str, Any]) -> bool:
    added = str(content.get("added_tokens"))
    return all(name in added for name in CONTROL_NAMES)


def from_json(content: dict[str, Any], path: Path) -> Tokenizer:
    """Returns the tokenizer that a tokenizer.json describes, if it is of nanochat's kind."""
    try:
        return _from_json(content)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        reason = error if type(error) is ValueError else "it is no byte-level BPE"
        raise UserError(
            f"{path} isn't a tokenizer of nanochat's kind ({reason}). Pass --tokenizer."
        ) from None


def _from_json(content: dict[str, Any]) -> Tokenizer:
    """Raises a ValueError with the reason for a tokenizer that would give other ids than ours."""
    added = {token["content"]: token["id"] for token in content["added_tokens"]}
    vocab = {word: n for word, n in content["model"]["vocab"].items() if word not in added}
    words = sorted(vocab, key=lambda word: vocab[word])
    if [vocab[word] for word in words] != list(range(len(words))):
        raise ValueError("its ordinary tokens aren't numbered from 0")
    if added != {name: number for number, name in enumerate(CONTROL_NAMES, len(words))}:
        raise ValueError("nanochat's nine control tokens don't follow the ordinary ones")
    merges = content["model"]["merges"]
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in merges)
    merged_ids = (vocab["".join(pair)] for pair in pairs)
    if any(earlier > later for earlier, later in itertools.pairwise(merged_ids)):
        raise ValueError("its merges aren't in the order of its ids")
    if content.get("normalizer") not in (None, _NORMALIZER):
        raise ValueError("it normalises the text")
    tokens = [bytes(BYTE_OF[letter] for letter in word) for word in words]
    match content["pre_tokenizer"].get("pretokenizers", [content["pre_tokenizer"]]):
        case [*splits, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}]:
            match splits:
                case [{"pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}]:
                    return Tokenizer.checked(tokens, pattern)
                case []:
                    return Tokenizer.checked(tokens, None)
    raise ValueError("it splits the text in another way")

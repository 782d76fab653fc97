"""Writes a tokenizer into a GGUF file.

The file can't hold a split pattern, only the name of one that llama.cpp has built in. So a
tokenizer is exported only if one of those splits text as it does.
"""

from typing import Any

from nanochat_jax.data.imported_tokenizer import BYTE_TOKEN, ImportedTokenizer, letters_of
from nanochat_jax.data.tokenizer import LONG_NUMBERS, Tokenizer, split_pattern
from nanochat_jax.errors import UserError
from nanochat_jax.interop import hf_tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # GGUF's types of token
GPT_4_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's names, by the steps of a pre-tokenizer.
SPLITS = {
    ("gpt-2",): "gpt-2",
    ("digits", "gpt-2"): "smollm",
    (GPT_4_PATTERN,): "llama-bpe",
    (GPT_4_PATTERN.replace("{1,3}", ""),): "qwen2",
}


def split_of(tokenizer: Tokenizer) -> tuple[str, list[str]]:
    """Returns llama.cpp's name for how the text is split, with a note on any difference."""
    if not isinstance(tokenizer, ImportedTokenizer):
        if tokenizer.pattern not in (None, *map(split_pattern, (1, 2, 3))):
            raise UserError("it lacks the split pattern of this tokenizer")
        return "llama-bpe", [LONG_NUMBERS] if tokenizer.cuts_numbers_short else []

    content = tokenizer.source.tokenizer
    if not tokenizer.is_byte_level:
        return "default", []
    splitter = content["pre_tokenizer"] or {}
    steps = tuple(filter(None, map(_step, splitter.get("pretokenizers", [splitter]))))
    if steps not in SPLITS:
        raise UserError("it lacks the pre-tokenizer of this tokenizer")
    if content["normalizer"] == {"type": "NFC"}:
        return SPLITS[steps], ["llama.cpp doesn't bring text into Unicode's NFC, as we do."]
    if content["normalizer"]:
        raise UserError("it lacks the normalizer of this tokenizer")
    return SPLITS[steps], []


def add(writer: Any, tokenizer: Tokenizer, is_base: bool) -> list[str]:
    """Adds the vocabulary, the merges and the special ids. Returns notes for the user."""
    split, notes = split_of(tokenizer)
    writer.add_tokenizer_pre(split)
    if isinstance(tokenizer, ImportedTokenizer):
        _add_imported(writer, tokenizer)
        turn_end = tokenizer.special[tokenizer.template.turn_end]
        text_end = tokenizer.special[tokenizer.source.names["eos_token"]]
    else:
        words = [letters_of(token) for token in tokenizer.tokens]
        writer.add_tokenizer_model("gpt2")
        writer.add_token_list(words + hf_tokenizer.CONTROL_NAMES)
        writer.add_token_types([NORMAL] * len(words) + [CONTROL] * len(tokenizer.control))
        # llama.cpp needs a merge. Plain bytes get one of two bytes that UTF-8 never has.
        merges = hf_tokenizer.merges_of(words) or [[letters_of(b"\xc0"), letters_of(b"\xc1")]]
        writer.add_token_merges([" ".join(pair) for pair in merges])
        turn_end, text_end = tokenizer.control.assistant_end, tokenizer.bos
    writer.add_bos_token_id(tokenizer.bos)
    writer.add_add_bos_token(tokenizer.adds_bos)
    eos = text_end if is_base else turn_end
    writer.add_eos_token_id(eos)
    others = sorted(tokenizer.ends - {eos})
    for add_id, token in zip(
        (writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False
    ):
        add_id(token)
    return notes


def _add_imported(writer: Any, tokenizer: ImportedTokenizer) -> None:
    words, types = [], []
    for number in range(tokenizer.vocab_size):
        word = tokenizer.words.get(number)
        words.append(word or f"[PAD{number}]")
        if word is None:
            types.append(UNUSED)
        elif number in tokenizer.added:
            types.append(CONTROL if word in tokenizer.special else USER_DEFINED)
        else:
            is_byte = not tokenizer.is_byte_level and BYTE_TOKEN.fullmatch(word)
            types.append(BYTE if is_byte else NORMAL)
    writer.add_token_list(words)
    writer.add_token_types(types)
    if tokenizer.is_byte_level:
        writer.add_tokenizer_model("gpt2")
        writer.add_token_merges([" ".join(pair) for pair in tokenizer.merges])
        return
    # SentencePiece makes the token with the highest score first.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(tokenizer.merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(word, 1e9)) for word in words])
    writer.add_add_space_prefix(tokenizer.adds_space)


def _step(step: dict[str, Any]) -> str | None:
    """Describes one step of a pre-tokenizer, or returns None if it splits nothing."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": uses_regex}:
            return "gpt-2" if uses_regex else None
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(regex)}, "behavior": "Isolated"}:
            return regex
    return "unknown"

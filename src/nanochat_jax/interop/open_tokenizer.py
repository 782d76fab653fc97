"""Reads the tokenizer and the chat template of an open model, from transformers' files."""

import json
from dataclasses import replace
from datetime import date
from typing import Any

from nanochat_jax.data.imported_tokenizer import ImportedTokenizer, Source
from nanochat_jax.errors import UserError, first_line, require
from nanochat_jax.interop.folders import Folder
from nanochat_jax.interop.templates import without_marks

TOKENIZER, SETTINGS = "tokenizer.json", "tokenizer_config.json"
TEMPLATE, GENERATION = "chat_template.jinja", "generation_config.json"
NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")
# For a model that comes without one. It needs no token that pretraining has left unused.
PLAIN_TEMPLATE = (
    "{{ bos_token if ADDS_BOS else '' }}{% for message in messages %}"
    "{{ message.role | capitalize ~ ': ' ~ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)


def own_template(folder: Folder) -> str | None:
    if TEMPLATE in folder.names:
        return without_marks(folder.text(TEMPLATE))
    template = _optional(folder, SETTINGS).get("chat_template")
    if isinstance(template, list):  # of templates with names
        named = {item.get("name"): item.get("template") for item in template if type(item) is dict}
        template = named.get("default")
    return template if isinstance(template, str) and template else None


def read(folder: Folder, config: dict[str, Any]) -> ImportedTokenizer:
    """`config` is the model's config.json."""
    content, path = folder.json(TOKENIZER), folder.get(TOKENIZER)
    try:
        source = _source(content, config, folder)
        tokenizer = ImportedTokenizer(source)
        tokenizer.encode("a")
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} can't be read ({first_line(error)}). Fetch it again.") from None
    try:
        turn_end = tokenizer.template.turn_end
        require(bool(turn_end), "The chat template ends a reply with no special token.")
    except UserError as error:
        raise UserError(f"{folder.label}: {error} Put another into {TEMPLATE} there.") from None
    if tokenizer.special[turn_end] in source.ends:
        return tokenizer
    return ImportedTokenizer(replace(source, ends=[*source.ends, tokenizer.special[turn_end]]))


def _source(content: dict[str, Any], config: dict[str, Any], folder: Folder) -> Source:
    import tokenizers

    library = tokenizers.Tokenizer.from_str(json.dumps(content))
    content = json.loads(library.to_str())  # with every default filled in
    model = content["model"]
    require(model["type"] == "BPE", f"its model is {model['type']}, and only BPE can be imported.")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        require(not model.get(key), f"it has a {key}, which can't be imported.")
    require(
        '"ByteLevel"' in json.dumps(content["decoder"]) or bool(model.get("byte_fallback")),
        "only a byte-level BPE, or SentencePiece's with byte_fallback, can be imported.",
    )

    settings = _optional(folder, "special_tokens_map.json") | _optional(folder, SETTINGS)
    library.no_padding()
    plain, with_added = (library.encode("a", add_special_tokens=add).ids for add in (False, True))
    before = with_added[: with_added.index(plain[0])]
    require(len(before) < 2, "it starts a text with several tokens, which can't be imported.")
    names = {key: _text(settings[key]) for key in NAMES if settings.get(key)}
    ends = _ids(_optional(folder, GENERATION).get("eos_token_id") or config.get("eos_token_id"))
    ends += _ids(library.token_to_id(names.get("eos_token", "")))
    ends = [number for number in ends if library.id_to_token(number)]
    require(bool(ends), f"it has no eos_token. Name one in {SETTINGS}.")
    starts = before + _ids(library.token_to_id(names.get("bos_token", "")))
    starts += [number for number in _ids(config.get("bos_token_id")) if library.id_to_token(number)]
    bos = (starts + ends)[0]
    names.setdefault("eos_token", str(library.id_to_token(ends[0])))
    if before:
        names.setdefault("bos_token", str(library.id_to_token(bos)))

    # The other files may name special tokens that tokenizer.json doesn't mark, or lacks.
    special = [*names.values(), *map(library.id_to_token, [bos, *ends])]
    special += map(_text, settings.get("additional_special_tokens") or ())
    marked = {token["content"] for token in content["added_tokens"] if token["special"]}
    library.add_special_tokens([name for name in dict.fromkeys(special) if name not in marked])
    size = max(library.get_vocab().values()) + 1
    require(
        size <= config["vocab_size"],
        f"it has {size:,} tokens, and the model only {config['vocab_size']:,}. Fetch both again.",
    )
    template = own_template(folder) or PLAIN_TEMPLATE.replace("ADDS_BOS", str(bool(before)))
    return Source(
        tokenizer=json.loads(library.to_str()),
        vocab_size=config["vocab_size"],
        bos=bos,
        adds_bos=bool(before),
        ends=list(dict.fromkeys(ends)),
        names=names,
        template=template,
        date=date.today().isoformat(),
    )


def _optional(folder: Folder, name: str) -> dict[str, Any]:
    return folder.json(name) if name in folder.names else {}


def _text(token: Any) -> str:
    """Older files give a token as an object."""
    return token["content"] if isinstance(token, dict) else token


def _ids(value: Any) -> list[int]:
    listed = value if isinstance(value, list) else [value]
    return [number for number in listed if type(number) is int and number >= 0]

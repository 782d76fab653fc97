"""The chat templates that an export carries."""

import json
import re
from pathlib import Path

from nanochat_jax.data.imported_tokenizer import ImportedTokenizer
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.interop.hf_tokenizer import CONTROL_NAMES

OURS = Path(__file__).with_name("chat_template.jinja")

# Our template needs this macro, which keeps a user's text from spelling a control token.
# transformers' tokenizer drops one U+FDD0 after a "<", once it has looked for control tokens.
ESCAPE = r"""{%- macro escaped(text) -%}
    {{- text | replace("<\ufdd0", "<\ufdd0\ufdd0") | replace("<|", "<\ufdd0|") -}}
    {{- "\ufdd0" if text.endswith("<") else "" -}}
{%- endmacro -%}
"""

# This writes what the model's own template does, with marks around each reply. It finds them as
# `data/chat_template.py` does: by counting the ends of turns.
WITH_MARKS = """{% macro original(messages, add_generation_prompt) %}
ORIGINAL{% endmacro %}
{%- set turn_end = TURN_END -%}
{%- set turns = original(messages, add_generation_prompt).split(turn_end) -%}
{%- set found = namespace(openings=[]) -%}
{%- for message in messages -%}
    {%- if message.role == "assistant" and not loop.first -%}
        {%- set before = original(messages[: loop.index0], true).split(turn_end) -%}
        {%- set found.openings = found.openings + [(before | length, before[-1])] -%}
    {%- endif -%}
{%- endfor -%}
{%- set openings = dict(found.openings) -%}
{%- for turn in turns -%}
    {%- if loop.last -%}
        {{- turn -}}
    {%- elif loop.index in openings -%}
        {%- set opening = openings[loop.index] -%}
        {%- set shared = namespace(length=0) -%}
        {%- for length in range(opening | length + 1) if turn.startswith(opening[:length]) -%}
            {%- set shared.length = length -%}
        {%- endfor -%}
        {{- turn[: shared.length] -}}
        {%- generation -%}{{- turn[shared.length :] ~ turn_end -}}{%- endgeneration -%}
    {%- else -%}
        {{- turn ~ turn_end -}}
    {%- endif -%}
{%- endfor -%}
"""


def for_transformers(tokenizer: Tokenizer) -> str:
    """Returns a template that marks the assistant's tokens with `{% generation %}`."""
    if not isinstance(tokenizer, ImportedTokenizer):
        return ESCAPE + OURS.read_text(encoding="utf-8")
    source = tokenizer.source.template
    if re.search(r"\{%-?\s*generation\s*-?%\}", source):
        return source
    marked = WITH_MARKS.replace("TURN_END", json.dumps(tokenizer.template.turn_end))
    return marked.replace("ORIGINAL", source.removesuffix("\n"), 1)  # Jinja drops that line break


def without_marks(source: str) -> str:
    """Undoes `WITH_MARKS`, which llama.cpp can't run."""
    head, tail = WITH_MARKS.partition("TURN_END")[0].split("ORIGINAL")
    original, is_marked, _ = source.removeprefix(head).rpartition(tail)
    if not (is_marked and source.startswith(head)):
        return source
    return original + "\n" if original.endswith("\n") else original


def for_llama_cpp(tokenizer: Tokenizer) -> str:
    """llama.cpp can't undo an escape, so it is kept to the very names of our control tokens."""
    if isinstance(tokenizer, ImportedTokenizer):
        return tokenizer.source.template
    filters = "".join(f' | replace("{name}", "<\ufdd0{name[1:]}")' for name in CONTROL_NAMES)
    escape = "{%- macro escaped(text) -%}{{- text" + filters + " -}}{%- endmacro -%}\n"
    return escape + OURS.read_text(encoding="utf-8")

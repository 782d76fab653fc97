"""Constrained decoding: the grammars of JSON replies and of tool calls, which llguidance follows.

Before each token, its matcher says which tokens keep the text within the grammar.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.data.tool_calls import Tool
from nanochat_jax.errors import UserError

Schema = dict[str, Any]

ANY_OBJECT = {"type": "object"}
# With free white space, a small model may write nothing else for ever.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
TEXT = r"/(.|\n)*/"


def matcher_for(
    tokenizer: Tokenizer,
    schema: Schema | None = None,
    tools: Sequence[Tool] = (),
    must_call: bool = False,
    may_call_many: bool = True,
) -> Any:
    """Returns a matcher for a reply that is JSON of `schema`, or any text, or calls the tools."""
    from llguidance import LLMatcher

    if tools:
        lark = _reply_or_calls(tokenizer, schema, tools, must_call, may_call_many)
    else:
        lark = f"start: {_json(schema or {})}"
    matcher = LLMatcher(_vocabulary(tokenizer), LLMatcher.grammar_from_lark(lark), log_level=0)
    if not matcher.is_error():
        matcher.compute_bitmask()  # which finds a schema that nothing can meet
    if matcher.is_error():
        raise UserError(f"the schema can't be enforced: {_reason(matcher.get_error())}")
    return matcher


def schema_fault(schema: Schema) -> str | None:
    """Returns why a JSON schema can't be enforced, if it can't."""
    from llguidance import LLMatcher

    error = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema)))
    return _reason(error) if error else None


def _reply_or_calls(
    tokenizer: Tokenizer,
    schema: Schema | None,
    tools: Sequence[Tool],
    must_call: bool,
    may_call_many: bool,
) -> str:
    """Writes the grammar in Lark. A call's `body` is all that follows its opening mark."""
    syntax = tokenizer.template.syntax if tokenizer.template else None
    bodies = []
    for tool in tools:
        name = tool["function"]["name"]
        before, after = syntax.around(name) if syntax else (f"{name}(", ")")
        bodies.append(f"{json.dumps(before)} {_json(_arguments(tool))} {json.dumps(after)}")
    rules = {"body": " | ".join(bodies)}

    if syntax is None:
        control = tokenizer.control
        rules["calls"] = f"<[{control.python_start}]> body <[{control.python_end}]>"
        free = f"{TEXT} calls?"
    elif syntax.start:
        mark = json.dumps(syntax.start)
        rest = f'body ("\\n" {mark} body)*' if may_call_many else "body"
        rules["calls"] = f"{mark} {rest}"
        rules["prose_and_mark[lazy]"] = f"{TEXT} {mark}"
        free = f"{TEXT} | prose_and_mark {rest}"
    else:
        rules["calls"] = "body"
        free = r"calls | /[^{](.|\n)*/?"
    if must_call:
        rules["start"] = "calls"
    else:
        rules["start"] = free if schema is None else f"calls | {_json(schema)}"
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _arguments(tool: Tool) -> Schema:
    """Only a "strict" tool's schema must be enforced. Another's is, if it can be."""
    function = tool["function"]
    schema = function.get("parameters", {}) | ANY_OBJECT
    schema.setdefault("additionalProperties", False)  # a function takes no unknown argument
    if schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:  # its properties stand elsewhere
        schema = function["parameters"] | ANY_OBJECT
    return schema if function.get("strict") or not schema_fault(schema) else ANY_OBJECT


def _json(schema: Schema) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": ONE_LINE})


def _reason(error: str) -> str:
    return error.strip().splitlines()[0][:300]


@functools.lru_cache(maxsize=2)
def _vocabulary(tokenizer: Tokenizer) -> Any:
    from llguidance import LLTokenizer, TokenizerWrapper

    class Wrapped:
        tokens = tuple(tokenizer.spelling(token) for token in range(tokenizer.vocab_size))
        special_token_ids = tokenizer.control_ids
        bos_token_id = None
        eos_token_id = min(tokenizer.ends)

        def __call__(self, text: bytes) -> list[int]:
            """Encodes the text that a grammar forces, as it would stand in mid-reply."""
            if not tokenizer.adds_space:
                return tokenizer.encode(text.decode())
            return tokenizer.encode("\n" + text.decode())[len(tokenizer.encode("\n")) :]

    return LLTokenizer(TokenizerWrapper(Wrapped()), eos_token=sorted(tokenizer.ends))

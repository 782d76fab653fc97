"""Words one choice of a response in OpenAI's JSON, for each of the two routes.

`whole` gives a finished reply, and `opening` and `chunks` give the pieces of a stream.
"""

import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from nanochat_jax.data.tokenizer import StreamDecoder, Tokenizer
from nanochat_jax.data.tool_calls import as_json, named_call
from nanochat_jax.inference.generation import Completion
from nanochat_jax.inference.reply import Logprobs
from nanochat_jax.inference.tools import Toolbox
from nanochat_jax.server.schemas import Prompt, TextRequest

Json = dict[str, Any]
Scored = tuple[int, Logprobs | None]  # a token. Nothing predicts the first of a text


class ChatFormat:
    """Words the choices of /v1/chat/completions.

    A call to one of the client's tools goes into `tool_calls`, once it is whole. A reply that
    called the calculator gets `parts`, which is our addition to OpenAI's format.
    """

    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(
        self, model: str, tokenizer: Tokenizer, logprobs: bool, tools: Toolbox | None
    ) -> None:
        self.head = _head("chatcmpl", model)
        self._client_tools = tools if tools and tools.elsewhere else None
        self._calls_sent: Counter[int] = Counter()
        self._tokenizer = tokenizer
        self._has_logprobs = logprobs
        # By choice: the tokens that no part has covered yet, and how many parts have been sent.
        self._unsent_parts: dict[int, Completion] = defaultdict(Completion)
        self._parts_sent: Counter[int] = Counter()

    def whole(self, index: int, reply: Completion) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if calls := self._tool_calls(reply):
            message |= {"content": reply.text or None, "tool_calls": calls}
        elif reply.has_calls:
            message["parts"] = reply.parts
        return _choice(index, {"message": message}, self._logprobs(reply), reply.finish_reason)

    def opening(self, index: int) -> Iterator[Json]:
        yield _choice(index, {"delta": {"role": "assistant", "content": "", "refusal": None}})

    def chunks(self, index: int, new: Completion) -> Iterator[Json]:
        for piece in _pieces(new, by_token=self._has_logprobs or new.has_calls):
            delta: Json = {"content": piece.text}
            if calls := self._tool_calls(piece):  # a piece with a call is one token
                delta["tool_calls"] = [{"index": self._calls_sent[index], **calls[0]}]
                self._calls_sent[index] += 1
            else:
                self._unsent_parts[index].outputs += piece.outputs
                if piece.has_calls:
                    delta |= self._take_parts(index)
            logprobs = self._logprobs(piece)
            if piece.text or piece.has_calls or (logprobs and logprobs["content"]):
                yield _choice(index, {"delta": delta}, logprobs)
        if new.finish_reason:
            delta = self._take_parts(index) if self._parts_sent[index] else {}
            yield _choice(index, {"delta": delta}, finish_reason=new.finish_reason)

    def _tool_calls(self, reply: Completion) -> list[Json]:
        calls = []
        for output in reply.outputs:
            if self._client_tools and self._client_tools.runs_elsewhere(output.tool_text):
                name, arguments, _ = named_call(output.tool_text)
                function = {"name": name, "arguments": as_json(arguments)}
                number = f"call_{uuid.uuid4().hex[:24]}"
                calls.append({"id": number, "type": "function", "function": function})
        return calls

    def _take_parts(self, index: int) -> Json:
        """Returns the unsent parts, whole and numbered, so that OpenAI's clients can join them."""
        parts = self._unsent_parts.pop(index, Completion()).parts
        first = self._parts_sent[index]
        numbered = [{"index": number, **part} for number, part in enumerate(parts, first)]
        self._parts_sent[index] += len(numbered)
        return {"parts": numbered} if numbered else {}

    def _logprobs(self, reply: Completion) -> Json | None:
        if not self._has_logprobs:
            return None
        content = []
        for output in reply.outputs:
            # What a template's model writes towards a call may yet turn out to be prose.
            is_shown = output.kind == "text" or (self._tokenizer.template and output.kind != "end")
            if output.logprobs and is_shown:
                entry = self._token(output.token, output.logprobs.chosen)
                entry["top_logprobs"] = [
                    self._token(token, logprob) for token, logprob in output.logprobs.top
                ]
                content.append(entry)
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        spelling = list(self._tokenizer.spelling(token))
        return {"token": _token_text(token, self._tokenizer), "logprob": logprob, "bytes": spelling}


class TextFormat:
    """Words the choices of /v1/completions. With `echo`, each begins with its prompt."""

    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(
        self,
        model: str,
        tokenizer: Tokenizer,
        body: TextRequest,
        prompts: list[Prompt],
        scores: list[list[Logprobs]],
    ) -> None:
        """`scores` has the log-probabilities of each prompt's tokens but the first, or is empty."""
        self.head = _head("cmpl", model)
        self._tokenizer, self._body, self._prompts, self._scores = tokenizer, body, prompts, scores
        self._texts = []
        for ids, start in prompts:
            has_bos = start or (tokenizer.adds_bos and not scores)
            self._texts.append(tokenizer.decode(ids[1:] if has_bos else ids))
        # By choice: where in the whole text its next token is.
        choices = range(len(prompts) * body.n)
        self._offsets = [0 if scores else len(self._texts[index // body.n]) for index in choices]
        self._decoders = [StreamDecoder(tokenizer, starts_text=bool(scores)) for _ in choices]

    def whole(self, index: int, reply: Completion) -> Json:
        text, tokens = self._echo(index)
        logprobs = self._logprobs(index, [*tokens, *self._scored(reply)])
        return _choice(index, {"text": text + reply.text}, logprobs, reply.finish_reason)

    def opening(self, index: int) -> Iterator[Json]:
        text, tokens = self._echo(index)
        if text:
            yield _choice(index, {"text": text}, self._logprobs(index, tokens))

    def chunks(self, index: int, new: Completion) -> Iterator[Json]:
        for piece in _pieces(new, by_token=self._body.logprobs is not None):
            logprobs = self._logprobs(index, self._scored(piece))
            if piece.text or piece.finish_reason or logprobs:
                yield _choice(index, {"text": piece.text}, logprobs, piece.finish_reason)

    def _scored(self, reply: Completion) -> list[Scored]:
        """A client that scores its prompt cuts the new tokens off, so an end token counts too."""
        outputs = reply.outputs if self._scores else reply.tokens
        return [(output.token, output.logprobs) for output in outputs if output.logprobs]

    def _echo(self, index: int) -> tuple[str, list[Scored]]:
        number = index // self._body.n
        ids, start = self._prompts[number]
        if not self._scores:
            return self._texts[number] if self._body.echo else "", []
        return self._texts[number], list(zip(ids, [None, *self._scores[number]], strict=True))[
            start:
        ]

    def _logprobs(self, index: int, tokens: Iterable[Scored]) -> Json | None:
        if self._body.logprobs is None:
            return None
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprobs in tokens:
            top = None
            if logprobs:
                pairs = [*logprobs.top, (token, logprobs.chosen)]
                top = {_token_text(rival, self._tokenizer): logprob for rival, logprob in pairs}
            table["tokens"].append(_token_text(token, self._tokenizer))
            table["token_logprobs"].append(logprobs.chosen if logprobs else None)
            table["top_logprobs"].append(top)
            table["text_offset"].append(self._offsets[index])
            self._offsets[index] += len(self._decoders[index].add(token))
        return table


def _head(id_prefix: str, model: str) -> Json:
    """Returns the fields that open a response, and every chunk of a stream."""
    return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}


def _choice(
    index: int, content: Json, logprobs: Json | None = None, finish_reason: str | None = None
) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}


def _pieces(new: Completion, by_token: bool) -> list[Completion]:
    """Splits new tokens into what goes in each chunk: one token each, or else all in one."""
    if by_token:
        return [Completion([output]) for output in new.outputs]
    return [new]


def _token_text(token: int, tokenizer: Tokenizer) -> str:
    """Returns a token's text, or OpenAI's spelling of its bytes if they aren't whole characters."""
    spelling = tokenizer.spelling(token)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

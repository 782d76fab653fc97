"""The requests that the server takes: OpenAI's, without what it can't honour."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from nanochat_jax.config import MOST_LOGPROBS, Sampling
from nanochat_jax.data.chat_format import Message, check_message
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.inference.generation import text_prompt
from nanochat_jax.server.middleware import Failure

# These say who asks or how to bill, and never change a reply.
IGNORED = {
    *("user", "safety_identifier", "metadata", "service_tier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "include_obfuscation"),
}
# Clients send these features switched off. At any other value they are refused.
SWITCHED_OFF: dict[str, tuple[Any, ...]] = {
    "logit_bias": ({},),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "store": (False,),
    "suffix": ("",),
    "best_of": (1,),
}
Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        kept = {
            name: value
            for name, value in fields.items()
            if name not in IGNORED and value not in (None, *SWITCHED_OFF.get(name, ()))
        }
        # One fault is reported. Listing thousands would hold up every other client.
        known = cls.model_fields
        unknown = next((name for name in kept if name not in known), None)
        return kept if unknown is None else {n: kept[n] for n in (*known, unknown) if n in kept}


class StreamOptions(_Strict):
    include_usage: bool = False


class Generation(_Strict):
    model: str = ""  # a server has one model, whatever a client calls it
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=128)
    temperature: float = Field(1, ge=0, le=2)
    top_k: int = Field(0, ge=0, lt=2**31)
    top_p: float = Field(1, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    max_tokens: int | None = Field(None, ge=1)
    stop: list[Stop] = Field([], max_length=4, fail_fast=True)
    seed: int | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def _length(self, name: str, default: int, limit: int, choices: int) -> int:
        """The limit is on all the choices together, since a reply is held in memory."""
        length = getattr(self, name) or min(default, limit)
        if length * choices > limit:
            message = f"This server generates at most {limit:,} tokens for a request"
            raise Failure(400, f"{message}, over all its choices. Lower {name}.", param=name)
        return length

    def _sampling(self, max_tokens: int, logprobs: int | None) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            max_tokens=max_tokens,
            stop=tuple(self.stop),
            seed=self.seed,
            logprobs=logprobs,
        )


class TextRequest(Generation):
    prompt: list[Any] = Field(min_length=1, description="Texts, or lists of token ids.")
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        def is_list_of(kind: type, items: Any) -> bool:
            return isinstance(items, list) and all(type(item) is kind for item in items)

        if isinstance(prompt, str) or (prompt and is_list_of(int, prompt)):
            return [prompt]
        if is_list_of(str, prompt) or (
            is_list_of(list, prompt) and all(is_list_of(int, ids) for ids in prompt)
        ):
            return prompt
        raise ValueError("give a text, a list of token ids, or a list of either")

    def sampling(self, limit: int) -> Sampling:
        if self.echo and self.logprobs is not None:
            message = "echo with logprobs isn't supported. `nanochat score` scores a text."
            raise Failure(400, message, "unsupported_parameter", "echo")
        length = self._length("max_tokens", 16, limit, len(self.prompt) * self.n)
        return self._sampling(length, self.logprobs)

    def prompts(self, tokenizer: Tokenizer) -> list[list[int]]:
        bos = [tokenizer.control.bos]
        return [
            text_prompt(one, tokenizer) if isinstance(one, str) else bos * (one[:1] != bos) + one
            for one in self.prompt
        ]


class ChatRequest(Generation):
    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)

    def sampling(self, limit: int) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise Failure(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        name = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        length = self._length(name, Sampling.max_tokens, limit, self.n)
        return self._sampling(length, self.top_logprobs if self.logprobs else None)

    def conversation(self) -> list[Message]:
        """The model knows system text only at the start of the first message."""
        messages = [_as_ours(message, number) for number, message in enumerate(self.messages, 1)]
        for number, message in enumerate(messages, 1):  # before they move, for the right number
            check_message(message, f"messages, message {number}")
        return sorted(messages, key=lambda message: message["role"] != "system")


def _as_ours(message: dict[str, Any], number: int) -> Message:
    for field in ("tool_calls", "function_call", "audio"):
        if message.get(field):
            problem = f"messages, message {number}: {field} isn't supported. Remove it."
            raise Failure(400, problem, "unsupported_parameter", "messages")
    role, content, parts = (message.get(key) for key in ("role", "content", "parts"))
    if role not in ("system", "developer", "user", "assistant"):
        problem = "the role must be system, developer, user or assistant"
        raise Failure(400, f"messages, message {number}: {problem}.", param="messages")
    if role == "assistant" and content is None:
        content = message.get("refusal") or ""
    # A reply of ours that comes back keeps its calculator calls, unless its text was edited.
    if isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
        prose = "".join(str(part.get("text")) for part in parts if part.get("type") == "text")
        content = parts if prose == content else content
    return {"role": "system" if role == "developer" else role, "content": content}

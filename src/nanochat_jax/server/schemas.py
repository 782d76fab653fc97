"""The requests that the server takes: OpenAI's, without what it can't honour."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from nanochat_jax.config import MOST_LOGPROBS, Sampling
from nanochat_jax.data.conversations import Message, check_message
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.inference.text import text_prompt
from nanochat_jax.server.failures import Failure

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
        return {
            name: value
            for name, value in fields.items()
            if name not in IGNORED and value not in (None, *SWITCHED_OFF.get(name, ()))
        }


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
    stop: list[Stop] = Field([], max_length=4)
    seed: int | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def _sampling(self, default: int, limit: int, logprobs: int | None) -> Sampling:
        if self.max_tokens and self.max_tokens > limit:
            message = f"This server generates at most {limit:,} tokens for a choice. Ask for fewer."
            raise Failure(400, message, param="max_tokens")
        return Sampling(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            max_tokens=self.max_tokens or min(default, limit),
            stop=tuple(self.stop),
            seed=self.seed,
            logprobs=logprobs,
        )


class TextRequest(Generation):
    prompt: list[str] | list[list[int]] = Field(min_length=1)
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        if isinstance(prompt, str):
            return [prompt]
        if not isinstance(prompt, list):
            raise ValueError("give a text, a list of token ids, or a list of either")
        return [prompt] if prompt and isinstance(prompt[0], int) else prompt

    def sampling(self, limit: int) -> Sampling:
        if self.echo and self.logprobs is not None:
            message = "echo with logprobs isn't supported. `nanochat score` scores a text."
            raise Failure(400, message, "unsupported_parameter", "echo")
        return self._sampling(16, limit, self.logprobs)

    def prompts(self, tokenizer: Tokenizer) -> list[list[int]]:
        bos = [tokenizer.control.bos]
        return [
            text_prompt(one, tokenizer) if isinstance(one, str) else bos * (one[:1] != bos) + one
            for one in self.prompt
        ]


class ChatRequest(Generation):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)

    def sampling(self, limit: int) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise Failure(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        newer = self.model_copy(
            update={"max_tokens": self.max_completion_tokens or self.max_tokens}
        )
        return newer._sampling(
            Sampling.max_tokens, limit, self.top_logprobs if self.logprobs else None
        )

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
    # A reply of ours that comes back keeps its calculator calls, unless its text was edited.
    if isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
        prose = "".join(str(part.get("text")) for part in parts if part.get("type") == "text")
        content = parts if prose == content else content
    return {"role": "system" if role == "developer" else role, "content": content}

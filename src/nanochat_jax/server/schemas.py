"""The bodies of the requests that the server takes, which pydantic checks.

They are OpenAI's. A field that the server can't honour is refused, and never silently ignored.
"""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from nanochat_jax.config import MOST_LOGPROBS, Sampling
from nanochat_jax.data.chat_format import Message, check_message
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.inference.generation import text_prompt
from nanochat_jax.server.middleware import Failure

# These say who asks or how to bill, and never change a reply.
IGNORED = {
    "user",
    "safety_identifier",
    "metadata",
    "service_tier",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "include_obfuscation",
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
DEFAULT_TEXT_TOKENS = 16  # OpenAI's default for /v1/completions

Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _Strict(BaseModel):
    """A JSON object that may hold no unknown field and no value of another type."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: Any) -> Any:
        """Drops the fields that ask for nothing, and all unknown fields but the first."""
        if not isinstance(fields, dict):
            return fields
        active = {
            name: value
            for name, value in fields.items()
            if name not in IGNORED and value not in (None, *SWITCHED_OFF.get(name, ()))
        }
        # One fault is reported. Listing thousands would hold up every other client.
        known = cls.model_fields
        for name in active:
            if name not in known:
                return {kept: active[kept] for kept in (*known, name) if kept in active}
        return active


class StreamOptions(_Strict):
    include_usage: bool = False


class GenerationRequest(_Strict):
    """The fields that both completion routes take."""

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

    def _max_tokens(self, field: str, default: int, limit: int, choices: int) -> int:
        """Returns the most tokens for each choice, as the request's `field` gives them.

        The server's `limit` is on all the choices together, since a reply is held in memory.
        """
        max_tokens = getattr(self, field) or min(default, limit)
        if max_tokens * choices > limit:
            message = f"This server generates at most {limit:,} tokens for a request"
            raise Failure(400, f"{message}, over all its choices. Lower {field}.", param=field)
        return max_tokens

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


class TextRequest(GenerationRequest):
    """A request to /v1/completions, which continues texts."""

    prompt: list[Any] = Field(min_length=1, description="Texts, or lists of token ids.")
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        """Turns a single prompt into a list of one."""
        if isinstance(prompt, str) or (prompt and _is_list_of(int, prompt)):
            return [prompt]
        if _is_list_of(str, prompt):
            return prompt
        if _is_list_of(list, prompt) and all(_is_list_of(int, ids) for ids in prompt):
            return prompt
        raise ValueError("give a text, a list of token ids, or a list of either")

    def sampling(self, limit: int) -> Sampling:
        """Returns the settings for sampling. `limit` is the server's, on new tokens."""
        if self.echo and self.logprobs is not None:
            message = "echo with logprobs isn't supported. `nanochat score` scores a text."
            raise Failure(400, message, "unsupported_parameter", "echo")
        choices = len(self.prompt) * self.n
        max_tokens = self._max_tokens("max_tokens", DEFAULT_TEXT_TOKENS, limit, choices)
        return self._sampling(max_tokens, self.logprobs)

    def prompts(self, tokenizer: Tokenizer) -> list[list[int]]:
        """Returns each prompt as token ids that start with the BOS token."""
        bos = tokenizer.control.bos
        prompts = []
        for prompt in self.prompt:
            if isinstance(prompt, str):
                prompts.append(text_prompt(prompt, tokenizer))
            elif prompt[:1] == [bos]:
                prompts.append(prompt)
            else:
                prompts.append([bos, *prompt])
        return prompts


class ChatRequest(GenerationRequest):
    """A request to /v1/chat/completions, which answers a conversation."""

    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)

    def sampling(self, limit: int) -> Sampling:
        """Returns the settings for sampling. `limit` is the server's, on new tokens."""
        if self.top_logprobs and not self.logprobs:
            raise Failure(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        field = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        max_tokens = self._max_tokens(field, Sampling.max_tokens, limit, self.n)
        return self._sampling(max_tokens, self.top_logprobs if self.logprobs else None)

    def conversation(self) -> list[Message]:
        """Returns the checked messages, with any system messages moved to the front.

        The model knows system text only at the start of the first message.
        """
        messages = [
            _from_openai(message, number) for number, message in enumerate(self.messages, 1)
        ]
        for number, message in enumerate(messages, 1):  # before they move, for the right number
            check_message(message, f"messages, message {number}")
        return sorted(messages, key=lambda message: message["role"] != "system")


def _from_openai(message: dict[str, Any], number: int) -> Message:
    """Converts one of OpenAI's messages to our chat format. `number` is its place, for errors."""
    for field in ("tool_calls", "function_call", "audio"):
        if message.get(field):
            problem = f"messages, message {number}: {field} isn't supported. Remove it."
            raise Failure(400, problem, "unsupported_parameter", "messages")
    role = message.get("role")
    if role not in ("system", "developer", "user", "assistant"):
        problem = "the role must be system, developer, user or assistant"
        raise Failure(400, f"messages, message {number}: {problem}.", param="messages")
    content = message.get("content")
    if role == "assistant" and content is None:
        content = message.get("refusal") or ""
    # A reply of ours that comes back keeps its calculator calls, unless its text was edited.
    parts = message.get("parts")
    if isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
        prose = "".join(str(part.get("text")) for part in parts if part.get("type") == "text")
        if prose == content:
            content = parts
    return {"role": "system" if role == "developer" else role, "content": content}


def _is_list_of(kind: type, items: Any) -> bool:
    return isinstance(items, list) and all(type(item) is kind for item in items)

"""The bodies of the requests that the server takes, which pydantic checks.

They are OpenAI's. A field that the server can't honour is refused, unless it asks for nothing.
"""

import copy
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from nanochat_jax.config import MOST_LOGPROBS, Sampling
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.inference.steering import Constraints
from nanochat_jax.server.middleware import Failure
from nanochat_jax.server.neutral import drop_neutral

DEFAULT_TEXT_TOKENS = 16  # OpenAI's default for /v1/completions
MOST_TOOLS = 128  # as at OpenAI
NO_LIMIT = -1  # as max_tokens, in llama.cpp and LM Studio

Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Prompt(NamedTuple):
    ids: list[int]
    start: int  # of the client's own, which may follow a BOS token of ours


class _Strict(BaseModel):
    """A JSON object that may hold no unknown field and no value of another type."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: Any) -> Any:
        """Drops the fields that ask for nothing, and all unknown fields but the first."""
        if not isinstance(fields, dict):
            return fields
        known = cls.model_fields
        active = drop_neutral(fields, known)
        for name, value in active.items():
            if isinstance(value, float) and value.is_integer():  # 5.0 is JSON's integer too
                active[name] = int(value)
        # One fault is reported. Listing thousands would hold up every other client.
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
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    max_tokens: int | None = Field(None, ge=NO_LIMIT)
    stop: list[Stop] = Field([], max_length=4, fail_fast=True)
    seed: int | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, list):
            return stops
        return [text for text in stops if text not in ("", None)]  # as a form's empty field gives

    def constraints(self, tokenizer: Tokenizer, matcher: Any = None) -> Constraints:
        last = tokenizer.vocab_size - 1
        for key in self.logit_bias:
            if not (key.isascii() and key.isdecimal() and len(key) < 10 and int(key) <= last):
                message = f"logit_bias: {key!r:.40} is no token id from 0 to {last:,}."
                raise Failure(400, message, param="logit_bias")
        return Constraints({int(key): bias for key, bias in self.logit_bias.items()}, matcher)

    def _max_tokens(self, field: str, default: int, limit: int, choices: int) -> int:
        """Returns the most tokens for each choice, as the request's `field` gives them.

        The server's `limit` is on all the choices together, since a reply is held in memory.
        """
        max_tokens = getattr(self, field)
        if max_tokens is None:
            max_tokens = min(default, limit)
        elif max_tokens == NO_LIMIT:
            max_tokens = max(1, limit // choices)
        if max_tokens * choices > limit:
            message = f"This server generates at most {limit:,} tokens for a request"
            if choices > 1:
                message += ", over all its choices"
            raise Failure(400, f"{message}. Lower {field}.", param=field)
        return max_tokens

    def _sampling(self, max_tokens: int, logprobs: int | None) -> Sampling | None:
        if not max_tokens:
            return None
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
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
        )


class TextRequest(GenerationRequest):
    """A request to /v1/completions, which continues texts."""

    prompt: list[Any] = Field([""], min_length=1, description="Texts, or lists of token ids.")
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

    @field_validator("logprobs", mode="before")
    @classmethod
    def _as_count(cls, logprobs: Any) -> Any:
        """Takes chat's `false`, from clients that send the same settings to both routes."""
        return None if logprobs is False else logprobs

    def sampling(self, limit: int) -> Sampling | None:
        """Returns the settings for sampling, or None if no token is wanted.

        `limit` is the server's, on new tokens.
        """
        choices = len(self.prompt) * self.n
        max_tokens = self._max_tokens("max_tokens", DEFAULT_TEXT_TOKENS, limit, choices)
        return self._sampling(max_tokens, self.logprobs)

    def prompts(self, tokenizer: Tokenizer) -> list[Prompt]:
        """Returns each prompt as token ids, after a BOS token where the model wants one."""
        prompts = []
        for prompt in self.prompt:
            ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            adds_bos = not ids or (tokenizer.adds_bos and ids[0] != tokenizer.bos)
            prompts.append(Prompt([tokenizer.bos, *ids], 1) if adds_bos else Prompt(ids, 0))
        return prompts


class ChatRequest(GenerationRequest):
    """A request to /v1/chat/completions, which answers a conversation."""

    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=NO_LIMIT)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    continue_final_message: bool = True  # if that is the assistant's. The name is vLLM's
    chat_template_kwargs: dict[str, bool] = {}  # such as Qwen3's enable_thinking
    # `structure.py` checks these.
    response_format: dict[str, Any] | None = None
    tools: list[Any] = Field([], max_length=MOST_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True

    def with_template_variables(self, tokenizer: Tokenizer) -> Tokenizer:
        """Returns the tokenizer for this request's prompt."""
        if not tokenizer.template:
            if any(self.chat_template_kwargs.values()):
                message = "chat_template_kwargs is for an imported model's template. Remove it."
                raise Failure(400, message, "unsupported_parameter", "chat_template_kwargs")
            return tokenizer
        changed = copy.copy(tokenizer)
        changed.template = tokenizer.template.with_variables(self.chat_template_kwargs)
        return changed

    def sampling(self, limit: int) -> Sampling | None:
        """Returns the settings for sampling, or None for no token. `limit` is the server's."""
        if self.top_logprobs and not self.logprobs:
            raise Failure(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        field = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        max_tokens = self._max_tokens(field, Sampling.max_tokens, limit, self.n)
        return self._sampling(max_tokens, self.top_logprobs if self.logprobs else None)


def _is_list_of(kind: type, items: Any) -> bool:
    return isinstance(items, list) and all(type(item) is kind for item in items)

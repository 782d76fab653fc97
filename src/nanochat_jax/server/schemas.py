"""The requests that the server takes: a subset of OpenAI's. Any other field is refused."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from nanochat_jax.config import Sampling


class Generation(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None  # a server has one model, whatever a client calls it
    stream: bool | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=1)
    seed: int | None = None
    user: str | None = None
    # Clients send these at the values that change nothing.
    n: Literal[1] | None = None
    top_p: float | None = Field(None, ge=1, le=1)

    def sampling(self) -> Sampling:
        return Sampling(
            temperature=1.0 if self.temperature is None else self.temperature,
            top_k=self.top_k or 0,
            max_tokens=self.max_tokens or Sampling.max_tokens,
            seed=self.seed,
        )


class TextRequest(Generation):
    prompt: str


class ChatRequest(Generation):
    messages: list[dict[str, Any]]

"""Lets EleutherAI's lm-evaluation-harness evaluate a run. It needs the `lm-eval` extra.

The harness makes three kinds of request. The scorer answers the two for log-likelihoods, and the
engine answers the one for generation.
"""

import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from nanochat_jax.config import EngineConfig, Sampling
from nanochat_jax.errors import UserError, require
from nanochat_jax.evals.core import common_prefix_length
from nanochat_jax.evals.likelihood import (
    Continuation,
    ContinuationScore,
    document_ids,
    score_continuations,
)
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import complete, text_prompt
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.runtime.console import Progress, say


def run_harness(model: TrainedModel, arguments: list[str]) -> None:
    """Runs the harness's own command on the model. `arguments` are those of `lm-eval run`."""

    @register_model("nanochat-jax")
    class Loaded(HarnessModel):
        def __init__(self, **_: Any) -> None:
            super().__init__(model)

    original_argv = sys.argv
    sys.argv = ["lm-eval", "run", "--model", "nanochat-jax", *arguments]
    try:
        cli_evaluate()
    finally:
        sys.argv = original_argv


class HarnessModel(LM):
    """A trained model behind the harness's interface.

    Every text is plain text, as for `generate`.
    """

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.model = model

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Returns each continuation's log-likelihood, and whether greedy decoding gives it."""
        scores = self._score([request.args for request in requests])
        self._report_cropped([score.is_cropped for score in scores])
        results = [(-score.nats, score.is_greedy) for score in scores]
        return self._cached("loglikelihood", requests, results)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Returns the log-likelihood of each whole text."""
        scores = self._score([("", request.args[0]) for request in requests])
        return self._cached("loglikelihood_rolling", requests, [-score.nats for score in scores])

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """Continues each prompt. Those with the same settings are decoded together."""
        prompts = [text_prompt(request.args[0], self.model.tokenizer) for request in requests]
        context = self.model.config.context
        engine = Engine(self.model, EngineConfig())
        self._report_cropped([len(prompt) > context for prompt in prompts])
        groups: dict[Sampling, list[int]] = {}
        seed = random.getrandbits(32)  # the harness seeds this
        for index, request in enumerate(requests):
            groups.setdefault(_sampling(request.args[1], seed), []).append(index)
        texts = [""] * len(requests)
        for sampling, indices in groups.items():
            replies = complete(engine, [prompts[index][-context:] for index in indices], sampling)
            for index, reply in zip(indices, replies, strict=True):
                texts[index] = reply.text
        return self._cached("generate_until", requests, texts)

    def apply_chat_template(self, *_: Any, **__: Any) -> str:
        raise UserError(
            "The harness passes text, and text never becomes a control token. "
            "Leave out --apply_chat_template, or use nanochat eval for chat tasks."
        )

    @property
    def tokenizer_name(self) -> str:
        return self.model.tokenizer.fingerprint

    def _score(self, pairs: Sequence[tuple[str, str]]) -> list[ContinuationScore]:
        """Scores the second text of each pair as the continuation of the first."""
        tokenizer = self.model.tokenizer

        def continuations() -> Iterator[Continuation]:
            for done, (context, continuation) in enumerate(pairs):
                progress.show(f"Scoring: {done:,} of {len(pairs):,}")
                # A closing space belongs to the continuation's first token.
                encode = text_prompt if context.strip() else document_ids
                prompt = encode(context.rstrip(), tokenizer)
                ids = encode(context + continuation, tokenizer)
                yield Continuation(ids, max(1, common_prefix_length([prompt, ids])))

        with Progress() as progress:
            return score_continuations(self.model, continuations())

    def _report_cropped(self, cropped: list[bool]) -> None:
        if any(cropped):
            say(
                f"Note: {sum(cropped):,} of {len(cropped):,} requests were longer than the context "
                f"of {self.model.config.context:,} tokens, and kept their ends."
            )

    def _cached(self, kind: str, requests: list[Instance], results: list[Any]) -> list[Any]:
        """Puts the results in the harness's cache, and returns them."""
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial(kind, request.args, result)
        return results


def _sampling(gen_kwargs: dict[str, Any], seed: int) -> Sampling:
    """Translates the harness's generation settings into the engine's."""
    settings = dict(normalize_gen_kwargs(gen_kwargs))
    is_sampled = settings.pop("do_sample")
    temperature = settings.pop("temperature", 1.0)
    sampling = Sampling(
        temperature=temperature if is_sampled else 0,
        top_k=settings.pop("top_k", 0),
        top_p=settings.pop("top_p", 1.0),
        max_tokens=settings.pop("max_gen_toks"),
        stop=tuple(stop for stop in settings.pop("until") if stop),
        seed=seed,
    )
    require(not settings, f"The engine has no setting {', '.join(settings)}. Leave that out.")
    return sampling

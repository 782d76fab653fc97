"""A run as a model of lm-evaluation-harness. It needs the `lm-eval` extra."""

import random
import sys
from collections.abc import Sequence
from typing import Any

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from nanochat_jax.config import EngineConfig, Sampling
from nanochat_jax.errors import UserError, require
from nanochat_jax.evals.core import shared_start
from nanochat_jax.evals.likelihood import Span, Verdict, judge
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import complete, text_prompt
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.runtime.console import Progress, say


class HarnessModel(LM):
    """Every text is plain text after a bos, as for `score` and `generate`."""

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.model = model

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        verdicts = self._judge([request.args for request in requests])
        self._count_cropped([verdict.is_cropped for verdict in verdicts])
        results = [(-verdict.nats, verdict.is_greedy) for verdict in verdicts]
        return self._cached("loglikelihood", requests, results)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        verdicts = self._judge([("", request.args[0]) for request in requests])
        return self._cached("loglikelihood_rolling", requests, [-one.nats for one in verdicts])

    def generate_until(self, requests: list[Instance]) -> list[str]:
        prompts = [text_prompt(request.args[0], self.model.tokenizer) for request in requests]
        context, engine = self.model.config.context, Engine(self.model, EngineConfig())
        self._count_cropped([len(prompt) > context for prompt in prompts])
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

    def _judge(self, pairs: Sequence[tuple[str, str]]) -> list[Verdict]:
        def span(done: int, context: str, continuation: str) -> Span:
            progress.show(f"Scoring: {done:,} of {len(pairs):,}")
            # A closing space belongs to the continuation's first token.
            texts = context.rstrip(), context + continuation
            before, whole = (text_prompt(text, self.model.tokenizer) for text in texts)
            return Span(whole, shared_start([before, whole]))

        with Progress() as progress:
            return judge(self.model, (span(done, *pair) for done, pair in enumerate(pairs)))

    def _count_cropped(self, cropped: list[bool]) -> None:
        if any(cropped):
            say(
                f"Note: {sum(cropped):,} of {len(cropped):,} requests were longer than the context "
                f"of {self.model.config.context:,} tokens, and kept their ends."
            )

    def _cached(self, kind: str, requests: list[Instance], results: list[Any]) -> list[Any]:
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial(kind, request.args, result)
        return results


def run_harness(model: TrainedModel, arguments: list[str]) -> None:
    """`arguments` are those of `lm-eval run`."""

    @register_model("nanochat-jax")
    class Loaded(HarnessModel):
        def __init__(self, **_: Any) -> None:
            super().__init__(model)

    before, sys.argv = sys.argv, ["lm-eval", "run", "--model", "nanochat-jax", *arguments]
    try:
        cli_evaluate()
    finally:
        sys.argv = before


def _sampling(asked: dict[str, Any], seed: int) -> Sampling:
    settings = dict(normalize_gen_kwargs(asked))
    is_sampled, temperature = settings.pop("do_sample"), settings.pop("temperature", 1.0)
    sampling = Sampling(
        temperature=temperature if is_sampled else 0,
        top_k=settings.pop("top_k", 0),
        top_p=settings.pop("top_p", 1.0),
        max_tokens=settings.pop("max_gen_toks"),
        stop=tuple(filter(None, settings.pop("until"))),
        seed=seed,
    )
    require(not settings, f"The engine has no setting {', '.join(settings)}. Leave that out.")
    return sampling

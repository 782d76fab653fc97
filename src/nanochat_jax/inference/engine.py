"""The one engine: add a request, take a step, cancel. Requests join and leave at any step."""

import itertools
from dataclasses import replace

from nanochat_jax.config import EngineConfig, ModelConfig, Sampling
from nanochat_jax.errors import PromptTooLong, require
from nanochat_jax.inference.model_runner import Runner, lay_out
from nanochat_jax.inference.reply import Output, Reply
from nanochat_jax.inference.sampling import pack
from nanochat_jax.inference.scheduler import Piece, Request, Scheduler
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.kernels.selection import choose_decoding
from nanochat_jax.model.params import Params
from nanochat_jax.runtime.console import say_once
from nanochat_jax.runtime.eager import is_eager

ONE_AT_A_TIME = EngineConfig(rows=1)


def check_prompt(prompt: list[int], config: ModelConfig) -> None:
    if len(prompt) > config.context:
        raise PromptTooLong(
            f"The prompt takes {len(prompt):,} tokens with its bos, and the model's context "
            f"is {config.context:,}. Shorten it."
        )
    # The device would clamp an id that is out of range, and say nothing.
    is_valid = bool(prompt) and 0 <= min(prompt) <= max(prompt) < config.vocab_size
    require(is_valid, f"A prompt needs at least one id, each from 0 to {config.vocab_size - 1}.")


class Engine:
    def __init__(self, model: TrainedModel, config: EngineConfig = ONE_AT_A_TIME) -> None:
        compute, warnings = choose_decoding(
            model.config, model.compute, config.decoding, config.page_size
        )
        if warnings or compute.decoding != "xla":
            say_once(f"Note: {warnings[0]}" if warnings else "Decoding by the paged kernel.")
        model = replace(model, compute=compute)
        self.model, self.layout = model, lay_out(model, config)
        self.scheduler = Scheduler(self.layout, config.share_prefixes)
        self._runner = Runner(model, self.layout)
        self._requests: dict[int, tuple[Request, Reply]] = {}
        self._ids = itertools.count()

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def __contains__(self, request: int) -> bool:
        return request in self._requests

    def warm_up(self) -> None:
        """Compiles every shape now. Otherwise each is compiled when it is first needed."""
        if not is_eager():  # a breakpoint would stop at the padding
            self._runner.warm_up()

    def set_weights(self, params: Params) -> None:
        """Other weights for the same model, between requests. Nothing is compiled again."""
        assert not self.busy, "a running request's pages belong to the old weights"
        self.model = replace(self.model, params=params)
        self._runner.set_model(self.model)
        self.scheduler.forget_cache()

    def check(self, prompt: list[int]) -> None:
        check_prompt(prompt, self.model.config)

    def add(self, prompt: list[int], sampling: Sampling, tools: bool = False) -> int:
        """Queues a prompt, which starts with a bos, and returns the id of the request.

        With `tools`, the calculator answers the model's calls.
        """
        self.check(prompt)
        request = Request(
            next(self._ids), list(prompt), sampling, pack(sampling, sampling.draw_seed())
        )
        reply = Reply(request.id, self.model.tokenizer, sampling, tools)
        self._requests[request.id] = request, reply
        self.scheduler.waiting.append(request)
        return request.id

    def cancel(self, request: int) -> None:
        """Frees a request's row and pages. One that has already ended is left alone."""
        if request in self._requests:
            self.scheduler.remove(self._requests.pop(request)[0])

    def step(self) -> list[Output]:
        """Reads a few chunks of new prompts, and adds a token to each request past its prompt.

        If it raises, the running requests are gone, and those that were waiting can go on.
        """
        try:
            plan = self.scheduler.plan()
            for source, target in plan.copies:
                self._runner.copy_page(source, target)
            return self._run(plan.prefill, self.layout.chunk) + self._run(plan.decode, 1)
        except BaseException:  # Ctrl-C too: the device may have consumed the cache
            self._runner.forget_cache()
            self.scheduler.forget_cache()
            self._requests = {r.id: self._requests[r.id] for r in self.scheduler.waiting}
            raise

    def _run(self, pieces: list[Piece], length: int) -> list[Output]:
        outputs: list[Output] = []
        if not pieces:
            return outputs
        sampled = self._runner.start(pieces, length)
        for piece in pieces:  # while the device works
            self.scheduler.advance(piece)
        for (request, _, end), (token, logprobs) in zip(pieces, sampled(), strict=True):
            if end < len(request.ids):
                continue
            request.counts[token] = request.counts.get(token, 0) + 1
            for output in self._requests[request.id][1].add(token, logprobs):
                request.ids.append(output.token)
                outputs.append(output)
            if output.finish_reason:
                self.cancel(request.id)
        return outputs

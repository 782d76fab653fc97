"""The inference engine, which serves every command that generates: add a request, step, cancel.

It does continuous batching: requests join and leave the batch at any step. In a step,

1. the scheduler (`scheduler.py`) picks the tokens to run, and gives them pages of the KV cache;
2. the model runner (`model_runner.py`) runs the model and samples, once for the chunks of new
   prompts (prefill) and once for the requests that are past their prompts (decoding);
3. each request's `Reply` (`reply.py`) turns its new token into text, and says when it has ended.

The engine runs ahead: before it waits for a step's tokens, it starts the next step's decoding,
which takes them on the device. If a request then ends or calls a tool, its row of that pass is
ignored. A request that is admitted in the meantime joins the pass after it.
"""

import itertools
from dataclasses import replace

from nanochat_jax.config import EngineConfig, ModelConfig, Sampling
from nanochat_jax.errors import PromptTooLong, require
from nanochat_jax.inference.full_passes import FullPassRunner
from nanochat_jax.inference.model_runner import ModelRunner, Pass, choose_layout
from nanochat_jax.inference.reply import Output, Reply
from nanochat_jax.inference.sampling import pack
from nanochat_jax.inference.scheduler import Piece, Request, Scheduler
from nanochat_jax.inference.steering import Constraints, Steering
from nanochat_jax.inference.tools import Toolbox
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.cache_check import how_it_decodes
from nanochat_jax.model.kernels.selection import choose_decoding
from nanochat_jax.model.params import Params
from nanochat_jax.runtime.console import say_once
from nanochat_jax.runtime.eager import is_eager

ONE_AT_A_TIME = EngineConfig(rows=1)


class Engine:
    """Generates for many requests at once, with one model on one device."""

    def __init__(self, model: TrainedModel, config: EngineConfig = ONE_AT_A_TIME) -> None:
        why_slow, self._slides = how_it_decodes(model.config, model.compute.platform)
        if why_slow:
            say_once(f"Note: {why_slow}")
        compute, warnings = choose_decoding(
            model.config, model.compute, config.decoding, config.page_size
        )
        if warnings:
            say_once(f"Note: {warnings[0]}")
        elif compute.decoding != "xla":
            say_once("Decoding by the paged kernel.")
        self.model = replace(model, compute=compute)
        self.layout = choose_layout(self.model, config, has_cache=not why_slow)
        self.scheduler = Scheduler(self.layout, config.share_prefixes)
        self._runner = (FullPassRunner if why_slow else ModelRunner)(self.model, self.layout)
        self._requests: dict[int, tuple[Request, Reply]] = {}  # waiting or running, by id
        self._ids = itertools.count()
        # A breakpoint should see only real steps. A pass that ran ahead may be dropped, and a
        # recurrence can't take its token back.
        self.runs_ahead = not (is_eager() or why_slow or self.layout.is_recurrent)
        self._ahead: Pass | None = None  # the next step's decoding, if it has been started

    @property
    def busy(self) -> bool:
        """Whether any request is waiting or running."""
        return bool(self._requests)

    def __contains__(self, request: int) -> bool:
        return request in self._requests

    def warm_up(self) -> None:
        """Compiles every shape now. Otherwise each is compiled when it is first needed."""
        if not is_eager():  # a breakpoint would stop at the padding
            self._runner.warm_up()

    def set_weights(self, params: Params) -> None:
        """Swaps in new weights for the same model, between requests. Nothing is compiled again."""
        assert not self.busy, "a running request's pages belong to the old weights"
        self.model = replace(self.model, params=params)
        self._runner.set_model(self.model)
        self.scheduler.forget_cache()

    def check(self, prompt: list[int]) -> None:
        check_prompt(prompt, self.model.config)

    def add(
        self,
        prompt: list[int],
        sampling: Sampling,
        tools: Toolbox | None = None,
        constraints: Constraints | None = None,
    ) -> int:
        """Queues a prompt, and returns the id of the request. `tools` answer the model's calls."""
        self.check(prompt)
        room = self.model.config.context - len(prompt) + 1
        if not self._slides and sampling.max_tokens > room:
            say_once("Note: This model has absolute positions, so a text ends at its context.")
            sampling = replace(sampling, max_tokens=room)
        settings = pack(sampling, sampling.draw_seed())
        steering = Steering.if_needed(sampling, constraints)
        request = Request(next(self._ids), list(prompt), sampling, settings, steering)
        reply = Reply(request.id, self.model.tokenizer, sampling, tools, prompt)
        self._requests[request.id] = request, reply
        self.scheduler.waiting.append(request)
        return request.id

    def cancel(self, request: int) -> None:
        """Frees a request's row and pages. One that has already ended is left alone."""
        if request in self._requests:
            self.scheduler.remove(self._requests.pop(request)[0])

    def step(self) -> list[Output]:
        """Prefills a few chunks of new prompts, and decodes a token for every other request.

        If it raises, the running requests are gone, and those that were waiting can go on.
        """
        try:
            return self._step()
        except BaseException:  # Ctrl-C too: the device may have consumed the KV cache
            self._ahead = None
            self._runner.forget_cache()
            self.scheduler.forget_cache()
            self._requests = {
                request.id: self._requests[request.id] for request in self.scheduler.waiting
            }
            raise

    def _step(self) -> list[Output]:
        scheduler, runner = self.scheduler, self._runner
        ahead, self._ahead = self._ahead, None
        preemptions = scheduler.totals.preemptions
        plan = scheduler.plan()
        if scheduler.totals.preemptions > preemptions:  # a request may be back, with other pages
            ahead = None

        for source, target in plan.copies:
            runner.copy_page(source, target)
        outputs = []
        if plan.prefill:
            prefill = runner.start(plan.prefill, self.layout.chunk)
            for piece in plan.prefill:  # while the device works
                scheduler.advance(piece)
            if not self.layout.decodes_last:  # or no token of it is needed, so nothing waits for it
                outputs += self._deliver(prefill, plan.prefill)
        if plan.decode:
            outputs += self._decode(plan.decode, ahead)
        if self._ahead and not self.busy and self.model.compute.platform == "cpu":
            self._ahead.tokens.block_until_ready()  # so that an idle engine leaves the cores alone
        return outputs

    def _decode(self, pieces: list[Piece], ahead: Pass | None) -> list[Output]:
        """Decodes the pieces. If the pass `ahead` has some of them, the others wait for a step."""
        if ahead and (started := [piece for piece in pieces if piece in ahead.row_of]):
            decoding, pieces = ahead, started
        else:
            decoding = self._runner.start(pieces, 1)
        for piece in pieces:  # while the device works
            self.scheduler.advance(piece)
        if self.runs_ahead:
            self._ahead = self._runner.start_after(decoding, self.scheduler.plan_ahead())
        return self._deliver(decoding, pieces)

    def _deliver(self, started: Pass, pieces: list[Piece]) -> list[Output]:
        """Waits for a forward pass, and hands the token after each piece to its request."""
        outputs: list[Output] = []
        sampled = self._runner.wait(started, pieces)
        for (request, _, end), (token, logprobs) in zip(pieces, sampled, strict=True):
            if end < len(request.ids):  # more of its prompt is to come, so the token is not needed
                continue
            _, reply = self._requests[request.id]
            for output in reply.add(token, logprobs):
                request.ids.append(output.token)
                outputs.append(output)
            if request.steering and request.steering.has_given_up:  # so it didn't end by itself
                output = outputs[-1] = output._replace(finish_reason="length")
            elif request.steering:
                request.steering.add(token)
            if output.finish_reason:
                self.cancel(request.id)
        return outputs


def check_prompt(prompt: list[int], config: ModelConfig) -> None:
    """Refuses a prompt that is empty, is longer than the context, or has an unknown id."""
    if len(prompt) > config.context:
        raise PromptTooLong(
            f"The prompt takes {len(prompt):,} tokens, and the model's "
            f"context is {config.context:,}. Shorten it."
        )
    # The device would clamp an id that is out of range, and say nothing.
    is_valid = bool(prompt) and 0 <= min(prompt) <= max(prompt) < config.vocab_size
    require(is_valid, f"A prompt needs at least one id, each from 0 to {config.vocab_size - 1}.")

"""The validation of pretraining and SFT: the loss on held-out text, and a sample to read."""

from dataclasses import dataclass, replace
from typing import Any

from nanochat_jax.config import MonitorConfig, Sampling
from nanochat_jax.data.packing import Documents
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.evals.chat import transcript
from nanochat_jax.evals.likelihood import Likelihood, bits_per_byte_error, validate_each
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import complete
from nanochat_jax.inference.tools import CALCULATOR
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.params import Params
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import say
from nanochat_jax.runtime.devices import release_freed_memory
from nanochat_jax.training.plan import DevicePlan

MID_RUN_BATCHES = 16  # how much text a validation in mid-run reads, by default
SAMPLE_TOKENS = 100
FEW_TOKENS = 1000


@dataclass(frozen=True)
class TextValidation:
    run: Run
    plan: DevicePlan
    tokenizer: Tokenizer
    held_out: dict[str, Documents]  # by the name of each data set
    sample_prompt: list[int]
    monitor: MonitorConfig

    @property
    def warnings(self) -> list[str]:
        if sum(len(documents.tokens) for documents in self.held_out.values()) >= FEW_TOKENS:
            return []
        return [f"Validation has under {FEW_TOKENS:,} tokens, so its loss is rough. See --val."]

    def validate(self, step: int, weights: Params) -> dict[str, Any]:
        """Before the first step and after the last it reads all the text, so the two compare."""
        release_freed_memory()
        model = self.plan.inference_model(weights, self.tokenizer)
        most_tokens = None
        if 0 < step < self.run.steps:
            batch_tokens = self.plan.rows * self.plan.row_length
            most_tokens = self.monitor.val_tokens or MID_RUN_BATCHES * batch_tokens
        record = self._measure_loss(model, step, most_tokens)
        if self.monitor.samples and step > 0 and hosts.is_first():
            release_freed_memory()
            # The KV cache holds a whole context, which may be far longer than any sample.
            context = min(model.config.context, self.plan.row_length + SAMPLE_TOKENS)
            if model.tokenizer.template:
                model = replace(model, config=replace(model.config, context=context))
            record["sample"] = self._sample(Engine(model), step)
        del model
        release_freed_memory()
        return record

    def _measure_loss(
        self, model: TrainedModel, step: int, most_tokens: int | None
    ) -> dict[str, Any]:
        by_document: list[Likelihood] = []
        by_set = {}
        for name, documents in self.held_out.items():
            likelihoods = validate_each(model, documents, most_tokens)
            by_document += likelihoods
            by_set[name] = sum(likelihoods, Likelihood())
        # The sets are pooled without the mixture's weights, so that different mixtures compare.
        total = sum(by_set.values(), Likelihood())

        message = (
            f"Step {step:,}, validation on {total.tokens:,} tokens: loss {total.loss:.4f}, "
            f"perplexity {total.perplexity:.2f}"
        )
        if total.bits_per_byte is not None:
            message += f", {total.bits_per_byte:.4f} bits per byte"
        say(message)
        if len(by_set) > 1:
            say("  " + "; ".join(f"{name}: loss {part.loss:.4f}" for name, part in by_set.items()))

        standard_error, chance = bits_per_byte_error(by_document, model.config)
        return _figures(total) | {
            "val_bpb_error": standard_error,
            "val_bpb_chance": chance,
            "val_documents": len(by_document),
            "val_sets": {name: _figures(part) for name, part in by_set.items()},
        }

    def _sample(self, engine: Engine, step: int) -> str:
        sampling = Sampling(max_tokens=SAMPLE_TOKENS, seed=step)
        tools = None if self.run.is_base else CALCULATOR
        [reply] = complete(engine, [self.sample_prompt], sampling, tools)
        has_bos = self.tokenizer.adds_bos or self.run.is_base
        text = self.tokenizer.decode(self.sample_prompt[has_bos:]) + transcript(reply)
        say(f"  {'Synthetic-text sample' if self.run.is_synthetic else 'Sample'}: {text!r}")
        return text


def _figures(likelihood: Likelihood) -> dict[str, Any]:
    return {
        "val_loss": likelihood.loss,
        "val_perplexity": likelihood.perplexity,
        "val_bpb": likelihood.bits_per_byte,
        "val_tokens": likelihood.tokens,
    }

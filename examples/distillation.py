"""Knowledge distillation (Hinton et al. 2015): learn a teacher run's predictions beside the text.

nanochat pretrain --experiment examples/distillation.py --options.teacher runs/large ...
"""

from dataclasses import dataclass

import jax
import optax
from jaxtyping import Array, Float

from nanochat_jax.experiment import GPT, Batch, log


@dataclass(frozen=True)
class Options:
    teacher: str = ""
    """A run with the same tokenizer, or one of its checkpoints as RUN@STEP."""
    share: float = 0.5
    """The teacher's share of the loss. The text has the rest."""
    temperature: float = 1.0
    """Softens both models' predictions."""


def teachers(options: Options) -> dict[str, str]:
    return {"teacher": options.teacher}  # each is loaded, frozen, and passed to `loss` by name


def loss(model: GPT, batch: Batch, options: Options, teacher: GPT) -> Float[Array, "batch seq"]:
    logits = model.logits(model(batch.inputs)[0])
    taught = teacher.logits(teacher(batch.inputs)[0])
    text = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
    ours, theirs = (jax.nn.log_softmax(x / options.temperature) for x in (logits, taught))
    divergence = optax.losses.kl_divergence_with_log_targets(ours, theirs)
    log("cross_entropy", text)
    log("kl", divergence)
    return (1 - options.share) * text + options.share * options.temperature**2 * divergence

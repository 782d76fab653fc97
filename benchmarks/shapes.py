"""The models that generation is timed on. Their weights are random, and they never end a text."""

import numpy as np

from nanochat_jax.config import ModelConfig
from nanochat_jax.data.tokenizer import CONTROL_COUNT, Tokenizer
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.params import Params
from nanochat_jax.training.checking import random_weights

# Layers, width, heads and vocabulary.
SHAPES = {"small": (4, 128, 4, 256), "middle": (4, 256, 4, 4096), "large": (6, 384, 6, 32768)}
CONTEXT = 512
PROMPT_TOKENS, NEW_TOKENS, TOP_K = 32, 128, 50


def endless_model(shape: str) -> TrainedModel:
    depth, width, heads, vocab = SHAPES[shape]
    config = ModelConfig(depth, width, heads=heads, context=CONTEXT, window_pattern="L")
    config = config.resolve(vocab)
    return endless(config, random_weights(config, np.random.default_rng(0)))


def endless(config: ModelConfig, params: Params) -> TrainedModel:
    # A logit of 0 is never among the top 50.
    params["head.kernel"] = params["head.kernel"].at[:, -CONTROL_COUNT:].set(0)
    words = [f" w{number}".encode() for number in range(config.vocab_size - CONTROL_COUNT)]
    return TrainedModel(config, params, Tokenizer(words, None))


def random_prompt(model: TrainedModel, length: int, rng: np.random.Generator) -> list[int]:
    bos = model.tokenizer.control.bos
    return [bos, *rng.integers(bos, size=length - 1).tolist()]

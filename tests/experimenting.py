"""What the tests of experiments share."""

import textwrap
from dataclasses import replace

import numpy as np
from helpers import ROOT, TINY, full_logits, log_softmax, tiny

from nanochat_jax.config import EngineConfig, Sampling, settings
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.cache_check import random_weights
from nanochat_jax.model.experiments import load_experiment

HEADER = """
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from nanochat_jax.experiment import *
"""
# Without these parts of the model there is less to compile.
BARE = {"rope": False, "smear": False, "backout": False, "layer_scalars": False}
BARE |= {"value_embeddings": "off"}
WITH_MLP = """
class Mine(MLP):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        {init}

    def __call__(self, x):
        y = super().__call__(x)
        {call}
        return y

class Model(GPT):
    def __init__(self, config, dtype, rngs):
        super().__init__(config, dtype, rngs)
        for block in self.blocks:
            block.mlp = Mine(config, rngs)
        {model}
"""


def example(name):
    return str(ROOT / "examples" / f"{name}.py")


def written(folder, source="", init="pass", call="pass", model="pass", name="mine.py"):
    """A file with this source, or with these statements in each MLP and in the model."""
    source = textwrap.dedent(source) or WITH_MLP.format(init=init, call=call, model=model)
    (folder / name).write_text(HEADER + source)
    return str(folder / name)


def config_of(file, steps=6, **changes):
    return settings.override(tiny(steps=steps), {"experiment": file, **changes})


def model_of(file, base=TINY, **changes):
    return load_experiment(replace(base, architecture=file, **changes)).resolve(256)


def decodes_as_its_full_pass(config, **engine_settings):
    """Runs 8 requests of mixed lengths that begin alike, in few pages. Returns the engine."""
    rng = np.random.default_rng(0)
    params = random_weights(config, rng)
    layout = {"rows": 4, "chunk": 5, "page_size": 4, "pages": 24} | engine_settings
    engine = Engine(TrainedModel(config, params, Tokenizer.for_bytes()), EngineConfig(**layout))
    start = rng.integers(200, size=14).tolist()
    prompts = [start[:n] + rng.integers(200, size=m).tolist() for n, m in MIXED]
    sampling = Sampling(temperature=1, top_k=5, max_tokens=24, logprobs=0, seed=1)
    outputs = {engine.add(prompt, sampling): [] for prompt in prompts}
    while engine.busy:
        for output in engine.step():
            outputs[output.request].append(output)
    for prompt, reply in zip(prompts, outputs.values(), strict=True):
        ids = prompt + [output.token for output in reply]
        padded = ids + [0] * (config.context - len(ids))
        expected = log_softmax(full_logits(config, params, padded))
        places = np.arange(len(prompt), len(ids))
        found = [output.logprobs.chosen for output in reply]
        np.testing.assert_allclose(found, expected[places - 1, np.array(ids)[places]], atol=2e-4)
    return engine


MIXED = [(14, 9), (14, 1), (1, 0), (10, 25), (14, 0), (6, 2), (0, 17), (13, 20)]

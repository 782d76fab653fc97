"""`import`: makes an ordinary run of another program's model.

A reader for the format (upstream.py, hf_model.py or plain.py) finds the settings and the tensors.
This file checks that they fit each other, reads the weights, and saves them as a checkpoint.
"""

import hashlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanochat_jax.config import BUILT_IN, LLAMA, ModelConfig, TrainConfig
from nanochat_jax.config.commands import ImportOptions
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.data.upstream_tokenizer import named_tokenizer
from nanochat_jax.errors import UserError, require
from nanochat_jax.interop import hf_model, plain, upstream
from nanochat_jax.interop.folders import Folder
from nanochat_jax.interop.layouts import IncomingModel
from nanochat_jax.model.experiments import load_experiment
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.model.params import Params, param_shapes, parameter_counts
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import DESCRIPTION, Run, start_run
from nanochat_jax.runs.start import finished_result
from nanochat_jax.runtime.console import Progress, say
from nanochat_jax.runtime.devices import select_devices
from nanochat_jax.training.recipe import imported_schedule, pretraining_schedule
from nanochat_jax.training.results import store_model_files

MOST_NAMED = 5  # tensors in a message
USUAL_CONTEXT = 8192  # the KV cache must hold one request of the whole context


def import_run(
    source: str | Path, out: Path, options: ImportOptions | None = None
) -> dict[str, Any]:
    """Writes the model in `source` as the run `out`, and returns that run's result.

    `source` is a folder, or a repository of the hub as OWNER/NAME or OWNER/NAME@REVISION.
    """
    options = options or ImportOptions()
    select_devices("cpu", 1)  # starts JAX, which must come before any other use
    incoming = _read_model(Folder.open(source), options)
    _check_architecture(incoming, options.experiment or options.architecture)
    incoming.model = model = _with_context(incoming, options.context)
    tokenizer = _tokenizer(incoming, options)
    _check_tensors(incoming)
    stage = upstream.STAGES[options.stage] if options.stage else incoming.stage
    if not stage:
        incoming.notes.append(
            "It doesn't say whether it can chat, so it counts as a base model. See --stage."
        )
    weights, digest = _read_weights(incoming)

    # Later stages derive their batch and their rates from this.
    if tokenizer.template or (model.architecture == LLAMA and not incoming.was_exported_here):
        recipe = imported_schedule(model)
    elif incoming.batch_tokens and incoming.batch_tokens % model.context == 0:
        train = TrainConfig(batch_tokens=incoming.batch_tokens, steps=incoming.step)
        recipe = pretraining_schedule(model, train)
    else:
        recipe = pretraining_schedule(model, TrainConfig())
    fixed = {
        "stage": stage or "pretrain",
        "model": asdict(model),
        "seed": 0,
        "data_fingerprint": f"imported {digest} {tokenizer.fingerprint}",
    }
    recorded = {
        "recipe": replace(recipe, steps=incoming.step).stored(),
        "imported": {
            "source": Path(source).name if Path(source).exists() else str(source),
            "format": incoming.format,
        },
        "synthetic": incoming.is_synthetic,
        "lists_tools": incoming.lists_tools,
        "flops_per_token": flops_per_token(model, with_own_loss=False),
    }
    with start_run(out, fixed, recorded) as run:
        if result := finished_result(run):
            return result
        store_model_files(run, tokenizer)
        checkpoints.save(run, incoming.step, {"params": weights}, keep=1, is_frugal=True)
        return run.finish(_result(run, incoming))


def _read_model(folder: Folder, options: ImportOptions) -> IncomingModel:
    """Tells the format by the folder's files, and calls its reader."""
    require(
        DESCRIPTION not in folder.names, f"{folder.label} is a run already, and needs no import."
    )
    if upstream.checkpoints_in(folder):
        return upstream.read(folder, options)
    for name in ("tag", "step", "logit_cap", "window_pattern"):
        flag = f"--{name.replace('_', '-')}"
        require(
            getattr(options, name) is None, f"{flag} is for upstream's checkpoints. Leave it out."
        )
    if plain.DESCRIPTION in folder.names:
        return plain.read(folder)
    require(
        hf_model.CONFIG in folder.names,
        f"{folder.label} holds no model: neither nanochat's model_STEP.pt nor transformers' "
        f"{hf_model.CONFIG}. Name the folder that has them.",
    )
    return hf_model.read(folder)


def _check_architecture(incoming: IncomingModel, file: Path | None) -> None:
    """Loads a model's own architecture, but only from a file that the user has named."""
    if incoming.model.architecture in (None, *BUILT_IN):
        require(not file, "Leave out --experiment.")
        return
    require(
        bool(file),
        f"{incoming.place} has an architecture of its own, which is Python code. Read it, and if "
        "you trust it, name it with --experiment.",
    )
    loaded = load_experiment(replace(incoming.model, architecture=str(file)))
    require(
        loaded.architecture == incoming.model.architecture,
        f"{file} is not the architecture of {incoming.place}.",
    )


def _with_context(incoming: IncomingModel, context: int | None) -> ModelConfig:
    """A Llama computes the same within a shorter context, which takes less memory."""
    model = incoming.model
    if model.architecture != LLAMA:
        require(context is None, "--context is for the Llama family. Leave it out.")
        return model
    is_within = context is None or 1 <= context <= model.context
    require(is_within, f"--context must be from 1 to {model.context:,}.")
    if not context and model.context > USUAL_CONTEXT:
        incoming.notes.append(
            f"The run has a context of {USUAL_CONTEXT:,} tokens, of the model's "
            f"{model.context:,}. --context sets another."
        )
    return replace(model, context=context or min(model.context, USUAL_CONTEXT))


def _tokenizer(incoming: IncomingModel, options: ImportOptions) -> Tokenizer:
    tokenizer = named_tokenizer(options.tokenizer) if options.tokenizer else incoming.tokenizer()
    if tokenizer is None:
        raise UserError(
            f"There is no tokenizer beside {incoming.place}. Name one with --tokenizer."
        )
    require(
        tokenizer.vocab_size == incoming.model.vocab_size,
        f"{incoming.place} has {incoming.model.vocab_size:,} tokens, and the tokenizer "
        f"{tokenizer.vocab_size:,}. Name the right one with --tokenizer.",
    )
    return tokenizer


def _check_tensors(incoming: IncomingModel) -> None:
    """Checks the tensors' names and shapes against the model's, before any is read."""
    layout, tensors = incoming.layout, incoming.tensors
    require(
        incoming.model.depth <= len(tensors), f"{incoming.place} has fewer tensors than layers."
    )
    expected_shapes = {}
    for name, param in param_shapes(incoming.model).items():
        stand_in = np.broadcast_to(0, param.shape)  # it takes no memory
        expected_shapes[layout.name(name)] = layout.theirs(name, stand_in).shape

    faults = [f"{name} is unknown" for name in tensors if name not in expected_shapes]
    faults += [f"{name} is missing" for name in expected_shapes if name not in tensors]
    for name, shape in expected_shapes.items():
        if name in tensors and tensors[name].shape != shape:
            faults.append(f"{name} has the shape {list(tensors[name].shape)}, not {list(shape)}")
    listed = "; ".join(faults[:MOST_NAMED])
    if len(faults) > MOST_NAMED:
        listed += f"; and {len(faults) - MOST_NAMED} more"
    require(
        not faults,
        f"{incoming.place} doesn't fit its settings: {listed}. "
        "It may be from a changed architecture, or its files from different models.",
    )


def _read_weights(incoming: IncomingModel) -> tuple[Params, str]:
    """Returns the weights in float32, and a fingerprint of them."""
    shapes = param_shapes(incoming.model)
    # The largest come first, while there is still room for their copies.
    names = sorted(shapes, key=lambda name: (-shapes[name].size, name))
    device = select_devices("cpu", 1)[0]
    digest = hashlib.sha256()
    weights = {}
    say(f"Reading {incoming.place}.")
    with Progress() as progress:
        for done, name in enumerate(names):
            progress.show(f"Reading tensor {done + 1} of {len(names)}")
            their_name = incoming.layout.name(name)
            array = incoming.layout.ours(name, incoming.tensors[their_name].read())
            dtype = shapes[name].dtype  # float32, but for an experiment's buffer
            is_of_its_kind = jnp.issubdtype(array.dtype, jnp.floating) or array.dtype == dtype
            array = np.array(array, dtype, order="C", copy=None)
            require(
                is_of_its_kind and bool(np.isfinite(array).all()),
                f"{incoming.place}: {their_name} doesn't hold finite floats. "
                "Take another checkpoint.",
            )
            digest.update(array.data)
            weights[name] = jax.device_put(array, device).block_until_ready()
    return weights, digest.hexdigest()[:16]


def _result(run: Run, incoming: IncomingModel) -> dict[str, Any]:
    unknown = dict.fromkeys(("tokens", "flops", "val_loss", "val_bpb"))
    return unknown | {
        "parameters": parameter_counts(incoming.model).total(),
        "steps": incoming.step,
        "stage": run.description["stage"],
        "format": incoming.format,
        "synthetic": incoming.is_synthetic,
        "warnings": incoming.notes,
    }

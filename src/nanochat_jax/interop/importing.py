"""`import`: another program's model, as an ordinary run."""

import hashlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanochat_jax.config import TrainConfig
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.data.upstream_tokenizer import named_tokenizer
from nanochat_jax.errors import UserError, require
from nanochat_jax.interop import hf_model, plain, upstream
from nanochat_jax.interop.folders import Folder
from nanochat_jax.interop.layouts import Foreign
from nanochat_jax.interop.options import ImportOptions
from nanochat_jax.model.architectures import load_architecture
from nanochat_jax.model.params import Params, flops_per_token, param_shapes, parameter_counts
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import DESCRIPTION, Run, start_run
from nanochat_jax.runs.start import finished_result
from nanochat_jax.runtime.console import Progress, say
from nanochat_jax.runtime.devices import select_devices
from nanochat_jax.training.recipe import pretraining_schedule
from nanochat_jax.training.results import store_model_files

MOST_NAMED = 5  # tensors in a message


def import_run(
    source: str | Path, out: Path, options: ImportOptions | None = None
) -> dict[str, Any]:
    """`source` is a folder, or a repository of the hub as OWNER/NAME or OWNER/NAME@REVISION."""
    options = options or ImportOptions()
    found = _find(Folder.open(source), options)
    _admit(found, options.architecture)
    model, tokenizer = found.model, _tokenizer(found, options)
    _check_tensors(found)
    stage = upstream.STAGES[options.stage] if options.stage else found.stage
    if not stage:
        found.notes.append(
            "It doesn't say whether it can chat, so it counts as a base model. See --stage."
        )
    weights, digest = _read(found)

    # Later stages derive their batch and their rates from this.
    batch = found.batch_tokens if (found.batch_tokens or 1) % model.context == 0 else None
    recipe = pretraining_schedule(
        model, TrainConfig(batch_tokens=batch, steps=None if not batch else found.step)
    )
    fixed = {"stage": stage or "pretrain", "model": asdict(model), "seed": 0}
    fixed["data_fingerprint"] = f"imported {digest} {tokenizer.fingerprint}"
    recorded = {
        "recipe": asdict(replace(recipe, steps=found.step)),
        "imported": {
            "source": Path(source).name if Path(source).exists() else str(source),
            "format": found.format,
        },
        "synthetic": found.is_synthetic,
        "flops_per_token": flops_per_token(model),
    }
    with start_run(out, fixed, recorded) as run:
        if result := finished_result(run):
            return result
        store_model_files(run, tokenizer)
        checkpoints.save(run, found.step, {"params": weights}, keep=1, is_frugal=True)
        return run.finish(_result(run, found))


def _result(run: Run, found: Foreign) -> dict[str, Any]:
    unknown = dict.fromkeys(("tokens", "flops", "val_loss", "val_bpb"))
    return unknown | {
        "parameters": parameter_counts(found.model).total(),
        "steps": found.step,
        "stage": run.description["stage"],
        "format": found.format,
        "synthetic": found.is_synthetic,
        "warnings": found.notes,
    }


def _find(folder: Folder, options: ImportOptions) -> Foreign:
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


def _admit(found: Foreign, file: Path | None) -> None:
    wanted = found.model.architecture
    require(
        bool(file) == bool(wanted),
        f"{found.place} has an architecture of its own, which is Python code. Read it, and if you "
        "trust it, name it with --architecture."
        if wanted
        else "Leave out --architecture.",
    )
    if file:
        named = load_architecture(replace(found.model, architecture=str(file))).architecture
        require(named == wanted, f"{file} is not the architecture of {found.place}.")


def _tokenizer(found: Foreign, options: ImportOptions) -> Tokenizer:
    tokenizer = named_tokenizer(options.tokenizer) if options.tokenizer else found.tokenizer()
    if tokenizer is None:
        raise UserError(f"There is no tokenizer beside {found.place}. Name one with --tokenizer.")
    require(
        tokenizer.vocab_size == found.model.vocab_size,
        f"{found.place} has {found.model.vocab_size:,} tokens, and the tokenizer "
        f"{tokenizer.vocab_size:,}. Name the right one with --tokenizer.",
    )
    return tokenizer


def _check_tensors(found: Foreign) -> None:
    """Before any is read."""
    layout, there = found.layout, found.tensors
    require(found.model.depth <= len(there), f"{found.place} has fewer tensors than layers.")
    wanted = {
        layout.name(name): layout.theirs(name, np.broadcast_to(0, like.shape)).shape
        for name, like in param_shapes(found.model).items()
    }
    faults = [f"{name} is unknown" for name in there if name not in wanted]
    faults += [f"{name} is missing" for name in wanted if name not in there]
    faults += [
        f"{name} has the shape {list(there[name].shape)}, not {list(shape)}"
        for name, shape in wanted.items()
        if name in there and there[name].shape != shape
    ]
    more = f"; and {len(faults) - MOST_NAMED} more" * (len(faults) > MOST_NAMED)
    require(
        not faults,
        f"{found.place} doesn't fit its settings: {'; '.join(faults[:MOST_NAMED])}{more}. "
        "It may be from a changed nanochat, or its files from different models.",
    )


def _read(found: Foreign) -> tuple[Params, str]:
    """The weights in float32, and a fingerprint of them."""
    shapes, digest, weights = param_shapes(found.model), hashlib.sha256(), {}
    names = sorted(shapes, key=lambda name: (-shapes[name].size, name))  # while there is room
    device = select_devices("cpu", 1)[0]
    say(f"Reading {found.place}.")
    with Progress() as progress:
        for done, name in enumerate(names):
            progress.show(f"Reading tensor {done + 1} of {len(names)}")
            theirs = found.layout.name(name)
            array = found.layout.ours(name, found.tensors[theirs].read())
            is_float = jnp.issubdtype(array.dtype, jnp.floating)
            array = np.array(array, np.float32, order="C", copy=None)
            require(
                is_float and bool(np.isfinite(array).all()),
                f"{found.place}: {theirs} doesn't hold finite floats. Take another checkpoint.",
            )
            digest.update(array.data)
            weights[name] = jax.device_put(array, device).block_until_ready()
    return weights, digest.hexdigest()[:16]

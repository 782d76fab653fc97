"""Reads and writes the folder in which upstream nanochat keeps its models.

It has tokenizer/, and STAGE_checkpoints/TAG/model_STEP.pt with meta_STEP.json beside that.
Upstream's architecture has changed over time, so reading also works out a checkpoint's age.
"""

import json
import posixpath
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nanochat_jax.config import WINDOW_MULTIPLE, ModelConfig, round_up, settings
from nanochat_jax.config.commands import ImportOptions
from nanochat_jax.data import upstream_tokenizer
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import UserError, require
from nanochat_jax.interop import torchfiles
from nanochat_jax.interop.folders import Folder
from nanochat_jax.interop.layouts import UPSTREAM, IncomingModel, OutgoingModel, Stored

FOLDERS = {
    "base": "base_checkpoints",
    "mid": "mid_checkpoints",
    "sft": "chatsft_checkpoints",
    "rl": "chatrl_checkpoints",
}
STAGES = {"base": "pretrain", "mid": "sft", "sft": "sft", "rl": "rl"}  # theirs, and ours
SIZES = {  # their names, and ours
    "sequence_len": "context",
    "vocab_size": "vocab_size",
    "n_layer": "depth",
    "n_head": "heads",
    "n_kv_head": "kv_heads",
    "n_embd": "width",
}


class Checkpoint(NamedTuple):
    """One model_STEP.pt, with what its path says about it."""

    name: str
    stage: str | None
    tag: str
    step: int

    @property
    def rank(self) -> tuple[int, int, str, int]:
        """The highest is taken by default: the latest stage, the deepest model, the last step."""
        match = re.match(r"d(\d+)", self.tag)
        depth = int(match[1]) if match else 0
        return [None, *FOLDERS].index(self.stage), depth, self.tag, self.step

    def fits(self, options: ImportOptions) -> bool:
        """A checkpoint outside the folders of the stages fits any --stage."""
        return (
            (self.stage is None or options.stage in (None, self.stage))
            and options.tag in (None, self.tag)
            and options.step in (None, self.step)
        )


def checkpoints_in(folder: Folder) -> list[Checkpoint]:
    """Lists the checkpoints at any depth of the folder."""
    stage_of_folder = {name: stage for stage, name in FOLDERS.items()}
    checkpoints = []
    for name in folder.names:
        if match := re.fullmatch(r"(?:.*/)?model_(\d+)\.pt", name):
            tag_folder = (Path(folder.label).absolute() / name).parent
            stage = stage_of_folder.get(tag_folder.parent.name)
            checkpoints.append(Checkpoint(name, stage, tag_folder.name, int(match[1])))
    return checkpoints


def read(folder: Folder, options: ImportOptions) -> IncomingModel:
    """Reads the checkpoint that the options choose."""
    checkpoints = checkpoints_in(folder)
    fitting = [checkpoint for checkpoint in checkpoints if checkpoint.fits(options)]
    require(
        bool(fitting),
        f"No checkpoint in {folder.label} has that --stage, --tag and --step. It has "
        f"{', '.join(checkpoint.name for checkpoint in checkpoints[:12])}.",
    )
    chosen = max(fitting, key=lambda checkpoint: checkpoint.rank)
    notes = []
    if len(fitting) > 1:
        notes.append(
            f"{chosen.name} is one of {len(checkpoints)}. --stage, --tag and --step choose another."
        )

    meta_name = re.sub(r"model_(\d+)\.pt$", r"meta_\1.json", chosen.name)
    meta = folder.json(meta_name)
    path = folder.get(chosen.name)
    tensors = {
        name.removeprefix("_orig_mod."): tensor  # which torch.compile adds
        for name, tensor in torchfiles.read_tensors(path).items()
    }
    try:
        model = _model(meta.get("model_config"), tensors, options)
    except UserError as error:
        raise UserError(f"{folder.label}/{meta_name}: {error}") from None
    stage = options.stage or chosen.stage or _stage_of(meta)
    batch = meta.get("total_batch_size")
    return IncomingModel(
        format="nanochat",
        place=path,
        model=model,
        layout=UPSTREAM,
        tensors=tensors,
        tokenizer=lambda: _tokenizer(folder, chosen.name),
        stage=STAGES[stage] if stage else None,
        step=max(1, chosen.step),
        batch_tokens=batch if type(batch) is int and batch > 0 else None,
        is_synthetic=meta.get("synthetic") is True,
        notes=notes,
    )


def as_upstream(model: ModelConfig) -> ModelConfig:
    """Returns the model that today's upstream makes of a checkpoint of these sizes."""
    kept = {name: getattr(model, name) for name in (*SIZES.values(), "window_pattern")}
    return ModelConfig(**kept).resolve(model.vocab_size)


def write(outgoing: OutgoingModel, out: Path) -> None:
    """Writes the checkpoint, its meta file and the tokenizer, as today's upstream reads them."""
    model = outgoing.model
    stage = "base" if outgoing.stage == "pretrain" else outgoing.stage
    folder = out / FOLDERS[stage] / f"d{model.depth}"
    folder.mkdir(parents=True)
    tensors = outgoing.tensors(UPSTREAM, as_upstream(model).padded_vocab_size)
    torchfiles.write_tensors(folder / f"model_{outgoing.step:06d}.pt", tensors)
    sizes = {theirs: getattr(model, ours) for theirs, ours in SIZES.items()}
    meta = {
        "step": outgoing.step,
        "val_bpb": outgoing.result.get("val_bpb"),
        "model_config": sizes | {"window_pattern": model.window_pattern},
        "max_seq_len": model.context,
        "synthetic": outgoing.is_synthetic,
    }
    (folder / f"meta_{outgoing.step:06d}.json").write_text(json.dumps(meta, indent=2) + "\n")
    (out / "tokenizer").mkdir()
    upstream_tokenizer.write_pickled_tokenizer(
        outgoing.tokenizer, out / "tokenizer" / upstream_tokenizer.NAME
    )
    lengths = outgoing.tokenizer.byte_lengths.astype(np.int32)
    torchfiles.write_tensors(out / "tokenizer" / "token_bytes.pt", lengths)


def _model(sizes: Any, tensors: dict[str, Stored], options: ImportOptions) -> ModelConfig:
    """Returns the model settings of a checkpoint, from the `model_config` of its meta file."""
    for key in SIZES:
        is_there = isinstance(sizes, dict) and type(sizes.get(key)) is int and sizes[key] > 0
        require(is_there, f"model_config needs a whole number {key}. Fetch the file again.")
    require(sizes["n_layer"] <= len(tensors), f"n_layer is more than the {len(tensors)} tensors.")
    our_sizes = {ours: sizes[theirs] for theirs, ours in SIZES.items()}
    model = settings.override(ModelConfig(), _constants(sizes, tensors, options) | our_sizes)

    if options.logit_cap is not None:
        require(
            model.logit_cap == options.logit_cap,
            f"this checkpoint's logit_cap is {model.logit_cap}. Leave out --logit-cap.",
        )
    if options.window_pattern is not None:
        require(
            model.window_pattern == options.window_pattern.upper(),
            f"this checkpoint's window_pattern is {model.window_pattern}. "
            "Leave out --window-pattern.",
        )
    table = tensors.get(UPSTREAM.name("embedding.table"))
    is_unpadded = table is not None and table.shape[:1] == (model.vocab_size,)
    if is_unpadded and model.vocab_size != model.padded_vocab_size:  # before 9 December 2025
        model = replace(model, vocab_multiple=1)
    return model.resolve(model.vocab_size)


def _constants(
    sizes: dict[str, Any], tensors: dict[str, Stored], options: ImportOptions
) -> dict[str, Any]:
    """Returns the settings in which a checkpoint differs from today's model.

    A checkpoint records no constant. They follow from its age, which its tensors tell.
    """
    context = sizes["sequence_len"]
    gates = [tensor.shape for name, tensor in tensors.items() if name.endswith("ve_gate.weight")]
    changes = dict(settings.ARCHITECTURE_2025)
    if "resid_lambdas" in tensors or gates:  # from 11 January 2026
        pattern = sizes.get("window_pattern") or options.window_pattern
        require(
            bool(pattern),
            "it doesn't record its windows. Pass --window-pattern as in its base model's meta "
            "file: SSSL by default, and L before 12 January 2026.",
        )
        changes |= {"layer_scalars": True, "short_window": context // 2}
        changes["window_pattern"] = str(pattern).upper()
    if gates and gates[0][-1:] == (32,):  # from 16 January
        require(
            options.logit_cap is not None,
            "it is from between 16 January and 9 March 2026, and doesn't record its cap on the "
            "logits. Pass --logit-cap 15 if its code was from before 2 March, and else 20.",
        )
        changes |= {"value_gate_channels": 32, "value_gate_scale": 2.0}
        changes |= {"value_embeddings": "per_layer", "logit_cap": options.logit_cap}
    elif any(name.startswith(("smear_", "backout_")) for name in tensors):  # from 14 March
        changes = {"window_pattern": changes["window_pattern"]}
    elif gates:  # from 9 March
        changes |= {"value_embeddings": "per_layer", "qk_scale": 1.15, "rope_base": 100_000.0}
        changes["short_window"] = round_up(context, 3 * WINDOW_MULTIPLE) // 3
    return changes


def _stage_of(meta: dict[str, Any]) -> str | None:
    """Tells the stage by the keys that only one of upstream's scripts records."""
    if "max_seq_len" in meta:
        return "base"
    return "sft" if meta.keys() & {"val_loss", "mmlu_acc"} else None


def _tokenizer(folder: Folder, checkpoint: str) -> Tokenizer | None:
    """Reads the nearest tokenizer: beside the checkpoint, or in a folder above it."""
    for parent in Path(checkpoint).parents:
        for place in (upstream_tokenizer.NAME, f"tokenizer/{upstream_tokenizer.NAME}"):
            name = posixpath.normpath(f"{parent.as_posix()}/{place}")
            if name in folder.names:
                return upstream_tokenizer.read_pickled_tokenizer(folder.get(name))
    if Path(folder.label).is_dir():  # the user may have named a stage's or a tag's folder
        for parent in Path(folder.label).resolve().parents[:2]:
            if path := upstream_tokenizer.find_pickle(parent):
                return upstream_tokenizer.read_pickled_tokenizer(path)
    return None

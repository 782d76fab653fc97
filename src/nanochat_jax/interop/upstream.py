"""Upstream's folder: tokenizer/, and STAGE_checkpoints/TAG/model_STEP.pt with meta_STEP.json."""

import json
import posixpath
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nanochat_jax.config import WINDOW_MULTIPLE, ModelConfig, round_up, settings
from nanochat_jax.data import upstream_tokenizer
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import UserError, require
from nanochat_jax.interop import torchfiles
from nanochat_jax.interop.folders import Folder
from nanochat_jax.interop.layouts import UPSTREAM, Foreign, Leaving, Stored
from nanochat_jax.interop.options import ImportOptions

FOLDERS = {
    "base": "base_checkpoints",
    "mid": "mid_checkpoints",
    "sft": "chatsft_checkpoints",
    "rl": "chatrl_checkpoints",
}
STAGES = {"base": "pretrain", "mid": "sft", "sft": "sft", "rl": "rl"}
SIZES = {
    "sequence_len": "context",
    "vocab_size": "vocab_size",
    "n_layer": "depth",
    "n_head": "heads",
    "n_kv_head": "kv_heads",
    "n_embd": "width",
}


class Checkpoint(NamedTuple):
    name: str
    stage: str | None
    tag: str
    step: int

    @property
    def rank(self) -> tuple[int, int, str, int]:
        depth = int(match[1]) if (match := re.match(r"d(\d+)", self.tag)) else 0
        return [None, *FOLDERS].index(self.stage), depth, self.tag, self.step


def checkpoints_in(folder: Folder) -> list[Checkpoint]:
    stages, found = {name: stage for stage, name in FOLDERS.items()}, []
    for name in folder.names:
        if match := re.fullmatch(r"(?:.*/)?model_(\d+)\.pt", name):
            *_, stage, tag, _ = "", "", *(Path(folder.label).absolute() / name).parts
            found.append(Checkpoint(name, stages.get(stage), tag, int(match[1])))
    return found


def read(folder: Folder, options: ImportOptions) -> Foreign:
    there = checkpoints_in(folder)
    fitting = [
        one
        for one in there
        if options.stage in (None, one.stage or options.stage)
        and options.tag in (None, one.tag)
        and options.step in (None, one.step)
    ]
    require(
        bool(fitting),
        f"No checkpoint in {folder.label} has that --stage, --tag and --step. It has "
        f"{', '.join(one.name for one in there[:12])}.",
    )
    chosen = max(fitting, key=lambda one: one.rank)
    meta_name = re.sub(r"model_(\d+)\.pt$", r"meta_\1.json", chosen.name)
    meta, path = folder.json(meta_name), folder.get(chosen.name)
    tensors = {k.removeprefix("_orig_mod."): v for k, v in torchfiles.read_tensors(path).items()}
    try:
        model = _model(meta.get("model_config"), tensors, options)
    except UserError as error:
        raise UserError(f"{folder.label}/{meta_name}: {error}") from None
    stage, batch = options.stage or chosen.stage or _stage_of(meta), meta.get("total_batch_size")
    others = f"{chosen.name} is one of {len(there)}. --stage, --tag and --step choose another."
    return Foreign(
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
        notes=[others] * (len(fitting) > 1),
    )


def todays(model: ModelConfig) -> ModelConfig:
    """What upstream makes of a checkpoint of these sizes."""
    kept = {name: getattr(model, name) for name in (*SIZES.values(), "window_pattern")}
    return ModelConfig(**kept).resolve(model.vocab_size)


def write(leaving: Leaving, out: Path) -> None:
    model, stage = leaving.model, {"pretrain": "base"}.get(leaving.stage, leaving.stage)
    (folder := out / FOLDERS[stage] / f"d{model.depth}").mkdir(parents=True)
    tensors = leaving.tensors(UPSTREAM, todays(model).padded_vocab_size)
    torchfiles.write_tensors(folder / f"model_{leaving.step:06d}.pt", tensors)
    sizes = {theirs: getattr(model, ours) for theirs, ours in SIZES.items()}
    meta = {
        "step": leaving.step,
        "val_bpb": leaving.result.get("val_bpb"),
        "model_config": sizes | {"window_pattern": model.window_pattern},
        "max_seq_len": model.context,
        "synthetic": leaving.is_synthetic,
    }
    (folder / f"meta_{leaving.step:06d}.json").write_text(json.dumps(meta, indent=2) + "\n")
    (out / "tokenizer").mkdir()
    upstream_tokenizer.write_pickled_tokenizer(
        leaving.tokenizer, out / "tokenizer" / upstream_tokenizer.NAME
    )
    lengths = leaving.tokenizer.byte_lengths.astype(np.int32)
    torchfiles.write_tensors(out / "tokenizer" / "token_bytes.pt", lengths)


def _model(sizes: Any, tensors: dict[str, Stored], options: ImportOptions) -> ModelConfig:
    """A checkpoint records no constant. They follow from its age, which its tensors tell."""
    for key in SIZES:
        is_there = isinstance(sizes, dict) and type(sizes.get(key)) is int and sizes[key] > 0
        require(is_there, f"model_config needs a whole number {key}. Fetch the file again.")
    require(sizes["n_layer"] <= len(tensors), f"n_layer is more than the {len(tensors)} tensors.")
    context = sizes["sequence_len"]
    gates = [tensor.shape for name, tensor in tensors.items() if name.endswith("ve_gate.weight")]
    changes = dict(settings.ARCHITECTURE_2025)
    if "resid_lambdas" in tensors or gates:  # from 11 January 2026
        changes |= {"layer_scalars": True, "short_window": context // 2}
        changes["window_pattern"] = sizes.get("window_pattern") or options.window_pattern
        require(
            bool(changes["window_pattern"]),
            "it doesn't record its windows. Pass --window-pattern as in its base model's meta "
            "file: SSSL by default, and L before 12 January 2026.",
        )
        changes["window_pattern"] = str(changes["window_pattern"]).upper()
    is_cap_unknown = bool(gates) and gates[0][-1:] == (32,)  # from 16 January
    if is_cap_unknown:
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
    model = settings.override(ModelConfig(), changes | {o: sizes[t] for t, o in SIZES.items()})
    for name in ("logit_cap", "window_pattern"):
        asked, own = getattr(options, name), getattr(model, name)
        flag = f"--{name.replace('_', '-')}"
        is_same = asked is None or own == (asked.upper() if isinstance(asked, str) else asked)
        require(is_same, f"this checkpoint's {name} is {own}. Leave out {flag}.")
    table = tensors.get(UPSTREAM.name("embedding.table"))
    if table and table.shape[:1] == (model.vocab_size,) != (model.padded_vocab_size,):
        model = replace(model, vocab_multiple=1)  # before 9 December 2025
    return model.resolve(model.vocab_size)


def _stage_of(meta: dict[str, Any]) -> str | None:
    """By what only one of upstream's scripts records."""
    if "max_seq_len" in meta:
        return "base"
    return "sft" if meta.keys() & {"val_loss", "mmlu_acc"} else None


def _tokenizer(folder: Folder, checkpoint: str) -> Tokenizer | None:
    """The nearest: beside the checkpoint, or in a folder above it."""
    places = [upstream_tokenizer.NAME, f"tokenizer/{upstream_tokenizer.NAME}"]
    for parent in Path(checkpoint).parents:
        for name in (posixpath.normpath(f"{parent.as_posix()}/{place}") for place in places):
            if name in folder.names:
                return upstream_tokenizer.read_pickled_tokenizer(folder.get(name))
    above = Path(folder.label).resolve().parents if Path(folder.label).is_dir() else ()
    found = next(filter(None, map(upstream_tokenizer.find_pickle, list(above)[:2])), None)
    return upstream_tokenizer.read_pickled_tokenizer(found) if found else None

"""`export`: a run's newest weights, in a folder that another program reads."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

import jax

from nanochat_jax.config import ModelConfig
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import require, suggestion
from nanochat_jax.files.storage import UNFINISHED_SUFFIX, writing_to
from nanochat_jax.inference.trained import restore_weights
from nanochat_jax.interop import hf_model, plain, upstream
from nanochat_jax.interop.layouts import Leaving
from nanochat_jax.interop.options import ExportFormat
from nanochat_jax.model.architectures import load_run_architecture
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime.devices import select_devices
from nanochat_jax.runtime.sharding import Placement

# Settings that change nothing while another has this value.
IDLE = {
    ("rope", False): ("rope_base",),
    ("qk_norm", "off"): ("qk_scale",),
    ("value_embeddings", "off"): ("value_gate_channels", "value_gate_scale"),
    ("smear", False): ("smear_channels",),
}


def export(
    folder: Path, format: ExportFormat, out: Path, architecture: Path | None = None
) -> dict[str, Any]:
    formats = get_args(ExportFormat)
    require(format in formats, f"There is no format {format!r}. {suggestion(format, formats)}")
    run = Run.open(folder)
    require(
        not out.exists() or (out.is_dir() and not any(out.iterdir())),
        f"{out} is there already. Choose a new folder for --out.",
    )
    require(
        format == "safetensors" or not run.model.architecture,
        f"{folder} has a model.architecture of its own, which {format} can't compute. "
        "Use --format safetensors.",
    )
    is_stock = format == "transformers" and not differing(run.model, hf_model.as_stock(run.model))
    if format == "nanochat":
        changed = differing(run.model, upstream.todays(run.model))
        require(
            not changed,
            f"nanochat would compute {folder} differently: {'; '.join(changed)}. "
            "Use --format transformers or safetensors.",
        )
    load_run_architecture(run, architecture)

    step, model = checkpoints.latest_step(run), run.model
    leaving = Leaving(
        name=folder.resolve().name,
        model=model,
        weights=jax.device_get(
            restore_weights(run, step, Placement.over(select_devices("cpu", 1)))
        ),
        tokenizer=Tokenizer.load(folder),
        stage=run.description["stage"],
        step=step,
        is_synthetic=run.is_synthetic,
        result=run.result_at(step),
    )
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(UNFINISHED_SUFFIX, f"{out.name}.", out.parent) as scratch,
        writing_to(out),
    ):
        (unfinished := Path(scratch, out.name)).mkdir()
        if format == "transformers":
            hf_model.write(leaving, unfinished, is_stock)
        else:
            (upstream if format == "nanochat" else plain).write(leaving, unfinished)
        unfinished.replace(out)

    rows = {"nanochat": upstream.todays(model).padded_vocab_size}.get(
        format, model.padded_vocab_size
    )
    cut = model.padded_vocab_size - (model.vocab_size if is_stock else rows)
    notes = {
        f"The run is unfinished: this is step {step:,} of {run.steps:,}.": step < run.steps,
        f"The adapter of rank {run.lora.rank} is merged into the weights.": run.lora.rank,
        f"The tables leave out {cut} rows of padding, which no token uses.": cut > 0,
        "It brings its own modelling file, so load it with trust_remote_code=True.": (
            format == "transformers" and not is_stock
        ),
    }
    files = sorted(path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file())
    return {
        "format": format,
        "step": step,
        "files": files,
        "warnings": [n for n in notes if notes[n]],
    }


def differing(ours: ModelConfig, theirs: ModelConfig) -> list[str]:
    """A phrase for each setting that makes the two compute differently."""
    own, other = asdict(ours), asdict(theirs)
    idle = [name for (key, value), names in IDLE.items() if own[key] == value for name in names]
    if all(ours.window(layer) == theirs.window(layer) for layer in range(ours.depth)):
        idle += ["window_pattern", "short_window"]
    return [
        f"model.{name} is {own[name]}, and there {other[name]}"
        for name in own
        if own[name] != other[name] and name not in (*idle, "vocab_multiple")
    ]

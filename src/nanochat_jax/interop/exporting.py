"""`export`: writes a run's weights to a folder that another program reads.

The formats are upstream nanochat's (upstream.py), transformers' (hf_model.py) and plain
safetensors (plain.py). A format that would compute the model differently is refused.
"""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

import jax

from nanochat_jax.config import ModelConfig
from nanochat_jax.config.commands import ExportFormat
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import require, suggestion
from nanochat_jax.files.storage import UNFINISHED_SUFFIX, writing_to
from nanochat_jax.inference.trained import restore_weights
from nanochat_jax.interop import hf_model, plain, upstream
from nanochat_jax.interop.layouts import OutgoingModel
from nanochat_jax.model.experiments import load_run_experiment
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime.devices import select_devices
from nanochat_jax.runtime.sharding import Placement

# While the setting in a key has that value, the settings listed for it change nothing.
IDLE = {
    ("rope", False): ("rope_base",),
    ("qk_norm", "off"): ("qk_scale",),
    ("value_embeddings", "off"): ("value_gate_channels", "value_gate_scale"),
    ("smear", False): ("smear_channels",),
}


def export(
    folder: Path, format: ExportFormat, out: Path, architecture: Path | None = None
) -> dict[str, Any]:
    """Writes the export to `out`, and returns its format, step, files and warnings."""
    formats = get_args(ExportFormat)
    require(format in formats, f"There is no format {format!r}. {suggestion(format, formats)}")
    run = Run.open(folder)
    require(
        not out.exists() or (out.is_dir() and not any(out.iterdir())),
        f"{out} is there already. Choose a new folder for --out.",
    )
    _require_same_computation(run, format)
    is_stock = format == "transformers" and not differing(run.model, hf_model.as_stock(run.model))
    load_run_experiment(run, architecture)

    step = checkpoints.latest_step(run)
    weights = restore_weights(run, step, Placement.over(select_devices("cpu", 1)))
    weights = jax.device_get(weights)
    outgoing = OutgoingModel(
        name=run.name,
        model=run.model,
        weights=weights,
        tokenizer=Tokenizer.load(run.folder),
        stage=run.description["stage"],
        step=step,
        is_synthetic=run.is_synthetic,
        result=run.result_at(step),
    )
    out = out.resolve()
    _write(outgoing, format, is_stock, out)

    files = [path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()]
    warnings = _warnings(run, step, format, is_stock)
    return {"format": format, "step": step, "files": sorted(files), "warnings": warnings}


def _require_same_computation(run: Run, format: ExportFormat) -> None:
    require(
        format == "safetensors" or run.model.architecture != "builtin:fast",
        f"{run.folder} has the model of --preset fast, which {format} can't compute. Use --format "
        "safetensors, or train without that preset. For the demo, that is --no-fast.",
    )
    require(
        format == "safetensors" or not run.model.architecture,
        f"{run.folder} has a model.architecture of its own, which {format} can't compute. "
        "Use --format safetensors.",
    )
    if format == "nanochat":
        changed = differing(run.model, upstream.as_upstream(run.model))
        require(
            not changed,
            f"nanochat would compute {run.folder} differently: {'; '.join(changed)}. "
            "Use --format transformers or safetensors.",
        )


def differing(ours: ModelConfig, theirs: ModelConfig) -> list[str]:
    """Returns a phrase for each setting that makes the two models compute differently."""
    our_values, their_values = asdict(ours), asdict(theirs)
    ignored = ["vocab_multiple"]
    for (switch, value), names in IDLE.items():
        if our_values[switch] == value:
            ignored += names
    if all(ours.window(layer) == theirs.window(layer) for layer in range(ours.depth)):
        ignored += ["window_pattern", "short_window"]
    return [
        f"model.{name} is {value}, and there {their_values[name]}"
        for name, value in our_values.items()
        if value != their_values[name] and name not in ignored
    ]


def _write(outgoing: OutgoingModel, format: ExportFormat, is_stock: bool, out: Path) -> None:
    """Writes beside `out` and then renames, so that `out` is whole or isn't there."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(UNFINISHED_SUFFIX, f"{out.name}.", out.parent) as scratch,
        writing_to(out),
    ):
        unfinished = Path(scratch, out.name)
        unfinished.mkdir()
        if format == "transformers":
            hf_model.write(outgoing, unfinished, is_stock)
        elif format == "nanochat":
            upstream.write(outgoing, unfinished)
        else:
            plain.write(outgoing, unfinished)
        unfinished.replace(out)


def _warnings(run: Run, step: int, format: ExportFormat, is_stock: bool) -> list[str]:
    model = run.model
    if is_stock:
        rows = model.vocab_size
    elif format == "nanochat":
        rows = upstream.as_upstream(model).padded_vocab_size
    else:
        rows = model.padded_vocab_size
    rows_cut = model.padded_vocab_size - rows

    notes = []
    if run.step is None and step < run.steps:
        notes.append(f"The run is unfinished: this is step {step:,} of {run.steps:,}.")
    if run.lora.rank:
        notes.append(f"The adapter of rank {run.lora.rank} is merged into the weights.")
    if rows_cut > 0:
        notes.append(f"The tables leave out {rows_cut} rows of padding, which no token uses.")
    if format == "transformers" and not is_stock:
        notes.append("It brings its own modelling file, so load it with trust_remote_code=True.")
    return notes

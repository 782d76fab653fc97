"""`export`: writes a run's weights to a folder that another program reads.

The formats are upstream nanochat's (upstream.py), transformers' (hf_model.py), llama.cpp's GGUF
(gguf_file.py) and plain safetensors (plain.py). A format that would compute the model differently
is refused.
"""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

import jax

from nanochat_jax.config import LLAMA, ModelConfig
from nanochat_jax.config.commands import ExportFormat, ExportQuantize
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import UserError, require, suggestion
from nanochat_jax.files.storage import UNFINISHED_SUFFIX, writing_to
from nanochat_jax.inference.trained import restore_weights, tokenizer_of
from nanochat_jax.interop import gguf_file, hf_llama, hf_model, plain, upstream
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
    folder: Path,
    format: ExportFormat,
    out: Path,
    architecture: Path | None = None,
    quantize: ExportQuantize | None = None,
) -> dict[str, Any]:
    """Writes the export to `out`, and returns its format, step, files and warnings."""
    formats = get_args(ExportFormat)
    require(format in formats, f"There is no format {format!r}. {suggestion(format, formats)}")
    run = Run.open(folder)
    require(
        not out.exists() or (out.is_dir() and not any(out.iterdir())),
        f"{out} is there already. Choose a new folder for --out.",
    )
    require(quantize in (None, *get_args(ExportQuantize)), "--quantize can only be q8_0.")
    require(not quantize or format == "gguf", "--quantize is for --format gguf. Leave it out.")
    tokenizer = tokenizer_of(run)
    _require_same_computation(run, format, tokenizer)
    is_stock = format == "transformers" and (
        run.model.architecture == LLAMA or not differing(run.model, hf_model.as_stock(run.model))
    )
    load_run_experiment(run, architecture)

    step = checkpoints.latest_step(run)
    weights = restore_weights(run, step, Placement.over(select_devices("cpu", 1)))
    weights = jax.device_get(weights)
    outgoing = OutgoingModel(
        name=run.name,
        model=run.model,
        weights=weights,
        tokenizer=tokenizer,
        stage=run.description["stage"],
        step=step,
        is_synthetic=run.is_synthetic,
        result=run.result_at(step),
    )
    out = out.resolve()
    notes = _write(outgoing, format, is_stock, bool(quantize), out)

    files = [path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()]
    warnings = _warnings(run, step, format, is_stock or format == "gguf") + notes
    return {"format": format, "step": step, "files": sorted(files), "warnings": warnings}


def _require_same_computation(run: Run, format: ExportFormat, tokenizer: Tokenizer) -> None:
    if run.model.architecture == LLAMA and format in ("gguf", "transformers"):
        try:
            hf_llama.family_of(run.model)
            if format == "gguf":
                gguf_file.check(run.model, tokenizer)
        except UserError as error:
            program = "llama.cpp" if format == "gguf" else format
            raise UserError(
                f"{program} would compute {run.folder} differently: {error}. "
                "Train with --preset llama as it is, or use --format safetensors."
            ) from None
        return
    require(
        format != "gguf",
        f"llama.cpp can't compute {run.folder}, whose architecture isn't Llama's. "
        "Train with --preset llama.",
    )
    require(
        format != "nanochat" or not tokenizer.template,
        f"{run.folder} has an imported tokenizer, which nanochat can't read. Use another --format.",
    )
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


def _write(
    outgoing: OutgoingModel, format: ExportFormat, is_stock: bool, is_quantized: bool, out: Path
) -> list[str]:
    """Writes beside `out` and then renames, so that it is whole or isn't there. Returns notes."""
    notes = []
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(UNFINISHED_SUFFIX, f"{out.name}.", out.parent) as scratch,
        writing_to(out),
    ):
        unfinished = Path(scratch, out.name)
        unfinished.mkdir()
        if format == "transformers":
            hf_model.write(outgoing, unfinished, is_stock)
        elif format == "gguf":
            notes = gguf_file.write(outgoing, unfinished, is_quantized)
        elif format == "nanochat":
            upstream.write(outgoing, unfinished)
        else:
            plain.write(outgoing, unfinished)
        unfinished.replace(out)
    return notes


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

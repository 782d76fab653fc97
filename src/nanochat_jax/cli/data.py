"""The commands that bring text and models in, and take models out: prepare, import and export."""

from dataclasses import dataclass, field
from pathlib import Path

import tyro

from nanochat_jax.cli.flags import (
    ExperimentFlags,
    Inline,
    ReadingFlags,
    Switch,
    parse,
    print_result,
)
from nanochat_jax.config import EngineConfig
from nanochat_jax.config.commands import ExportFormat, ExportQuantize, ImportOptions, ServerConfig
from nanochat_jax.runtime.console import say_notes


@dataclass(frozen=True)
class PrepareFlags:
    """Turn text into a tokenizer and token files. The same command again resumes."""

    sources: tyro.conf.Positional[list[str]]
    """Text, JSON Lines, JSON, CSV, parquet or Arrow files, compressed or not. Or folders or
    archives of them, a glob pattern in quotes, or - for standard input.
    Or a data set: tinystories, tinystories:valid, tinystories:100MB, climbmix:SHARDS, synthetic."""
    out: Path
    """The folder to write."""
    val: str | None = None
    """The text for validation. None: a data set's own, or else 2% of the sources."""
    tokenizer: str = "bpe"
    """bpe trains a byte-pair encoding on the text, and bytes makes each byte a token.
    To reuse a tokenizer, name a run, prepared data or nanochat's tokenizer.pkl."""
    vocab_size: int | None = None
    """The number of tokens in a trained tokenizer. None: 32,768."""
    dedup: Switch = False
    """Keep only one of several documents that are exactly the same."""
    digits: int = 2
    """The most digits in a trained token. 2 is nanochat's, and 3 is what llama.cpp can split."""
    reading: Inline[ReadingFlags] = ReadingFlags()
    json: Switch = False
    """Print the figures as JSON."""


def run_prepare(arguments: list[str]) -> None:
    flags = parse(PrepareFlags, "prepare", arguments)

    from nanochat_jax.data.prepare import prepare, summary

    manifest = prepare(
        flags.sources,
        flags.out,
        val=flags.val,
        tokenizer=flags.tokenizer,
        vocab_size=flags.vocab_size,
        column=flags.reading.column,
        separator=flags.reading.literal_separator,
        dedup=flags.dedup,
        digits=flags.digits,
    )
    print_result(manifest, flags.json, summary)


@dataclass(frozen=True, kw_only=True)
class ImportFlags:
    """Make a run of a Llama, SmolLM2, Qwen or nanochat model. No Python in its files is run."""

    source: tyro.conf.Positional[str]
    """A folder, or a repository of the Hugging Face Hub as OWNER/NAME or OWNER/NAME@REVISION."""
    out: Path
    """The folder of the new run."""
    options: Inline[ImportOptions] = field(default_factory=ImportOptions)
    serve: Switch = False
    """Then serve the run with int8 weights, and open its chat page."""
    json: Switch = False
    """Print the result as JSON."""


def run_import(arguments: list[str]) -> None:
    flags = parse(ImportFlags, "import", arguments)

    from nanochat_jax.interop.importing import import_run

    result = import_run(flags.source, flags.out, flags.options)
    say_notes(result["warnings"])
    print_result(result, flags.json, lambda _: flags.out)
    if flags.serve:
        from nanochat_jax.server.app import serve

        file = flags.options.experiment or flags.options.architecture
        few = EngineConfig(rows=4)  # which leaves fewer shapes to compile
        serve(flags.out, ServerConfig(), few, "auto", "auto", file, True, "int8", opens_page=True)


@dataclass(frozen=True, kw_only=True)
class ExportFlags(ExperimentFlags):
    """Write a run's weights for llama.cpp, transformers or nanochat, or as plain safetensors."""

    run: tyro.conf.Positional[Path]
    """The folder of a run, or RUN@STEP for a kept checkpoint."""
    format: ExportFormat
    """What to write. gguf is for llama.cpp, and nanochat is the original nanochat's layout."""
    out: Path
    """A new folder."""
    quantize: ExportQuantize | None = None
    """For gguf: write the matrices as Q8_0, which both names mean. None: float32."""
    json: Switch = False
    """Print the files and the notes as JSON."""


def run_export(arguments: list[str]) -> None:
    flags = parse(ExportFlags, "export", arguments)

    from nanochat_jax.interop.exporting import export

    result = export(flags.run, flags.format, flags.out, flags.experiment_file, flags.quantize)
    say_notes(result["warnings"])
    print_result(result, flags.json, lambda _: flags.out)

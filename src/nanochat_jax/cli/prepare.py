from dataclasses import dataclass
from pathlib import Path

import tyro

from nanochat_jax.cli.flags import Inline, ReadingFlags, Switch, parse, print_result
from nanochat_jax.data.prepare import prepare, summary


@dataclass(frozen=True)
class Flags:
    """Turn text into a tokenizer and token files. The same command again resumes."""

    sources: tyro.conf.Positional[list[str]]
    """Text, JSON Lines, JSON, CSV or parquet files, folders of them, or the data sets
    tinystories, tinystories:valid, tinystories:100MB, climbmix:SHARDS and synthetic."""
    out: Path
    """The folder to write."""
    val: str | None = None
    """The text for validation. None: a data set's own, or else 2% of the sources."""
    tokenizer: str = "bpe"
    """bpe trains one, and bytes needs none. Or a run, prepared data or nanochat's tokenizer.pkl."""
    vocab_size: int | None = None
    """Tokens in a trained tokenizer. None: 32,768."""
    reading: Inline[ReadingFlags] = ReadingFlags()
    json: Switch = False
    """Print the figures as JSON."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "prepare", arguments)
    manifest = prepare(
        flags.sources,
        flags.out,
        val=flags.val,
        tokenizer=flags.tokenizer,
        vocab_size=flags.vocab_size,
        column=flags.reading.column,
        separator=flags.reading.literal_separator,
    )
    print_result(manifest, flags.json, summary)

from dataclasses import dataclass
from pathlib import Path

import tyro

from nanochat_jax.cli.flags import Inline, ReadingFlags, RunFlags, Switch, parse, print_json
from nanochat_jax.data.readers import read_documents


@dataclass(frozen=True, kw_only=True)
class Flags(RunFlags):
    """Measure how well a run predicts each document in a file."""

    file: tyro.conf.Positional[Path]
    """Text, JSON Lines, JSON, CSV or parquet."""
    reading: Inline[ReadingFlags] = ReadingFlags()
    json: Switch = False
    """Print a list with the figures of each document as JSON."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "score", arguments)

    from nanochat_jax.evals.likelihood import Likelihood, score
    from nanochat_jax.inference.trained import load

    texts = read_documents(flags.file, flags.reading.column, flags.reading.literal_separator)
    scores = score(
        load(flags.run, flags.device, flags.dtype, flags.architecture, for_scoring=True), texts
    )
    if flags.json:
        print_json([one.figures() for one in scores])
        return
    print(f"{'document':>8} {'tokens':>11} {'bytes':>11} {'nats':>14} {'bits/byte':>10}")
    for label, one in [*enumerate(scores, 1), ("all", sum(scores, Likelihood()))]:
        bits = "-" if one.bits_per_byte is None else f"{one.bits_per_byte:.4f}"
        print(f"{label:>8} {one.tokens:>11,} {one.bytes:>11,} {one.nats:>14,.3f} {bits:>10}")

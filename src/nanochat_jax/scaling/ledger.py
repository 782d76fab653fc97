"""The ledger of `compare`: every trial in a folder, the losers too, and how they are shown."""

from pathlib import Path
from typing import Any

from nanochat_jax.files.storage import claim_folder, read_versioned, write_versioned
from nanochat_jax.runtime.console import aligned

FORMAT_VERSION = 1
LEDGER = "ledger.json"
HEADER = [
    "trial",
    "idea",
    "text",
    "verdict",
    "bits per byte",
    "interval",
    "seeds",
    "speed-up",
    "interval",
]
# What differs when the same trial is asked for again.
INCIDENTAL = ("trial", "time", "new_runs", "warnings")

Entry = dict[str, Any]


def start(out: Path) -> None:
    """Makes the folder and an empty ledger, unless they are there."""
    with claim_folder(out, LEDGER, wait=True):
        if not (out / LEDGER).exists():
            write_versioned(out / LEDGER, FORMAT_VERSION, {"trials": []})


def entries(out: Path) -> list[Entry]:
    return read_versioned(out / LEDGER, FORMAT_VERSION, "trials")["trials"]


def add(out: Path, entry: Entry) -> Entry:
    """Appends an entry, unless the same stands there, and returns it with its number."""
    with claim_folder(out, LEDGER, wait=True):
        trials = entries(out)
        for earlier in trials:
            if all(earlier.get(key) == entry[key] for key in entry if key not in INCIDENTAL):
                return entry | {"trial": earlier["trial"]}
        entry = entry | {"trial": len(trials) + 1}
        write_versioned(out / LEDGER, FORMAT_VERSION, {"trials": [*trials, entry]})
    return entry


def other_confirmations(out: Path, entry: Entry) -> int:
    """Counts the other ideas that the sealed text has judged."""
    judged = {e["idea"]["id"] for e in [*entries(out), entry] if e["sealed"] and e["idea"]}
    return len(judged) - bool(entry["idea"])


def table(trials: list[Entry]) -> list[list[str]]:
    """Returns a header, a row for each trial, and below it one for each of its repeats."""
    rows = [HEADER]
    for entry in trials:
        text = "sealed" if entry["sealed"] else "open"
        rows.append([str(entry["trial"]), entry["name"], text, *_figures(entry)])
        rows += [["", repeat["setting"], text, *_figures(repeat)] for repeat in entry["repeats"]]
    return rows


def describe(entry: Entry) -> str:
    lines = [aligned(table([entry])), "", f"{entry['verdict'].capitalize()}. {entry['reason']}"]
    return "\n".join(lines + [f"Warning: {warning}" for warning in entry["warnings"]])


def _figures(found: Entry) -> list[str]:
    def spelled(value: float | list[float] | None, form: str) -> str:
        if value is None:
            return "–"
        return " to ".join(format(x, form) for x in (value if isinstance(value, list) else [value]))

    difference = [spelled(found[key], "+.4f") for key in ("difference", "interval")]
    speedup = [spelled(found[key], "#.3g") for key in ("speedup", "speedup_interval")]
    return [found["verdict"], *difference, str(found["seeds"]), *speedup]

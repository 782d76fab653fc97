"""Scores as `eval` saves them with a run, and their means. docs/formats.md describes the files."""

import hashlib
import json
import math
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nanochat_jax.files.storage import read_versioned, write_versioned
from nanochat_jax.runs.folder import SCORES

FORMAT_VERSION = 1
BITS_PER_BYTE = "bpb"
CORE_PREFIX = "core/"
# Listed here, so that a bundle with fewer tasks can't pass for CORE.
CORE_TASKS = tuple(
    CORE_PREFIX + label
    for label in (
        "hellaswag_zeroshot", "jeopardy", "bigbench_qa_wikidata", "arc_easy", "arc_challenge",
        "copa", "commonsense_qa", "piqa", "openbook_qa", "lambada_openai", "hellaswag", "winograd",
        "winogrande", "bigbench_dyck_languages", "agi_eval_lsat_ar", "bigbench_cs_algorithms",
        "bigbench_operators", "bigbench_repeat_copy_logic", "squad", "coqa", "boolq",
        "bigbench_language_identification",
    )
)  # fmt: skip
CHAT_TASKS = ("arc-easy", "arc-challenge", "mmlu", "gsm8k", "humaneval")
SUITES = {"CORE": ("base", CORE_TASKS), "ChatCORE": ("chat", CHAT_TASKS)}


@dataclass(frozen=True)
class Score:
    name: str
    value: float
    error: float | None  # the standard error over examples. None: there was just one
    chance: float | None
    examples: int
    available: int  # more than `examples` under --limit
    cropped: int
    warnings: list[str] = field(default_factory=list)


def save(run: Path, score: Score, measured: dict[str, Any]) -> None:
    """`measured` is all that the score depends on. A file for each needs no lock."""
    (run / SCORES).mkdir(exist_ok=True)
    content = {"score": asdict(score), "measured": measured, "time": time.time()}
    write_versioned(_path(run, score.name, measured), FORMAT_VERSION, content)


def find(run: Path, name: str, measured: dict[str, Any]) -> dict[str, Any] | None:
    path = _path(run, name, measured)
    return read_versioned(path, FORMAT_VERSION)["score"] if path.exists() else None


def saved(run: Path) -> tuple[int, list[Score]]:
    """The latest step that was scored. There, each task's score on the most examples of the data
    that it was last scored on."""
    files = [read_versioned(path, FORMAT_VERSION) for path in sorted((run / SCORES).glob("*.json"))]
    step = max((file["measured"]["step"] for file in files), default=0)
    files = sorted((f for f in files if f["measured"]["step"] == step), key=lambda f: f["time"])
    marked = [(Score(**file["score"]), file["measured"].get("fingerprint")) for file in files]
    newest = {score.name: fingerprint for score, fingerprint in marked}
    found = [score for score, fingerprint in marked if fingerprint == newest[score.name]]
    best = {score.name: score for score in sorted(found, key=lambda score: score.examples)}
    known = [BITS_PER_BYTE, *CORE_TASKS, *CHAT_TASKS]
    return step, [best[name] for name in dict.fromkeys([*known, *sorted(best)]) if name in best]


def means(scores: Iterable[Score]) -> list[Score]:
    """Mean centred accuracies. Only one over every example of every task gets its suite's name."""
    by_name, found = {score.name: score for score in scores}, []
    for suite, (kind, names) in SUITES.items():
        parts = [by_name[name] for name in names if name in by_name]
        if len(parts) < 2:
            continue
        examples, available = sum(p.examples for p in parts), sum(p.available for p in parts)
        name = f"mean of {len(parts)} {kind} tasks{', in part' * (examples < available)}"
        errors = [p.error / (1 - (p.chance or 0)) for p in parts if p.error is not None]
        mean = Score(
            name=suite if len(parts) == len(names) and examples == available else name,
            value=statistics.fmean(map(centred, parts)),
            error=math.hypot(*errors) / len(parts) if len(errors) == len(parts) else None,
            chance=0.0,
            examples=examples,
            available=available,
            cropped=sum(part.cropped for part in parts),
        )
        found.append(mean)
    return found


def centred(score: Score) -> float:
    """0 for guessing, and 1 for getting everything right."""
    return (score.value - (score.chance or 0)) / (1 - (score.chance or 0))


def table(scores: Sequence[Score]) -> list[list[str]]:
    rows = [["task", "score", "± error", "chance", "examples", "cropped"]]
    for one in scores:
        figures = ("–" if x is None else f"{x:.4f}" for x in (one.value, one.error, one.chance))
        examples = f"{one.examples:,}" + f" of {one.available:,}" * (one.examples < one.available)
        rows.append([one.name, *figures, examples, f"{one.cropped:,}"])
    return rows


def _path(run: Path, name: str, measured: dict[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps([name, measured], sort_keys=True).encode()).hexdigest()
    slug = "".join(c if c.isascii() and c.isalnum() else "-" for c in name)[:60]
    return run / SCORES / f"{slug}-{digest[:12]}.json"

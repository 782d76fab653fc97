"""The scores that `eval` saves with a run, and their means, CORE and ChatCORE.

Each score has a file of its own in the run's folder. docs/formats.md describes the files.
"""

import hashlib
import json
import math
import statistics
import time
from collections.abc import Collection, Iterable, Sequence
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
    """A model's result on one task."""

    name: str
    value: float
    error: float | None  # the standard error over examples. None: there was just one
    chance: float | None
    examples: int
    available: int  # more than `examples` under --limit
    cropped: int
    warnings: list[str] = field(default_factory=list)
    # The bits per byte of the right answers. It moves at sizes where accuracy is still chance.
    answer_bpb: float | None = None


def save(run: Path, score: Score, measured: dict[str, Any]) -> None:
    """Saves a score with the run. `measured` is all that the score depends on.

    Each score gets a file of its own, so no lock is needed.
    """
    (run / SCORES).mkdir(exist_ok=True)
    content = {"score": asdict(score), "measured": measured, "time": time.time()}
    write_versioned(_path(run, score.name, measured), FORMAT_VERSION, content)


def find(run: Path, name: str, measured: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the fields of the saved score that was measured in just this way, if any."""
    path = _path(run, name, measured)
    return read_versioned(path, FORMAT_VERSION)["score"] if path.exists() else None


def saved(run: Path, step: int | None = None) -> tuple[int, list[Score]]:
    """Returns this step, or else the latest that was scored, and each task's score at that step.

    Of a task's scores, it takes the one on the most examples of the data that was scored last.
    """
    files = _files(run)
    if step is None:
        step = max((file["measured"]["step"] for file in files), default=0)
    files = [file for file in files if file["measured"]["step"] == step]
    last_data = {file["score"]["name"]: file["measured"].get("fingerprint") for file in files}

    best: dict[str, Score] = {}
    for file in files:
        score = Score(**file["score"])
        if file["measured"].get("fingerprint") != last_data[score.name]:
            continue
        if score.name not in best or score.examples >= best[score.name].examples:
            best[score.name] = score
    return step, [best[name] for name in _in_usual_order(best)]


def history(run: Path, last_step: int | None = None) -> dict[str, dict[int, Score]]:
    """Returns each task's scores by step, after the means of the suites.

    A task's scores are all on the same examples and in the same precision, so that they compare.
    Of several such series it takes the longest, and of those the one that was scored last.
    """
    series: dict[tuple[Any, ...], dict[int, Score]] = {}
    for file in _files(run):
        score, measured = Score(**file["score"]), file["measured"]
        if last_step is None or measured["step"] <= last_step:
            way = score.name, score.examples, measured.get("fingerprint"), measured.get("dtype")
            series[way] = series.pop(way, {}) | {measured["step"]: score}  # moves it to the end
    longest = {way[0]: series[way] for way in sorted(series, key=lambda way: len(series[way]))}
    by_task = {name: dict(sorted(longest[name].items())) for name in _in_usual_order(longest)}

    by_mean: dict[str, dict[int, Score]] = {}
    for _, tasks in SUITES.values():
        parts = [by_task[task] for task in tasks if task in by_task]
        for step in parts[0] if parts else ():
            if all(step in part for part in parts):  # or the mean would be of other tasks
                for mean in means(part[step] for part in parts):
                    by_mean.setdefault(mean.name, {})[step] = mean
    return by_mean | by_task


def means(scores: Iterable[Score]) -> list[Score]:
    """Returns the mean centred accuracy of each suite that has at least two scores.

    Only a mean over every example of every task gets the suite's name.
    """
    by_name = {score.name: score for score in scores}
    suite_means = []
    for suite, (kind, tasks) in SUITES.items():
        parts = [by_name[task] for task in tasks if task in by_name]
        if len(parts) < 2:
            continue
        examples = sum(part.examples for part in parts)
        available = sum(part.available for part in parts)
        if len(parts) == len(tasks) and examples == available:
            name = suite
        elif examples < available:
            name = f"mean of {len(parts)} {kind} tasks, in part"
        else:
            name = f"mean of {len(parts)} {kind} tasks"
        errors = [part.error / (1 - (part.chance or 0)) for part in parts if part.error is not None]
        mean = Score(
            name=name,
            value=statistics.fmean(map(centred, parts)),
            error=math.hypot(*errors) / len(parts) if len(errors) == len(parts) else None,
            chance=0.0,
            examples=examples,
            available=available,
            cropped=sum(part.cropped for part in parts),
        )
        suite_means.append(mean)
    return suite_means


def centred(score: Score) -> float:
    """Returns the accuracy on a scale with 0 for guessing and 1 for getting everything right."""
    chance = score.chance or 0
    return (score.value - chance) / (1 - chance)


def table(scores: Sequence[Score]) -> list[list[str]]:
    """Returns the cells of a table of the scores, with a header row."""

    def figure(number: float | None) -> str:
        return "–" if number is None else f"{number:.4f}"

    rows = [["task", "score", "± error", "chance", "examples", "cropped", "answer's bpb"]]
    for score in scores:
        examples = f"{score.examples:,}"
        if score.examples < score.available:
            examples += f" of {score.available:,}"
        figures = [figure(score.value), figure(score.error), figure(score.chance)]
        rows.append(
            [score.name, *figures, examples, f"{score.cropped:,}", figure(score.answer_bpb)]
        )
    has_answers = any(score.answer_bpb is not None for score in scores)
    return rows if has_answers else [row[:-1] for row in rows]


def table_by_step(by_name: dict[str, dict[int, Score]]) -> list[list[str]]:
    """Returns the cells of a table of tasks and steps. The more numerous go down the page."""
    steps = sorted({step for series in by_name.values() for step in series})
    rows = [["task", *(f"step {step:,}" for step in steps)]]
    for name, series in by_name.items():
        rows.append([name, *(f"{series[s].value:.4f}" if s in series else "–" for s in steps)])
    if len(steps) > len(by_name):
        rows[0] = ["step", *(f"{step:,}" for step in steps)]
        return [list(cells) for cells in zip(*rows, strict=True)]
    return rows


def _files(run: Path) -> list[dict[str, Any]]:
    """Reads the scores of the run's own weights, not quantized, from the oldest to the newest."""
    paths = sorted((run / SCORES).glob("*.json"))
    files = [read_versioned(path, FORMAT_VERSION, "score", "measured", "time") for path in paths]
    files = [file for file in files if not file["measured"].get("quantize")]
    return sorted(files, key=lambda file: file["time"])


def _in_usual_order(names: Collection[str]) -> list[str]:
    usual = [BITS_PER_BYTE, *CORE_TASKS, *CHAT_TASKS]
    return [name for name in usual if name in names] + sorted(set(names) - set(usual))


def _path(run: Path, name: str, measured: dict[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps([name, measured], sort_keys=True).encode()).hexdigest()
    slug = "".join(c if c.isascii() and c.isalnum() else "-" for c in name)[:60]
    return run / SCORES / f"{slug}-{digest[:12]}.json"

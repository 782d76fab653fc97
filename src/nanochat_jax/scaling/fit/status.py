"""Tells which rows of a table are finished runs, by the columns that trackers write for that.

A crashed run has a loss too, and a few of those bend the law. So a status is never guessed: one
that is unknown, or that another column contradicts, is refused. A failure that a cell only
mentions, as a note may, gets a warning.
"""

import re

from nanochat_jax.config.commands import FitOptions
from nanochat_jax.errors import UserError, require
from nanochat_jax.scaling.fit.sheet import MISSING, Sheet, column_key, split_condition

# Those of Weights & Biases, MLflow, Neptune, ClearML, Optuna, Ray Tune and Slurm, and people's own.
FINISHED = {
    "finished", "complete", "completed", "done", "ok", "success", "successful", "succeeded",
    "published", "converged", "good", "passed", "true", "yes",
}  # fmt: skip
# These speak of a failure in whichever column they stand.
FAILURES = {
    "failed", "failure", "errored", "crashed", "crash", "diverged", "oom", "out of memory",
    "node fail", "timed out", "killed", "aborted", "cancelled", "canceled", "interrupted",
    "unfinished", "incomplete", "deleted",
}  # fmt: skip
UNFINISHED = FAILURES | {
    "fail", "error", "timeout", "stopped", "preempted", "preempting", "pruned", "running",
    "active", "in progress", "paused", "suspended", "waiting", "pending", "queued", "scheduled",
    "created", "draft", "false", "no",
}  # fmt: skip
# Ray Tune's and Neptune's only words for a run that has ended well, and a table of failures leaves
# the others blank. But beside one of FINISHED, they must mean something else.
ENDED = {"terminated", "inactive", ""}

STATUS_COLUMN = re.compile(
    r"((sys|attributes?|run|trial|job|task|experiment|train|training|final)[ ./]?)?(status|state)"
    r"|statut|estado|stato"
)
# A column of true and false, such as Neptune's sys/failed or Comet's hasCrashed.
FLAG_COLUMN = re.compile(
    r"((sys|metrics|summary|tags|run)[ ./])?(is|has)? ?(?P<word>failed|crashed|diverged|killed"
    r"|aborted|oom|running|finished|complete|completed|success|succeeded) ?\??"
)
TRUE = {"true", "yes", "y", "x", "1", "1.0", "wahr", "vrai"}
FALSE = {"false", "no", "n", "", "0", "0.0", "falsch", "faux"}
# In the name of any other column of true and false, these are worth a warning.
VERDICTS = (
    FINISHED - {"done"} | FAILURES | {"active", "error", "valid", "nan", "exclude", "excluded"}
)
# Columns that single out the runs that went wrong: a pattern for the name, and one for such a cell.
MARKS = {
    r"(exit|return) ?(code|status)": r".*[1-9].*",
    r"(error|exception|traceback|failure) ?(message|msg|reason|type)?": (
        # It is in words, since a number there is a measurement.
        rf"(?!({'|'.join(FINISHED - TRUE | FALSE - {''})})\b).*[a-z]{{3}}.*"
    ),
    r"(is |has )?converged": "|".join(FALSE - {""}),
    r"run\.active": "|".join(TRUE),  # Aim's
}


def unfinished_runs(sheet: Sheet, options: FitOptions) -> tuple[dict[int, str], list[str]]:
    """Returns why each unfinished run counts as that, by its line, and any warnings."""
    if options.status is None:
        flags = [index for index in range(len(sheet.columns)) if _is_flag(sheet, index)]
        statuses = _status_columns(sheet)
        if not statuses and not options.run:
            _refuse_mixed_done(sheet)
    elif options.status.lower() == "none":
        flags, statuses = [], []
    elif _is_flag(sheet, index := sheet.index(options.status)):
        flags, statuses = [index], []
    else:
        flags, statuses = [], [index]

    words = {_word(row[index]) for row in sheet.rows.values() for index in statuses}
    require(
        not options.finished or not words.isdisjoint(map(_word, options.finished)),
        f"No run of {sheet.path} has the status {' or '.join(options.finished)}. "
        "Check the spelling, or name the column with --status.",
    )
    reasons, warnings = _by_status(sheet, statuses, options)
    for index in flags:
        reasons = _by_flag(sheet, index) | reasons
    losses = dict(zip(sheet.rows, map(_word, sheet.texts(sheet.loss_column)), strict=True))
    reasons = {line: word for line, word in losses.items() if word in FAILURES} | reasons
    if options.status is None:
        others = [index for index in range(len(sheet.columns)) if index not in flags + statuses]
        for index in others:
            reasons = _by_mark(sheet, index) | reasons
        kept = sheet.without(set(reasons))
        warnings += filter(None, (_suspicion(kept, index) for index in others))
    return reasons, warnings


def _by_status(
    sheet: Sheet, indices: list[int], options: FitOptions
) -> tuple[dict[int, str], list[str]]:
    """Returns the unfinished runs by columns of words, which must agree, and any warnings."""
    reasons: dict[int, str] = {}
    finished_by: dict[int, str] = {}  # the column that says so
    unfinished_by: dict[int, str] = {}
    warnings = []
    for index in indices:
        name = sheet.columns[index]
        words = {line: _word(row[index]) for line, row in sheet.rows.items()}
        good, bad = _meanings(name, set(words.values()), options)
        if _says_nothing(name, set(words.values()), good | bad):
            warnings.append(
                f"The column {name!r} holds no status that is known, so it leaves no run out. "
                "If it should, list the statuses to fit with --finished."
            )
            continue
        for line, word in words.items():
            if word in bad:
                reasons[line], unfinished_by[line] = word or "with no status", name
            elif word in good - ENDED:
                finished_by[line] = name
            elif word not in good and sheet.has_loss(line):
                raise UserError(
                    f"{sheet.path}, line {line}, column {name!r}: the status "
                    f"{sheet.rows[line][index]!r} doesn't say whether the run finished. List the "
                    "statuses to fit, as in --finished done ok, and the others are left out."
                )
    if disputed := finished_by.keys() & unfinished_by.keys():
        line = min(disputed)
        raise UserError(
            f"{sheet.path}, line {line}: the column {finished_by[line]!r} says that the run "
            f"finished, and {unfinished_by[line]!r} says {reasons[line]!r}. Name the column to go "
            "by with --status."
        )
    return reasons, warnings


def _status_columns(sheet: Sheet) -> list[int]:
    """Returns the columns that are named as a status, or that hold only statuses, of both kinds."""
    indices = []
    for index, name in enumerate(sheet.columns):
        words = {_word(row[index]) for row in sheet.rows.values()} - TRUE - FALSE
        holds_statuses = words & FINISHED and words & UNFINISHED and words <= FINISHED | UNFINISHED
        if STATUS_COLUMN.fullmatch(column_key(name)) or holds_statuses:
            indices.append(index)
    return indices


def _meanings(column: str, words: set[str], options: FitOptions) -> tuple[set[str], set[str]]:
    """Returns those of a column's words that mean finished, and those that mean unfinished."""
    if options.finished:
        good = words & set(map(_word, options.finished))
        if good or options.status:
            return good, words - good
    good = words & FINISHED or words & ENDED
    for name, sign, value in map(split_condition, options.where):
        if column_key(name) == column_key(column) and sign in ("=", "=="):
            good |= words & {_word(value)} - UNFINISHED  # the user has picked these runs
    return good, words & UNFINISHED


def _says_nothing(column: str, words: set[str], known: set[str]) -> bool:
    """Says whether a column has no known word, and either just one word or a name that is vague."""
    is_unknown = bool(words - known) and not known - {""}
    return is_unknown and (len(words) == 1 or column_key(column) == "state")


def _is_flag(sheet: Sheet, index: int) -> bool:
    cells = {row[index].lower() for row in sheet.rows.values()}
    return bool(_flag_word(sheet.columns[index])) and any(cells) and cells <= TRUE | FALSE


def _flag_word(column: str) -> str | None:
    match = FLAG_COLUMN.fullmatch(column_key(column))
    return match["word"] if match else None


def _by_flag(sheet: Sheet, index: int) -> dict[int, str]:
    """Returns the runs that a column of true and false marks as unfinished."""
    word = _flag_word(sheet.columns[index])
    reason, marked = (word, TRUE) if word in UNFINISHED else ("unfinished", FALSE)
    return {line: reason for line, row in sheet.rows.items() if row[index].lower() in marked}


def _by_mark(sheet: Sheet, index: int) -> dict[int, str]:
    """Returns the runs that an exit code, an error or a lone word such as `crashed` singles out."""
    name = sheet.columns[index]
    cells = {line: _word(row[index]) for line, row in sheet.rows.items()}
    filled = {line: cell for line, cell in cells.items() if cell not in MISSING}
    marked = {}
    if set(filled.values()) <= FAILURES | {"active"}:  # MLflow's runs are active until deleted
        marked = {line: cell for line, cell in filled.items() if cell in FAILURES}
    for column, mark in MARKS.items():
        if re.fullmatch(rf"(.*[./]|run |job )?{column} ?\??", column_key(name)):
            for line, cell in filled.items():
                if re.fullmatch(mark, cell):
                    marked[line] = f"by the column {name!r}"
    return marked if len(marked) < len(cells) else {}


def _suspicion(sheet: Sheet, index: int) -> str | None:
    """Returns a warning if a column speaks of a failure in some of the runs that are fitted."""
    name = sheet.columns[index]
    cells = {line: row[index] for line, row in sheet.rows.items()}
    failure = re.compile(rf"\b({'|'.join(FAILURES)})\b")
    lines = [line for line, cell in cells.items() if failure.search(column_key(cell))]
    is_boolean = {cell.lower() for cell in cells.values()} <= TRUE | FALSE
    if is_boolean and not VERDICTS.isdisjoint(re.findall(r"\w+", column_key(name))):
        lines = [line for line, cell in cells.items() if cell.lower() in TRUE]
    if not 0 < len(lines) < len(cells):
        return None
    return (
        f"The column {name!r} may mark runs that failed, and they are fitted all the same. It is "
        f"{cells[lines[0]]!r:.60} in line {lines[0]}. If it does, leave them out with --where."
    )


def _refuse_mixed_done(sheet: Sheet) -> None:
    """Ray Tune's `done` may be true of a trial that was cut short, and false of one that wasn't."""
    cells = {cell.lower() for cell in sheet.texts("done")} if sheet.has("done") else set()
    if cells & TRUE and cells & FALSE:
        raise UserError(
            f"{sheet.path}: the column 'done' is true of some runs only, which in Ray Tune may be "
            "those that were stopped early. Pass --status done to fit those, --where done=False "
            "to fit the others, or --status none to fit all."
        )


def _word(cell: str) -> str:
    """Returns what `OUT_OF_MEMORY`, `State.OUT_OF_MEMORY` and `Out of memory` have in common."""
    # Vertex AI writes JOB_STATE_FAILED, and Slurm CANCELLED by 1000.
    return column_key(re.sub(r"^\w*((State|Status)\.|STATE_)| by \d+$", "", cell))

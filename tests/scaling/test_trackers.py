"""Tables of runs as trackers and spreadsheets export them. The exports here are imitations."""

import csv
import io
import json
import random

import pytest
from helpers import law

from nanochat_jax.config.commands import FitOptions
from nanochat_jax.errors import UserError
from nanochat_jax.scaling.fit.result import fit
from nanochat_jax.scaling.fit.table import load_table

SIZES = (250_000, 1_500_000, 12_000_000, 96_000_000)
HORIZONS = (125_000_000, 1_000_000_000, 8_000_000_000, 64_000_000_000)
FINISHED = [(n, d, round(law(n, d), 4)) for n in SIZES for d in HORIZONS]
CUT_SHORT = [(96_000_000, d, 6.5) for d in HORIZONS]
# The columns of the status, their cells for a finished run, and those for each of four others.
TRACKERS = {
    "wandb": ("State", "finished", ["crashed", "killed", "running", "failed"]),
    "mlflow": ("Status", "FINISHED", ["FAILED", "KILLED", "RUNNING", "SCHEDULED"]),
    "optuna": ("state", "COMPLETE", ["PRUNED", "FAIL", "RUNNING", "WAITING"]),
    "enum": ("trial_state", "TrialState.COMPLETE", ["TrialState.PRUNED"] * 4),
    "ray": ("status done", "TERMINATED False", ["ERROR False", "PAUSED True"] * 2),
    "clearml": ("STATUS", "Published", ["Aborted", "stopped", "in_progress", "queued"]),
    "neptune": ("sys/state sys/failed", "Inactive False", ["Inactive True", "Active False"] * 2),
    "comet": ("hasCrashed running", "false false", ["true false", "false true"] * 2),
    "slurm": ("State", "COMPLETED", ["TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "CANCELLED"]),
    "pandas": ("finished", "1.0", ["0.0"] * 4),
    "by hand": ("Outcome", "ok", ["diverged", "OOM", "crashed", "crashed"]),
    "vertex": ("state", "JOB_STATE_SUCCEEDED", ["JOB_STATE_FAILED"] * 4),
    "asked": ("Finished?", "Yes", ["No"] * 4),
    "converged": ("converged", "TRUE", ["FALSE"] * 4),
    "aim": ("run.active", "False", ["True"] * 4),
    "exit": ("ExitCode", "0:0", ["1:0", "0:9", "137", "-1"]),
    "error": ("error", "None", ["OOM", "ValueError"] * 2),
    "tags": ("Tags", "-", ["diverged", "crashed"] * 2),
    "deleted": ("lifecycle_stage", "active", ["deleted"] * 4),
    "twice": ("Status status", "FINISHED done", ["FAILED oom"] * 4),
}
# The delimiter, the decimal mark and the separator of thousands.
LOCALES = [(",", ".", ""), (",", ".", ","), (";", ",", "."), (";", ",", "\u202f"), (";", ".", "'")]
LOCALES += [("\t", ",", "."), ("\t", ".", ","), (",", ",", ".")]


def export(path, tracker, rng):
    """Writes the planted runs in one of the spellings."""
    columns, good, bad = TRACKERS[tracker]
    delimiter, mark, separator = rng.choice(LOCALES)
    count_format = rng.choice([",", ",", ".3E", ".1f"])

    def number(value, spelling):
        return format(value, spelling).translate({ord("."): mark, ord(","): separator})

    runs = [(run, good) for run in FINISHED]
    for place, run, status in zip((1, 5, 5, 19), CUT_SHORT, bad, strict=True):
        runs.insert(place, (run, status))
    table = [["", "Notes", "params", "Tokens", "loss", *columns.split()]]
    for index, ((n, d, loss), status) in enumerate(runs):
        note = rng.choice(["", "-", 'a "b"; c,\nd', "0,1", "1.5"])
        counts = [number(count, count_format) for count in (n, d)]
        table.append([index, note, *counts, number(loss, ".4f"), *status.split()])
    order = rng.sample(range(len(table[0])), len(table[0]))
    text = io.StringIO()
    text.write(rng.choice(["", "", f"sep={delimiter}\r\n", "My runs\r\n\r\n"]))
    quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerows([row[column] for column in order] for row in table)
    path.write_bytes(text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    return path


@pytest.fixture
def losses(tmp_path):
    """Returns the losses that would be fitted, of a table whose lines are parted by |."""

    def load(text, **options):
        (tmp_path / "runs.csv").write_text(text.replace("|", "\n"))
        return [row.loss for row in load_table(tmp_path / "runs.csv", FitOptions(**options)).rows]

    return load


def with_statuses(columns, *statuses):
    rows = [f"1e6,1e9,{loss},{status}" for loss, status in enumerate(statuses, 1)]
    return "|".join([f"params,tokens,loss,{columns}", *rows])


@pytest.mark.parametrize("tracker", TRACKERS)
def test_a_table_gives_the_same_runs_in_every_spelling(tmp_path, tracker):
    for seed in range(25):
        path = export(tmp_path / "runs.csv", tracker, random.Random(f"{tracker} {seed}"))
        table = load_table(path, FitOptions())
        assert [(row.params, row.tokens, row.loss) for row in table.rows] == FINISHED, seed
        (warning,) = table.warnings
        assert warning.startswith("Left out 4 of the rows")


def test_every_trackers_table_gives_the_planted_law(tmp_path):
    paths = [export(tmp_path / f"{name}.csv", name, random.Random(name)) for name in TRACKERS]
    first, *others = [fit(path, FitOptions(bootstrap=0)) for path in paths]
    assert (first["runs"], first["E"]) == (16, pytest.approx(1.7, abs=0.005))
    assert "(1 crashed, 1 running, 1 killed, 1 failed)" in first["warnings"][0]
    assert all(other | {"warnings": []} == first | {"warnings": []} for other in others)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (with_statuses("State", "finished", "exploded"), "line 3, column 'State'.*'exploded'"),
        (with_statuses("Status", "fertig", "abgebrochen"), "'fertig' doesn't say"),
        (with_statuses("status", "0", "1"), "'0' doesn't say"),
        (with_statuses("status", "finished", "terminated"), "'terminated' doesn't say"),
        (with_statuses("status", "finished", ""), "'' doesn't say"),
        (with_statuses("State,status", "finished,ok", "crashed,ok"), "line 3: .*'State' says"),
        (with_statuses("done", "True", "False"), "true of some runs only"),
        ("flops;params;tokens;loss|1.25e+16;5173248;402712828;4,853", "the comma in '4,853'"),
        ("params;tokens;loss|1;2;3.21|1;2;4,853", "the comma in '4,853'"),
        ("params;tokens;loss|1;2;3,21|1;2;4.853", "the point in '4.853'"),
        ("params;tokens;loss|1;2;3,21|1;2;4.85", "a point or a comma"),
        ("flops;params;loss|1,25E+16;125.000;3.21", "the point in '125.000'"),
        ("flops;params;loss|1.25e+16;125,000;3,21", "the comma in '125,000'"),
        ('params,tokens,loss,note|1,2,3,"oops|1,2,4,b|1,2,5,c', "joins several rows"),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused(losses, table, message):
    with pytest.raises(UserError, match=message):
        losses(table)


@pytest.mark.parametrize(
    ("table", "options", "fitted"),
    [
        (with_statuses("Status", "fertig", "abgebrochen"), {"finished": ("Fertig",)}, [1]),
        (with_statuses("State", "finished", "stopped", ""), {"finished": ("stopped",)}, [2]),
        (with_statuses("status", "kept", "bad"), {"where": ("status=kept",)}, [1]),
        (with_statuses("State,status", "finished,ok", "crashed,ok"), {"status": "State"}, [1]),
        (with_statuses("State", "finished", "crashed"), {"status": "none"}, [1, 2]),
        (with_statuses("sys/failed", "False", "True"), {"status": "sys/failed"}, [1]),
        (with_statuses("done", "False", "True"), {"status": "done"}, [2]),
        (with_statuses("done", "False", "False"), {}, [1, 2]),
        (with_statuses("status", "", "failed"), {}, [1]),
        (with_statuses("error", "0.02", "1e-3", ""), {}, [1, 2, 3]),
        (with_statuses("error", "no error", "ok", "CUDA OOM"), {}, [1, 2]),
        (with_statuses("converged", "False", "False"), {}, [1, 2]),
        (with_statuses("exit_code", "0", "1"), {"status": "none"}, [1, 2]),
        (with_statuses("state,random_state", "warm,1", "cold,0"), {}, [1, 2]),
        (with_statuses("State,diverged", "finished,0", "finished,1"), {}, [1]),
        (with_statuses("State", "finished") + "|0,?,-1,crashed|1,1,,odd", {}, [1]),
        ("flops;params;loss|1,25E+16;5173248;4.853", {}, [4.853]),
        ("flops;params;loss|1,250E+16;5173248;4,853", {}, [4.853]),
        ("params;tokens;loss;lr|1;2;3,5;0,01|1;2;4,5;0,02", {"where": ("lr!=0.01",)}, [4.5]),
    ],
)
def test_the_rows_that_are_fitted(losses, table, options, fitted):
    assert losses(table, **options) == fitted


def test_flags_that_would_silently_do_nothing_are_refused(losses):
    with pytest.raises(UserError, match="has the status finsihed"):
        losses(with_statuses("State", "finished", "crashed"), finished=("finsihed",))
    with pytest.raises(UserError, match="comma in --where"):
        losses("params;tokens;loss|1;2;3,25|1;2;3,5", where=("loss<3,400",))


def test_a_status_that_says_nothing_gets_a_warning(tmp_path, cli):
    (path := tmp_path / "a.csv").write_text(with_statuses("status", "x", "x").replace("|", "\n"))
    result = json.loads(cli("fit", path, "--json")[1])
    assert result["runs"] == 2 and "holds no status that is known" in result["warnings"][0]


def test_a_trackers_names_for_the_loss_are_offered(losses):
    with pytest.raises(UserError, match=r"It has: metrics\.train_loss, metrics\.val_loss"):
        losses("flops,metrics.train_loss,metrics.val_loss|1,2,3")


def test_a_seed_with_a_decimal_point_is_the_same_seed(tmp_path):
    (path := tmp_path / "a.csv").write_text("params,tokens,loss,seed\n1,2,3,10\n1,2,3,10.0\n")
    assert {row.seed for row in load_table(path, FitOptions()).rows} == {"10"}


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [("Notes", "baseline", "crashed; resumed"), ("Tags", "a", "a diverged"), ("valid", "1", "0")],
)
def test_a_failure_that_is_only_suspected_gets_a_warning(tmp_path, column, good, bad):
    (path := tmp_path / "a.csv").write_text(with_statuses(column, good, bad).replace("|", "\n"))
    table = load_table(path, FitOptions())
    assert len(table.rows) == 2 and f"{column!r} may mark runs that failed" in table.warnings[0]


@pytest.mark.parametrize("divisors", [[1], [16], [1, 16]])
def test_a_sum_or_a_mean_is_left_out_without_its_label(tmp_path, divisors):
    totals = [[sum(column) / by for column in zip(*FINISHED, strict=True)] for by in divisors]
    lines = [f"{n:.0f},{d:.0f},{loss:.4f}" for n, d, loss in [*FINISHED, *totals]]
    (path := tmp_path / "a.csv").write_text("\n".join(["params,tokens,loss", *lines]))
    table = load_table(path, FitOptions())
    assert len(table.rows) == 16 and len(table.warnings) == len(divisors)


@pytest.mark.parametrize("spell", [json.dumps, lambda runs: "\n".join(map(json.dumps, runs))])
def test_runs_may_be_json_records(tmp_path, spell):
    runs = [{"params": n, "tokens": d, "summary": {"loss": loss}} for n, d, loss in FINISHED]
    (path := tmp_path / "a.jsonl").write_text(spell([*runs, runs[0] | {"crashed": True}]))
    table = load_table(path, FitOptions(loss="summary.loss"))
    assert [(row.params, row.tokens, row.loss) for row in table.rows] == FINISHED
    with pytest.raises(UserError, match=r"It has: summary\.loss"):
        load_table(path, FitOptions())

"""Sweeps that search, share a trunk or draw mixtures, and the forecast that one registers."""

import csv
import json
import math
import shutil
import tomllib

import numpy as np
import pytest
from helpers import (
    ROOT,
    TINY_FLAGS,
    assert_same_bits,
    final_state,
    planned_rate,
    plant_result,
    tiny,
    warned,
)

from nanochat_jax.cli.study import parse_spec
from nanochat_jax.config import PretrainConfig, settings
from nanochat_jax.data.prepare import prepare
from nanochat_jax.errors import UserError
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.runs.folder import Run
from nanochat_jax.scaling.folder import Sweep
from nanochat_jax.scaling.growth import next_points
from nanochat_jax.scaling.mixtures import drawn_mixtures
from nanochat_jax.scaling.planner import Planner, count_all_ways
from nanochat_jax.scaling.scoring import _best_of_each_search
from nanochat_jax.scaling.sweep import extend
from nanochat_jax.training.pretrain import pretrain
from nanochat_jax.training.recipe import pretraining_schedule


@pytest.fixture
def plan(data):
    def make(flags, begun=None):
        arguments = ["--data", str(data), "--model.context", "64", *flags.split()]
        return Planner(parse_spec(arguments)[1], begun)

    return make


def grown(folder, planner, loss_of):
    """Runs a sweep to its end, with a formula in place of training."""
    points = planner.points
    while points:
        sweep = extend(folder, planner, points)
        for point in (point for point in sweep.points if sweep.status(point) == "waiting"):
            plant_result(sweep, point, loss_of(point))
        points = next_points(planner, sweep)
    return sweep


def best_rate(size):
    return 0.05 * (size / 3e4) ** -0.3


def best_batch(tokens):
    return 1024 * (tokens / 1e6) ** 0.5


def tuned_loss(size, tokens):
    return 1 + 20 / size**0.4 + 40 / tokens**0.35


def planted_loss(point):
    u = math.log(planned_rate(point) / best_rate(point.size))
    v = math.log(point.tokens / point.steps / best_batch(point.tokens))
    return (
        9 if u > 1.2 else tuned_loss(point.size, point.tokens) * (1 + 0.01 * u * u + 0.005 * v * v)
    )


def test_a_search_grows_until_the_optimum_is_inside(plan, tmp_path):
    planner = plan("--sizes 2x32 --tokens 1e6 --search lr batch --train.batch-tokens 256")
    assert [point.search for point in planner.points] == [(0, 0), (-1, 0), (0, -1), (1, 0), (0, 1)]
    sweep = grown(tmp_path, planner, planted_loss)
    best = min(sweep.points, key=planted_loss)
    assert best.tokens // best.steps == 1024
    assert 0.7 < planned_rate(best) / best_rate(best.size) < 1.42
    (rate, batch), tried = best.search, {point.search for point in sweep.points}
    assert {(rate - 1, batch), (rate + 1, batch), (rate, batch - 1), (rate, batch + 1)} <= tried
    assert len(sweep.points) < 20

    more = plan("--sizes 2x32 --tokens 1e6 --search lr batch --train.batch-tokens 256 --seeds 2")
    assert len(grown(tmp_path, more, planted_loss).points) == 2 * len(sweep.points)
    unsearched = plan("--sizes 2x32 --tokens 1e6 --train.batch-tokens 256")
    assert [point.index for point in sweep.points if unsearched.wants(point)] == [0]


def test_a_search_climbs_down_from_divergence_and_ends_at_its_limits(plan, tmp_path):
    flags = "--sizes 2x32 --tokens 1e6 --search lr"
    sweep = grown(tmp_path / "a", plan(f"{flags} --train.group-lr.all 64"), planted_loss)
    assert [sweep.status(point) for point in sweep.points[:3]] == ["diverged"] * 3
    assert min(map(planted_loss, sweep.points)) < 1.002 * tuned_loss(sweep.points[0].size, 1e6)
    sweep = grown(tmp_path / "b", plan(f"{flags} batch"), lambda p: 2 + sum(p.search) / 100)
    assert min(point.search[0] for point in sweep.points) == -6
    assert min(point.tokens // point.steps for point in sweep.points) == 64


def test_a_cell_with_a_diverged_seed_is_not_the_one_that_is_scored(plan, tmp_path):
    def loss(point):
        return (1, 9)[point.config["seed"]] if point.search == (1, 0) else 3 + abs(point.search[0])

    sweep = grown(tmp_path, plan("--sizes 2x32 --tokens 1e6 --search lr --seeds 2"), loss)
    assert [point.search for point in _best_of_each_search(sweep)] == [(0, 0), (0, 0)]


def test_a_searchs_unscored_points_have_not_diverged(plan, fitted, tmp_path):
    sweep = grown(tmp_path / "sweep", plan("--sizes 2x32 --tokens 1e6 --search lr"), planted_loss)
    rows = [row for row in sweep.rows() if row["status"] == "finished"]
    rows = [row | {"score": "" if row["search"] else 3} for row in rows]
    result = fitted(rows, loss="score")
    assert warned(result, "with a value missing") and not warned(result, "diverged")


def test_the_written_config_continues_a_searched_ladder(plan, cli, data, tmp_path):
    planner = plan(
        "--budgets 1e11 3e11 1e12 3e12 --search lr batch --bracket 1 --model.mlp-ratio 2"
    )
    grown(tmp_path / "sweep", planner, planted_loss)
    path = tmp_path / "large.toml"
    command = ["fit", tmp_path / "sweep", "--write-config", path, "--bootstrap", 50, "--json"]
    status, output, messages = cli(*command, "--optimal", 3e13)
    assert status == 0 and f"pretrain --config {path} --data {data}" in messages
    forecast = json.loads(output)["forecast"]

    config = settings.override_from_file(PretrainConfig(), path)
    model = config.model.resolve(256)
    schedule, size = (
        pretraining_schedule(model, config.train),
        count_all_ways(model)["without_tables"],
    )
    tokens = schedule.steps * schedule.batch_tokens
    assert (forecast["params"], forecast["tokens"], model.mlp_ratio) == (size, tokens, 2)
    assert tokens * flops_per_token(model) == pytest.approx(3e13, rel=1e-3)
    assert schedule.rates["matrices"] == pytest.approx(best_rate(size), rel=0.1)
    assert schedule.batch_tokens == pytest.approx(best_batch(tokens), rel=0.25)
    assert config.forecast.loss == pytest.approx(tuned_loss(size, tokens), rel=0.003)
    assert "epochs of the sweep's data" in path.read_text()

    before = path.read_text()
    assert cli(*command, "--optimal", 3e13)[0] == 0
    assert cli(*command, "--optimal", 3e13, "--law", "loss")[0] == 0  # which is just as tuned
    status, _, messages = cli(*command, "--optimal", 4e13)
    assert (status, path.read_text()) == (2, before) and "holds something else" in messages
    path.unlink()
    scarce = json.loads(cli(*command, "--optimal", 3e13, "--available", tokens / 3)[1])
    assert tokens / 5 < scarce["forecast"]["tokens"] <= tokens / 3


def test_the_written_config_keeps_a_sweeps_depth_and_needs_its_experiment(plan, cli, tmp_path):
    file = ROOT / "examples/lion.py"
    planner = plan(f"--sizes 5x16 5x32 5x48 --tokens 1e5 3e5 1e6 --experiment {file}")
    grown(tmp_path / "sweep", planner, lambda point: tuned_loss(point.size, point.tokens))
    path = tmp_path / "large.toml"
    command = ["fit", tmp_path / "sweep", "--write-config", path, "--predict", 1e6, 1e7]
    status, _, messages = cli(*command, "--bootstrap", 0)
    assert status == 2 and "--experiment must be the file" in messages
    assert cli(*command, "--bootstrap", 0, "--experiment", file)[0] == 0
    model = tomllib.loads(path.read_text())["model"]
    assert (model["depth"], model["width"], model["architecture"]) == (5, 128, str(file))


def test_a_trunk_is_shared_and_longer_horizons_go_on_from_it(plan, tmp_path):
    flags = "--sizes 2x32 --cooldown 0.2 --seeds 2 --tokens 1e5 4e5 16e5"
    planner = plan(flags)
    sweep = extend(tmp_path, planner, planner.points)
    assert [point.parent for point in sweep.points] == [None, None, 0, 1, 2, 3]
    [middle] = plan("--sizes 2x32 --tokens 4e5").points
    assert {point.tokens // point.steps for point in sweep.points} == {
        middle.tokens // middle.steps
    }
    first, second, last = (point.flops for point in sweep.points[::2])
    spent = sum(point.spent_flops for point in sweep.points[::2])
    assert spent == pytest.approx(last + 0.2 * (first + second), rel=1e-3)

    longer = plan(f"{flags} 2e5 64e5", sweep.spec)
    assert [point.parent for point in extend(tmp_path, longer, longer.points).points[6:]] == [
        0,
        1,
        4,
        5,
    ]
    with pytest.raises(UserError, match="cooldown was"):
        extend(tmp_path, plan("--sizes 2x32 --tokens 1e5"), [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tokens 1e5 --cooldown 0.2", "several horizons"),
        ("--tokens 1e5 2e5 --cooldown 20", "a share of the steps"),
        ("--tokens 1e5 2e5 --cooldown 0.2 --train.schedule cosine", "sets train.schedule"),
        (
            f"--tokens 1e5 2e5 --cooldown 0.2 --experiment {ROOT}/examples/lion.py",
            "--cooldown sets",
        ),
        ("--mixtures 5", "two or more sets"),
    ],
)
def test_mistakes(plan, flags, message):
    with pytest.raises(UserError, match=message):
        plan(flags)


@pytest.fixture(scope="module")
def ladder(tmp_path_factory, data):
    """Five horizons from one trunk, really trained."""
    from nanochat_jax.scaling.sweep import sweep

    flags = ["--data", str(data), *TINY_FLAGS, "--cooldown", "0.25", "--train.warmup-steps", "2"]
    _, spec = parse_spec(
        [*flags, "--tokens", *(str(512 * steps) for steps in (20, 28, 36, 44, 52))]
    )
    folder = tmp_path_factory.mktemp("ladder")
    points = sweep(spec, folder, point=2, workers=0)["points"]
    assert {point["status"] for point in points} == {"waiting"}  # it needs its parent
    sweep(spec, folder, point=0, workers=0)
    return folder


def test_a_branch_is_bit_for_bit_a_separate_run_at_a_part_of_the_cost(ladder, data, tmp_path):
    sweep = Sweep.open(ladder)
    train = sweep.points[3].config["train"]
    shared = {key: train[key] for key in ("schedule", "decay_fraction", "weight_decay", "rule")}
    alone = pretrain(data, tmp_path, tiny(steps=44, warmup_steps=2, **shared))
    assert_same_bits(final_state(sweep.run_folder(sweep.points[3])), final_state(tmp_path))
    rows = list(csv.DictReader((ladder / "results.csv").read_text().splitlines()))
    assert (float(rows[3]["loss"]), int(rows[3]["flops"])) == (alone["val_loss"], alone["flops"])
    steps_taken = [int(row["spent_flops"]) * 44 / alone["flops"] for row in rows]
    assert steps_taken == [20, 13, 15, 17, 19]
    assert [Run.open(sweep.run_folder(point)).steps for point in sweep.points] == steps_taken


def test_branches_diverge_with_their_trunk(cli, data, tmp_path):
    flags = ["--tokens", 5120, 10_240, "--cooldown", 0.2, "--train.lr-scale", 1e30, "--workers", 0]
    status, output, messages = cli(
        "sweep", "--data", data, "--out", tmp_path, *TINY_FLAGS, *flags, "--json"
    )
    assert [point["status"] for point in json.loads(output)["points"]] == ["diverged"] * 2
    assert status == 0 and "goes on from point 0, which diverged" in messages


def test_register_run_and_check(ladder, cli, data, tmp_path):
    path, run = tmp_path / "long.toml", tmp_path / "run"
    assert (
        cli("fit", ladder, "--predict", 3e4, 512 * 70, "--write-config", path, "--bootstrap", 50)[0]
        == 0
    )
    written = tomllib.loads(path.read_text())["forecast"]
    command = ["pretrain", "--config", path, "--data", data, "--monitor.no-samples"]
    status, output, _ = cli(*command, "--out", run)
    result = Run.open(run).result()
    checked, (low, high) = result["forecast"], written["interval"]
    assert status == 0 and (result["steps"], checked["differs"]) == (70, [])
    assert checked["miss"] == written["loss"] / result["val_loss"] - 1
    assert checked["held"] == (low <= result["val_loss"] <= high)
    sentence = f"{written['loss']:.4f} [{low:.4f}, {high:.4f}]. Measured: {result['val_loss']:.4f}"
    cli("report", run, "--formats")
    assert sentence in output and sentence in (run / "report.html").read_text()

    # Neither another forecast nor other settings can pass for the registered test.
    assert json.loads(cli(*command, "--out", run, "--forecast.loss", low, "--json")[1]) == result
    _, output, _ = cli(*command, "--out", tmp_path / "short", "--train.steps", 10)
    assert "made for other settings, so this run is no test of it" in output


def test_a_sweeps_points_are_scored_for_the_law_of_a_task(ladder, cli, task_data, tmp_path):
    folder = shutil.copytree(ladder, tmp_path / "sweep")
    status, output, _ = cli("eval", folder, "--tasks", "copa", "--task-data", task_data, "--json")
    scores = [evaluation["scores"][0] for evaluation in json.loads(output)]
    rows = list(csv.DictReader((folder / "results.csv").read_text().splitlines()))
    assert status == 0 and len(scores) == 5
    assert [float(row["answer_bpb_copa"]) for row in rows] == [s["answer_bpb"] for s in scores]
    assert [float(row["error_copa"]) for row in rows] == [1 - s["value"] for s in scores]
    flags = ["--law", "task", "--loss", "answer_bpb_copa", "--error", "error_copa", "--json"]
    assert 0 <= json.loads(cli("fit", folder, *flags, "--bootstrap", 20)[1])["task"]["error"] <= 1


def test_drawn_mixtures_are_even_and_more_begin_with_the_same():
    drawn = drawn_mixtures(("a", "b=2", "c"), 200)
    assert list(drawn.items())[:7] == list(drawn_mixtures(("a", "b", "c"), 7).items())
    weights = np.array([[float(part[2:]) for part in mixture] for mixture in drawn.values()])
    assert weights.sum(1) == pytest.approx(1, abs=0.002)
    assert (weights > 0.5).mean(0) == pytest.approx([0.25] * 3, abs=0.03)  # as Dirichlet's have


def test_a_mixture_study_learns_that_both_sets_matter(cli, data, tmp_path):
    sums = tmp_path / "sums.jsonl"
    sums.write_text(
        "".join(json.dumps({"text": f"{n}+{n}={2 * n};" * 50}) + "\n" for n in range(200))
    )
    prepare([sums], tmp_path / "sums", tokenizer="bytes")
    command = ["sweep", "--data", data, tmp_path / "sums", "--out", tmp_path / "sweep", *TINY_FLAGS]
    command += ["--train.steps", 20, "--workers", 0]
    status, _, messages = cli(*command, "--mixtures", 1)
    assert status == 0 and "takes more different mixtures" in messages
    status, output, _ = cli(*command, "--mixtures", 6)
    assert status == 0 and "The recommended mixture" in output
    weights = [row["w_sums"] for row in Sweep.open(tmp_path / "sweep").rows()]
    drawn = [float(mixture[1][2:]) for mixture in drawn_mixtures(("a", "b"), 6).values()]
    assert weights == pytest.approx([0.5, *drawn])
    for name, heavier in (("bpb_sums", "sums"), (f"bpb_{data.name}", data.name)):
        result = json.loads(cli("fit", tmp_path / "sweep", "--loss", name, "--json")[1])
        assert result["recommendation"][heavier] > 0.6

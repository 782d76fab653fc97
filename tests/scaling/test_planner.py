"""What a sweep plans. Nothing here trains."""

import csv
import itertools
from dataclasses import replace

import pytest
from helpers import plant_result

from nanochat_jax.cli.study import parse_spec
from nanochat_jax.config import ModelConfig
from nanochat_jax.config.commands import FitOptions
from nanochat_jax.data.prepare import prepare
from nanochat_jax.errors import UserError
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.scaling.fit.table import load_table
from nanochat_jax.scaling.growth import next_points
from nanochat_jax.scaling.ladder import RUNGS
from nanochat_jax.scaling.planner import Planner, count_all_ways
from nanochat_jax.scaling.sweep import extend
from nanochat_jax.scaling.timing import START_SECONDS, Clock


@pytest.fixture
def plan(data):
    def make(flags, *more):
        arguments = [*flags.split(), *more]
        return Planner(parse_spec(["--data", str(data), "--model.context", "64", *arguments])[1])

    return make


def test_the_ladder_starts_small_and_has_no_wide_gap():
    model = ModelConfig(vocab_size=256)
    sizes = [shape.rough_size(model) for shape in RUNGS]
    assert sizes[0] < 11_000 and all(1 < b / a < 2 for a, b in itertools.pairwise(sizes))
    assert all(shape.of(model).resolve(256).width == shape.width for shape in RUNGS)


def test_the_three_counts():
    counts = count_all_ways(ModelConfig(depth=2, width=32, heads=2).resolve(256))
    layers = 2 * 12 * 32**2 + 12 * 2
    rest = 32 * 256 + 24 + 6
    assert counts == {
        "layers": layers,
        "without_tables": layers + rest,
        "all": layers + rest + 2 * 32 * 256,
    }


def test_scale_n_trains_each_size_on_the_same_tokens(plan):
    planner = plan("--sizes 20k 1.1e5 3x96 --tokens 384000")
    assert planner.kind == "scale_n"
    assert [(p.shape, p.tokens) for p in planner.points] == [
        (s, 384_000) for s in ("2x24", "2x64", "3x96")
    ]


def test_scale_d_derives_each_batch_from_its_own_horizon(plan):
    planner = plan("--sizes 2x32 --tokens 384000 1536000 6144000 --seeds 2 --seed 5")
    assert planner.kind == "scale_d"
    planned = [(p.tokens // p.steps, p.steps, p.seed) for p in planner.points]
    expected = [(512, 750), (1536, 1000), (4096, 1500)]
    assert planned == [(*pair, seed) for pair in expected for seed in (5, 6)]


def test_scale_c_spends_each_budget_to_within_a_step(plan):
    planner = plan("--budgets 1e11 1e12")
    assert planner.kind == "scale_c" and len({p.key for p in planner.points}) == 10
    for point in planner.points:
        assert 0 <= point.budget - point.flops < point.flops / point.steps
        assert point.flops == point.tokens * flops_per_token(ModelConfig(**point.config["model"]))


def test_a_size_that_a_budget_cannot_train_is_left_out_aloud(plan):
    planner = plan("--budgets 1e9 --sizes 2x16 3x96")
    assert [p.shape for p in planner.points] == ["2x16"] and "3x96" in planner.warnings[0]


def test_one_rule_holds_for_the_whole_sweep(plan):
    for tokens, rule in (("1e7 2e9", "small"), ("2e9 4e9", "upstream")):
        points = plan(f"--sizes 2x32 --tokens {tokens}").points
        assert {point.config["train"]["rule"] for point in points} == {rule}


def test_a_file_and_flags_make_the_same_grid(plan, tmp_path):
    (tmp_path / "sweep.toml").write_text(
        """sizes = 30000\nseeds = 3\ntrain.steps = 50
        [grid]\ntrain.lr_scale = [0.5, 1]
        [variants.plain]\nmodel.smear = false\n"model.qk_norm" = "off"\n"""
    )
    from_file = plan("--seeds 2 --config", str(tmp_path / "sweep.toml"))
    from_flags = plan(
        "--sizes 30k --seeds 2 --train.steps 50 --grid train.lr-scale=.5,1.0 "
        "--variants plain:model.smear=False,model.qk_norm=off"
    )
    assert from_file.points == from_flags.points and len(from_file.points) == 8
    last = from_file.points[-1]
    assert (last.variant, last.seed, last.steps) == ("plain, train.lr_scale=1.0", 1, 50)
    assert (last.config["model"]["smear"], last.config["train"]["lr_scale"]) == (False, 1)


def test_a_grid_of_sizes_and_horizons_is_one_variant(plan):
    points = plan("--model.depth 2 --grid model.width=16,32 train.tokens=1e5,2e5").points
    assert {p.variant for p in points} == {"baseline"} and len({p.setting for p in points}) == 4


def test_mixtures_are_a_key_and_all_validate_on_the_same_text(plan, data, tmp_path):
    prepare(["synthetic:30"], tmp_path, tokenizer="bytes")
    planner = plan("--sizes 2x16 --tokens 1e5 --grid", f"data={data},{tmp_path}=3+{data}=1")
    shares = [[(p.folder, p.share) for p in v.mixture.parts] for v in planner.variants.values()]
    assert shares == [[(data, 1), (tmp_path, 0)], [(data, 0.25), (tmp_path, 0.75)]]
    assert planner.points[1].epochs > 2 * planner.points[0].epochs


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kind scale_c", "takes budgets"),
        ("--sizes 20k 50k", "--tokens"),
        ("--sizes big --tokens 1e5", "is not a size"),
        ("--tokens 1e5 --budgets 1e9", "not both"),
        ("--budgets nan", "1 or more"),
        ("--seeds 0", "1 or more"),
        ("--grid train.lr_scal=1,2", "Did you mean train.lr_scale"),
        ("--grid model.smear=maybe", "true or false"),
        ("--grid model=1", "is a section"),
        ("--grid train.lr_scale", "KEY=VALUE"),
        ("--variants model.smear=false", "needs a name"),
        ("--budgets 1e11 --grid model.depth=2,3", "can't vary"),
        ("--grid model.smear=true --variants a:model.smear=false", "both set"),
        ("--sizes 2x18 --tokens 1e5 --model.heads 2", r"width \(18\) must be"),
        ("--budgets 10", "No point is left"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(plan, flags, message):
    with pytest.raises(UserError, match=message):
        plan(flags)


def test_a_grid_in_quotes_is_not_read_as_one_huge_number(plan, tmp_path):
    (file := tmp_path / "sweep.toml").write_text('[grid]\nmodel.width = "128,256"')
    with pytest.raises(UserError, match=r"sweep.toml: .* one number or several"):
        plan("--config", str(file))
    file.write_text('[grid]\ntrain.tokens = "512,000"')
    (point,) = plan("--sizes 2x16 --train.batch-tokens 512 --config", str(file)).points
    assert point.tokens == 512_000


def test_a_sweep_grows_without_renumbering_and_refuses_other_settings(plan, tmp_path):
    first = plan("--sizes 2x16 2x24 --tokens 1e5 --variants a:model.smear=false")
    before = extend(tmp_path, first, first.points).points
    more = plan("--sizes 2x16 2x24 --tokens 1e5 --seeds 2 --system.micro-batch-rows 1")
    after = extend(tmp_path, more, more.points).points
    assert after[:4] == before and [(p.index, p.seed) for p in after[4:]] == [(4, 1), (5, 1)]
    assert [p.index for p in after if more.wants(p)] == [0, 1, 4, 5]
    for change in ("--train.lr-scale 2", "--variants a:model.backout=false"):
        other = plan(f"--sizes 2x32 --tokens 1e5 {change}")
        with pytest.raises(UserError, match="other settings"):
            extend(tmp_path, other, other.points)


@pytest.mark.parametrize(
    ("best", "bracket", "added"),
    [(50e3, 3, []), (100e3, 3, ["2x64", "3x80"]), (28e3, 3, ["2x24"]), (1e9, 1, ["2x64"])],
)
def test_sizes_are_added_until_the_minimum_is_bracketed(plan, tmp_path, best, bracket, added):
    planner = plan(f"--budgets 2e10 --sizes 2x32 2x40 2x48 --bracket {bracket} --seeds 2")
    new = planner.points
    while new:
        sweep = extend(tmp_path, planner, new)
        assert next_points(planner, sweep) == []  # not while points are waiting
        for point in sweep.points:
            plant_result(sweep, point, 2 - min(point.size / best, best / point.size))
        new = next_points(planner, sweep)
    assert [p.shape for p in sweep.points if p.added and p.seed == 1] == added


def test_bracketing_stops_short_of_repeating_the_data(plan, tmp_path):
    planner = plan("--budgets 1e11 --sizes 2x32 2x40 2x48")
    sweep = extend(tmp_path, planner, planner.points)
    for point in sweep.points:
        plant_result(sweep, point, 1 + point.size / 1e6)
    assert next_points(planner, sweep) == [] and "epochs" in planner.warnings[-1]


def test_the_estimate_follows_the_timed_speeds(plan):
    point = replace(plan("--sizes 2x16 --tokens 1e5").points[0], tokens=10**6, flops=10**12)
    timed = [{"flops_per_token": c, "flops_per_second": s} for c, s in ((1e7, 4e10), (1e5, 1e10))]
    assert Clock(timed).seconds(point, 0) == pytest.approx(START_SECONDS + 50)


def test_a_repeated_flag_adds_to_its_list(plan):
    flags = "--sizes 2x16 --tokens 1e5 --variants a:model.smear=false --sizes=2x24 --seeds 1"
    planner = plan(flags + " --variants b:model.rope=false")
    assert list(planner.variants) == ["baseline", "a", "b"] and len(planner.points) == 6


def test_a_grids_points_are_the_same_in_another_order_and_beside_variants(plan):
    first = plan("--sizes 2x16 --grid train.lr_scale=1,2 model.smear=true")
    second = plan(
        "--sizes 2x16 --grid model.smear=true train.lr_scale=2,1 --variants a:model.rope=false"
    )
    assert all(point in second.points for point in first.points)


def test_one_size_at_several_budgets_is_no_isoflop_search(plan):
    assert plan("--sizes 2x16 --budgets 1e10 3e10").kind == "grid"


def test_what_makes_a_comparison_unfair_is_said(plan, data, tmp_path):
    prepare(["synthetic:30"], tmp_path, vocab_size=300)
    for flags, words in (
        (f"--tokens 1e5 --grid data={data},{tmp_path}", "different texts"),
        ("--variants wide:model.mlp_ratio=8", "other amounts of text"),
        ("--model.depth 3", "take the place of model.depth"),
    ):
        (note,) = set(plan(f"--sizes 2x16 {flags}").warnings)
        assert words in note


def test_a_size_that_was_added_gets_later_seeds_too(plan, tmp_path):
    flags = "--budgets 2e10 --sizes 2x32 2x40 2x48 --bracket 1"
    one, two = plan(flags), plan(f"{flags} --seeds 2")
    sweep = extend(tmp_path, one, one.points)
    for point in sweep.points:
        plant_result(sweep, point, 1e4 / point.size)
    sweep = extend(tmp_path, two, next_points(one, sweep) + two.points)
    assert [(point.shape, point.seed) for point in next_points(two, sweep)] == [("2x64", 1)]


def test_a_name_that_looks_like_a_formula_is_text_and_reads_back(plan, tmp_path):
    names = ["=1+1", "+rope", "-smear", "@home", "'=quoted", "'plain", "学习率"]
    sections = [f'[variants."{name}"]\nmodel.rope = false\n' for name in names]
    (file := tmp_path / "sweep.toml").write_text("".join(sections), encoding="utf-8")
    planner = plan("--sizes 2x16 --tokens 1e5 --config", str(file))
    table = tmp_path / "sweep/results.csv"
    sweep = extend(table.parent, planner, planner.points)
    for point in sweep.points:
        plant_result(sweep, point, 2.5)
    sweep.write_table()
    rows = csv.DictReader(table.read_text(encoding="utf-8").splitlines())
    assert not any(row["variant"][0] in "=+-@" for row in rows)
    assert load_table(table, FitOptions()).variants == ["baseline", *names]


def test_a_flag_that_a_grid_or_the_sizes_overrule_gets_a_warning(plan):
    planner = plan("--sizes 2x16 --model.depth 12 --grid seed=1,2 --seed 0")
    assert "model.depth" in planner.warnings[0] and "grid of seed" in planner.warnings[1]

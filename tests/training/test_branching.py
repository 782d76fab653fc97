"""Schedules without a file, and runs that go on from a checkpoint."""

import json
import math

import numpy as np
import pytest
from helpers import TINY, assert_same_bits, final_state, saved_steps, tiny, values

from nanochat_jax.config import GroupRates, MonitorConfig, TrainConfig
from nanochat_jax.data.mixture import MixedRows, Mixture, Position
from nanochat_jax.data.prepare import prepare
from nanochat_jax.inference.trained import load
from nanochat_jax.runs.folder import Run
from nanochat_jax.training.pretrain import pretrain
from nanochat_jax.training.recipe import pretraining_schedule

KEEPING = {"warmup_steps": 2, "monitor": MonitorConfig(val_every=0, samples=False, keep_every=4)}


@pytest.fixture(scope="module")
def trunk(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trunk")
    pretrain(data, folder, tiny(steps=16, schedule="constant", **KEEPING))
    return folder


@pytest.fixture(scope="module")
def whole(data, tmp_path_factory):
    """12 level steps, and 4 of decay."""
    folder = tmp_path_factory.mktemp("whole")
    pretrain(data, folder, tiny(steps=16, schedule="wsd", decay_fraction=0.25, warmup_steps=2))
    return folder


@pytest.fixture
def branch(cli, data, tmp_path):
    def run(init, *flags, out="branch", sets=(data,)):
        quiet = ["--monitor.no-samples", "--json", "--out", tmp_path / out]
        status, output, errors = cli("pretrain", "--init", init, "--data", *sets, *quiet, *flags)
        return errors if status else json.loads(output)

    return run


def test_the_shapes_of_the_schedules():
    def multipliers(name):
        train = TrainConfig(
            10, batch_tokens=64, warmup_steps=2, decay_fraction=0.4, final_lr=0.2, schedule=name
        )
        return [pretraining_schedule(TINY.resolve(256), train).lr_multiplier(n) for n in range(10)]

    assert multipliers("constant") == [0.5] + [1] * 9
    assert (
        multipliers("wsd") == multipliers("linear") == pytest.approx([0.5, *[1] * 6, 0.8, 0.6, 0.4])
    )
    cosine = [0.6 + 0.4 * math.cos(math.pi * n / 8) for n in range(8)]
    assert multipliers("cosine") == pytest.approx([0.5, 1, *cosine])


def test_clipping_and_the_rates_of_groups(data, tmp_path):
    """Adam's first moment after one step is a known share of the gradient that it was given."""
    rates = GroupRates(embedding=0, head=0.5)
    pretrain(data, tmp_path / "plain", tiny(steps=1))
    pretrain(data, tmp_path / "changed", tiny(steps=1, clip=0.01, group_lr=rates))
    plain, changed = final_state(tmp_path / "plain"), final_state(tmp_path / "changed")
    [norm] = values(tmp_path / "changed", "grad_norm")
    moments = [
        s.optimizer.inner_states["head"].inner_state[0].mu["head.kernel"] for s in (plain, changed)
    ]
    assert norm > 0.1
    np.testing.assert_allclose(moments[1], moments[0] * 0.01 / norm, rtol=1e-4, atol=1e-12)
    first, second = (
        Run.open(tmp_path / name).description["recipe"]["rates"] for name in ("plain", "changed")
    )
    assert second == first | {"embedding": 0, "head": first["head"] / 2}
    assert not np.array_equal(plain.params["embedding.table"], changed.params["embedding.table"])


def test_a_cooldown_is_the_run_that_had_its_schedule_from_the_start(trunk, whole, branch, tmp_path):
    result, expected = branch(f"{trunk}@12", "--cooldown", 4), Run.open(whole).result()
    assert_same_bits(final_state(tmp_path / "branch"), final_state(whole))
    assert all(result[key] == expected[key] for key in ("tokens", "flops", "val_bpb", "epochs"))
    assert values(tmp_path / "branch", "tokens") == values(whole, "tokens")[12:]
    assert result["parent"] == {
        "run": str(trunk),
        "step": 12,
        "tokens": 12 * 512,
        "flops": expected["flops"] * 3 // 4,
    }
    assert branch(f"{trunk}@12", "--cooldown", 4) == result
    assert "cooldown was 4 and is now 5" in branch(f"{trunk}@12", "--cooldown", 5)


def test_an_extension_is_the_longer_run(data, whole, branch, tmp_path):
    short = tmp_path / "short"
    pretrain(data, short, tiny(steps=8, schedule="wsd", decay_fraction=0.25, warmup_steps=2))
    assert saved_steps(short) == [6, 8]
    assert branch(short, "--extend", 4, out="middle")["steps"] == 6
    assert branch(tmp_path / "middle", "--extend", 4)["tokens"] == 16 * 512
    assert_same_bits(final_state(tmp_path / "branch"), final_state(whole))


def test_training_goes_on_with_other_text_and_another_context(trunk, data, branch, tmp_path):
    prepare(["synthetic:50"], other := tmp_path / "other", tokenizer="bytes")
    flags = ["--train.steps", 2, "--model.context", 128, "--train.lr-scale", 0]
    result = branch(trunk, *flags, sets=(data, other))
    assert (result["steps"], result["batch_tokens"], result["tokens"]) == (2, 512, 18 * 512)
    assert_same_bits(*(load(run).params["head.kernel"] for run in (trunk, tmp_path / "branch")))
    assert (
        final_state(tmp_path / "branch").optimizer.inner_states["head"].inner_state[0].count == 18
    )

    # The set that the parent read is taken up where it stopped, and the new one from its start.
    position = Position(**Run.open(tmp_path / "branch").description["position"])
    for folder, first_row in ((data, 16 * 4), (other, 0)):
        rows = [MixedRows(Mixture.open([folder]), 128, 0, start) for start in (position, None)]
        assert np.array_equal(
            rows[0].between(0, 2).inputs, rows[1].between(first_row, first_row + 2).inputs
        )

    branch(trunk, "--train.steps", 2, "--train.optimizer", "adamw", out="adamw")
    assert values(tmp_path / "adamw")[0] < values(trunk)[0] - 1


def test_what_cant_be_branched_is_refused(trunk, whole, base, branch, tmp_path):
    prepare(["synthetic:50"], other := tmp_path / "other", vocab_size=300)
    assert "began its decay after step 12" in branch(whole, "--cooldown", 2)
    assert "no checkpoint from before its decay" in branch(base, "--extend", 2)
    assert "It has 4, 8, 12, 16" in branch(f"{trunk}@5", "--cooldown", 2)
    assert "train.lr_scale was None" in branch(trunk, "--cooldown", 2, "--train.lr-scale", 2)
    assert "don't fit this model: blocks." in branch(trunk, "--model.depth", 3)
    assert f"--tokenizer {trunk}" in branch(trunk, sets=(other,))
    assert not (tmp_path / "branch").exists()

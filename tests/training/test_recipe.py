from dataclasses import replace

import numpy as np
import pytest

from nanochat_jax.config import FinetuneConfig, ModelConfig, TrainConfig, settings
from nanochat_jax.errors import UserError
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.training.recipe import pretraining_schedule, sft_schedule

D4, D12 = (ModelConfig(depth=depth).resolve(32_768) for depth in (4, 12))


def test_a_million_tokens_break_upstreams_rule_and_not_the_small_one():
    upstream = pretraining_schedule(D4, TrainConfig(tokens=10**6, rule="upstream"))
    assert (upstream.steps, round(upstream.weight_decay)) == (30, 92)
    small = pretraining_schedule(D4, TrainConfig(tokens=10**6))
    assert (small.rule, small.batch_tokens, small.steps) == ("small", 2048, 488)
    assert small.weight_decay < 1 and small.lr_scale > 2 * upstream.lr_scale


@pytest.mark.parametrize(
    ("tokens", "batch", "lr_scale"),
    [(1e4, 128, 0.25), (375e3, 512, 0.5), (8e5, 768, 0.612), (1e6, 1024, 0.707), (3e6, 2048, 1)],
)
def test_the_small_rule_where_it_was_tuned(tokens, batch, lr_scale):
    model = ModelConfig(depth=2, context=64).resolve(256)
    recipe = pretraining_schedule(model, TrainConfig(tokens=int(tokens)))
    assert (recipe.batch_tokens, recipe.lr_scale) == (batch, pytest.approx(lr_scale, abs=1e-3))


@pytest.mark.parametrize("batch_tokens", [None, 2**16])
def test_the_small_rule_joins_upstreams_without_a_step(batch_tokens):
    horizons = np.geomspace(1e6, 4e9, 400).astype(int).tolist()
    recipes = [
        pretraining_schedule(D4, TrainConfig(tokens=tokens, batch_tokens=batch_tokens))
        for tokens in horizons
    ]
    settings = np.array([(r.batch_tokens, r.lr_scale, r.weight_decay) for r in recipes], float)
    jumps = np.exp(np.abs(np.diff(np.log(settings), axis=0)).max(axis=0))
    assert (jumps <= ([1.01, 1.02, 1.03] if batch_tokens else [2.01, 1.42, 1.42])).all()
    assert (recipes[0].rule, recipes[-1].rule) == ("small", "upstream")
    last = TrainConfig(tokens=horizons[-1], batch_tokens=batch_tokens, rule="small")
    assert pretraining_schedule(D4, last) == replace(recipes[-1], rule="small")


def test_the_depths_below_12_lead_up_to_it():
    models = (ModelConfig(depth=depth).resolve(32_768) for depth in range(2, 13))
    *below, dial = (pretraining_schedule(model, TrainConfig()) for model in models)
    assert all(1400 < recipe.steps < 3000 and recipe.weight_decay < 0.3 for recipe in below)
    assert below[-1].batch_tokens == dial.batch_tokens
    assert below[-1].lr_scale == pytest.approx(dial.lr_scale, rel=0.05)
    assert below[-1].weight_decay == pytest.approx(dial.weight_decay, rel=0.05)


def test_a_horizon_in_flops_is_the_same_as_in_tokens():
    by_flops = pretraining_schedule(D12, TrainConfig(flops=1e9 * flops_per_token(D12)))
    assert by_flops == pretraining_schedule(D12, TrainConfig(tokens=10**9))
    assert 0 <= 10**9 - by_flops.steps * by_flops.batch_tokens < by_flops.batch_tokens


def test_a_horizon_in_steps_keeps_the_dials_batch():
    assert pretraining_schedule(D12, TrainConfig(steps=2520)).batch_tokens == 2**19
    assert pretraining_schedule(D12, TrainConfig(steps=7)).batch_tokens == 2**19


def test_the_batch_is_whole_rows():
    odd = ModelConfig(depth=2, context=100).resolve(256)
    assert pretraining_schedule(odd, TrainConfig()).batch_tokens % 100 == 0
    with pytest.raises(UserError, match=r"multiple of the context \(100\), such as 1000"):
        pretraining_schedule(odd, TrainConfig(batch_tokens=1024))
    with pytest.raises(UserError, match="less than one batch"):
        pretraining_schedule(odd, TrainConfig(flops=1000))


def test_speedrun():
    config = settings.preset("speedrun")
    recipe = pretraining_schedule(config.model.resolve(32_768), config.train)
    assert (recipe.batch_tokens, recipe.steps) == (2**20, 8 * (679_478_976 + 50_331_648) // 2**20)
    assert recipe.weight_decay == pytest.approx(0.05973842446340308)


def test_long_runs_have_upstreams_schedule():
    recipe = pretraining_schedule(D12, TrainConfig())
    multipliers = [recipe.lr_multiplier(step) for step in (0, 39, 882, 1701, 2520)]
    assert multipliers == pytest.approx([1 / 40, 1, 1, 0.525, 0.05])
    momenta = [recipe.momentum(step) for step in (0, 200, 400, 882, 1701, 2520)]
    assert momenta == pytest.approx([0.85, 0.91, 0.97, 0.97, 0.935, 0.90])


@pytest.mark.parametrize("steps", [1, 2, 8, 30, 100, 500])
def test_short_runs_decay_too(steps):
    recipe = pretraining_schedule(D4, TrainConfig(steps=steps))
    multipliers = [recipe.lr_multiplier(step) for step in range(steps + 1)]
    assert max(multipliers) == 1 and min(multipliers) > 0
    assert multipliers[-1] == pytest.approx(0.05)
    assert recipe.momentum(steps) == pytest.approx(0.90)


def test_only_the_smear_group_ignores_the_batch_size():
    small, large = (
        pretraining_schedule(D12, TrainConfig(batch_tokens=b)).rates for b in (2**19, 2**21)
    )
    assert {g: large[g] / small[g] for g in small} == dict.fromkeys(small, 2) | {"smear_backout": 1}


def test_finetuning_follows_upstream():
    earlier = pretraining_schedule(ModelConfig(depth=24).resolve(32_768), TrainConfig())
    recipe = sft_schedule(D12, FinetuneConfig(), earlier, rows_per_epoch=512 * 1000 - 1)
    assert (recipe.steps, recipe.batch_tokens, recipe.weight_decay) == (1000, 2**20, 0)
    assert [recipe.rates[g] for g in ("matrices", "embedding")] == pytest.approx([0.016, 0.24])
    assert [recipe.lr_multiplier(step) for step in (0, 500, 750, 1000)] == [1, 1, 0.5, 0]
    assert [recipe.momentum(step) for step in (0, 150, 999)] == pytest.approx([0.85, 0.9, 0.95])

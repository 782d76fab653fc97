"""Each example passes `check`, shards, resumes to the same bits and decodes as its full pass."""

import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from experimenting import config_of, decodes_as_its_full_pass, example, model_of
from helpers import TINY, assert_same_bits, at_batch, child_with_devices, values

from nanochat_jax.config import SystemConfig
from nanochat_jax.errors import Interrupted
from nanochat_jax.inference.full_passes import FullPassRunner
from nanochat_jax.inference.trained import load
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.model.params import parameter_counts
from nanochat_jax.training.pretrain import pretrain

EXAMPLES = ["moe", "convolution", "linear_attention", "tied_dropout", "lion", "distillation"]
STEPS = 8


def config_for(name, teacher):
    options = {"teacher": str(teacher)} if name == "distillation" else {}
    if name == "fast":
        return config_of("builtin:fast", STEPS, options={"ngram_rows": 512, "ngram_channels": 8})
    return config_of(example(name), STEPS, options=options)


@pytest.fixture(scope="module", params=[*EXAMPLES, "fast"])
def trained(request, data, base, tmp_path_factory):
    out, config = tmp_path_factory.mktemp(request.param), config_for(request.param, base)
    pretrain(data, out, config)
    return out, config


@pytest.fixture(scope="module")
def on_four():
    with child_with_devices(4) as call:
        yield call


@pytest.mark.slow
def test_it_learns_and_resumes_to_the_same_bits(trained, data, tmp_path, monkeypatch):
    out, config = trained
    assert values(out)[-1] < values(out)[0]
    at_batch(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        pretrain(data, tmp_path, config)
    pretrain(data, tmp_path, config)
    file = Path(config.model.architecture)
    assert_same_bits(*(load(run, architecture=file).params for run in (out, tmp_path)))


@pytest.mark.processes
def test_four_devices_give_the_same_losses(trained, data, tmp_path, on_four):
    """With all that could tell them apart: FSDP, remat and gradient accumulation."""
    out, config = trained
    system = SystemConfig(devices=4, sharding="full", micro_batch_rows=1)
    result = on_four(pretrain, data, tmp_path, replace(config, system=system))
    assert (result["devices"], result["remat"]) == (4, True)
    np.testing.assert_allclose(values(tmp_path), values(out), rtol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_engine_decodes_it_from_a_cache_as_its_full_pass(name):
    engine = decodes_as_its_full_pass(model_of(example(name)))
    assert not isinstance(engine._runner, FullPassRunner)
    assert engine.scheduler.totals.preemptions and engine.scheduler.totals.reused_tokens


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_it_is_short_and_passes_check(name, cli):
    assert len(Path(example(name)).read_text().splitlines()) < 80
    status, output, _ = cli("check", example(name), "--model.depth", 2, "--model.context", 16)
    assert status == 0 and output.count("ok  ") == 6


@pytest.mark.parametrize("top_k", [1, 2])
def test_experts_cost_only_their_own_tokens_and_the_router(top_k):
    dense, sparse = TINY.resolve(256), model_of(example("moe"), options={"top_k": top_k})
    mlps, routers = 2 * 2 * 32 * 128, 2 * 32 * 4
    assert flops_per_token(sparse) == flops_per_token(dense) + 6 * (routers + (top_k - 1) * mlps)
    assert parameter_counts(sparse).total() == parameter_counts(dense).total() + 3 * mlps + routers


def test_a_tied_table_is_stored_once_and_still_costs_its_product():
    dense, tied = TINY.resolve(256), model_of(example("tied_dropout"))
    assert parameter_counts(tied).total() == parameter_counts(dense).total() - 256 * 32
    assert flops_per_token(tied) == flops_per_token(dense)


def test_a_teacher_costs_its_forward_pass(base):
    student = model_of(example("distillation"), options={"teacher": str(base)})
    assert flops_per_token(student) == flops_per_token(TINY.resolve(256)) * 4 // 3

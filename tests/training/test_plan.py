"""The plan for a CPU's cores. What makes training fast there must change no result."""

import functools
import json
import os
import subprocess

import jax
import numpy as np
import pytest
from helpers import COMMAND, TINY, TINY_FLAGS, assert_same_bits, tiny, values

from nanochat_jax.config import ModelConfig, SystemConfig
from nanochat_jax.model.params import init_params
from nanochat_jax.runtime.devices import run_once_options
from nanochat_jax.training.plan import cpu_split, plan_devices
from nanochat_jax.training.pretrain import pretrain


@pytest.mark.parametrize(
    ("depth", "rows", "asked", "cores", "devices"),
    [
        (2, 8, None, 2, 2),
        (2, 12, None, 8, 4),  # 6 wouldn't divide the width
        (2, 3, None, 2, 1),
        (2, 12, 4, 2, 1),  # 6 rows each couldn't go 4 at a time
        (2, 8, 100, 2, 1),
        (2, 2**16, None, 2, 1),  # one device might wait too long for the other
        (12, 8, None, 2, 1),
    ],
)
def test_how_many_devices_a_cpu_becomes(depth, rows, asked, cores, devices):
    model = ModelConfig(depth=depth, context=64).resolve(256)
    assert cpu_split(model, rows, 64, asked, cores) == devices


@pytest.mark.processes
@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2, reason="one core"
)
def test_by_default_the_cores_share_the_rows_and_the_losses_are_the_same(data, tmp_path):
    def run(*command):
        unset = {key: value for key, value in os.environ.items() if key != "JAX_NUM_CPU_DEVICES"}
        words = map(str, [*COMMAND, *command, "--train.steps", 6, "--json"])
        return json.loads(subprocess.check_output(list(words), env=unset))

    split = run("pretrain", "--data", data, "--out", tmp_path / "split", *TINY_FLAGS)
    whole = pretrain(data, tmp_path / "whole", tiny(steps=6))
    assert split["devices"] > whole["devices"] == 1
    np.testing.assert_allclose(values(tmp_path / "split"), values(tmp_path / "whole"), atol=1e-5)
    assert split["val_loss"] == pytest.approx(whole["val_loss"], abs=1e-5)
    tuned = run("sft", "--init", tmp_path / "split", "--data", "spelling", "--out", tmp_path / "s")
    assert tuned["devices"] == split["devices"]


def test_new_weights_are_the_same_when_their_program_is_optimised_less(monkeypatch):
    device = jax.devices()[0]
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=3")
    assert not run_once_options(device)
    monkeypatch.delenv("XLA_FLAGS")
    assert run_once_options(device)
    model = TINY.resolve(256)
    plan = plan_devices(model, "muon", (8, model.context), SystemConfig(), "cpu")
    make_weights = functools.partial(init_params, model)
    # The tests run with XLA's optimisation off, so the level that users get has to be asked for.
    optimised = jax.jit(make_weights, compiler_options={"xla_backend_optimization_level": 3})
    assert_same_bits(plan.new_state(make_weights, 3).params, optimised(3))

"""Many devices in one process. JAX fixes their number as it starts, so a child does the work."""

import re
import shutil
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest
from helpers import QUIET, TINY, child_with_devices, final_state, relative_error, tiny, values

from nanochat_jax.config import (
    FinetuneConfig,
    LoraConfig,
    RlConfig,
    RlMonitorConfig,
    RolloutConfig,
    SftConfig,
    SystemConfig,
)
from nanochat_jax.errors import UserError
from nanochat_jax.evals.evaluate import EvalOptions, evaluate
from nanochat_jax.training.dry_run import DryRun
from nanochat_jax.training.grpo import rl
from nanochat_jax.training.pretrain import pretrain
from nanochat_jax.training.sft import sft

pytestmark = pytest.mark.processes

LEVELS = ("data", "zero2", "full")
# 3 layers and 10 rows divide among neither 4 devices nor 8.
UNEVEN = replace(tiny(steps=10, batch_tokens=640), model=replace(TINY, depth=3))


@pytest.fixture(scope="module")
def on_eight():
    with child_with_devices(8) as call:
        yield call


@pytest.fixture(scope="module")
def alone(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("alone")
    return folder, pretrain(data, folder, UNEVEN)


def on(config, **system):
    return replace(config, system=SystemConfig(**system))


@pytest.mark.parametrize(
    ("devices", "level"), [*((n, level) for n in (4, 8) for level in LEVELS), (3, "full")]
)
def test_every_level_trains_as_one_device_does(on_eight, alone, data, tmp_path, devices, level):
    config = on(UNEVEN, devices=devices, sharding=level, micro_batch_rows=1)
    result = on_eight(pretrain, data, tmp_path, config)
    assert (result["devices"], result["sharding"]) == (devices, level)
    np.testing.assert_allclose(values(tmp_path), values(alone[0]), atol=1e-5, rtol=0)
    assert values(tmp_path, "targets") == values(alone[0], "targets")
    assert result["val_loss"] == pytest.approx(alone[1]["val_loss"], abs=1e-5)
    assert result["val_tokens"] == alone[1]["val_tokens"]
    # The checkpoint holds the same weights and optimizer state, whichever device wrote each part.
    split, whole = final_state(tmp_path), final_state(alone[0])
    assert split.params.keys() == whole.params.keys()
    for (path, expected), array in zip(
        jax.tree.leaves_with_path(whole), jax.tree.leaves(split), strict=True
    ):
        assert relative_error(array, expected) < 1e-3, jax.tree_util.keystr(path)
    notes = " ".join(result["warnings"])
    assert "rows of padding" in notes and ("holds the rest whole" in notes) == (devices == 3)


def examine(config):
    """The shares of the weights and of the moments that a device really holds, and the program."""
    run = DryRun(replace(config, model=config.model.resolve(256)))
    run.step()
    shares = [
        sum(x.addressable_shards[0].data.nbytes for x in arrays) / sum(x.nbytes for x in arrays)
        for arrays in map(jax.tree.leaves, run.state)
    ]
    return shares, run.compiled.as_text()


def collectives(program):
    return re.findall(r".* (?:all-reduce|reduce-scatter|all-gather|all-to-all)\(.*", program)


@pytest.mark.parametrize("level", LEVELS)
def test_what_a_device_holds_and_what_it_sends(on_eight, level):
    config = on(replace(UNEVEN, model=replace(TINY, width=128)), sharding=level, micro_batch_rows=1)
    (weights, moments), program = on_eight(examine, config)
    assert weights == pytest.approx(1 / 8 if level == "full" else 1, rel=0.05)
    assert moments == pytest.approx(1 if level == "data" else 1 / 8, rel=0.05)
    sent = collectives(program)
    assert sent and any("/while/" in line for line in sent) == (level == "full")
    assert sum("reduce-scatter(" in line for line in sent) == (0 if level == "data" else 16)
    if level != "data":  # Muon's stacks have three sides, and only the gates' is gathered
        assert any("all-to-all(" in line for line in sent)
        assert not any(re.search(r"f32\[\d+,\d\d+,\d\d+\].* all-gather\(", line) for line in sent)


def with_memory(limit, function, *arguments):
    with mock.patch("nanochat_jax.training.plan.memory_limit", return_value=limit):
        return function(*arguments)


def test_fsdp_reduces_once_in_a_step_where_a_whole_gradient_fits(on_eight, alone, data, tmp_path):
    config = on(UNEVEN, devices=4, sharding="full", micro_batch_rows=1)
    on_eight(with_memory, 10**10, pretrain, data, tmp_path, config)
    np.testing.assert_allclose(values(tmp_path), values(alone[0]), atol=1e-5, rtol=0)
    (weights, _), program = on_eight(with_memory, 10**10, examine, config)
    assert weights == pytest.approx(1 / 4, rel=0.05)
    scatters = [line for line in collectives(program) if "reduce-scatter(" in line]
    assert scatters and not any("/while/" in line for line in scatters)


def test_all_devices_are_the_default_and_more_are_refused(on_eight, data, tmp_path):
    with pytest.raises(UserError, match="JAX sees 8"):
        on_eight(pretrain, data, tmp_path, on(UNEVEN, devices=9))
    with pytest.raises(UserError, match="must divide the 3 rows"):
        on_eight(pretrain, data, tmp_path, on(UNEVEN, devices=4, micro_batch_rows=2))
    result = on_eight(pretrain, data, tmp_path, on(UNEVEN, micro_batch_rows=1))
    assert (result["devices"], result["sharding"]) == (8, "zero2")


@pytest.mark.parametrize(("rank", "level"), [(0, "zero2"), (2, "full")])
def test_sft(on_eight, base, tmp_path, rank, level):
    config = SftConfig(train=FinetuneConfig(steps=10), lora=LoraConfig(rank), monitor=QUIET)
    one = sft(base, ["spelling:300"], tmp_path / "one", config)
    split = on(config, devices=4, sharding=level)
    four = on_eight(sft, base, ["spelling:300"], tmp_path / "four", split)
    np.testing.assert_allclose(values(tmp_path / "four"), values(tmp_path / "one"), atol=1e-5)
    assert four["val_loss"] == pytest.approx(one["val_loss"], abs=1e-4)


def test_rl(on_eight, chat, tmp_path):
    prompts, reward = tmp_path / "prompts.jsonl", tmp_path / "reward.py"
    prompts.write_text("".join(f'{{"prompt": "hi {n}"}}\n' for n in range(20)))
    reward.write_text("def reward(reply, record):\n    return len(set(reply)) / 8\n")
    train = RolloutConfig(steps=3, prompts=3, samples=3, max_tokens=8, temperature=2)
    config = RlConfig(train=train, monitor=RlMonitorConfig(val_every=0, val_samples=2))
    one = rl(chat, prompts, tmp_path / "one", config, None, reward)
    split = on(config, devices=2, sharding="full")
    two = on_eight(rl, chat, prompts, tmp_path / "two", split, None, reward)
    assert any(values(tmp_path / "one", "mixed_groups")) and two["val_reward"] == one["val_reward"]
    for key in ("reward", "loss", "kl", "entropy", "grad_norm"):
        found, expected = (values(tmp_path / name, key) for name in ("two", "one"))
        np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-3, err_msg=key)


def test_eval(on_eight, chat, data, task_data, tmp_path):
    tasks, options = ["bpb", "copa", "arc-easy"], EvalOptions(task_data, data)
    runs = [
        shutil.copytree(chat, tmp_path / name, ignore=shutil.ignore_patterns("scores"))
        for name in "ab"
    ]
    one, eight = evaluate(runs[0], tasks, options), on_eight(evaluate, runs[1], tasks, options)
    for found, expected in zip(eight["scores"], one["scores"], strict=True):
        assert found["value"] == pytest.approx(expected["value"], abs=1e-6)

import json
import shutil
import signal

import numpy as np
import pytest
from helpers import QUIET, assert_same_bits, at_batch, full_logits, one_device

from nanochat_jax.config import FinetuneConfig, LoraConfig, SftConfig
from nanochat_jax.data.packing import Rows
from nanochat_jax.errors import Interrupted
from nanochat_jax.inference import trained
from nanochat_jax.inference.trained import load
from nanochat_jax.model import lora
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import Run
from nanochat_jax.training.sft import sft

CONFIG = SftConfig(train=FinetuneConfig(steps=40), lora=LoraConfig(2, alpha=12), monitor=QUIET)
DATA = ["spelling:300", "arithmetic:100=2"]
IDS = list(range(90, 130))


def stored_names(item):
    return list(json.loads((item / "_METADATA").read_text())["tree_metadata"])


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, base):
    """Made from a copy of the base run, which is then removed."""
    folder = tmp_path_factory.mktemp("lora")
    sft(shutil.copytree(base, folder / "base"), DATA, folder / "run", CONFIG)
    assert_same_bits(load(folder / "base").params, load(base).params)
    shutil.rmtree(folder / "base")
    return folder / "run"


def test_a_small_adapter_learns_and_the_base_weights_stay(adapted, base):
    run = Run.open(adapted)
    result = run.result()
    assert result["val_loss"] < result["start"]["val_loss"] - 1
    assert set(result["val_sets"]) == {"spelling", "arithmetic"}
    # Query, key, value, out, up and down in 2 layers, and the head.
    assert result["trained_parameters"] == 2 * (2 * (64 + 48 + 48 + 64 + 160 + 160) + 32 + 256)
    names = stored_names(checkpoints.item_path(run, 40, "params"))
    assert len(names) == 2 * (2 * 6 + 1) and all(".lora_" in name for name in names)
    frozen = trained.restore_frozen(run, one_device())
    assert_same_bits(lora.unadapted(frozen), load(base).params)


def test_the_merged_model_gives_the_adapted_models_logits(adapted, base, tmp_path, cli):
    run, placement = Run.open(adapted), one_device()
    adapter = checkpoints.restore(
        run, 40, "params", placement.weight_layout(lora.adapter_shapes(run.model, 2))
    )
    expected = full_logits(run.model, trained.restore_frozen(run, placement) | adapter, IDS)
    assert cli("merge", adapted, "--out", tmp_path)[0] == 0
    merged, first = load(tmp_path).params, load(base).params
    np.testing.assert_allclose(full_logits(run.model, merged, IDS), expected, atol=1e-4)
    assert np.abs(full_logits(run.model, first, IDS) - expected).max() > 1
    change = 12 / 2 * np.array(adapter["head.lora_down"]) @ np.array(adapter["head.lora_up"])
    np.testing.assert_allclose(merged["head.kernel"] - first["head.kernel"], change, atol=1e-6)
    assert_same_bits(merged, load(adapted).params)
    assert "nothing to merge" in cli("merge", tmp_path, "--out", tmp_path / "again")[2]
    assert "other settings" in cli("merge", adapted, "--out", adapted)[2]


def test_a_resumed_adapter_is_the_same(adapted, base, tmp_path, monkeypatch):
    at_batch(monkeypatch, 20, lambda: signal.raise_signal(signal.SIGINT), Rows)
    with pytest.raises(Interrupted):
        sft(base, DATA, tmp_path, CONFIG)
    assert sft(base, DATA, tmp_path, CONFIG)["start"] == Run.open(adapted).result()["start"]
    assert_same_bits(load(tmp_path).params, load(adapted).params)


@pytest.mark.parametrize("flags", [[], ["--lora.rank", 2]], ids=["in full", "another adapter"])
def test_fine_tuning_goes_on_from_an_adapted_run(adapted, tmp_path, cli, flags):
    flags = [*flags, "--train.steps", 1, "--train.lr-scale", 0, "--monitor.no-samples", "--json"]
    output = cli("sft", "--init", adapted, "--data", *DATA, "--out", tmp_path, *flags)[1]
    assert json.loads(output)["val_loss"] == Run.open(adapted).result()["val_loss"]


def test_an_adapter_without_its_base_says_what_to_copy(adapted, tmp_path, cli):
    shutil.copytree(adapted, tmp_path / "run", ignore=shutil.ignore_patterns("frozen"))
    status, _, messages = cli("generate", tmp_path / "run")
    assert status == 2 and "frozen is missing. Copy checkpoints/60/params" in messages

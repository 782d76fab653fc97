"""What a release has stored must open in every later one."""

import json
import shutil
from dataclasses import fields

import numpy as np
import pytest
from helpers import QUIET, full_logits
from reference import FIXTURES

import nanochat_jax
from nanochat_jax.config import ModelConfig, PretrainConfig, TrainConfig
from nanochat_jax.data.store import PreparedData
from nanochat_jax.errors import UserError
from nanochat_jax.evals import evaluate
from nanochat_jax.files.storage import read_versioned
from nanochat_jax.inference.trained import load
from nanochat_jax.pipelines import demo, speedrun
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import Run
from nanochat_jax.scaling.folder import Sweep
from nanochat_jax.training.pretrain import pretrain

STORED = FIXTURES / "format-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
EXPECTED_EXPORTS = json.loads((STORED / "expected-exports.json").read_text())
EXPECTED_SWEEP = json.loads((STORED / "expected-sweep.json").read_text())


def test_a_stored_run_gives_the_logits_that_it_gave_then():
    model = load(STORED / "run")
    assert model.tokenizer.encode(EXPECTED["text"]) == EXPECTED["ids"]
    logits = full_logits(model.config, model.params, EXPECTED["ids"])
    np.testing.assert_allclose(logits[-1], EXPECTED["last_logits"], atol=1e-4)


def test_a_run_stores_every_constant_so_no_default_can_change_it(base):
    assert set(Run.open(base).description["model"]) == {f.name for f in fields(ModelConfig)}


def test_stored_data_opens():
    data = PreparedData.open(STORED / "data")
    assert data.tokenizer.decode(data.val.tokens[1:-1]) == EXPECTED["val_text"]


def test_a_stored_run_resumes_to_the_losses_that_it_would_have_had(tmp_path):
    shutil.copytree(STORED / "run", tmp_path / "run")
    model, train = Run.open(STORED / "run").model, TrainConfig(steps=40, batch_tokens=256)
    config = PretrainConfig(model=model, train=train, monitor=QUIET)
    pretrain(STORED / "data", tmp_path / "run", config)
    losses = [r["loss"] for r in Run.open(tmp_path / "run").metrics() if r["kind"] == "train"]
    assert losses == pytest.approx(EXPECTED["losses"], abs=1e-3)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="format version 2"):
        Run.open(tmp_path)


def test_a_stored_sweep_opens_fits_and_grows(tmp_path, cli):
    out = shutil.copytree(STORED / "sweep", tmp_path / "sweep")
    rows = Sweep.open(out).rows()
    for row, expected in zip(rows, EXPECTED_SWEEP["rows"], strict=True):
        assert {name: row[name] for name in expected} == expected  # it has gained columns
    found = json.loads(cli("fit", out, "--json")[1])["ablation"]["variants"]
    assert [v["difference"] for v in found] == pytest.approx(EXPECTED_SWEEP["differences"])
    assert cli("report", out, out / "runs/000")[0] == 2
    assert cli("report", out, "--formats")[0] == cli("report", out / "runs/000")[0] == 0

    flags = [*EXPECTED_SWEEP["flags"], "--data", STORED / "data", "--out", out]
    assert cli("sweep", *flags, "--seeds", 2, "--point", 3)[0] == 0
    grown = Sweep.open(out).rows()
    assert grown[:3] == rows
    assert grown[3]["loss"] == pytest.approx(grown[0]["loss"], abs=0.2)


def test_a_stored_rl_run_with_an_adapter_and_a_score_opens(tmp_path, cli):
    run = shutil.copytree(STORED / "adapter", tmp_path / "adapter")
    expected = json.loads((STORED / "expected-adapter.json").read_text())["last_logits"]
    assert cli("merge", run, "--out", tmp_path / "merged")[0] == 0
    for model in (load(run), load(tmp_path / "merged")):
        logits = full_logits(model.config, model.params, EXPECTED["ids"])
        np.testing.assert_allclose(logits[-1], expected, atol=1e-4)
    assert cli("report", run, "--formats")[0] == 0
    page = (run / "report.html").read_text()
    assert '<td>own.jsonl by reward.py</td><td class="number">0.5833<' in page and ">0.625<" in page


@pytest.mark.parametrize("name", ["imported", "export-safetensors", "export-transformers"])
def test_stored_exports_and_a_run_with_checksums_give_their_score(tmp_path, name):
    if (run := STORED / name).name == "imported":
        assert (run / "checkpoints/20/params" / checkpoints.CHECKSUMS).exists()
    else:
        nanochat_jax.import_run(STORED / name, run := tmp_path / "run")
    [found] = nanochat_jax.score(run, EXPECTED_EXPORTS["text"])
    assert found["nats"] == pytest.approx(EXPECTED_EXPORTS["nats"], abs=1e-3)


def test_half_prepared_data_is_finished(tmp_path, capsys):
    out = shutil.copytree(STORED / "preparing", tmp_path / "data")
    found = nanochat_jax.prepare("synthetic:6", out, tokenizer="bytes")
    assert found["fingerprint"] == EXPECTED_EXPORTS["fingerprint"]
    assert "Resuming after 2 documents" in capsys.readouterr().err


def test_a_stored_divergence_and_probes_are_shown(cli, tmp_path):
    assert "Lily put it dow" in cli("inspect", STORED / "diverged", "--batch", 2)[1]
    assert cli("report", STORED / "diverged", "--out", tmp_path, "--formats")[0] == 0
    assert "Inside diverged" in (tmp_path / "report.html").read_text()


def test_stored_summaries_and_a_points_failure_are_read(tmp_path):
    shown = demo.describe(read_versioned(STORED / "summaries/demo.json", demo.FORMAT_VERSION))
    assert "Of 200 held-out sums" in shown
    stages = read_versioned(STORED / "summaries/speedrun.json", speedrun.FORMAT_VERSION)
    assert "core/copa" in evaluate.describe(stages["base"]["eval"])
    sweep = Sweep.open(shutil.copytree(STORED / "sweep", tmp_path / "sweep"))
    shutil.rmtree(sweep.run_folder(point := sweep.points[0]))
    sweep.failure_path(point).parent.mkdir()
    shutil.copy(STORED / "summaries/failure.json", sweep.failure_path(point))
    assert sweep.rows()[0]["status"] == "out_of_memory"

"""Checkpoints that are kept by step, and RUN@STEP in the commands that read a run."""

import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import QUIET, assert_same_bits, at_batch, curve, final_state, saved_steps, tiny
from serving import TEXT, command_server

import nanochat_jax as nanochat
from nanochat_jax.config import FinetuneConfig, LoraConfig, SftConfig, SystemConfig
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import Interrupted, UserError
from nanochat_jax.evals import likelihood
from nanochat_jax.runs import scores
from nanochat_jax.runs.folder import Run, split_step
from nanochat_jax.training.pretrain import pretrain
from nanochat_jax.training.sft import sft

KEEPING = tiny(replace(QUIET, keep_every=20, keep_checkpoints=1), steps=60)
STORY = "Once upon a time, Tom had a red ball."


@pytest.fixture(scope="module")
def kept(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "kept"
    pretrain(data, folder, KEEPING)
    return folder


@pytest.fixture
def run(kept, tmp_path):
    return shutil.copytree(kept, tmp_path / "run")


@pytest.fixture
def story(tmp_path):
    (tmp_path / "story.txt").write_text(STORY)
    return tmp_path / "story.txt"


@pytest.fixture
def as_json(cli):
    def command(*arguments):
        status, output, messages = cli(*arguments, "--json")
        assert status == 0 and "unfinished" not in messages + output, messages
        return json.loads(output)

    return command


def spoil(run, step):
    files = (run / f"checkpoints/{step}/params").rglob("d/*")
    max(files, key=lambda file: file.stat().st_size).write_bytes(b"rot")


def test_keeping_changes_no_bit_of_training(kept, base):
    assert saved_steps(kept) == [20, 40, 60]
    assert curve(kept) == curve(base)
    assert_same_bits(final_state(kept), final_state(base))


@pytest.mark.parametrize("has_bucket", [False, True])
@pytest.mark.slow
def test_kept_checkpoints_outlive_a_resume_without_the_flag(
    kept, data, tmp_path, monkeypatch, has_bucket
):
    out = tmp_path / "run"
    config = replace(
        KEEPING, system=SystemConfig(bucket=str(tmp_path / "b") if has_bucket else None)
    )
    at_batch(monkeypatch, 55, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        pretrain(data, out, config)
    if has_bucket:
        shutil.rmtree(out)
    every_step = replace(QUIET, checkpoint_seconds=0, keep_checkpoints=1)
    pretrain(data, out, replace(config, monitor=every_step))
    assert saved_steps(out) == [20, 40, 60]
    assert_same_bits(nanochat.load(f"{out}@40").weights, final_state(kept, 40).params)
    with pytest.raises(UserError, match=r"no checkpoint of step 55\. It has 20, 40, 60"):
        Run.open(Path(f"{out}@55"))


@pytest.mark.slow
def test_a_kept_checkpoint_is_the_state_that_a_stop_at_its_step_saves(
    kept, data, tmp_path, monkeypatch
):
    at_batch(monkeypatch, 20, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        pretrain(data, tmp_path / "run", tiny(steps=60))
    assert saved_steps(tmp_path / "run") == [20]
    assert_same_bits(final_state(tmp_path / "run"), final_state(kept, 20))


def test_a_folder_may_have_an_at_sign_in_its_name(tmp_path):
    (tmp_path / "a@5").mkdir()
    assert split_step(tmp_path / "a@5") == (tmp_path / "a@5", None)
    assert split_step(tmp_path / "a@5@1,000") == (tmp_path / "a@5", 1000)
    assert split_step(tmp_path / "a@5/b") == (tmp_path / "a@5/b", None)


def test_the_commands_that_use_a_model_get_that_steps(kept, run, story, cli, as_json):
    for step in (40, 60):  # so that `run` is what `kept` was at step 20
        shutil.rmtree(run / f"checkpoints/{step}")
    early, sampled = f"{kept}@20", ["--prompt", "Once", "--seed", 1, "--max-tokens", 40]
    for command, *flags in (["generate", *sampled, "--json"], ["score", story], ["chat", *sampled]):
        status, output, messages = cli(command, early, *flags)
        assert status == 0 and "unfinished" not in messages
        _, expected, messages = cli(command, run, *flags)
        assert output == expected and "unfinished: using step 20 of 60" in messages
    assert nanochat.score(early, STORY) == nanochat.score(run, STORY) != nanochat.score(kept, STORY)
    assert nanochat.score(f"{kept}@60", STORY) == nanochat.score(kept, STORY)
    assert as_json("inspect", early) == as_json("inspect", kept)


@pytest.mark.slow
def test_a_step_is_served_under_its_name(kept):
    sampling = {"temperature": 1.0, "top_k": 50, "seed": 1, "max_tokens": 40}
    with command_server(f"{kept}@20") as client:
        assert client.get("/v1/models").json()["data"][0]["id"] == "kept@20"
        reply = client.post(TEXT, json={"prompt": "Once", **sampling})
    early, last = (nanochat.generate(run, "Once", **sampling) for run in (f"{kept}@20", kept))
    assert reply.json()["choices"][0]["text"] == early.text != last.text


def test_an_export_and_a_tokenizer_come_from_a_step(kept, tmp_path, cli, as_json):
    exported = as_json("export", f"{kept}@20", "--format", "nanochat", "--out", tmp_path / "out")
    [meta] = (tmp_path / "out").rglob("meta_*.json")
    assert (
        exported["step"] == 20 and str(Run.open(kept).result()["val_bpb"]) not in meta.read_text()
    )
    nanochat.export(f"{kept}@20", tmp_path / "plain", format="safetensors")
    nanochat.import_run(tmp_path / "plain", tmp_path / "back")
    assert_same_bits(nanochat.load(tmp_path / "back").weights, final_state(kept, 20).params)

    nanochat.prepare("synthetic:5", tmp_path / "data", tokenizer=f"{kept}@20")
    assert Tokenizer.load(tmp_path / "data").fingerprint == Tokenizer.load(kept).fingerprint


def test_a_step_without_a_whole_checkpoint_is_refused(run, story, tmp_path, cli):
    out = ["--out", tmp_path / "out"]
    commands = [[name] for name in ("generate", "chat", "eval", "inspect", "report", "profile")]
    commands += [["score", story], ["export", "--format", "safetensors", *out], ["merge", *out]]
    for command, *flags in commands:
        status, _, messages = cli(command, f"{run}@30", *flags)
        assert status == 2 and "no checkpoint of step 30. It has 20, 40, 60" in messages, command
    assert "step 0. It" in cli("prepare", story, "--tokenizer", f"{run}@0", *out)[2]
    assert "its step in digits" in cli("generate", f"{run}@last")[2]
    spoil(run, 40)
    status, _, messages = cli("generate", f"{run}@40")
    assert status == 2 and "is damaged. Restore it from a copy, or name another step" in messages


def test_the_closing_validation_is_never_given_for_an_earlier_step(run, task_data, cli, as_json):
    status, _, messages = cli("eval", f"{run}@20", "--tasks", "bpb")
    assert status == 2 and "needs a text" in messages
    assert cli("eval", run, "--tasks", "bpb", "--all-checkpoints")[0] == 2
    closing = Run.open(run).result()["val_bpb"]
    assert as_json("eval", f"{run}@60", "--tasks", "bpb")["scores"][0]["value"] == closing

    bundle = shutil.copytree(task_data / "core", run.parent / "bundle")
    for file in sorted((bundle / "eval_data").iterdir())[2:]:
        file.unlink()
    series = as_json("eval", run, "--all-checkpoints", "--task-data", bundle, "--limit", 2)
    assert ["bpb" in [s["name"] for s in one["scores"]] for one in series] == [False, False, True]
    assert "needs a text" in series[0]["warnings"][0]
    assert list(scores.history(run)["mean of 2 base tasks, in part"]) == [20, 40, 60]

    page = Path(cli("report", f"{run}@40", "--formats")[1].strip())
    text = page.read_text()
    assert page == run / "report-40.html" and "40 of 60" in text and "run@40 at step 40" in text
    assert f"{closing:.4f}" not in text and "unfinished" not in text and "step 60" not in text


def test_eval_goes_through_every_checkpoint_and_resumes(run, story, cli, as_json, monkeypatch):
    flags = ["--tasks", "bpb", "--data", story]
    expected = [nanochat.score(f"{run}@{n}", STORY)[0]["bits_per_byte"] for n in (20, 40, 60)]
    assert len(set(expected)) == 3
    middle = as_json("eval", f"{run}@40", *flags)

    calls, score = [], likelihood.score
    monkeypatch.setattr(likelihood, "score", lambda *given: calls.append(1) or score(*given))
    series = as_json("eval", run, "--all-checkpoints", *flags)
    assert [one["step"] for one in series] == [20, 40, 60] and series[1] == middle
    assert [one["scores"][0]["value"] for one in series] == pytest.approx(expected, rel=1e-6)
    table = cli("eval", run, "--all-checkpoints", *flags)[1].splitlines()
    assert [row.split()[1] for row in table[1:]] == [f"{bits:.4f}" for bits in expected]
    assert len(calls) == 2
    assert cli("eval", f"{run}@40", "--all-checkpoints", *flags)[0] == 2

    # Another text under the same name joins no curve of the first.
    story.write_text("Another story altogether.")
    as_json("eval", f"{run}@20", *flags)
    drawn = scores.history(run)["bpb on story.txt"]
    assert [one.value for one in drawn.values()] == pytest.approx(expected, rel=1e-6)

    spoil(run, 40)
    series = as_json("eval", run, "--all-checkpoints", *flags)
    assert [len(one["scores"]) for one in series] == [1, 0, 1]
    assert "Step 40 was left out" in series[1]["warnings"][0]


def test_a_step_is_fine_tuned_merged_and_inspected(run, tmp_path, cli, as_json):
    tuned, merged = tmp_path / "tuned", tmp_path / "merged"
    monitor = replace(QUIET, keep_every=2)
    config = SftConfig(train=FinetuneConfig(4), lora=LoraConfig(2), monitor=monitor)
    assert "unfinished" not in str(sft(Path(f"{run}@20"), ["spelling:50"], tuned, config))
    assert Run.open(tuned).description["init"]["step"] == 20
    assert cli("merge", f"{tuned}@2", "--out", merged)[0] == 0
    assert_same_bits(nanochat.load(merged).weights, nanochat.load(f"{tuned}@2").weights)
    [entry] = as_json("runs", merged)
    assert (entry["status"], entry["step"], entry["val_bpb"]) == ("finished", 2, None)
    assert cli("merge", tuned, "--out", merged)[0] == 2
    assert cli("report", merged, "--formats")[0] == 0

    picture = as_json("inspect", f"{run}@20", "--prompt", "Hi")["picture"]
    assert picture == str(run / "attention-20.png")

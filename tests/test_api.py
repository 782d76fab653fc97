import json
import re
import subprocess
import sys

import numpy as np
import pytest
from helpers import REPLIES, ROOT, SUM, curve, isoflop_rows, write_csv, write_jsonl

import nanochat_jax as nanochat

SMALL = {"depth": 2, "width": 32, "heads": 2, "kv_heads": 1, "context": 64}
QUIET = {"val_every": 0, "samples": False}


@pytest.mark.processes
def test_importing_starts_nothing_and_changes_nothing():
    code = (
        "import os, sys; before = dict(os.environ); import nanochat_jax as n;"
        "n.train, n.Model, n.UserError;"
        "assert not {'jax', 'numpy'} & set(sys.modules) and before == dict(os.environ);"
        "import jax; settings = dict(jax.config.values); [getattr(n, name) for name in n.__all__];"
        "assert settings == jax.config.values;"
        "assert not jax._src.xla_bridge.backends_are_initialized()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_name_is_in_the_manual():
    manual = (ROOT / "docs/python.md").read_text()
    assert [name for name in nanochat.__all__ if not re.search(rf"`@?{name}\b", manual)] == []


def test_from_text_to_rl(base, tmp_path):
    assert (
        nanochat.prepare("synthetic:200", tmp_path / "data", tokenizer="bytes")["documents"] == 200
    )
    train = {"steps": np.int64(60), "batch_tokens": 512}
    nanochat.train(
        str(tmp_path / "data"), tmp_path / "base", model=SMALL, train=train, monitor=QUIET
    )
    assert curve(tmp_path / "base") == curve(base)

    talk = {"stage": "sft", "init": tmp_path / "base", "train": {"steps": 2}, "monitor": QUIET}
    assert nanochat.train("arithmetic:50", tmp_path / "chat", **talk)["steps"] == 2
    (reward := tmp_path / "reward.py").write_text("def reward(reply, record):\n    return 0.25\n")
    result = nanochat.train(
        "arithmetic:50", tmp_path / "rl", stage="rl", init=tmp_path / "chat", reward=str(reward),
        train={"steps": 1, "prompts": 1, "samples": 2, "max_tokens": 2}, engine={"rows": 4},
        monitor={"val_problems": 1, "val_samples": 1},
    )  # fmt: skip
    assert result["val_reward"] == 0.25


def test_a_model_answers_as_it_does_in_the_commands(cli, chat, tmp_path):
    model = nanochat.load(str(chat))
    assert str(nanochat.chat(model, "hi", temperature=0)) == REPLIES["hi"]
    history = [{"role": "user", "content": "sum"}]
    history += [
        nanochat.chat(model, history, temperature=0).message,
        {"role": "user", "content": "bye"},
    ]
    assert (
        history[1]["content"] == SUM
        and nanochat.chat(chat, history, top_k=1).text == REPLIES["bye"]
    )

    flags = ["--prompt", "Once", "--seed", 3, "--max-tokens", 9, "--stop", "zz", "--json"]
    reply = nanochat.generate(model, "Once", seed=3, max_tokens=9, stop="zz")
    assert reply.ids == json.loads(cli("generate", chat, *flags)[1])["ids"]
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": "Hello"}])
    assert nanochat.score(model, "Hello") == json.loads(cli("score", chat, file, "--json")[1])
    assert model.decode(model.encode("é")) == "é" and model.settings["depth"] == 2
    with pytest.raises(nanochat.UserError, match="from 0 to 255"):
        model.decode([-1])
    assert nanochat.activations(model, "Hi", "logits")["logits"].shape == (3, 256)


def test_a_sweep_in_this_process_goes_on_past_a_point_that_diverges(base, data, tmp_path):
    result = nanochat.sweep(
        data, tmp_path, workers=0, model=SMALL, train={"batch_tokens": 512}, tokens=[60 * 512],
        grid={"train.lr_scale": (1e39, 0.5)},
    )  # fmt: skip
    assert [point["status"] for point in result["points"]] == ["diverged", "finished"]
    assert result["points"][1]["loss"] == curve(base, "final", "val_loss")[0][1]


def test_fit_finds_a_planted_law(tmp_path):
    law = nanochat.fit(
        write_csv(tmp_path / "a.csv", isoflop_rows()), bootstrap=0, predict=(1e9, 1e10)
    )
    assert (law["alpha"], law["beta"]) == pytest.approx((0.3, 0.4), abs=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nanochat.train("a", "b", model={"dept": 2}), r"Did you mean model\.depth"),
        (lambda: nanochat.train("a", "b", stage="sft"), "needs init"),
        (lambda: nanochat.prepare("a", "b", vocab=9), "Did you mean vocab_size"),
        (lambda: nanochat.prepare("a", "b", val=["c"]), "val must be text"),
        (lambda: nanochat.train("a", "b", preset=2025), "holds no finished prepared data"),
        (lambda: nanochat.fit("a", predict=1), "predict takes 2 values"),
        (lambda: nanochat.export("a", "b", format="transformer"), "Did you mean transformers"),
    ],
)
def test_a_mistake_is_a_user_error(call, message):
    with pytest.raises(nanochat.UserError, match=message):
        call()

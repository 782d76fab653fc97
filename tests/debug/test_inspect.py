import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import (
    TINY,
    curve,
    full_logits,
    log_softmax,
    random_model,
)

from nanochat_jax.debug.inspect import examine
from nanochat_jax.inference.trained import load
from nanochat_jax.model import params
from nanochat_jax.model.loss import total_nats
from nanochat_jax.runs.folder import Run

MODEL = random_model(replace(TINY, attention_cap=2.0, logit_cap=2.0, short_window=4))
IDS = [247, *b"Once upon a time"]


def test_a_prompts_losses_and_alternatives():
    found, logprobs = (
        examine(MODEL, IDS, 2),
        log_softmax(full_logits(MODEL.config, MODEL.params, IDS)),
    )
    nats = [token["nats"] for token in found["tokens"][1:]]
    np.testing.assert_allclose(nats, -logprobs[np.arange(16), IDS[1:]], 0, 1e-5)
    for shown, row in ((found["tokens"][4]["likeliest"], 3), (found["next"], -1)):
        assert [one["id"] for one in shown] == np.argsort(-logprobs[row])[:2].tolist()
        assert shown[0]["probability"] == pytest.approx(np.exp(logprobs[row].max()), 1e-4)


def test_inspect_shows_the_tree_and_a_prompt(cli, base, tmp_path):
    found, weights = json.loads(cli("inspect", base, "--json")[1]), load(base).params
    assert {a["name"]: tuple(a["shape"]) for a in found["arrays"]} == jax.tree.map(
        np.shape, weights
    )
    assert found["parameters"] == Run.open(base).result()["parameters"]
    row = next(line for line in cli("inspect", base)[1].splitlines() if "up.kernel" in line)
    assert " ".join(row.split()) == "up.kernel 32 × 128 2 8,192 float32 matrices (muon) whole whole"

    picture = tmp_path / "maps.png"
    status, output, _ = cli("inspect", base, "--prompt", "$é\x1b", "--chat", "--picture", picture)
    assert status == 0 and picture.read_bytes().startswith(b"\x89PNG") and "\x1b" not in output
    assert all(text in output for text in ("<|user_start|>", r"\xc3", "attention.entropy/mean"))
    assert "the model's context is 64" in cli("inspect", base, "--prompt", "a" * 64)[2]


def test_inspect_shows_the_very_rows_that_a_step_trained_on(cli, base, data, chat):
    command = ["inspect", base, "--batch", 1, "--data", data, "--rows", *range(8), "--json"]
    rows = json.loads(cli(*command)[1])["rows"]
    inputs, targets = (np.array([row[key] for row in rows]) for key in ("inputs", "targets"))
    model = Run.open(base).model
    total = jax.jit(lambda p: total_nats(params.bind(model, p), inputs, targets))(
        params.init_params(model, 0)
    )
    assert total / (targets >= 0).sum() == pytest.approx(curve(base)[0][1], abs=1e-6)

    file = chat.parent / "talk.jsonl"
    output = cli("inspect", chat, "--batch", 2, "--data", file, "--val", file, "--rows", *range(8))[
        1
    ]
    assert "<|user_start|>hi<|user_end|><|assistant_start|>⟦Hello 🙂!<|assistant_end|>⟧" in output
    assert "<|python_end|>⟧<|output_start|>42<|output_end|>⟦!" in output
    assert "isn't the data" in cli("inspect", chat, "--batch", 2, "--data", file)[2]
    assert "repeat its command's --data" in cli("inspect", chat, "--batch", 2)[2]

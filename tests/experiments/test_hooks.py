"""An experiment's options, optimizer, schedule and loss, from the command line to the result."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from experimenting import BARE, config_of, example, model_of, written
from helpers import (
    TINY_FLAGS,
    conversation,
    one_device,
    values,
    write_jsonl,
)

from nanochat_jax.errors import UserError
from nanochat_jax.inference.trained import load
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import Run
from nanochat_jax.training.finetuning import InitCheckpoint
from nanochat_jax.training.optim import build_optimizer
from nanochat_jax.training.pretrain import pretrain

QUICK = [*TINY_FLAGS, "--monitor.no-samples", "--json"]
STOCK = [
    "optax.sgd(0.1)",
    "optax.lion(1e-3)",
    "optax.adamw(optax.cosine_decay_schedule(1e-2, 5), mu_dtype=jnp.bfloat16)",
    "optax.adafactor(1e-2, min_dim_size_to_factor=4)",
    "optax.chain(optax.clip_by_global_norm(0.1), optax.adam(1e-2), optax.ema(0.5))",
    "optax.noisy_sgd(0.1, key=jax.random.key(0))",
    "optax.inject_hyperparams(optax.rmsprop)(1e-2)",
    "optax.MultiSteps(optax.adam(1e-2), 2)",
    "optax.contrib.muon(1e-2)",
    "optax.polyak_sgd(0.1)",
]


@pytest.mark.parametrize("expression", STOCK)
def test_a_stock_optimizer_gives_its_own_updates_across_a_checkpoint(expression, tmp_path):
    file = written(tmp_path, f"def optimizer(options):\n    return {expression}")
    ours = build_optimizer("muon", "float32", model=model_of(file))
    stock = optax.with_extra_args_support(
        eval(expression, {"optax": optax, "jax": jax, "jnp": jnp})
    )
    params = {"head.kernel": jnp.linspace(-1, 1, 64).reshape(8, 8), "smear_scale": jnp.ones(())}
    grads, rates = jax.tree.map(jnp.cos, params), {"head": 0.5, "smear_backout": 1.0}
    update = jax.jit(lambda state: ours.update(grads, state, params, rates=rates, loss=2.0))
    their_update = jax.jit(lambda state: stock.update(grads, state, params, value=2.0))

    _, state = update(ours.init(params))
    path = checkpoints.epath.Path(tmp_path / "state")
    checkpoints.write(path, state)
    found, _ = update(checkpoints.read(path, one_device().state_layout(state), ""))
    expected, _ = their_update(their_update(stock.init(params))[1])
    np.testing.assert_allclose(found["head.kernel"], 0.5 * expected["head.kernel"], rtol=1e-5)
    np.testing.assert_allclose(found["smear_scale"], expected["smear_scale"], rtol=1e-5)


def test_an_optimizer_for_one_group_and_a_schedule(data, tmp_path, cli):
    source = """
    def optimizer(options):
        return {"head": optax.chain(optax.scale_by_sign(), optax.scale(-0.01))}

    def schedule(progress, options):
        return 1 - progress
    """
    config = config_of(written(tmp_path, source), 4, model=BARE, monitor={"keep_every": 1})
    pretrain(data, run := tmp_path / "run", config)
    assert values(run, "lr_multiplier") == [1, 0.75, 0.5, 0.25]
    before, after = (load(run, step=step).params for step in (2, 3))  # which needs no file
    np.testing.assert_allclose(
        abs(after["head.kernel"] - before["head.kernel"]).max(), 0.005, rtol=1e-4
    )
    assert abs(after["embedding.table"] - before["embedding.table"]).max() > 0.05
    assert cli("generate", run, "--experiment", tmp_path / "mine.py", "--max-tokens", 1)[0] == 0


def test_a_loss_changes_what_is_trained_and_not_what_is_measured(data, tmp_path):
    source = """
    def loss(model, batch, options):
        return 0 * token_nats(model, batch.inputs, batch.targets) + 0.125
    """
    result = pretrain(data, tmp_path / "run", config_of(written(tmp_path, source), 2, model=BARE))
    assert values(tmp_path / "run") == [0.125, 0.125]
    assert result["val_loss"] == pytest.approx(np.log(256), abs=0.05)


def test_options_come_from_flags_over_a_file_and_are_kept(data, tmp_path, cli):
    (tmp_path / "a.toml").write_text(
        f'experiment = "{example("lion")}"\n[options]\nrate = 1\nwarmup = 0.5'
    )
    command = [
        "pretrain",
        "--config",
        tmp_path / "a.toml",
        "--data",
        data,
        "--out",
        tmp_path / "run",
    ]
    command += [*QUICK, "--train.steps", 2]
    assert "The peak learning rate." in cli(*command, "--help")[1]
    assert cli(*command, "--options.rate", "1e-3")[0] == 0
    assert Run.open(tmp_path / "run").model.options == {"rate": 0.001, "warmup": 0.5}
    status, _, errors = cli(*command)
    assert status == 2 and "options.rate was 0.001 and is now 1.0" in errors
    status, _, errors = cli("plan", "--options.rate", 1)
    assert status == 2 and "--experiment" in errors


def test_options_are_axes_of_a_sweep(data, tmp_path, cli):
    command = ["sweep", "--data", data, "--out", tmp_path, *QUICK, "--tokens", 1024, "--workers", 0]
    variant = f"moe:experiment={example('moe')},options.top_k=2"
    dense, sparse = json.loads(cli(*command, "--variants", variant, "--dry-run")[1])["points"]
    assert sparse["flops"] - dense["flops"] == 1024 * 6 * (2 * 2 * 32 * 128 + 2 * 32 * 4)
    lion = ["--experiment", example("lion"), "--options.warmup", 0, "--grid", "options.rate=0,1e-2"]
    still, moved = json.loads(cli(*command, *lion)[1])["points"]
    assert still["loss"] == pytest.approx(np.log(256), abs=0.02) and moved["loss"] < 5.3
    assert "options.warmup was 0.0" in cli(*command, *lion, "--options.warmup", 0.5)[2]


@pytest.mark.slow
def test_fine_tuning_takes_an_experiment(data, base, tmp_path, cli):
    """A plain run gets another optimizer, a run of experts keeps its loss, and none gets lost."""
    talks = [{"messages": conversation(f"{n}?", f"{n}!"), "answer": f"{n}!"} for n in range(40)]
    file, quick = write_jsonl(tmp_path / "a.jsonl", talks), ["--train.steps", 2, "--json"]
    sft = ["sft", "--data", file, "--monitor.no-samples", *quick]
    frozen = ["--experiment", example("lion"), "--options.rate", 0]
    result = json.loads(cli(*sft, "--init", base, "--out", tmp_path / "still", *frozen)[1])
    assert result["val_loss"] == result["start"]["val_loss"]
    assert result["total_tokens"] == (60 + 2) * 512 and result["tokens"] == 2 * 512

    moe = ["--experiment", example("moe")]
    status, _, errors = cli(*sft, "--init", base, "--out", tmp_path / "misfit", *moe)
    assert status == 2 and "blocks.0.mlp.down was absent" in errors

    pretrain(data, tmp_path / "moe", config_of(example("moe"), 2, options={"experts": 2}))
    assert (
        cli(*sft, "--init", tmp_path / "moe", "--out", tmp_path / "lora", "--lora.rank", 2, *moe)[0]
        == 0
    )
    rl = ["rl", "--task", file, "--train.prompts", 2, "--train.samples", 2, "--train.max-tokens", 4]
    assert cli(*rl, *quick, "--init", tmp_path / "lora", "--out", tmp_path / "rl", *moe)[0] == 0
    assert min(values(tmp_path / "rl", "experiment/balance")) > 0.5


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "must define `class Model\\(GPT\\)`, `optimizer`"),
        ("optimizer = optax.adam(1e-3)", "as in `def optimizer\\(options\\)`"),
        ("def optimizer(options): return 3", "must return an optax transformation"),
        ("def optimizer(options): return {'matrix': optax.sgd(1)}", "Did you mean matrices"),
        ("def schedule(progress): return 1", "as in `def schedule\\(progress, options\\)`"),
        ("def schedule(progress, options): return -1", "gave -1.0"),
        ("def loss(model, batch, options): pass", "is no array"),
        ("class Options: a = 1\nloss = print", "@dataclass"),
    ],
)
def test_a_mistake_in_a_hook_gets_one_message(data, tmp_path, source, message):
    with pytest.raises(UserError, match=message):
        pretrain(data, tmp_path / "run", config_of(written(tmp_path, source), model=BARE))


def test_an_edited_file_keeps_the_options_of_the_run_that_it_goes_on_from(data, tmp_path):
    pretrain(data, tmp_path / "run", config_of(example("lion"), 1, options={"rate": 0.5}))
    (tmp_path / "edited.py").write_text(Path(example("lion")).read_text() + "# A comment.")
    parent = InitCheckpoint.open(tmp_path / "run", tmp_path / "edited.py", {"warmup": 0})
    assert parent.model.options == {"rate": 0.5, "warmup": 0}

"""`--preset fast`. test_examples.py also shards and resumes it."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from experimenting import decodes_as_its_full_pass, model_of
from helpers import TINY, TINY_FLAGS, conversation, full_logits, random_params, write_jsonl

from nanochat_jax.config import settings
from nanochat_jax.inference.trained import load
from nanochat_jax.model.cache_check import check_decoding, random_weights
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.lora import adapter_shapes, merge_adapter
from nanochat_jax.model.params import bind, param_shapes
from nanochat_jax.recipes import fast
from nanochat_jax.runs.folder import Run
from nanochat_jax.training.checking import check
from nanochat_jax.training.recipe import pretraining_schedule

SMALL_TABLE = {"ngram_rows": 512, "ngram_channels": 8}
PRESET = settings.override(TINY, settings.preset_changes("fast")["model"])
FAST = model_of("builtin:fast", PRESET, options=SMALL_TABLE)
OFF = {"ngram_channels": 0, "copy": False, "taps": 0, "key_shift": False, "attention_every": 1}
IDS = np.random.default_rng(0).integers(3, size=(2, 64), dtype=np.int32)  # with many repeats
HELLO = {"messages": conversation("hi", "Hello!")}


def test_with_every_option_off_it_is_nanochats_model():
    plain, off = TINY.resolve(256), model_of("builtin:fast", options=OFF)
    assert param_shapes(off) == param_shapes(plain)
    params = random_params(plain)
    np.testing.assert_allclose(
        full_logits(off, params, IDS[0]), full_logits(plain, params, IDS[0]), atol=1e-5
    )


@pytest.mark.parametrize("context", [64, 12])
def test_the_match_is_the_longest_and_then_the_latest(context):
    def by_search(row, at):
        for length in (4, 3, 2, 1):
            for place in range(at, max(length, at - context + 4) - 1, -1):
                if row[place - length : place] == row[at + 1 - length : at + 1]:
                    return length, row[place]
        return 0, 0

    found = np.stack(jax.jit(fast.longest_match, static_argnums=1)(IDS, context), -1)
    expected = [[by_search(row, at) for at in range(len(row))] for row in IDS.tolist()]
    np.testing.assert_array_equal(found, expected)
    assert set(found[..., 0].ravel()) == {0, 1, 2, 3, 4}


def test_it_computes_what_stored_runs_were_trained_with():
    params = random_weights(FAST, np.random.default_rng(0))
    logits = full_logits(FAST, params, IDS[0])
    pinned = [-0.568081, -0.630678, -2.242390, 0.477244]
    np.testing.assert_allclose(logits[[0, 1, 20, 63], [5, 6, 7, 8]], pinned, atol=1e-4)


def test_merging_a_lora_adapter_changes_nothing():
    rng = np.random.default_rng(0)
    params = random_weights(FAST, rng) | {"lora_scale": jnp.float32(1)}
    for name, factor in adapter_shapes(FAST, 2).items():
        params[name] = jnp.asarray(rng.normal(0, 0.2, factor.shape), "float32")
    merged = full_logits(FAST, merge_adapter(params), IDS[0])
    np.testing.assert_allclose(full_logits(FAST, params, IDS[0]), merged, atol=1e-3)


def test_it_stays_in_bfloat16_at_any_depth():
    for depth in (1, 3):
        config = replace(FAST, depth=depth, value_embeddings="per_layer")

        def hidden(params, config=config):
            return bind(config, params, Compute("bfloat16"))(IDS)[0]

        assert jax.eval_shape(hidden, param_shapes(config)).dtype == jnp.bfloat16


def test_the_heads_update_is_whitened_and_then_scaled_for_each_token():
    rng, optimizer = np.random.default_rng(0), fast.optimizer(fast.Options())["head"]
    grads = rng.normal(size=(12, 8, 40)) * np.geomspace(1, 10, 8)[:, None]
    state, update = optimizer.init(jnp.zeros((8, 40))), jax.jit(optimizer.update)
    covariance = squares = 0
    for step, grad in enumerate(grads):
        covariance = 0.98 * covariance + grad @ grad.T
        if step % 10 == 0:
            u, s, _ = np.linalg.svd(covariance * 8 / np.trace(covariance) + 1e-3 * np.eye(8))
            root = u / np.sqrt(s) @ u.T
        squares = 0.995 * squares + 0.005 * np.mean((root @ grad) ** 2, 0)
        expected = -0.28 / np.sqrt(8) * root @ grad / np.sqrt(squares / (1 - 0.995 ** (step + 1)))
        found, state = update(np.float32(grad), state)
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert not np.any(update(jnp.zeros((8, 40)), optimizer.init(jnp.zeros((8, 40))))[0])


def test_the_preset_doubles_the_batch_that_the_rule_derives():
    train = replace(settings.preset("fast").train, tokens=3_000_000)
    doubled, usual = (pretraining_schedule(FAST, replace(train, batch_scale=s)) for s in (2, 1))
    assert (train.batch_scale, doubled.batch_tokens, usual.batch_tokens) == (2, 4096, 2048)
    tripled = pretraining_schedule(FAST, settings.override(train, {"group_lr": {"all": 3}}))
    assert tripled.rates == pytest.approx({name: 3 * x for name, x in doubled.rates.items()})


@pytest.mark.slow
def test_it_passes_check_and_decodes_from_a_cache_even_past_its_context():
    assert [name for name, finding in check(FAST).items() if not finding.passed] == []
    assert decodes_as_its_full_pass(FAST).scheduler.totals.preemptions
    short = replace(FAST, context=16, short_window=8)
    assert check_decoding(short, random_weights(short, np.random.default_rng(0)), IDS).passed


@pytest.mark.slow
def test_no_command_needs_a_file_for_it(cli, data, tmp_path):
    def run(*arguments):
        status, output, errors = cli(*arguments)
        assert status == 0, errors
        return output

    quiet = ["--monitor.no-samples", "--monitor.val-every", 0, "--json"]
    base, talk = tmp_path / "base", write_jsonl(tmp_path / "talk.jsonl", 9 * [HELLO])
    flags = ["--data", data, "--train.steps", 20, *quiet]
    first = run("pretrain", "--preset", "fast", *TINY_FLAGS, *flags, "--out", base)
    more = run("pretrain", "--init", base, *flags, "--out", tmp_path / "more")
    assert json.loads(more)["val_bpb"] < json.loads(first)["val_bpb"]
    run("sft", "--init", base, "--data", talk, "--out", tmp_path / "chat", "--lora.rank", 2, *quiet)
    assert Run.open(tmp_path / "chat").model == Run.open(base).model
    run("export", base, "--format", "safetensors", "--out", tmp_path / "export")
    run("import", tmp_path / "export", "--out", tmp_path / "back")
    assert load(tmp_path / "back").config == load(base).config
    status, _, errors = cli("export", base, "--format", "nanochat", "--out", tmp_path / "no")
    assert status == 2 and "safetensors" in errors

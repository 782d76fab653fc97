"""The Llama family, in and out, with no outside judge. `test_llama_judges.py` has those."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest
from helpers import REPLIES, TINY, conversation, full_logits, plant_run, write_jsonl
from open_models import FAMILIES, write_model

import nanochat_jax
from nanochat_jax.config import settings
from nanochat_jax.data.synthetic import synthetic_stories
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import UserError
from nanochat_jax.inference.trained import load
from nanochat_jax.model.cache_check import check_decoding
from nanochat_jax.model.experiments import load_experiment
from nanochat_jax.runs.folder import Run

IDS = np.arange(3, 600, 15)
QUIET = {"val_every": 0, "samples": False}
# The last position's first logits, as transformers 5.27 computes them. Stored runs depend on these.
PINNED = {
    "smollm2": [-1.4785, -1.3472, 1.5423],
    "llama 2": [-0.8938, -2.3745, 0.3963],
    "llama 3": [-0.0797, 4.2379, -2.0928],
    "qwen2": [-0.668, -0.6216, 1.0236],
    "qwen3": [0.7155, 0.7844, -0.764],
}


def llama(**changes):
    changes = settings.PRESETS["llama"]["model"] | changes
    return load_experiment(settings.override(TINY, changes))


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smol")
    nanochat_jax.import_run(write_model(folder / "source"), folder / "run")
    return folder / "run"


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_transformers_logits_and_comes_back_the_same(family, tmp_path):
    result = nanochat_jax.import_run(write_model(tmp_path / "source", family), tmp_path / "run")
    model = load(tmp_path / "run")
    assert (result["stage"], result["warnings"]) == ("sft", [])
    logits = full_logits(model.config, model.params, IDS)
    np.testing.assert_allclose(logits[-1, :3], PINNED[family], atol=2e-4)

    nanochat_jax.export(tmp_path / "run", tmp_path / "out", format="transformers")
    nanochat_jax.import_run(tmp_path / "out", tmp_path / "again")
    again = load(tmp_path / "again")
    assert (again.config, again.tokenizer.fingerprint) == (
        model.config,
        model.tokenizer.fingerprint,
    )
    assert again.tokenizer.source.template == model.tokenizer.source.template
    assert all(np.array_equal(again.params[name], model.params[name]) for name in model.params)
    if family == "qwen3":  # whose heads aren't width / heads wide
        assert check_decoding(model.config, model.params, np.int32([IDS, IDS[::-1]])).passed


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma"}, "type gemma"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope_type is 'yarn'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"attention_bias": True}, "q_proj.bias is missing"),
        ({"vocab_size": 300}, "the model only 300"),
    ],
)
def test_what_cannot_be_computed_exactly_is_refused_by_name(cli, tmp_path, changes, named):
    source = write_model(tmp_path / "source", **changes)
    status, _, said = cli("import", source, "--out", tmp_path / "run")
    assert status == 2 and named in said and not (tmp_path / "run").exists()


def test_a_long_context_is_shortened_aloud(tmp_path):
    source = write_model(tmp_path / "source", max_position_embeddings=131_072)
    [note] = nanochat_jax.import_run(source, tmp_path / "usual")["warnings"]
    assert "8,192 tokens, of the model's 131,072" in note
    nanochat_jax.import_run(source, tmp_path / "short", context=99)
    assert [Run.open(tmp_path / name).model.context for name in ("usual", "short")] == [8192, 99]


def test_the_commands_that_read_work_on_an_imported_run(cli, smol, tmp_path):
    model = load(smol)
    ids = model.tokenizer.encode("Once upon a time")  # with no BOS token, as its tokenizer has it
    reply = nanochat_jax.generate(smol, "Once upon a time", temperature=0, max_tokens=6)
    logits = full_logits(model.config, model.params, ids + reply.ids)
    assert reply.ids == logits[len(ids) - 1 : -1].argmax(1).tolist()

    [score] = nanochat_jax.score(smol, "Once upon a time")
    assert (score["tokens"], score["bytes"]) == (len(ids), 16)
    task = write_jsonl(tmp_path / "task.jsonl", [{"prompt": "1+1?", "answer": "2"}])
    for command in (
        ["chat", smol, "--prompt", "Hi", "--max-tokens", 3],
        ["eval", smol, "--tasks", "arithmetic", task, "--limit", 1],
        ["inspect", smol],
        ["inspect", smol, "--prompt", "Hi", "--chat", "--picture", tmp_path / "maps.png"],
    ):
        status, _, said = cli(*command)
        assert status == 0, said


def test_lora_and_then_rl_train_an_imported_run(smol, tmp_path):
    talks = [{"messages": conversation(*pair)} for pair in REPLIES.items()]
    file = write_jsonl(tmp_path / "talk.jsonl", talks * 4)
    train = {"steps": 60, "row_length": 64, "batch_tokens": 128, "lr_scale": 4}
    tuned = nanochat_jax.train(
        file, tmp_path / "lora", stage="sft", init=smol, val=file, lora={"rank": 16}, train=train,
        monitor=QUIET,
    )  # fmt: skip
    assert tuned["val_loss"] < 0.2 * tuned["start"]["val_loss"] and tuned["tokens"] == 60 * 128
    assert Run.open(tmp_path / "lora").model.context == 256
    assert nanochat_jax.chat(tmp_path / "lora", "bye", temperature=0).text == REPLIES["bye"]

    task = write_jsonl(tmp_path / "task.jsonl", [{"prompt": "bye", "answer": REPLIES["bye"]}])
    train = {"steps": 1, "prompts": 1, "samples": 4, "max_tokens": 12}
    result = nanochat_jax.train(
        task, tmp_path / "rl", stage="rl", init=tmp_path / "lora", train=train
    )
    assert result["val_greedy"] == 1
    assert Run.open(tmp_path / "rl").description["recipe"]["rates"]["matrices"] == pytest.approx(
        3e-6
    )


def test_pretraining_goes_on_from_an_imported_run_at_a_low_rate(smol, tmp_path):
    nanochat_jax.prepare("synthetic:30", tmp_path / "data", tokenizer=smol)
    texts = list(synthetic_stories(3))
    train = {"steps": 8, "batch_tokens": 256}
    nanochat_jax.train(tmp_path / "data", tmp_path / "more", init=smol, train=train, monitor=QUIET)
    recipe = Run.open(tmp_path / "more").description["recipe"]
    assert (recipe["rule"], recipe["rates"]["matrices"]) == ("imported", pytest.approx(6e-5))
    before, after = (nanochat_jax.score(run, texts)[0]["nats"] for run in (smol, tmp_path / "more"))
    assert 0.9 * before < after < before


def test_the_preset_trains_and_its_gguf_holds_its_weights(cli, data, tmp_path):
    flags = "--model.depth 2 --model.width 64 --model.heads 2 --model.context 64 --train.steps 30"
    flags += " --train.batch-tokens 512 --monitor.no-samples --json"
    run = tmp_path / "run"
    status, printed, _ = cli(
        "pretrain", "--preset", "llama", "--data", data, "--out", run, *flags.split()
    )
    assert status == 0 and json.loads(printed)["val_bpb"] < 4
    down = load(run).params["blocks.1.mlp.down.kernel"]
    for name, extra, tolerance in (("F32", [], 0), ("Q8_0", ["--quantize", "q8_0"], 0.004)):
        assert cli("export", run, "--format", "gguf", "--out", tmp_path / name, *extra)[0] == 0
        [file] = (tmp_path / name).iterdir()
        tensor = next(t for t in gguf.GGUFReader(file).tensors if t.name == "blk.1.ffn_down.weight")
        assert (file.suffix, tensor.tensor_type.name) == (".gguf", name)
        error = np.abs(gguf.dequantize(tensor.data, tensor.tensor_type) - down.T).max()
        assert error <= 1.2 * tolerance * np.abs(down).max()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (None, "isn't Llama's"),
        ({"logit_cap": 15.0}, "model.logit_cap"),
        ({"window_pattern": "SL", "short_window": 8}, "model.window_pattern"),
        ({"options": {"qk_norm": True, "attention_bias": "all"}}, "options.attention_bias"),
    ],
)
def test_a_run_that_llama_cpp_cannot_compute_is_refused(cli, tmp_path, changes, named):
    plant_run(tmp_path / "run", TINY if changes is None else llama(**changes))
    status, _, said = cli("export", tmp_path / "run", "--format", "gguf", "--out", tmp_path / "out")
    assert status == 2 and named in said and "--preset llama" in said
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("digits", "notes"), [(1, 0), (2, 1), (3, 0)])
def test_numbers_that_llama_cpp_would_split_otherwise_are_named(tmp_path, digits, notes):
    tokenizer = Tokenizer.train(["12345 67 890"] * 9, 300, digits)
    assert max(len(token) for token in tokenizer.tokens if token.isdigit()) == digits
    plant_run(tmp_path / "run", llama(), tokenizer)
    warnings = nanochat_jax.export(tmp_path / "run", tmp_path / "out", format="gguf")["warnings"]
    assert sum("--digits 3" in warning for warning in warnings) == notes


def test_settings_that_a_model_would_ignore_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"Llama has no model\.smear"):
        llama(smear=True).resolve(256)
    with pytest.raises(UserError, match="head_size is for --preset llama"):
        plant_run(tmp_path / "run", replace(TINY, head_size=8))

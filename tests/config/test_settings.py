from types import SimpleNamespace

import pytest

from nanochat_jax.cli.flags import PresetFlags, parse_layered, parse_pretraining
from nanochat_jax.cli.train import PretrainFlags
from nanochat_jax.config import ModelConfig, PretrainConfig, settings
from nanochat_jax.errors import UserError
from nanochat_jax.model.params import parameter_counts
from nanochat_jax.runtime.devices import compute_dtype


def parsed(*arguments):
    arguments = ["--data", "d", "--out", "o", *map(str, arguments)]
    return parse_layered(PretrainFlags, "pretrain", arguments, settings.preset("nano"))[1]


def test_nano_has_the_published_shape():
    model = settings.preset("nano").model
    assert parameter_counts(model.resolve(256)).total() == 884_866
    assert (model.attention_cap, model.context) == (30, 64)
    per_layer = settings.override(model, {"value_embeddings": "per_layer"})
    assert parameter_counts(per_layer.resolve(256)).total() == 917_634


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("small", (512, 6, 8, 8, 2048)),
        ("medium", (1024, 12, 16, 8, 2048)),
        ("large", (2048, 24, 32, 8, 4096)),
        ("xlarge", (4096, 32, 32, 8, 4096)),
        ("speedrun", (1536, 24, 12, 12, 2048)),
    ],
)
def test_presets(name, shape):
    model = settings.preset(name).model.resolve(32_000)
    assert (model.width, model.depth, model.heads, model.kv_heads, model.context) == shape


@pytest.mark.parametrize(("width", "heads"), [(16, 1), (128, 1), (192, 2), (320, 4), (768, 6)])
def test_a_width_alone_derives_its_heads(width, heads):
    assert ModelConfig(width=width).resolve(256).heads == heads


def test_flags_override_the_file_which_overrides_the_preset(tmp_path):
    file = tmp_path / "run.toml"
    file.write_text("seed = 3\n[model]\ndepth = 6\nheads = 2\nsmear = false\n[train]\ntokens = 1e6")
    config = parsed("--config", file, "--model.depth", 8, "--model.no-backout")
    assert (config.model.depth, config.model.heads, config.model.width) == (8, 2, 128)
    assert (config.seed, config.model.smear, config.model.backout) == (3, False, False)
    assert config.train.tokens == 1_000_000 and isinstance(config.train.tokens, int)
    assert parsed("--config", file, "--model.smear", "--seed", 0).model.smear
    replaced = parsed("--config", file, "--train.steps", "1e2").train
    assert (replaced.steps, replaced.tokens) == (100, None)


def test_large_numbers_stay_exact():
    assert parsed("--train.tokens", "1.1e18").train.tokens == 11 * 10**17
    assert parsed("--train.flops", "1e9").train.flops == 1e9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[model]\ndepht = 4", "no setting model.depht. Did you mean model.depth?"),
        ("depth = 4", "Did you mean model.depth?"),
        ("model = 4", "model is a section"),
        ("[model]\ndepth = 2.5", "model.depth must be a whole number, not 2.5"),
        ("[model]\ndepth = true", "model.depth must be a whole number"),
        ("[model]\ndepth = 0", "model.depth must be 1 or more"),
        ("[model]\nsmear = 'no'", "must be true or false"),
        ("[model]\nqk_norm = 'unti'", "Did you mean unit?"),
        ("[model]\nwindow_pattern = 'SX'", "only the letters S and L"),
        ("[train]\nlr_scale = nan", "train.lr_scale must be 0 or more"),
        ("[train]\nsteps = 1\ntokens = 5", "only one of"),
        ("[model\n", "line 1"),
    ],
)
def test_a_bad_file_is_refused_with_its_name(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(UserError, match=r"run\.toml") as refusal:
        settings.override_from_file(PretrainConfig(), tmp_path / "run.toml")
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"width": 100, "heads": 4}, "multiple of twice"),
        ({"width": 33}, "multiple of twice"),
        ({"heads": 6, "kv_heads": 4}, "multiple of model.kv_heads"),
        ({"vocab_size": 300}, "the tokenizer has 256"),
    ],
)
def test_sizes_must_fit_together(sizes, message):
    with pytest.raises(UserError, match=message):
        ModelConfig(**sizes).resolve(256)


@pytest.mark.parametrize(
    ("platform", "capability", "dtype"),
    [
        ("cpu", None, "float32"),
        ("tpu", None, "bfloat16"),
        ("gpu", "7.5", "float32"),
        ("gpu", "8.0", "bfloat16"),
        ("gpu", "10.0", "bfloat16"),
    ],
)
def test_bfloat16_is_the_default_where_the_device_has_it(platform, capability, dtype):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    assert compute_dtype(device) == dtype
    assert compute_dtype(device, "float32") == "float32"


def test_a_ratio_replaces_the_horizon_of_an_earlier_layer():
    in_steps = settings.override(PretrainConfig(), {"train": {"steps": 5}})
    assert settings.override(in_steps, {"train": {"tokens_per_parameter": 3}}).train.steps is None


def test_rl_draws_from_the_policy_that_it_trains_unless_it_follows_upstream():
    assert [settings.rl_preset(name).train.top_k for name in ("grpo", "nanochat")] == [0, 50]


@pytest.mark.parametrize("written", ["1.5B", "1500M", "1,500,000,000", "1_500_000_000", "1.5e9"])
def test_numbers_as_people_write_them(cli, tmp_path, written):
    (file := tmp_path / "my settings.toml").write_text(f'[Train]\nTokens = "{written}"\n')
    assert settings.override_from_file(PretrainConfig(), file).train.tokens == 1_500_000_000
    for name in ("tokens", "flops"):
        config = parse_pretraining(PresetFlags, "plan", [f"--train.{name}", written])[1]
        assert getattr(config.train, name) == 1_500_000_000


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('steps = "2.000"', "train.steps must be a whole number, not '2.000'"),
        ('lr_scale = "1,500"', "train.lr_scale must be a number, not '1,500'"),
        ('tokens = "100,200,400M"', "train.tokens must be a whole number"),
        ("tokens = 1.5B", "line 2, .* Write a number as in"),
        ("steps = 1\nSTEPS = 2", "train.steps is set twice"),
        ("steps = " + "[" * 9999 + "]" * 9999, "nested too deeply"),
        ("#" * 2**20, "has over 1,048,576 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_what_could_be_misread_is_refused(tmp_path, line, message):
    (file := tmp_path / "a.toml").write_text(f"[train]\n{line}\n")
    with pytest.raises(UserError, match=message):
        settings.override_from_file(PretrainConfig(), file)

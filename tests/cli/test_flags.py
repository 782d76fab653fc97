"""What the user typed wins, exactly as typed."""

import dataclasses
import importlib
import re

import pytest
from released.interface import printed_by

from nanochat_jax.cli import flags
from nanochat_jax.cli.main import COMMANDS
from nanochat_jax.cli.study import parse_spec
from nanochat_jax.cli.train import SpeedrunFlags
from nanochat_jax.cli.use import GenerateFlags
from nanochat_jax.config import PretrainConfig, settings
from nanochat_jax.errors import UserError


def pretraining(*arguments):
    return flags.parse_pretraining(flags.PresetFlags, "plan", list(map(str, arguments)))[1]


@pytest.fixture
def toml(tmp_path):
    def write(text):
        (tmp_path / "a.toml").write_text(text)
        return str(tmp_path / "a.toml")

    return write


def test_a_flag_at_its_default_wins_over_a_file_and_a_preset(toml):
    file = toml("train.steps = 5\ntrain.lr_scale = 2\nmodel.rope = false\nmonitor.log = 'wandb'")
    assert pretraining("--config", file, "--train.tokens_per_parameter=12").train.steps is None
    assert pretraining("--config", file, "--train.steps", "None").train.steps is None
    assert pretraining("--config", file, "--train.tokens", "None").train.steps == 5
    typed = ["--train.lr-scale", "None", "--model.rope", "--monitor.log", "--model.depth", 12]
    config = pretraining("--preset", "nano", "--config", file, *typed)
    assert (config.train.lr_scale, config.model.rope, config.monitor.log) == (None, True, ())
    assert (config.model.depth, config.model.width, config.train.steps) == (12, 128, 5)


def test_a_ratio_that_equals_the_presets_replaces_the_files_horizon(toml):
    typed = ["--config", toml("train.flops = 1e15"), "--train.tokens-per-parameter", "8"]
    defaults = settings.preset("speedrun")
    assert flags.parse_layered(SpeedrunFlags, "speedrun", typed, defaults)[1].train.flops is None


def test_every_boolean_flag_is_seen_in_both_spellings():
    for section in ("model", "system", "monitor"):
        for name, value in vars(getattr(PretrainConfig(), section)).items():
            if isinstance(value, bool):
                config = pretraining(f"--{section}.{'no-' if value else ''}{name}")
                assert getattr(getattr(config, section), name) is not value


def test_a_sweeps_flags_win_over_its_file(toml, capsys):
    file = toml("budgets = [1e9]\nseeds = 3\n[grid]\ntrain.lr_scale = [1, 2]\nmodel.rope = [false]")
    _, spec = parse_spec([file, "--train.lr-scale", "3", "--tokens", "1e5", "--seeds", "1"])
    assert (spec.grid, spec.base.train.lr_scale) == ({"model.rope": [False]}, 3)
    assert (spec.axes.tokens, spec.axes.budgets, spec.axes.seeds) == ((100_000,), (), 1)
    assert "takes the place of the file's grid" in capsys.readouterr().err
    assert parse_spec(["--quick", "--tokens", "1e5", "2e5"])[1].axes.checked_kind() == "scale_d"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_list_flag_adds_up_and_no_other_does(command, monkeypatch):
    """The help says which flags take lists, and the parser is shown each flag twice."""
    entries = re.findall(r"│ (--[\w.-]+) (\S+(?: \S+ \.\.\.\]\])?)", printed_by(command, "--help"))
    seen = []

    def cli(_, args, **options):
        seen.append(args)
        raise SystemExit

    monkeypatch.setattr(flags.tyro, "cli", cli)
    module = importlib.import_module(f"nanochat_jax.cli.{COMMANDS[command][0]}")
    read_first = ("--config", "--preset", "--run", "--init", *flags.EXPERIMENT_FLAGS)
    entries = [entry for entry in entries if entry[0] not in read_first]
    twice = [word for value in "ab" for flag, _ in entries for word in (flag, value)]
    with pytest.raises(SystemExit):
        getattr(module, f"run_{command}")([*twice, "--help"])
    for flag, values in entries:
        assert (seen[0].count(flag) == 1) == values.endswith("...]]"), flag


def test_repeated_lists_keep_every_value():
    config = pretraining("--monitor.log", "tensorboard", "--seed", 1, "--monitor.log=wandb")
    assert config.monitor.log == ("tensorboard", "wandb")
    typed = ["run", "--stop=--end", "--seed", "1", "--stop", "---", "--stop=a=b", "--stop", "-1"]
    stops = flags.parse(GenerateFlags, "generate", typed).sampling.stop
    assert stops == ("--end", "---", "a=b", "-1")
    with pytest.raises(UserError, match="Put --stop=--json before"):
        flags.parse(GenerateFlags, "generate", ["run", "--stop", "a", "--stop=--json"])


def test_of_a_repeated_scalar_the_last_counts_aloud(capsys):
    assert pretraining("--seed", 1, "--seed", 2) == dataclasses.replace(PretrainConfig(), seed=2)
    assert "--seed is given more than once" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("grid", "values"),
    [
        ("""model.window_pattern="SSSL",'SL',L""", ["SSSL", "SL", "L"]),
        ('model.architecture="My,Nets/A.py","C:\\new.py"', ["My,Nets/A.py", "C:\\new.py"]),
        ('train.tokens="1,000,000",2M', [1_000_000, 2_000_000]),
        ("""data="Web",bob's,al's""", [("Web",), ("bob's",), ("al's",)]),
        ("Model.Smear=True,FALSE", [True, False]),
        ('model.norm="RMS","Layer"', ["rms", "layer"]),  # as stored sweeps have it
    ],
)
def test_a_grids_values_are_as_typed(grid, values):
    assert list(parse_spec(["--grid", grid])[1].grid.values()) == [values]


def test_a_variants_values_are_as_typed():
    _, spec = parse_spec(["--variants", 'A:model.window_pattern="SL",train.tokens="1,000,000"'])
    assert spec.variants == {"A": {"model.window_pattern": "SL", "train.tokens": 1_000_000}}


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("--grid train.tokens=100.000,200.000", "must be a whole number"),
        ("--variants a:model.rope=true,model.rope=false", "sets a key twice"),
    ],
)
def test_a_sweeps_flag_with_two_meanings_is_refused(typed, message):
    with pytest.raises(UserError, match=message):
        parse_spec(typed.split())

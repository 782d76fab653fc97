"""Machines unlike this one: NVIDIA's cards, through a stand-in for nvidia-smi, and macOS."""

import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from nanochat_jax.errors import UserError
from nanochat_jax.runtime import hardware, nvidia
from nanochat_jax.runtime.devices import memory_limit, select_devices
from nanochat_jax.runtime.nvidia import Card

PROJECT = Path(__file__).parents[2] / "pyproject.toml"


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Returns a function that sets the tool's script. JAX seems to be for CPUs only."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(nvidia, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(nvidia, "_has_cuda_plugin", lambda: False)
    nvidia.warn_of_unused_card.cache_clear()

    def write(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return write


@pytest.mark.parametrize(
    ("card", "advice"),
    [
        ("NVIDIA H100, 580.65.06, 9.0", "pip install '.[cuda13]'"),
        ("NVIDIA H100, 550.54.15, 9.0", "pip install '.[cuda12]'"),
        ("Tesla V100, 580.65.06, 7.0", "pip install '.[cuda12]'"),
        ("NVIDIA H100, [N/A], [N/A]", "pip install '.[cuda12]'"),
        ("Tesla T4, 470.82.01, 7.5", "Update the driver first"),
        ("Tesla K80, 470.82.01, 3.7", "No build of JAX supports"),
    ],
)
def test_an_unused_card_gets_one_warning_with_the_install_command(nvidia_smi, capsys, card, advice):
    nvidia_smi(f"echo '{card}'")
    select_devices()
    select_devices()
    [warning] = capsys.readouterr().err.splitlines()
    assert card.partition(",")[0] in warning and advice in warning
    with pytest.raises(UserError) as refusal:
        select_devices("gpu")
    assert advice in str(refusal.value)


def test_a_card_that_a_gpu_build_leaves_unused_is_the_doctors_case(nvidia_smi, monkeypatch, capsys):
    nvidia_smi("echo 'NVIDIA H100, 580.65.06, 9.0'")
    monkeypatch.setattr(nvidia, "_has_cuda_plugin", lambda: True)
    select_devices()
    assert "`nanochat doctor` says why" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "variables"),
    [("cpu", {}), ("auto", {"JAX_PLATFORMS": "cpu"}), ("auto", {"CUDA_VISIBLE_DEVICES": ""})],
)
def test_a_cpu_chosen_on_purpose_gets_no_warning(nvidia_smi, monkeypatch, capsys, kind, variables):
    nvidia_smi("echo 'NVIDIA H100, 580.65.06, 9.0'")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    select_devices(kind)
    assert not capsys.readouterr().err


def test_cards_are_found_with_an_old_or_a_broken_tool(nvidia_smi, tmp_path):
    assert nvidia.find_cards() == []
    nvidia_smi("case $1 in *compute_cap) exit 2;; esac; echo 'Tesla T4, 470.82'")
    assert nvidia.find_cards() == [Card("Tesla T4", "470.82")]
    nvidia_smi("exit 9")
    (tmp_path / "nvidia0").touch()
    assert nvidia.find_cards() == [Card("NVIDIA GPU")]


def test_every_build_that_is_advised_is_an_extra():
    extras = tomllib.loads(PROJECT.read_text())["project"]["optional-dependencies"]
    assert all(extras[build][0].startswith(f"jax[{build}]") for build in nvidia.LEAST_DRIVER)
    assert extras["cuda"] == extras["cuda12"]


@pytest.mark.parametrize(("system", "size"), [("darwin", 5000), ("linux", 5_120_000)])
def test_peak_memory_is_in_bytes_on_every_system(monkeypatch, system, size):
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", system)
        assert hardware.maxrss_bytes(5000) == size


@pytest.mark.parametrize(
    ("kind", "stats", "limit"),
    [
        ("NVIDIA H100 80GB HBM3", {"bytes_limit": 5}, 5),
        ("NVIDIA H100 80GB HBM3", {"bytes_in_use": 0}, int(0.75 * 84.9e9)),  # as with cuda_async
        ("cpu", None, None),
    ],
)
def test_an_allocator_that_reports_no_limit_gets_the_cards_usual_share(kind, stats, limit):
    device = SimpleNamespace(device_kind=kind, memory_stats=lambda: stats)
    assert memory_limit(device) == limit

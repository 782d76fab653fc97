import json
from dataclasses import replace

import jax
import pytest
from helpers import TINY_FLAGS

from nanochat_jax.debug import machine
from nanochat_jax.debug.machine import Machine
from nanochat_jax.runtime.nvidia import Card

SOUND = Machine({"jaxlib": "1"}, {}, [], 0, 8, None, False, None, 10**11)
CUDA = {"jaxlib": "1", "jax-cuda12-plugin": "1"}
CUDA13 = {"jaxlib": "1", "jax-cuda13-plugin": "1"}


@pytest.mark.parametrize(
    ("facts", "said"),
    [
        ({"gpus": [Card("A")]}, "this JAX is for CPUs only"),
        ({"gpus": [Card("A")], "environment": {"JAX_PLATFORMS": "cpu"}}, "JAX_PLATFORMS is cpu"),
        ({"gpus": [Card("A")], "environment": {"CUDA_VISIBLE_DEVICES": ""}}, "hides it"),
        ({"gpus": [Card("A", "470.1")], "versions": CUDA}, "its driver is 470"),
        ({"gpus": [Card("A", "570.1", 9.0)], "versions": CUDA13}, "pip install '.[cuda12]'"),
        ({"gpus": [Card("A", "580.1", 7.0)], "versions": CUDA13}, "capability is 7.0"),
        ({"versions": CUDA13 | {"jaxlib": "2"}}, "pip install -U '.[cuda13]'"),
        (
            {"gpus": [Card("A")], "versions": CUDA, "environment": {"LD_LIBRARY_PATH": "/cuda"}},
            "LD_",
        ),
        ({"versions": CUDA | {"jaxlib": "2"}}, "they must match"),
        ({"versions": CUDA | {"jax-cuda13-plugin": "1"}}, "Uninstall one"),
        ({"tpus": 4}, "libtpu isn't installed"),
        ({"tpus": 4, "versions": {"libtpu": "1"}}, "another process"),
        ({"is_translated": True}, "arm64"),
        ({"environment": {"JAX_DISABLE_JIT": "True"}}, "nothing is compiled"),
        ({"allowed_cores": 2.0}, "taskset -c 0-1"),
        ({"cache_error": "No"}, "XDG_CACHE_HOME"),
        ({"free_bytes": 10**8}, "0.1 GB free"),
    ],
)
def test_the_doctor_knows_the_usual_faults(facts, said):
    found = replace(SOUND, **facts)
    [message] = found.faults("cpu") + found.warnings()
    assert said in message


def test_the_doctor_finds_a_gpu_that_a_cpu_only_jax_leaves_unused(cli, tmp_path, monkeypatch):
    assert not replace(SOUND, gpus=[Card("A")], versions=CUDA).faults("gpu") + SOUND.warnings()
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'NVIDIA L4, 550.54.15'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setattr(machine, "PACKAGES", ("jax", "jaxlib"))
    status, output, _ = cli("doctor")
    assert (
        status == 1 and "(NVIDIA L4), and JAX isn't using it: this JAX is for CPUs only" in output
    )
    status, output, _ = cli("doctor", "--device", "cpu", "--json", *TINY_FLAGS)
    found = json.loads(output)
    assert (status, found["versions"]["jax"], found["faults"]) == (0, jax.__version__, [])
    assert found["kernels"] == {
        "dtype": "float32",
        "attention": "xla",
        "decoding": "xla",
        "fp8": False,
        "bfloat16_matmuls": False,
    }
    assert "it needs an NVIDIA GPU" in cli("doctor", "--system.attention", "cudnn")[1]

import signal
from unittest.mock import Mock

import pytest

from nanochat_jax.errors import UserError
from nanochat_jax.runtime import nvidia
from nanochat_jax.scaling import workers
from nanochat_jax.scaling.workers import Slot, is_cpu, worker_slots


@pytest.fixture
def machine(monkeypatch):
    """Stands in for what a child's JAX would find."""
    monkeypatch.setenv("JAX_PLATFORMS", "cuda,cpu")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 4, 5}, raising=False)
    monkeypatch.setattr(nvidia, "find_cards", list)
    return lambda *answer: monkeypatch.setattr(workers, "_ask_a_child", lambda _: answer)


def gpus(slots):
    return [slot.environment["CUDA_VISIBLE_DEVICES"] for slot in slots]


@pytest.mark.parametrize("device", ["auto", "gpu"])
def test_each_worker_gets_a_gpu_that_exists(machine, monkeypatch, device):
    machine("gpu", [0, 1])
    assert gpus(worker_slots(2, device)) == ["0", "1"]
    assert worker_slots(None, device) == [Slot([], {})]
    with pytest.raises(UserError, match="a GPU each, and JAX sees 2"):
        worker_slots(3, device)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5,99")  # the last isn't there
    assert gpus(worker_slots(2, device)) == ["2", "5"]
    with pytest.raises(UserError, match="a GPU each, and JAX sees 2"):
        worker_slots(3, device)


@pytest.mark.parametrize("device", ["auto", "tpu"])
def test_workers_never_share_a_tpu(machine, device):
    machine("tpu", [0, 1, 2, 3])
    assert len(worker_slots(None, device)) == 1
    with pytest.raises(UserError, match="holds all of a TPU's chips"):
        worker_slots(2, device)


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_a_gpu_build_without_a_gpu_divides_the_cores(machine, device):
    machine("cpu", [0])
    assert is_cpu(device)
    assert [slot.cores for slot in worker_slots(2, device)] == [[0, 1], [4, 5]]


def test_a_busy_tpu_does_not_stop_a_plan(machine, monkeypatch):
    monkeypatch.setattr(workers, "_ask_a_child", Mock(side_effect=UserError("It is in use.")))
    assert worker_slots(None, "auto") == [Slot([], {})]
    with pytest.raises(UserError, match="in use"):
        worker_slots(2, "auto")


def test_a_sweep_itself_warns_of_an_unused_gpu(machine, monkeypatch, capsys):
    machine("cpu", [0])
    monkeypatch.setattr(nvidia, "find_cards", lambda: [nvidia.Card("NVIDIA L4")])
    nvidia.warn_of_unused_card.cache_clear()
    worker_slots(2, "cpu")
    assert not capsys.readouterr().err
    worker_slots(2, "auto")
    assert "There is a GPU (NVIDIA L4)" in capsys.readouterr().err


@pytest.mark.processes
def test_a_child_lists_the_devices_on_a_system_without_sigkill(monkeypatch, tmp_path):
    monkeypatch.delattr(signal, "SIGKILL")
    with workers.hired(1, "cpu") as [child]:
        found = child.result_of({"device": "auto"}, tmp_path / "log")
    assert found == {"platform": "cpu", "ids": [0]}


@pytest.mark.processes
def test_workers_for_gpus_that_are_absent_are_refused():
    with pytest.raises(UserError, match="JAX finds no GPU"):
        worker_slots(2, "gpu")

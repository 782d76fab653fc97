import gc
import importlib.metadata
import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Child processes inherit these. No test reaches the real hub or the user's caches.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "1"  # so that no result depends on the number of cores
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
# Compiling takes most of the tests' time, and this shortens it. An empty XLA_FLAGS turns it off.
QUICK_COMPILING = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # an unknown flag is fatal
    QUICK_COMPILING += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILING)
gc.set_threshold(20_000)  # as the command does, since tracing makes many objects that stay
os.environ["HF_HUB_OFFLINE"] = "1"
_cache = tempfile.TemporaryDirectory(prefix="nanochat-tests-")
os.environ.setdefault("NANOCHAT_TEST_CACHE", _cache.name)  # shared by pytest's workers
os.environ["XDG_CACHE_HOME"] = os.environ["NANOCHAT_TEST_CACHE"]
os.environ["HF_HOME"] = os.path.join(os.environ["NANOCHAT_TEST_CACHE"], "hub")  # noqa: PTH118
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
if "NANOCHAT_TASK_DATA" in os.environ:  # for `real_tasks` alone, and not for every command
    os.environ["NANOCHAT_TEST_TASK_DATA"] = os.environ.pop("NANOCHAT_TASK_DATA")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_unconfigure():
    _cache.cleanup()


@pytest.fixture(scope="session", autouse=True)
def _compilation_cache():
    from nanochat_jax.runtime.devices import select_devices

    select_devices()


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Synthetic stories, prepared as bytes."""
    from nanochat_jax.data.prepare import prepare

    folder = tmp_path_factory.mktemp("data")
    prepare(["synthetic:200"], folder, tokenizer="bytes")
    return folder


@pytest.fixture(scope="session")
def base(tmp_path_factory, data):
    from helpers import tiny

    from nanochat_jax.training.pretrain import pretrain

    folder = tmp_path_factory.mktemp("runs") / "base"
    pretrain(data, folder, tiny(steps=60))
    return folder


@pytest.fixture(scope="session")
def chat(tmp_path_factory, base):
    """A run that has learned the replies in `helpers.REPLIES` by heart, and one sum."""
    from helpers import QUIET, REPLIES, SUM, conversation

    from nanochat_jax.config import FinetuneConfig, SftConfig
    from nanochat_jax.training.sft import sft

    folder = tmp_path_factory.mktemp("chat")
    pairs = [*REPLIES.items(), ("sum", SUM)]
    talks = [conversation(*pair) for pair in pairs]
    talks += [conversation(*first, *second) for first in pairs for second in pairs]
    file = folder / "talk.jsonl"
    file.write_text("".join(json.dumps({"messages": talk}) + "\n" for talk in talks))
    config = SftConfig(train=FinetuneConfig(steps=200), monitor=QUIET)
    sft(base, [file], folder / "chat", config, val=file)
    return folder / "chat"


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its exit status, output and messages."""
    from nanochat_jax.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def task_data(tmp_path_factory):
    from made_up import write_task_data

    return write_task_data(tmp_path_factory.mktemp("tasks"))


@pytest.fixture
def real_tasks():
    if not (folder := os.environ.get("NANOCHAT_TEST_TASK_DATA")):
        pytest.skip("NANOCHAT_TASK_DATA names no folder with the published tasks")
    return Path(folder)


@pytest.fixture
def compilations():
    import jax

    events = []

    def listen(name, seconds, **details):
        if "compile" in name:
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from nanochat_jax.tasks import sandbox
from nanochat_jax.tasks.catalogue import open_task

RIGHT = "def f():\n    return math.isqrt(4)\n"


@pytest.fixture
def reward(task_data):
    task = open_task("humaneval", task_data)
    return lambda reply: task.reward(reply, next(task.test()))


def test_a_right_reply_passes_with_the_prompts_imports(reward):
    assert reward(RIGHT) == reward(f"Here:\n```python\n{RIGHT}```\nor\n```\nwrong(\n```") == 1
    assert reward(RIGHT + "print('x' * 1000)\nheld = bytearray(50 * 2**20)") == 1
    assert reward(RIGHT.replace("4", "9")) == reward("") == reward("\0") == 0


@pytest.mark.parametrize(
    "fault",
    [
        "exit(0)",
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "held = bytearray(300 * 2**20)",
        "print('x' * 2**21)",
        "open('big', 'wb').write(bytes(2**21))",
        "input()",
    ],
)
def test_a_right_reply_with_a_fault_fails(reward, fault):
    if "bytearray" in fault and "memory" in sandbox.missing_limits():
        pytest.skip("this system can't limit memory")
    assert reward(RIGHT + fault) == 0


@pytest.mark.parametrize("fault", ["while True: pass", "import time; time.sleep(60)"])
def test_a_reply_that_never_ends_fails(reward, monkeypatch, fault):
    monkeypatch.setattr(sandbox, "SECONDS", 1)
    assert reward(RIGHT + fault) == 0


def test_the_child_sees_neither_our_variables_nor_our_folder(monkeypatch):
    monkeypatch.setenv("A_SECRET", "1")
    assert sandbox.runs_to_its_end("import os; assert 'A_SECRET' not in os.environ")
    assert sandbox.runs_to_its_end("import os; assert not os.listdir()")


def test_the_child_has_a_network_only_where_that_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program = f"import socket; socket.create_connection({listener.getsockname()}, 2)"
        assert sandbox.runs_to_its_end(program) == ("network" in sandbox.missing_limits())


def test_all_of_humanevals_own_solutions_pass(real_tasks):
    task = open_task("humaneval", real_tasks)
    problems = list(task.test())
    replies = [p.record["prompt"] + p.record["canonical_solution"] for p in problems]
    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(task.reward, replies, problems)) == len(problems) == 164
        assert not any(pool.map(task.reward, [p.record["prompt"] for p in problems], problems))

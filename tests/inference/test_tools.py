from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanochat_jax.inference.calculator import calculate


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("20/2", "10"),
        ("0.1 + 0.2", "0.3"),
        ("1,000 * (2 - 3.5)", "-1500"),
        ("7//2", "3"),
        (".5*+3", "1.5"),
        ("1/3", "0.333333333333333"),
        ("1/10000000", "0.0000001"),
        ("123456789012345678901 + 1", "123456789012345678902"),
        ("'strawberry'.count('r')", "3"),
        ('"a, b, c".count(",")', "2"),
    ],
)
def test_results_are_spelled_as_in_training_texts_on_any_thread(expression, result):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(calculate, expression).result() == result


@pytest.mark.parametrize(
    "expression",
    [
        *("", "x", "pi*2", "9**9**9", "1/0", "1e999", "()", "2(3)", "...", "'a'*9", "1<<9"),
        *("__import__('os')", "'a'.count.__self__", "(" * 249 + "1" + ")" * 249, "1+" * 300 + "1"),
    ],
)
def test_all_else_is_refused(expression):
    assert calculate(expression) is None


@given(st.text("0123456789.,+-*/() ", max_size=30))
def test_any_arithmetic_gives_a_number_or_nothing(expression):
    result = calculate(expression)
    assert result is None or calculate(result) == result

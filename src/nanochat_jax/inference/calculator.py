"""The calculator, the tool that every model has: arithmetic, and "text".count("x").

An expression is parsed and worked out here. Nothing that the model writes is ever executed.
"""

import ast
import operator
import re
from decimal import Decimal
from fractions import Fraction

# Without powers, a number can have no more digits than the expression has, so this bounds the work.
LONGEST_EXPRESSION = 500
SIGNIFICANT_DIGITS = 15

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
_TEXT = r"""\s*("[^"\\]*"|'[^'\\]*')\s*"""
_COUNT = re.compile(rf"{_TEXT}\.count\({_TEXT}\)\s*")
_ARITHMETIC = re.compile(r"[0-9.,+\-*/() ]+")


def calculate(expression: str) -> str | None:
    """Returns the result as the training texts spell it, or None for anything that it won't do."""
    if len(expression) > LONGEST_EXPRESSION:
        return None
    if count := _COUNT.fullmatch(expression):
        text, substring = count[1][1:-1], count[2][1:-1]  # without their quotes
        return str(text.count(substring))
    if not _ARITHMETIC.fullmatch(expression):
        return None
    source = expression.replace(",", "").strip()
    try:
        return _spelled(_value(ast.parse(source, mode="eval").body, source))
    except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError):
        return None


def _value(node: ast.expr, source: str) -> Fraction:
    """Evaluates a syntax tree in exact fractions, so that 0.1 + 0.2 is 0.3."""
    match node:
        case ast.Constant(value=int() | float()):
            return Fraction(source[node.col_offset : node.end_col_offset])
        case ast.UnaryOp(op=ast.USub()):
            return -_value(node.operand, source)
        case ast.UnaryOp(op=ast.UAdd()):
            return _value(node.operand, source)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            left, right = _value(node.left, source), _value(node.right, source)
            return Fraction(_OPERATORS[type(node.op)](left, right))
    raise ValueError


def _spelled(value: Fraction) -> str:
    """Writes a whole number in full, and any other as a rounded decimal without an exponent."""
    if value.denominator == 1:
        return str(value)
    return format(Decimal(f"{float(value):.{SIGNIFICANT_DIGITS}g}"), "f")

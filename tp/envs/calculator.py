"""A row's question, and a calculator that the model may call before it answers."""

import ast
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from tp.extend.environment import Action, Observation, Outcome, Task

_TOOL = {
    "type": "function",
    "function": {
        "name": "calculator",
        "description": "Computes an expression of numbers, brackets and + - * / // % **.",
        "parameters": {
            "type": "object",
            "properties": {"expression": {"type": "string", "description": "Such as (12 + 13) * 4"}},
            "required": ["expression"],
        },
    },
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_SIGNS = str.maketrans({"^": "**", "×": "*", "÷": "/", "−": "-"})
_MOST_BITS = 1000  # a longer number goes through a float, which rounds it or overflows


class Calculator:
    """The first reply without a call is the answer. The run's rewards score it."""

    def reset(self, task: Task) -> Observation:
        self._calls = 0
        return Observation(task.prompt, tools=[_TOOL])

    def step(self, action: Action) -> Observation | Outcome:
        if not action.tool_calls:
            return Outcome(metrics={"tool_calls": self._calls})
        self._calls += len(action.tool_calls)
        results = [_answer(call) for call in action.tool_calls]
        messages = [{"role": "tool", "name": "calculator", "content": result} for result in results]
        return Observation(messages, invalid=any(result.startswith("Error") for result in results))


def _answer(call: Mapping[str, Any]) -> str:
    if call["name"] != "calculator" or "expression" not in call["arguments"]:
        return "Error: the only tool is calculator, and its argument is expression"
    try:
        value = _evaluate(ast.parse(str(call["arguments"]["expression"]).translate(_SIGNS).strip(), mode="eval").body)
    except ZeroDivisionError:
        return "Error: division by zero"
    except OverflowError:
        return "Error: a number is too large"
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return "Error: use only numbers, brackets and + - * / // % **"
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"


def _evaluate(node: ast.expr) -> Fraction:
    """In fractions, so that 0.1 + 0.2 is 0.3."""
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        value = Fraction(repr(node.value))
    elif isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATORS:
        value = _OPERATORS[type(node.op)](_evaluate(node.operand))
    elif isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        left = _evaluate(node.left)
        right = _evaluate(node.right)
        inexact = isinstance(node.op, ast.Pow) and abs(right) * _bits(left) > 4 * _MOST_BITS
        value = Fraction(_OPERATORS[type(node.op)](float(left) if inexact else left, right))
    else:
        raise ValueError
    return value if _bits(value) <= _MOST_BITS else Fraction(float(value))


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())

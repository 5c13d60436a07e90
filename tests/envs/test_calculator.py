"""Tool calls as the model families write them, and the calculator's arithmetic."""

import pytest

from tp import Action, Outcome, Task
from tp.envs.calculator import Calculator
from tp.envs.tools import read_calls

PROPERTIES = {"text": {"type": "string"}, "times": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "say", "parameters": {"properties": PROPERTIES}}}]
CALL = {"name": "say", "arguments": {"text": "12", "times": 2}}
JSON = '{"name": "say", "arguments": {"text": "12", "times": 2}}'
XML = "<function=say>\n<parameter=text>\n12\n</parameter>\n<parameter=times>\n2\n</parameter>\n</function>"
UNREADABLE = {"name": None, "arguments": {}}


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (f"Well.\n<tool_call>\n{JSON}\n</tool_call>\n<tool_call>{JSON}</tool_call>", [CALL, CALL]),
        (f"<tool_call>\n{XML}\n</tool_call>", [CALL]),
        ("<|python_tag|>" + JSON.replace("arguments", "parameters"), [CALL]),
        ('<tool_call>{"name": "say", "arguments": "{\\"text\\": \\"12\\", \\"times\\": 2}"}</tool_call>', [CALL]),
        (f"<think><tool_call>{JSON}</tool_call></think>No need.", []),
        (f"<think><tool_call>{JSON}</tool_call>", []),
        ('<tool_call>{"name": "say", "argu', [UNREADABLE]),
        ("<tool_call>" + "[" * 100_000, [UNREADABLE]),
        ('{"name": "Ada"}', []),
        ("25", []),
    ],
    ids=range(10),
)
def test_calls(text, calls):
    assert read_calls(text, TOOLS) == calls


def call(expression, name="calculator"):
    calculator = Calculator()
    calculator.reset(Task())
    observation = calculator.step(Action("", tool_calls=[{"name": name, "arguments": {"expression": expression}}]))
    assert calculator.step(Action("Done.")) == Outcome(metrics={"tool_calls": 1})
    assert observation.invalid == observation.messages[0]["content"].startswith("Error")
    return observation.messages[0]["content"]


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        (" (12 + 13) * -4", "-100"),
        ("0.1 + 0.2", "0.3"),
        ("1 / 3 * 3", "1"),
        ("2 / 3", "0.666666666667"),
        ("2^100", str(2**100)),
        ("16 ** 0.5 × 3", "12"),
        ("1.001 ** 1000", "2.71692393224"),
        (7, "7"),
        ("1 % 0", "Error: division by zero"),
        ("9 ** 9 ** 9 ** 9", "Error: a number is too large"),
    ],
)
def test_arithmetic(expression, result):
    assert call(expression) == result


@pytest.mark.parametrize(
    "expression", ["", "1 +", "abs(-1)", "'a' * 3", "1,000", "(-1) ** 0.5", "1e999", "-" * 99_999], ids=range(8)
)
def test_anything_else_is_an_error_for_the_model_to_read(expression):
    assert call(expression).startswith("Error: use only numbers")


def test_an_unknown_tool():
    assert call("1", name=None).startswith("Error: the only tool is calculator")

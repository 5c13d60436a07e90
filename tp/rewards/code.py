"""The reward ``code``: runs a completion's last code block against the row's tests, in a sandbox."""

import ast
import json
import re
import textwrap
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

from tp.errors import InputError
from tp.extend.reward import Completion
from tp.sandbox.config import SandboxOptions
from tp.sandbox.session import Sandbox

_FENCED = re.compile(r"^([^\n`]*)```+[ \t]*([\w+#-]*)[^\n`]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
_PYTHON = ("", "python", "python3", "py")


def code(completion: Completion, **options: Any) -> float | None:
    """None for a row that has no tests."""
    checks = _checks(completion.extra)
    cases = _cases(completion.extra)
    if checks is None and not cases:
        return None
    source = last_block(completion.text)
    if source is None:
        return 0.0
    with closing(Sandbox(SandboxOptions(**options))) as sandbox:
        if checks is not None and sandbox.run_checks(source, checks).end != "finished":
            return 0.0
        for given, expected in cases:  # the expected output never enters the sandbox
            result = sandbox.run_program(source, given)
            if result.end != "exited" or _lines(result.stdout) != _lines(expected):
                return 0.0
    return 1.0


def last_block(text: str) -> str | None:
    """Of Python, after any thinking."""
    answer = text.rpartition("</think>")[2].partition("<think>")[0]
    blocks = [body for _, language, body in _FENCED.findall(answer) if language.lower() in _PYTHON]
    return textwrap.dedent(blocks[-1]) if blocks else None


def _lines(text: str) -> list[list[str]]:
    return [line.split() for line in text.strip().splitlines()]


def _texts(row: Mapping[str, Any], column: str) -> list[str]:
    """One text or a list of them. A spreadsheet's cell holds a list as JSON."""
    value = row.get(column)
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError):
            value = json.loads(value)
    if value is None or value == "":
        return []
    values = value if isinstance(value, list) else [value]
    if any(isinstance(one, list | dict) or one is None for one in values):
        raise InputError(f"the column {column} holds {value!r:.60}; give a text, or a list of texts")
    return [str(one) for one in values]


def _cases(row: Mapping[str, Any]) -> list[tuple[str, str]]:
    inputs, outputs = _texts(row, "inputs"), _texts(row, "outputs")
    if len(outputs) == 1 and not inputs:
        inputs = [""]
    if len(inputs) != len(outputs):
        raise InputError(f"the row has {len(inputs)} inputs and {len(outputs)} outputs; give one output for each")
    return list(zip(inputs, outputs, strict=True))


def _checks(row: Mapping[str, Any]) -> str | None:
    """Tests that only define their functions would pass any code, so those are called."""
    source = "\n".join(_texts(row, "tests"))
    if not source.strip():
        return None
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise InputError(f"the row's tests are not valid Python, in their line {error.lineno}: {error.msg}") from None
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    running = [node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node.name in used]
    calls = []
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name not in used and node.name.startswith(("test", "check")):
            if node.args.args and not row.get("entry_point"):
                raise InputError(f"the row's tests never call {node.name}; call it, or add the column entry_point")
            calls.append(f"{node.name}({row['entry_point'] if node.args.args else ''})")
            running.append(node)
    if not any(isinstance(node, ast.Assert) for statement in running for node in ast.walk(statement)):
        raise InputError("the row's tests run no assert, so any code would pass; write them as asserts")
    return "\n".join([source, *calls])

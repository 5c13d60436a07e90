"""A row's tests for the reward ``code``, under tp's names for the columns or those of the usual data sets."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tp.data.rows import BadRow
from tp.data.turns import nested
from tp.errors import InputError

COLUMNS = "the column tests, or inputs and outputs; see docs/code.md"
_ASSERTS = ("tests", "test_list", "test")
_SETUP = ("test_imports", "test_setup_code")
_FUNCTION = ast.FunctionDef | ast.AsyncFunctionDef


def cases_of(row: Mapping[str, Any], answer: str | None) -> list[tuple[str, str]]:
    """Each input with its output. APPS has both in one cell, and verl's files have them as the answer."""
    for packed in map(_unpacked, (row.get("input_output"), answer)):
        if isinstance(packed, dict) and "outputs" in packed:
            if packed.get("fn_name"):
                raise InputError("the row's cases call the function fn_name; write them as asserts in the column tests")
            row = packed
    inputs, outputs = _texts(row, "inputs"), _texts(row, "outputs")
    if len(outputs) == 1 and not inputs:
        inputs = [""]
    if len(inputs) != len(outputs):
        raise InputError(f"the row has {len(inputs)} inputs and {len(outputs)} outputs; give one output for each")
    return list(zip(inputs, outputs, strict=True))


def checks_of(row: Mapping[str, Any]) -> str | None:
    """Tests that only define their functions would pass any code, so those are called."""
    asserts = next(filter(None, (_texts(row, column) for column in _ASSERTS)), [])
    if not "".join(asserts).strip():
        return None
    source = "\n".join([*(line for column in _SETUP for line in _texts(row, column)), *asserts])
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise InputError(f"the row's tests are not valid Python, in their line {error.lineno}: {error.msg}") from None
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    running = [node for node in tree.body if not isinstance(node, _FUNCTION | ast.ClassDef) or node.name in used]
    calls = []
    for node in tree.body:
        if isinstance(node, _FUNCTION) and node.name not in used and node.name.startswith(("test", "check")):
            calls.append(_call(node, row.get("entry_point")))
            running.append(node)
        elif isinstance(node, ast.ClassDef) and node.name not in used and node.name.startswith("Test"):
            raise InputError(f"the row's tests never run the class {node.name}; write plain functions or asserts")
    if not any(isinstance(node, ast.Assert) for statement in running for node in ast.walk(statement)):
        raise InputError("the row's tests run no assert, so any code would pass; write them as asserts")
    return "\n".join([source, *calls])


def _call(test: ast.FunctionDef | ast.AsyncFunctionDef, entry_point: str | None) -> str:
    if test.args.args and test.decorator_list:
        raise InputError(f"the row's test {test.name} needs pytest for its arguments; call it with them instead")
    if test.args.args and not entry_point:
        raise InputError(f"the row's tests never call {test.name}; call it, or add the column entry_point")
    call = f"{test.name}({entry_point if test.args.args else ''})"
    return f"import asyncio; asyncio.run({call})" if isinstance(test, ast.AsyncFunctionDef) else call


def _unpacked(cell: Any) -> Any:
    """The list or mapping that a table's cell holds as text. Any other cell stays as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(BadRow):
            return nested(cell, "the cell")
    return cell


def _texts(row: Mapping[str, Any], column: str) -> list[str]:
    """One text or a list of them."""
    value = row.get(column)
    if isinstance(listed := _unpacked(value), list):
        value = listed
    if value is None or value == "":
        return []
    values = value if isinstance(value, list) else [value]
    if any(isinstance(one, list | dict) or one is None for one in values):
        raise InputError(f"the column {column} holds {value!r:.60}; give a text, or a list of texts")
    return [str(one) for one in values]

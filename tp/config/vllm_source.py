"""What the installed vLLM's engine takes. It is read from the source, since importing vLLM takes ten seconds."""

import ast
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

Fields = dict[str, str]
"""Each argument of a dataclass, and its annotation."""


def engine_fields() -> Fields | None:
    """Those of ``EngineArgs``, or None where vLLM is not installed."""
    return _fields("engine/arg_utils.py", "EngineArgs")


def config_fields(annotation: str) -> Fields | None:
    """Those of a class such as ``CompilationConfig``, or None where the annotation names no such class."""
    name = annotation.removesuffix(" | None")
    return _fields("config/*.py", name) if re.fullmatch(r"\w+Config", name) else None


@cache
def _fields(files: str, name: str) -> Fields | None:
    spec = find_spec("vllm")
    if spec is None or spec.origin is None:
        return None
    for file in sorted(Path(spec.origin).parent.glob(files)):
        text = file.read_text(encoding="utf-8")
        if not re.search(rf"^class {name}\b", text, re.MULTILINE):
            continue
        found = next(node for node in ast.parse(text).body if isinstance(node, ast.ClassDef) and node.name == name)
        declared = [node for node in found.body if isinstance(node, ast.AnnAssign) and _is_argument(node)]
        return {ast.unparse(node.target): ast.unparse(node.annotation) for node in declared}
    return None


def _is_argument(node: ast.AnnAssign) -> bool:
    if ast.unparse(node.target).startswith("_") or ast.unparse(node.annotation).startswith("ClassVar"):
        return False
    keywords = node.value.keywords if isinstance(node.value, ast.Call) else []
    return "init=False" not in map(ast.unparse, keywords)

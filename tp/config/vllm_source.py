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


def choices(annotation: str) -> list[str] | None:
    """The words that an enum or a literal type of that name takes."""
    name = annotation.removesuffix(" | None")
    found = _definition("config/*.py", name) if name.isidentifier() else None
    if isinstance(found, ast.ClassDef) and "Enum" in "".join(map(ast.unparse, found.bases)):
        return [ast.unparse(node.targets[0]) for node in found.body if isinstance(node, ast.Assign)]
    if isinstance(found, ast.Assign) and re.fullmatch(r"Literal\[('[^']*'(, )?)+\]", text := ast.unparse(found.value)):
        return re.findall("'([^']*)'", text)
    return None


def least(name: str) -> int | None:
    """The smallest whole number that vLLM's configs take for a field of that name."""
    declaration = re.compile(rf"^    {name}: int[^=\n]* = Field\([^)]*\b(ge|gt)=(-?\d+)", re.MULTILINE)
    bounds = [match for text in _sources("config/*.py") for match in declaration.findall(text)]
    return min((int(number) + (kind == "gt") for kind, number in bounds), default=None)


def _fields(files: str, name: str) -> Fields | None:
    found = _definition(files, name)
    if not isinstance(found, ast.ClassDef):
        return None
    declared = [node for node in found.body if isinstance(node, ast.AnnAssign) and _is_argument(node)]
    return {ast.unparse(node.target): ast.unparse(node.annotation) for node in declared}


@cache
def _definition(files: str, name: str) -> ast.stmt | None:
    for text in _sources(files):
        if start := re.search(rf"^(class {name}\b|{name} = )", text, re.MULTILINE):
            line = text.count("\n", 0, start.start()) + 1
            return next(node for node in ast.parse(text).body if node.lineno == line)
    return None


@cache
def _sources(files: str) -> list[str]:
    spec = find_spec("vllm")
    if spec is None or spec.origin is None:
        return []
    return [file.read_text(encoding="utf-8") for file in sorted(Path(spec.origin).parent.glob(files))]


def _is_argument(node: ast.AnnAssign) -> bool:
    if ast.unparse(node.target).startswith("_") or ast.unparse(node.annotation).startswith("ClassVar"):
        return False
    keywords = node.value.keywords if isinstance(node.value, ast.Call) else []
    return "init=False" not in map(ast.unparse, keywords)

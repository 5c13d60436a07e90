"""Code in a lab's ``common/``. Its source is read and not run, so validation imports none of it."""

import ast
from pathlib import Path
from typing import Any

from pydantic import create_model

from tp.config.schema import Context, Section
from tp.errors import InputError, suggest
from tp.extend import pickled

Function = ast.FunctionDef | ast.AsyncFunctionDef
Parameters = list[tuple[str, ast.expr | None, bool]]
"""The name and annotation of each, and whether it has a default."""
_TYPES = {"int": int, "float": float, "str": str, "bool": bool}
_FILES = (".py", pickled.SUFFIX)


class _AnyOptions(Section, extra="allow"):
    """Those of a function with ``**options``."""


def is_local(name: str) -> bool:
    return name.endswith(_FILES) or name.rpartition(":")[0].endswith(_FILES)


def split_local(name: str) -> tuple[str, str]:
    """``FILE.py:NAME`` as its two parts. The second is empty where only the file is given."""
    path, _, wanted = (name, "", "") if name.endswith(_FILES) else name.rpartition(":")
    return path, wanted


def read_module(path: str, folder: str, context: Context) -> tuple[Path, list[ast.stmt]]:
    """The file, which may be named as it is in the lab's ``folder``, and its statements."""
    file = context.locate(path)
    if not file.is_file() and not (file := context.lab / folder / path).is_file():
        others = [f"{folder}/{other.name}" for other in (context.lab / folder).glob("*.py")]
        raise InputError(f"there is no file {path}; {suggest(path, others) if others else f'put it in {folder}/'}")
    if "." in file.stem:
        raise InputError(f"Python cannot import {file.name}, which has a dot in its name; rename it")
    try:
        return file, ast.parse(pickled.outline(file) if file.suffix == pickled.SUFFIX else file.read_bytes()).body
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file}:{getattr(error, 'lineno', 0) or 1}: is not valid Python: {error.args[0]}") from None


def suggest_component(name: str, registered: list[str], folder: str, context: Context) -> str:
    files = [f"{folder}/{file.name}" for file in (context.lab / folder).glob("[!_]*.py")]
    meant = f"{folder}/{name}.py"
    return suggest(meant if meant in files else name, [*registered, *files])


def function_options(function: Function) -> type[Section]:
    """Each parameter after the first is an option."""
    arguments = function.args
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    pairs = list(zip(positional + arguments.kwonlyargs, defaults, strict=True))[1:]
    return options_of([(p.arg, p.annotation, default is not None) for p, default in pairs], bool(arguments.kwarg))


def methods_of(node: ast.ClassDef) -> dict[str, Function]:
    return {member.name: member for member in node.body if isinstance(member, Function)}


def class_options(node: ast.ClassDef, inherits: bool) -> type[Section]:
    """The parameters of its constructor, or the fields of a dataclass."""
    if constructor := methods_of(node).get("__init__"):
        return function_options(constructor)
    is_dataclass = any("dataclass" in ast.unparse(decorator) for decorator in node.decorator_list)
    fields = [member for member in node.body if is_dataclass and isinstance(member, ast.AnnAssign)]
    return options_of([(ast.unparse(one.target), one.annotation, one.value is not None) for one in fields], inherits)


def options_of(parameters: Parameters, more: bool) -> type[Section]:
    """An option is typed where its annotation is a plain one. With ``more``, any other name is accepted too."""
    fields: dict[str, Any] = {
        # The code applies its own default.
        name: (_TYPES.get(ast.unparse(annotation), Any) if annotation else Any, None if optional else ...)
        for name, annotation, optional in parameters
        if not name.startswith("_")
    }
    return create_model("Options", __base__=_AnyOptions if more else Section, **fields)

"""The options of a function or a class, as its source declares them."""

import ast
from typing import Any

from pydantic import create_model

from tp.config.schema import Section

Function = ast.FunctionDef | ast.AsyncFunctionDef
Parameters = list[tuple[str, ast.expr | None, bool]]
"""The name and annotation of each, and whether it has a default."""
_TYPES = {"int": int, "float": float, "str": str, "bool": bool}


class _AnyOptions(Section, extra="allow"):
    """Those of a function with ``**options``."""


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

"""Rewards in a lab's ``common/rewards/``. Their source is read and not run, so validation imports none of it."""

import ast
from pathlib import Path
from typing import Any

from pydantic import create_model

from tp.config.schema import Context, Section
from tp.errors import InputError, suggest
from tp.extend.reward import Reward

FOLDER = "common/rewards"
_TYPES = {"int": int, "float": float, "str": str, "bool": bool}
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class _AnyOptions(Section, extra="allow"):
    """Those of a function with ``**options``."""


def is_local(name: str) -> bool:
    return name.endswith(".py") or ".py:" in name


def read_local(name: str, context: Context) -> tuple[Reward, type[Section]]:
    """``name`` is ``FILE.py:FUNCTION``, or ``FILE.py`` for its function ``reward`` or its only public one."""
    path, _, wanted = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    file = context.locate(path)
    if not file.is_file() and not (file := context.lab / FOLDER / path).is_file():
        others = [f"{FOLDER}/{other.name}" for other in (context.lab / FOLDER).glob("*.py")]
        raise InputError(f"there is no file {path}; {suggest(path, others) if others else f'put it in {FOLDER}/'}")
    if "." in file.stem:
        raise InputError(f"Python cannot import {file.name}, which has a dot in its name; rename it")
    functions = _functions(file)
    public = [function for function in functions if not function.startswith("_")]
    chosen = wanted or (public[0] if len(public) == 1 else "reward")
    if chosen not in functions:
        raise InputError(f"{path} defines no function {chosen}; write {path}:FUNCTION, and {suggest(chosen, public)}")
    arguments = functions[chosen].args
    if not (positional := arguments.posonlyargs + arguments.args):
        raise InputError(f"{path}:{functions[chosen].lineno}: {chosen} needs a first parameter, completion")
    reward = Reward(
        name=file.stem if chosen == "reward" else chosen,
        function=f"{file.resolve()}:{chosen}",
        group=positional[0].arg in ("completions", "group"),
    )
    return reward, _options(arguments)


def _functions(file: Path) -> dict[str, _Function]:
    try:
        module = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file}:{getattr(error, 'lineno', 0) or 1}: is not valid Python: {error.args[0]}") from None
    return {node.name: node for node in module.body if isinstance(node, _Function)}


def _options(arguments: ast.arguments) -> type[Section]:
    """Each parameter after the first is an option, typed where its annotation is a plain one."""
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    fields: dict[str, Any] = {
        parameter.arg: (
            _TYPES.get(ast.unparse(parameter.annotation), Any) if parameter.annotation else Any,
            ... if default is None else None,  # the function applies its own default
        )
        for parameter, default in list(zip(positional + arguments.kwonlyargs, defaults, strict=True))[1:]
        if not parameter.arg.startswith("_")
    }
    return create_model("Options", __base__=_AnyOptions if arguments.kwarg else Section, **fields)

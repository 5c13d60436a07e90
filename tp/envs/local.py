"""Environments in a lab's ``common/environments/``."""

import ast

from tp.config.schema import Context, Section
from tp.errors import InputError, suggest
from tp.extend.environment import Environment
from tp.extend.local import Function, function_options, options_of, read_module, split_local

FOLDER = "common/environments"
_ANY_PLAYERS = range(1, 1000)  # the class is told the number, and may refuse it


def read_local(name: str, context: Context) -> tuple[Environment, type[Section]]:
    """``name`` is ``FILE.py:CLASS``, or ``FILE.py`` for its only public class with a method ``step``."""
    path, wanted = split_local(name)
    file, statements = read_module(path, FOLDER, context)
    classes = {node.name: node for node in statements if isinstance(node, ast.ClassDef)}
    public = [found for found in classes if not found.startswith("_")]
    playable = [found for found in public if "step" in _methods(classes[found])] or public
    if not wanted and len(playable) != 1:
        fix = f"write {path}:CLASS, and choose from {', '.join(playable)}" if playable else "add one"
        raise InputError(f"{path} defines {len(playable) or 'no'} classes that could be the environment; {fix}")
    if (chosen := wanted or playable[0]) not in classes:
        raise InputError(f"{path} defines no class {chosen}; {suggest(chosen, public)}")
    node = classes[chosen]
    inherits = any(ast.unparse(base).rpartition(".")[2] not in ("Env", "object") for base in node.bases)
    for method in ("reset", "step"):
        if method not in _methods(node) and not inherits:
            raise InputError(f"{path}:{node.lineno}: {chosen} needs a method {method}")
    environment = Environment(name=chosen, factory=f"{file.resolve()}:{chosen}", players=_ANY_PLAYERS)
    return environment, _options(node, inherits)


def _methods(node: ast.ClassDef) -> dict[str, Function]:
    return {member.name: member for member in node.body if isinstance(member, Function)}


def _options(node: ast.ClassDef, inherits: bool) -> type[Section]:
    """The parameters of its constructor, or the fields of a dataclass."""
    if constructor := _methods(node).get("__init__"):
        return function_options(constructor)
    is_dataclass = any("dataclass" in ast.unparse(decorator) for decorator in node.decorator_list)
    fields = [member for member in node.body if is_dataclass and isinstance(member, ast.AnnAssign)]
    return options_of([(ast.unparse(one.target), one.annotation, one.value is not None) for one in fields], inherits)

"""An environment that no plugin has registered: a class in the lab's ``common/environments/``, or installed."""

import ast

from tp.config.schema import Context, Section
from tp.errors import InputError, suggest
from tp.extend.environment import Environment
from tp.extend.naming import read_code
from tp.extend.signatures import class_options, methods_of

FOLDER = "common/environments"
_ANY_PLAYERS = range(1, 1000)  # the class is told the number, and may refuse it


def read_environment(name: str, context: Context) -> tuple[Environment, type[Section]]:
    """``name`` is ``FILE.py:CLASS``, or ``FILE.py`` for its only public class with a method ``step``."""
    code = read_code(name, FOLDER, context)
    path, wanted = code.where, code.wanted
    classes = {node.name: node for node in code.statements if isinstance(node, ast.ClassDef)}
    public = [found for found in classes if not found.startswith("_")]
    playable = [found for found in public if "step" in methods_of(classes[found])] or public
    if not wanted and len(playable) != 1:
        fix = f"write {path}:CLASS, and choose from {', '.join(playable)}" if playable else "add one"
        raise InputError(f"{path} defines {len(playable) or 'no'} classes that could be the environment; {fix}")
    chosen = wanted or playable[0]
    if chosen not in classes:
        raise InputError(f"{path} defines no class {chosen}; {suggest(chosen, public)}")
    node = classes[chosen]
    inherits = any(ast.unparse(base).rpartition(".")[2] not in ("Env", "object") for base in node.bases)
    for method in ("reset", "step"):
        if method not in methods_of(node) and not inherits:
            raise InputError(f"{path}:{node.lineno}: {chosen} needs a method {method}")
    environment = Environment(name=chosen, factory=code.path_of(chosen), players=_ANY_PLAYERS)
    return environment, class_options(node, inherits)

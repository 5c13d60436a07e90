"""Rewards in a lab's ``common/rewards/``."""

from tp.config.schema import Context, Section
from tp.errors import InputError, suggest
from tp.extend.local import Function, function_options, read_module, split_local
from tp.extend.reward import Reward

FOLDER = "common/rewards"


def read_local(name: str, context: Context) -> tuple[Reward, type[Section]]:
    """``name`` is ``FILE.py:FUNCTION``, or ``FILE.py`` for its function ``reward`` or its only public one."""
    path, wanted = split_local(name)
    file, statements = read_module(path, FOLDER, context)
    functions = {node.name: node for node in statements if isinstance(node, Function)}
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
    return reward, function_options(functions[chosen])

"""A reward that no plugin has registered: a function in the lab's ``common/rewards/``, or in an installed module."""

from tp.config.schema import Context, Section
from tp.errors import InputError, suggest
from tp.extend.naming import read_code
from tp.extend.reward import Reward
from tp.extend.signatures import Function, function_options

FOLDER = "common/rewards"


def read_reward(name: str, context: Context) -> tuple[Reward, type[Section]]:
    """``name`` is ``FILE.py:FUNCTION``, or ``FILE.py`` for its function ``reward`` or its only public one."""
    code = read_code(name, FOLDER, context)
    path, wanted = code.where, code.wanted
    functions = {node.name: node for node in code.statements if isinstance(node, Function)}
    public = [function for function in functions if not function.startswith("_")]
    chosen = wanted or (public[0] if len(public) == 1 else "reward")
    if chosen not in functions:
        form = "" if wanted else f"write {path}:FUNCTION; "
        fix = form + suggest(chosen, public) if public else "write it with def"
        raise InputError(f"{path} defines no function {chosen}; {fix}")
    arguments = functions[chosen].args
    positional = arguments.posonlyargs + arguments.args
    if not positional:
        raise InputError(f"{path}:{functions[chosen].lineno}: {chosen} needs a first parameter, completion")
    reward = Reward(
        name=code.stem if chosen == "reward" else chosen,
        function=code.path_of(chosen),
        group=positional[0].arg in ("completions", "group"),
    )
    return reward, function_options(functions[chosen])

"""The options of the built-in environments."""

import ast
import os
import shlex
import shutil
from collections.abc import Iterable
from typing import Any

from tp.config.schema import Context, Finding, Section, setting
from tp.errors import InputError, suggest
from tp.extend.naming import names_code, read_code
from tp.extend.signatures import Function
from tp.sandbox.config import SandboxOptions


class PythonOptions(SandboxOptions):
    shown_characters: int = setting(2000, "Most of a call's output that the model sees: its start and its end.", ge=2)


class AgentOptions(Section):
    function: str | None = setting(
        None, "FILE.py:FUNCTION or package.module:FUNCTION. It gets the Task, and returns the reward.", min_length=1
    )
    command: str | list[str] | None = setting(
        None, "A program with its arguments, which runs in the lab's root. It reads the task as JSON.", min_length=1
    )
    use_call_temperature: bool = setting(True, "A call's own temperature takes the place of the run's.")

    def check(self, context: Context) -> Iterable[Finding]:
        if (self.function is None) == (self.command is None):
            yield Finding("function", "give exactly one of function and command")
            return
        try:
            command = self._arguments(context)["command"]
        except (InputError, ValueError) as error:
            yield Finding("function" if self.function else "command", str(error))
            return
        if command and not shutil.which(command[0]):
            yield Finding("command", f"there is no program {command[0]} here; the nodes must have it", warning=True)

    def _arguments(self, context: Context) -> dict[str, Any]:
        function = self.function and _function_path(self.function, context)
        words = shlex.split(self.command) if isinstance(self.command, str) else self.command or []
        command = [os.path.expanduser(word) for word in words]
        if command and os.sep in command[0]:  # such as the Python of an environment in the lab, which no snapshot has
            command[0] = os.path.abspath(context.locate(command[0]))
        return dict(self) | {"function": function, "command": command, "folder": str(context.lab)}


def _function_path(name: str, context: Context) -> str:
    if not names_code(name):
        raise InputError(f"{name} names no code; write common/FILE.py:FUNCTION, or package.module:FUNCTION")
    code = read_code(name, "common", context)
    functions = {node.name: node for node in code.statements if isinstance(node, Function)}
    wanted = code.wanted or "run"
    if wanted not in functions:
        raise InputError(f"{code.where} defines no function {wanted}; {suggest(wanted, functions)}")
    arguments: ast.arguments = functions[wanted].args
    positional = arguments.posonlyargs + arguments.args
    if not (positional or arguments.vararg) or len(positional) - len(arguments.defaults) > 1:
        raise InputError(f"{code.where}:{functions[wanted].lineno}: {wanted} must take one argument, the task")
    return code.path_of(wanted)

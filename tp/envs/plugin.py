"""Registers the built-in environments."""

from tp.extend.environment import Environment
from tp.extend.hooks import hookimpl


@hookimpl
def tp_environments() -> list[Environment]:
    return [
        Environment(
            name="calculator",
            summary="A data set's questions, with a calculator as a tool",
            factory="tp.envs.calculator:Calculator",
            needs_data=True,
        ),
        Environment(
            name="python",
            summary="A data set's questions, with a Python interpreter in a sandbox as a tool",
            factory="tp.envs.python:Python",
            options="tp.envs.options:PythonOptions",
            needs_data=True,
        ),
        Environment(
            name="agent",
            summary="Your own program, which calls the policy through the OpenAI client",
            factory="tp.envs.agent:Agent",
            options="tp.envs.options:AgentOptions",
        ),
    ]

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
        )
    ]

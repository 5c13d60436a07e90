"""What passes between an agent's process and the engine, in place of observations and actions."""

from dataclasses import dataclass, field
from typing import Any

from tp.data.example import Message

NO_REWARD = "the agent gave no reward"
"""The outcome's reason. The run's rewards must then score the episode."""


@dataclass(frozen=True)
class Call:
    """A request for one chat completion."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    may_call_tools: bool = True
    max_tokens: int | None = None
    temperature: float | None = None
    stop: tuple[str, ...] = ()
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Calls:
    """Those that are open at one time. They are answered with a list of as many `Reply`."""

    calls: list[Call]


@dataclass(frozen=True)
class Reply:
    id: str
    """The same when the episode is played again."""
    content: str
    tool_calls: list[dict[str, Any]]
    """Each has a name and its arguments."""
    truncated: bool
    prompt_tokens: int
    tokens: int

"""A reward, and the completion that it scores."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Completion:
    text: str
    """The whole reply, without its end token. It starts with any ``<think>`` or prefill that the prompt wrote."""
    prompt: list[dict[str, Any]] = field(default_factory=list)
    """The messages that it replied to."""
    answer: str | None = None
    """The row's reference answer."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns."""
    tokens: int | None = None
    """How many tokens it has. Only `tp score` may not know."""
    truncated: bool = False
    """Whether the length limit cut it."""


@dataclass(frozen=True, kw_only=True)
class Reward:
    """Code is named by import path (``package.module:name``), so that listing a reward loads none of it."""

    name: str
    function: str
    """A plain or async function from a `Completion` to a number. It gets each option as a keyword argument."""
    summary: str = ""
    options: str | None = None
    """The `Section` that declares its options. Importing it must not import torch."""
    group: bool = False
    """Whether the function takes the list of a prompt's completions instead, and returns a number for each."""
    timeout_seconds: float = 10.0
    """Time for one completion, unless the config gives another."""

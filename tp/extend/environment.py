"""An environment: the players take turns, each turn an observation and an action, until there is an outcome."""

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True, kw_only=True)
class Task:
    """What an episode starts from. The episodes of one group get the same."""

    seed: int = 0
    """Below 2**31. Derive every random draw from it."""
    players: int = 1
    """Their seats are numbered from 0."""
    prompt: list[dict[str, Any]] = field(default_factory=list)
    """The messages of a data row; empty where there is no data set."""
    answer: str | None = None
    """The row's reference answer."""
    tools: list[dict[str, Any]] | None = None
    """The row's definitions of tools. The model sees them only if an observation passes them on."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns."""


@dataclass(frozen=True)
class Observation:
    """Asks one player to act."""

    messages: str | list[dict[str, Any]]
    """What is new to that player: a user's message, or messages as chat templates take them."""
    _: KW_ONLY
    seat: int = 0
    tools: list[dict[str, Any]] | None = None
    """Definitions of tools, as chat templates take them. They hold until others are given."""
    fresh: bool = False
    """Whether the messages replace the player's conversation, as when each shows the whole board."""
    actions: Sequence[str] = ()
    """The legal actions, where they can be listed. The model doesn't see them; a random player picks among them."""
    reward: float = 0.0
    """For the action just taken. It adds to the final reward of the player who took it."""
    invalid: bool = False
    """Whether that action broke the rules."""


@dataclass(frozen=True)
class Action:
    text: str
    """What the player wrote, without its end token."""
    _: KW_ONLY
    tool_calls: Sequence[Mapping[str, Any]] = ()
    """The ``name`` and ``arguments`` of each call in the text. One that cannot be read has the name None."""
    truncated: bool = False
    """Whether a length limit cut it."""


@dataclass(frozen=True)
class Outcome:
    """Ends the episode."""

    reward: float | Sequence[float] = 0.0
    """A number for each seat, or for a single player just the number."""
    _: KW_ONLY
    invalid: bool = False
    """Whether the last action broke the rules."""
    reason: str = ""
    """Shown with the episode."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Each is logged as its mean over the episodes that have it."""


class Env(Protocol):
    """One episode. Either method may be async. A method ``close()``, if there is one, is called at the end."""

    def reset(self, task: Task, /) -> Observation | Awaitable[Observation]: ...

    def step(self, action: Action, /) -> Observation | Outcome | Awaitable[Observation | Outcome]: ...


@dataclass(frozen=True, kw_only=True)
class Environment:
    """Code is named by import path (``package.module:name``), so that listing an environment loads none of it."""

    name: str
    factory: str
    """A class or function that makes an `Env` for each episode. It gets each option as a keyword argument."""
    summary: str = ""
    options: str | None = None
    """The `Section` that declares its options. Importing it must not import torch."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """More keyword arguments, for a factory that serves several names."""
    players: Sequence[int] = (1,)
    """The numbers of players that it can be played with."""
    needs_data: bool = False
    """Whether its tasks must come from a data set."""

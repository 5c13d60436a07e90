"""What turns an episode's entry into requests, and their responses into its result. It runs beside an engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from tp.inference.letters import Key
from tp.inference.limits import Limits
from tp.inference.request import Request, Response


@dataclass(frozen=True)
class Moves:
    asks: dict[Key, list[Request]] = field(default_factory=dict)
    """An episode is given the responses when all of these have ended."""
    finished: dict[Key, Any] = field(default_factory=dict)


class Player(Protocol):
    """Plays any number of episodes at once."""

    @property
    def waits_for_others(self) -> bool:
        """Whether it can have news though no response has ended, as from an environment."""

    def start(self, key: Key, work: Any, entry: Any) -> None: ...

    def advance(self, replies: Mapping[Key, list[Response]], patience: float) -> Moves:
        """It may wait that many seconds for news."""

    def pause(self, stream: int) -> None:
        """Until `resume`, time does not count against those episodes."""

    def resume(self, stream: int) -> None: ...

    def drop(self, key: Key) -> None: ...


class Responder:
    """The player of `OneResponse`."""

    waits_for_others = False

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._live: dict[Key, tuple[OneResponse, Any, Request]] = {}
        self._asks: dict[Key, list[Request]] = {}

    def start(self, key: Key, work: "OneResponse", entry: Any) -> None:
        request = work.request(entry)
        self._live[key] = work, entry, request
        self._asks[key] = [request]

    def advance(self, replies: Mapping[Key, list[Response]], patience: float) -> Moves:
        moves = Moves(asks=self._asks)
        self._asks = {}
        for key, [response] in replies.items():
            work, entry, request = self._live.pop(key)
            moves.finished[key] = work.result(entry, response, self._limits.room(request))
        return moves

    def pause(self, stream: int) -> None:
        """A response has no time limit."""

    def resume(self, stream: int) -> None:
        """A response has no time limit."""

    def drop(self, key: Key) -> None:
        del self._live[key]


@dataclass(frozen=True)
class OneResponse:
    """Work whose episodes are one request each. By default the entry is that request, and the result its response."""

    request: Callable[[Any], Request] = lambda entry: entry
    result: Callable[[Any, Response, int], Any] = lambda entry, response, room: response

    player = Responder
    concurrency = None
    movable = True
    reproducible = True
    uses_policy = True

    def of(self, entry: Any) -> "OneResponse":
        return self

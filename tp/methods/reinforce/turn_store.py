"""Keeps the bulk of the turns on the ranks that played them, while the first rank's components have stubs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakSet

from tp.device import world
from tp.selfplay import Turn

_BULK = ("text", "ids", "logprobs")
_SMALL = tuple(field.name for field in fields(Turn) if field.name not in _BULK)


@dataclass(frozen=True)
class Receipt:
    """What the first rank is told of a turn."""

    rank: int
    number: int
    small: Mapping[str, Any]


@dataclass(frozen=True)
class _Claim:
    """A turn's bulk is kept while any stub has this."""

    rank: int
    number: int
    fetch: Callable[[int, int, str], Any]


class _Stub(Turn):
    """To a component it is a whole turn: a field of the bulk is fetched when it is first read."""

    __slots__ = ("claim",)
    claim: _Claim

    def __new__(cls, **whole: Any) -> Any:
        return Turn(**whole)  # for `dataclasses.replace`, which has read every field

    @classmethod
    def of(cls, small: Mapping[str, Any], claim: _Claim) -> Turn:
        stub = object.__new__(cls)
        vars(stub).update(small)
        object.__setattr__(stub, "claim", claim)
        return stub

    def __getattr__(self, name: str) -> Any:
        if name not in _BULK:
            raise AttributeError(f"a Turn has no {name}")
        return vars(self).setdefault(name, self.claim.fetch(self.claim.rank, self.claim.number, name))

    def __eq__(self, other: object) -> bool:
        """The bulk comes last, so that searching a list fetches none of the other turns."""
        return isinstance(other, Turn) and all(getattr(self, name) == getattr(other, name) for name in _SMALL + _BULK)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Turn, **_values(self, _SMALL + _BULK)), ()


def rewarded(turn: Turn, reward: float) -> Turn:
    """A copy with that reward. Unlike `dataclasses.replace` it fetches nothing, and leaves out what was fetched."""
    if isinstance(turn, _Stub):
        return _Stub.of(_values(turn, _SMALL) | {"reward": reward}, turn.claim)
    return replace(turn, reward=reward)


def share(total: int, rank: int) -> range:
    """The places in a list of turns that `TurnStore.distribute` gives that rank."""
    return range(total * rank // world.size(), total * (rank + 1) // world.size())


class TurnStore:
    """Every rank has one, and calls `lending` and `distribute` along with the others."""

    def __init__(self) -> None:
        self._held: dict[int, Turn] = {}
        self._numbers = count()
        self._claims = WeakSet[_Claim]()

    def deposit(self, turn: Turn) -> Receipt:
        """The first rank has to make a stub of the receipt before the next `distribute`."""
        self._held[number := next(self._numbers)] = turn
        return Receipt(world.rank(), number, _values(turn, _SMALL))

    def stub(self, receipt: Receipt) -> Turn:
        self._claims.add(claim := _Claim(receipt.rank, receipt.number, self._fetch))
        return _Stub.of(receipt.small, claim)

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Only in here may the first rank read a stub's bulk. The others answer it, and enter once it has left."""
        while world.rank() and (wanted := world.receive(0)):
            number, name = wanted
            world.send(getattr(self._held[number], name), 0)
        yield
        if world.rank() == 0:
            for rank in range(1, world.size()):
                world.send(None, rank)

    def distribute(self, turns: Sequence[Turn]) -> list[Turn]:
        """This rank's `share` of the first rank's turns, whole. Those that nobody has a stub of any more are dropped.

        Who held a turn makes no difference to the result, so a run that resumes need not put it back there.
        """
        transfers = world.exchange(self._transfers(turns) if world.rank() == 0 else {})[0]
        parcels: dict[int, dict[int, Turn]] = {}
        for to, place, number in transfers.sends:
            parcels.setdefault(to, {})[place] = self._held[number]
        came = {place: turn for parcel in world.exchange(parcels).values() for place, turn in parcel.items()}
        self._held = {number: self._held[number] for number in transfers.claimed}
        return [replace(came[place], **known) if place in came else Turn(**known) for place, known in transfers.gets]

    def _transfers(self, turns: Sequence[Turn]) -> dict[int, "_Transfers"]:
        transfers = {rank: _Transfers([], [], []) for rank in range(world.size())}
        for rank, theirs in transfers.items():
            for place in share(len(turns), rank):
                if isinstance(turn := turns[place], _Stub):
                    transfers[turn.claim.rank].sends.append((rank, place, turn.claim.number))
                theirs.gets.append((place, _values(turn, _SMALL if isinstance(turn, _Stub) else _SMALL + _BULK)))
        for claim in self._claims:
            transfers[claim.rank].claimed.append(claim.number)
        return transfers

    def _fetch(self, rank: int, number: int, name: str) -> Any:
        if rank == 0:
            return getattr(self._held[number], name)
        world.send((number, name), rank)
        return world.receive(rank)


@dataclass(frozen=True)
class _Transfers:
    """One rank's part in distributing turns."""

    sends: list[tuple[int, int, int]]
    """To which rank, for which place, and the turn's number here."""
    gets: list[tuple[int, dict[str, Any]]]
    """Each place, with the fields that the first rank has. A turn that a component made has all."""
    claimed: list[int]


def _values(turn: Turn, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(turn, name) for name in names}

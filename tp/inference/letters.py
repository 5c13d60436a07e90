"""What the parts of a stream of rollouts tell each other.

trainer's first rank ──Demand──▶ scheduler ──Order──▶ engines ──Played──▶ the rank that owns the group
                     ◀─Delivery─           ◀─Report──                     │
                                 ▲─────────────────Verdict────────────────┘
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tp.inference.request import Progress

SCHEDULER = "scheduler"
DELIVERIES = "deliveries"


def engine_address(number: int) -> str:
    return f"engine/{number}"


def owner_address(rank: int) -> str:
    return f"owner/{rank}"


class Key(NamedTuple):
    """Of an episode."""

    stream: int
    group: int
    episode: int


class Work(Protocol):
    """How a stream's episodes are played. It is pickled to the engines."""

    def of(self, entry: Any) -> Any:
        """The work of that entry, which its `Player` is given. Its ``player`` makes one from an engine's limits.

        Streams with the same ``player`` share it.
        """

    @property
    def concurrency(self) -> int | None:
        """The most episodes in one engine. None is as many as vLLM runs at once."""

    @property
    def movable(self) -> bool:
        """Whether an episode can go on in another engine at no more cost than reading its tokens."""

    @property
    def reproducible(self) -> bool:
        """Whether its episodes ask for the same tokens at the same engine steps in every run."""

    @property
    def uses_policy(self) -> bool:
        """Whether any request takes the trainer's current weights, and not an adapter from a file."""


@dataclass(frozen=True, kw_only=True)
class StreamPlan:
    """Synchronous, partial and asynchronous rollouts are settings of this."""

    work: Work
    validation: bool = False
    size: int | None = None
    """Groups in a batch. None is all that were offered, and the stream then ends with that one batch."""
    in_flight: int = 0
    """The most groups that are begun and not yet in a batch, if that is more than ``size``."""
    max_age: int = 0
    """The most steps that may be trained between the beginning of a group and the step that trains on it."""
    replacements: int = 0
    """The most useless groups that are replaced for one batch."""
    overlaps: bool = False
    """Whether the engines go on after a batch, and do not pause."""


@dataclass(frozen=True)
class Offer:
    """A group that the scheduler may begin."""

    number: int
    """Lower ones come first."""
    owner: int
    entries: Sequence[Any]
    """One for each episode."""
    prompt_tokens: int = 0
    """What the episodes' requests share."""
    saved: Mapping[int, Progress] = field(default_factory=dict)
    """From a checkpoint, by episode."""
    began: int | None = None
    """The version of the weights with which the saved episodes began."""


@dataclass(frozen=True, kw_only=True)
class Demand:
    stream: int
    plan: StreamPlan | None
    """With a stream's first demand."""
    offers: Sequence[Offer] = ()
    version: int = 0
    """Of the engines' weights. The batch is for the step after it."""
    batches_left: int = 1
    """With this one."""


@dataclass(frozen=True)
class Interrupt:
    """Ends the stream's demand with no batch, if it has not been met."""

    stream: int


@dataclass(frozen=True)
class Snapshot:
    """Asks for a delivery with no batch, before which the owners are sent what their episodes have so far."""

    stream: int


@dataclass(frozen=True)
class Verdict:
    stream: int
    group: int
    useful: bool


@dataclass(frozen=True)
class Assignment:
    key: Key
    owner: int
    entry: Any
    prompt_tokens: int
    saved: Progress


@dataclass
class Order:
    """An engine follows its fields from the first to the last."""

    serial: int = 0
    plans: dict[int, StreamPlan] = field(default_factory=dict)
    resume: list[int] = field(default_factory=list)
    recall: int = 0
    """How many of its youngest episodes it is to hand back."""
    assignments: list[Assignment] = field(default_factory=list)
    pause: list[int] = field(default_factory=list)
    snapshot: list[int] = field(default_factory=list)
    closing: bool = False
    """Whether a delivery waits for the report of this order, which then comes at once."""
    lockstep: bool = False
    """Whether the engine takes one round of steps, and then waits for the next order."""


@dataclass
class Usage:
    """Of one engine, since the last delivery."""

    open_seconds: float = 0.0
    busy_seconds: float = 0.0
    """With at least one request."""
    request_seconds: float = 0.0
    peak_bytes: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.open_seconds + other.open_seconds,
            self.busy_seconds + other.busy_seconds,
            self.request_seconds + other.request_seconds,
            max(self.peak_bytes, other.peak_bytes),
        )


@dataclass(frozen=True, kw_only=True)
class Report:
    engine: int
    serial: int
    """Of the last order that it has followed."""
    most_tokens: int
    most_requests: int
    tokens: Mapping[int, int]
    """What each stream's requests hold."""
    finished: Sequence[Key] = ()
    returned: Sequence[Assignment] = ()
    usage: Usage | None = None
    """In the answer to a closing order."""


@dataclass(frozen=True)
class Played:
    key: Key
    result: Any
    progress: Progress
    discarded: int


@dataclass(frozen=True)
class Unfinished:
    key: Key
    progress: Progress


@dataclass(frozen=True)
class Batch:
    groups: Sequence[int]
    rejected: Sequence[int]
    """Useless groups, whose place others have taken."""


@dataclass(frozen=True)
class Delivery:
    stream: int
    batch: Batch | None
    usage: Sequence[Usage]
    """Of each engine."""

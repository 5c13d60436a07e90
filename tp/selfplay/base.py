"""What self-play asks of each component. Where a base class has no abstract method, it is the default component."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any


@dataclass(frozen=True)
class Game:
    """An entry of ``env_sampler.train``."""

    name: str
    """Its id, as in the metrics. The second entry with that id is ``ID#2``."""
    num_players: int
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    """The policy after some iteration, with its openskill rating."""

    uid: str
    iteration: int
    mu: float
    sigma: float


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One reply of the learner, and one sample to train on.

    ``text``, ``ids`` and ``logprobs`` stay on the rank that has the turn, until a component reads them.
    """

    game: str
    episode: int
    """Counts the run's games."""
    seat: int
    turns_left: int
    """How many more this player took."""
    iteration: int
    """That of the checkpoint which played it."""
    text: str
    well_formed: bool
    """Whether the prompt template found an action in the text."""
    invalid: bool
    reward: float
    """As the stages before have left it."""
    ids: list[int]
    """The prompt's and the reply's."""
    logprobs: list[float]
    """Of the reply's ids."""


class Stateful:
    @cached_property
    def state(self) -> dict[str, Any]:
        """What checkpoints keep of this component, as JSON. A run that resumes restores it after the constructor."""
        return {}


class BaseEnvSampler(Stateful):
    """Chooses what is played next: any game, at random."""

    def sample(self, games: Sequence[Game], random: Random) -> Game:
        return random.choice(games)

    def update(self, game: Game, actor_reward: float, opponent_reward: float | None) -> None:
        """Hears of each finished game, with the mean reward of either side. None says that there was no opponent."""


class BaseModelSampler(Stateful):
    """Fills the seats that are not the learner's: with the current policy."""

    def __init__(self, opponent_temperature: float | None = None, opponent_top_k: int | None = None) -> None:
        self.opponent_temperature, self.opponent_top_k = opponent_temperature, opponent_top_k

    def sample_opponent(self, checkpoints: Sequence[Checkpoint], random: Random) -> Checkpoint | str:
        """One of the checkpoints, whose last is the current policy, or the name of a fixed opponent."""
        return checkpoints[-1]

    def update(self, opponent: str, actor_reward: float, opponent_reward: float) -> None:
        """Hears of each finished game, once for each opponent, by its uid or name."""

    def keep(self, checkpoints: Sequence[Checkpoint]) -> Iterable[Checkpoint]:
        """Those that it may still choose. The adapters of the others are deleted, but for the current one."""
        return checkpoints[-16:]


class BaseActionSampler:
    """In evaluation, chooses among several replies of the policy: the only one."""

    samples = 1

    def choose(self, actions: Sequence[str | None]) -> int:
        """The index of the one to play. None stands for a reply with no action in it."""
        return 0


class BasePromptTemplate:
    """Stands between a game and a model: it changes nothing."""

    def prompt(self, observation: str, players: int) -> str:
        """The user's message."""
        return observation

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str | None:
        """The text that the model goes on from. None leaves that to its chat template."""
        return None

    def action(self, reply: str) -> str | None:
        """None is a format failure. The game then gets the reply as it is."""
        return reply


class BaseBuffer(Stateful, ABC):
    """Holds turns until they are trained on."""

    def __init__(self, max_buffer_size: int) -> None:
        self.max_buffer_size = max_buffer_size

    @cached_property
    def turns(self) -> list[Turn]:
        """Checkpoints keep them. Games are played until they make a batch."""
        return []

    @abstractmethod
    def add(self, turns: Sequence[Turn], random: Random) -> None:
        """Gets the learner's turns of one game."""

    @abstractmethod
    def take(self, count: int, random: Random) -> list[Turn]:
        """A batch. It holds at least ``count`` turns when this is called."""


class BaseFinalTransformation(Stateful, ABC):
    @abstractmethod
    def transform(self, reward: float, game: str, seat: int) -> float:
        """Changes the reward of one of the learner's seats, at the end of a game."""


class BaseStepTransformation(Stateful, ABC):
    @abstractmethod
    def transform(self, turn: Turn) -> float:
        """A turn's new reward, before it enters the buffer. It starts as its player's final reward."""


class BaseSamplingTransformation(Stateful, ABC):
    @abstractmethod
    def transform(self, turns: Sequence[Turn]) -> Sequence[float]:
        """A new reward for each turn of a batch. The last of them are the advantages."""

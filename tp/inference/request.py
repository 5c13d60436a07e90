"""What an engine is asked for, and what it answers."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tp.inference.engine import Weights

Routes = NDArray[np.int16]
"""[tokens, layers, active]: the experts that each token took."""


def integers(values: Iterable[int] = ()) -> "array[int]":
    """Four bytes each, in memory and in a pickle, where a list takes ten times that."""
    return array("i", values)


def floats(values: Iterable[float] = ()) -> "array[float]":
    return array("f", values)


@dataclass(frozen=True)
class Request:
    ids: Sequence[int]
    seed: int
    max_tokens: int | None = None
    """A limit of its own, besides those of the config."""
    adapter: Weights = "policy"
    temperature: float | None = None
    """These two replace the config's. The response's log-probs stay those of the config's temperature."""
    top_k: int | None = None
    max_new_tokens: int | None = None
    """It replaces the config's."""
    stop: tuple[str, ...] = ()
    """Stop strings besides the config's."""
    known_routes: tuple[int, int] = (0, 0)
    """Under router replay, how many of the first ids the caller has the routes of, and from which weights' version."""


@dataclass(frozen=True)
class Response:
    ids: Sequence[int]
    """As sampled, with the end token or the token that completed a stop string."""
    logprobs: Sequence[float]
    """Of each id: after temperature, before top-p and top-k."""
    text: str
    truncated: bool
    versions: Sequence[int] = field(default_factory=integers)
    """Of each id: how many steps had been trained into the weights that sampled it."""
    paused: bool = False
    """It has not ended, and has no text yet."""
    rank: int | None = None
    """The first rank of the engine in which it ended, where that was in this attempt."""
    routes: Routes | None = field(default=None, compare=False)
    """Under router replay, those of the request's ids and its own, up to the last but one. The first may be missing."""


Progress = dict[int, Response]
"""All that has been sampled for one episode, by the digest of each request. An episode can go on from that."""


def tokens_in(progress: Progress) -> int:
    return sum(len(response.ids) for response in progress.values())


def oldest_version(episodes: Mapping[int, Progress]) -> int | None:
    """Of the weights that sampled any of a group's tokens."""
    responses = [response for progress in episodes.values() for response in progress.values()]
    return min((response.versions[0] for response in responses if response.versions), default=None)

"""Where a method has the policy play episodes of one environment, or answer prompts with none."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from tp.config.schema import Context
from tp.data.example import Example
from tp.data.tokens import ChatTokenizer
from tp.device import world
from tp.envs.config import EnvironmentConfig
from tp.envs.pool import EnvironmentPools
from tp.errors import JobError
from tp.extend.environment import Task
from tp.inference.letters import Work
from tp.inference.limits import Limits
from tp.inference.players import OneResponse
from tp.inference.request import Request, Response, integers
from tp.inference.sampler import Sampler
from tp.rollout.agent import AgentState
from tp.rollout.episode import Episode, EpisodeState
from tp.rollout.player import Rollout

_PATIENCE = 3
"""Rollouts in a row that may fail altogether, once one has not."""


@dataclass(frozen=True)
class EpisodeRequest:
    task: Task
    seed: int
    """For sampling. The task has the environment's."""
    ids: Sequence[int] = ()
    """The task's prompt, where there is no environment."""
    opening: str = ""
    """What that prompt has written of the reply."""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """The row's own, for an environment's observations."""
    task_name: str = ""
    max_new_tokens: int | None = None
    stop: tuple[str, ...] = ()


def requests_for(
    example: Example, ids: list[int], task: Task, seeds: Iterable[int], tokenizer: ChatTokenizer
) -> list[EpisodeRequest]:
    """One for each seed, of a row whose prompt has these ids."""
    opening = tokenizer.opening(example) if example.messages else ""
    shared = integers(ids)
    return [EpisodeRequest(task, seed, shared, opening, example.chat_template_kwargs) for seed in seeds]


def _request(entry: EpisodeRequest) -> Request:
    return Request(entry.ids, entry.seed, max_new_tokens=entry.max_new_tokens, stop=entry.stop)


def _episode(entry: EpisodeRequest, response: Response, room: int) -> Episode:
    whole = replace(response, text=entry.opening + response.text)
    return Episode.of_reply(entry.task.prompt, entry.ids, whole, room)


class EpisodeRunner:
    """A context manager that owns the environment's processes. Every rank makes the same calls.

    With no environment, an episode is one response to its prompt.
    """

    def __init__(
        self,
        config: EnvironmentConfig | None,
        context: Context,
        pools: EnvironmentPools | None = None,
        *,
        is_alone: bool = True,
    ) -> None:
        """Beside other tasks a rollout may hold just one of its groups, so that one failing is not the end."""
        self._config = config
        self._pools = pools or EnvironmentPools(context)
        self._watch = Watch(f"the environment {config.name}", 1 if is_alone else _PATIENCE) if config else None

    def __enter__(self) -> Self:
        if self._config:
            self._pools.open(self._config)  # so that one which cannot be loaded fails before the engines start
        return self

    def __exit__(self, *_: object) -> None:
        self._pools.close()

    def work(self, sampler: Sampler) -> Work:
        """What gives an `Episode` for each `EpisodeRequest`."""
        config = self._config
        if config is None:
            return OneResponse(_request, _episode)
        sampler.limits.keep(EnvironmentPools, lambda: self._pools)  # for an engine in this process
        return Rollout(partial(_begin, config), self._pools, config.concurrency, config.reproducible)

    def check(self, episodes: Sequence[Episode]) -> None:
        """Takes this rank's share of each rollout, and raises `JobError` once the environment only fails."""
        if self._watch:
            self._watch.check(episodes)


def _begin(config: EnvironmentConfig, entry: EpisodeRequest, limits: Limits) -> EpisodeState:
    state = AgentState if config.is_agent else EpisodeState
    return state(entry.task, entry.seed, config, limits, entry.chat_template_kwargs, _request(entry))


class Watch:
    """Ends a job whose episodes only fail. Every rank shows it its share of each rollout."""

    def __init__(self, subject: str, chances: int = 1) -> None:
        self._subject, self.chances = subject, chances

    def check(self, episodes: Sequence[Episode]) -> None:
        errors = [episode.reason for episode in episodes if episode.end == "error"]
        everyones = world.gather((len(episodes), len(errors), errors[:1]))
        played = sum(count for count, _, _ in everyones)
        failed = sum(count for _, count, _ in everyones)
        if played:
            self.chances = _PATIENCE if failed < played else self.chances - 1
        if not self.chances:
            reason = next(first[0] for _, _, first in everyones if first)
            raise JobError(f"{self._subject} failed in all {played} episodes: {reason}")

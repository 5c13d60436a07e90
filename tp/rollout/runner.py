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
from tp.inference.sampler import Future, LocalSampler, Request, Sampler
from tp.rollout.episode import Episode, EpisodeState
from tp.rollout.schedule import Rollout

_PATIENCE = 3
"""Rollouts in a row that may fail altogether, once one has not."""


@dataclass(frozen=True)
class EpisodeRequest:
    task: Task
    seed: int
    """For sampling. The task has the environment's."""
    ids: list[int] = field(default_factory=list)
    """The task's prompt, for `respond`."""
    opening: str = ""
    """What that prompt has written of the reply."""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """The row's own, for an environment's observations."""


def requests_for(
    example: Example, ids: list[int], task: Task, seeds: Iterable[int], tokenizer: ChatTokenizer
) -> list[EpisodeRequest]:
    """One for each seed, of a row whose prompt has these ids."""
    opening = tokenizer.opening(example) if example.messages else ""
    return [EpisodeRequest(task, seed, ids, opening, example.chat_template_kwargs) for seed in seeds]


def respond(sampler: Sampler, entries: Sequence[EpisodeRequest], *, validation: bool = False) -> list[Episode]:
    """With no environment, an episode is one response to its prompt."""
    requests = [Request(entry.ids, entry.seed) for entry in entries]
    responses = sampler.generate(requests, validation=validation)
    episodes = []
    for entry, request, response in zip(entries, requests, responses, strict=True):
        whole = replace(response, text=entry.opening + response.text)
        episodes.append(Episode.of_reply(entry.task.prompt, entry.ids, whole, sampler.room(request)))
    return episodes


class EnvironmentRunner:
    """A context manager that owns the environment's processes. Every rank makes the same calls."""

    def __init__(self, config: EnvironmentConfig, context: Context) -> None:
        self._config = config
        self._pools = EnvironmentPools(context)
        self._watch = Watch(f"the environment {config.name}")

    def __enter__(self) -> Self:
        self._pools.open(self._config)  # so that one which cannot be loaded fails before the engines start
        return self

    def __exit__(self, *_: object) -> None:
        self._pools.close()

    def start(
        self, sampler: Sampler, entries: Sequence[EpisodeRequest], *, validation: bool = False
    ) -> Future[Episode]:
        """An episode for each of this rank's entries. The result raises `JobError` once the environment only fails."""
        config = self._config
        rollout = Rollout(partial(_begin, config), self._pools, config.concurrency, config.reproducible, validation)
        future = sampler.submit(rollout, entries)
        return Future(lambda: self._watch.passed(future.result()))

    def play(self, sampler: Sampler, entries: Sequence[EpisodeRequest], *, validation: bool = False) -> list[Episode]:
        return self.start(sampler, entries, validation=validation).result()


def _begin(config: EnvironmentConfig, entry: EpisodeRequest, sampler: LocalSampler) -> EpisodeState:
    return EpisodeState(entry.task, entry.seed, config, sampler, entry.chat_template_kwargs)


class Watch:
    """Ends a job whose episodes only fail. Every rank shows it its share of each rollout."""

    def __init__(self, subject: str, chances: int = 1) -> None:
        self._subject, self.chances = subject, chances

    def passed(self, episodes: list[Episode]) -> list[Episode]:
        errors = [episode.reason if episode.end == "error" else None for episode in episodes]
        if everyones := [error for some in world.gather(errors) for error in some]:
            self.chances = _PATIENCE if None in everyones else self.chances - 1
        if not self.chances:
            raise JobError(f"{self._subject} failed in all {len(everyones)} episodes: {everyones[0]}")
        return episodes

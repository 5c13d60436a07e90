"""A job's tasks at work: for any row, how it is played and how that is scored."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from tp.config.schema import Context
from tp.data.example import Example
from tp.data.tokens import ChatTokenizer
from tp.envs.calls import NO_REWARD
from tp.envs.config import EnvironmentConfig
from tp.envs.pool import EnvironmentPools
from tp.envs.task_config import TaskSpec
from tp.extend.environment import Task
from tp.inference.letters import Work
from tp.inference.sampler import Sampler
from tp.process.futures import then
from tp.rewards.config import RewardConfig, ScoringConfig
from tp.rewards.correctness import ENVIRONMENT, OF_THE_ANSWER, is_correct, pass_marks
from tp.rewards.scorer import Score, Scorer, by_part_name
from tp.rollout.episode import Episode, score_episodes
from tp.rollout.runner import EpisodeRequest, EpisodeRunner, requests_for


@dataclass(frozen=True)
class RunningTask:
    spec: TaskSpec
    rewards: Mapping[str, RewardConfig]
    """By their parts' names."""
    scorer: Scorer | None
    runner: EpisodeRunner

    @property
    def environment(self) -> EnvironmentConfig | None:
        return self.spec.environment

    @property
    def is_scored(self) -> bool:
        return bool(self.rewards or self.environment)

    @property
    def guesses_marks(self) -> bool:
        """Whether no ``pass_mark`` is given."""
        return all(entry.pass_mark is None for entry in (*self.rewards.values(), self.environment) if entry)

    @property
    def guesses_correctness(self) -> bool:
        """Whether tp only takes a reward of 1 to mean that."""
        return self.guesses_marks and not any(one.name in OF_THE_ANSWER for one in self.rewards.values())

    def requests(
        self, example: Example, ids: list[int], task: Task, seeds: Iterable[int], tokenizer: ChatTokenizer
    ) -> list[EpisodeRequest]:
        spec = self.spec
        return [
            replace(one, task_name=spec.name, max_new_tokens=spec.max_new_tokens, stop=tuple(spec.stop_strings))
            for one in requests_for(example, ids, task, seeds, tokenizer)
        ]

    def score(self, task: Task, episodes: Sequence[Episode], batch: int) -> Future[list[Score]]:
        """As `score_episodes`. Reward models come later."""
        scores = score_episodes(self.scorer, task, episodes, batch)
        return then(scores, lambda scores: list(map(self._unless_unscored, episodes, scores)))

    def is_correct(self, episode: Episode, score: Score) -> bool | None:
        """None where no reward of the task says."""
        environment = self.environment
        marks = pass_marks(self.rewards, environment is not None, environment.pass_mark if environment else None)
        if not marks:
            return None
        return episode.end == "outcome" and is_correct({ENVIRONMENT: episode.rewards[0], **score.parts}, marks)

    def _unless_unscored(self, episode: Episode, score: Score) -> Score:
        """A total of 0 would hide that nothing has scored it."""
        is_judged = score.parts or any(entry.is_model for entry in self.rewards.values())
        if is_judged or episode.end != "outcome":
            return score
        if episode.reason == NO_REWARD and self.environment:
            return replace(score, error=f"{NO_REWARD}, and none of the run's applies", left_out=True)
        if self.rewards and not self.environment:
            return replace(score, error="every reward returned None for this row", left_out=True)
        return score


class Tasks:
    """A context manager that owns the processes of all rewards and environments. Every rank makes the same calls."""

    def __init__(
        self,
        specs: Mapping[str, TaskSpec],
        scoring: ScoringConfig,
        context: Context,
        show_traceback: Callable[[str, str], None] | None = None,
    ) -> None:
        self._specs = specs
        self._context = context
        self._scorer = partial(Scorer, config=scoring, context=context, show_traceback=show_traceback)
        self._running: dict[str, RunningTask] = {}

    def __enter__(self) -> Self:
        with ExitStack() as opened:
            pools = opened.enter_context(closing(EnvironmentPools(self._context)))
            scorers: dict[str, Scorer] = {}  # tasks with the same rewards share their processes
            for name, spec in self._specs.items():
                rewards = [reward for reward in spec.rewards if not reward.is_model]
                if rewards and repr(rewards) not in scorers:
                    scorers[repr(rewards)] = opened.enter_context(self._scorer(rewards))
                runner = EpisodeRunner(spec.environment, self._context, pools, is_alone=len(self._specs) == 1)
                parts = by_part_name(spec.rewards, self._context)
                self._running[name] = RunningTask(spec, parts, scorers.get(repr(rewards)), opened.enter_context(runner))
            self._opened = opened.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        self._opened.__exit__(kind, error, None)

    def of(self, example: Example) -> RunningTask:
        return self._running[example._task if example._task in self._running else ""]

    def work(self, sampler: Sampler) -> Work:
        works = {name: task.runner.work(sampler) for name, task in self._running.items()}
        return _ByTask(works) if len(works) > 1 else next(iter(works.values()))

    def check(self, played: Sequence[tuple[Example, Sequence[Episode]]]) -> None:
        """Takes this rank's share of each rollout, and raises `JobError` once an environment only fails."""
        for task in self._running.values():
            task.runner.check([one for example, group in played if self.of(example) is task for one in group])


@dataclass(frozen=True)
class _ByTask:
    """`Work` whose entries each name their own."""

    works: Mapping[str, Work]
    uses_policy = True

    def of(self, entry: EpisodeRequest) -> Work:
        return self.works[entry.task_name]

    @property
    def concurrency(self) -> int | None:
        return min(filter(None, (work.concurrency for work in self.works.values())), default=None)

    @property
    def movable(self) -> bool:
        return all(work.movable for work in self.works.values())

    @property
    def reproducible(self) -> bool:
        return all(work.reproducible for work in self.works.values())

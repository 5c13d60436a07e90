"""Groups of scored episodes: how they are sampled, and what is logged of them.

Without an environment, an episode is one response to a prompt.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from tp.data.order import draw
from tp.device import world
from tp.envs.tasks import task_of
from tp.extend.environment import Task
from tp.inference.sampler import Future
from tp.loop.data_loader import EncodedRow, Prefetcher
from tp.loop.failures import log_failures
from tp.loop.training import Training
from tp.methods.grpo.config import GRPOConfig
from tp.methods.grpo.loss import overlong_penalty
from tp.rewards.scorer import Score, Scorer, reward_failures
from tp.rollout.episode import Episode, score_episodes
from tp.rollout.runner import EnvironmentRunner, requests_for, respond
from tp.runs.job import Job

Prompt = EncodedRow[list[int]]


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    episodes: list[Episode]
    scores: list[Score]
    rewards: dict[int, float]
    """The scores' totals after shaping, by episode. One that is left out, since something failed, has none."""

    @property
    def all_equal(self) -> bool:
        return len(set(self.rewards.values())) <= 1


@dataclass(frozen=True)
class _Started:
    prompts: Sequence[Prompt]
    tasks: list[Task]
    future: Future[Episode]
    step: int
    """The step in which it was started, from the weights of the one before."""


@dataclass(frozen=True)
class Rollouts:
    job: Job[GRPOConfig]
    training: Training
    scorer: Scorer
    runner: EnvironmentRunner | None = None
    _ahead: dict[int, _Started] = field(default_factory=dict)
    """By the step that will train on it."""

    def sample(self, prompts: Sequence[Prompt], *, validation: bool = False) -> list[Group]:
        started = self._start(prompts, self.training.step, validation)
        return self._score(started, started.future.result())

    def of_step(self, prompts: Sequence[Prompt]) -> tuple[list[Group], int]:
        """This step's groups, and their age. Where the loader reads ahead, the later steps' rollouts are started."""
        step, loader = self.training.step, self.training.loader
        started = self._ahead.pop(step, None) or self._start(prompts, step)
        episodes = started.future.result()
        for later, rows in enumerate(loader.upcoming if isinstance(loader, Prefetcher) else (), step + 1):
            if later not in self._ahead and later <= self.job.config.grpo.max_num_steps:
                self._ahead[later] = self._start(rows, later)
        return self._score(started, episodes), step - started.step

    def _start(self, prompts: Sequence[Prompt], step: int, validation: bool = False) -> _Started:
        config, sampler = self.job.config.grpo, self.training.sampler
        tasks = [task_of(prompt.example, config.seed, validation, prompt.number) for prompt in prompts]
        size = 1 if validation else config.num_generations_per_prompt
        entries = []
        for prompt, task in zip(prompts, tasks, strict=True):
            seeds = [draw(config.seed, step, validation, prompt.number, i) for i in range(size)]
            entries += requests_for(prompt.example, prompt.tokens, task, seeds, sampler.tokenizer)
        if self.runner:
            future = self.runner.start(sampler, entries, validation=validation)
        else:
            future = sampler.submit(partial(respond, validation=validation), entries)
        return _Started(prompts, tasks, future, self.training.step)

    def _score(self, started: _Started, episodes: list[Episode]) -> list[Group]:
        flat = iter(episodes)
        played = [list(islice(flat, len(episodes) // len(started.prompts))) for _ in started.prompts]
        with self.training.clock.phase("score"):
            scored = score_episodes(self.scorer if self.job.config.rewards else None, started.tasks, played)
        return [self._group(*parts) for parts in zip(started.prompts, played, scored, strict=True)]

    def _group(self, prompt: Prompt, episodes: list[Episode], scores: list[Score]) -> Group:
        shaping = self.job.config.grpo.reward_shaping
        rewards = {
            i: score.total + min(overlong_penalty(turn.tokens, turn.room, shaping) for turn in episode.turns)
            for i, (episode, score) in enumerate(zip(episodes, scores, strict=True))
            if not score.left_out
        }
        if self.job.rehearsal:  # a random model earns the same each time, which would leave no gradient
            rewards = {i: reward + i / 1000 for i, reward in rewards.items()}
        return Group(prompt, episodes, scores, rewards)

    def fill(self, groups: list[Group]) -> tuple[list[Group], list[Group]]:
        """Dynamic sampling. Returns the groups to train on, and all that were sampled."""
        config = self.job.config.grpo
        wanted, rounds = config.num_prompts_per_step, 1
        while len(useful := _numbers([g for g in groups if not g.all_equal])) < wanted:
            if rounds == config.dynamic_sampling_max_gen_batches or (more := self.training.loader.take(wanted)) is None:
                break
            groups = groups + self.sample(more)
            rounds += 1
        kept = set((useful or _numbers(groups))[:wanted])
        return [group for group in groups if group.prompt.number in kept], groups

    def report(self, groups: Sequence[Group], split: str) -> dict[str, float]:
        """Keeps the first few episodes, and returns the means over all ranks."""
        values: dict[str, list[float]] = defaultdict(list)
        shown: list[tuple[int, dict[str, object]]] = []
        most = self.job.config.grpo.samples_to_log
        for group in groups:
            for i in range(len(group.episodes)):
                for name, value in self._metrics(group, i, split).items():
                    values[name].append(value)
                if len(shown) < most:
                    shown.append((group.prompt.number, {"split": split, **self._texts(group, i)}))
            if split == "train":
                values["all_equal_groups"].append(group.all_equal)
        everyones = sorted((entry for theirs in world.gather(shown) for entry in theirs), key=lambda entry: entry[0])
        self.job.log_samples(self.training.step, [sample for _, sample in everyones[:most]])
        self._log_failures(groups, split)
        return world.means(values)

    def _log_failures(self, groups: Sequence[Group], split: str) -> None:
        played = [
            (episode, score) for group in groups for episode, score in zip(group.episodes, group.scores, strict=True)
        ]
        ended = [score for episode, score in played if episode.end != "error"]
        episodes = [episode.reason if episode.end == "error" else None for episode, _ in played]
        outcomes = {"episodes failed, and are left out": episodes}
        log_failures(self.training.step, split, outcomes | reward_failures(ended))

    def _metrics(self, group: Group, i: int, split: str) -> dict[str, float]:
        episode = group.episodes[i]
        score = group.scores[i]
        numbers = episode.numbers() if self.runner else {}
        if episode.end != "error":
            numbers |= {"response_length": episode.tokens, "truncated": episode.truncated}
            numbers |= {"reward_errors": score.error is not None}
        if i in group.rewards:
            numbers |= {"reward": group.rewards[i]}
            numbers |= {f"reward/{name}": part for name, part in score.parts.items()}
            numbers |= {"accuracy": score.total} if split == "validation" else {}
        return numbers

    def _texts(self, group: Group, i: int) -> dict[str, object]:
        episode = group.episodes[i]
        texts = episode.transcript()
        if not self.runner:
            texts = {"prompt": self.training.tokenizer.decode(group.prompt.tokens), "completion": episode.turns[0].text}
        marks = {"answer": group.prompt.example.answer, "reward": group.rewards.get(i), "error": group.scores[i].error}
        return texts | marks


def _numbers(groups: Sequence[Group]) -> list[int]:
    """The prompts of these groups and of the other ranks', in the run's order."""
    return sorted(number for theirs in world.gather([group.prompt.number for group in groups]) for number in theirs)


def places(groups: Sequence[Group]) -> tuple[list[int], int]:
    """Each group's place among all ranks' groups, and how many those are."""
    order = {number: place for place, number in enumerate(_numbers(groups))}
    return [order[group.prompt.number] for group in groups], len(order)

"""Groups of scored episodes: how they are sampled and scored.

Without an environment, an episode is one response to a prompt.
"""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from tp.data.order import draw
from tp.device import world
from tp.envs.tasks import task_of
from tp.extend.environment import Task
from tp.inference.inbox import Scoring
from tp.inference.letters import StreamPlan
from tp.inference.sampler import GroupRequest, Sampler
from tp.loop.group_stream import Label, Prompt
from tp.process.futures import then
from tp.rewards.scorer import Score
from tp.rl.config import RewardShapingConfig, RLConfig
from tp.rl.reward_models import RewardModels
from tp.rollout.episode import Episode
from tp.rollout.runner import EpisodeRequest
from tp.rollout.tasks import RunningTask, Tasks
from tp.runs.job import Job
from tp.runs.log import say


@dataclass(frozen=True)
class ScoredGroup:
    prompt: Prompt
    task: RunningTask
    episodes: list[Episode]
    scores: list[Score]
    rewards: dict[int, float]
    """The scores' totals after shaping, by episode. One that is left out, since something failed, has none."""

    @property
    def all_equal(self) -> bool:
        return len(set(self.rewards.values())) <= 1


@dataclass(frozen=True)
class Rollouts:
    job: Job[RLConfig]
    sampler: Sampler
    tasks: Tasks
    reward_models: RewardModels

    def plan(self) -> StreamPlan:
        config = self.job.config._loop()
        size = config.num_prompts_per_step
        replacements = size * (config.dynamic_sampling_max_gen_batches - 1) if config.use_dynamic_sampling else 0
        return StreamPlan(
            work=self.tasks.work(self.sampler),
            size=size,
            in_flight=config.groups_in_flight,
            max_age=config.max_age,
            replacements=replacements,
            overlaps=config.async_grpo.enabled and self.sampler.overlaps,
        )

    def entries(self, label: Label) -> list[EpisodeRequest]:
        return self._entries(label, validation=False)

    def scoring(self) -> Scoring:
        config = self.job.config._loop()
        share = math.ceil(config.num_prompts_per_step / world.size()) * config.num_generations_per_prompt
        return Scoring(partial(self._score, validation=False, batch=share), lambda group: not group.all_equal)

    def validate(self, prompts: Sequence[Prompt], step: int) -> list[ScoredGroup]:
        size = self.job.config._loop().val_num_generations_per_prompt
        labels = [Label(prompt, step) for prompt in prompts]
        requests = [
            GroupRequest(label.prompt.number, self._entries(label, validation=True), len(label.prompt.tokens), label)
            for label in labels
        ]
        scoring = Scoring(partial(self._score, validation=True, batch=len(prompts) * size))
        return self.sampler.submit(self.tasks.work(self.sampler), requests, validation=True, scoring=scoring).result()

    def with_reward_models(self, groups: list[ScoredGroup]) -> list[ScoredGroup]:
        """They run on the trainer's devices, so they score once the rollout is over. Every rank calls it."""
        scores = self.reward_models.add(
            [(group.prompt.example, group.task, group.episodes, group.scores) for group in groups]
        )
        return [self._group(group.prompt, group.episodes, own) for group, own in zip(groups, scores, strict=True)]

    def _task(self, prompt: Prompt, validation: bool) -> Task:
        return task_of(prompt.example, self.job.config._loop().seed, validation, prompt.number)

    def _entries(self, label: Label, validation: bool) -> list[EpisodeRequest]:
        config, prompt = self.job.config._loop(), label.prompt
        size = config.val_num_generations_per_prompt if validation else config.num_generations_per_prompt
        seeds = [draw(config.seed, label.batch, validation, prompt.number, i) for i in range(size)]
        task = self._task(prompt, validation)
        tokenizer = self.sampler.limits.tokenizer
        return self.tasks.of(prompt.example).requests(prompt.example, prompt.tokens, task, seeds, tokenizer)

    def _score(self, label: Label, episodes: list[Episode], validation: bool, batch: int) -> Future[ScoredGroup]:
        scores = self.tasks.of(label.prompt.example).score(self._task(label.prompt, validation), episodes, batch)
        return then(scores, partial(self._group, label.prompt, episodes))

    def _group(self, prompt: Prompt, episodes: list[Episode], scores: list[Score]) -> ScoredGroup:
        shaping = self.job.config._loop().reward_shaping
        rewards = {
            i: score.total + min(overlong_penalty(turn.tokens, turn.room, shaping) for turn in episode.turns)
            for i, (episode, score) in enumerate(zip(episodes, scores, strict=True))
            if not score.left_out
        }
        if self.job.rehearsal:  # a random model earns the same each time, so dynamic sampling would keep nothing
            rewards = {i: reward + i / 1000 for i, reward in rewards.items()}
        return ScoredGroup(prompt, self.tasks.of(prompt.example), episodes, scores, rewards)


def overlong_penalty(length: int, limit: int, config: RewardShapingConfig) -> float:
    if not config.enabled:
        return 0.0
    free = (config.max_response_length or limit) - config.overlong_buffer_length
    return min(0.0, -(length - free) / config.overlong_buffer_length * config.overlong_buffer_penalty)


def worth_training(step: int, groups: Sequence[ScoredGroup], most: int, key: str) -> list[ScoredGroup]:
    """Dynamic sampling keeps the groups whose rewards differ. Where no rank has one, the step takes the first few.

    ``key`` is that of the method's section.
    """
    ours = [(group.prompt.number, group.all_equal) for group in groups]
    everyones = sorted(pair for theirs in world.gather(ours) for pair in theirs)
    useful = [number for number, all_equal in everyones if not all_equal]
    if len(useful) < min(most, len(everyones)) and world.rank() == 0:
        found = f"only {len(useful)} of {len(everyones)} groups have rewards that differ, where a step takes {most}"
        say(f"warning: step {step}: {found}; check the reward, or raise {key}.dynamic_sampling_max_gen_batches")
    kept = set(useful or [number for number, _ in everyones[:most]])
    return [group for group in groups if group.prompt.number in kept]

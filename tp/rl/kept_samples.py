"""Which responses of a rollout are kept, and what is kept of each."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import numpy as np

from tp.config.schema import Context
from tp.data.tokens import ChatTokenizer
from tp.device import world
from tp.rl.config import RLConfig
from tp.rl.rollouts import ScoredGroup
from tp.rl.trajectory import Group
from tp.rollout.conversation import Trace
from tp.runs.job import Job
from tp.runs.sample_search import prompt_id

_Place = tuple[int, int]
"""A prompt's number, and an episode's place in that prompt's group."""


@dataclass(frozen=True)
class Candidate:
    task: str
    group: int
    episode: int
    reward: float | None

    @property
    def place(self) -> _Place:
        return self.group, self.episode


class KeptSamples:
    """The first rank holds them until `write`. Every rank makes the same calls."""

    def __init__(
        self, job: Job[RLConfig], tokenizer: ChatTokenizer, step: int, groups: Sequence[ScoredGroup], split: str
    ) -> None:
        self._job = job
        self._tokenizer = tokenizer
        self._step = step
        self._split = split
        self._loop = job.config._loop()
        ours = [candidate for group in groups for candidate in _candidates(group)]
        everyones = [candidate for theirs in world.gather(ours) for candidate in theirs]
        whole_groups = self._loop.groups_to_log if split == "train" else 0
        self._chosen = choose(everyones, self._loop.samples_to_log, whole_groups)
        samples = {
            (group.prompt.number, i): self._sample(group, i)
            for group in groups
            for i in range(len(group.episodes))
            if (group.prompt.number, i) in self._chosen
        }
        self._samples = {place: sample for theirs in world.to_first(samples) for place, sample in theirs.items()}

    def add_advantages(self, groups: Iterable[Group]) -> None:
        """Those that the method has set. Where each token has its own, it is their mean."""
        ours = {
            (one._group, one._number % self._loop.num_generations_per_prompt): float(np.mean(one.extras["advantage"]))
            for group in groups
            for one in group.trajectories
            if np.size(one.extras.get("advantage", ()))
        }
        for theirs in world.to_first(ours):
            for place in theirs.keys() & self._samples.keys():
                self._samples[place]["advantage"] = theirs[place]

    def write(self) -> None:
        """It waits for no other rank, so a step that has failed can still do it."""
        places = sorted(self._samples, key=lambda place: (self._samples[place].get("task", ""), place))
        log = self._job._log_compressed_samples if self._loop.samples_to_log == "all" else self._job.log_samples
        log(self._step, [self._samples[place] for place in places])

    def _sample(self, group: ScoredGroup, i: int) -> dict[str, Any]:
        episode, score, example = group.episodes[i], group.scores[i], group.prompt.example
        texts = episode.transcript()
        if not group.task.environment:
            texts = {"prompt": self._tokenizer.decode(group.prompt.tokens), "completion": episode.turns[0].text}
        sample: dict[str, Any] = {"split": self._split}
        sample |= {"task": example._task} if example._task else {}
        sample |= {"row": _row(example.origin, self._job.context)} if example.origin else {}
        sample |= {"prompt_id": prompt_id(example.prompt or texts["prompt"])}
        sample |= {"group": group.prompt.number, "group_size": len(group.episodes)}
        sample |= texts | {"answer": example.answer, "reward": _reward(group, i), "error": score.error}
        if sample["reward"] is not None:
            sample |= {f"reward/{name}": part for name, part in _parts(group, i).items()}
            sample["correct"] = group.task.is_correct(episode, score)
        sample |= {"length": episode.tokens, "truncated": episode.truncated}
        if self._split == "train":
            versions = (version for trace in episode.traces[0] for version in trace.versions)
            sample["age"] = self._step - 1 - int(min(versions, default=self._step - 1))
        if extreme := self._chosen[group.prompt.number, i]:
            sample["extreme"] = extreme
        if self._job.rehearsal:
            sample["sequences"] = [_stretches(trace, self._tokenizer) for trace in episode.traces[0]]
        return sample


def choose(candidates: Sequence[Candidate], most: int | Literal["all"], whole_groups: int) -> dict[_Place, str]:
    """The places to keep, each with ``best``, ``worst`` or nothing. Every task has its own share."""
    if not most:
        return {}
    chosen: dict[_Place, str] = {}
    in_order = sorted(candidates, key=lambda one: (one.task, one.place))
    for _, own in groupby(in_order, key=lambda one: one.task):
        chosen |= _choose_of_task(list(own), most, whole_groups)
    return chosen


def _choose_of_task(candidates: list[Candidate], most: int | Literal["all"], whole_groups: int) -> dict[_Place, str]:
    rewards = {one.place: one.reward for one in candidates if one.reward is not None}
    extents: dict[int, tuple[float, float]] = {}
    for (group, _), reward in rewards.items():
        low, high = extents.get(group, (reward, reward))
        extents[group] = min(low, reward), max(high, reward)
    # Of the groups with the best response, the one with the lowest beside it shows most.
    ranked = sorted(extents, key=lambda group: (-extents[group][1], extents[group][0]))
    extremes: dict[_Place, str] = {}
    if len(set(rewards.values())) > 1:
        best = max((place for place in rewards if place[0] == ranked[0]), key=rewards.__getitem__)
        extremes = {best: "best", min(rewards, key=rewards.__getitem__): "worst"}
    covered = {group for group, _ in extremes}
    by_prompts_first = sorted(candidates, key=lambda one: (one.episode + (one.group in covered), one.group))
    places = list(dict.fromkeys([*extremes, *(one.place for one in by_prompts_first)]))
    kept = places if most == "all" else places[:most]
    kept += [one.place for one in candidates if one.group in ranked[:whole_groups]]
    return {place: extremes.get(place, "") for place in kept}


def _candidates(group: ScoredGroup) -> list[Candidate]:
    task = group.prompt.example._task
    return [Candidate(task, group.prompt.number, i, _reward(group, i)) for i in range(len(group.episodes))]


def _reward(group: ScoredGroup, i: int) -> float | None:
    return group.rewards.get(i) if group.task.is_scored else None


def _parts(group: ScoredGroup, i: int) -> dict[str, float]:
    score = group.scores[i]
    parts = dict(score.parts)
    if group.task.environment:
        parts["environment"] = group.episodes[i].rewards[0]
    if penalty := group.rewards[i] - score.total:
        parts["overlong_penalty"] = penalty
    return parts


def _row(origin: str, context: Context) -> str:
    """As the user knows the file: from the experiment's folder or the lab's root, and not from the snapshot."""
    for folder in (context.folder, context.lab, *context.elsewhere):
        if origin.startswith(f"{folder}/"):
            return origin.removeprefix(f"{folder}/")
    return origin


def _stretches(trace: Trace, tokenizer: ChatTokenizer) -> list[tuple[str, bool]]:
    """Its text, in parts that are trained or not."""
    runs = groupby(zip(trace.sampled, trace.ids, strict=True), key=lambda pair: pair[0])
    return [(tokenizer.decode([token for _, token in run], keep_end=True), bool(trained)) for trained, run in runs]

"""Turns scored episodes into the groups that a method gets."""

from collections.abc import Mapping, Sequence

import numpy as np

from tp.device import world
from tp.rl.config import RLConfig
from tp.rl.rollouts import ScoredGroup
from tp.rl.trajectory import Group, Trajectory
from tp.runs.job import Job


def as_groups(
    job: Job[RLConfig],
    scored: Sequence[ScoredGroup],
    step: int,
    prompt_weights: Mapping[int, float],
) -> tuple[list[Group], int]:
    """This rank's groups, and the number of all ranks' episodes. Every rank calls it."""
    loop = job.config._loop()
    size = loop.num_generations_per_prompt
    numbers = sorted(number for theirs in world.gather([one.prompt.number for one in scored]) for number in theirs)
    places = {number: place for place, number in enumerate(numbers)}

    def weights(group: ScoredGroup) -> dict[str, float]:
        own = {name: entry.weight for name, entry in group.task.rewards.items()}
        own |= {"environment": 1.0} if group.task.environment else {}
        return own | {"overlong_penalty": 1.0} if loop.reward_shaping.enabled else own

    def trajectory(group: ScoredGroup, i: int) -> Trajectory:
        episode, score, number = group.episodes[i], group.scores[i], group.prompt.number
        traces = episode.traces[0]
        parts = {"environment": episode.rewards[0], "overlong_penalty": group.rewards[i] - score.total} | score.parts
        bonus = i % 2 if job.rehearsal else 0  # a random model is never right, and a method may train only on that
        return Trajectory(
            text=episode.turns[-1].text,
            reward=group.rewards[i] + bonus,
            parts={name: parts.get(name, 0.0) + bonus for name in weights(group)},
            truncated=episode.truncated,
            trained=not (loop.overlong_filtering and episode.truncated),
            extras={
                "sampled": np.concatenate([trace.logprobs for trace in traces], dtype=np.float32),
                "age": step - 1 - np.concatenate([trace.versions for trace in traces]),
            },
            _traces=traces,
            _group=number,
            _number=places[number] * size + i,
            _weight=prompt_weights.get(number, 1.0),
        )

    groups = [
        Group(
            example=group.prompt.example,
            prompt_tokens=group.prompt.tokens,
            trajectories=[trajectory(group, i) for i in group.rewards],
            weights=weights(group),
            task=group.prompt.example._task,
        )
        for group in scored
        if group.rewards
    ]
    return groups, len(numbers) * size

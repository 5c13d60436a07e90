"""GRPO: sample a group of episodes for each prompt, and move towards those that beat their group."""

from collections.abc import Callable, Sequence
from functools import partial

import tp
from tp.methods.grpo.advantages import Estimator, checked, gdpo, grpo
from tp.methods.grpo.config import GRPOConfig, TeacherConfig


def run(job: tp.Job[GRPOConfig]) -> None:
    settings = job.config.grpo
    chosen = settings.adv_estimator
    estimator: Estimator
    if chosen.name in chosen.built_in:
        estimator = partial(gdpo if chosen.name == "gdpo" else grpo, settings)
    else:
        estimator = partial(checked, chosen.name, chosen.load(job.context))
    tp.run_rl(job, partial(step, estimator))


def run_grpo(job: tp.Job[GRPOConfig], estimator: Callable[[list[float]], Sequence[float]]) -> None:
    """``estimator`` turns the rewards of one group into an advantage for each."""
    if job.config.grpo.adv_estimator.name != "grpo":
        raise tp.InputError("this method has an advantage estimator of its own; remove grpo.adv_estimator.name")

    def from_rewards(group: tp.Group) -> list[float]:
        return [float(one) for one in estimator([trajectory.reward for trajectory in group.trajectories])]

    tp.run_rl(job, partial(step, from_rewards))


def step(estimator: Estimator, training: tp.RLTraining[GRPOConfig], groups: list[tp.Group]) -> dict[str, float]:
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    advantages = [advantage for group in groups for advantage in estimator(group)]
    if training.config.grpo.adv_estimator.whitens:
        advantages = training.whiten(advantages)
    for trajectory, advantage in zip(trajectories, advantages, strict=True):
        trajectory.extras["advantage"] = advantage
    teacher = training.config.teacher
    if not isinstance(teacher, TeacherConfig):
        return training.update_policy(trajectories)

    for trajectory, logprobs in zip(trajectories, training.logprobs(trajectories, "teacher"), strict=True):
        trajectory.extras["teacher"] = logprobs
    gap, _ = training.moments([one.extras["sampled"] - one.extras["teacher"] for one in trajectories])
    metrics = training.update_policy(
        trajectories,
        advantage=lambda batch: batch["advantage"] + teacher.advantage_weight * (batch["teacher"] - batch["old"]),
    )
    return metrics | {"teacher_kl": gap}

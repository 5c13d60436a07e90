"""On-policy distillation: the student samples, and moves towards what a frozen teacher would have written there."""

from functools import partial

from torch import Tensor

import tp
from tp.methods.distillation.config import DistillationConfig

Training = tp.RLTraining[DistillationConfig]


def run(job: tp.Job[DistillationConfig]) -> None:
    tp.run_rl(job, step, validate)


def step(training: Training, groups: list[tp.Group]) -> dict[str, float]:
    trajectories = [trajectory for group in groups for trajectory in group.trajectories if trajectory.trained]
    loss = add_teacher(training, trajectories)
    if training.config.distillation.topk_logits_k:
        return training.update(trajectories, loss)
    gap, _ = training.moments([one.extras["sampled"] - one.extras["teacher"] for one in trajectories])
    metrics = training.update_policy(trajectories, advantage=lambda batch: batch["teacher"] - batch["old"])
    return metrics | {"teacher_kl": gap}


def validate(training: Training, groups: list[tp.Group]) -> dict[str, float]:
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    return training.evaluate(trajectories, add_teacher(training, trajectories))


def add_teacher(training: Training, trajectories: list[tp.Trajectory]) -> tp.Loss:
    """Gives each trajectory the teacher's log-probs. Returns the distance from those."""
    k = training.config.distillation.topk_logits_k
    if k is None:
        for trajectory, logprobs in zip(trajectories, training.logprobs(trajectories, "teacher"), strict=True):
            trajectory.extras["teacher"] = logprobs
        return tp.Loss(sampled_token_kl)
    for trajectory, (ids, logprobs) in zip(trajectories, training.top_k(trajectories, k, "teacher"), strict=True):
        trajectory.candidates = ids
        trajectory.extras["teacher"] = logprobs
    return tp.Loss(partial(top_k_kl, training.config.loss_fn.forward_share))


def top_k_kl(forward_share: float, batch: tp.Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """Both distributions are over the teacher's likeliest ids alone."""
    assert batch.candidate_logprobs is not None
    teacher = batch["teacher"].log_softmax(1)
    student = batch.candidate_logprobs.log_softmax(1)
    forward = (teacher.exp() * (teacher - student)).sum(1)
    reverse = (student.exp() * (student - teacher)).sum(1)
    metrics = {"forward_kl": forward, "reverse_kl": reverse, "top_k_mass": batch.candidate_logprobs.exp().sum(1)}
    return forward_share * forward + (1 - forward_share) * reverse, metrics


def sampled_token_kl(batch: tp.Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The estimator k2, which is never negative. So it also ranks checkpoints on greedy responses."""
    return (batch.logprobs - batch["teacher"]) ** 2 / 2, {}

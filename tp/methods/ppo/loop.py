"""PPO: a critic estimates the reward to come at each token, and the policy moves towards tokens that beat that."""

from functools import partial

import numpy as np
import torch

import tp
from tp.methods.ppo.config import PPOConfig
from tp.methods.ppo.loss import gae, value_loss

Training = tp.RLTraining[PPOConfig]


def run(job: tp.Job[PPOConfig]) -> None:
    tp.run_rl(job, step)


def step(training: Training, groups: list[tp.Group]) -> dict[str, float]:
    config, ppo = training.config, training.config.ppo
    trajectories = [trajectory for group in groups for trajectory in group.trajectories if trajectory.trained]
    metrics = {}
    loss_fn = config.loss_fn
    if loss_fn.use_kl_in_reward and loss_fn.reference_policy_kl_penalty:
        metrics["kl"] = add_kl(training, trajectories)
        loss_fn = loss_fn.model_copy(update={"reference_policy_kl_penalty": 0.0})
    metrics |= add_advantages(training, trajectories)

    # Neither model's update reads the other, so each takes all its epochs at once. The policy goes first, since its
    # update checks the sampler.
    if training.step > ppo.policy_training_start_step:
        metrics |= training.update_policy(trajectories, epochs=ppo.ppo_epochs, loss_fn=loss_fn)
    loss = tp.Loss(partial(value_loss, config.value_loss_fn))
    critic = training.update(trajectories, loss, model="critic", epochs=ppo.critic_ppo_epochs or ppo.ppo_epochs)
    return metrics | {f"critic/{name}": value for name, value in critic.items()}


def add_kl(training: Training, trajectories: list[tp.Trajectory]) -> float:
    """Returns its mean."""
    old = training.logprobs(trajectories)
    reference = training.logprobs(trajectories, "reference")
    for trajectory, ours, theirs in zip(trajectories, old, reference, strict=True):
        kl = training.config.loss_fn.kl(torch.from_numpy(ours), torch.from_numpy(theirs))
        trajectory.extras |= {"old": ours, "reference": theirs, "kl": kl.numpy()}
    return training.moments([trajectory.extras["kl"] for trajectory in trajectories])[0]


def add_advantages(training: Training, trajectories: list[tp.Trajectory]) -> dict[str, float]:
    """Returns how good the critic was, before it has seen these trajectories."""
    config = training.config
    advantages = []
    for trajectory, values in zip(trajectories, training.values(trajectories, "critic"), strict=True):
        rewards = np.zeros(trajectory.length)
        rewards[-1] = trajectory.reward
        rewards -= config.loss_fn.reference_policy_kl_penalty * trajectory.extras.get("kl", 0.0)
        advantages.append(gae(rewards, values, config.ppo.adv_estimator))
        trajectory.extras |= {"value": values, "return": advantages[-1] + values}

    mean_advantage, unexplained = training.moments(advantages)  # each is the return less the value
    mean_return, variance = training.moments([trajectory.extras["return"] for trajectory in trajectories])
    if config.ppo.adv_estimator.normalize_advantages:
        advantages = training.whiten(advantages)
    for trajectory, advantage in zip(trajectories, advantages, strict=True):
        trajectory.extras["advantage"] = advantage
    metrics = {"critic/value": mean_return - mean_advantage, "critic/return": mean_return}
    return metrics | {"critic/explained_variance": 1 - unexplained / variance} if variance else metrics

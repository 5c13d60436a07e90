"""From a group's rewards to its advantages."""

from collections.abc import Callable, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

import tp
from tp.methods.grpo.config import GRPOLoopConfig

Estimator = Callable[[tp.Group], Sequence[Any]]
"""Gives each trajectory one number, or a number for each of its tokens."""


def advantages(rewards: Sequence[float], config: GRPOLoopConfig) -> list[float]:
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)
    # A reward's distance from the mean of the others is n / (n - 1) times that from the mean of all.
    scale = len(rewards) / (len(rewards) - 1) if config.use_leave_one_out_baseline else 1
    if config.normalize_rewards:
        scale /= stdev(rewards) + 1e-6  # of the whole group: without the sample itself it can be 0
    mean = fmean(rewards)
    return [(reward - mean) * scale for reward in rewards]


def grpo(config: GRPOLoopConfig, group: tp.Group) -> list[float]:
    return advantages([trajectory.reward for trajectory in group.trajectories], config)


def gdpo(config: GRPOLoopConfig, group: tp.Group) -> list[float]:
    """Each reward has advantages of its own, so one that varies widely does not drown the others."""
    total = np.zeros(len(group.trajectories))
    for name, weight in group.weights.items():
        total += weight * np.array(advantages([trajectory.parts[name] for trajectory in group.trajectories], config))
    return list(total)


def checked(name: str, estimator: Estimator, group: tp.Group) -> list[Any]:
    """Calls a user's estimator."""
    form = "return one number for each trajectory, or for each a list with a number for each of its tokens"
    result = estimator(group)
    try:
        estimates = [np.asarray(one, np.float64) for one in result]
    except (TypeError, ValueError):
        raise tp.InputError(f"{name} returned {result!r:.60} for {group.example.origin}; {form}") from None
    if len(estimates) != len(group.trajectories):
        raise tp.InputError(
            f"{name} returned {len(estimates)} values for {len(group.trajectories)} trajectories; {form}"
        )
    for estimate, trajectory in zip(estimates, group.trajectories, strict=True):
        if estimate.shape not in ((), (trajectory.length,)):
            raise tp.InputError(f"{name} returned {list(estimate.shape)} values for {trajectory.length} tokens; {form}")
        if not np.isfinite(estimate).all():
            rewards = [one.reward for one in group.trajectories]
            raise tp.InputError(f"{name} returned NaN or infinity for the rewards {rewards}; look for a division by 0")
    return estimates

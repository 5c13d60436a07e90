"""PPO's arithmetic: advantages from rewards and values, and the critic's loss."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import tp
from tp.methods.ppo.config import GAEConfig, ValueLossConfig


def gae(rewards: NDArray[Any], values: NDArray[Any], config: GAEConfig) -> NDArray[np.float64]:
    """Both have a number for each trained token. So the last token of a turn is followed by the first of the next."""
    following = np.append(values[1:].astype(np.float64), 0.0)
    deltas = rewards + config.gae_gamma * following - values
    decay = config.gae_gamma * config.gae_lambda
    backwards = accumulate(deltas[::-1].tolist(), lambda later, delta: delta + decay * later)
    return np.fromiter(backwards, np.float64)[::-1]


def value_loss(config: ValueLossConfig, batch: tp.ValueBatch) -> tuple[Tensor, dict[str, Tensor]]:
    """Reads the extras ``return``, and ``value``, which is from before the step."""
    returns = batch["return"]
    errors = (batch.values - returns) ** 2
    if config.cliprange is None:
        return config.scale * errors / 2, {}
    old = batch["value"]
    clipped = batch.values.clamp(old - config.cliprange, old + config.cliprange)
    clipped_errors = (clipped - returns) ** 2
    return config.scale * torch.maximum(errors, clipped_errors) / 2, {"clip_fraction": clipped_errors > errors}

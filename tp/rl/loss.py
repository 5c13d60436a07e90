"""The policy's loss: from log-probs and advantages to a loss for each token."""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from tp.errors import InputError
from tp.extend.loading import describe
from tp.rl.loss_config import PolicyLossConfig
from tp.trainer.batch import Batch, UnknownStatistic

_T = TypeVar("_T")
_LOGGED = ("loss", "grad_norm", "lr", "entropy", "kl", "logprob_gap", "sampler_kl", "is_oob_ratio", "teacher_kl")
Losses = tuple[Tensor, dict[str, Tensor]]
LossFunction = Callable[[Batch], Losses]


def policy_loss(config: PolicyLossConfig, batch: Batch, function: LossFunction | None = None) -> Losses:
    """``config`` has the correction resolved. ``function`` takes the place of `surrogate`."""
    batch = with_old(batch)
    losses, metrics = function(batch) if function else surrogate(config, batch)
    if config.use_importance_sampling_correction is True:
        weights, metrics["is_oob_ratio"] = importance_weights(config, batch, batch["old"] - batch["sampled"])
        losses = losses * weights
    if config.reference_policy_kl_penalty:
        metrics["kl"] = config.kl(batch.logprobs, batch["reference"])
        losses = losses + config.reference_policy_kl_penalty * metrics["kl"]
    if config.entropy_coef:
        losses = losses - config.entropy_coef * batch.entropy
    return losses if config.per_token else batch.mean(losses), metrics


def surrogate(config: PolicyLossConfig, batch: Batch) -> Losses:
    advantage = batch["advantage"]
    change = batch.logprobs - batch["old"]
    ratio = (batch.spread(batch.mean(change)) if config.sequence_level_importance_ratios else change).exp()
    if config.use_sapo:
        tau = torch.where(advantage > 0, config.sapo_tau_pos, config.sapo_tau_neg)
        return -advantage * 4 / tau * torch.sigmoid(tau * (ratio - 1)), {}
    clipped = ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)
    if config.use_cispo:
        losses = -advantage * clipped.detach() * batch.logprobs
    else:
        losses = torch.maximum(-advantage * ratio, -advantage * clipped)
    if config.ratio_clip_c is not None:
        losses = torch.where(advantage < 0, torch.minimum(losses, -advantage * config.ratio_clip_c), losses)
    return losses, {"clip_fraction": clipped != ratio}


def importance_weights(config: PolicyLossConfig, batch: Batch, gap: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's weight, and whether it was out of bounds. ``gap`` is the trainer's log-prob less the sampler's."""
    weights = (batch.spread(batch.sum(gap)) if config.one_weight_a_sequence else gap).exp()
    kind = config.truncated_importance_sampling_type
    if kind is None:
        return weights, torch.zeros_like(weights, dtype=torch.bool)
    low = config.truncated_importance_sampling_ratio_min or 0.0
    high = config.truncated_importance_sampling_ratio or torch.inf
    judged = batch.spread(batch.mean(gap)).exp() if kind == "seq-mask-tis" else weights
    outside = (judged < low) | (judged > high)
    bounded = weights.clamp(low, high) if kind == "tis" else weights.masked_fill(outside, 0)
    return bounded, outside


def with_old(batch: Batch) -> Batch:
    """An on-policy update has no pass for the old log-probs, since they are the same numbers."""
    if "old" in batch:
        return with_computed(batch, "old", batch["old"])  # so that it is put together only once
    return with_computed(batch, "old", batch.logprobs)


def with_computed(batch: Batch, name: str, values: Tensor) -> Batch:
    return replace(batch, _computed={**batch._computed, name: values.detach()})


def sampler_metrics(batch: Batch) -> dict[str, Tensor]:
    gap = batch["old"] - batch["sampled"]
    return {"logprob_gap": gap.abs(), "sampler_kl": gap.expm1() - gap, "entropy": batch.entropy}


def checked(name: str, function: Callable[[Batch], Any], batch: Batch) -> Losses:
    """Calls a user's loss. A mean, say, would be divided by the step's tokens again."""
    try:
        result = function(batch)
    except (UnknownStatistic, torch.OutOfMemoryError):
        raise
    except Exception as error:
        own = error.__traceback__ and error.__traceback__.tb_next
        raise RuntimeError(f"{name} failed: {describe(error.with_traceback(own or error.__traceback__))}") from error
    form = "return a loss for each token, and a dict of metrics"
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise InputError(f"{name} returned a {type(result).__name__}; {form}")
    losses, metrics = result
    if not isinstance(losses, Tensor) or losses.shape != batch.logprobs.shape:
        found = f"a tensor of shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise InputError(f"{name} returned {found} for {len(batch.logprobs)} tokens; {form}. tp takes the mean")
    if batch.logprobs.requires_grad and not losses.requires_grad:
        raise InputError(f"the loss of {name} has no gradient; compute it from batch.logprobs or batch.entropy")
    return losses, apart({key: torch.as_tensor(value) for key, value in metrics.items()}, _LOGGED)


def apart(metrics: Mapping[str, _T], taken: Container[str]) -> dict[str, _T]:
    """A user's metric does not hide one of tp's."""
    return {f"own/{name}" if name in taken else name: value for name, value in metrics.items()}

"""GRPO's arithmetic: from rewards to advantages, and from log-probs to losses."""

from collections.abc import Sequence
from statistics import fmean, stdev

import torch
from torch import Tensor

from tp.methods.grpo.config import GRPOLoopConfig, LossConfig, RewardShapingConfig
from tp.trainer.batch import Batch


def advantages(rewards: Sequence[float], config: GRPOLoopConfig) -> list[float]:
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)
    # A reward's distance from the mean of the others is n / (n - 1) times that from the mean of all.
    scale = len(rewards) / (len(rewards) - 1) if config.use_leave_one_out_baseline else 1
    if config.normalize_rewards:
        scale /= stdev(rewards) + 1e-6  # of the whole group: without the sample itself it can be 0
    mean = fmean(rewards)
    return [(reward - mean) * scale for reward in rewards]


def overlong_penalty(length: int, limit: int, config: RewardShapingConfig) -> float:
    if not config.enabled:
        return 0.0
    free = (config.max_response_length or limit) - config.overlong_buffer_length
    return min(0.0, -(length - free) / config.overlong_buffer_length * config.overlong_buffer_penalty)


def policy_loss(config: LossConfig, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """Reads the extras ``advantage``, ``sampled``, and where they exist ``old`` and ``reference``."""
    logprobs = batch.logprobs
    advantage = batch["advantage"]
    old = batch["old"] if "old" in batch else logprobs.detach()  # on-policy, they are the same numbers
    change = logprobs - old
    ratio = (batch.spread(batch.mean(change)) if config.sequence_level_importance_ratios else change).exp()
    clipped = ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)
    if config.use_cispo:
        losses = -advantage * clipped.detach() * logprobs
    else:
        losses = torch.maximum(-advantage * ratio, -advantage * clipped)
    if config.ratio_clip_c is not None:
        losses = torch.where(advantage < 0, torch.minimum(losses, -advantage * config.ratio_clip_c), losses)
    gap = old - batch["sampled"]
    metrics = {"logprob_gap": gap.abs(), "entropy": batch.entropy, "clip_fraction": clipped != ratio}
    metrics["sampler_kl"] = gap.expm1() - gap
    if config.use_importance_sampling_correction is True:  # `GRPOConfig.loss` resolves auto
        weights, metrics["is_oob_ratio"] = importance_weights(config, batch, gap)
        losses = losses * weights
    if config.reference_policy_kl_penalty:
        metrics["kl"] = kl_estimate(config, logprobs, batch["reference"])
        losses = losses + config.reference_policy_kl_penalty * metrics["kl"]
    return losses if config.token_level_loss else batch.mean(losses), metrics


def importance_weights(config: LossConfig, batch: Batch, gap: Tensor) -> tuple[Tensor, Tensor]:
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


def kl_estimate(config: LossConfig, logprobs: Tensor, reference: Tensor) -> Tensor:
    """Of KL(policy ‖ reference), from each sampled token."""
    # In float64, because k3's gradient is the small difference of two terms as large as exp(d).
    unclamped = (reference - logprobs).double()
    d = unclamped.clamp(-20, 20)
    estimate = {"k1": -d, "k2": d**2 / 2, "k3": d.exp() - 1 - d}[config.reference_policy_kl_type]
    if config.kl_score_gradient:
        # The tokens are drawn from the policy, so the expectation depends on it through their probability too. This
        # factor is 1, and has that gradient. A clamped token has none, or k3's would be exp(20).
        estimate = estimate * (d.detach() - d).exp()
    return estimate.float()

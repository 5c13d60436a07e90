"""The learning rate at each step."""

import math

from tp.trainer.config import PolicyConfig


def learning_rate(policy: PolicyConfig, step: int, total: int) -> float:
    """Steps count from 1. The warm-up's last step has the peak, and the step after the decay would have the floor."""
    schedule, peak = policy.megatron_cfg.scheduler, policy.optimizer.kwargs.lr
    warm = schedule.lr_warmup_iters
    if step <= warm:
        return schedule.lr_warmup_init + (peak - schedule.lr_warmup_init) * step / warm
    done = min(1.0, (step - 1 - warm) / max(1, (schedule.lr_decay_iters or total) - warm))
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return schedule.min_lr + (peak - schedule.min_lr) * left[schedule.lr_decay_style]


def rate_change(policy: PolicyConfig, step: int, total_before: int | None, total: int) -> str | None:
    """What another number of steps does to a run that goes on after ``step``, where its rate decays over them all."""
    schedule = policy.megatron_cfg.scheduler
    if schedule.lr_decay_style == "constant" or schedule.lr_decay_iters or total_before in (None, total):
        return None
    assert total_before is not None
    last, following = learning_rate(policy, max(1, step), total_before), learning_rate(policy, step + 1, total)
    jump = f"it goes from {last:.3g} at step {step} to {following:.3g} at the next"
    fix = f"to keep the old curve, which ends at min_lr, set lr_decay_iters to {total_before}"
    return f"the learning rate now decays over {total} steps and not {total_before}, so {jump}; {fix}"

"""Says in the job's log that the importance sampling correction has bounded most of a step's tokens."""

from tp.rl.loss_config import PolicyLossConfig
from tp.runs.log import say

_MOST = 0.5


def log_weights_out_of_bounds(step: int, config: PolicyLossConfig, share: float) -> None:
    if share <= _MOST:
        return
    effect = "were clamped" if config.truncated_importance_sampling_type == "tis" else "taught nothing"
    fix = "Widen loss_fn.truncated_importance_sampling_ratio and its _min"
    if config.one_weight_a_sequence:
        fix += ", or set loss_fn.sequence_level_importance_weights to false"
    say(f"warning: in step {step}, {share:.0%} of the tokens had a weight out of bounds, and {effect}. {fix}")

"""GRPO's arithmetic, against the same written out with plain numbers."""

import math
from statistics import fmean, stdev

import pytest
import torch

from tp.methods.grpo.config import GRPOLoopConfig, LossConfig, RewardShapingConfig
from tp.methods.grpo.loss import advantages, overlong_penalty, policy_loss
from tp.trainer.batch import Batch, Sample

# For each sample its advantage, and for each token the log-probs: now, old, the sampler's, the reference's.
ROWS = [
    (1.5, [(-1.0, -1.5, -1.4, -0.9), (-2.0, -2.05, -3.5, -2.6), (-0.9, -0.3, -0.3, -30.0)]),
    (-0.7, [(-0.1, -1.9, -1.8, -0.4), (-3.0, -2.2, -2.0, -2.0)]),
]


def written_out(config):
    """Each sample's losses, and their slopes in each token's own log-prob where no ratio is shared."""
    samples = []
    for advantage, tokens in ROWS:
        losses = []
        for now, old, sampled, reference in tokens:
            change = fmean(a - b for a, b, _, _ in tokens) if config.sequence_level_importance_ratios else now - old
            ratio = math.exp(change)
            clipped = min(max(ratio, 1 - config.ratio_clip_min), 1 + config.ratio_clip_max)
            loss = -advantage * clipped * now if config.use_cispo else max(-advantage * ratio, -advantage * clipped)
            if config.ratio_clip_c and advantage < 0:
                loss = min(loss, -advantage * config.ratio_clip_c)
            if config.use_importance_sampling_correction:
                loss *= min(math.exp(old - sampled), config.truncated_importance_sampling_ratio or math.inf)
            d = min(max(reference - now, -20), 20)
            kl = {"k1": -d, "k2": d * d / 2, "k3": math.exp(d) - 1 - d}[config.reference_policy_kl_type]
            losses.append(loss + config.reference_policy_kl_penalty * kl)
        samples.append(losses)
    return [loss for losses in samples for loss in losses] if config.token_level_loss else list(map(fmean, samples))


def batch(names=("old", "sampled", "reference")):
    columns = {"old": 1, "sampled": 2, "reference": 3}
    samples = [
        Sample(
            [0] * (1 + len(tokens)),
            [False] + [True] * len(tokens),
            {"advantage": advantage} | {name: [token[columns[name]] for token in tokens] for name in names},
        )
        for advantage, tokens in ROWS
    ]
    now = torch.tensor([token[0] for _, tokens in ROWS for token in tokens], requires_grad=True)
    return Batch(now, torch.zeros(5), torch.tensor([3, 2]), samples)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"ratio_clip_min": 0.1, "ratio_clip_max": 0.28, "ratio_clip_c": 3},
        {"token_level_loss": False},
        {"token_level_loss": False, "sequence_level_importance_ratios": True},
        {"use_cispo": True},
        {"use_importance_sampling_correction": True},
        {"use_importance_sampling_correction": True, "truncated_importance_sampling_ratio": None},
        *({"reference_policy_kl_penalty": 0.3, "reference_policy_kl_type": kind} for kind in ("k1", "k2", "k3")),
    ],
    ids=str,
)
def test_the_loss(settings):
    config = LossConfig(**settings)
    assert policy_loss(config, batch())[0].tolist() == pytest.approx(written_out(config), rel=1e-5)


def test_on_policy_the_ratio_is_one_and_the_gradient_is_reinforces():
    losses, metrics = policy_loss(LossConfig(), given := batch(["sampled"]))
    losses.sum().backward()
    assert given.logprobs.grad.tolist() == pytest.approx([-1.5] * 3 + [0.7] * 2)
    assert not metrics["clip_fraction"].any()


def test_cispo_keeps_the_gradient_of_clipped_tokens():
    policy_loss(LossConfig(use_cispo=True), given := batch())[0].sum().backward()
    assert given.logprobs.grad.tolist() == pytest.approx([-1.8, -1.5 * math.exp(0.05), -1.2, 0.84, 0.56])


def test_one_outlier_gives_advantages_of_ordinary_size():
    rewards = [0.35] * 7 + [0.7]
    expected = [(r - fmean(rewards[:i] + rewards[i + 1 :])) / (stdev(rewards) + 1e-6) for i, r in enumerate(rewards)]
    assert advantages(rewards, GRPOLoopConfig()) == pytest.approx(expected)
    assert max(expected) < 3


def test_equal_rewards_give_exactly_zero_and_the_plain_baseline_is_the_mean():
    assert advantages([0.1] * 3, GRPOLoopConfig()) == [0, 0, 0]
    assert advantages([0, 0, 3], GRPOLoopConfig(use_leave_one_out_baseline=False, normalize_rewards=False)) == [
        -1,
        -1,
        2,
    ]


def test_the_overlong_penalty_rises_through_the_buffer():
    config = RewardShapingConfig(enabled=True, overlong_buffer_length=20, overlong_buffer_penalty=2)
    assert [overlong_penalty(length, 100, config) for length in (10, 80, 90, 100)] == [0, 0, -1, -2]
    assert overlong_penalty(100, 100, RewardShapingConfig()) == 0

"""GRPO's arithmetic, against the same written out with plain numbers."""

import math
from statistics import fmean, stdev

import pytest
import torch

from tp.methods.grpo.advantages import advantages
from tp.methods.grpo.config import GRPOLoopConfig
from tp.rl.config import RewardShapingConfig
from tp.rl.loss import policy_loss
from tp.rl.loss_config import PolicyLossConfig as LossConfig
from tp.rl.rollouts import overlong_penalty
from tp.trainer.batch import Batch, Sample

# For each sample its advantage, and for each token the log-probs: now, old, the sampler's, the reference's.
ROWS = [
    (1.5, [(-1.0, -1.5, -1.4, -0.9), (-2.0, -2.05, -3.5, -2.6), (-0.9, -0.3, -0.3, -30.0)]),
    (-0.7, [(-0.1, -1.9, -1.8, -0.4), (-3.0, -2.2, -2.0, -2.0)]),
]


def weight(config, gap, sequence):
    low, high = (
        config.truncated_importance_sampling_ratio_min or 0,
        config.truncated_importance_sampling_ratio or math.inf,
    )
    whole = config.sequence_level_importance_ratios and config.sequence_level_importance_weights is not False
    rho = math.exp(sum(sequence) if whole else gap)
    return {
        None: rho,
        "tis": min(max(rho, low), high),
        "icepop": rho * (low <= rho <= high),
        "seq-mask-tis": rho * (low <= math.exp(fmean(sequence)) <= high),
    }[config.truncated_importance_sampling_type]


def corrected(kind="tis", low=None, high=2.0, **more):
    key = "truncated_importance_sampling"
    bounds = {f"{key}_type": kind, f"{key}_ratio_min": low, f"{key}_ratio": high}
    return {"use_importance_sampling_correction": True, **bounds, **more}


GSPO = {"token_level_loss": False, "sequence_level_importance_ratios": True}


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
            if config.use_sapo:
                tau = config.sapo_tau_pos if advantage > 0 else config.sapo_tau_neg
                loss = -advantage * 4 / tau / (1 + math.exp(-tau * (ratio - 1)))
            if config.ratio_clip_c and advantage < 0:
                loss = min(loss, -advantage * config.ratio_clip_c)
            if config.use_importance_sampling_correction is True:
                loss *= weight(config, old - sampled, [old - sampled for _, old, sampled, _ in tokens])
            d = min(max(reference - now, -20), 20)
            kl = {"k1": -d, "k2": d * d / 2, "k3": math.exp(d) - 1 - d}[config.reference_policy_kl_type]
            losses.append(loss + config.reference_policy_kl_penalty * kl)
        samples.append(losses)
    per_token = config.token_level_loss and not config.use_sapo
    return [loss for losses in samples for loss in losses] if per_token else list(map(fmean, samples))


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
        {"use_sapo": True},
        {"use_sapo": True, "sapo_tau_pos": 2, "sapo_tau_neg": 0.5},
        {"use_importance_sampling_correction": True},
        {"use_importance_sampling_correction": True, "truncated_importance_sampling_ratio": None},
        corrected(low=0.95),
        corrected(None, high=None),
        corrected("icepop", 0.85, 2),
        corrected("seq-mask-tis", 0.8, 1.2),
        corrected(high=5, **GSPO),
        corrected("icepop", 0.5, 2, **GSPO),
        corrected(high=5, sequence_level_importance_weights=False, **GSPO),
        corrected("icepop", 0.85, 2, reference_policy_kl_penalty=0.3),
        *({"reference_policy_kl_penalty": 0.3, "reference_policy_kl_type": kind} for kind in ("k1", "k2", "k3")),
    ],
    ids=str,
)
def test_the_loss(settings):
    config = LossConfig(**settings)
    assert policy_loss(config, batch())[0].tolist() == pytest.approx(written_out(config), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "outside"),
    [
        (corrected(), [0, 1, 0, 0, 0]),
        (corrected("icepop", 0.85, 2), [0, 1, 0, 0, 1]),
        (corrected("seq-mask-tis", 0.8, 1.2), [1, 1, 1, 0, 0]),
    ],
)
def test_the_tokens_out_of_bounds_are_counted(settings, outside):
    assert policy_loss(LossConfig(**settings), batch())[1]["is_oob_ratio"].tolist() == outside


def expected_kl_gradient(logits, reference, **settings):
    """Over the draw of one token, with no advantage."""
    logprobs = logits.log_softmax(0)
    extras = [
        {"advantage": 0.0, "sampled": [a], "reference": [b]}
        for a, b in zip(logprobs.tolist(), reference.tolist(), strict=True)
    ]
    samples = [Sample([0, 0], [False, True], own) for own in extras]
    given = Batch(logprobs, torch.zeros(len(logits)), torch.ones(len(logits), dtype=torch.long), samples)
    losses, _ = policy_loss(LossConfig(reference_policy_kl_penalty=1, **settings), given)
    return torch.autograd.grad((logprobs.detach().exp() * losses).sum(), logits)[0].tolist()


LOGITS = torch.tensor([0.3, -1.2, 2.0, 0.0, -15.0], requires_grad=True)
REFERENCE = torch.tensor([1.0, 0.5, -0.7, 0.1, 0.4]).log_softmax(0)


@pytest.mark.parametrize("kind", ["k1", "k3"])
def test_the_expected_gradient_is_that_of_the_exact_kl(kind):
    exact = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (LOGITS, REFERENCE)))
    expected = torch.autograd.grad(exact, LOGITS)[0].tolist()
    assert expected_kl_gradient(LOGITS, REFERENCE, reference_policy_kl_type=kind) == pytest.approx(expected, rel=1e-4)


def test_without_the_score_gradient_k1_has_none_and_k3_has_that_of_the_other_direction():
    k1, k3 = (
        expected_kl_gradient(LOGITS, REFERENCE, reference_policy_kl_type=kind, kl_score_gradient=False)
        for kind in ("k1", "k3")
    )
    assert k1 == pytest.approx([0] * 5, abs=1e-6)
    assert k3 == pytest.approx((LOGITS.softmax(0) - REFERENCE.exp()).tolist(), abs=1e-5)


def test_a_token_beyond_the_kls_clamp_has_no_gradient():
    logprobs = torch.tensor([-25.0, -19.5], requires_grad=True)
    LossConfig().kl(logprobs, torch.zeros(2)).sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([0, -19.5], rel=1e-5)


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

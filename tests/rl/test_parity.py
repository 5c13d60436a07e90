"""Each method's loss and gradient in a real run, against transformers on the same tokens."""

from statistics import fmean, stdev

import pytest
import torch

from tests.fixtures.models import VOCAB, load_model
from tests.support.episodes import write_environments
from tests.support.jobs import merged, run_method, write_rows
from tests.support.rl import (
    TEMPERATURE,
    before_tokens,
    distributions,
    entropy,
    first_step,
    gradient_error,
    load_classifier,
    noting_groups,
    rl_config,
    sampled,
    save_classifier,
    save_teacher,
)

pytestmark = pytest.mark.slow
TOLERANCE = 1e-4
TP = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 1}
PP = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 2}
each_layout = pytest.mark.parametrize("layout", [TP, PP], ids=["TP 2", "PP 2"])
# The second statistic depends on the first, and both span several micro-batches.
MASKED = """
import numpy as np

def loss(batch, share: float):
    kept = batch.entropy >= batch.statistic(batch.entropy, np.quantile, 1 - share)
    scale = batch.statistic(kept * batch.logprobs.abs(), np.mean)
    losses = batch.logprobs * (0.1 * batch["reference"] - batch["advantage"] * kept / scale)
    return losses, {"kept": kept, "entropy": 9, "reward": 9}
"""
BY_POSITION = """
def advantages(group):
    return [[one.parts["score"] / (place + 1) for place in range(one.length)] for one in group.trajectories]
"""


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Its embedding has more padding than the policy's."""
    return save_teacher(tmp_path_factory.mktemp("teacher"), vocab_size=VOCAB + 5)


def policy(layout):
    small = {"sequence_packing": {"train_mb_tokens": 64}, "logprob_chunk_size": 16}
    return {"max_grad_norm": None, "megatron_cfg": layout, **small}


@pytest.fixture
def one_step(ranks, tiny_model, tmp_path):
    def run(method, layout, loop=(), **changes):
        own = policy(layout) | {"generation": {"temperature": TEMPERATURE}}
        loop = {"max_num_steps": 1, "val_at_end": False} | dict(loop)
        config = rl_config(method, tmp_path, tiny_model, loop, policy=own, checkpointing={"enabled": True})
        count = layout["tensor_model_parallel_size"] * layout["pipeline_model_parallel_size"]
        return first_step(ranks(count, noting_groups, method, tmp_path / "run", merged(config, changes)))

    return run


def assert_same(tmp_path, model, loss, logged, prefix=""):
    assert logged == pytest.approx(loss.item(), rel=TOLERANCE, abs=1e-6)
    assert gradient_error(tmp_path / "run", model, loss, prefix) < TOLERANCE


def leave_one_out(rewards):
    if len(set(rewards)) == 1:
        return [0.0] * len(rewards)
    return [(one - fmean(rewards[:i] + rewards[i + 1 :])) / (stdev(rewards) + 1e-6) for i, one in enumerate(rewards)]


def trajectories(groups):
    return [one for group in groups for one in group.trajectories]


def grpo_advantages(groups):
    return [one for group in groups for one in leave_one_out([each.reward for each in group.trajectories])]


def ratio(logprobs):
    return (logprobs - logprobs.detach()).exp()


@each_layout
def test_the_entropy_bonus_and_a_teacher_in_grpo(one_step, layout, tiny_model, teacher, tmp_path):
    named = {"model_name": str(teacher), "advantage_weight": 0.3}
    metrics, groups = one_step("grpo", layout, loss_fn={"entropy_coef": 2.0}, teacher=named)
    model, frozen, losses = load_model(tiny_model), load_model(teacher).requires_grad_(False), []
    for trajectory, advantage in zip(trajectories(groups), grpo_advantages(groups), strict=True):
        ours = distributions(model, trajectory)
        logprobs = sampled(ours, trajectory)
        taught = sampled(distributions(frozen, trajectory), trajectory) - logprobs.detach()
        losses.append(-(advantage + 0.3 * taught) * ratio(logprobs) - 2.0 * entropy(ours))
    assert_same(tmp_path, model, torch.cat(losses).mean(), metrics["train/loss"])


def test_the_entropy_bonus_alone_where_no_group_has_an_advantage(one_step, tiny_model, tmp_path):
    rewards = [{"name": "format", "options": {"pattern": ""}}]
    metrics, groups = one_step("grpo", TP, loss_fn={"entropy_coef": 1.0}, rewards=rewards)
    model = load_model(tiny_model)
    loss = -torch.cat([entropy(distributions(model, one)) for one in trajectories(groups)]).mean()
    assert metrics["train/all_equal_groups"] == 1
    assert_same(tmp_path, model, loss, metrics["train/loss"])


@each_layout
def test_gdpo_with_sapo(one_step, layout, tiny_model, tmp_path):
    rewards = [{"name": "common/rewards/vowels.py"}, {"name": "format", "options": {"pattern": "[0-4]"}, "weight": 3}]
    loop = {"adv_estimator": {"name": "gdpo"}}
    metrics, groups = one_step("grpo", layout, loop, loss_fn={"use_sapo": True}, rewards=rewards)
    by_part = {
        name: [one for group in groups for one in leave_one_out([each.parts[name] for each in group.trajectories])]
        for name in ("score", "format")
    }
    summed = [a + 3 * b for a, b in zip(by_part["score"], by_part["format"], strict=True)]
    model, losses = load_model(tiny_model), []
    for trajectory, one in zip(trajectories(groups), summed, strict=True):
        advantage = (one - fmean(summed)) / stdev(summed)
        tau = 1.0 if advantage > 0 else 1.05
        gate = torch.sigmoid(tau * (ratio(sampled(distributions(model, trajectory), trajectory)) - 1))
        losses.append((-advantage * 4 / tau * gate).mean())
    assert any(by_part["format"])
    assert_same(tmp_path, model, torch.stack(losses).mean(), metrics["train/loss"])


@pytest.mark.parametrize("layout", [TP, PP, TP | {"tensor_model_parallel_size": 1}], ids=["TP 2", "PP 2", "one rank"])
def test_a_labs_own_loss_with_statistics_and_its_own_estimator(one_step, layout, tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text(MASKED + BY_POSITION)
    loss_fn = {"function": "mine.py:loss", "options": {"share": 0.301}, "load_reference": True}
    metrics, groups = one_step("grpo", layout, {"adv_estimator": "mine.py:advantages"}, loss_fn=loss_fn)
    model = load_model(tiny_model)
    each = [(one, distributions(model, one)) for one in trajectories(groups)]
    logprobs = torch.cat([sampled(ours, one) for one, ours in each])
    entropies = torch.cat([entropy(ours) for _, ours in each]).detach()
    advantages = torch.cat([one.reward / torch.arange(1, one.length + 1) for one, _ in each])
    kept = entropies >= entropies.quantile(0.699)
    losses = (
        -advantages * logprobs * kept / (kept * logprobs.detach().abs()).mean() + 0.1 * logprobs * logprobs.detach()
    )
    assert metrics["train/own/entropy"] == metrics["train/own/reward"] == 9
    assert metrics["train/entropy"] == pytest.approx(entropies.mean().item())
    assert metrics["train/kept"] == pytest.approx(kept.float().mean().item())
    assert_same(tmp_path, model, losses.mean(), metrics["train/loss"])


@each_layout
def test_distillation_on_the_sampled_token(one_step, layout, tiny_model, teacher, tmp_path):
    loop = {"topk_logits_k": None, "num_generations_per_prompt": 1}
    metrics, groups = one_step("distillation", layout, loop, teacher={"model_name": str(teacher)}, rewards=[])
    model, frozen = load_model(tiny_model), load_model(teacher).requires_grad_(False)
    ours, theirs = (
        torch.cat([sampled(distributions(either, one), one) for one in trajectories(groups)])
        for either in (model, frozen)
    )
    assert "train/reward" not in metrics
    assert metrics["train/teacher_kl"] == pytest.approx((ours - theirs).mean().item(), rel=TOLERANCE)
    assert_same(tmp_path, model, (-(theirs - ours).detach() * ratio(ours)).mean(), metrics["train/loss"])


@pytest.mark.parametrize(
    ("layout", "k", "loss_fn", "share"),
    [
        (TP, 64, {"kl_type": "forward"}, 1),  # more ids than either rank has
        (PP, 8, {"kl_type": "reverse"}, 0),
        (TP | {"pipeline_model_parallel_size": 2}, 8, {"mixed_kl_weight": 0.3}, 0.3),
    ],
    ids=["TP 2", "PP 2", "TP 2 and PP 2"],
)
def test_distillation_on_the_top_k(one_step, layout, k, loss_fn, share, tiny_model, teacher, tmp_path):
    named = {"model_name": str(teacher)}
    metrics, groups = one_step("distillation", layout, {"topk_logits_k": k}, teacher=named, loss_fn=loss_fn)
    model, frozen = load_model(tiny_model), load_model(teacher).requires_grad_(False)
    ours, theirs = (
        torch.cat([distributions(either, one) for one in trajectories(groups)]) for either in (model, frozen)
    )
    best, ids = theirs[:, :VOCAB].topk(k)
    q, p = (torch.distributions.Categorical(logits=logits) for logits in (best, ours.gather(1, ids)))
    losses = share * torch.distributions.kl_divergence(q, p) + (1 - share) * torch.distributions.kl_divergence(p, q)
    assert metrics["train/top_k_mass"] == pytest.approx(ours.gather(1, ids).exp().sum(1).mean().item(), rel=TOLERANCE)
    assert_same(tmp_path, model, losses.mean(), metrics["train/loss"])


@pytest.mark.parametrize(("layout", "fresh"), [(TP, False), (PP, True)], ids=["TP 2", "PP 2, a sequence a turn"])
def test_ppo_over_several_turns(one_step, layout, fresh, tiny_model, tiny_models, tmp_path):
    folder = save_classifier(tmp_path / "critic", tiny_models("qwen2"))
    metrics, groups = one_step(
        "ppo",
        layout,
        {"adv_estimator": {"gae_lambda": 0.9, "gae_gamma": 0.98}},
        environment={"name": f"{write_environments(tmp_path)}:Echo", "options": {"turns": 2, "fresh": fresh}},
        policy={"max_total_sequence_length": 160},
        value={"model_name": str(folder)},
        value_loss_fn={"scale": 0.4},
    )
    model, critic = load_model(tiny_model), load_classifier(folder)
    values, advantages = [], []
    for one in trajectories(groups):
        values.append(before_tokens(one, lambda ids: critic.score(critic.model(ids).last_hidden_state))[:, 0])
        own, following, later = [], 0.0, 0.0
        for value, reward in zip(reversed(values[-1].tolist()), [one.reward] + [0] * (one.length - 1), strict=True):
            later = reward + 0.98 * following - value + 0.98 * 0.9 * later
            following = value
            own.insert(0, later)
        advantages += own
    values, advantages = torch.cat(values), torch.tensor(advantages)
    returns = advantages + values.detach()
    logprobs = torch.cat([sampled(distributions(model, one), one) for one in trajectories(groups)])
    whitened = (advantages - advantages.mean()) / advantages.std()
    assert (metrics["train/turns"], metrics["train/sequences"]) == (2, 1 + fresh)
    explained = 1 - (advantages.var() / returns.var()).item()
    assert metrics["train/critic/explained_variance"] == pytest.approx(explained, abs=TOLERANCE)
    assert_same(tmp_path, model, (-whitened * ratio(logprobs)).mean(), metrics["train/loss"])
    value_loss = 0.4 / 2 * (values - returns).square().mean()
    assert_same(tmp_path, critic, value_loss, metrics["train/critic/loss"], "models.critic.")


@each_layout
def test_a_reward_models_loss(ranks, layout, tiny_models, tmp_path):
    from transformers import AutoTokenizer

    folder = save_classifier(tmp_path / "start", tiny_models("llama"))
    rows = [{"prompt": f"{n}+{n}?", "chosen": f"It is {2 * n}.", "rejected": "No" * n} for n in range(1, 6)]
    config = {
        "policy": policy(layout) | {"model_name": str(folder), "train_global_batch_size": 5},
        "data": {"train": write_rows(tmp_path / "pairs.jsonl", rows)},
    }
    metrics = ranks(2, run_method, "rm", tmp_path / "run", config)[0][1]
    model, tokenizer = load_classifier(folder), AutoTokenizer.from_pretrained(folder)

    def reward(row, side):
        messages = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
        return model(**tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)).logits[0, 0]

    margins = torch.stack([reward(row, "chosen") - reward(row, "rejected") for row in rows])
    assert metrics["train/accuracy"] == pytest.approx((margins > 0).float().mean().item())
    assert_same(tmp_path, model, -margins.sigmoid().log().mean(), metrics["train/loss"])

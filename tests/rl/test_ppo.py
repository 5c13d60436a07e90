"""PPO's arithmetic, and its runs through real vLLM and Megatron."""

import numpy as np
import pytest
import torch

from tests.fixtures.models import load_model
from tests.methods.test_partial_rollouts import PARTIAL, UNEVEN
from tests.support.episodes import write_environments
from tests.support.jobs import merged, run_method
from tests.support.pool import run_with_pool
from tests.support.rl import before_tokens, first_step, load_classifier, noting_groups, rl_config, save_classifier
from tp.methods.ppo.config import GAEConfig, ValueLossConfig
from tp.methods.ppo.loss import gae, value_loss
from tp.runs.checkpoints import Checkpoints
from tp.runs.metrics import read_metrics
from tp.trainer.batch import Sample, ValueBatch


def test_gae_written_out():
    deltas = [0 + 0.9 * 0.4 - 0.5, -0.1 + 0.9 * 0.7 - 0.4, 1 + 0 - 0.7]
    expected = [deltas[0] + 0.72 * deltas[1] + 0.72**2 * deltas[2], deltas[1] + 0.72 * deltas[2], deltas[2]]
    config = GAEConfig(gae_gamma=0.9, gae_lambda=0.8)
    assert gae(np.array([0, -0.1, 1]), np.array([0.5, 0.4, 0.7]), config).tolist() == pytest.approx(expected)


def test_a_value_that_has_moved_far_enough_has_no_gradient():
    values = torch.tensor([0.5, 0.1, -0.5], requires_grad=True)
    sample = Sample([0] * 4, [0, 1, 1, 1], {"value": 0.0, "return": 1.0})
    losses, _ = value_loss(ValueLossConfig(scale=0.4), ValueBatch(values, torch.tensor([3]), [sample]))
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([0.2 * 0.8**2, 0.2 * 0.9**2, 0.2 * 1.5**2])
    assert values.grad.tolist() == pytest.approx([0, 0.4 * -0.9, 0.4 * -1.5])


@pytest.mark.slow
def test_gae_steps_over_a_tools_output(ranks, tiny_model, tmp_path):
    """Two turns of two tokens each, with the environment's answer between them."""
    folder = save_classifier(tmp_path / "critic", tiny_model)
    estimator = {"gae_gamma": 0.9, "gae_lambda": 0.5, "normalize_advantages": False}
    config = rl_config(
        "ppo",
        tmp_path,
        tiny_model,
        {"max_num_steps": 1, "val_at_end": False, "adv_estimator": estimator},
        environment={"name": f"{write_environments(tmp_path)}:Echo", "options": {"turns": 2}},
        policy={"max_total_sequence_length": 160, "generation": {"max_new_tokens": 2}},
        value={"model_name": str(folder)},
    )
    _, groups = first_step(ranks(1, noting_groups, "ppo", tmp_path / "run", config))
    episode = next(one for group in groups for one in group.trajectories if one.length == 4 and one.reward)
    [sample] = episode.samples
    assert np.diff(np.flatnonzero(sample.trained))[1] > 10

    critic = load_classifier(folder)
    v0, v1, v2, v3 = before_tokens(episode, lambda ids: critic.score(critic.model(ids).last_hidden_state))[
        :, 0
    ].tolist()
    a3 = episode.reward - v3
    a2 = 0.9 * v3 - v2 + 0.45 * a3
    a1 = 0.9 * v2 - v1 + 0.45 * a2
    a0 = 0.9 * v1 - v0 + 0.45 * a1
    assert episode.extras["advantage"].tolist() == pytest.approx([a0, a1, a2, a3], abs=1e-4)
    assert episode.extras["return"].tolist() == pytest.approx([a0 + v0, a1 + v1, a2 + v2, a3 + v3], abs=1e-4)


@pytest.mark.slow
def test_warm_up_epochs_and_the_kl_in_the_reward(ranks, tiny_model, tmp_path):
    estimator = {"gae_lambda": 1, "normalize_advantages": False}
    loop = {"policy_training_start_step": 1, "ppo_epochs": 2, "critic_ppo_epochs": 3, "adv_estimator": estimator}
    loss_fn = {"use_kl_in_reward": True, "reference_policy_kl_penalty": 0.5, "reference_policy_kl_type": "k1"}
    config = rl_config("ppo", tmp_path, tiny_model, loop, loss_fn=loss_fn, checkpointing={"enabled": True})
    config["policy"]["train_global_batch_size"] = 6
    [(logged, seen)] = ranks(1, noting_groups, "ppo", tmp_path / "run", config)
    assert ["train/loss" in logged[step] for step in (1, 2, 3)] == [False, True, True]
    trainer = Checkpoints(tmp_path / "run").latest().state["trainer"]
    assert (trainer["updates"], trainer["models"]["critic"]["updates"]) == (2 * 2 * 2, 3 * 3 * 2)
    assert logged[2]["train/clip_fraction"] > 0
    assert logged[2]["train/kl"] == pytest.approx(0, abs=1e-6)

    reference = load_model(tiny_model)
    one = seen[2][0].trajectories[0]
    theirs = before_tokens(one, lambda ids: reference(ids).logits).log_softmax(1)[range(one.length), one.tokens]
    kl = one.extras["sampled"].sum() - theirs.sum().item()
    assert abs(kl) > 0.01
    assert one.extras["return"][0] == pytest.approx(one.reward - 0.5 * kl, abs=1e-3)


def training_metrics(run):
    return [{name: value for name, value in row.items() if name.startswith("train/")} for row in read_metrics(run)]


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(ranks, tiny_model, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    def tensors(run):
        dcp_to_torch_save(Checkpoints(run).latest().path / "tensors", run / "whole.pt")
        return {name: one for name, one in torch.load(run / "whole.pt").items() if isinstance(one, torch.Tensor)}

    loop = {"max_num_steps": 4, "ppo_epochs": 2, "policy_training_start_step": 1, "val_at_end": False}
    saving = {"enabled": True, "save_period": 2, "in_background": False}
    config = rl_config("ppo", tmp_path, tiny_model, loop, checkpointing=saving, loss_fn={"entropy_coef": 0.01})
    ranks(2, run_method, "ppo", unbroken := tmp_path / "unbroken", config)
    run = tmp_path / "run"
    assert all(ranks(2, killed_in_the_critics_update, 4, run, config))
    assert Checkpoints(run).latest().step == 2
    ranks(2, run_method, "ppo", run, config)
    assert training_metrics(run) == training_metrics(unbroken)
    ours, theirs = tensors(run), tensors(unbroken)
    assert "models.critic.exp_avg_sq.score.weight" in ours
    assert [name for name in theirs if not torch.equal(ours[name], theirs[name])] == []


def killed_in_the_critics_update(step, folder, config):
    from tp.rl.training import RLTraining

    update = RLTraining.update

    def dying(self, *arguments, **more):
        if self.step == step:
            raise KeyboardInterrupt
        return update(self, *arguments, **more)

    RLTraining.update = dying
    try:
        run_method("ppo", folder, config)
    except KeyboardInterrupt:
        return True
    return False


@pytest.mark.slow
def test_it_trains_on_partial_rollouts_from_an_asynchronous_pool(ranks, tiny_model, tmp_path):
    loop = PARTIAL | {"async_grpo": {"enabled": True}, "max_num_steps": 4, "policy_training_start_step": 1}
    config = merged(rl_config("ppo", tmp_path, tiny_model, loop), {"policy": UNEVEN})
    logged = ranks(2, run_with_pool, 1, "ppo", tmp_path / "run", config)[0]
    assert 0 < max(metrics["train/trajectory_age"] for metrics in logged.values()) <= 2
    assert logged[4]["train/grad_norm"] > 0 < logged[4]["train/critic/grad_norm"]

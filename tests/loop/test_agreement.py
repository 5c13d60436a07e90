"""A run stops where vLLM does not compute what the trainer does, and before it trains on such samples."""

import math
import os

import pytest

from tests.fixtures.toy import until
from tests.support.games import selfplay_config
from tests.support.jobs import grpo_config, merged, run_method
from tests.support.pool import run_with_pool
from tp.errors import JobError
from tp.loop.agreement import Gap, explained
from tp.runs.checkpoints import Checkpoints
from tp.runs.metrics import read_metrics

WRONG = "model.layers.1.mlp.down_proj.weight"


def test_one_broken_engine_among_many_is_not_lost_in_the_mean():
    sound = [Gap(0.02 * 4000, 4000, 0, rank) for rank in range(511)]
    assert explained(sound, 0.1)
    assert not explained([*sound, Gap(3.0 * 4000, 4000, 0, 511)], 0.1)


def test_a_single_token_may_be_far_off_and_nothing_may_be_nan():
    sound = [Gap(2.0, 100, 0, 0)] * 8
    assert explained([*sound, Gap(12.0, 3, 0, 0)], 0.1)
    assert not explained([*sound, Gap(math.nan, 3, 0, 0)], 0.1)


def plant(after_updates, rank=None):
    """From then on one of vLLM's weights is upside down. Returns a list that grows with each update."""
    from tp.inference.engine import Engine
    from tp.trainer.optimizer import Optimizer

    ready, step, updates, here = Engine.ready, Optimizer.step, [], rank in (None, int(os.environ["RANK"]))

    def spoil(model):
        weight = next(one for name, one in model.named_parameters() if name.replace(".base_layer", "") == WRONG)
        weight.data.copy_(weight.data.flip(0))

    def spoiling(self, policy):
        changed = self._version != policy.updates
        ready(self, policy)
        if here and changed and policy.updates >= after_updates:
            self.core.apply_model(spoil)

    Engine.ready = spoiling
    Optimizer.step = lambda *arguments: updates.append(1) or step(*arguments)
    return updates


def planted(after_updates, run, *arguments):
    plant(after_updates)
    return run(*arguments)


def planted_in_a_fast_pool(after_updates, run, *arguments):
    """The pool ends each batch before the next weights come, so no token after the first step is fresh."""
    from tp.inference.pool import PoolSampler

    push = PoolSampler._push

    def after_the_batch(sampler):
        until(lambda: not sampler.version or sum(one.done.is_set() for one in sampler._inbox.groups.values()) >= 3)
        push(sampler)

    PoolSampler._push = after_the_batch
    return planted(after_updates, run, *arguments)


def with_a_wrong_weight(after_updates, rank, run, *arguments):
    updates = plant(after_updates, rank)
    with pytest.raises(JobError) as stopped:
        run(*arguments)
    return str(stopped.value), len(updates)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_wrong_weight_after_an_update_stops_the_run(ranks, tiny_model, tmp_path, precision):
    config = grpo_config(tmp_path, tiny_model, policy={"precision": precision})
    ((message, updates),) = ranks(1, with_a_wrong_weight, 1, None, run_method, "grpo", tmp_path / "run", config)
    assert "disagree in step 2" in message and "They agreed in step 1, so a weight update" in message
    assert updates == 1
    assert [row["step"] for row in read_metrics(tmp_path / "run")] == [1]


@pytest.mark.slow
def test_a_wrong_engine_is_named_even_where_its_rewards_are_all_equal(ranks, tiny_model, tmp_path):
    config = grpo_config(tmp_path, tiny_model, rewards=[{"name": "math"}])
    for message, updates in ranks(2, with_a_wrong_weight, 0, 1, run_method, "grpo", tmp_path / "run", config):
        assert "all sampled on rank 1 " in message and "vLLM computes another model" in message
        assert updates == 0


@pytest.mark.slow
def test_it_names_a_resume_and_can_be_told_to_go_on(ranks, tiny_model, tmp_path):
    config = grpo_config(tmp_path, tiny_model, grpo={"max_num_steps": 1}, checkpointing={"enabled": True})
    ranks(1, run_method, "grpo", run := tmp_path / "run", config)
    config = merged(config, {"grpo": {"max_num_steps": 2}})
    ((message, _),) = ranks(1, with_a_wrong_weight, 0, None, run_method, "grpo", run, config)
    assert "has just resumed" in message and Checkpoints(run).latest().step == 1
    config = merged(config, {"policy": {"generation": {"max_logprob_gap": None}}})
    assert ranks(1, planted, 0, run_method, "grpo", run, config)[0][2]["train/logprob_gap"] > 0.05


@pytest.mark.slow
def test_self_play_is_checked_too(ranks, tiny_model, tmp_path):
    config = selfplay_config(tmp_path, tiny_model, model_sampler={"type": "mirror"})
    ((message, updates),) = ranks(1, with_a_wrong_weight, 0, None, run_method, "reinforce", tmp_path / "run", config)
    assert "disagree in step 1" in message and updates == 0


@pytest.mark.slow
def test_dropout_in_the_adapter_is_no_disagreement(ranks, tiny_model, tmp_path):
    policy = {"lora_cfg": {"enabled": True, "dropout": 0.5}, "optimizer": {"kwargs": {"lr": 1e-2}}}
    logged = ranks(1, run_method, "grpo", tmp_path / "run", grpo_config(tmp_path, tiny_model, policy=policy))[0]
    assert logged[3]["train/logprob_gap"] > 0.05


@pytest.mark.slow
def test_staleness_does_not_hide_a_wrong_weight(ranks, tiny_model, tmp_path):
    grpo = {"async_grpo": {"enabled": True}, "max_num_steps": 6, "max_num_epochs": 2}
    config = grpo_config(tmp_path, tiny_model, grpo=grpo, policy={"optimizer": {"kwargs": {"lr": 3e-5}}})
    with pytest.raises(JobError, match=r"disagree in step 4.*1 step\(s\) of staleness"):
        ranks(2, planted_in_a_fast_pool, 2, run_with_pool, 1, "grpo", tmp_path / "run", config)
    assert read_metrics(tmp_path / "run")[-1]["train/logprob_gap"] > 0.01  # which rounding alone would not explain

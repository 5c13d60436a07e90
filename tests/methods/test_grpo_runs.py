"""GRPO through real vLLM and Megatron, on tiny models."""

import pytest

from tests.fixtures.models import FAMILIES
from tests.support.jobs import grpo_config, run_method

pytestmark = pytest.mark.slow


def assert_on_policy(logged):
    assert list(logged) == [1, 2, 3]
    for metrics in logged.values():
        assert metrics["train/grad_norm"] > 0
        assert metrics["train/logprob_gap"] < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sampler_follows_the_trainer_in_every_family(ranks, tiny_models, tmp_path, family):
    policy = {"megatron_cfg": {"tensor_model_parallel_size": 2}}
    config = grpo_config(tmp_path, tiny_models(family), policy=policy)
    assert_on_policy(ranks(2, run_method, "grpo", tmp_path / "run", config)[0])


@pytest.mark.parametrize(
    ("count", "policy"),
    [
        (1, {"generation": {"temperature": 0.6}}),
        (1, {"generation": {"top_p": 0.7, "offload_optimizer": True}}),
        (1, {"generation": {"temperature": 0.6, "top_p": 0.8, "top_k": 20}}),
        (
            2,
            {
                "generation": {"vllm_cfg": {"tensor_parallel_size": 2}},
                "megatron_cfg": {"pipeline_model_parallel_size": 2},
            },
        ),
        (
            2,
            {
                "lora_cfg": {"enabled": True},
                "generation": {"temperature": 0.7},
                "megatron_cfg": {"tensor_model_parallel_size": 2},
            },
        ),
    ],
    ids=["temperature", "truncation and offload", "both", "vllm tp2 and trainer pp2", "lora"],
)
def test_sampler_and_trainer_compare_like_with_like(ranks, tiny_model, tmp_path, count, policy):
    config = grpo_config(tmp_path, tiny_model, policy=policy)
    assert_on_policy(ranks(count, run_method, "grpo", tmp_path / "run", config)[0])

"""Whole methods on one real GPU, with vLLM's own kernels, CUDA graphs and sleep."""

import pytest

from tests.fixtures.models import FAMILIES, MORE_FAMILIES, save_model
from tests.support.episodes import write_environments
from tests.support.games import selfplay_config
from tests.support.gpu import DEVICE, MARKS, NEEDS_VLLM, require_kernels, sharing_the_card
from tests.support.jobs import grpo_config, merged, run_method

pytestmark = [*MARKS, NEEDS_VLLM]
GAP = 0.02
"""On a CPU, bfloat16 gives under 0.01, and weights that are one update old give over 0.3."""
WITH_GRAPHS = ("qwen3_moe", "qwen3_5", "gpt_oss", "deepseek_v3")
REPLAYED = ("qwen3_5_moe", "gpt_oss", "glm4_moe", "gemma4_text")
SIZES = {
    "deepseek_v3": {"qk_nope_head_dim": 128, "v_head_dim": 128},
    "glm4_moe_lite": {"qk_nope_head_dim": 192, "v_head_dim": 256},
}
"""vLLM's kernels for latent attention take only the published ones."""


def assert_on_policy(logged):
    steps = [metrics for step, metrics in logged.items() if step]
    assert len(steps) > 1
    for metrics in steps:
        assert metrics["train/grad_norm"] > 0 and metrics["train/logprob_gap"] < GAP


def on_policy(ranks, method, folder, config, graphs=False):
    config = merged(config, {"policy": {"precision": "bfloat16"}})
    logged = ranks(1, sharing_the_card, run_method, method, folder / "run", config, device=DEVICE, graphs=graphs)[0]
    assert_on_policy(logged)
    return logged


@pytest.mark.parametrize(
    "family", [family for family in (*FAMILIES, *MORE_FAMILIES, "gemma4_text") if family != "qwen3"]
)
def test_the_sampler_follows_the_trainer(ranks, tiny_models, tmp_path, family):
    """With CUDA graphs where the layers are not a dense model's, which the check's whole steps cover."""
    require_kernels(family)
    folder = save_model(tmp_path / "model", family, **SIZES[family]) if family in SIZES else tiny_models(family)
    config = grpo_config(tmp_path, folder, policy={"router_replay": {"enabled": family in REPLAYED}})
    logged = on_policy(ranks, "grpo", tmp_path, config, graphs=family in WITH_GRAPHS)
    assert logged[3].get("train/experts/not_replayed") == (0 if family in REPLAYED else None)


def test_temperature_truncation_a_reference_and_offloading(ranks, tiny_model, tmp_path):
    generation = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "offload_optimizer": True}
    changes = {"policy": {"generation": generation}, "loss_fn": {"reference_policy_kl_penalty": 0.05}}
    logged = on_policy(ranks, "grpo", tmp_path, grpo_config(tmp_path, tiny_model, **changes))
    assert logged[1]["train/kl"] < 1e-6 and logged[3]["train/kl"] > GAP


def test_lora(ranks, tiny_model, tmp_path):
    policy = {"lora_cfg": {"enabled": True}, "optimizer": {"kwargs": {"lr": 3e-3}}}
    on_policy(ranks, "grpo", tmp_path, grpo_config(tmp_path, tiny_model, policy=policy))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_lora_on_experts(ranks, tiny_models, tmp_path, family):
    policy = {"lora_cfg": {"enabled": True, "target_modules": ["experts"]}, "optimizer": {"kwargs": {"lr": 3e-3}}}
    on_policy(ranks, "grpo", tmp_path, grpo_config(tmp_path, tiny_models(family), policy=policy))


def test_episodes(ranks, tiny_model, tmp_path):
    environment = {"name": f"{write_environments(tmp_path)}:Echo", "options": {"delay": 0.02}}
    config = grpo_config(tmp_path, tiny_model, policy={"max_total_sequence_length": 160}, environment=environment)
    logged = on_policy(ranks, "grpo", tmp_path, config | {"data": None, "rewards": []})
    assert (logged[1]["train/turns"], logged[1]["train/sequences"]) == (3, 1)


def test_self_play(ranks, tiny_model, tmp_path):
    config = selfplay_config(tmp_path, tiny_model, training_iterations=3, model_sampler={"type": "mirror"})
    on_policy(ranks, "reinforce", tmp_path, config)


def test_the_reward_rises(ranks, tiny_model, tmp_path):
    grpo = {"max_num_steps": 12, "max_num_epochs": 4, "num_generations_per_prompt": 8}
    logged = on_policy(ranks, "grpo", tmp_path, grpo_config(tmp_path, tiny_model, grpo=grpo))
    assert logged[12]["train/reward"] > logged[1]["train/reward"] + 2

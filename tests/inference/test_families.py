"""Real vLLM samples what the trainer computes, before and after an update, and far past any window."""

import pytest

from tests.fixtures.models import MORE_FAMILIES
from tests.support.jobs import grpo_config, merged, run_method

pytestmark = pytest.mark.slow
ADAPTER = {"lora_cfg": {"enabled": True}}
ON_EXPERTS = {"lora_cfg": {"enabled": True, "target_modules": ["o_proj", "experts"]}}
TWO_RANKS = {"generation": {"vllm_cfg": {"tensor_parallel_size": 2}}, "megatron_cfg": {"context_parallel_size": 2}}


@pytest.mark.parametrize(
    ("family", "count", "policy"),
    [
        *((family, 1, {}) for family in (*MORE_FAMILIES, "gemma4_text")),
        *((family, 1, ADAPTER) for family in ("gpt_oss", "glm4_moe_lite", "gemma4_text")),
        ("glm4_moe", 1, ON_EXPERTS),
        ("deepseek_v3", 2, TWO_RANKS),
    ],
)
def test_the_gap_of_a_grpo_step(ranks, tiny_models, tmp_path, family, count, policy):
    long = {"generation": {"max_new_tokens": 24, "temperature": 0.8}, "max_total_sequence_length": 96}
    grpo = {"max_num_steps": 2, "val_at_end": False}
    config = grpo_config(tmp_path, tiny_models(family), policy=merged(long, policy), grpo=grpo)
    logged = ranks(count, run_method, "grpo", tmp_path / "run", config)[0]
    assert logged[1]["train/grad_norm"] > 0
    assert max(metrics["train/logprob_gap"] for metrics in logged.values()) < 1e-4

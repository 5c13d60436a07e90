"""Predicted memory, against the trainer's real tensors. benchmarks/memory.py does the same for a 135M model."""

import pytest

from tests.support.memory import RESIDENT, compare

pytestmark = pytest.mark.slow
RECOMPUTED = {"megatron": {"activation_checkpointing": True}}
CASES = {
    "recomputed": ("llama", 1, RECOMPUTED),
    "lora": ("qwen3", 1, {"lora_cfg": {"enabled": True}, "reference": True}),
    "dp2 bfloat16": ("qwen3", 2, {"precision": "bfloat16"}),
    "tp2": ("qwen3", 2, {"tp": 2}),
    "tp2 sequence parallel": ("llama", 2, {"tp": 2, "megatron": {"sequence_parallel": True}}),
    "pp2 tied reference": ("qwen2", 2, {"pp": 2, "reference": True}),
    "ep2": ("qwen3_moe", 2, {"ep": 2}),
    "experts tp2": ("qwen3_moe", 2, {"tp": 2}),
    "linear attention pp2": ("qwen3_5", 2, {"pp": 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_every_rank_holds_what_was_predicted(ranks, tiny_models, case):
    family, count, settings = CASES[case]
    for parts in ranks(count, compare, tiny_models(family), 256, 4, budget=512, **settings):
        for part, (predicted, measured) in parts.items():
            assert predicted == pytest.approx(measured, rel=0.02 if part in RESIDENT else 0.2), part

"""Predicted memory, against the trainer's real tensors. benchmarks/memory.py does the same for a 135M model."""

from types import SimpleNamespace

import pytest

from tests.support.jobs import SUMS, run_method, write_rows
from tests.support.memory import RESIDENT, compare
from tp.models.shapes import shipped_shape
from tp.plan.workload import GIB
from tp.trainer.config import PolicyConfig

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


def test_a_job_with_auto_runs_and_logs_its_peak_beside_the_prediction(ranks, tiny_model, tmp_path):
    config = {"policy": {"model_name": str(tiny_model)}, "data": {"train": write_rows(tmp_path / "rows.jsonl", SUMS)}}
    metrics = ranks(2, run_method, "sft", tmp_path / "run", config)[0][1]
    assert metrics["perf/peak_memory_gib"] > 0.1 and metrics["perf/predicted_memory_gib"] > 0.8


def placed_on_cards(gibs):
    import torch

    from tp.device import world
    from tp.loop.placing import plan_here

    world.start("cpu")
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(total_memory=gibs[world.rank()] * GIB)
    policy, shape = PolicyConfig(model_name="unused"), shipped_shape("Qwen/Qwen3-8B")
    best = plan_here(policy, policy.workload(shape), torch.device("cuda"), 0).best
    return vars(best.choice), best.peak / GIB


def test_ranks_that_plan_for_themselves_agree_on_the_smallest_card(ranks):
    first, second = ranks(2, placed_on_cards, [140, 100])
    assert first == second
    assert first[0]["tp"] * first[0]["pp"] == 2 and first[1] <= 85

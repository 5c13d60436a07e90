"""Two ranks on one real GPU, over NCCL."""

import pytest

from tests.gpu.test_runs import assert_on_policy
from tests.support.gpu import DEVICE, MARKS, NEEDS_VLLM, require_kernels, sharing_the_card
from tests.support.jobs import grpo_config, run_method
from tests.support.parity import batches, by_tp, by_transformers, figures, start_trainer
from tests.support.pool import run_with_pool

pytestmark = MARKS


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3", {"tp": 2, "megatron": {"sequence_parallel": True}}),
        ("qwen3", {"pp": 2}),
        ("qwen3_moe", {"ep": 2}),
        ("gpt_oss", {"cp": 2}),
        ("qwen3_5", {"cp": 2}),
    ],
    ids=["tp", "pp", "ep", "cp", "cp-linear"],
)
def test_a_layout_matches_transformers(ranks, tiny_models, family, layout):
    require_kernels(family)
    options = {"device": DEVICE, "precision": "bfloat16", **layout}
    expected = by_transformers(tiny_models(family), batches())
    for found in ranks(2, sharing_the_card, by_tp, tiny_models(family), batches(), **options):
        assert found[0::2] == pytest.approx(expected[0::2], rel=1e-2)
        assert found[1::2] == pytest.approx(expected[1::2], rel=5e-2)


def saved_and_restored(folder, checkpoint):
    first, second = batches(2)
    trainer = start_trainer(folder, DEVICE, precision="bfloat16")
    figures(trainer, [first])
    trainer.stage(checkpoint)()
    state, unbroken = trainer.state(), figures(trainer, [second])
    other = start_trainer(folder, DEVICE, precision="bfloat16", pp=2)
    other.restore(checkpoint, state)
    return unbroken, figures(other, [second])


def test_two_replicas_checkpoint_resumes_in_two_stages(ranks, tiny_model, tmp_path):
    for unbroken, resumed in ranks(2, sharing_the_card, saved_and_restored, tiny_model, tmp_path):
        assert resumed == pytest.approx(unbroken, rel=1e-2)


@NEEDS_VLLM
def test_a_pool_follows_the_trainer(ranks, tiny_model, tmp_path):
    config = grpo_config(tmp_path, tiny_model, policy={"precision": "bfloat16"})
    assert_on_policy(ranks(2, sharing_the_card, run_with_pool, 1, "grpo", tmp_path / "run", config, device=DEVICE)[0])


@NEEDS_VLLM
def test_vllm_at_tp2_follows_the_trainer(ranks, tiny_model, tmp_path):
    policy = {"precision": "bfloat16", "generation": {"vllm_cfg": {"tensor_parallel_size": 2}}}
    config = grpo_config(tmp_path, tiny_model, policy=policy)
    assert_on_policy(ranks(2, sharing_the_card, run_method, "grpo", tmp_path / "run", config, device=DEVICE)[0])

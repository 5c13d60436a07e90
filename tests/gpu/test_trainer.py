"""The trainer on one real GPU. It needs torch, megatron-core and transformers, and no vLLM."""

import pytest
import torch

from tests.fixtures.models import FAMILIES
from tests.support.memory import RESIDENT, compare
from tests.support.parity import batches, by_tp, by_transformers, figures, start_trainer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU"),
]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe"])
def test_float32_matches_transformers(ranks, tiny_models, family):
    (found,) = ranks(1, by_tp, tiny_models(family), batches(), device="cuda", precision="float32")
    assert found == pytest.approx(by_transformers(tiny_models(family), batches()), rel=1e-3)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_matches_transformers(ranks, tiny_models, family, recompute):
    if family == "qwen3_5":
        pytest.importorskip("fla")
    options = {"activation_checkpointing": recompute}
    (found,) = ranks(1, by_tp, tiny_models(family), batches(), device="cuda", megatron=options)
    expected = by_transformers(tiny_models(family), batches())
    assert found[0::2] == pytest.approx(expected[0::2], rel=1e-2)
    assert found[1::2] == pytest.approx(expected[1::2], rel=5e-2)


def released_and_restored(folder, checkpoint):
    from tp.device.turns import Turns

    first, second = batches(2)
    trainer = start_trainer(folder, "cuda", {"turns": (turns := Turns()), "offload": True})
    figures(trainer, [first])
    write, state, held = trainer.stage(checkpoint, copy=True), trainer.state(), torch.cuda.memory_allocated()
    turns.take(object(), lambda: None)
    freed = held - torch.cuda.memory_allocated()
    unbroken = figures(trainer, [second])
    write()
    trainer.restore(checkpoint, state)
    return freed / sum(tensor.numel() for _, tensor in trainer.weights()), unbroken, figures(trainer, [second])


def test_memory_is_freed_for_the_sampler_and_a_checkpoint_restores(ranks, tiny_model, tmp_path):
    ((bytes_a_parameter, unbroken, restored),) = ranks(1, released_and_restored, tiny_model, tmp_path)
    assert bytes_a_parameter >= 16
    assert restored == pytest.approx(unbroken, rel=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3", {}), ("llama", {"megatron": {"activation_checkpointing": True}}), ("qwen3_moe", {})],
)
def test_the_gpu_holds_what_was_predicted(ranks, tiny_models, family, settings):
    (parts,) = ranks(1, compare, tiny_models(family), 1024, 32, budget=16384, device="cuda", **settings)
    for part, (predicted, measured) in parts.items():
        assert predicted == pytest.approx(measured, rel=0.02 if part in RESIDENT else 0.2), part

"""Dropout on an adapter's inputs."""

import pytest

from tests.support.parity import WEIGHTED, batches, mine, start_trainer

pytestmark = pytest.mark.slow


def _steps(folder):
    found = {}
    for share, recompute in ((0, False), (0.5, False), (0.5, True)):
        settings = {"lora_cfg": {"enabled": True, "dropout": share}, "sequence_packing": {"train_mb_tokens": 80}}
        trainer = start_trainer(folder, tp=2, megatron={"activation_checkpointing": recompute}, **settings)
        results = [trainer.step(mine(groups), WEIGHTED) for groups in batches(2)]
        losses = [trainer.evaluate(mine(batches(1)[0]), WEIGHTED)["loss"] for _ in range(2)]
        found[share, recompute] = [result["grad_norm"] for result in results] + losses
    return found


def test_it_is_the_same_in_a_recomputed_layer_and_off_outside_a_step(ranks, tiny_model):
    without, dropped, recomputed = ranks(2, _steps, tiny_model)[0].values()
    assert dropped == pytest.approx(recomputed, rel=1e-5)
    assert dropped[0] != pytest.approx(without[0], rel=1e-2) and dropped[-1] == dropped[-2]

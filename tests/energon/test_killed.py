"""A real SFT run at DP 2 with two workers a replica, killed between two checkpoints."""

import json
import os
import signal
from contextlib import suppress

import pytest

from tests.support.jobs import run_method
from tests.support.parity import policy

pytestmark = pytest.mark.slow


def train(folder, config, die_at=None):
    """Writes down the replies that each rank hands to the trainer in each step."""
    from tp.device import world
    from tp.trainer.trainer import Trainer

    step = Trainer.step

    def watched(trainer, groups, loss, **options):
        batch = world.gather([[i for i, kept in zip(s.ids, s.trained, strict=True) if kept] for [s] in groups])
        if trainer.updates + 1 == die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        metrics = step(trainer, groups, loss, **options)
        if world.rank() == 0:
            with folder.with_suffix(".steps").open("a") as file:
                file.write(json.dumps([trainer.updates, batch, metrics["loss"]]) + "\n")
        return metrics

    Trainer.step = watched
    return run_method("sft", folder, config)


def steps(folder):
    return [json.loads(line) for line in folder.with_suffix(".steps").read_text().splitlines()]


def test_a_killed_run_goes_on_with_exactly_the_next_batch(ranks, tiny_model, shards, tmp_path):
    loader = {"model_family": "text", "num_workers": 2, "shuffle_buffer_size": 5}
    source = {"path": str(shards)}
    config = {
        "policy": policy(tiny_model, train_global_batch_size=6),
        "data": {"backend": "energon", "train": source, "validation": source, "energon": loader},
        "checkpointing": {"save_period": 3},
    }
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    expected = ranks(2, train, whole, config)[0]
    replies = [tuple(reply) for _, batch, _ in steps(whole) for share in batch for reply in share]
    assert len(replies) == len(set(replies)) == 45

    with suppress(FileNotFoundError):  # a killed rank leaves no result
        ranks(2, train, broken, config, die_at=5)
    resumed = ranks(2, train, broken, config)[0]
    assert steps(broken) == steps(whole)[:4] + steps(whole)[3:]
    assert resumed[8]["val/loss"] == expected[8]["val/loss"]

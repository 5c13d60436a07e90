"""Slow storage is no hang: a rank shows signs of life while it reads, writes, or waits for one that does."""

import time

import pytest

from tests.support.parity import batches, figures, start_trainer

pytestmark = pytest.mark.slow


def with_a_slow_second_rank(folder, checkpoint):
    """Of the events in each phase, the longest run of reads or writes with no beat, and the beats while waiting."""
    from tp.device import checkpoint_io, world
    from tp.device.clock import Clock
    from tp.trainer.stored import Safetensors

    events = []

    def slowed(owner, name):
        plain = getattr(owner, name)

        def call(*arguments):
            if world.rank() == 1 and "io" not in events:
                time.sleep(1)
            events.append("io")
            return plain(*arguments)

        setattr(owner, name, call)

    def measured(action):
        events.clear()
        result = action()
        silent = max(len(run) for run in "".join(event[0] for event in events).split("b"))
        found.append((silent, events.count("beat") - events.count("io")))
        return result

    found = []
    checkpoint_io._STRETCH = 4096
    slowed(Safetensors, "read")
    slowed(checkpoint_io._BeatingFile, "write")
    slowed(checkpoint_io._BeatingFile, "readinto")
    trainer = measured(lambda: start_trainer(folder, setup={"clock": Clock(lambda: events.append("beat"))}))
    figures(trainer, batches(1))
    measured(lambda: trainer.stage(checkpoint)())
    state, unbroken = trainer.state(), figures(trainer, batches(1))
    measured(lambda: trainer.restore(checkpoint, state))
    assert figures(trainer, batches(1)) == unbroken
    return found


def test_start_save_and_load_show_signs_of_life(ranks, tiny_model, tmp_path):
    fast, slow = ranks(2, with_a_slow_second_rank, tiny_model, tmp_path)
    assert [silent for silent, _ in (*fast, *slow)] == [1] * 6
    assert all(while_waiting > 5 for _, while_waiting in fast)

"""No finished step is lost to the time limit. The clock is a made-up one, which only steps and saves move."""

import math
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tests.support.jobs import SUMS, grpo_config, run_method, write_rows
from tp.config.schema import Context
from tp.errors import Interrupted
from tp.runs import time_limit
from tp.runs.checkpoints import Checkpoints
from tp.runs.job import Job
from tp.runs.metrics import read_metrics, read_samples
from tp.runs.run import AttemptFolder


class Killed(Exception):
    pass


class Clock:
    def __init__(self, limit):
        self.now, self.limit = 0.0, limit
        self.module = SimpleNamespace(time=lambda: self.now, monotonic=lambda: self.now)

    def spend(self, seconds):
        self.now += seconds
        if self.now > self.limit:
            raise Killed


def attempt(method, folder, config, limit, steps, validation=0, save=1):
    """Steps take these seconds, the last again and again. Returns how it ended, and the steps that it began."""
    from tp.loop import saving
    from tp.loop.training import Training
    from tp.trainer.trainer import Trainer

    clock, begun = Clock(limit), []
    time_limit.time = saving.time = clock.module

    def slowed(owner, name, seconds):
        plain = getattr(owner, name)
        setattr(owner, name, lambda self, *args, **kwargs: clock.spend(seconds(self)) or plain(self, *args, **kwargs))

    def begin_step(training):
        begun.append(training.step + 1)
        return steps[min(len(begun), len(steps)) - 1]

    slowed(Training, "_step", begin_step)
    slowed(Training, "_validate", lambda _: validation)
    slowed(Trainer, "stage", lambda _: save)
    flags = AttemptFolder(folder.with_name(f"attempt-{len(list(folder.parent.glob('attempt-*')))}"))
    flags.create()
    flags.set_deadline(limit)
    try:
        run_method(method, folder, config, attempt=flags)
    except Interrupted:
        return "late" if flags.has("late") else "halted", begun
    except Killed:
        return "killed", begun
    return "completed", begun


@pytest.fixture
def sft(tmp_path, tiny_model):
    rows = write_rows(tmp_path / "rows.jsonl", SUMS)
    return {
        "policy": {"model_name": str(tiny_model), "train_global_batch_size": 2},
        "data": {"train": rows},
        "sft": {"max_num_steps": 30, "max_num_epochs": 10},
        "checkpointing": {"save_period": 1000},
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "steps", "save", "ending", "finished"),
    [
        (237, [100], 1, "late", 2),
        (237, [130], 1, "late", 1),
        (1000, [300, 50], 20, "late", 13),
        (1000, [40], 150, "late", 14),
        (500, [100, 100, 100, 290], 1, "killed", 3),
    ],
    ids=["two steps fit", "one step fits", "a slow first step", "slow storage", "a step far longer than the others"],
)
def test_the_last_step_that_fits_is_saved(ranks, tmp_path, sft, limit, steps, save, ending, finished):
    ((how, _),) = ranks(1, attempt, "sft", run := tmp_path / "run", sft, limit, steps, save=save)
    assert how == ending
    assert Checkpoints(run).latest().step == read_metrics(run)[-1]["step"] == finished


@pytest.mark.slow
def test_without_checkpoints_it_tries_to_finish(ranks, tmp_path, sft):
    config = sft | {"checkpointing": {"enabled": False}, "sft": {"max_num_steps": 2}}
    assert ranks(1, attempt, "sft", tmp_path / "run", config, 200, [150, 40]) == [("completed", [1, 2])]


@pytest.mark.slow
def test_a_validation_that_is_cut_off_loses_no_step_and_is_made_up_for(ranks, tmp_path, tiny_model):
    config = grpo_config(tmp_path, tiny_model, grpo={"val_period": 2}, checkpointing={"enabled": True})
    ranks(1, run_method, "grpo", unbroken := tmp_path / "unbroken", config)
    run = tmp_path / "run"
    assert ranks(1, attempt, "grpo", run, config, 100, [20], validation=70) == [("killed", [1, 2])]
    assert ranks(1, attempt, "grpo", run, config, 100, [20], validation=70) == [("late", [3])]
    assert "val/accuracy" in Checkpoints(run).find("2").metrics
    assert ranks(1, attempt, "grpo", run, config, 100, [20], validation=70) == [("completed", [])]
    assert ranks(1, attempt, "grpo", run, config, 100, [20], validation=70) == [("completed", [])]

    def logged(folder):
        metrics = [{name: value for name, value in row.items() if "perf/" not in name} for row in read_metrics(folder)]
        return metrics, [read_samples(folder, step) for step in (1, 2, 3)]

    assert logged(run) == logged(unbroken)


@pytest.mark.parametrize(("limit", "taken"), [(237, 2), (150, 1), (math.inf, 5)])
def test_a_plugins_own_loop_is_told_to_stop_in_time(tmp_path, monkeypatch, limit, taken):
    clock, flags = Clock(limit), AttemptFolder(tmp_path)
    monkeypatch.setattr(time_limit, "time", clock.module)
    flags.set_deadline(limit if limit < math.inf else None)
    job = Job(config=None, context=Context(tmp_path, tmp_path), dir=tmp_path, attempt=flags)
    job.plan_steps(5)
    with suppress(Interrupted):
        for _ in range(5):
            clock.spend(100)
            if job.stop_requested():
                raise Interrupted
    assert clock.now == 100 * taken

import json

import pytest

from tp.cli.live import headline
from tp.config.schema import Context
from tp.errors import JobError
from tp.runs.follow import Tail
from tp.runs.halving import Halving
from tp.runs.job import Job
from tp.runs.metrics import read_metrics, read_samples, sample_steps
from tp.runs.records import EarlyStop, Progress, SweepRecord
from tp.runs.run import AttemptFolder, Run


def job_in(folder, **fields):
    return Job(config=None, context=Context(folder, folder), dir=folder, **fields)


def test_replayed_steps_appear_once_and_a_torn_line_harms_no_other(tmp_path):
    first = job_in(tmp_path)
    for step in (1, 2, 3):
        first.log(step, {"a": step})
        first.log(step, {"old": 1})
        first.log_samples(step, [{"completion": "old"}])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "a')
    assert len(read_metrics(tmp_path)) == 3
    second = job_in(tmp_path)
    second.rewind(1)
    assert Run(tmp_path).progress().step == 1
    second.log(2, {"a": 20})
    second.log_samples(2, [{"completion": "new"}])
    assert read_metrics(tmp_path) == [{"step": 1, "a": 1, "old": 1}, {"step": 2, "a": 20}]
    assert sample_steps(tmp_path) == [1, 2] and read_samples(tmp_path, 2) == [{"step": 2, "completion": "new"}]


def test_only_rank_zero_writes_but_any_rank_stops_on_nan(tmp_path):
    with pytest.raises(JobError, match="the loss is inf at step 1"):
        job_in(tmp_path, rank=1).log(1, {"train/loss": float("inf")})
    assert not list(tmp_path.iterdir())
    job_in(tmp_path).log(1, {"val/loss": float("nan")})
    assert json.loads((tmp_path / "metrics.jsonl").read_text()) == {"step": 1, "val/loss": None}


def test_a_stop_request(tmp_path):
    job = job_in(tmp_path, attempt=AttemptFolder(tmp_path))
    assert not job.stop_requested() and not job_in(tmp_path).stop_requested()
    job.attempt.raise_flag("halt")
    assert job.stop_requested()


def test_the_live_line():
    latest = {"train/reward": 0.5, "train/loss": 9.0, "perf/tokens": 9000.0, "perf/step_s": 2.0}
    progress = Progress(step=10, total=100, step_seconds=2.5, latest=latest)
    assert headline(progress, "val/accuracy") == "step 10/100  reward 0.5  4500 tokens/s  3m45s left"


def test_a_tail_keeps_characters_whole(tmp_path):
    (log := tmp_path / "log").write_bytes(b"a\n" * 100_000 + b"b\nc\xc3")
    tail = Tail(log, last_lines=2)
    assert "".join(tail.read()) == "b\nc"
    log.write_bytes(log.read_bytes() + b"\xa9\n")
    assert "".join(tail.read()) == "é\n"


@pytest.mark.parametrize("maximize", [True, False])
def test_halving_catches_a_bad_run_that_came_first(make_run, maximize):
    runs = [make_run(name, sweep="s", maximize=maximize) for name in "abcd"]
    runs[0].home.mkdir(parents=True)
    SweepRecord(runs=tuple("abcd")).write(runs[0].home / "sweep.json")

    def pruned(run, step, merit):
        report = {"val/accuracy": merit if maximize else -merit}
        Halving(run, run.attempt(0), EarlyStop())(step, report, Progress(total=40))
        return run.attempt(0).has("pruned")

    assert not any(pruned(run, 0, -index) for index, run in enumerate(runs))  # before training, nobody is judged
    assert [pruned(run, 10, merit) for run, merit in zip(runs, (1, 3, 4, 3), strict=True)] == [False] * 4
    assert [pruned(run, 20, merit) for run, merit in zip(runs[:3], (2, 9, 8), strict=True)] == [True, False, False]
    assert not pruned(runs[3], 40, 0)  # it has finished anyway

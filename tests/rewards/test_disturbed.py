"""Reward workers that are killed, that fork, that fail, and that share a node's cores."""

import os
import signal
from functools import partial

import pytest

from tests.fixtures.toy import until
from tests.support.processes import has_ended
from tp import Completion, Job
from tp.errors import InputError
from tp.process.cores import own_cores
from tp.rewards.config import RewardConfig, ScoringConfig
from tp.rewards.scorer import Score, Scorer
from tp.rewards.tracebacks import log_traceback
from tp.runs.run import AttemptFolder

CODE = """
import faulthandler, multiprocessing, os, signal, sys, time
from pathlib import Path

FORK = multiprocessing.get_context("fork")

def tries(name):
    with Path(__file__).with_name(name).open("a+") as file:
        print(os.getpid(), file=file)
        file.seek(0)
        return len(file.readlines())

def killed(times, name="tries"):
    if tries(name) <= times:
        os.kill(os.getpid(), signal.SIGKILL)
    return 7

def status_of(child):
    if not (pid := os.fork()):
        return child()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

def square(number):
    return number * number

def pooled():
    with FORK.Pool(2) as pool:
        pool.apply_async(time.sleep, [600])
        return sum(pool.map(square, [1, 2, 3]))

def terminated():
    child = FORK.Process(target=time.sleep, args=[600])
    child.start()
    child.terminate()
    child.join()
    return child.exitcode

def sleeper():
    if not (pid := os.fork()):
        time.sleep(600)
    return pid

def plain(completion):
    return eval(completion.text)

async def awaited(completion):
    return eval(completion.text)
"""
BOTH = pytest.mark.parametrize("name", ["plain", "awaited"])


@pytest.fixture
def scorer(save_rows, here):
    def make(*entries, on_import="", show=None, **settings):
        save_rows(CODE + on_import, "common/rewards/mine.py")
        entries = [{"name": entry} if isinstance(entry, str) else entry for entry in entries]
        rewards = [RewardConfig(**entry | {"name": f"common/rewards/mine.py:{entry['name']}"}) for entry in entries]
        return Scorer(rewards, ScoringConfig(**{"num_workers": 1, "timeout_seconds": 20} | settings), here, show)

    return make


def scores(running, *texts):
    return running.score([[Completion(text) for text in texts]])[0]


def results(running, *texts):
    return [score.error or score.total for score in scores(running, *texts)]


def tries(folder):
    return (folder / "common/rewards/tries").read_text().split()


@BOTH
def test_a_killed_workers_tasks_are_tried_again(scorer, name):
    with scorer(name) as running:
        assert results(running, "1", "killed(1)", "3") == [1, 7, 3]


def test_the_second_try_is_the_last(scorer, tmp_path):
    with scorer("plain") as running:
        assert results(running, "1", "killed(9)") == [1, "plain: its process died (Killed)"]
    assert len(tries(tmp_path)) == 2


def test_a_worker_that_exits_by_itself_is_not_tried_again(scorer, tmp_path):
    with scorer("plain") as running:
        assert results(running, "1", "os._exit(tries('tries'))") == [1, "plain: its process died (exit status 1)"]
    assert len(tries(tmp_path)) == 1


@pytest.mark.slow
def test_the_second_try_is_on_a_new_worker(scorer, tmp_path):
    with scorer("plain", num_workers=2) as running:
        old = set()
        until(lambda: old.update(results(running, *["time.sleep(0.01) or os.getpid()"] * 4)) or len(old) == 2)
        assert results(running, "killed(1)") == [7]
    assert [int(pid) in old for pid in tries(tmp_path)] == [True, False]


@BOTH
def test_a_worker_that_is_killed_while_idle_costs_nothing(scorer, name):
    with scorer(name) as running:
        (worker,) = results(running, "os.getpid()")
        os.kill(int(worker), signal.SIGKILL)
        assert results(running, "1", "2") == [1, 2]


def test_one_that_is_killed_while_it_loads_is_started_again(scorer):
    with scorer("plain", on_import="if tries('starts') in (1, 3): os.kill(os.getpid(), 9)") as running:
        assert results(running, "killed(1)") == [7]


def test_but_not_for_ever(scorer):
    with pytest.raises(InputError, match=r"plain cannot be loaded: its process died \(Killed\)"):
        scorer("plain", on_import="killed(9)").__enter__()


@BOTH
def test_a_reward_may_fork(scorer, name):
    expected = {
        "status_of(lambda: sys.exit(3))": 3,
        "status_of(lambda: 1 / 0)": 1,
        "status_of(lambda: 5)": 0,  # the child returns from the reward, and its answer must not count
        "status_of(faulthandler.cancel_dump_traceback_later)": 0,
        "pooled()": 14,
        "terminated()": -signal.SIGTERM,
    }
    with scorer(name, concurrency=1) as running:
        before = results(running, "os.getpid()")
        assert results(running, *expected) == [*expected.values()]
        os.kill(int(before[0]), signal.SIGTERM)  # Slurm's warning, which the worker itself still ignores
        assert results(running, "os.getpid()") == before


@BOTH
def test_a_child_neither_hides_its_workers_death_nor_outlives_it(scorer, name):
    with scorer(name) as running:
        (child,) = results(running, "sleeper()")
        assert results(running, "killed(1)") == [7]
        until(lambda: has_ended(child), 20)


def test_a_failure_leaves_out_unless_it_is_to_count_as_0(scorer):
    entries = ["plain", {"name": "awaited", "on_error": "zero"}, {"name": "plain", "weight": 0, "label": "shown"}]
    failing_in = "1 / (sys._getframe(1).f_code.co_name != {!r})".format
    with scorer(*entries) as running:
        fine, first, second = scores(running, "1", failing_in("plain"), failing_in("awaited"))
    assert fine == Score(2, {"plain": 1, "awaited": 1, "shown": 1})
    assert first.left_out
    assert (second.left_out, second.total) == (False, 1)
    with scorer(entries[0], entries[2] | {"on_error": "leave_out"}, on_error="zero") as running:
        assert [(score.left_out, score.total) for score in scores(running, "1", "1 / 0")] == [(False, 1), (False, 0)]


@BOTH
def test_the_first_traceback_is_logged_once_for_all_ranks(scorer, here, tmp_path, capsys, monkeypatch, name):
    monkeypatch.setenv("GRADER_TOKEN", "a-long-secret")
    for rank in range(2):
        job = Job(config=None, context=here, dir=tmp_path, rank=rank, attempt=AttemptFolder(tmp_path))
        with scorer(name, show=partial(log_traceback, job)) as running:
            scores(running, "1", "square(int(os.environ['GRADER_TOKEN']))")
            scores(running, "1", "1 / 0")
    log = capsys.readouterr().out
    assert log.count("Traceback (most recent call last)") == 1
    assert f"in {name}\n" in log and "ValueError" in log
    assert "worker.py" not in log and "a-long-secret" not in log


@pytest.mark.parametrize(
    ("mask", "variables", "cores"),
    [
        (8, {"SLURM_CPU_BIND_LIST": "0x00FF,0xFF00", "SLURM_CPUS_PER_TASK": "8", "OMP_NUM_THREADS": "1"}, 8),
        (64, {"SLURM_CPU_BIND_LIST": "0xFFFFFFFFFFFFFFFF"}, 8),
        (64, {"SLURM_CPU_BIND_LIST": "0x00FF,0xFF00", "TP_LOCAL_RANK": "0"}, 8),
        (128, {"SLURM_CPUS_PER_TASK": "4"}, 4),
        (2, {}, 1),
    ],
    ids=["bound", "one mask for all", "the supervisor's ranks", "part of a node", "few"],
)
def test_a_ranks_cores(monkeypatch, mask, variables, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(mask)))
    monkeypatch.setattr(os, "environ", variables | {"LOCAL_WORLD_SIZE": "8"})
    assert own_cores() == cores


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
def test_a_bound_rank_has_a_worker_for_each_core_of_its_mask(scorer, monkeypatch):
    for variable, value in {"LOCAL_WORLD_SIZE": 8, "SLURM_CPU_BIND_LIST": "0x3,0xC", "SLURM_CPUS_PER_TASK": 2}.items():
        monkeypatch.setenv(variable, str(value))
    # It returns only once a second call has begun, which takes a second worker.
    meeting = "def meet():\n    tries('met')\n    while Path(__file__).with_name('met').read_text().count('\\n') < 2:"
    with scorer("plain", num_workers=None, on_import=f"{meeting}\n        time.sleep(0.01)\n    return 1") as running:
        assert results(running, "meet()", "meet()") == [1, 1]

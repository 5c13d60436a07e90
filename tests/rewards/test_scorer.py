"""The worker processes, tried with rewards that a lab could hold."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tp import Completion
from tp.errors import InputError, JobError
from tp.rewards.config import RewardConfig, ScoringConfig
from tp.rewards.scorer import Score, Scorer

CODE = """
import asyncio, os, sys, time
from neighbour import SEVEN

def number(completion, scale: float = 1):
    print("noise")
    return float(completion.text) * scale

def seen(completion):
    return completion.extra["bonus"] + len(completion.prompt) + SEVEN + 100 * ("torch" in sys.modules)

def rank(completions):
    return [sorted(c.text for c in completions).index(c.text) for c in completions]

def evaluate(completion):
    return eval(completion.text)

flying = 0

async def together(completion):
    global flying
    flying += 1
    while flying < int(completion.text):
        await asyncio.sleep(0.01)
    return flying

async def longest(group):
    return [len(c.text) == max(len(c.text) for c in group) for c in group]

async def blocking(completion):
    return eval(completion.text)

def short(completions):
    return [1]
"""


@pytest.fixture
def scorer(save_rows, here):
    save_rows(CODE, "common/rewards/math.py")  # a name that must not hide the standard library's
    save_rows("SEVEN = 7", "common/rewards/neighbour.py")

    def make(*entries, **settings):
        entries = [{"name": entry} if isinstance(entry, str) else entry for entry in entries]
        rewards = [RewardConfig(**entry | {"name": f"common/rewards/math.py:{entry['name']}"}) for entry in entries]
        return Scorer(rewards, ScoringConfig(**{"num_workers": 2, "timeout_seconds": 60} | settings), here)

    return make


def group(*texts):
    return [Completion(text) for text in texts]


def totals(scores):
    return [[score.total for score in scored] for scored in scores]


def test_rewards_add_up_by_weight_and_are_kept_apart(scorer, capfd):
    entries = [{"name": "number", "weight": 2}, {"name": "number", "options": {"scale": "10"}, "weight": -1}]
    with scorer(*entries, {"name": "rank", "label": "place"}) as running:
        assert running.score([group("3", "1"), [], group("2")]) == [
            [
                Score(-23, {"number": 3, "number_2": 30, "place": 1}),
                Score(-8, {"number": 1, "number_2": 10, "place": 0}),
            ],
            [],
            [Score(-16, {"number": 2, "number_2": 20, "place": 0})],
        ]
        assert running.score([]) == []
    printed = capfd.readouterr()
    assert printed.out == "" and "noise" in printed.err


def test_a_reward_sees_the_row_and_no_torch(scorer):
    with scorer("seen") as running:
        assert totals(running.score([[Completion("", [{"role": "user", "content": "Q"}], extra={"bonus": 2})]])) == [
            [10]
        ]


def test_a_group_does_not_wait_for_an_earlier_one(scorer):
    with scorer("together") as running:
        first = running.submit([group("2")])  # which ends only when another call has begun
        assert totals(running.score([group("1")])) == [[2]]
        assert totals(first.result()) == [[2]]


def test_leaving_gives_up_what_is_being_scored(scorer):
    with scorer("evaluate") as running:
        future = running.submit([group("time.sleep(500)")])
    with pytest.raises(JobError, match="was ended before it had answered"):
        future.result()


def test_async_rewards_run_together(scorer):
    with scorer("together", "longest", concurrency=20) as running:
        (scores,) = running.score([group(*["20"] * 19, "020")])
    assert [score.parts for score in scores] == [{"together": 20, "longest": 0}] * 19 + [{"together": 20, "longest": 1}]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero (math.py:16)"),
        ("'1'", "returned '1' instead"),
        ("float('nan')", "returned nan instead"),
        ("10**400", "OverflowError"),
        ("sys.exit(3)", "SystemExit"),
        ("os.kill(os.getpid(), 9)", "its process died (Killed)"),
    ],
)
def test_an_error_costs_one_completion_and_is_not_a_wrong_answer(scorer, text, error):
    with scorer("evaluate", num_workers=1) as running:
        ((wrong, failed, right),) = running.score([group("0", text, "True")])
    assert (wrong, right) == (Score(0, {"evaluate": 0}), Score(1, {"evaluate": 1}))
    assert failed.total == 0 and error in failed.error


def test_none_is_no_error_and_no_value(scorer):
    with scorer("evaluate", num_workers=1) as running:
        assert running.score([group("None", "1")]) == [[Score(0, {}), Score(1, {"evaluate": 1})]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["evaluate", "blocking"])
def test_a_worker_that_hangs_is_killed_and_replaced(scorer, name):
    with scorer(name, num_workers=1, concurrency=1, timeout_seconds=1) as running:
        ((before, hung, after),) = running.score([group("os.getpid()", "9**9**9**9", "os.getpid()")])
        assert hung.error == f"{name}: no result within 1 s"
        assert after.error is None and before.total != after.total
        assert not os.path.exists(f"/proc/{before.total:.0f}")
    assert not os.path.exists(f"/proc/{after.total:.0f}")


@pytest.mark.slow
def test_an_async_call_that_is_too_slow_costs_only_itself(scorer):
    with scorer("together", timeout_seconds=1) as running:
        ((slow, quick),) = running.score([group("99", "2")])
    assert (slow.error, quick.total) == ("together: no result within 1 s", 2)


@pytest.mark.slow
def test_waiting_in_the_queue_does_not_count_against_the_limit(scorer):
    with scorer("evaluate", num_workers=1, timeout_seconds=2) as running:
        assert totals(running.score([group(*["time.sleep(0.1) or 1"] * 30)])) == [[1] * 30]


def test_workers_outlive_slurms_warnings_and_the_thread_that_started_them(scorer):
    running = scorer("evaluate", num_workers=1)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(running.__enter__).result()
    try:
        [[worker]] = totals(running.score([group("os.getpid()")]))
        for warning in (signal.SIGUSR1, signal.SIGTERM):
            os.kill(int(worker), warning)
        assert totals(running.score([group("os.getpid()")])) == [[worker]]
    finally:
        running.__exit__(None)


def test_a_run_in_which_all_fail_stops(scorer):
    with pytest.raises(JobError, match=r"number failed on all of the last 4 .*ValueError"):  # noqa: SIM117
        with scorer("number", "rank", max_errors_in_a_row=4) as running:
            for texts in (["x"] * 3, ["1", *["x"] * 9], ["x"] * 3):
                assert running.score([group(*texts)])[0][-1].error
            running.score([group("x")])
            pytest.fail("it went on")


def test_so_does_one_too_short_to_reach_the_limit(scorer):
    with pytest.raises(JobError, match="instead of a list of 2 finite numbers"), scorer("short") as running:
        running.score([group("a", "b")])


def test_code_that_cannot_be_imported_stops_the_job_at_once(scorer, save_rows):
    save_rows("import not_installed", "common/rewards/neighbour.py")
    with pytest.raises(InputError, match=r"number cannot be loaded: ModuleNotFoundError.*not_installed.*math\.py:3"):
        scorer("number").__enter__()

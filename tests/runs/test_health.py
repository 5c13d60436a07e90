"""The signs that a run is going wrong, and that a healthy one has none."""

import math
import random
import shutil

import pytest

from tp.config.schema import Context
from tp.node.step_lines import AlertLines
from tp.runs.health import Health
from tp.runs.job import Job
from tp.runs.records import Progress

STEPS = 30


def ramp(start, end):
    return [start + (end - start) * step / (STEPS - 1) for step in range(STEPS)]


def healthy(**changes):
    curves = {
        "reward": ramp(0.3, 0.8),
        "reward/format": ramp(0.1, 1),
        "accuracy": ramp(0.3, 0.8),
        "entropy": ramp(1, 0.3),
        "truncated": ramp(0.3, 0.1),
        "all_equal_groups": ramp(0.2, 0.6),
    }
    curves |= {name.replace("__", "/"): values for name, values in changes.items()}
    return [{"step": at + 1, **{f"train/{name}": own[at] for name, own in curves.items()}} for at in range(STEPS)]


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"kl": [0.1] * 11 + [math.nan] * 19}, "not_finite", "train/kl has had no finite value since step 12"),
        ({"entropy": ramp(1, 0.01)[::3] + [0.01] * 20}, "entropy_collapse", "to 0.01 (steps 25 to 30)"),
        ({"truncated": ramp(0, 0.6)}, "truncation", "--where truncated=true"),
        ({"all_equal_groups": [1] * STEPS}, "no_signal", "take easier prompts"),
        ({"all_equal_groups": [1] * STEPS, "accuracy": [1] * STEPS}, "no_signal", "take harder ones"),
        ({"accuracy": ramp(0.6, 0.1)}, "reward_hacking", "samples r --where correct=false --sort reward/format`"),
        ({"code__accuracy": ramp(0.6, 0.1), "code__reward": ramp(0, 1)}, "reward_hacking", "train/code/accuracy"),
    ],
)
def test_each_sign_says_what_to_try(changes, kind, words):
    [alert] = Health(healthy(**changes)).alerts()
    assert alert.kind == kind
    assert words in alert.in_words("r")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"kl": [0.1, math.nan] + [0.1] * 28},
        {"entropy": [1] * 6 + [0.01] * 24, "accuracy": ramp(0.9, 1)},
        {"accuracy": ramp(0.6, 0.1), "reward": ramp(0.6, 0.1), "reward__format": [1] * STEPS},
    ],
    ids=["learning", "recovered", "solved", "no reward rises"],
)
def test_what_is_no_sign(changes):
    assert Health(healthy(**changes)).alerts() == ()


def test_noise_seldom_raises_an_alert():
    """Correctness and truncation stay at 0.4 on 8 prompts a step, while a format reward is learned."""
    flagged = 0
    for seed in range(40):
        draws, health, alerts = random.Random(seed), Health(), ()
        for step in range(1, 101):
            accuracy, truncated = (sum(draws.random() < 0.4 for _ in range(8)) / 8 for _ in range(2))
            health.add(step, {"train/accuracy": accuracy, "train/truncated": truncated, "train/reward": step / 100})
            alerts += health.alerts()
        flagged += bool(alerts)
    assert flagged <= 2


def test_the_log_says_it_once_and_status_while_it_holds(make_run, tp, capfd):
    run = make_run("r")
    job = Job(config=None, context=Context(run.dir, run.dir), dir=run.dir, listeners=[AlertLines("r")])
    for row in healthy(accuracy=ramp(0.6, 0.1)):
        job.log(row.pop("step"), row)
    assert capfd.readouterr().out.count("warning: a reward rises while correctness falls") == 1
    assert "tp job samples r --where" in tp("job", "status", "r").out
    assert "warning: reward hacking" in tp("job", "ls").out
    job.rewind(6)
    assert tp("job", "status", "r", "--json").json()["warnings"] == []


def test_a_run_of_an_older_tp_is_judged_by_its_metrics(make_run, tp):
    run = make_run("r", accuracies=[0.5, math.inf])
    Progress(step=2).write(run.dir / "progress.json")
    assert "val/accuracy has had no finite value since step 2" in tp("job", "status", "r").out


def test_the_advice_names_a_run_outside_the_lab_by_its_folder(make_run, tp, tmp_path_factory):
    run = make_run("r")
    for row in healthy(accuracy=ramp(0.6, 0.1)):
        Job(config=None, context=Context(run.dir, run.dir), dir=run.dir).log(row.pop("step"), row)
    (run.dir / "progress.json").unlink()
    copy = shutil.copytree(run.dir, tmp_path_factory.mktemp("mail") / "their run")
    assert f"tp job samples '{copy}' --where" in tp("job", "status", copy).out

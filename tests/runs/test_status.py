"""Slurm's answers are given here, for the states that the sandbox cannot be put in: it enforces no limits."""

import pytest

from tp.cluster import slurm
from tp.runs.status import status


@pytest.fixture
def answers(monkeypatch, toy):
    """A command without an answer fails, as sacct does at a site without accounting."""
    given = {"calls": []}

    def call(command, *_):
        given["calls"].append(command)
        if command not in given:
            raise slurm.SlurmError(f"{command} failed")
        return given[command]

    with monkeypatch.context() as patch:
        patch.setattr(slurm, "call", call)
        yield given


@pytest.mark.parametrize(
    ("outcome", "squeue", "sacct", "state", "words"),
    [
        (
            "never",
            "PENDING|2030-01-01T09:00:00|Priority",
            None,
            "pending",
            "higher priority; Slurm expects it to start",
        ),
        ("never", "PENDING|N/A|QOSMaxGRESPerUser", None, "pending", "limit of its QOS (QOSMaxGRESPerUser)"),
        ("never", "PENDING|N/A|ReqNodeNotAvail, Reserved for maintenance", None, "pending", "a shorter --time"),
        ("never", "FAILED|N/A|JobLaunchFailure", None, "failed", "set TP_RUNS_DIR"),
        (None, "PENDING|N/A|BeginTime", None, "pending", "restarting; "),
        (None, "RUNNING|N/A|None", None, "running", ""),
        (None, "NODE_FAIL|N/A|NodeDown", None, "failed", "a node failed"),
        (None, "", "OUT_OF_MEMORY", "failed", "raise memory_per_device"),
        ("terminated", "", "TIMEOUT", "failed", "time limit"),
        ("terminated", "", "CANCELLED by 0", "stopped", "scancel"),
        ("terminated", "", None, "stopped", "no longer remembers"),
        (None, "", None, "failed", "vanished"),
        (None, "", "RUNNING", "failed", "vanished"),
        (None, None, None, "running", "since squeue failed"),
    ],
)
def test_why_a_job_waits_or_ended(make_run, answers, outcome, squeue, sacct, state, words):
    run = make_run("r", outcome)
    answers |= {
        name: f"{run.launch.job}|{row}\n" for name, row in (("squeue", squeue), ("sacct", sacct)) if row is not None
    }
    found = status(run)
    assert found.state == state and words in found.reason


@pytest.mark.parametrize(
    ("note", "words"),
    [
        (" DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ***", "a node failed"),
        (" DUE TO TIME LIMIT ***", "time limit"),
        (" DUE TO PREEMPTION ***", "pre-empted"),
        (" ***", "scancel"),
        (" ***\ntp: 2030-01-01 09:10:00 attempt 2 of r starts on node1", "vanished"),
    ],
)
def test_without_sacct_the_log_tells(make_run, answers, note, words):
    run, answers["squeue"] = make_run("r", None), ""
    run.log.write_text(f"slurmstepd: error: *** JOB 75 ON node1 CANCELLED AT 2030-01-01T09:00:00{note}\n")
    assert words in status(run).reason


def test_elements_that_never_started_share_a_row_in_sacct(answers):
    answers["sacct"] = "7_0|FAILED\n7_[1-2,5%2]|CANCELLED by 0\n"
    assert list(slurm.accounted(["7_1"])) == ["7_0", "7_1", "7_2", "7_5"]


def test_a_list_calls_slurm_twice_at_most_and_survives_damage(make_run, answers, tp):
    make_run("done")
    assert tp("job", "ls").code == 0 and not answers["calls"]
    for index in range(20):
        make_run(f"r{index}", None)
    (make_run("bad").dir / "run.json").write_text("{")
    answers |= {"squeue": "", "sacct": ""}
    rows = {row["run"]: row for row in tp("job", "ls", "--json").json()}
    assert answers["calls"] == ["squeue", "sacct"] and len(rows) == 22 and "damaged" in rows["bad"]["reason"]
    assert "damaged" in tp("job", "status", "bad").out and "damaged" in tp("job", "ls").out
    assert [row["run"] for row in tp("job", "ls", "--state", "completed", "--json").json()] == ["done"]

"""Jobs on another cluster. That is the private Slurm, and stand-ins give the default cluster an empty queue."""

import pytest

from tests.fixtures.toy import until
from tp.cluster import slurm as queue
from tp.runs.run import Run

pytestmark = [pytest.mark.slow, pytest.mark.slurm]


@pytest.fixture(autouse=True)
def elsewhere(slurm, stand_in, toy):
    for name in ("squeue", "sacct", "scancel"):
        stand_in(name, '[[ $1 == --clusters=sandbox ]] && exec $real "$@"\nexit 0')
    toy.profile("held", inherits="cpu", memory_per_device="1G", sbatch=["--hold"])


def state_in_slurm(run):
    launch = Run(run.dir).launch
    return queue.queued([launch.user], "sandbox")[launch.job].state


def test_status_clean_after_stop_and_resume_follow_the_variable_of_the_submission(toy, tp, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_CLUSTERS", "sandbox")
        run = toy.submit("held")
    assert run.launch.cluster == "sandbox"
    assert tp("job", "status", run.id, "--json").json()["state"] == "pending"
    assert "nothing was deleted" in tp("job", "clean", run.id, "--yes").err

    follower = toy.submit("held", "--after", run.id)
    assert follower.launch.cluster == "sandbox"
    toy.profile("far", inherits="cpu", clusters="other")
    assert "cannot wait for it; submit to sandbox" in tp("submit", "toy", "--profile", "far", "--after", run.id).err

    assert tp("job", "stop", run.id, "--json").json()["state"] == "stopped"
    assert state_in_slurm(run) == "CANCELLED"
    tp("job", "resume", run.id, "--json").json()
    assert state_in_slurm(run) == "PENDING"


def test_a_sweep_follows_the_option_in_its_profile(toy, tp):
    toy.profile("far", inherits="held", sbatch=["--hold", "--clusters=sandbox"])
    name = tp("sweep", "toy", "--profile", "far", "-g", "rate=1,2", "--json").json()["sweep"]
    assert tp("job", "status", name, "--json").json()["counts"] == {"pending": 2}
    waiting = ("squeue", "--clusters=sandbox", "-h", "-r", "-n", name, "-o", "%T")
    assert queue.call(*waiting).split() == ["PENDING"] * 2
    tp("job", "stop", name, "--json").json()
    assert queue.call(*waiting).split() == []


def test_a_job_is_found_on_its_cluster_after_sbatch_timed_out_and_its_successor_stays_there(toy, stand_in):
    timed_out = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2"
    stand_in("sbatch", f'$real "$@" >/dev/null; {timed_out}; exit 1')
    stand_in("squeue", '[[ $1 == --clusters=sandbox || $SLURM_JOB_ID ]] && exec $real "$@"\nexit 0')
    toy.profile("far", inherits="held", clusters="sandbox", sbatch=["--no-requeue"])
    run = toy.submit("far", steps=50, hold=1)
    toy.reach(run, 1)
    queue.call("scancel", "--clusters=sandbox", "--batch", "--signal=USR2", run.launch.job)
    until(lambda: Run(run.dir).launch.job != run.launch.job)
    (run.dir / "go").touch()
    assert toy.ended(run).state == "completed"
    assert Run(run.dir).launch.cluster == "sandbox"

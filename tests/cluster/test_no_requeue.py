"""The private Slurm, with jobs that may not be requeued."""

import os
import signal

import pytest

from tests.fixtures.toy import until
from tp.cluster import slurm as queue
from tp.cluster.profiles import find_profile
from tp.lab.lab import Lab
from tp.launch.dispatch import Queueing
from tp.runs.run import Run
from tp.runs.status import status

pytestmark = [pytest.mark.slow, pytest.mark.slurm]

_HELD = {"steps": 200, "hold": 1, "save_period": 1000}


@pytest.fixture
def strict(slurm, toy):
    job = "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
    setup = [f"echo $$ >{toy.root}/supervisor.{job}"]
    return toy.profile("strict", inherits="cpu", memory_per_device="1G", sbatch=["--no-requeue"], setup=setup)


def job_of(run):
    return Run(run.dir).launch.job


def interrupt(run, attempt):
    """As the warning before the time limit does. Gives the job that it was."""
    until((run.attempt(attempt).dir / "listening").exists)
    job = job_of(run)
    # Not through scancel, which in Slurm 22.05 fails to signal an element of an array that has others waiting.
    os.kill(int((run.dir.parent.parent / f"supervisor.{job}").read_text()), signal.SIGUSR2)
    return job


def test_a_run_goes_on_in_new_jobs_and_what_follows_it_keeps_waiting(toy, strict):
    first = toy.submit(strict, **_HELD)
    second = toy.submit(strict, "--after", first.id, "--init-from", first.id)
    swept = toy.json("sweep", "toy", "--profile", strict, "-g", "rate=1,2", "--max-parallel", "1", "--after", first.id)
    lab = Lab(toy.root)
    prepared = Queueing(after=first.id).dispatch(lab, find_profile(strict, lab.root))
    # From here on it has the old id, like a command that has read the record a moment too early.
    assert first.launch.job
    states = set()
    jobs = []
    for attempt in range(2):
        jobs.append(interrupt(first, attempt))
        until(lambda attempt=attempt: states.add(status(first).state) or len(first.history().attempts) > attempt + 1)
    assert states <= {"pending", "running"}
    assert len({*jobs, job_of(first)}) == 3
    assert f"--dependency=afterok:{job_of(first)}\n" in prepared.script("late", toy.root)

    (first.dir / "go").touch()
    assert toy.ended(second).state == "completed"
    assert toy.weights(first) == [(step, step) for step in range(1, 201)]
    assert toy.weights(second)[0] == (1, 201)
    assert first.history().attempts[1].reason.endswith(f"as job {job_of(first)}")
    assert [toy.ended(toy.store.find(name)).state for name in swept["runs"]] == ["completed"] * 2


def test_restarts_without_progress_are_bounded_across_jobs(toy, strict):
    run = toy.submit(toy.profile("once", inherits=strict, max_restarts=1), steps=999, hold=1, save_period=0)
    assert interrupt(run, 0) != interrupt(run, 1)
    assert "interrupted 2 times without reaching a new checkpoint" in toy.ended(run).reason


def test_a_sweeps_element_waits_its_turn_as_a_new_job_and_can_be_stopped(toy, strict):
    flags = ("-g", "rate=1,2,3", "--max-parallel", "1", "-s", "steps=200", "-s", "hold=1", "-s", "save_period=1000")
    stopped, continued, last = map(toy.store.find, toy.json("sweep", "toy", "--profile", strict, *flags)["runs"])
    interrupt(stopped, 0)
    element = interrupt(continued, 0)
    until((last.attempt(0).dir / "listening").exists)
    assert [status(run).state for run in (stopped, continued)] == ["pending", "pending"]

    assert toy.json("job", "stop", stopped.id)["state"] == "stopped"
    assert job_of(stopped) not in queue.call("squeue", "-h", "-r", "-o", "%i").split()
    for run in (last, continued):
        (run.dir / "go").touch()
    assert toy.ended(continued).state == "completed"
    assert job_of(continued) != element
    assert toy.weights(continued) == [(step, 2 * step) for step in range(1, 201)]


def test_a_refusal_that_the_job_does_not_announce(toy, strict, stand_in):
    """The job reads Requeue=1, and the site's scontrol refuses all the same."""
    refuse = 'echo "Requested operation is presently disabled for job $3" >&2; exit 1'
    stand_in("scontrol", f'[[ $1 == requeue ]] && {{ {refuse}; }}\nexec $real "$@"')
    run = toy.submit(toy.profile("lax", inherits=strict, sbatch=[]), **_HELD)
    job = interrupt(run, 0)
    until(lambda: job_of(run) != job)
    (run.dir / "go").touch()
    assert toy.ended(run).state == "completed"


def test_pre_emption_without_grace_goes_on_and_scancel_does_not(toy, strict):
    partition = ("scontrol", "update", "PartitionName=preemptible")
    options = ["--no-requeue", "--nodelist=node2"]
    toy.profile("meek", inherits=strict, partition="preemptible", memory_per_device="600G", sbatch=options)
    queue.call(*partition, "GraceTime=0")
    try:
        run = toy.submit("meek", steps=200, hold=1)
        toy.reach(run, 1)
        queue.call("sbatch", "--nodelist=node2", "--mem=600G", "--output=/dev/null", "--wrap=true")
        until(lambda: (run.attempt(1).dir / "listening").exists() or not status(run).active)
    finally:
        queue.call(*partition, "GraceTime=10")
    assert run.history().attempts[0].reason == f"requeued after pre-emption, as job {job_of(run)}", run.log.read_text()
    queue.call("scancel", job_of(run))
    assert toy.ended(run).reason == "cancelled with scancel"

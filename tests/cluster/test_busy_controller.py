"""The private Slurm, with its controller paused at the worst moments."""

import os
import signal

import pytest

from tests.fixtures.toy import until
from tp.cluster import sbatch
from tp.cluster import slurm as queue
from tp.runs.run import Run
from tp.runs.status import status

pytestmark = [pytest.mark.slow, pytest.mark.slurm]


def jobs_named(name):
    return queue.call("squeue", "-h", "-t", "all", "-n", name, "-o", "%F").split()


def test_two_nodes_outlast_a_pause_at_the_start_at_srun_and_at_the_requeue(toy, controller, stand_in, tmp_path):
    failures, supervisor = tmp_path / "failures", tmp_path / "supervisor"
    failures.touch()

    def pause_once(mark):
        return f"if mkdir {tmp_path}/{mark} 2>/dev/null; then kill -STOP {controller.pid}; fi"

    def resume_after(words):
        until(lambda: words in failures.read_text() or words in (run.log.read_text() if run.log.exists() else ""))
        controller.resume()

    stand_in("srun", f'{pause_once("srun")}\nexec $real "$@"')
    stand_in(
        "scontrol",
        f"[[ $2 == node ]] && {pause_once('node')}\n[[ $1 == requeue ]] && {pause_once('requeue')}\n"
        f'$real "$@" || {{ echo "$1 $2" >>{failures}; exit 1; }}',
    )
    setup = [f"echo $$ >{supervisor}", pause_once("start")]
    env = {"SLURM_CONF": str(controller.conf)}
    toy.profile("p", inherits="cpu", devices_per_node=1, memory_per_device="1G", setup=setup, env=env)
    run = toy.submit("p:2", steps=200, hold=1, save_period=1000)
    resume_after("show job")
    resume_after("show node")
    resume_after("srun got no answer")
    until(lambda: run.progress().step)

    controller.pause()
    os.kill(int(supervisor.read_text()), signal.SIGUSR2)
    until(lambda: run.attempt(0).has("interrupted"))  # the ranks save without a word from Slurm
    controller.resume()
    resume_after("requeue Incomplete")
    (run.dir / "go").touch()

    assert toy.ended(run).state == "completed", run.log.read_text()
    assert [attempt.outcome for attempt in run.history().attempts] == ["requeued", "completed"]
    assert toy.weights(run) == [(step, step) for step in range(1, 201)]


def test_a_job_that_sbatch_gave_up_on_is_found_and_not_sent_twice(toy, tp, controller, stand_in):
    late = f'kill -STOP {controller.pid}; SLURM_CONF={controller.conf} $real "$@"; kill -CONT {controller.pid}; exit 1'
    stand_in("sbatch", f"[[ $1 == --test-only ]] && exit\n{late}")
    toy.profile("held", inherits="cpu", sbatch=["--hold"])
    done = tp("submit", "toy", "--profile", "held", "--json")
    started = done.json()
    assert "Socket timed out on send/recv operation" in done.err
    assert jobs_named(started["run"]) == [started["job"]]


def test_runs_are_kept_while_slurm_cannot_say_whether_it_has_them(toy, tp, controller, stand_in, monkeypatch):
    stand_in("sbatch", f'[[ $1 == --test-only ]] && exit\nkill -STOP {controller.pid}; exec $real "$@"')
    toy.profile("held", inherits="cpu", memory_per_device="1G", sbatch=["--hold"])
    monkeypatch.setattr(sbatch, "_PATIENCE", 0)
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_CONF", str(controller.conf))
        done = tp("sweep", "toy", "--profile", "held", "-g", "rate=1,2")
        first, second = toy.store.runs()
        assert done.code == 1
        assert f"{first.record.sweep} is kept" in done.err
        assert "as far as its records tell" in status(first).reason
    controller.resume()

    (array,) = set(until(lambda: jobs_named(first.record.sweep)))
    assert status(first).state == "pending"
    assert tp("job", "stop", second.id, "--json").json()["state"] == "stopped"
    assert queue.call("squeue", "-h", "-r", "-j", array, "-o", "%i").split() == [f"{array}_0"]
    queue.call("scontrol", "release", f"{array}_0")
    assert toy.ended(first).state == "completed"
    assert Run(first.dir).launch.job == f"{array}_0"


def test_a_step_that_srun_never_heard_of_does_not_hold_up_the_ranks(slurm, toy, tmp_path):
    """A controller may make a step after srun has given up on it. A sleeping step holds the CPUs here in its place."""
    begun = tmp_path / "begun"
    orphan = f"srun --cpus-per-task=2 sh -c 'touch {begun}; sleep 600' & until [ -e {begun} ]; do sleep 0.1; done"
    run = toy.submit(toy.profile("p", inherits="cpu", memory_per_device="1G", setup=[orphan]))
    assert toy.ended(run).state == "completed"

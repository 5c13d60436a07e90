"""Jobs on the private Slurm. The job that runs into its time limit starts first and is looked at last."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.fixtures.toy import toy_lab, until
from tp.cluster import slurm as queue
from tp.cluster.gpus import visible_gpus
from tp.runs.run import Run
from tp.runs.status import status

pytestmark = [pytest.mark.slow, pytest.mark.slurm]


@pytest.fixture(scope="module")
def lab(slurm, tmp_path_factory):
    """Every character in its path means something to sbatch or to the shell."""
    with toy_lab(tmp_path_factory.mktemp("lab") / "a b'c\"$HOME %j %% #;`id`é") as lab:
        lab.profile("pair", inherits="cpu", devices_per_node=2, memory_per_device="1G")
        yield lab


@pytest.fixture(scope="module", autouse=True)
def timed(lab):
    return lab.submit("cpu", "--time", "1m", steps=300, hold=1, save_period=1000)


@pytest.fixture(scope="module", autouse=True)
def long_steps(lab):
    lab.profile("curt", inherits="cpu", warning="2s", memory_per_device="1G")
    return lab.submit("curt", "--time", "1m", steps=3, pause=22, save_period=1000)


def unbroken(steps):
    return [(step, step) for step in range(1, steps + 1)]


def finish(lab, run):
    (run.dir / "go").touch()
    assert lab.ended(run).state == "completed", run.log.read_text()


def slurm_state(run):
    return queue.queued([run.launch.user])[run.launch.job].state


def test_ranks_on_two_nodes_and_text_that_stays_text(lab):
    text = "a 'b' \"c\" $(touch x) %j\n#SBATCH --hold\\"
    lab.profile("odd", inherits="pair", env={"TOY_TEXT": text}, sbatch=['--comment=x --hold "y" \\ #z'])
    enclosing = {"SLURM_JOB_ID": "9", "SLURM_MEM_PER_CPU": "5", "SLURM_NTASKS": "7", "SBATCH_PARTITION": "none"}
    flags = ("--profile", "odd:4", "--partition", "normal", "-s", f"note={text}", "--wait")
    started = lab.json("submit", "toy", *flags, env=os.environ | enclosing)
    run = lab.store.find(started["run"])
    seen = [lab.seen(run, rank) for rank in range(4)]
    assert [(rank["SLURMD_NODENAME"], rank["LOCAL_RANK"]) for rank in seen] == [
        (node, local) for node in ("node1", "node2") for local in "01"
    ]
    assert seen[3]["TOY_TEXT"] == seen[3]["note"] == text
    assert (seen[3]["TUNEPLANE_CLUSTER_NUM_NODES"], seen[3]["TUNEPLANE_CLUSTER_GPUS_PER_NODE"]) == ("2", "2")
    assert queue.call("squeue", "-h", "-t", "all", "-j", started["job"], "-o", "%k") == 'x --hold "y" \\ #z\n'
    assert lab.weights(run) == unbroken(3)


def test_h200_16_gets_two_nodes_of_eight_gpus_and_finds_them_missing(lab):
    if visible_gpus():
        pytest.skip("the sandbox's GPUs are made up, and this machine has real ones")
    lab.profile("h200", inherits="h200", cpus_per_device=4)  # leaves cores for the job that is running
    run = lab.submit("h200:16")
    found = lab.ended(run)
    assert found.state == "failed" and "h200:16 needs GPUs, and this node has no GPU" in found.reason
    # For some seconds after a short job, sacct names only the batch script's node. squeue names all once it has ended.
    asked = ("squeue", "-h", "-t", "all", "-j", run.launch.job, "-O", "State:|,NodeList:|,tres-alloc:")
    _, nodes, resources = until(lambda: (row := queue.call(*asked)).startswith("FAILED|") and row).strip().split("|")
    assert nodes == "node[1-2]" and "gres/gpu:h200=16" in resources.split(",")


def test_slurm_accepts_the_built_in_scripts(lab):
    for profile in ("h200:16", "h200:4", "cpu:2"):
        script = lab.call("submit", "toy", "--profile", profile, "--dry-run").stdout
        subprocess.run(["sbatch", "--test-only"], input=script, text=True, check=True)


def test_a_refused_job_leaves_nothing(lab):
    before = lab.store.runs()
    done = lab.call("submit", "toy", "--profile", "cpu", "--partition", "nowhere")
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "give --partition" in done.stderr
    assert "tp profiles detect" in lab.call("sweep", "toy", "--profile", "h100", "-g", "rate=1,2").stderr
    assert lab.store.runs() == before and not lab.store.sweeps()


@pytest.mark.parametrize(("profile", "cause"), [("pair:4", "rank 3 on node2: killed"), ("local:4", "rank 3: killed")])
def test_a_rank_that_is_killed_with_its_worker_is_the_reason(lab, profile, cause):
    found = lab.ended(run := lab.submit(profile, fault="kill_rank", steps=5))
    with suppress(ProcessLookupError):
        os.kill(lab.seen(run, 3)["pids"][1], signal.SIGKILL)  # nobody was left to end the worker's helper
    assert found.reason.startswith(cause)


def test_a_dead_rank_ends_both_nodes_and_a_refused_resume_changes_nothing(lab):
    run = lab.submit("pair:4", fault="kill", steps=5)
    found = lab.ended(run)
    assert found.state == "failed" and found.reason.startswith("rank 3 on node2: killed by SIGKILL")
    assert lab.call("job", "resume", run.id, "-s", "rate=5", "--partition", "nowhere").returncode == 2
    assert status(Run(run.dir)) == found and run.config().values["rate"] == 1
    assert lab.json("job", "resume", run.id, "--profile", "cpu:2", "-s", "fault=none", "--wait")["run"] == run.id
    assert lab.weights(run) == unbroken(5)


def test_every_kind_of_interruption_is_survived(lab):
    place = {"inherits": "cpu", "memory_per_device": "300G", "sbatch": ["--nodelist=node2"]}
    lab.profile("meek", partition="preemptible", **place)
    settings = {"steps": 600, "hold": 3, "save_period": 1000}
    preempted, unwarned, termed = (lab.submit(name, **settings) for name in ("meek:2", "cpu:2", "cpu:2"))
    for run in (preempted, unwarned, termed):
        lab.reach(run, 3)
    command = [sys.executable, "-m", "tp", "job", "logs", "-f", preempted.id]
    follower = subprocess.Popen(command, cwd=lab.root, stdout=subprocess.PIPE, text=True)

    queue.call("sbatch", "--nodelist=node2", "--mem=600G", "--output=/dev/null", "--wrap=true")
    queue.call("scontrol", "requeue", unwarned.launch.job)
    queue.call("scancel", "--signal=TERM", termed.launch.job)  # to the ranks alone, as at a grace time's start
    for run in (preempted, unwarned, termed):
        until(lambda run=run: len(run.history().attempts) > 1)
        finish(lab, run)
        assert lab.weights(run) == unbroken(600)

    assert preempted.history().attempts[0].reason == "requeued after pre-emption"
    assert preempted.history().attempts[1].checkpoint >= 3 and termed.history().attempts[1].checkpoint >= 3
    assert follower.communicate(timeout=120)[0].count("starts on node2") == 2


def test_stop_and_scancel_are_never_undone(lab):
    stopped, cancelled = (lab.submit("cpu", steps=999, hold=1, save_period=1000) for _ in range(2))
    waiting = lab.submit("cpu", "--after", stopped.id)
    assert "waiting for the job that it follows" in until(lambda: "follows" in (why := status(waiting).reason) and why)
    assert lab.json("job", "stop", waiting.id)["state"] == "stopped"
    lab.reach(stopped, 1)
    lab.reach(cancelled, 1)

    queue.call("scancel", "--batch", "--signal=USR2", cancelled.launch.job)  # about to requeue itself
    queue.call("scancel", cancelled.launch.job)
    assert lab.json("job", "stop", stopped.id)["state"] == "stopped"
    assert lab.json("job", "status", stopped.id)["checkpoints"] == [stopped.progress().step]
    assert lab.ended(cancelled).reason == "cancelled with scancel"
    until(lambda: (slurm_state(stopped), slurm_state(cancelled)) == ("FAILED", "CANCELLED"))


def test_restarts_without_progress_are_bounded(lab):
    run = lab.submit(lab.profile("once", inherits="cpu", max_restarts=1), steps=999, hold=1, save_period=0)
    for attempt in range(2):
        until((run.attempt(attempt).dir / "listening").exists)
        queue.call("scancel", "--batch", "--signal=USR2", run.launch.job)
    found = lab.ended(run)
    assert found.state == "failed" and "interrupted 2 times without reaching a new checkpoint" in found.reason


def test_a_run_starts_from_the_one_it_waited_for(lab):
    first = lab.submit("cpu", steps=500, hold=1, save_period=1000)
    second = lab.submit("cpu", "--after", first.id, "--init-from", first.id)
    finish(lab, first)
    assert lab.ended(second).state == "completed"
    assert lab.weights(second) == [(1, 501), (2, 502), (3, 503)]


def test_local_uses_the_nodes_of_salloc(lab):
    command = [sys.executable, "-m", "tp", "submit", "toy", "--profile", "local:2", "--wait"]
    subprocess.run(["salloc", "--nodes=2", "--mem=1G", *command], cwd=lab.root, check=True, timeout=180)
    run = lab.store.find("toy")
    assert [lab.seen(run, rank)["SLURMD_NODENAME"] for rank in range(2)] == ["node1", "node2"]


def test_a_sweep_is_one_array_whose_elements_fail_and_requeue_alone(lab):
    axes = ("-g", "rate=1,2", "-g", "fault=raise,none", "-s", "steps=400", "-s", "hold=4")
    started = lab.json("sweep", "toy", "--profile", "cpu", *axes)
    name, runs = started["sweep"], [lab.store.find(run) for run in started["runs"]]
    assert [run.launch.job for run in runs] == [f"{started['job']}_{index}" for index in range(4)]
    assert len(list(lab.store.dir.glob(f"**/{name}*/snapshot"))) == 1
    lab.reach(runs[1], 4)
    lab.reach(runs[3], 4)
    queue.call("scancel", "--batch", "--signal=USR2", runs[3].launch.job)  # the one that has the array's own id
    until(lambda: len(runs[3].history().attempts) > 1)
    for run in runs[1::2]:
        finish(lab, run)
    assert [lab.ended(run).state for run in runs] == ["failed", "completed"] * 2
    assert [len(run.history().attempts) for run in runs] == [1, 1, 1, 2]
    ranking = lab.json("compare", name)
    assert [(row["config"], row["objective"]) for row in ranking[:2]] == [
        ({"rate": 2, "fault": "none"}, 800),
        ({"rate": 1, "fault": "none"}, 400),
    ]

    again = lab.json("job", "resume", name, "-s", "fault=none", "-s", "hold=null", "--wait")
    assert again["runs"] == [runs[0].id, runs[2].id]
    assert lab.json("job", "status", name)["counts"] == {"completed": 4}


def test_early_stopping_ends_the_worst_run(lab):
    flags = ("-g", "rate=3,1", "-s", "steps=20", "-s", "pause=0.1", "--early-stop", "--first-rung", "4")
    started = lab.json("sweep", "toy", "--profile", "cpu:2", *flags, "--max-parallel", "1", "--wait")
    best, worst = lab.json("compare", started["sweep"])
    assert (best["state"], best["step"], worst["state"], worst["step"]) == ("completed", 20, "stopped", 4)
    assert "stopped early at step 4" in worst["reason"]
    assert "no failed or stopped run" in lab.call("job", "resume", started["sweep"]).stderr


def test_a_sweep_beyond_the_array_limit_is_split_and_stops_as_one(lab, tp, monkeypatch):
    assert queue.max_array_size() == 1001
    monkeypatch.setattr(queue, "max_array_size", lambda: 2)
    monkeypatch.chdir(lab.root)
    held = lab.profile("held", inherits="cpu", sbatch=["--hold"])
    started = tp("sweep", "toy", "--profile", held, "-g", "rate=1,2,3", "--max-parallel", "1", "--json").json()
    first, second = started["jobs"]
    assert [lab.store.find(run).launch.job for run in started["runs"]] == [f"{first}_0", f"{first}_1", f"{second}_0"]
    assert f"afterany:{first}" in queue.call("squeue", "-h", "-j", second, "-o", "%E")
    assert [row["state"] for row in tp("job", "stop", started["sweep"], "--json").json()] == ["stopped"] * 3
    assert not queue.call("squeue", "-h", "-j", f"{first},{second}")


def test_detected_profiles_are_accepted(lab, tmp_path):
    assert lab.call("profiles", "detect", "--to", tmp_path).returncode == 0
    assert {file.stem for file in tmp_path.iterdir()} == {"h200", "h200-preemptible", "cpu"}
    site = os.environ | {"TP_PROFILE_PATH": str(tmp_path)}
    script = lab.call("submit", "toy", "--profile", "h200-preemptible:16", "--dry-run", env=site).stdout
    subprocess.run(["sbatch", "--test-only"], input=script, text=True, check=True)
    assert {check["name"]: check["result"] for check in lab.json("doctor")}["slurm"] == "ok"


def test_a_time_limit_shorter_than_the_warning_requeues_after_real_work(lab, timed):
    assert "--signal=B:USR2@15\n" in (timed.dir / "job.sbatch").read_text()
    until(lambda: len(timed.history().attempts) > 1)
    finish(lab, timed)
    first, second, *_ = timed.history().attempts
    assert first.reason == "requeued at its time limit" and second.checkpoint > 0
    assert lab.weights(timed) == unbroken(300)
    assert lab.json("job", "status", timed.id)["job"] == timed.launch.job


def test_steps_that_outlast_the_warning_are_saved_and_each_has_one_line_in_the_log(lab, long_steps):
    assert lab.ended(long_steps).state == "completed", long_steps.log.read_text()
    first, second = long_steps.history().attempts
    assert first.reason == "requeued at its time limit" and second.checkpoint in (1, 2)
    assert re.findall(r"\d step (\d)/3: loss", long_steps.log.read_text()) == ["1", "2", "3"]

"""Whole runs on this machine, with real processes."""

import os
import signal
import subprocess
import sys

import pytest

from tests.fixtures.toy import until
from tests.support.processes import has_ended
from tp.runs.checkpoints import Checkpoints
from tp.runs.files import read_lines

pytestmark = pytest.mark.slow


def gone(toy, run, ranks):
    return until(lambda: all(has_ended(pid) for rank in range(ranks) for pid in toy.seen(run, rank)["pids"]), 60)


def test_a_run_from_submit_to_reading_it(toy, tp):
    toy.profile("mine", inherits="local", device="cpu", env={"TOY_A": "profile"}, setup=["export TOY_B=setup"])
    config = toy.root / "experiments/toy/config.yaml"
    config.write_text('cluster: {env_vars: {TOY_A: config, TOY_C: config}}\nnote: "\\e[2J[red]hi"\npause: 0.5\n')
    code, out, err = tp("submit", "toy", "--profile", "mine:2", "--wait")
    (run,) = toy.store.runs()
    assert (code, out) == (0, f"Started {run.id} on this machine\n")
    assert "step 3/3  reward 3  val/accuracy 3  200 tokens/s" in err

    seen = toy.seen(run, 1)
    assert [seen[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")] == ["1", "1", "2", "2"]
    assert [seen[name] for name in ("TOY_A", "TOY_B", "TOY_C")] == ["profile", "setup", "config"]
    assert (seen["MASTER_ADDR"], seen["GLOO_SOCKET_IFNAME"]) == ("127.0.0.1", "lo")
    assert int(seen["OMP_NUM_THREADS"]) == max(1, len(os.sched_getaffinity(0)) // 2)
    assert gone(toy, run, 2)
    (node,) = run.dir.glob("nodes/*.jsonl")
    assert next(read_lines(node))["ram_gib"] > 0

    assert tp("job", "status", "toy", "--json").json()["state"] == "completed"
    assert [row["train/reward"] for row in tp("job", "metrics", "toy", "--json").json()] == [1, 2, 3]
    assert "\\x1b[2J[red]hi" in tp("job", "samples", "toy").out
    assert tp("job", "logs", "toy", "-n", "1").out.endswith(" completed\n")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "ValueError: no good, said the server to $JUDGE_API_KEY"),
        ("kill", "killed by SIGKILL; most often the node or the job ran out of memory"),
        ("nan", "the loss is nan at step 3"),
        ("hang", "hung, with no sign of life for 3 s"),
    ],
)
def test_one_ranks_fault_ends_all_and_is_the_reason(toy, tp, monkeypatch, fault, cause):
    monkeypatch.setenv("JUDGE_API_KEY", "a-secret-value")
    toy.profile("mine", inherits="local", device="cpu", hang_timeout="3s" if fault == "hang" else None)
    code, _, err = tp("submit", "toy", "--profile", "mine:2", "-s", f"fault={fault}", "-s", "steps=9", "--wait")
    (run,) = toy.store.runs()
    assert code == 1 and cause in err
    assert gone(toy, run, 2)
    found = tp("job", "status", "toy", "--json").json()
    assert found["state"] == "failed" and cause in found["error"]
    if fault == "hang":  # both ranks fall silent together, so only their stacks tell them apart
        assert "in _misbehave" in run.log.read_text()
    else:
        assert found["error"].startswith("rank 1 on ")
    assert not any(b"a-secret-value" in file.read_bytes() for file in run.dir.rglob("*") if file.is_file())


def test_stop_saves_and_resume_goes_on_from_the_snapshot(toy, tp):
    run = toy.submit("local:2", steps=400, hold=3, save_period=1000)
    toy.reach(run, 3)
    assert tp("job", "resume", run.id).code == tp("job", "clean", run.id, "--yes").code == 2
    assert tp("job", "stop", run.id).out == f"{run.id} stopped\n"
    assert Checkpoints(run.dir).latest().step == run.progress().step
    assert gone(toy, run, 2)

    (toy.root / "experiments/toy/config.yaml").write_text("rate: 100\n")
    assert tp("job", "resume", run.id, "--profile", "local:1", "-s", "hold=null", "--wait").code == 0
    assert toy.weights(run) == [(step, step) for step in range(1, 401)]
    assert toy.seen(run)["WORLD_SIZE"] == "1"
    assert "has completed" in tp("job", "resume", run.id).err


def test_a_killed_job_is_noticed_and_its_replayed_steps_appear_once(toy, tp):
    run = toy.submit("local", steps=400, hold=5, save_period=1000)
    toy.reach(run, 5)
    os.kill(run.launch.pid, signal.SIGKILL)
    assert "vanished" in toy.ended(run).reason
    assert gone(toy, run, 1)
    assert tp("job", "resume", run.id, "-s", "steps=4", "--wait").code == 0
    assert toy.weights(run) == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_init_from_outlives_its_source(toy, tp):
    first = toy.submit("local", "--wait", rate=10)
    assert "choose from 2, 3, best, latest" in tp("submit", "toy", "--profile", "local", "--init-from", "toy@1").err
    second = toy.submit("local", "--init-from", f"{first.id}@2")
    assert tp("job", "clean", first.id, "--yes").code == 0
    assert toy.ended(second).state == "completed"
    assert toy.weights(second) == [(1, 21), (2, 22), (3, 23)]


def test_two_jobs_share_no_port_and_no_cache(toy, tp):
    runs = [toy.submit("local:2", steps=999, hold=1) for _ in range(2)]
    for run in runs:
        toy.reach(run, 1)
    one, other = map(toy.seen, runs)
    assert one["MASTER_PORT"] != other["MASTER_PORT"] and one["TRITON_CACHE_DIR"] != other["TRITON_CACHE_DIR"]
    assert [row["state"] for row in tp("job", "stop", "--now", "--json", *(run.id for run in runs)).json()] == 2 * [
        "stopped"
    ]
    assert not os.path.exists(os.path.dirname(one["TRITON_CACHE_DIR"]))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_waited_for_ends_with_its_command(toy, number):
    command = [sys.executable, "-m", "tp", "submit", "toy", "--profile", "local", "-s", "steps=999", "-s", "hold=1"]
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}  # a background shell ignores it
    with subprocess.Popen([*command, "--wait"], stderr=subprocess.PIPE, text=True, **restore) as waiting:
        assert any(line.startswith("step ") for line in waiting.stderr)
        waiting.send_signal(number)
        assert "Traceback" not in waiting.stderr.read()
    assert toy.ended(toy.store.runs()[0]).state == "stopped"


def test_a_failing_setup_line_is_the_reason(toy, tp):
    toy.profile("mine", inherits="local", setup=["modul load cuda"])
    code, _, err = tp("submit", "toy", "--profile", "mine", "--wait")
    assert code == 1 and "before tp started" in err and "modul: command not found" in err


def test_doctor_reports_its_job(toy, tp, monkeypatch):
    monkeypatch.setattr("tp.launch.selftest.ENTRY", "toy_method:selftest")
    found, verdict = tp("doctor", "--profile", "local:1", "--json").json()[-2:]
    assert (found["name"], found["detail"], verdict["result"]) == ("ranks", "1", "ok")
    code, out, _ = tp("doctor", "--profile", "local:2")
    assert code == 1 and "the all-reduce is wrong" in out

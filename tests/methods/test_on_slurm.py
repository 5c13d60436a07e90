"""Real training through `tp submit`, on the private Slurm."""

import json

import pytest
import torch

from tests.fixtures.toy import until
from tests.fixtures.trained import completed
from tests.support.jobs import VOWELS, run_method
from tp.cluster import slurm as queue
from tp.runs.checkpoints import Checkpoints
from tp.runs.metrics import read_metrics, read_samples
from tp.runs.run import Run
from tp.runs.status import status

pytestmark = [pytest.mark.slow, pytest.mark.slurm, pytest.mark.usefixtures("slurm")]

# Scoring waits while the file `hold` names the number of steps that the run has logged.
HOLDING = """
import json, os, pathlib, time

def held(completion):
    hold = pathlib.Path(os.environ["LAB"], "hold")
    for progress in hold.parent.glob("runs/*/progress.json"):
        while hold.read_text() == str(json.loads(progress.read_text())["step"]):
            hold.with_name("holding").touch()
            time.sleep(0.1)
    return score(completion)
"""
KILLED_WHILE_SAVING = """
import os, sys

def die(event, arguments):
    if event == "os.rename" and "/.step_6/tensors/" in str(arguments[0]):
        if not os.path.exists(mark := os.environ["LAB"] + "/killed"):
            open(mark, "w").close()
            os.kill(os.getpid(), 9)

if "tp.node.worker" in sys.orig_argv:
    sys.addaudithook(die)
"""


def test_a_tiny_model_trains_across_two_nodes(lab, tiny_grpo, tp):
    (lab.root / "profiles/pairs.yaml").write_text("inherits: cpu\ndevices_per_node: 2\n")
    tiny_grpo(policy={"megatron_cfg": {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}})
    run = completed(tiny_grpo.submit("--profile", "pairs:4"))
    assert run.history().attempts[0].nodes == "node[1-2]"
    rows = tp("job", "metrics", "tiny", "--json").json()
    assert [row["step"] for row in rows] == [1, 2, 3]
    assert all(row["train/logprob_gap"] < 1e-4 and row["train/grad_norm"] > 0 for row in rows)
    assert {"train/loss", "train/reward", "val/accuracy", "perf/step_s", "perf/tokens"} <= rows[-1].keys()
    assert {sample["split"] for sample in read_samples(run.dir, 3)} == {"train", "validation"}


def state(run_dir, model):
    from tp.trainer.stored import Safetensors, Trained

    trained = Trained(Checkpoints(run_dir).find("7"), Safetensors(model))
    metrics = [{name: value for name, value in row.items() if "perf/" not in name} for row in read_metrics(run_dir)]
    return {name: trained.read(name) for name in trained.names}, metrics, read_samples(run_dir, 7)


def test_a_run_that_is_timed_out_preempted_and_killed_ends_like_an_unbroken_one(lab, tiny_grpo, tp, ranks, tiny_model):
    config = tiny_grpo(
        grpo={"max_num_steps": 7, "max_num_epochs": 2, "val_period": 2},
        loss_fn={"reference_policy_kl_penalty": 0.1},
        checkpointing={"enabled": True, "save_period": 3},
        scoring={"timeout_seconds": 600},
    )
    (lab.root / "common/rewards/vowels.py").write_text(VOWELS + HOLDING)
    (lab.root / "sitecustomize.py").write_text(KILLED_WHILE_SAVING)
    env = {"LAB": str(lab.root), "PYTHONPATH": str(lab.root), "OMP_NUM_THREADS": "1"}
    place = {"partition": "preemptible", "memory_per_device": "500G", "sbatch": ["--nodelist=node2"]}
    (lab.root / "profiles/meek.yaml").write_text(json.dumps({"inherits": "cpu", "env": env, **place}))
    (hold := lab.root / "hold").write_text("1")
    rewards = "rewards=[{name: 'common/rewards/vowels.py:held', label: score}]"
    run = tiny_grpo.submit("--profile", "meek", "-s", rewards)
    job = run.launch.job
    ranks(1, run_method, "grpo", unbroken := lab.root / "unbroken", config)

    def interrupt(attempt, command, next_hold):
        until(lambda: (lab.root / "holding").exists() or not status(run).active, seconds=600)
        queue.call(*command)
        until(lambda: len(run.history().attempts) > attempt + 1, seconds=600)  # it saves while the reward is held
        hold.write_text(next_hold)
        (lab.root / "holding").unlink()

    # Slurm itself sends the warning, once the limit is closer than the profile's five minutes.
    interrupt(0, ["scontrol", "update", f"JobId={job}", "TimeLimit=5"], "3")
    queue.call("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    interrupt(1, ["sbatch", "--nodelist=node2", "--mem=600G", "--output=/dev/null", "--wrap=true"], "")
    assert "SIGKILL" in until(lambda: not (now := status(run)).active and now, seconds=600).reason
    assert (run.dir / "checkpoints/.step_6").exists()
    assert tp("job", "resume", run.id).code == 0
    attempts = completed(Run(run.dir)).history().attempts

    assert [attempt.checkpoint for attempt in attempts] == [None, 1, 3, 3]
    assert [attempt.reason for attempt in attempts[:2]] == ["requeued at its time limit", "requeued after pre-emption"]
    (weights, *logged), (expected_weights, *expected) = state(run.dir, tiny_model), state(unbroken, tiny_model)
    torch.testing.assert_close(weights, expected_weights, atol=0, rtol=0)
    assert logged == expected

"""A separate rollout pool, and sampling that overlaps training."""

import gzip
import json
import os
from collections import Counter
from pathlib import Path

import pytest

from tests.fixtures.toy import until
from tests.fixtures.trained import completed
from tests.methods.test_grpo_episodes import TP2, episodes_config
from tests.support.jobs import SUMS, grpo_config, run_method
from tests.support.pool import run_with_pool
from tp.errors import Interrupted
from tp.runs.metrics import read_metrics, read_samples

pytestmark = pytest.mark.slow
AUDITED = """
import os, sys

if "tp.node.worker" in sys.orig_argv:
    from tests.support.pool import audit

    audit(os.environ["AUDIT"])
"""


@pytest.mark.slurm
def test_a_pool_on_another_node_holds_the_trainers_weights_and_takes_the_same_steps(
    slurm, lab, tiny_grpo, tp, ranks, tiny_model
):
    (lab.root / "sitecustomize.py").write_text(AUDITED)
    env = {"AUDIT": str(lab.root / "audit"), "PYTHONPATH": f"{lab.root}:{Path(__file__).parents[2]}"}
    (lab.root / "profiles/pairs.yaml").write_text(json.dumps({"inherits": "cpu", "devices_per_node": 2, "env": env}))
    config = tiny_grpo(policy={"generation": {"max_new_tokens": 4}})
    split = "policy.megatron_cfg.tensor_model_parallel_size=2"
    run = tiny_grpo.submit("--profile", "train=pairs:2", "--profile", "rollout=pairs:2", "-s", split, "--trace")
    (colocated,) = ranks(1, run_method, "grpo", lab.root / "colocated", config)
    rows = read_metrics(completed(run).dir)

    checks = sorted(line.split() for line in (lab.root / "audit").read_text().splitlines())
    sides = [["engine", "node2"], ["engine", "node2"], ["trainer", "node1"]]
    assert [check[:3] for check in checks] == [[str(updates), *side] for updates in range(4) for side in sides]
    assert len({digest for *_, digest in checks}) == len({(updates, digest) for updates, *_, digest in checks}) == 4
    for row in rows:
        assert row["train/logprob_gap"] < 1e-4 and row["train/grad_norm"] > 0
        for name in ("train/reward", "train/loss", "train/grad_norm"):
            assert row[name] == pytest.approx(colocated[row["step"]][name], rel=1e-4, abs=1e-6)
        assert all(0 < row[f"perf/{name}"] < 1 for name in ("mfu", "trainer_idle", "sampler_idle"))
    assert len(rows) == 3 and run.launch.profile == "train=pairs:2,rollout=pairs:2"
    events = json.loads(gzip.decompress((run.dir / "traces/trace_2.json.gz").read_bytes()))["traceEvents"]
    assert {"sample", "train", "aten::mm"} <= {event.get("name") for event in events}


def halted_at(step, folder, config):
    from tp.runs.job import Job

    Job.stop_requested = lambda self: len(read_metrics(folder)) >= step
    try:
        run_with_pool(1, "grpo", folder, config)
    except Interrupted:
        return True


def test_async_keeps_its_bound_and_a_resume_loses_and_repeats_no_prompt(ranks, tiny_model, tmp_path):
    loop = {"num_prompts_per_step": 2, "max_num_steps": 99, "samples_to_log": 99, "val_period": 5}
    loop["async_grpo"] = {"enabled": True, "max_trajectory_age_steps": 2}
    config = grpo_config(tmp_path, tiny_model, grpo=loop, policy=TP2, checkpointing={"enabled": True})
    run = tmp_path / "run"
    assert ranks(3, halted_at, 2, run, config)[0]
    config["policy"]["generation"].pop("vllm_cfg")
    ranks(2, run_with_pool, 1, "grpo", run, config)

    rows = read_metrics(run)
    ages = [row["train/trajectory_age"] for row in rows]
    assert len(ages) == 6
    assert ages[0] == 0
    assert ages[2] == max(ages) == 2  # the step after the resume trains on what the checkpoint held
    assert all((row["train/logprob_gap"] < 1e-4) == (row["train/trajectory_age"] == 0) for row in rows)
    assert not any(row["train/discarded_tokens"] for row in rows)
    trained = [one for row in rows for one in read_samples(run, row["step"]) if one["split"] == "train"]
    assert sorted(Counter(one["prompt"] for one in trained).values()) == [4] * len(SUMS)


def interrupted_by_a_push(folder, config):
    """The engine's fourth step waits for the next weights, so the rest is sampled from those."""
    from tests.support.jobs import make_job
    from tp.inference.batch import ContinuousBatch
    from tp.inference.players import OneResponse
    from tp.inference.request import Request
    from tp.inference.sampler import GroupRequest
    from tp.loop.training import Training
    from tp.trainer.batch import Loss, Sample

    if os.environ["RANK"] == "1":
        step, steps = ContinuousBatch.step, []

        def waiting(batch):
            if len(steps) == 3 and not batch._version:
                (folder / "paused").touch()
                return {}
            steps.append(None)
            return step(batch)

        ContinuousBatch.step = waiting
        return run_with_pool(1, "grpo", folder, config)
    os.environ["WORLD_SIZE"] = "1"
    job = make_job("grpo", folder, config, samplers=1)
    training, prompt = Training(job, job.config.grpo), list(range(5, 25))
    sampler = training.sampler
    future = sampler.submit(OneResponse(), [GroupRequest(0, [Request(prompt, seed) for seed in range(8)])])
    training.trainer.step([[Sample(prompt, [True] * 20)]], Loss(lambda batch: (-batch.logprobs, {})))
    until((folder / "paused").exists, seconds=60)
    sampler.version = 1
    sampler.generate([Request(prompt, 0, max_tokens=1)])
    response = max(future.result()[0], key=lambda one: len(one.ids))
    sampler.close()
    sample = Sample([*prompt, *response.ids], [False] * 20 + [True] * len(response.ids))
    return list(response.logprobs), training.trainer.logprobs([[sample]])[0][0], list(response.versions)


def test_weights_that_arrive_in_a_rollout_replace_its_cache_too(ranks, tiny_model, tmp_path):
    (sampled, updated, versions), _ = ranks(2, interrupted_by_a_push, tmp_path, grpo_config(tmp_path, tiny_model))
    assert all(abs(old - new) > 1e-4 for old, new in zip(sampled[:3], updated[:3], strict=True))
    assert len(sampled) > 5 and sampled[3:] == pytest.approx(updated[3:], abs=1e-4)
    assert versions == [0] * 3 + [1] * (len(sampled) - 3)


def test_a_pool_plays_episodes_with_an_adapter(ranks, tiny_model, tmp_path):
    config = episodes_config(tmp_path, tiny_model, {"delay": 0.02}, policy={"lora_cfg": {"enabled": True}})
    logged, _ = ranks(2, run_with_pool, 1, "grpo", tmp_path / "run", config)
    assert all(row["train/grad_norm"] > 0 and row["train/logprob_gap"] < 1e-4 for row in logged.values())
    assert logged[2]["train/turns"] == logged[2]["val/turns"] == 3

"""All of verl/grpo that needs no GPU."""

import json
import shutil
from pathlib import Path

import psutil
import pytest

from tests.fixtures.python import Python, finished
from tests.support.jobs import SUMS, write_rows
from tp.runs.checkpoints import Checkpoints

HERE = Path(__file__).parent
SMALL = ["-s", "data.train_batch_size=8", "-s", "actor_rollout_ref.actor.ppo_mini_batch_size=4"]


@pytest.fixture
def flags(lab, tp):
    assert tp("new", "x", "--method", "verl/grpo", "--framework-version", "0.9.0").code == 0
    write_rows(lab.root / "rows.jsonl", SUMS)
    return ["--model", "Qwen/Qwen3-0.6B", "--train-data", "rows.jsonl", *SMALL]


def test_its_template_adds_ray_to_the_sites(lab, tp, flags):
    (lab.root / "sbatch_templates").mkdir()
    (lab.root / "sbatch_templates/site.j2").write_text('{% include "job.sbatch.j2" %}# the site\n')
    (lab.root / "profiles/site.yaml").write_text("inherits: h200\ntemplate: site.j2\ncpus_per_device: 4\n")
    code, script, _ = tp(
        "submit", "x", "--profile", "site:16", *flags, "-s", "actor_rollout_ref.rollout.n=16", "--dry-run"
    )
    assert code == 0 and script.startswith("#!/bin/bash\n") and script.rstrip().endswith("# the site")
    for part in ("ray start", "--head", "--num-gpus=8", "--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=32"):
        assert part in script


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("actor_rollout_ref.rollout.gpu_memory_utilization=1.5", "gpu_memory_utilization"),
        ("actor_rollout_ref.actor.optim.learning_rate=1", "unknown key"),
        ("actor_rollout_ref.actor.ppo_mini_batch_size=3", "does not divide"),
        ("actor_rollout_ref.rollout.n=3", "multiple of 32"),
        ("actor_rollout_ref.rollout.tensor_model_parallel_size=3", "8 devices"),
        ("data.train_batch_size=16", "has 12 rows"),
        ("overrides=[trainer.nnodes=4]", "tp sets"),
        ("overrides=[--multirun]", "key=value"),
        ("reward.custom_reward_function.path=none.py", "no file none.py"),
    ],
)
def test_a_wrong_key_stops_on_the_login_node(tp, flags, setting, complaint):
    assert tp("validate", "x", "--profile", "h200:8", *flags).code == 0
    code, _, err = tp("validate", "x", "--profile", "h200:8", *flags, "-s", setting)
    assert code == 2 and complaint in err


def test_an_unknown_framework_version_is_refused(lab, tp):
    code, _, err = tp("new", "x", "--method", "verl/grpo", "--framework-version", "0.1")
    assert code == 2 and "0.9.0" in err


@pytest.mark.slow
@pytest.mark.slurm
def test_real_ray_on_two_nodes_and_verls_real_config(lab, tp, slurm, flags, tiny_model, tmp_path):
    python = Python(tmp_path / "verl")
    python.ok("-m", "pip", "install", "--no-deps", "--no-compile", "-r", HERE / "verl-requirements.txt")
    profile = f"inherits: cpu\ndevices_per_node: 1\ncpus_per_device: 1\npython: {python.path}\n"
    (lab.root / "profiles/ray.yaml").write_text(f"{profile}env: {{HF_DATASETS_CACHE: {tmp_path}/cache}}\n")
    shutil.copy(HERE / "verl_stand_in.py", lab.root / "experiments/x")
    odd = "it's \\'a, ${b} = [c] \\"
    flags += ["--model", tiny_model, "-s", "entrypoint=verl_stand_in", "-s", f"project={odd}"]
    flags += ["-s", "actor_rollout_ref.actor.optim.lr=2e-5", "-s", "overrides=[algorithm.gamma=0.5]"]
    flags += ["-s", "trainer.total_training_steps=2"]  # an epoch has one
    folder = finished(tp("submit", "x", "--profile", "ray:2", *flags, "--wait", "--json"))

    seen = json.loads((folder / "verl/seen.json").read_text())
    assert sorted(node for node, *_ in seen["nodes"]) == ["node1", "node2"] and seen["token"] == 64
    assert all(log.startswith(str(folder)) and not psutil.pid_exists(pid) for _, pid, log in seen["nodes"])
    assert any("gcs_server" in line for line in seen["processes"])
    assert not any("dashboard/dashboard.py" in line for line in seen["processes"])
    config, trainer = seen["config"], seen["config"]["trainer"]
    assert config["actor_rollout_ref"]["actor"]["optim"]["lr"] == 2e-5 and seen["rows"] == len(SUMS)
    assert (config["algorithm"]["adv_estimator"], config["algorithm"]["gamma"]) == ("grpo", 0.5)
    assert (trainer["nnodes"], trainer["n_gpus_per_node"], trainer["project_name"]) == (2, 1, odd)
    first, second = tp("job", "metrics", "x", "--json").json()
    assert (first["train/loss"], first["train/reward"], second["val/accuracy"]) == (0.5, 1, 0.75)
    saved = Checkpoints(folder).find("2")
    assert (saved.path / "verl").resolve() == (folder / "verl/global_step_2").resolve()
    assert (trainer["total_epochs"], trainer["max_actor_ckpt_to_keep"]) == (2, None)

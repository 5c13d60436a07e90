"""tp's side: an ordinary experiment, run and read through the commands."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from benchmarks.speed.report import Run
from benchmarks.speed.watch import watch
from benchmarks.speed.work import Task

_TP = [sys.executable, "-m", "tp"]


def config(task: Task) -> dict[str, Any]:
    """The work alone. Whatever decides the speed is left at tp's default."""
    work = task.work
    loop: dict[str, Any] = {"max_num_steps": work.steps, "val_period": 0, "val_at_end": False}
    policy: dict[str, Any] = {"model_name": task.model, "max_total_sequence_length": work.length}
    policy["optimizer"] = {"kwargs": {"lr": work.learning_rate, "weight_decay": work.weight_decay}}
    rest = {"data": {"train": {"data_path": task.data}, "shuffle": False}, "checkpointing": {"enabled": False}}
    if work.method == "grpo":
        loop |= {"num_prompts_per_step": work.batch, "num_generations_per_prompt": work.samples}
        loop["use_leave_one_out_baseline"] = False
        policy["generation"] = {"max_new_tokens": work.new_tokens}
        rest |= {"loss_fn": {"reference_policy_kl_penalty": work.kl}, "rewards": [{"name": "reward.py"}]}
    else:
        policy["train_global_batch_size"] = work.batch
        loop |= {"reference_policy_kl_penalty": work.kl} if work.method == "dpo" else {}
    return {work.method: loop, "policy": policy, **rest}


def measure(task: Task, folder: Path, profile: str, settings: Sequence[str]) -> Run:
    env = os.environ | {"TP_RUNS_DIR": "runs"}

    def tp(*arguments: str) -> str:
        return subprocess.run([*_TP, *arguments], cwd=folder, env=env, check=True, stdout=subprocess.PIPE).stdout

    tp("init")
    tp("new", "speed", "--method", task.work.method)
    (folder / "experiments/speed/config.yaml").write_text(yaml.safe_dump(config(task)))
    shutil.copy(Path(__file__).with_name("reward.py"), folder / "experiments/speed")
    command = [*_TP, "submit", "speed", "--profile", profile, "--wait", *(f"--set={one}" for one in settings)]
    watched = watch(command, folder, "runs/*/metrics.jsonl", env, task.device == "cuda")
    first, *timed = [row for row in json.loads(tp("job", "metrics", "speed", "--json")) if row["step"]]
    if any(row.get("train/all_equal_groups") for row in timed):
        raise SystemExit("a group's completions were all the same, so tp had less to do than TRL")

    def mean(name: str) -> float:
        return fmean(row.get(name, 0) for row in timed)

    names = [name for name in timed[0] if name.startswith("perf/") and name.endswith("_s") and name != "perf/step_s"]
    trained = sum(row.get("train/response_tokens", 0) for row in (first, *timed))
    return Run(
        **vars(watched),
        tokens=mean("perf/tokens"),
        first_loss=first["train/loss"],
        new_tokens=mean("train/response_length"),
        trained_per_s=trained / (first["perf/step_s"] + watched.ends[-1] - watched.ends[0]),
        longest=mean("train/longest_response"),
        phases={name.removeprefix("perf/").removesuffix("_s"): mean(name) for name in names},
    )

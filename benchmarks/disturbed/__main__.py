"""`python -m benchmarks.disturbed [COUNT [SEED]]`: tiny GRPO on two nodes of a private Slurm, disturbed COUNT times.

A run that fails is resumed, as its user would. In the end, it must equal an unbroken run bit for bit.
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from random import Random
from tempfile import mkdtemp
from typing import Any

from benchmarks.disturbed.disturbances import Disturber
from tests.fixtures.models import save_model
from tp.runs.checkpoints import Checkpoints
from tp.runs.metrics import read_metrics, read_samples, sample_steps
from tp.runs.run import Run
from tp.runs.status import current_attempt, status

SANDBOX = Path(__file__).parents[2] / "tests/slurm-sandbox"
ENDLESS = 100_000
PATIENCE = 600
# Random responses almost never tie on this. The nap gives a kill the time to find a worker at its task.
REWARD = """
import os, time

def reward(completion):
    time.sleep(float(os.environ["NAP"]))
    return sum(letter in "aeiou" for letter in completion.text) + sum(map(ord, completion.text)) % 97 / 970
"""
PROFILE = {"inherits": "cpu", "devices_per_node": 1, "cpus_per_device": 1, "memory_per_device": "500G"}
PROFILE |= {"partition": "preemptible", "max_restarts": 100}
CONFIG = {
    "policy": {
        "model_name": "model",
        "max_total_sequence_length": 64,
        "generation": {"max_new_tokens": 10},
        "optimizer": {"kwargs": {"lr": 1e-4}},
    },
    "data": {"train": {"data_path": "sums.jsonl"}, "holdout": 0.05},
    "rewards": ["vowels.py"],
    "scoring": {"num_workers": 1, "timeout_seconds": PATIENCE},
    "loss_fn": {"reference_policy_kl_penalty": 0.1},
    "grpo": {"num_prompts_per_step": 3, "num_generations_per_prompt": 4, "val_period": 5, "max_num_epochs": ENDLESS},
    "checkpointing": {"save_period": 2, "keep_top_k": 3, "metric_name": None},
}


class Experiment:
    def __init__(self, lab: Path) -> None:
        self._lab = lab
        self.tp("init")
        self.tp("new", "sums", "--method", "grpo")
        folder = lab / "experiments/sums"
        save_model(lab / "model")
        rows = ({"question": f"{a}+{b}?", "answer": a + b} for a in range(10) for b in range(10))
        (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "vowels.py").write_text(REWARD)
        (folder / "config.yaml").write_text(json.dumps(CONFIG))
        for name, nap in (("napping", "0.1"), ("awake", "0")):
            profile = PROFILE | {"env": {"NAP": nap, "OMP_NUM_THREADS": "1"}}
            (lab / f"profiles/{name}.yaml").write_text(json.dumps(profile))

    def tp(self, *arguments: str) -> str:
        command = [sys.executable, "-m", "tp", *arguments]
        done = subprocess.run(command, cwd=self._lab, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"tp {' '.join(arguments)}: {done.stderr}")
        return done.stdout

    def submit(self, profile: str, steps: int) -> Path:
        started = self.tp("submit", "sums", "--profile", f"{profile}:2", "-s", f"grpo.max_num_steps={steps}", "--json")
        return Path(json.loads(started)["dir"])


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"nothing has happened for {PATIENCE} s")
        time.sleep(0.3)


def await_work(experiment: Experiment, run_dir: Path, attempts: int, *, trains: bool) -> None:
    """Until an attempt after so many is under way, and where it ``trains``, until that has taken a step."""
    began = time.time()

    def is_at_work() -> bool:
        run = Run(run_dir)
        found = status(run)
        if not found.active:
            print(f"  {found.state}: {found.reason}", flush=True)
            experiment.tp("job", "resume", run.id)
            return False
        attempt = current_attempt(run)
        count = len(run.history().attempts)
        if found.state != "running" or attempt is None or attempt.outcome or count <= attempts:
            return False
        if not trains:
            return True
        has_stepped = run.attempt(count - 1).has("listening")
        return has_stepped and (run_dir / "metrics.jsonl").stat().st_mtime > began

    until(is_at_work)


def disturb(experiment: Experiment, run_dir: Path, sandbox: Path, count: int, seed: int) -> Counter[str]:
    """Each kind comes equally often. One time in four, it strikes while the job is starting."""
    draw = Random(seed)
    kinds = Disturber(run_dir, sandbox, Random(seed + 1)).kinds()
    order = [list(kinds)[number % len(kinds)] for number in range(count)]
    draw.shuffle(order)
    ended = 0
    for number, kind in enumerate(order, 1):
        trains = draw.random() > 0.25
        delay = draw.uniform(0, 2 if trains else 10)
        while True:
            await_work(experiment, run_dir, ended, trains=trains)
            time.sleep(delay)
            attempts = len(Run(run_dir).history().attempts)
            if kinds[kind]():
                break
            trains = True
        print(f"{number}. {kind}, at step {Run(run_dir).progress().step}", flush=True)
        if "reward" not in kind and "paused" not in kind:
            ended = attempts
    await_work(experiment, run_dir, ended, trains=True)
    return Counter(order)


def outcome(run_dir: Path) -> dict[str, Any]:
    from torch import load
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    until(lambda: not status(Run(run_dir)).active)
    if (found := status(Run(run_dir))).state != "completed":
        raise SystemExit(f"{run_dir} has {found.state}: {found.reason}")
    last = Checkpoints(run_dir).find("latest")
    dcp_to_torch_save(last.path / "tensors", file := run_dir / "whole.pt")
    rows = read_metrics(run_dir)
    return {
        "weights and moments": {name: tensor.numpy().tobytes() for name, tensor in load(file).items()},
        "state": last.state,
        "metrics": [{name: value for name, value in row.items() if "perf/" not in name} for row in rows],
        "samples": {step: read_samples(run_dir, step) for step in sample_steps(run_dir)},
    }


def main(folder: Path, count: int = 100, seed: int = 0) -> None:
    (lab := folder / "lab").mkdir()
    experiment = Experiment(lab)
    run_dir = experiment.submit("napping", ENDLESS)
    counts = disturb(experiment, run_dir, folder / "slurm", count, seed)
    experiment.tp("job", "stop", run_dir.name)
    until(lambda: not status(Run(run_dir)).active)
    steps = (Run(run_dir).progress().step or 0) + 3
    experiment.tp("job", "resume", run_dir.name, "-s", f"grpo.max_num_steps={steps}")
    disturbed = outcome(run_dir)
    unbroken = outcome(experiment.submit("awake", steps))
    if differing := [name for name in unbroken if disturbed[name] != unbroken[name]]:
        raise SystemExit(f"the runs in {lab} differ in: {', '.join(differing)}")
    print("| Disturbance | Times |\n|---|---|", *(f"| {kind} | {n} |" for kind, n in sorted(counts.items())), sep="\n")
    attempts = len(Run(run_dir).history().attempts)
    print(f"After {steps} steps in {attempts} attempts, these equal the unbroken run's: {', '.join(unbroken)}")


if __name__ == "__main__":
    scratch = Path(mkdtemp(prefix="tp-disturbed-"))
    subprocess.run(["bash", SANDBOX, "up", scratch / "slurm"], check=True)
    os.environ["SLURM_CONF"] = str(scratch / "slurm/etc/slurm.conf")
    try:
        main(scratch, *map(int, sys.argv[1:]))
    finally:
        subprocess.run(["bash", SANDBOX, "down", scratch / "slurm"], check=True)

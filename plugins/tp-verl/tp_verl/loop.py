"""verl/grpo on one node. All nodes run Ray, and the first runs verl on it."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from tp import InputError, Job
from tp.errors import JobError
from tp.process.reaper import kept
from tp.runs.checkpoints import Checkpoints
from tp.runs.relay import Metrics, Relay
from tp_verl.cluster import RayNode
from tp_verl.config import VerlConfig
from tp_verl.overrides import overrides

_NAMES = {
    "actor/pg_loss": "train/loss",
    "actor/grad_norm": "train/grad_norm",
    "actor/entropy": "train/entropy",
    "critic/rewards/mean": "train/reward",
    "timing_s/step": "perf/step_s",
    "perf/total_num_tokens": "perf/tokens",
}


def run(job: Job) -> None:
    config: VerlConfig = job.config
    if job.device != "cuda" and config.entrypoint.startswith("verl."):
        raise JobError("verl needs GPUs; choose a profile such as h200:8")
    if job.init_from:
        raise InputError("--init-from: verl starts only from a Hugging Face model; export it, and use --model")
    folder = job.dir / "verl"
    shared = job.attempt.dir if job.attempt else job.dir
    folder.mkdir(exist_ok=True)
    command = [] if job.rank else [sys.executable, "-m", config.entrypoint, *overrides(job, folder)]
    # verl empties this file as it starts, so each attempt has its own.
    reports = shared / "reported.jsonl"
    finished = shared / "finished"
    node = RayNode(job, shared, {"VERL_FILE_LOGGER_PATH": str(reports)})
    with node.running():
        if job.rank:
            node.wait(lambda: finished.name in os.listdir(shared))
            return
        job.rewind(_publish(job, folder) or -1)
        if steps := config.trainer.total_training_steps:
            job.plan_steps(steps)
        relay = Relay(job, reports, with_tp_names)
        with kept(command, node.env, job.context.folder) as verl:

            def ended() -> bool:
                code = verl.poll()
                relay.poll()
                _publish(job, folder)
                return code is not None

            node.wait(ended)
        if verl.returncode:
            raise JobError(f"verl exited with status {verl.returncode}; see the log")
        finished.touch()


def with_tp_names(metrics: Metrics) -> Metrics:
    """verl's own names stay. It validates on each data source apart, and val/accuracy is their mean."""
    named = {ours: metrics[theirs] for theirs, ours in _NAMES.items() if theirs in metrics}
    core = [v for name, v in metrics.items() if name.startswith("val-core/") and "/mean@" in name and v is not None]
    return named | ({"val/accuracy": fmean(core)} if core else {}) | metrics


def _publish(job: Job, folder: Path) -> int | None:
    """The step of verl's last whole checkpoint. Unless tp knows of it, a requeued run looks stuck."""
    step = None
    with suppress(FileNotFoundError, ValueError):
        step = int((folder / "latest_checkpointed_iteration.txt").read_text())
    checkpoints = Checkpoints(job.dir)
    if step is not None and not (checkpoints.folder / f"step_{step}").exists():
        checkpoints.clear_drafts()
        checkpoints.draft(step).mkdir(parents=True)
        (checkpoints.draft(step) / "verl").symlink_to(f"../../{folder.name}/global_step_{step}")
        checkpoints.publish(step, {}, {"framework": "verl"})
        if keep := job.config.trainer.max_actor_ckpt_to_keep:
            checkpoints.prune(keep)
    return step

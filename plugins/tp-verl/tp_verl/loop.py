"""verl/grpo on one node. All nodes run Ray, and the first runs verl on it."""

import os
import sys
from statistics import fmean

from tp import InputError, Job
from tp.errors import JobError
from tp.process.reaper import kept
from tp.runs.checkpoints import Checkpoints
from tp.runs.metrics import read_metrics
from tp.runs.relay import Metrics, Relay
from tp_verl.checkpoints import VerlCheckpoints
from tp_verl.cluster import RayNode
from tp_verl.config import VerlConfig
from tp_verl.needs import require_flash_attention, reserved_cpus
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
    if config.entrypoint.startswith("verl."):
        if job.device != "cuda":
            raise JobError("verl needs GPUs; choose a profile such as h200:8")
        require_flash_attention(config)
    if job.init_from:
        raise InputError("--init-from: verl starts only from a Hugging Face model; export it, and use --model")
    folder = job.dir / "verl"
    shared = job.attempt.dir if job.attempt else job.dir
    folder.mkdir(exist_ok=True)
    command = [] if job.rank else [sys.executable, "-m", config.entrypoint, *overrides(job, folder)]
    # verl empties this file as it starts, so each attempt has its own.
    reports = shared / "reported.jsonl"
    finished = shared / "finished"
    cpus = reserved_cpus(config, job.config.cluster.gpus_per_node)
    node = RayNode(job, shared, {"VERL_FILE_LOGGER_PATH": str(reports)}, cpus)
    with node.running():
        if job.rank:
            node.wait(lambda: finished.name in os.listdir(shared))
            return
        keep = config.overridden("trainer.max_actor_ckpt_to_keep", config.trainer.max_actor_ckpt_to_keep)
        checkpoints = VerlCheckpoints(job.dir, folder, keep)
        job.rewind(checkpoints.resume() or -1)
        if config.steps:
            job.plan_steps(config.steps)
        relay = Relay(job, reports, with_tp_names)
        with kept(command, node.env, job.context.folder) as verl:

            def ended() -> bool:
                code = verl.poll()
                relay.poll()
                checkpoints.publish()
                return code is not None

            node.wait(ended)
        if verl.returncode:
            raise JobError(f"verl exited with status {verl.returncode}; see the log")
        require_last_step(job)
        finished.touch()


def with_tp_names(metrics: Metrics) -> Metrics:
    """verl's own names stay. It validates on each data source apart, and val/accuracy is their mean."""
    named = {ours: metrics[theirs] for theirs, ours in _NAMES.items() if theirs in metrics}
    core = [v for name, v in metrics.items() if name.startswith("val-core/") and "/mean@" in name and v is not None]
    return named | ({"val/accuracy": fmean(core)} if core else {}) | metrics


def require_last_step(job: Job) -> None:
    """verl exits with 0 also where its epochs ran out first, and has then not saved."""
    wanted = job.config.steps
    logged = [row["step"] for row in read_metrics(job.dir)]
    saved = Checkpoints(job.dir).latest()  # verl saves a step before it logs it, and may be killed in between
    reached = max([*logged, saved.step if saved else 0])
    only_validates = any("trainer.val_only=" in override for override in job.config.overrides)
    if wanted and reached < wanted and not only_validates:
        problem = f"verl ended at step {reached} of {wanted}, since its {job.config.epochs} epoch(s) had run out"
        raise JobError(f"{problem}; go on with `tp job resume {job.dir.name} -s trainer.total_epochs=null`")

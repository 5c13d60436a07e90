"""Takes one side's GRPO steps: ``python -m benchmarks.gpu_check.steps SIDE DEVICE SCRATCH``.

The work, the commands and the clock are those of `make bench`. The result goes to ``SCRATCH/SIDE.json``.
"""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path

from benchmarks.gpu_check.work import SIZES, prepared
from benchmarks.speed import run_tp, run_trl
from benchmarks.speed.report import Run
from benchmarks.speed.work import Task


def by_tp(task: Task, folder: Path) -> Run:
    stops = f"policy.generation.stop_token_ids={SIZES[task.device].stop_ids}"
    try:
        return run_tp.measure(task, folder, "local:1", [stops, "policy.precision=bfloat16"])
    finally:
        for log in folder.glob("runs/*/job.log"):
            print(log.read_text(errors="replace"))


def by_trl(task: Task, folder: Path) -> Run:
    changes = {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_max_model_length": task.work.length,
        "generation_kwargs": {"stop_token_ids": SIZES[task.device].stop_ids},
        # TRL pads every response to the step's longest. These two leave room for that in 80 GB.
        "vllm_gpu_memory_utilization": 0.2,
        "per_device_train_batch_size": 2,
    }
    return run_trl.measure(task, folder, 1, changes)


def main(side: str, device: str, scratch: Path) -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as other:  # so that this process holds nothing on the card
        task = other.submit(prepared, scratch, device).result()
    (folder := scratch / side).mkdir()
    run = {"tp": by_tp, "trl": by_trl}[side](task, folder)
    (scratch / f"{side}.json").write_text(json.dumps(asdict(run)))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))

"""The job of `tp eval --tasks`: standard benchmarks, through lm-eval's own vLLM backend."""

import math
import os
import shutil
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from tp.config.vllm_kwargs import merged
from tp.device import vllm as platform
from tp.device import world
from tp.errors import InputError
from tp.inference.weight_update import update_weights
from tp.results.code_tasks import runs_code
from tp.results.export import write_model
from tp.results.offline import use_cache_if_offline
from tp.results.reporting import report
from tp.results.tasks import Benchmarks
from tp.results.weights import FrozenPolicy, Weights
from tp.runs.job import Job
from tp.runs.log import say

_LENGTH = 4096


def fetch_tasks(names: tuple[str, ...], run_code: bool = False) -> Any:
    """Downloads the tasks' data, and returns their index. A name is one of lm-eval's own, or a task's YAML file."""
    from lm_eval.tasks import TaskManager

    if run_code:
        os.environ["HF_ALLOW_CODE_EVAL"] = "1"  # the metric code_eval asks for the same consent again
    # Indexing lm-eval's thousands of tasks takes a while.
    manager = TaskManager(include_defaults=not all(Path(name).is_file() for name in names))
    for name in names:
        if not Path(name).is_file() and name not in manager.all_tasks:
            close = get_close_matches(name, manager.all_tasks, n=1)
            raise InputError(
                f"lm-eval has no task {name}; " + (f"try {close[0]}" if close else "see `lm-eval ls tasks`")
            )
        try:
            needs_consent = not run_code and runs_code(name, manager.task_index)
            tasks = {} if needs_consent else manager.load(name)["tasks"]
        except Exception as error:  # a task is a program, and downloads its data
            raise InputError(f"lm-eval cannot load the task {name}: {' '.join(str(error).split())}") from None
        # A task that is written as a class says so only once it is loaded.
        needs_consent |= not run_code and any(getattr(task, "UNSAFE_CODE", False) for task in tasks.values())
        if needs_consent:
            risk = "runs code that the model writes, with your files and network and no sandbox"
            raise InputError(f"the task {name} {risk}; add --run-code to allow that")
    return manager


def run(job: Job) -> None:
    task = Benchmarks.of(job.dir)
    device = world.start(job.device)
    if use_cache_if_offline() and job.rank == 0:
        say("this node is offline, so the tasks' data is read from the cache")
    manager = fetch_tasks(task.tasks, task.run_code)
    names = list(task.tasks)
    weights = Weights.of(task.subject)
    folder = job.dir / "model" if weights.needs_writing else weights.folder
    if weights.needs_writing and job.rank == 0:
        folder.mkdir(exist_ok=True)
        write_model(weights, folder)
    world.barrier()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    length = task.length or min(_LENGTH, weights.shape.max_positions)
    options = platform.engine_options(job.device, folder, weights.shape, length, ranks=job.world_size)
    from lm_eval import simple_evaluate
    from lm_eval.models.vllm_causallms import VLLM

    # The ranks make up one engine, and each runs the same evaluation on it.
    model = VLLM(
        str(folder),
        dtype=world.precision("auto", device),
        distributed_executor_backend="external_launcher",
        **merged(options, task.subject.vllm_kwargs()),
    )
    step = weights.step
    metrics: dict[str, float] = {}
    job.rewind(-1)
    for split in ("eval", "eval/base")[: 1 + task.base]:
        if split == "eval/base":
            update_weights(model.model, FrozenPolicy(weights.base(), weights.shape, 0).weights(base=True))
            model.model.reset_prefix_cache()
        results = simple_evaluate(
            model,
            tasks=names,
            task_manager=manager,
            limit=task.limit,
            log_samples=True,
            confirm_run_unsafe_code=task.run_code,
        )
        if results is None:  # lm-eval answers on the first rank only
            continue
        for name, scores in results["results"].items():
            numbers = {key: value for key, value in scores.items() if isinstance(value, float)}
            metrics |= {f"{split}/{name}/{key.removesuffix(',none')}": value for key, value in numbers.items()}
        for name, samples in results["samples"].items():
            job.log_samples(step, (_sample(f"{split}/{name}", sample) for sample in samples))
    report(job, task.subject, step, {name: value for name, value in metrics.items() if math.isfinite(value)})
    world.barrier()
    if weights.checkpoint and job.rank == 0:
        shutil.rmtree(folder)


def _sample(split: str, sample: dict[str, Any]) -> dict[str, Any]:
    texts = {
        "prompt": sample["arguments"][0][0],
        "completion": str(sample["filtered_resps"]),
        "answer": sample["target"],
    }
    return {"split": split, **texts, **{name: sample[name] for name in sample["metrics"]}}

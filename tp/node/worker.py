"""The process in which a rank's method runs: ``python -m tp.node.worker RUN_DIR``."""

import faulthandler
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from tp.config.schema import Context
from tp.config.secrets import masked
from tp.errors import InputError, Interrupted, JobError
from tp.extend.loading import load
from tp.lab.resolve import resolve_on_node
from tp.node.kernel_order import order_kernels
from tp.node.placement import Placement
from tp.node.provenance import record_versions, require_pinned_inputs
from tp.node.step_lines import AlertLines, print_step
from tp.plan.choice import Choice, resolve_auto
from tp.process import gc_tuning
from tp.runs.disks import full_disk
from tp.runs.halving import Halving
from tp.runs.init_from import initial_weights
from tp.runs.job import Job, Listener
from tp.runs.records import Failure
from tp.runs.run import AttemptFolder, Run
from tp.runs.store import Sweep

_MOVED = {"tp.methods.selftest:run": "tp.node.selftest:run"}
"""Entries in the records of jobs that tp 0.1.0 queued."""


def main(run: Run) -> None:
    attempt = run.attempt(int(os.environ["TP_ATTEMPT"]))
    place = Placement.here(os.environ)
    gc_tuning.spare_imports()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    # Where a site sends no warning, SIGTERM starts the grace time of a pre-emption. So it means: save and stop.
    signal.signal(signal.SIGTERM, lambda *_: attempt.raise_flag("halt"))
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    try:
        method, job = _prepare(run, attempt, place)
        method(job)
        if job.rank >= job.world_size:
            _leave(0)
        gc_tuning.spare_exit()
    except Interrupted:
        attempt.raise_flag("interrupted")
        _leave(0)
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:
            return
        message, trace = explain(error, run.dir)
        attempt.free_reserve()
        with suppress(OSError):
            failure = Failure(rank=place.rank, node=place.node, time=time.time(), message=message, traceback=trace)
            failure.write(attempt.failure_path(place.rank))
        with suppress(OSError):
            sys.stderr.write(f"{trace}tp: rank {place.rank} on {place.node}: {message}\n")
        _leave(1)


def _prepare(run: Run, attempt: AttemptFolder, place: Placement) -> tuple[Callable[[Job], object], Job]:
    if run.record.entry:
        entry = _MOVED.get(run.record.entry, run.record.entry)
        config = None
        context = Context(run.dir, run.dir)
        framework = None
    else:
        resolved = resolve_on_node(run.home / "snapshot", run.launch.inputs)
        resolved.experiment.lock.check_framework(resolved.recipe)
        entry = resolved.recipe.run
        config = resolved.config
        context = resolved.context
        if run.launch.plan:
            config = resolve_auto(config, Choice(**run.launch.plan["choice"]))
        os.environ.update({name: value for name, value in resolved.env.items() if name not in run.launch.exported})
        framework = resolved.recipe.framework
        if place.rank == 0:
            require_pinned_inputs(run, resolved)
    if place.rank == 0:
        record_versions(run, attempt, framework)
    trainers = place.world_size - context.samplers
    os.environ["WORLD_SIZE"] = str(trainers)
    entry = entry if place.rank < trainers else "tp.inference.pool_rank:run"
    if run.launch.device == "cuda" and place.rank < trainers:
        order_kernels(config)  # before the engines are imported, which may start CUDA
    rule = Sweep(run.home).record().early_stop if run.record.sweep else None
    listeners: list[Listener] = [print_step, AlertLines(run.id)]
    # A run that is resumed by name after its early stop is one that the user wants to see finish.
    if rule and not _was_pruned(run):
        listeners.append(Halving(run, attempt, rule))
    job = Job(
        config=config,
        context=context,
        dir=run.dir,
        rank=place.rank,
        world_size=trainers,
        local_rank=place.local_rank,
        samplers=context.samplers,
        device=run.launch.device,
        init_from=initial_weights(run),
        trace=run.launch.trace,
        attempt=attempt,
        pulse=Path(os.environ["TP_PULSE"]),
        listeners=listeners,
    )
    try:
        return load(entry), job
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "megatron", "vllm", "transformers"):
            raise
        fix = "run `pip install 'tp-slurm[train]'`, or name another python in the profile"
        raise JobError(f"{sys.executable} has no {error.name}; {fix}") from None


def _was_pruned(run: Run) -> bool:
    return any(attempt.outcome == "pruned" for attempt in run.history().attempts)


def explain(error: BaseException, run_dir: Path | None = None) -> tuple[str, str]:
    """One line and, for an error that tp did not word itself, the traceback."""
    if isinstance(error, InputError | JobError):
        return masked(str(error)), ""
    return masked(full_disk(error, run_dir) or _describe(error)), masked("".join(traceback.format_exception(error)))


def _describe(error: BaseException) -> str:
    name = type(error).__name__
    text = " ".join(str(error).split())[:500]
    if name == "OutOfMemoryError":
        return f"out of GPU memory; use more GPUs, more parallelism or fewer tokens in a micro-batch. {text}"
    return f"{name}: {text}" if text else name


def _leave(code: int) -> NoReturn:
    """Without Python's shutdown, which waits for threads and for collectives that will never finish."""
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(code)


if __name__ == "__main__":
    main(Run(Path(sys.argv[1])))

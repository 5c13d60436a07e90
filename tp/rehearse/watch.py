"""Starts a rehearsal, holds it to its share of the login node, and clears up after it."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from tp.cluster import toolchain
from tp.errors import InputError
from tp.lab import snapshot
from tp.lab.resolve import Resolved
from tp.loop.undeclared import as_method
from tp.node.placement import IDLE_THREADS
from tp.plan.choice import Choice
from tp.plan.workload import GIB
from tp.process.children import Child
from tp.rehearse.miniature import small_choice
from tp.rehearse.report import CORES, RehearsalSpec, ReportLine, Scratch

MEMORY = 8 * GIB
PATIENCE = 1200


def rehearse(resolved: Resolved, planned: Choice) -> Generator[ReportLine, None, None]:
    """The report, line by line as it comes. It ends with the first failure, or with what the rehearsal took."""
    if as_method(resolved.config) is None:
        raise InputError(f"{resolved.recipe.name} does not run on tp's trainer, so it cannot be rehearsed; submit it")
    if problem := toolchain.mixed_builds():
        raise InputError(problem)
    ranks = min(CORES, resolved.context.devices or 1)
    with tempfile.TemporaryDirectory(prefix="tp-rehearsal-", ignore_cleanup_errors=True) as folder:
        scratch = Scratch(Path(folder))
        choice = small_choice(planned, ranks)
        taken = snapshot.take(resolved.experiment, scratch.snapshot)
        yield ReportLine(check="snapshot", detail="; ".join([f"{taken.size / 1e3:,.0f} kB", *taken.notices]))
        split = [name.upper() for name in ("tp", "pp", "ep", "cp") if getattr(choice, name) > 1] or ["DP"]
        yield ReportLine(check="layout", detail=f"{split[0]} 2, on two CPU ranks" if ranks > 1 else "one CPU rank")
        RehearsalSpec(inputs=resolved.inputs, ranks=ranks, choice=choice).write(scratch.dir / "spec.json")
        with (scratch.dir / "log").open("wb") as log:
            command = [sys.executable, "-u", "-P", "-m", "tp.rehearse.stage", folder]
            environment = _environment(resolved, scratch, ranks)
            stage = Child(command, environment, orphaned=signal.SIGTERM, stdout=log, stderr=subprocess.STDOUT)
        try:
            yield from _follow(stage, scratch)
        finally:
            members = _members(stage)
            stage.end()
            for member in members:  # rewards and environments have process groups of their own
                with suppress(psutil.Error):
                    member.kill()


def _environment(resolved: Resolved, scratch: Scratch, ranks: int) -> dict[str, str]:
    """The job's own, but for what says that it has GPUs, a network card or no internet."""
    own = {name: value for name, value in resolved.env.items() if not name.endswith("_OFFLINE")}
    per_node = resolved.context.devices_per_node or 1
    return {
        **IDLE_THREADS,
        **os.environ,
        **own,
        "TUNEPLANE_CLUSTER_NUM_NODES": str((resolved.context.devices or 1) // per_node),
        "TUNEPLANE_CLUSTER_GPUS_PER_NODE": str(per_node),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": str(CORES // ranks),
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        **dict.fromkeys(["MASTER_ADDR", "VLLM_HOST_IP"], "127.0.0.1"),
        "GLOO_SOCKET_IFNAME": "lo",
        **dict.fromkeys(["TMPDIR", "VLLM_CACHE_ROOT"], str(scratch.dir)),
    }


def _follow(stage: Child, scratch: Scratch) -> Iterator[ReportLine]:
    start = time.monotonic()
    told = 0
    peak = 0
    while True:
        over = stage.ended(within=1)
        for entry in scratch.entries()[told:]:
            told += 1
            yield entry
            if entry.status == "failed":
                return
        seconds = time.monotonic() - start
        peak = max(peak, sum(map(_memory, _members(stage))))
        if peak > MEMORY:
            trouble = f"it took over {MEMORY // GIB} GiB; shorten the rows with -s, or see what a reward holds"
        elif over and stage.returncode:
            trouble = f"it ended with status {stage.returncode}"
        elif over:
            figures = {"seconds": round(seconds, 1), "memory_gib": round(peak / GIB, 2)}
            yield ReportLine(check="resources", detail=f"{seconds:.0f} s and {peak / GIB:.1f} GiB", figures=figures)
            return
        elif seconds > PATIENCE:
            trouble = f"it has not ended in {PATIENCE // 60} minutes; see what the step after the last one waits for"
        else:
            continue
        log = (scratch.dir / "log").read_text(errors="replace")
        yield ReportLine(check="resources", status="failed", detail=trouble, traceback=log[-4000:] * over)
        return


def _members(stage: Child) -> list[psutil.Process]:
    with suppress(psutil.Error):
        if stage.returncode is None:
            leader = psutil.Process(stage.pid)
            return [leader, *leader.children(recursive=True)]
    return []


def _memory(member: psutil.Process) -> int:
    """Its own, and its share of what the forks have in common."""
    try:
        return int(member.memory_full_info().pss)
    except psutil.Error:
        return 0

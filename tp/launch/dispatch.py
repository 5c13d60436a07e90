"""Starts runs whose folders are ready: as a Slurm job, as the arrays of a sweep, or on this machine."""

import dataclasses
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tp.cluster import dependents, slurm, toolchain
from tp.cluster.caches import follow_caches
from tp.cluster.durations import parse_duration
from tp.cluster.patience import for_seconds, patiently
from tp.cluster.profiles import Profile
from tp.cluster.script import Array, Script
from tp.cluster.slurm import JobId
from tp.errors import InputError, JobError
from tp.extend.recipe import Recipe
from tp.lab.lab import Lab
from tp.process.children import Child
from tp.runs.files import replace
from tp.runs.lookup import look_up, note_launch
from tp.runs.records import Launch, Unconfirmed
from tp.runs.run import Run
from tp.runs.status import status
from tp.runs.store import RunStore

if TYPE_CHECKING:  # submitit is slow to import
    from tp.cluster.sbatch import Forecast

_PATIENCE = 60
"""Seconds for which a question waits for a busy controller."""


def use_caches(profile: Profile) -> None:
    """What is downloaded here must land where the nodes will look."""
    follow_caches(profile.site)


@dataclass(frozen=True, kw_only=True)
class Queueing:
    """The flags that say where and when a job runs."""

    flags: dict[str, str] = field(default_factory=dict)
    """``time``, ``partition`` and ``account``, where given."""
    after: str | None = None
    trace: bool = False

    def dispatch(
        self, lab: Lab, profile: Profile, max_parallel: int | None = None, recipe: Recipe | None = None
    ) -> "Dispatch":
        use_caches(profile)
        store = RunStore(lab.runs)
        flags = self._with_clusters(profile)
        profile = profile.with_flags(flags)
        before = self._run_to_follow(store, profile)
        awaited = before and _awaited_launch(before)
        return Dispatch(
            profile=_beside(profile, awaited, self.after or "") if awaited else profile,
            lab=lab.root,
            store=store,
            flags=flags,
            dependency=f"afterok:{awaited.job}" if awaited else None,
            after=before,
            max_parallel=max_parallel,
            recipe=recipe,
            trace=self.trace,
        )

    def _with_clusters(self, profile: Profile) -> dict[str, str]:
        """The shell's clusters count where the profile names none. As one of the flags, they outlast a resume."""
        flags = {name: value for name, value in self.flags.items() if name != "clusters"}
        clusters = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS") or self.flags.get("clusters")
        if clusters and not profile.local and not profile.site.named_clusters:
            flags["clusters"] = clusters
        return flags

    def _run_to_follow(self, store: RunStore, profile: Profile) -> Run | None:
        if self.after is None:
            return None
        before = store.find(self.after)
        found = status(before)
        if found.state == "completed":
            return None
        if not found.active:
            raise InputError(f"--after {before.id}: that run has {found.state}; resume it first, or drop --after")
        if profile.local or not (before.launch.job or before.launch.unconfirmed):
            raise InputError(f"--after {before.id}: only a Slurm job can wait, and only for another; let it end first")
        return before


def _awaited_launch(run: Run) -> Launch:
    launch = run.launch if run.launch.job else look_up([run.launch])[0].launch
    if not launch.job:
        raise JobError(f"--after {run.id}: Slurm has not told that run's job yet; try again when `squeue` works")
    return launch


def _beside(profile: Profile, awaited: Launch, name: str) -> Profile:
    """A job can wait only for one on its own cluster."""
    wanted = profile.site.named_clusters
    if not wanted and not awaited.cluster:
        return profile
    cluster = awaited.cluster or patiently(slurm.default_cluster, for_seconds(_PATIENCE))
    if wanted and wanted != "all" and cluster not in wanted.split(","):
        raise InputError(
            f"--after {name}: that run is on the cluster {cluster}, and a job on {wanted} cannot wait for it; "
            f"submit to {cluster}, or let it end first"
        )
    return profile.with_flags({"clusters": cluster})


@dataclass(frozen=True, kw_only=True)
class Dispatch:
    profile: Profile
    lab: Path
    store: RunStore
    flags: dict[str, str]
    dependency: str | None = None
    after: Run | None = None
    """The run whose job ``dependency`` names."""
    max_parallel: int | None = None
    recipe: Recipe | None = None
    trace: bool = False

    def require_scheduler(self) -> None:
        if not self.profile.local and not (shutil.which("sbatch") and shutil.which("srun")):
            raise InputError("sbatch is not on PATH; submit from a login node of the cluster, or use --profile local")

    def torch_warnings(self) -> list[str]:
        """Only where the ranks will run this Python, whose packages are known here."""
        site = self.profile.site
        if self.profile.device == "cpu" or site.python or site.container or not toolchain.torch_is_for_cpus():
            return []
        return [f"warning: torch here is a build for CPUs, so it cannot use the GPUs; {toolchain.cuda_torch_fix()}"]

    def require_arrays(self) -> None:
        if self.profile.local:
            raise InputError(
                f"a sweep is a Slurm array, and the profile {self.profile.name} runs here; try cpu or h200"
            )

    def launch(self, inputs: dict[str, Any] | None = None) -> Launch:
        """The record of a launch, which lacks only its job's id."""
        profile, site = self.profile, self.profile.site
        return Launch(
            time=time.time(),
            user=slurm.current_user(),
            profile=profile.spec,
            device=profile.device,
            nodes=profile.nodes,
            devices_per_node=profile.devices_per_node,
            per_node=bool(self.recipe and self.recipe.per_node),
            device_memory_gib=site.device_memory_gib,
            hang_timeout=parse_duration(site.hang_timeout) if site.hang_timeout else None,
            warning=parse_duration(site.warning),
            max_restarts=site.max_restarts,
            inputs=inputs or {},
            trace=self.trace,
            exported=tuple(site.env),
            site=self.flags,
            local=profile.local,
        )

    def script(self, name: str, folder: Path, size: int | None = None, dependency: str | None = None) -> str:
        return Script(
            name=name,
            folder=folder,
            profile=self.profile,
            lab=self.lab,
            runs=self.store.dir,
            array=Array(size, self.max_parallel) if size else None,
            dependency=dependency or self._dependency_now(),
            recipe=self.recipe,
        ).render()

    def array_script(self, home: Path, size: int) -> str:
        """For a dry run, which does not ask Slurm whether the array must be split."""
        return self.script(home.name, _next_array_folder(home), size)

    def forecast(self, script: str) -> "Forecast":
        from tp.cluster.sbatch import Forecast, forecast

        return Forecast() if self.profile.local or self.dependency else forecast(script)

    def queue(self, run: Run, *, attached: bool) -> None:
        """Renders the run's script and starts it. An ``attached`` local run stops when this process dies."""
        script = self.script(run.id, run.dir)
        replace(run.dir / "job.sbatch", script)
        if not self.profile.local:
            self._send(script, [run], array=False)
            return
        with run.log.open("ab") as log:
            command = ["bash", str(run.dir / "job.sbatch")]
            orphaned = signal.SIGTERM if attached else None
            shell = Child(command, orphaned=orphaned, stdout=log, stderr=subprocess.STDOUT)
        note_launch(run, host=socket.gethostname(), pid=shell.pid, time=time.time())

    def queue_arrays(self, home: Path, runs: Sequence[Run]) -> None:
        """Element N of an array finds its run through the link ``arrays/K/N``, so any runs can share an array."""
        clusters = [name for name in (self.profile.site.named_clusters or "").split(",") if name not in ("", "all")]
        size = patiently(lambda: slurm.max_array_size(*clusters), for_seconds(_PATIENCE))
        dispatch = self
        turn = None
        if size < 1:
            raise InputError("this cluster allows no job arrays (MaxArraySize=0); submit the runs one by one")
        for start in range(0, len(runs), size):
            part = runs[start : start + size]
            folder = _next_array_folder(home)
            folder.mkdir(parents=True)
            for index, run in enumerate(part):
                (folder / str(index)).symlink_to(f"../../../../{run.id}")
            dependency = ",".join(filter(None, [self._dependency_now(), turn]))
            script = dispatch.script(home.name, folder, len(part), dependency)
            for run in part:
                replace(run.dir / "job.sbatch", script)
            job = self._send(script, part, array=True)
            if self.max_parallel:  # the limit holds within one array, so the arrays take turns, on one cluster
                turn = f"afterany:{job.number}"
                if job.cluster:
                    dispatch = dataclasses.replace(self, profile=self.profile.with_flags({"clusters": job.cluster}))

    def _send(self, script: str, runs: Sequence[Run], *, array: bool) -> JobId:
        from tp.cluster.sbatch import NoAnswer, sbatch

        indices: Sequence[int | None] = range(len(runs)) if array else [None]
        try:
            job = JobId.parse(sbatch(script))
        except NoAnswer as error:
            for run, index in zip(runs, indices, strict=True):
                note_launch(run, unconfirmed=Unconfirmed(mark=error.mark, clusters=error.clusters, index=index))
            name = (runs[0].record.sweep if array else None) or runs[0].id
            raise JobError(f"{error}; {name} is kept, and `tp job status {name}` tells once Slurm answers") from None
        for run, index in zip(runs, indices, strict=True):
            note_launch(run, job=job.element(index), cluster=job.cluster)
        self._catch_up(script, job.cluster)
        return job

    def _dependency_now(self) -> str | None:
        """The run to follow may have gone on in a new job while this one's inputs were downloaded."""
        job = self.after and Run(self.after.dir).launch.job
        return f"afterok:{job}" if job else self.dependency

    def _catch_up(self, script: str, cluster: str | None) -> None:
        """Or it may have done so just before this job reached the queue, too early to take this job along."""
        sent = re.search(r"^#SBATCH --dependency=afterok:(\w+)", script, re.MULTILINE)
        new = self.after and Run(self.after.dir).launch.job
        if sent and new and sent[1] != new:
            patiently(lambda: dependents.redirect(slurm.current_user(), sent[1], new, cluster), for_seconds(_PATIENCE))


def _next_array_folder(home: Path) -> Path:
    return next(folder for number in count() if not (folder := home / "arrays" / str(number)).exists())


def submitted(run: Run) -> bool:
    """Also where it may have been."""
    return bool(run.launch.job or run.launch.pid or run.launch.unconfirmed)

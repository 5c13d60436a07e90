"""Starts runs whose folders are ready: as a Slurm job, as the arrays of a sweep, or on this machine."""

import os
import pwd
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

from tp.cluster import slurm, toolchain
from tp.cluster.durations import parse_duration
from tp.cluster.profiles import Profile
from tp.cluster.script import Array, Script
from tp.errors import InputError
from tp.extend.recipe import Recipe
from tp.lab.lab import Lab
from tp.process.children import Child
from tp.runs.files import replace
from tp.runs.records import Launch
from tp.runs.run import Run
from tp.runs.status import status
from tp.runs.store import RunStore

if TYPE_CHECKING:  # submitit is slow to import
    from tp.cluster.sbatch import Forecast

_CACHES = ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")


def use_caches(profile: Profile) -> None:
    """What is downloaded here must land where the nodes will look."""
    os.environ.update({name: profile.env[name] for name in _CACHES if name in profile.env})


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
        return Dispatch(
            profile=profile.with_flags(self.flags),
            lab=lab.root,
            store=store,
            flags=self.flags,
            dependency=self._dependency(store, profile),
            max_parallel=max_parallel,
            recipe=recipe,
            trace=self.trace,
        )

    def _dependency(self, store: RunStore, profile: Profile) -> str | None:
        if self.after is None:
            return None
        before = store.find(self.after)
        found = status(before)
        if found.state == "completed":
            return None
        if not found.active:
            raise InputError(f"--after {before.id}: that run has {found.state}; resume it first, or drop --after")
        if profile.local or not before.launch.job:
            raise InputError(f"--after {before.id}: only a Slurm job can wait, and only for another; let it end first")
        return f"afterok:{before.launch.job}"


@dataclass(frozen=True, kw_only=True)
class Dispatch:
    profile: Profile
    lab: Path
    store: RunStore
    flags: dict[str, str]
    dependency: str | None = None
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
            user=_user(),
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
            dependency=dependency or self.dependency,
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
        from tp.cluster.sbatch import sbatch

        script = self.script(run.id, run.dir)
        replace(run.dir / "job.sbatch", script)
        if not self.profile.local:
            _note(run, job=sbatch(script))
            return
        with run.log.open("ab") as log:
            command = ["bash", str(run.dir / "job.sbatch")]
            orphaned = signal.SIGTERM if attached else None
            shell = Child(command, orphaned=orphaned, stdout=log, stderr=subprocess.STDOUT)
        _note(run, host=socket.gethostname(), pid=shell.pid, time=time.time())

    def queue_arrays(self, home: Path, runs: Sequence[Run]) -> None:
        """Element N of an array finds its run through the link ``arrays/K/N``, so any runs can share an array."""
        from tp.cluster.sbatch import sbatch

        size = slurm.max_array_size()
        dependency = self.dependency
        if size < 1:
            raise InputError("this cluster allows no job arrays (MaxArraySize=0); submit the runs one by one")
        for start in range(0, len(runs), size):
            part = runs[start : start + size]
            folder = _next_array_folder(home)
            folder.mkdir(parents=True)
            for index, run in enumerate(part):
                (folder / str(index)).symlink_to(f"../../../../{run.id}")
            script = self.script(home.name, folder, len(part), dependency)
            job = sbatch(script)
            for index, run in enumerate(part):
                _note(run, job=f"{job}_{index}")
                replace(run.dir / "job.sbatch", script)
            if self.max_parallel:  # the limit holds within one array, so the arrays take turns
                dependency = ",".join(filter(None, [self.dependency, f"afterany:{job}"]))


def _next_array_folder(home: Path) -> Path:
    return next(folder for number in count() if not (folder := home / "arrays" / str(number)).exists())


def submitted(run: Run) -> bool:
    return bool(run.launch.job or run.launch.pid)


def _note(run: Run, **handle: object) -> None:
    *earlier, last = run.record.launches
    run.save(run.record.but(launches=(*earlier, last.but(**handle))))


def _user() -> str:
    """For `squeue -u`. $USER can be another's after su."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())

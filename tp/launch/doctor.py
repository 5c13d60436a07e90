"""`tp doctor`'s checks on the login node."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from pydantic import ValidationError

from tp import __version__
from tp.cluster import slurm, toolchain
from tp.cluster.check import Check
from tp.cluster.disks import Disk
from tp.cluster.slurm import SlurmError
from tp.config.schema import NotKnownYet
from tp.errors import InputError
from tp.extend.options import ComponentConfig
from tp.lab.lab import Lab
from tp.lab.resolve import resolve
from tp.node.checks import sandbox_need
from tp.sandbox.config import SandboxOptions

_ENGINES = ("torch", "megatron-core", "vllm", "transformers")


def check_site(runs: Path | None, *, with_slurm: bool = True) -> Iterator[Check]:
    yield Check("tp", "ok", f"{__version__}, on Python {sys.version.split()[0]} at {sys.executable}")
    if with_slurm:
        yield from _slurm()
    yield _folder(runs) if runs else Check("runs", "warning", "this is not a lab; make one with `tp init`")
    yield from map(_engine, _ENGINES)
    if problem := toolchain.mixed_builds():
        yield Check("builds", "failed", problem)


def check_sandbox(lab: Lab | None) -> Check:
    """On this machine, and with no profile's image. It fails where one of the lab's experiments would be refused."""
    if (need := sandbox_need()).met:
        return Check(need.name, "ok", need.detail)
    if users := sandbox_users(lab):
        return Check(need.name, "failed", f"{need.detail}. Until then tp refuses to train {', '.join(users)} here")
    return Check(need.name, "note", f"{need.detail}. Only the reward code and the environment python need one")


def sandbox_users(lab: Lab | None) -> list[str]:
    names = []
    for experiment in lab.experiments() if lab else ():
        with suppress(InputError, NotKnownYet, ValidationError):  # `tp validate` is for that
            resolved = resolve(experiment, None, (), False)
            components = [one for one in resolved.sections.values() if isinstance(one, ComponentConfig)]
            options = [one.find(resolved.context)[1].model_validate(one.options) for one in components]
            if any(isinstance(one, SandboxOptions) and one.sandbox != "none" for one in options):
                names.append(experiment.name)
    return names


def _slurm() -> Iterator[Check]:
    if missing := [name for name in ("sbatch", "srun", "squeue", "scontrol", "scancel") if not shutil.which(name)]:
        yield Check("slurm", "warning", f"{', '.join(missing)} not on PATH, so only --profile local works here")
        return
    try:
        partitions = slurm.call("sinfo", "-h", "-o", "%P", timeout=15).split()
        version = slurm.call("sinfo", "--version").strip()
    except SlurmError as error:
        yield Check("slurm", "failed", f"{error}; only --profile local works until that is mended")
        return
    yield Check("slurm", "ok", f"{version}, with the partitions {', '.join(partitions)}")
    try:
        slurm.call("sacct", "-nX", "-j", "1", "-o", "JobID", timeout=15)
        yield Check("sacct", "ok", "Slurm remembers how jobs ended")
    except SlurmError:
        yield Check("sacct", "warning", "no accounting, so why an old job ended is read from its log")


def _folder(runs: Path) -> Check:
    disk = Disk.under(runs)
    try:
        with tempfile.TemporaryFile(dir=disk.folder) as file:
            file.write(b"tp")
    except OSError as error:
        return Check("runs", "failed", f"cannot write to {runs}: {error.strerror}; set TP_RUNS_DIR elsewhere")
    free = disk.free_bytes / 2**30
    place = f"{runs} ({disk.kind}, {free:.0f} GiB free)"
    if disk.node_local and shutil.which("sbatch"):
        return Check("runs", "warning", f"{place} looks local to this machine; if nodes can't see it, set TP_RUNS_DIR")
    if free < 50:
        return Check("runs", "warning", f"{place} is small for checkpoints; set TP_RUNS_DIR to scratch storage")
    if doubt := disk.quota_doubt():
        return Check("runs", "note", f"{place}, but {doubt}")
    return Check("runs", "ok", place)


def _engine(name: str) -> Check:
    """From the package's metadata: importing the engines takes a minute on a login node."""
    fix = "run `pip install 'tp-slurm[train]'`, or name a Python that has it in the profile"
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        return Check(name, "warning", f"not installed; {fix}")
    pins = (line.partition(";")[0].strip() for line in metadata.requires("tp-slurm") or ())
    tested = next((pin.removeprefix(f"{name}==") for pin in pins if pin.startswith(f"{name}==")), None)
    if tested and version.partition("+")[0] != tested:
        return Check(name, "warning", f"{version}, but tp is tested with {tested}; {fix}")
    return Check(name, "ok", version)

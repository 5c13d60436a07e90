"""Finds a profile such as ``h200:16``, and works out its nodes."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from tp.cluster.gpus import visible_gpus
from tp.cluster.site import Site
from tp.config.node import Node
from tp.config.reader import load, read_yaml
from tp.errors import InputError, suggest


@dataclass(frozen=True, kw_only=True)
class Profile:
    name: str
    nodes: int
    devices_per_node: int
    """As many as the job uses, which may be fewer than a node has."""
    device: Literal["cuda", "cpu"]
    site: Site
    paths: tuple[Path, ...]
    """Its file, then those that it inherits from."""
    allocated: bool = False
    """A local profile that reaches the nodes of salloc's allocation through srun."""
    samplers: int = 0
    """How many of the devices, the last, are a separate rollout pool."""

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def spec(self) -> str:
        if self.samplers:
            return f"train={self.name}:{self.devices - self.samplers},rollout={self.name}:{self.samplers}"
        return f"{self.name}:{self.devices}"

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def env(self) -> dict[str, str]:
        return self.site.variables

    @property
    def config(self) -> list[Node]:
        """Its layers of experiment settings, lowest first."""
        return [layer for path in reversed(self.paths) if (layer := read_yaml(path).get(["config"]))]

    @property
    def local(self) -> bool:
        return self.site.scheduler == "local"

    def with_flags(self, flags: dict[str, str]) -> "Profile":
        """Applies ``--time``, ``--partition`` and ``--account``, and the clusters that were chosen elsewhere."""
        if flags and self.local:
            raise InputError(
                f"--{next(iter(flags))} is for Slurm's queue, which the profile {self.name} skips; drop it"
            )
        try:
            Site.model_validate(flags)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"--{first['loc'][0]}: {first['msg'].removeprefix('Value error, ')}") from None
        return replace(self, site=self.site.model_copy(update=flags))


def profile_folders(lab: Path | None) -> list[Path]:
    site = [Path(folder).expanduser() for folder in os.environ.get("TP_PROFILE_PATH", "").split(os.pathsep) if folder]
    return [*([lab / "profiles"] if lab else []), *site, Path(str(files("tp.profiles")))]


def profile_names(lab: Path | None) -> list[str]:
    found = (file for folder in profile_folders(lab) for file in folder.glob("*.y*ml"))
    return sorted({file.stem for file in found if file.suffix in (".yaml", ".yml") and not file.name.startswith(".")})


def find_profile(spec: str, lab_root: Path | None) -> Profile:
    """Without a count it is a node's GPUs, or one CPU rank. With a pool it is ``train=SPEC,rollout=SPEC``."""
    if re.search(r":[0-9]+\.\.[0-9]", spec):
        fix = "here, give one size. With async_grpo, a range such as h200:8..64 also chooses the pool"
        raise InputError(f"--profile {spec}: a range stands alone, and is for `tp plan` and `tp submit`; {fix}")
    if "=" in spec or "," in spec:
        return _with_pool(spec, lab_root)
    match = re.fullmatch(r"(\w[\w.-]*)(?::([1-9][0-9]{0,5}))?", spec)
    if not match:
        raise InputError(f"--profile {spec!r}: write NAME or NAME:COUNT, with at least 1 device, such as h200:8")
    name = match[1]
    count = int(match[2]) if match[2] else None
    site, paths = read_site(name, lab_root)
    if site.scheduler == "local":
        return _local(name, count, site, paths)
    if site.device == "auto":
        raise InputError(f"{paths[0]}: device: auto needs scheduler: local; write cuda or cpu")
    if site.memory_option == "mem-per-gpu" and (site.device == "cpu" or site.gpu_option == "none"):
        raise InputError(f"{paths[0]}: memory_option: mem-per-gpu needs a job that asks for GPUs; write mem")
    if site.memory_option == "mem-per-cpu" and site.memory_per_device and not site.cpus_per_device:
        raise InputError(f"{paths[0]}: memory_option: mem-per-cpu divides the memory among CPUs; set cpus_per_device")
    count = count or (site.devices_per_node if site.device == "cuda" else 1)
    nodes = _nodes(name, count, site.devices_per_node)
    return Profile(name=name, nodes=nodes, devices_per_node=count // nodes, device=site.device, site=site, paths=paths)


def _with_pool(spec: str, lab: Path | None) -> Profile:
    """One allocation, which is requeued as a whole."""
    parts = [part.partition("=") for part in spec.split(",")]
    typed = " ".join(f"--profile {''.join(part)}" for part in parts)
    if sorted(role + equals for role, equals, _ in parts) != ["rollout=", "train="] or spec.count("=") > 2:
        raise InputError(f"{typed}: give one profile, or two as in --profile train=h200:8 --profile rollout=h200:8")
    rollout, train = (_share(own, lab) for _, _, own in sorted(parts))
    if train[0] != rollout[0]:
        raise InputError(f"{typed}: the two are one Slurm job, so they need one profile; use {train[0]} for both")
    try:
        return replace(find_profile(f"{train[0]}:{train[1] + rollout[1]}", lab), samplers=rollout[1])
    except InputError as error:
        raise InputError(f"{typed}: together they are {str(error).removeprefix('--profile ')} in all") from None


def _share(spec: str, lab: Path | None) -> tuple[str, int]:
    """Its count need not be whole nodes."""
    name, _, count = spec.partition(":")
    profile = find_profile(name if re.fullmatch("[1-9][0-9]{0,4}", count) else spec, lab)
    return name, int(count or profile.devices)


def read_site(name: str, lab: Path | None) -> tuple[Site, tuple[Path, ...]]:
    """A key replaces the inherited one, but ``env`` and ``config`` merge."""
    chain = list(_lineage(name, lab))
    whole = Site()
    for _, site in reversed(chain):
        own: dict[str, Any] = {key: value for key, value in site if key in site.model_fields_set}
        if site.config and not isinstance(site.config.to_data(), dict | None):
            raise InputError(f"{site.config.place}: config takes a mapping of experiment settings, as in config.yaml")
        whole = whole.model_copy(update=own | {"env": whole.env | site.env})
    return whole, tuple(path for path, _ in chain)


def _lineage(name: str, lab: Path | None) -> Iterator[tuple[Path, Site]]:
    """A file that inherits its own name gets the next of that name, so a lab's h200 can adjust the built-in one."""
    seen: list[Path] = []
    wanted: str | None = name
    while wanted is not None:
        found = (folder / f"{wanted}{suffix}" for folder in profile_folders(lab) for suffix in (".yaml", ".yml"))
        candidates = [file.resolve() for file in found if os.path.isfile(file)]
        path = next((file for file in candidates if file not in seen), None)
        if path is None and candidates:
            cycle = " ▶ ".join([*(file.stem for file in seen), wanted])
            raise InputError(f"{seen[-1]}: profiles inherit in a circle ({cycle}); remove one `inherits`")
        if path is None:
            place = f"{seen[-1]}: it inherits an " if seen else ""
            raise InputError(f"{place}unknown profile {wanted}; {suggest(wanted, profile_names(lab))}")
        site = load(path, Site)
        if not site.model_fields_set:
            raise InputError(f"{path}: the profile is empty; delete it, or start it with a line like `inherits: h200`")
        yield path, site
        seen.append(path)
        wanted = site.inherits


def _nodes(name: str, count: int, per_node: int) -> int:
    if count > per_node and count % per_node:
        fewer = count // per_node * per_node
        raise InputError(
            f"--profile {name}:{count}: a node has {per_node} devices, and a job on several nodes takes them whole; "
            f"use {name}:{fewer} or {name}:{fewer + per_node}"
        )
    return max(1, count // per_node)


def _local(name: str, count: int | None, site: Site, paths: tuple[Path, ...]) -> Profile:
    held = int(os.environ.get("SLURM_JOB_NUM_NODES", "0")) if "SLURM_JOB_ID" in os.environ else 0
    allocated = held > 1 or (held == 1 and "SLURMD_NODENAME" not in os.environ)
    gpus = 0 if site.device == "cpu" else _allocated_gpus() if allocated else len(visible_gpus())
    held = held if allocated else 1
    if site.device == "cuda" and not gpus:
        raise InputError(f"the profile {name} needs GPUs, and there are none here; use --profile local")
    count = count or gpus * held or 1
    if gpus and count > gpus * held:
        raise InputError(f"--profile {name}:{count}: there are only {gpus * held} GPUs here; use {name}:{gpus * held}")
    nodes = _nodes(name, count, gpus) if gpus else held if count % held == 0 else 1
    device: Literal["cuda", "cpu"] = "cuda" if gpus else "cpu"
    shape = {"nodes": nodes, "devices_per_node": count // nodes}
    return Profile(name=name, **shape, device=device, site=site, paths=paths, allocated=allocated)


def _allocated_gpus() -> int:
    """On each node of the allocation. salloc's shell is on the login node, where no variable tells."""
    from tp.cluster import slurm

    details = slurm.call("scontrol", "show", "job", "--details", os.environ["SLURM_JOB_ID"])
    nodes = re.findall(r"^\s+Nodes=.* GRES=(.*)$", details, re.MULTILINE)
    return min((sum(map(int, re.findall(r"gpu(?::[^:(,]+)?:(\d+)", gres))) for gres in nodes), default=0)

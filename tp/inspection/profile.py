"""The profile, as far as it can be seen from here. A node may see more, so most of this only warns."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path

from tp.cluster.caches import caches_of, caches_set_by
from tp.cluster.cards import card_memory_gib, is_mig
from tp.cluster.durations import parse_duration
from tp.cluster.profiles import Profile
from tp.cluster.site import mebibytes

_NODE_LOCAL = ("/tmp", "/dev/shm", "/var/tmp")
_TO_START_GPUS = 600
_LEAST_MEBIBYTES = {"cuda": 8192, "cpu": 1024}
_LARGER_VARIANT = 1.25
"""Some kinds of card also come with more memory, such as the H100 NVL."""
_SOURCED = re.compile(r"\s*(?:source|\.)\s+([/~][^\s$;&|]+)\s*")


def nodes_differ(profile: Profile) -> bool:
    """Whether the ranks may have packages that this Python lacks."""
    site = profile.site
    return bool(site.python or site.container or site.setup)


def profile_doubts(profile: Profile) -> Iterator[str]:
    site = profile.site
    yield from (f"its {what}, {path}, does not exist here" for what, path in _paths(profile) if not _exists(path))
    if site.python and not _nodes_find_python(profile):
        yield f"its python, {site.python}, is no program here"
    if site.supervisor_python and not _host_finds(profile, site.supervisor_python):
        yield f"its supervisor_python, {site.supervisor_python}, is no program here"
    if site.time and not profile.local:
        least = _TO_START_GPUS if profile.device == "cuda" else 30
        if parse_duration(site.time) < least:
            yield f"a time limit of {site.time} may end before the first step; a bare number counts minutes"
    if site.hang_timeout and profile.device == "cuda" and parse_duration(site.hang_timeout) < 120:
        yield f"a hang_timeout of {site.hang_timeout} would end a job while it compiles; raise it"
    if site.memory_per_device and mebibytes(site.memory_per_device) < _LEAST_MEBIBYTES[profile.device]:
        yield f"a memory_per_device of {site.memory_per_device} is too little for a rank; raise it"
    card = card_memory_gib(site.gres)
    if card and profile.device == "cuda" and (site.device_memory_gib or 0) > _LARGER_VARIANT * card:
        yield f"its device_memory_gib is {site.device_memory_gib:g}, and a {site.gres} has {card}; set it to that"
    if "CUDA_VISIBLE_DEVICES" in site.env and profile.device == "cuda" and not profile.local:
        yield "its env sets CUDA_VISIBLE_DEVICES, which Slurm sets to the job's own GPUs; remove it"
    if is_mig(site.gres) and profile.device == "cuda" and profile.devices > 1:
        yield f"a {site.gres} is a MIG slice, and NCCL does not join those; use {profile.name}:1, or whole GPUs"
    for name in sorted(_hidden_caches(profile)):
        yield (
            f"its setup sets {name} in a way that tp cannot follow here, so downloads may go elsewhere than the "
            f"nodes look; set {name} in its env"
        )


def _hidden_caches(profile: Profile) -> set[str]:
    """A script that this shell has sourced too has set its variables here."""
    site = profile.site
    caches = caches_of(site)
    scripts = [Path(os.path.expanduser(found[1])) for line in site.setup if (found := _SOURCED.fullmatch(line))]
    sourced = {name for script in scripts for name in caches_set_by(script) if name not in os.environ}
    return (caches.unknown | sourced) - site.env.keys()


def _nodes_find_python(profile: Profile) -> bool:
    """A container may bring one that is not here. With a supervisor_python, srun's options may start one."""
    site = profile.site
    return bool(site.container or (site.supervisor_python and site.srun)) or _host_finds(profile, site.python or "")


def _host_finds(profile: Profile, python: str) -> bool:
    """A module may bring one that is not here."""
    python = os.path.expanduser(python)
    return bool((profile.site.setup and "/" not in python) or shutil.which(python))


def _paths(profile: Profile) -> Iterator[tuple[str, str]]:
    site = profile.site
    if (site.sandbox_image or "").startswith(("/", "~")):
        yield "sandbox's image", site.sandbox_image or ""
    if site.container:
        if site.container.image.startswith(("/", "~")):
            yield "container's image", site.container.image
        yield from (("mount", mount.partition(":")[0]) for mount in site.container.mounts if mount.startswith("/"))
    yield from (("setup's script", found[1]) for line in site.setup if (found := _SOURCED.fullmatch(line)))


def _exists(path: str) -> bool:
    return "$" in path or os.path.exists(os.path.expanduser(path))


def package_doubts(profile: Profile, packages: Mapping[str, str]) -> Iterator[str]:
    """``packages`` has the extra that brings each."""
    if not nodes_differ(profile) and (absent := [name for name in packages if not find_spec(name)]):
        fix = f"run `pip install 'tp-slurm[{packages[absent[0]]}]'`, or name another python in the profile"
        yield f"the nodes run this Python, which has no {absent[0]}; {fix}"


def unshared_doubts(profile: Profile, lab: Path, inputs: Mapping[str, Path]) -> Iterator[str]:
    """Where the lab itself lies in such a folder, the site shares it or has one machine."""
    if profile.local or _is_node_local(lab):
        return
    for what, path in inputs.items():
        if _is_node_local(path):
            yield f"{what} lies in {path}, and a node has its own folder of that name; move it to shared storage"


def _is_node_local(path: Path) -> bool:
    return any(path.resolve().is_relative_to(folder) for folder in _NODE_LOCAL)

"""Starter profiles, from what `sinfo` says about the cluster."""

import re
from collections import Counter
from dataclasses import dataclass

import yaml

from tp.cluster import slurm
from tp.cluster.durations import for_slurm

_MEMORY_GIB = {"h200": 140, "h100": 80, "b200": 180, "l40s": 48, "a40": 48}
_LONGEST = 4 * 3600
"""Short jobs start sooner, and a run requeues itself."""


@dataclass(frozen=True)
class NodeKind:
    partition: str
    default: bool
    limit: int | None
    gpu: str | None
    """The GRES type; empty where it has none, and None without GPUs."""
    gpus: int
    cpus: int
    memory_mib: int


def ask_sinfo() -> str:
    return slurm.call("sinfo", "-h", "-N", "-o", "%N|%P|%a|%l|%G|%c|%m")


def starter_profiles(sinfo: str) -> dict[str, str]:
    """A profile's text for each kind of node in each partition, by name. The default partition gets plain names."""
    kinds = Counter(kind for line in sinfo.splitlines() for kind in _hardware(line))
    order = sorted(kinds, key=lambda kind: (not kind.default, -kinds[kind], kind.partition))
    bare = [kind for kind in order if kind.gpu is None]
    profiles: dict[str, str] = {}
    for kind in [kind for kind in order if kind.gpu is not None]:
        _add(profiles, kind.gpu or "gpu", kind, _gpu_keys(kind, kinds[kind]))
    for kind in bare or order[:1]:
        _add(profiles, "cpu", kind, _cpu_keys(kind))
    return profiles


def _hardware(line: str) -> list[NodeKind]:
    fields = line.strip().split("|")
    if len(fields) != 7 or fields[2] != "up":
        return []
    _, partition, _, limit, gres, cpus, memory = fields
    # A GRES reads gpu:8, gpu:h200:8 or gpu:h200:8(S:0-1,4), among others and with commas between.
    found = re.findall(r"(?:^|,)gpu(?::([^:,]+))?:(\d+)(?=,|$)", re.sub(r"\(.*?\)", "", gres))
    gpus: Counter[str | None] = Counter()
    for name, count in found:
        gpus[name] += int(count)
    shape = (int(cpus.rstrip("+")), int(memory.rstrip("+")))
    where = (partition.rstrip("*"), partition.endswith("*"), slurm.seconds(limit))
    return [NodeKind(*where, name, count, *shape) for name, count in (+gpus or {None: 0}).items()]


def card_memory_gib(gres: str) -> int | None:
    """What the name of a kind of GPU tells of its memory."""
    words = re.split(r"[^a-z0-9]+", gres.lower())
    stated = re.search(r"(\d+)gb", " ".join(words))
    return int(stated[1]) if stated else next(filter(None, map(_MEMORY_GIB.get, words)), None)


def _gpu_keys(kind: NodeKind, nodes: int) -> dict[str, object]:
    count = "1 node" if nodes == 1 else f"{nodes} nodes"
    return {
        "description": f"{count} of {kind.gpus} {kind.gpu or 'GPUs'} in {kind.partition}",
        "devices_per_node": kind.gpus,
        "device_memory_gib": card_memory_gib(kind.gpu or ""),
        "gres": f"gpu:{kind.gpu}" if kind.gpu else "gpu",
        "cpus_per_device": max(1, kind.cpus // kind.gpus),
        "memory_per_device": _share(kind.memory_mib, kind.gpus),
    }


def _cpu_keys(kind: NodeKind) -> dict[str, object]:
    cores = min(kind.cpus, 4)
    return {
        "description": f"CPU ranks in {kind.partition}",
        "device": "cpu",
        "devices_per_node": min(kind.cpus // cores, 1024),
        "cpus_per_device": cores,
        "memory_per_device": _share(kind.memory_mib, kind.cpus // cores),
    }


def _share(memory_mib: int, ranks: int) -> str | None:
    """A tenth stays for the system. A site that does not schedule memory reports 1."""
    share = int(memory_mib * 0.9 / ranks)
    return f"{share // 1024}G" if share >= 1024 else None


def _add(profiles: dict[str, str], stem: str, kind: NodeKind, keys: dict[str, object]) -> None:
    names = (stem, f"{stem}-{kind.partition}", f"{stem}-{kind.partition}-{kind.gpus or kind.cpus}")
    clean = (re.sub(r"[^\w.-]+", "-", name).strip("-.").lower() for name in names)
    if name := next((name for name in clean if name not in profiles), None):
        keys = keys | {"partition": kind.partition, "time": for_slurm(min(kind.limit or _LONGEST, _LONGEST))}
        text = yaml.safe_dump({key: value for key, value in keys.items() if value is not None}, sort_keys=False)
        profiles[name] = f"{text}# account: my-project\n# setup: [module load cuda]\n"

"""Starter profiles, from what `sinfo` says about the cluster."""

import platform
import re
from collections import Counter
from dataclasses import dataclass

import yaml

from tp.cluster import slurm
from tp.cluster.cards import card_memory_gib, has_arm_host, is_mig, names_a_card
from tp.cluster.durations import for_slurm

TO_DO = "# To do: "
"""Begins a line of a profile that asks for what sinfo does not tell."""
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
    """Zero also where only a feature tells of them."""
    cpus: int
    memory_mib: int
    feature: str = ""
    """The one that names the card, where it tells more than the GRES type."""
    all_gpus: int = 0
    """Of every type. They share the node's CPUs and memory."""

    @property
    def card(self) -> str:
        return self.feature or self.gpu or ""


def ask_sinfo() -> str:
    return slurm.call("sinfo", "-h", "-N", "-o", "%N|%P|%a|%l|%G|%c|%m|%f")


def starter_profiles(sinfo: str) -> dict[str, str]:
    """A profile's text for each kind of node in each partition, by name. The default partition gets plain names."""
    kinds = Counter(kind for line in sinfo.splitlines() for kind in _hardware(line))
    order = sorted(kinds, key=lambda kind: (not kind.default, -kinds[kind], kind.partition))
    bare = [kind for kind in order if kind.gpu is None]
    profiles: dict[str, str] = {}
    for kind in [kind for kind in order if kind.gpu is not None]:
        _add(profiles, kind.card or "gpu", kind, _gpu_keys(kind, kinds[kind]), _questions(kind))
    for kind in bare or order[:1]:
        _add(profiles, "cpu", kind, _cpu_keys(kind))
    return profiles


def _hardware(line: str) -> list[NodeKind]:
    fields = line.strip().split("|")
    if len(fields) not in (7, 8) or fields[2] != "up":
        return []
    _, partition, _, limit, gres, cpus, memory = fields[:7]
    features = "".join(fields[7:]).split(",")
    # A GRES reads gpu:8, gpu:h200:8 or gpu:h200:8(S:0-1,4), among others and with commas between.
    found = re.findall(r"(?:^|,)gpu(?::([^:,]+))?:(\d+)(?=,|$)", re.sub(r"\(.*?\)", "", gres))
    gpus: Counter[str] = Counter()
    for name, count in found:
        gpus[name] += int(count)
    shape = (int(cpus.rstrip("+")), int(memory.rstrip("+")))
    where = (partition.rstrip("*"), partition.endswith("*"), slurm.seconds(limit))
    if not gpus.total():
        feature = _telling_feature("", features)
        return [NodeKind(*where, "" if feature else None, 0, *shape, feature)]
    # On a node with several types, nothing says which of them a feature describes.
    features = features if len(+gpus) == 1 else []
    return [
        NodeKind(*where, name, count, *shape, _telling_feature(name, features), gpus.total())
        for name, count in (+gpus).items()
    ]


def _telling_feature(gres: str, features: list[str]) -> str:
    if card_memory_gib(gres) or is_mig(gres):
        return ""
    cards = [feature for feature in features if names_a_card(feature)]
    sized = [feature for feature in cards if card_memory_gib(feature)]
    return max(sized or ([] if gres else cards), key=len, default="")


def _gpu_keys(kind: NodeKind, nodes: int) -> dict[str, object]:
    count = "1 node" if nodes == 1 else f"{nodes} nodes"
    keys: dict[str, object] = {
        "description": f"{count} of {kind.gpus or 'some'} {kind.card or 'GPUs'} in {kind.partition}",
        # NCCL does not join MIG slices, so a job takes one.
        "devices_per_node": 1 if is_mig(kind.card) else kind.gpus or 1,
        "device_memory_gib": card_memory_gib(kind.card),
        "constraint": kind.feature or None,
    }
    if not kind.gpus:
        return keys | {"gpu_option": "none", "sbatch": ["--exclusive"]}
    return keys | {
        "gres": f"gpu:{kind.gpu}" if kind.gpu else "gpu",
        "cpus_per_device": max(1, kind.cpus // kind.all_gpus),
        "memory_per_device": _share(kind.memory_mib, kind.all_gpus),
    }


def _questions(kind: NodeKind) -> str:
    questions = []
    if not kind.gpus:
        questions.append("set devices_per_node and cpus_per_device, since Slurm does not count these GPUs")
    if not card_memory_gib(kind.card):
        questions.append("set device_memory_gib to what nvidia-smi shows on a node; without it no job is planned")
    if has_arm_host(kind.card) and platform.machine() != "aarch64":
        questions.append("these nodes are ARM and this machine is not, so set python to an ARM Python that has tp")
    return "".join(f"{TO_DO}{question}\n" for question in questions)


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


def _add(profiles: dict[str, str], stem: str, kind: NodeKind, keys: dict[str, object], asked: str = "") -> None:
    names = (stem, f"{stem}-{kind.partition}", f"{stem}-{kind.partition}-{kind.gpus or kind.cpus}")
    clean = (re.sub(r"[^\w.-]+", "-", name).strip("-.").lower() for name in names)
    if name := next((name for name in clean if name not in profiles), None):
        keys = keys | {"partition": kind.partition, "time": for_slurm(min(kind.limit or _LONGEST, _LONGEST))}
        text = yaml.safe_dump({key: value for key, value in keys.items() if value is not None}, sort_keys=False)
        profiles[name] = f"{text}{asked}# account: my-project\n# setup: [module load cuda]\n"

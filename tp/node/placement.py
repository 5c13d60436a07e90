"""Where a rank is among the others, and the environment that follows from that."""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tp.node.network import interface_towards
from tp.process.cores import bound_by_srun

_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "VLLM_CACHE_ROOT": "vllm",
    "CUDA_CACHE_PATH": "cuda",
}

CPU_ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "MALLOC_MMAP_THRESHOLD_": "400000000",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
}
"""torch has no cache of host memory, so each new tensor would fault its pages in. These make glibc keep what was freed,
and use huge pages."""

IDLE_THREADS = {"OMP_WAIT_POLICY": "passive"}
"""OpenMP's threads would spin while they wait for each other. Beside another busy process they then spin on the very
cores that the others need."""


@dataclass(frozen=True)
class Placement:
    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    node: str
    master: str

    @classmethod
    def here(cls, env: Mapping[str, str]) -> "Placement":
        """The supervisor sets TP_LOCAL_RANK where it starts the ranks itself; otherwise srun did."""
        own = env.get("TP_LOCAL_RANK")
        each = int(env.get("TP_RANKS_PER_NODE") or env["TUNEPLANE_CLUSTER_GPUS_PER_NODE"])
        return cls(
            rank=int(own or env["SLURM_PROCID"]),
            local_rank=int(own or env["SLURM_LOCALID"]),
            world_size=int(env["TUNEPLANE_CLUSTER_NUM_NODES"]) * each,
            local_world_size=each,
            node=env.get("SLURMD_NODENAME") or socket.gethostname(),
            master=env["MASTER_ADDR"],
        )

    @property
    def one_machine(self) -> bool:
        return self.master.startswith("127.") or self.master == "localhost"

    def threads(self, cores: int, env: Mapping[str, str]) -> int:
        """This rank's share of the ``cores`` in its affinity mask, which is its own only where srun bound it."""
        sharers = 1 if bound_by_srun(env) else self.world_size if self.one_machine else self.local_world_size
        # A rank that has several devices will start a process for each, and these inherit the count.
        devices = int(env.get("TUNEPLANE_CLUSTER_GPUS_PER_NODE", 0)) // self.local_world_size or 1
        return max(1, min(cores // sharers, int(env.get("SLURM_CPUS_PER_TASK") or cores)) // devices)

    def environment(self, port: int, caches: Path, env: Mapping[str, str], cpu: bool = False) -> dict[str, str]:
        """What the user or the profile has set wins, except for the topology."""
        defaults = {
            "OMP_NUM_THREADS": str(self.threads(len(os.sched_getaffinity(0)), env)),
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            **{name: str(caches / folder) for name, folder in _CACHES.items()},
        }
        if cpu:
            defaults |= CPU_ALLOCATOR | IDLE_THREADS
        if self.one_machine:
            defaults |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        elif route := interface_towards([self.master, env.get("TP_LAST_ADDR", self.master)]):
            defaults |= {"GLOO_SOCKET_IFNAME": route[0], "VLLM_HOST_IP": route[1]}
        topology = {
            "RANK": self.rank,
            "LOCAL_RANK": self.local_rank,
            "WORLD_SIZE": self.world_size,
            "LOCAL_WORLD_SIZE": self.local_world_size,
            "MASTER_PORT": port,
        }
        return {**defaults, **env, **{name: str(value) for name, value in topology.items()}}


def reserve_port(host: str = "", port: int = 0) -> socket.socket:
    """A bound socket that never listens. torch or vLLM may bind its port too, but nobody is given it meanwhile."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, port))
    return holder

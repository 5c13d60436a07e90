"""How many of a node's cores are this rank's."""

import os
from collections.abc import Mapping


def own_cores() -> int:
    """OMP_NUM_THREADS does not say, since people set it to 1 for other reasons."""
    cores = len(os.sched_getaffinity(0))
    if not bound_by_srun(os.environ):
        cores //= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    allotted = int(os.environ.get("SLURM_CPUS_PER_TASK") or cores)
    return max(1, min(cores, allotted))


def bound_by_srun(env: Mapping[str, str]) -> bool:
    """Whether the node's ranks have a mask each. Those that the supervisor starts all inherit its one."""
    masks = set(env.get("SLURM_CPU_BIND_LIST", "").split(","))
    return len(masks) > 1 and "TP_LOCAL_RANK" not in env

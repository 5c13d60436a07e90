"""Plans on the node: for whatever the login node had to leave at ``auto``, and to know what memory to expect."""

import os

import torch

from tp.device import world
from tp.errors import InputError, JobError
from tp.plan.search import Plan, plan
from tp.plan.workload import GIB, Hardware, Workload
from tp.trainer.config import PolicyConfig


def plan_here(policy: PolicyConfig, work: Workload, device: torch.device, samplers: int) -> Plan:
    """Every rank gets the same."""
    gpu = device.type == "cuda"
    hardware = Hardware(
        device="cuda" if gpu else "cpu",
        devices=world.size(),
        samplers=samplers,
        per_node=min(world.gather(int(os.environ.get("LOCAL_WORLD_SIZE") or world.size()))),
        memory=min(world.gather(torch.cuda.get_device_properties(device).total_memory)) if gpu else None,
    )
    if found := plan(work, hardware):
        return found
    faults = [f"policy.megatron_cfg.{key}: {why}" for key, why in policy.megatron_cfg.faults(work.shape, world.size())]
    raise InputError("\n".join(faults) or "no layout suits the parallel sizes that are set; set them to auto")


def require_room_for_reference(found: Plan) -> None:
    """For a reference model that the login node may not have planned for."""
    if found.verdict == "too large":
        raise JobError(
            f"the method loads a reference model, and with it a GPU needs about {found.best.peak / GIB:.0f} GiB; take "
            "more GPUs, or have the method's requirements() say reference=True, so that tp plans for it"
        )

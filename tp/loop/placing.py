"""Plans on the node: for whatever the login node had to leave at ``auto``, and to know what memory to expect."""

import os

import torch

from tp.device import world
from tp.errors import InputError
from tp.extend.family import ModelShape
from tp.plan.choice import resolve_auto
from tp.plan.search import plan
from tp.plan.workload import GIB, Demand, Hardware
from tp.trainer.config import PolicyConfig


def place(
    policy: PolicyConfig, shape: ModelShape, demand: Demand, device: torch.device, samplers: int
) -> tuple[PolicyConfig, float]:
    """The policy with no ``auto`` left, and the predicted peak in GiB. Every rank gets the same."""
    gpu = device.type == "cuda"
    hardware = Hardware(
        device="cuda" if gpu else "cpu",
        devices=world.size(),
        samplers=samplers,
        per_node=min(world.gather(int(os.environ.get("LOCAL_WORLD_SIZE") or world.size()))),
        memory=min(world.gather(torch.cuda.get_device_properties(device).total_memory)) if gpu else None,
    )
    if (found := plan(policy.workload(shape, demand), hardware)) is None:
        faults = [f"policy.megatron_cfg.{key}: {why}" for key, why in policy.megatron_cfg.faults(shape, world.size())]
        raise InputError("\n".join(faults) or "no layout suits the parallel sizes that are set; set them to auto")
    return resolve_auto(policy, found.best.choice), found.best.peak / GIB

"""Runs a method with a separate rollout pool, and checks what the pool holds."""

import os

import torch

from tests.support.jobs import make_job, run_method


def run_with_pool(trainers, method, folder, config, **more):
    """As the launcher's worker does it."""
    samplers = int(os.environ["WORLD_SIZE"]) - trainers
    os.environ["WORLD_SIZE"] = str(trainers)
    if int(os.environ["RANK"]) < trainers:
        return run_method(method, folder, config, samplers=samplers, **more)
    from tp.inference import pool_rank

    return pool_rank.run(make_job(method, folder, config, samplers=samplers))


def _held(sampler, items):
    held = sampler.engine.core.apply_model(lambda model: {name: one.clone() for name, one in model.named_parameters()})
    return [(os.environ.get("SLURMD_NODENAME"), held[0]) for _ in items]


def audit(report):
    """After each update, every engine's weights must be the trainer's bit for bit. Each check adds a line."""
    from tp.device import weight_sync, world
    from tp.inference.pool import PoolSampler

    weight_sync.BUCKET = 100_000  # several buckets, and a tensor that is larger than one
    push = PoolSampler._push

    def checked(self):
        push(self)
        ours = {name: tensor.clone() for name, tensor in self.policy.weights()}
        for node, theirs in self.submit(_held, [None] * (len(self._engines) * (world.rank() == 0))).result():
            left = dict(ours)
            for name, tensor in theirs.items():
                fused = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
                module = name.split(".")[-2]
                expected = torch.cat([left.pop(name.replace(module, part)) for part in fused.get(module, [module])])
                assert torch.equal(tensor[: len(expected)], expected), name  # vLLM pads the vocabulary
            assert not left
            with open(report, "a") as file:
                print(self.policy.updates, os.environ.get("SLURMD_NODENAME"), node, file=file)

    PoolSampler._push = checked

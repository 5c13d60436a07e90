"""Runs a method with a separate rollout pool, and checks what the pool holds."""

import os
from hashlib import sha256

import torch

from tests.support.jobs import make_job, run_method

FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def run_with_pool(trainers, method, folder, config, **more):
    """As the launcher's worker does it."""
    samplers = int(os.environ["WORLD_SIZE"]) - trainers
    os.environ["WORLD_SIZE"] = str(trainers)
    if int(os.environ["RANK"]) < trainers:
        return run_method(method, folder, config, samplers=samplers, **more)
    from tp.inference import pool_rank

    return pool_rank.run(make_job(method, folder, config, samplers=samplers))


def audit(report):
    """Each side of a pool writes a line with a digest of all its weights, after each update."""
    from tp.device import weight_sync, world
    from tp.inference.batch import ContinuousBatch
    from tp.inference.pool import PoolSampler

    weight_sync.BUCKET = 100_000  # several buckets, and a tensor that is larger than one
    push, ready = PoolSampler._push, ContinuousBatch.ready

    def note(side, updates, weights):
        digest = sha256(b"".join(name.encode() + weights[name].numpy().tobytes() for name in sorted(weights)))
        with open(report, "a") as file:
            print(updates, side, os.environ.get("SLURMD_NODENAME"), digest.hexdigest(), file=file)

    def pushed(self):
        push(self)
        weights = {name: tensor.clone() for name, tensor in self.policy.weights()}
        for fused, parts in FUSED.items():
            for name in [name for name in weights if f".{parts[0]}." in name]:
                joined = torch.cat([weights.pop(name.replace(parts[0], part)) for part in parts])
                weights[name.replace(parts[0], fused)] = joined
        if world.rank() == 0:
            note("trainer", self.policy.updates, weights)

    def taken(self, policy, version):
        ready(self, policy, version)
        core = self.engine.core
        [held] = core.apply_model(lambda model: {name: one.detach() for name, one in model.named_parameters()})
        vocabulary = core.model_config.get_vocab_size()  # which vLLM pads
        tables = {name: one[:vocabulary] for name, one in held.items() if "embed_tokens" in name or "lm_head" in name}
        note("engine", policy.updates, held | tables)

    PoolSampler._push, ContinuousBatch.ready = pushed, taken

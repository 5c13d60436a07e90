"""Starts a trainer together with the sampler of its policy, on the same devices or in a pool."""

from dataclasses import replace
from pathlib import Path

from tp.data.tokens import ChatTokenizer
from tp.device import world
from tp.device.weight_sync import WeightSyncGroup
from tp.inference.batch import ContinuousBatch
from tp.inference.engine import Engine, EngineSetup
from tp.inference.limits import Limits
from tp.inference.pool import PoolSampler, Start, start_pool
from tp.inference.sampler import LocalSampler, Sampler, mail_prefix
from tp.loop.config import SampledPolicyConfig
from tp.runs.job import Job
from tp.trainer.trainer import Setup, Trainer


def start_with_sampler(
    job: Job, setup: Setup, tokenizer: ChatTokenizer, model: Path, sync_group: WeightSyncGroup | None
) -> tuple[Trainer, Sampler]:
    """vLLM starts first, since it insists on finding its share of a GPU free."""
    policy = setup.policy
    assert isinstance(policy, SampledPolicyConfig)
    generation = policy.generation
    adapter = policy.lora_cfg.adapter(setup.shape)
    engine_setup = EngineSetup(
        model=model,
        tokenizer=tokenizer.folder,
        shape=setup.shape,
        generation=generation,
        length=policy.max_total_sequence_length,
        device=setup.device,
        dtype=world.precision(policy.precision, setup.device),
        adapter=None if adapter and adapter.has_experts else adapter,
        returns_routes=policy._replays_routes(),
    )
    setup = replace(setup, temperature=generation.temperature, offload=generation.offload_optimizer)
    limits = Limits(tokenizer, generation, engine_setup.length, job.beat)
    if sync_group:
        start = Start(engine_setup, (policy.tokenizer, policy.model_name, job.context), mail_prefix())
        start_pool(sync_group, start)
        trainer = Trainer(setup)
        return trainer, PoolSampler(trainer, limits, setup.clock, sync_group, start)
    batch = ContinuousBatch(Engine(engine_setup, setup.colocation), tokenizer, generation, world.rank())
    trainer = Trainer(setup)
    return trainer, LocalSampler(trainer, limits, setup.clock, batch)

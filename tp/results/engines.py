"""Starts vLLM with no trainer beside it."""

import torch

from tp.data.tokens import ChatTokenizer
from tp.device import world
from tp.device.clock import Clock
from tp.device.colocation import Colocation
from tp.inference.batch import ContinuousBatch
from tp.inference.config import GenerationConfig
from tp.inference.engine import Engine, EngineSetup
from tp.inference.limits import Limits
from tp.inference.sampler import LocalSampler
from tp.models.adapters import Adapter
from tp.plan.choice import resolve_auto
from tp.plan.inference import plan_engines
from tp.results.weights import FrozenPolicy, Weights
from tp.runs.job import Job


def start_sampler(
    job: Job,
    weights: Weights,
    tokenizer: ChatTokenizer,
    generation: GenerationConfig,
    length: int,
    precision: str,
    adapter: Adapter | None = None,
) -> LocalSampler:
    """It samples from the weights that the run began with, until it is given another ``policy``."""
    device = world.start(job.device)
    gpu_memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    generation = resolve_auto(generation, plan_engines(weights.shape, world.size(), gpu_memory))
    setup = EngineSetup(
        model=weights.folder,
        tokenizer=tokenizer.folder,
        shape=weights.shape,
        generation=generation,
        length=length,
        device=device,
        dtype=world.precision(precision, device),
        adapter=adapter,
        adapters_are_files=True,
    )
    batch = ContinuousBatch(Engine(setup, Colocation()), tokenizer, generation, job.rank)
    base = FrozenPolicy(weights.base(), weights.shape, updates=0)
    return LocalSampler(base, Limits(tokenizer, generation, length, job.beat), Clock(job.beat), batch)

"""Resolves the ``auto`` settings of an engine that has its devices to itself."""

from math import prod

import torch

from tp.device import world
from tp.extend.family import ModelShape
from tp.inference.config import GenerationConfig
from tp.models.shards import weight_map
from tp.plan.choice import Choice, resolve_auto


def alone(generation: GenerationConfig, shape: ModelShape, device: torch.device) -> GenerationConfig:
    """The smallest TP size at which bfloat16 weights leave 40% of a GPU for the KV cache and the rest."""
    sizes = [size for size in shape.tensor_parallel_sizes if world.size() % size == 0]
    weights = 2 * sum(prod(source.shape) for weight in weight_map(shape) for source in weight.sources)
    room = 0.6 * torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else weights
    size = next((size for size in sizes if weights / size <= room), sizes[-1])
    return resolve_auto(generation, Choice(vllm_tp=size, vllm_share=0.85))

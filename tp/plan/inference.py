"""The layout of vLLM where it has its devices to itself: in an evaluation, and in a server."""

from tp.errors import InputError
from tp.extend.family import ModelShape
from tp.plan.choice import Choice
from tp.plan.parameters import ParameterCount

_MOST_FOR_WEIGHTS = 0.6
"""Of a GPU. The rest is for the KV cache and the activations."""
_VLLM_SHARE = 0.85


def plan_engines(shape: ModelShape, devices: int, gpu_memory: int | None) -> Choice:
    """The smallest TP size at which the bfloat16 weights leave room on a GPU. On CPUs, ``gpu_memory`` is None."""
    sizes = [size for size in shape.tensor_parallel_sizes if devices % size == 0]
    if gpu_memory is not None:
        weight_bytes = 2 * ParameterCount(shape).parameters
        roomy = [size for size in sizes if weight_bytes / size <= _MOST_FOR_WEIGHTS * gpu_memory]
        sizes = roomy or sizes[-1:]
    return Choice(vllm_tp=sizes[0], vllm_share=_VLLM_SHARE)


def require_one_engine(shape: ModelShape, devices: int) -> None:
    """For a job whose devices all make up one engine."""
    sizes = shape.tensor_parallel_sizes
    if devices not in sizes:
        raise InputError(f"{devices} devices do not divide this model's heads; give the profile one of {sizes}")

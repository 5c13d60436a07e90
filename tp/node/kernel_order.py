"""``CUDA_DEVICE_MAX_CONNECTIONS=1``, which has a GPU start kernels in the order in which they were launched.

In the backward pass Megatron's tensor-parallel layers launch a collective and then a product. The two overlap only if
the collective starts first. Elsewhere one queue can only hold kernels up, so other ranks go without.

Expert parallelism needs no more queues, since tp's all-to-all overlaps with nothing.
"""

import os

from tp.cluster.gpus import is_before_blackwell, visible_gpus
from tp.trainer.config import PolicyConfig


def order_kernels(config: object) -> None:
    """For a trainer's rank. CUDA reads the variable once, as it starts. A value that the user has set stays."""
    policy = getattr(config, "policy", None)
    if not isinstance(policy, PolicyConfig):
        return
    size = policy.megatron_cfg.tensor_model_parallel_size
    is_split = isinstance(size, int) and size > 1  # it is still auto where the login node could not plan
    if is_split and any(map(is_before_blackwell, visible_gpus())):
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

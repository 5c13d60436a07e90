"""How vLLM is started on each kind of device. Nothing of vLLM may be imported before `engine_options` has run."""

import os
import sys
from typing import Any

import torch

from tp.extend.family import ModelShape

_CPU_CACHE_BYTES = 1 << 30


def prepare_environment(kind: str) -> None:
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    if kind == "cpu":
        os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind", TORCH_COMPILE_DISABLE="1")
        os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # or vLLM leaves torch one thread
        # A GPU install has triton, which fails on a login node for want of a driver. None makes it unimportable.
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]


def engine_options(kind: str, shape: ModelShape, length: int, share: float, eager: bool) -> dict[str, Any]:
    """Arguments of vLLM's engine for sequences of ``length`` tokens. It holds ``share`` of a GPU's memory."""
    prepare_environment(kind)
    if kind == "cuda":
        return {"gpu_memory_utilization": share, "enforce_eager": eager}
    sequence = 8 * shape.layers * shape.kv_heads * shape.head_dim * (length + 32)
    return {
        "enforce_eager": True,
        "worker_cls": "tp.device.vllm_cpu.Worker",
        "compilation_config": {"custom_ops": ["none"]},
        "block_size": 32,
        # Without a size the CPU worker reserves most of the machine's memory.
        "kv_cache_memory_bytes": max(2 * sequence, min(128 * sequence, _CPU_CACHE_BYTES)),
    }

"""The GPUs that this process may use, read through NVML, which needs neither torch nor a CUDA context."""

import os
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: float
    handle: Any


def visible_gpus() -> list[Gpu]:
    """In CUDA's order. None at all where there is no driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
        present = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = []
    names = map(str, range(len(present))) if chosen is None else map(str.strip, chosen.split(","))
    for name in names:
        try:
            handle = present[int(name)] if name.isdecimal() else pynvml.nvmlDeviceGetHandleByUUID(name)
            gpus.append(Gpu(pynvml.nvmlDeviceGetName(handle), _memory_gib(handle), handle))
        except (IndexError, pynvml.NVMLError):
            break  # CUDA too ends the list at the first name that it does not know
    return gpus


def is_before_blackwell(gpu: Gpu) -> bool:
    """False where NVML does not tell."""
    import pynvml

    try:
        major, _ = pynvml.nvmlDeviceGetCudaComputeCapability(gpu.handle)
    except pynvml.NVMLError:
        return False
    return bool(major < 10)


def _memory_gib(handle: Any) -> float:
    """Zero where NVML does not tell, as with unified memory."""
    import pynvml

    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle).total / 2**30
    except pynvml.NVMLError:
        return 0

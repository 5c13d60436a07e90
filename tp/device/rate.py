"""How fast a device multiplies matrices, which utilisation is measured against."""

from time import perf_counter

import torch

# NVIDIA's figures for dense bfloat16, by a part of the card's name. The first match counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_SPAN = 0.25
"""Seconds to keep trying. A new process's first products can be far slower than its later ones."""


def peak_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s: the maker's figure where tp knows it, or else as measured."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and dtype == torch.bfloat16 else ""
    known = next((tflops for part, tflops in _PEAK_TFLOPS.items() if part in name), None)
    return known * 1e12 if known else product_rate(device, dtype)


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    side = 4096 if device.type == "cuda" else 1024 if dtype == torch.float32 else 256
    matrix = torch.linspace(-1, 1, side * side, device=device).to(dtype).view(side, side)
    seconds: list[float] = []
    while len(seconds) < 4 or sum(seconds) < _SPAN:
        start = perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(perf_counter() - start)
    return 2 * side**3 / min(seconds)

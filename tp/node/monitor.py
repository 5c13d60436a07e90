"""A node's hardware: checked against the profile at the start, and logged while the job runs."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pynvml

from tp.cluster.gpus import Gpu
from tp.errors import JobError
from tp.runs.files import append_lines
from tp.runs.records import Launch

_PERIOD = 15.0

_READINGS: dict[str, Callable[[Any], float]] = {
    "memory_gib": lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle).used / 2**30,
    "utilization": lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
    "power_w": lambda handle: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000,
}


def check_gpus(launch: Launch, gpus: Sequence[Gpu]) -> None:
    profile, wanted = launch.profile, launch.device_memory_gib
    if not gpus:
        raise JobError(
            f"the profile {profile} needs GPUs, and this node has no GPU or no NVIDIA driver; "
            "check the profile's partition and gres, or use --profile cpu"
        )
    if len(gpus) < launch.devices_per_node:
        raise JobError(
            f"the profile {profile} needs {launch.devices_per_node} GPUs a node, and a rank sees {len(gpus)}; "
            "check its devices_per_node and gres, and do not bind one GPU to each task"
        )
    for gpu in gpus:
        # Cards report somewhat less than their label says.
        if wanted and 0 < gpu.memory_gib < 0.9 * wanted:
            raise JobError(
                f"the profile {profile} expects GPUs of {wanted:g} GiB, and this node has {gpu.name} with "
                f"{gpu.memory_gib:.0f} GiB; set its gres or constraint, or use the profile for this card"
            )


class Monitor:
    """Appends to ``nodes/NAME.jsonl``. CPU and RAM are the whole node's."""

    def __init__(self, file: Path, gpus: Sequence[Gpu]) -> None:
        self._file, self._gpus = file, gpus
        self._due = time.monotonic() + 1
        psutil.cpu_percent()  # each reading covers the time since the one before

    def tick(self) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _PERIOD
        memory = psutil.virtual_memory()
        row = {
            "time": round(time.time(), 1),
            "cpu_percent": psutil.cpu_percent(),
            "ram_gib": round((memory.total - memory.available) / 2**30, 2),
            "gpus": [_read(gpu) for gpu in self._gpus],
        }
        with suppress(OSError):  # a full disk is for the checkpoint to report
            self._file.parent.mkdir(exist_ok=True)
            append_lines(self._file, [row])


def _read(gpu: Gpu) -> dict[str, float]:
    row = {}
    for name, reading in _READINGS.items():
        with suppress(pynvml.NVMLError):  # a MIG slice has no utilisation or power of its own
            row[name] = round(reading(gpu.handle), 2)
    return row

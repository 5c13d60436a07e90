"""How fast a device is taken to be, in round figures."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Rates:
    flops: float
    """That a training step reaches."""
    memory: float
    """Bytes a second, as are the next three."""
    nvlink: float
    network: float
    host: float
    layer: float
    """Seconds of Python and kernel launches, for one layer and one micro-batch."""
    decoding_layer: float
    """The same, in a step of decoding."""
    collective: float
    """Seconds for one all-reduce in a step of decoding."""
    scheduling: float
    """Seconds for one sequence in a step of decoding."""
    start: float
    """Seconds from a job's start to its first step."""


H100 = Rates(
    flops=400e12,
    memory=3e12,
    nvlink=250e9,
    network=40e9,
    host=10e9,
    layer=1e-3,
    decoding_layer=50e-6,
    collective=15e-6,
    scheduling=30e-6,
    start=300,
)
# NVIDIA's figures: dense bfloat16 TFLOP/s, and TB/s of memory.
_PEAKS = {"h100": (989, 3.35), "h200": (989, 4.8), "b200": (2250, 8.0), "a100": (312, 2.0), "l40s": (362, 0.86)}


def card_in(*names: str) -> str | None:
    """The first known one that a profile's name, GRES or constraint has."""
    return next((card for name in names for card in _PEAKS if card in name.lower()), None)


def gpu_rates(card: str) -> Rates:
    """It reaches the same shares of its peaks as an H100."""
    flops, memory = (own / usual for own, usual in zip(_PEAKS[card], _PEAKS["h100"], strict=True))
    return replace(H100, flops=H100.flops * flops, memory=H100.memory * memory)


def cpu_rates(cores: float) -> Rates:
    """Of one rank. They are rounded from the profiles in docs/performance.md."""
    return Rates(
        flops=60e9 * cores,
        memory=7e9 * cores,
        nvlink=2e9,
        network=1e9,
        host=10e9,
        layer=3e-3,
        decoding_layer=0.7e-3,
        collective=200e-6,
        scheduling=300e-6,
        start=20,
    )

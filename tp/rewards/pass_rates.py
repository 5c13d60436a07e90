"""Accuracy and pass@k, with their uncertainty."""

from collections.abc import Sequence
from math import comb, sqrt
from statistics import fmean

_Z = 1.959964  # 95%


def pass_at(k: int, correct: int, samples: int) -> float:
    """The chance that k of these samples, drawn without replacement, hold a correct one."""
    return 1 - comb(samples - correct, k) / comb(samples, k)


def wilson(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean of one value from 0 to 1 for each prompt, and the ends of its 95% interval.

    Samples of one prompt are not independent, so only prompts count. Values between 0 and 1 vary less than the
    interval assumes, which makes it cautious for them.
    """
    mean = fmean(values)
    weight = _Z**2 / len(values)
    centre = (mean + weight / 2) / (1 + weight)
    reach = sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
    return mean, max(0.0, centre - reach), min(1.0, centre + reach)


def sizes_of_k(samples: int) -> list[int]:
    """The powers of two, and ``samples`` itself."""
    return sorted({2**power for power in range(samples.bit_length())} | {samples})


def rate_name(k: int) -> str:
    return "accuracy" if k == 1 else f"pass@{k}"


def summary(correct: Sequence[int], samples: int) -> dict[str, float]:
    """From each prompt's number of correct samples."""
    metrics: dict[str, float] = {}
    for k in sizes_of_k(samples):
        name = rate_name(k)
        mean, low, high = wilson([pass_at(k, count, samples) for count in correct])
        metrics |= {name: mean, f"{name}_low": low, f"{name}_high": high}
    return metrics

"""Trying again, with growing pauses, while Slurm's controller is too busy to answer."""

import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from tp.cluster.slurm import SlurmBusy

T = TypeVar("T")
Patience = Callable[[], bool]
"""Says whether it is still worth waiting."""

_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 15.0


def for_seconds(seconds: float) -> Patience:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() < deadline


def tries(patience: Patience) -> Iterator[int]:
    """Yields at once, and then after each pause, until patience runs out."""
    pause = _FIRST_PAUSE
    number = 0
    while True:
        yield number
        number += 1
        # The runs of a sweep meet the same busy controller, and should not all come back to it together.
        wake = time.monotonic() + pause * random.SystemRandom().uniform(0.75, 1.25)
        while (left := wake - time.monotonic()) > 0:
            if not patience():
                return
            time.sleep(min(left, 0.5))
        pause = min(2 * pause, _LONGEST_PAUSE)


def patiently(action: Callable[[], T], patience: Patience) -> T:
    """The action may have taken effect though it got no answer, so it must be safe to repeat."""
    for _ in tries(patience):
        try:
            return action()
        except SlurmBusy as error:
            last = error
    raise last

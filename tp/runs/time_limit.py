"""What still fits before the job's time limit, judged by how long such work took in this attempt."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from tp.runs.run import AttemptFolder

Work = Literal["step", "validation", "save"]
_RECENT = 8
_LIKELY, _SAFE = 1.1, 3.0
"""Work likely takes no more than this many times the longest of its recent durations, and hardly ever the second."""
_SLACK = 3.0


class TimeLimit:
    """With no attempt, or in one with no limit, everything fits."""

    def __init__(self, attempt: AttemptFolder | None) -> None:
        self._attempt = attempt
        self._began = time.time()
        self._seconds: dict[Work, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT))
        self._steps = 0
        self._lap_began: float | None = None
        self._timed_by_loop = False

    def start_laps(self) -> None:
        self._lap_began = time.monotonic()

    def another_lap_fits(self) -> bool:
        """For a loop that times nothing itself. All that it did since the last call counts as a step."""
        if self._timed_by_loop:
            return True
        if self._lap_began is not None:
            self.note("step", time.monotonic() - self._lap_began)
        self.start_laps()
        return self.fits("step")

    def note(self, work: Work, seconds: float) -> None:
        if work == "step":
            self._steps += 1
            if self._steps == 2:  # the first has warmed up and compiled
                self._seconds[work].clear()
        self._seconds[work].append(seconds)

    @contextmanager
    def timing(self, work: Work) -> Iterator[None]:
        self._timed_by_loop = True
        start = time.monotonic()
        yield
        self.note(work, time.monotonic() - start)

    def longest(self, work: Work, unknown: float = 0.0) -> float:
        return max(list(self._seconds[work]), default=unknown)  # a list, since a checkpoint's thread adds to it

    def left(self) -> float:
        """Seconds. It reads the limit anew, which the supervisor keeps up to date."""
        deadline = self._attempt.deadline() if self._attempt else None
        return math.inf if deadline is None else deadline - time.time()

    def fits(self, work: Work) -> bool:
        """Whether that work, and a checkpoint after it, will likely end in time. Work of unknown length is tried."""
        return self.left() - _SLACK >= _LIKELY * (self.longest(work) + self.longest("save"))

    def is_safe(self, work: Work, guess: float = 0.0) -> bool:
        """Whether what is not saved yet can wait until after that work, which may take far longer than it did."""
        if not self._seconds["save"] and self.left() < time.time() - self._began:
            return False  # half of the time is gone, and how long a checkpoint takes is still unknown
        saves = 2 * self.longest("save")  # a checkpoint may have to wait for one that is written in the background
        return self.left() - _SLACK >= _SAFE * self.longest(work, guess) + saves

"""When a job's time is up. tp keeps the time itself, since Slurm's warning comes on a coarse tick."""

import math
import time
from contextlib import suppress

from tp.cluster import slurm
from tp.cluster.durations import warning_lead
from tp.cluster.slurm import Allocation, Question, SlurmError
from tp.runs.run import AttemptFolder

_TICK = 60
"""Slurm may send its warning this much too early."""
_MARGIN = 3
"""Ranks that have not saved this long before the end are killed, so that there is time to requeue."""
_REFRESH = 120
"""How often Slurm is asked whether the time limit has been changed."""
_BRIEF = 5
"""How long the word to stop may wait for Slurm's answer."""


class JobClock:
    """It never waits for Slurm: it puts a question, and looks for the answer at a later call. Times are monotonic."""

    def __init__(self, job: str | None, warning: int, folder: AttemptFolder) -> None:
        self._job = job
        self._warning = warning
        self._folder = folder
        self.halt_at = math.inf
        """When the ranks are to save and stop."""
        self.limit_at = math.inf
        """When they are killed."""
        self._refresh_at = math.inf
        self._decide_by: float | None = None
        self._warned = False
        self._question: Question | None = None

    def set(self, allocation: Allocation | None) -> None:
        """The ranks are told the limit too. Without an answer, the last known limit stands."""
        now = time.monotonic()
        self._refresh_at = now + _REFRESH
        if allocation is None:
            return
        end = math.inf if allocation.left is None else now + allocation.left
        self.halt_at = end - warning_lead(self._warning, allocation.limit)
        self.limit_at = end - _MARGIN
        with suppress(OSError):  # a full disk is for the checkpoint to report
            self._folder.set_deadline(None if allocation.left is None else time.time() + allocation.left - _MARGIN)

    def warn(self) -> None:
        """SIGUSR2 has come: for the time limit, for a pre-emption, or from the user."""
        self._warned = True

    def calls_halt(self) -> bool:
        now = time.monotonic()
        if self._decide_by is None and (self._warned or now >= self.halt_at):
            # Slurm is asked first, since the limit may have been raised.
            self._decide_by = now + min(_BRIEF, (self.limit_at - now) / 4)
            self._ask()
        elif now >= self._refresh_at:
            self._ask()
        allocation = self._answer()
        if self._decide_by is None or (self._question and now < self._decide_by):
            return False
        return self._decide(allocation)

    def close(self) -> None:
        if self._question:
            self._question.drop()
        self._question = None

    def _decide(self, allocation: Allocation | None) -> bool:
        now = time.monotonic()
        for_time_limit = allocation is not None and not allocation.preempted and self.halt_at <= now + _TICK
        halt = self.halt_at < now + _MARGIN or (self._warned and not for_time_limit)
        self._warned = False
        self._decide_by = None
        if halt:
            self.halt_at = math.inf
        return halt

    def _ask(self) -> None:
        self.close()
        self._refresh_at = time.monotonic() + _REFRESH
        if self._job:
            with suppress(SlurmError):
                self._question = slurm.ask_allocation(self._job)

    def _answer(self) -> Allocation | None:
        try:
            text = self._question.answer(within=0.2) if self._question else None
        except SlurmError:
            self.close()
            return None
        if text is None:
            return None
        self.close()
        allocation = Allocation.parse(text)
        self.set(allocation)
        return allocation

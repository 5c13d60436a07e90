"""Early stopping by asynchronous successive halving. There is no daemon: each run judges itself."""

import math
from collections.abc import Mapping
from contextlib import suppress

from pydantic import Field

from tp.errors import InputError
from tp.runs.files import Record
from tp.runs.records import EarlyStop, Progress
from tp.runs.run import AttemptFolder, Run
from tp.runs.store import Sweep


class Rungs(Record):
    """``rungs.json``, written by rank 0: the objective at its first report on or after each rung's step."""

    values: dict[int, float] = Field(default={})


class Halving:
    """A `Listener`. Rungs lie at ``first_rung × factor^k``, and the best ``1 / factor`` at a rung go on."""

    def __init__(self, run: Run, attempt: AttemptFolder, rule: EarlyStop) -> None:
        self._run = run
        self._attempt = attempt
        self._rule = rule

    def __call__(self, step: int, metrics: Mapping[str, float | None], progress: Progress) -> None:
        record = self._run.record
        if step < 1 or (value := metrics.get(record.objective)) is None:
            return
        own = dict(_rungs(self._run))
        rung = self._rule.first_rung or min(own, default=step)
        while rung <= step:
            own.setdefault(rung, value)
            rung *= self._rule.factor
        Rungs(values=own).write(self._run.dir / "rungs.json")
        if progress.total is not None and step >= progress.total:
            return
        others = [_rungs(run) for run in Sweep(self._run.home).runs() if run.id != self._run.id]
        # A run that is first at a rung has no rivals there, so it is judged at the last rung where it has some.
        for rung in sorted(own, reverse=True):
            if rivals := [values[rung] for values in others if rung in values]:
                ahead = sum(rival > own[rung] if record.maximize else rival < own[rung] for rival in rivals)
                if ahead >= math.ceil((len(rivals) + 1) / self._rule.factor):
                    self._attempt.raise_flag("pruned")
                    self._attempt.raise_flag("halt")
                return


def _rungs(run: Run) -> dict[int, float]:
    with suppress(InputError, OSError):  # a damaged sibling harms no other
        return (Rungs.read(run.dir / "rungs.json") or Rungs()).values
    return {}

"""How many steps a run's rows make, also where a resumed run has changed its batch size."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from tp.loop.data_loader import DataStream


@dataclass(frozen=True)
class Batching:
    size: int
    steps_before: int = 0
    """Those that were taken with other sizes."""
    rows_before: int = 0

    def after(self, saved: Mapping[str, int] | None, step: int) -> Self:
        """For a run that goes on after that step. A checkpoint of tp 0.1 has no record of its size."""
        before = type(self)(**saved) if saved else self
        if before.size == self.size:
            return before
        return type(self)(self.size, step, before.rows_before + (step - before.steps_before) * before.size)

    def steps(self, loader: DataStream[Any]) -> int:
        if not self.steps_before:
            return loader.steps(self.size)
        rows_left = max(0, loader.steps(1) - self.rows_before)
        return self.steps_before + math.ceil(rows_left / self.size)

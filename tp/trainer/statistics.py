"""Numbers that a loss asks for over all micro-batches of an update, such as a quantile. See `Batch.statistic`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tp.device import world
from tp.errors import InputError
from tp.trainer.batch import UnknownStatistic

UNEVEN_CALLS = "the loss calls batch.statistic for some micro-batches and not for others; call it outside any `if`"


@torch.no_grad()
def resolve_statistics(function: Callable[[Any], object], batches: Sequence[Any]) -> list[float]:
    """Runs a loss on this rank's batches up to the first statistic that is not known, until all are known.

    So one statistic may depend on another. Every rank calls it, also those that have no batches.
    """
    known: list[float] = []
    while True:
        asked = []
        for batch in batches:
            try:
                function(replace(batch, _statistics=iter(known)))
            except UnknownStatistic as unknown:
                asked.append(unknown)
        counts = world.gather((len(asked), len(batches)))
        if not any(asking for asking, _ in counts):
            return known
        if any(asking != held for asking, held in counts):
            raise InputError(UNEVEN_CALLS)
        known.append(_reduced(asked, reducer=next(rank for rank, (asking, _) in enumerate(counts) if asking)))


def _reduced(asked: Sequence[UnknownStatistic], reducer: int) -> float:
    """Only one rank holds all the values."""
    ours = {reducer: torch.cat([one.values.float().flatten() for one in asked]).cpu().numpy()} if asked else {}
    parts = world.exchange(ours)
    value = 0.0
    if world.rank() == reducer:
        result = asked[0].reduce(np.concatenate([parts[rank] for rank in sorted(parts)], dtype=np.float64))
        if np.ndim(result):
            raise InputError(f"the function in batch.statistic gave {np.size(result)} numbers; call it once for each")
        value = float(result)
    return world.gather(value)[reducer]

"""An all-to-all that is started and awaited apart, so that other work can run in between.

Autograd runs later operations first. So what was recorded between the start and the wait also runs while the gradients
travel back.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Transfer:
    """Starts to send the rows of several tensors. ``sent`` and ``received`` count the rows for each rank."""

    def __init__(self, group: Any, sent: list[int], received: list[int], *tensors: Tensor) -> None:
        self._route = _Route(group, sent, received)
        self._started = _Start.apply(self._route, *tensors)

    def wait(self) -> tuple[Tensor, ...]:
        arrived: tuple[Tensor, ...] = _Wait.apply(self._route, self._started)
        return arrived


class _Route:
    """The graph holds it, so it holds tensors only while they travel."""

    def __init__(self, group: Any, sent: list[int], received: list[int]) -> None:
        self._group = group
        self._sent = sent
        self._received = received
        self._travelling: list[tuple[Any, Tensor, Tensor]] = []

    def start(self, tensors: Sequence[Tensor], back: bool) -> None:
        sent, received = (self._received, self._sent) if back else (self._sent, self._received)
        for tensor in tensors:
            leaving = tensor.detach().contiguous()
            arriving = leaving.new_empty(sum(received), *leaving.shape[1:])
            work = dist.all_to_all_single(arriving, leaving, received, sent, self._group, async_op=True)
            self._travelling.append((work, leaving, arriving))

    def wait(self) -> tuple[Tensor, ...]:
        travelling, self._travelling = self._travelling, []
        for work, _, _ in travelling:
            work.wait()
        # A backend may hold its tensors a while longer, and must not hold the graph through them.
        return tuple(arriving.detach() for _, _, arriving in travelling)


class _Start(torch.autograd.Function):
    """Its empty result only links it to `_Wait` in the graph."""

    @staticmethod
    def forward(ctx: Any, route: _Route, *tensors: Tensor) -> Tensor:
        ctx.route = route
        route.start(tensors, back=False)
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.route.wait()


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, started: Tensor) -> tuple[Tensor, ...]:
        ctx.route = route
        return route.wait()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[None, Tensor]:
        ctx.route.start(upstream, back=True)
        return None, upstream[0].new_empty(0)

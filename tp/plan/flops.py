"""The arithmetic that a training step needs, by the usual count for model FLOPs utilisation: none for recomputing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from tp.extend.blocks import Attention
from tp.extend.family import ModelShape
from tp.models.adapters import Adapter
from tp.plan.parameters import ParameterCount


@dataclass(frozen=True)
class Flops:
    """Of the forward and the backward pass together."""

    token: float
    target: float
    """For the head's output at a trained token."""
    pair: Mapping[int | None, float]
    """For one token attending to another, in all layers that have that window."""

    @classmethod
    def of(cls, shape: ModelShape, adapter: Adapter | None) -> Self:
        each = 4 if adapter else 6  # a frozen weight gets no gradient
        in_layers = sum(block.active_parameters * count for block, count in shape.block_counts.items())
        token = each * (in_layers + shape.final_norm.active_parameters)
        if adapter:
            token += 6 * ParameterCount(shape, adapter).trained
        pair: dict[int | None, float] = {}
        for block in shape.blocks(Attention):
            flops = 6 * (block.query_width + block.output_width)
            pair[block.window] = pair.get(block.window, 0) + flops * shape.block_counts[block]
        return cls(token, each * shape.head_outputs * shape.hidden, pair)

    def total(self, tokens: float, targets: float, pairs: Callable[[int | None], float]) -> float:
        """``pairs`` says how often a token attends to another, within a window."""
        attention = sum(flops * pairs(window) for window, flops in self.pair.items())
        return tokens * self.token + targets * self.target + attention

"""The arithmetic that a training step needs, by the usual count for model FLOPs utilisation: none for recomputing."""

from dataclasses import dataclass
from typing import Self

from tp.extend.family import ModelShape
from tp.models.adapters import Adapter
from tp.plan.parameters import ParameterCount


@dataclass(frozen=True)
class Flops:
    """Of the forward and the backward pass together."""

    token: float
    target: float
    """For the logits of a trained token."""
    pair: float
    """For one token attending to another."""

    @classmethod
    def of(cls, shape: ModelShape, adapter: Adapter | None) -> Self:
        counts, table = ParameterCount(shape, adapter), shape.vocab * shape.hidden
        unused = counts.experts * (1 - shape.experts.active / shape.experts.count) if shape.experts else 0
        each = 4 if adapter else 6  # a frozen weight gets no gradient
        layers = counts.parameters - unused - table * (2 - shape.tied)
        attending = shape.layers - (len(shape.delta_net.layers) if shape.delta_net else 0)
        token = each * layers + (6 * counts.trained if adapter else 0)
        return cls(token, each * table, 12 * attending * shape.heads * shape.head_dim)

    def total(self, tokens: float, targets: float, pairs: float) -> float:
        return tokens * self.token + targets * self.target + pairs * self.pair

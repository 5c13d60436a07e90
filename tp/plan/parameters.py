"""Counts parameters from the weight map that the trainer itself loads by: in all, and on each rank."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod

from tp.extend.family import ModelShape, Weight
from tp.models import shards
from tp.models.adapters import Adapter
from tp.models.layout import Layout


@dataclass(frozen=True)
class Held:
    """Parameters on one rank. Experts stand apart, because other ranks share their optimizer state."""

    dense: int = 0
    experts: int = 0

    @property
    def total(self) -> int:
        return self.dense + self.experts


@dataclass(frozen=True)
class Stage:
    number: int
    layers: int
    recurrent: int
    """How many of those layers have linear attention."""
    model: Held
    trained: Held
    """The model's parameters again, or an adapter's."""


@dataclass(frozen=True)
class _Entry:
    """A weight without its sources, of which a layer of experts has hundreds."""

    weight: Weight
    recurrent: bool

    @classmethod
    def of(cls, weight: Weight, recurrent: bool) -> "_Entry":
        return cls(
            replace(weight, sources=(replace(weight.sources[0], shape=shards.shard_shape(weight, 1)),)), recurrent
        )


class ParameterCount:
    def __init__(self, shape: ModelShape, adapter: Adapter | None = None) -> None:
        self._shape, net = shape, shape.delta_net
        weights = shards.sample_map(shape)
        trained = [own for base in weights for own in adapter.weights(base)] if adapter else weights
        self._model, self._trained = ([_Entry.of(one, one.layer == 1) for one in some] for some in (weights, trained))
        self._sizes: dict[tuple[int, int], list[list[int]]] = {}
        recurrent = len(net.layers) if net else 0
        copies = {None: 1, 0: shape.layers - recurrent, 1: recurrent}

        def count(some: Iterable[Weight]) -> int:
            return sum(copies[one.layer] * prod(source.shape) for one in some for source in one.sources if source.name)

        self.parameters, self.trained = count(weights), count(trained)
        self.experts = count(one for one in weights if one.split == "experts")
        self.largest = max(prod(entry.weight.sources[0].shape) for entry in self._model)
        """The largest weight, which every rank holds whole for a moment when vLLM is updated."""

    def stage(self, layout: Layout, number: int) -> Stage:
        shape, counts = self._shape, layout.stage_layers(self._shape.layers)
        first = sum(counts[:number])
        recurrent = sum(map(shape.is_recurrent, range(first, first + counts[number]))) if shape.delta_net else 0

        def copies(entry: _Entry) -> int:
            if entry.weight.layer is not None:
                return recurrent if entry.recurrent else counts[number] - recurrent
            tied = shape.tied and entry.weight.split == "vocabulary" and number == layout.pp - 1
            return tied or shards.stage(entry.weight, shape, layout)[0] == number

        def held(entries: list[_Entry], sizes: list[int]) -> Held:
            sums = [0, 0]
            for entry, size in zip(entries, sizes, strict=True):
                sums[entry.weight.split == "experts"] += size * copies(entry)
            return Held(*sums)

        model, trained = self._shard_sizes(layout)
        return Stage(number, counts[number], recurrent, held(self._model, model), held(self._trained, trained))

    def largest_in_a_layer(self, layout: Layout) -> int:
        """The parameters of one rank's share of a layer's largest trained weight."""
        sizes = zip(self._trained, self._shard_sizes(layout)[1], strict=True)
        return max(size for entry, size in sizes if entry.weight.layer is not None)

    def _shard_sizes(self, layout: Layout) -> list[list[int]]:
        if (key := (layout.tp, layout.ep)) not in self._sizes:
            self._sizes[key] = [
                [prod(shards.shard_shape(entry.weight, shards.parts(entry.weight, layout))) for entry in entries]
                for entries in (self._model, self._trained)
            ]
        return self._sizes[key]

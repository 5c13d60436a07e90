"""Counts parameters from the weights that the trainer itself loads by: in all, and on each rank."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod

from tp.extend.family import ModelShape
from tp.extend.weights import Weight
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
    kinds: tuple[int, ...]
    """How many layers it has of each of the shape's ``kinds``."""
    model: Held
    trained: Held
    """The model's parameters again, or an adapter's."""

    @property
    def layers(self) -> int:
        return sum(self.kinds)


class ParameterCount:
    """It looks at one layer of each kind, since a large model's whole map is slow to make.

    Here a weight's ``layer`` is the index of that kind.
    """

    def __init__(self, shape: ModelShape, adapter: Adapter | None = None) -> None:
        self._shape = shape
        weights = shards.weights_outside_layers(shape)
        for kind, spec in enumerate(shape.kinds):
            weights += [replace(weight, layer=kind) for weight in spec.weights()]
        trained = [own for base in weights for own in adapter.weights(base)] if adapter else weights
        self._model = [_as_one_matrix(weight) for weight in weights]
        self._trained = [_as_one_matrix(weight) for weight in trained]
        self._sizes: dict[tuple[int, int], list[list[int]]] = {}
        self._kinds: dict[tuple[int, int | None, int | None], list[tuple[int, ...]]] = {}
        self.parameters = self._count(weights)
        self.trained = self._count(trained)
        self.experts = self._count(weight for weight in weights if weight.split == "experts")
        self.largest = max(prod(weight.sources[0].shape) for weight in self._model)
        """The largest weight, which every rank holds whole for a moment when vLLM is updated."""

    def kinds_by_stage(self, layout: Layout) -> list[tuple[int, ...]]:
        """`Stage.kinds` for each stage."""
        key = (layout.pp, layout.first_stage_layers, layout.last_stage_layers)
        if key not in self._kinds:
            self._kinds[key], first = [], 0
            for count in layout.stage_layers(self._shape.layers):
                own = self._shape.kind_of_layer[first : first + count]
                self._kinds[key].append(tuple(own.count(kind) for kind in range(len(self._shape.kinds))))
                first += count
        return self._kinds[key]

    def stage(self, layout: Layout, number: int) -> Stage:
        shape = self._shape
        kinds = self.kinds_by_stage(layout)[number]

        def copies(weight: Weight) -> int:
            if weight.layer is not None:
                return kinds[weight.layer]
            is_tied_head = shape.tied and weight.split == "vocabulary" and number == layout.pp - 1
            return is_tied_head or shards.stage(weight, shape, layout)[0] == number

        def held(weights: list[Weight], sizes: list[int]) -> Held:
            dense = experts = 0
            for weight, size in zip(weights, sizes, strict=True):
                if weight.split == "experts":
                    experts += size * copies(weight)
                else:
                    dense += size * copies(weight)
            return Held(dense, experts)

        model, trained = self._shard_sizes(layout)
        return Stage(number, kinds, held(self._model, model), held(self._trained, trained))

    def largest_in_a_layer(self, layout: Layout) -> int:
        """The parameters of one rank's share of a layer's largest trained weight."""
        sizes = zip(self._trained, self._shard_sizes(layout)[1], strict=True)
        return max(size for weight, size in sizes if weight.layer is not None)

    def _count(self, weights: Iterable[Weight]) -> int:
        layers = self._shape.kind_of_layer
        return sum(weight.size * (1 if weight.layer is None else layers.count(weight.layer)) for weight in weights)

    def _shard_sizes(self, layout: Layout) -> list[list[int]]:
        key = (layout.tp, layout.ep)
        if key not in self._sizes:
            self._sizes[key] = [
                [prod(shards.shard_shape(weight, shards.parts(weight, layout))) for weight in weights]
                for weights in (self._model, self._trained)
            ]
        return self._sizes[key]


def _as_one_matrix(weight: Weight) -> Weight:
    """Without its sources, of which a layer of experts has hundreds."""
    return replace(weight, sources=(replace(weight.sources[0], shape=shards.shard_shape(weight, 1)),))

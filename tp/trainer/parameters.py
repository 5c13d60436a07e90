"""Ties a rank's Megatron parameters to Hugging Face tensors, to load them and to put them together again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from tp.device import world
from tp.errors import InputError
from tp.extend.family import ModelShape
from tp.extend.weights import HFTensor, Weight
from tp.models import shards
from tp.models.adapters import Adapter
from tp.models.layout import Layout
from tp.models.shards import Piece
from tp.models.stacks import stack_of
from tp.trainer.lora import Adaptation, ExpertsLora, Lora
from tp.trainer.stored import Stored


@dataclass(frozen=True)
class Shard:
    weight: Weight
    parameter: nn.Parameter
    pieces: list[Piece]
    copy: bool
    """Another rank of this replica has the same values, and is the one to save them."""


def region(flat: Tensor, piece: Piece) -> Tensor:
    return flat[piece.start : piece.stop].view(len(piece.rows), len(piece.columns))


class Parameters:
    """All of a model's own weights, or all of an adapter's."""

    def __init__(self, module: Any, shape: ModelShape, layout: Layout, weights: list[Weight]) -> None:
        self._module = module
        self._shape = shape
        self._layout = layout
        self._weights = weights
        self._stage = parallel_state.get_pipeline_model_parallel_rank()
        self._places: dict[tuple[int | None, str], dict[HFTensor, list[tuple[int, Piece]]]] = {}
        self._adaptations: dict[str, Adaptation] = {}
        """By the name of the parameter that they adapt."""
        self.shards: list[Shard] = []
        for weight in weights:
            stage, name = shards.stage(weight, shape, layout)
            if stage == self._stage:
                self._tie(weight, name, weight.split == "whole" and _group(weight).rank() > 0)
            elif shape.tied and module.post_process and weight.split == "vocabulary":
                self._tie(weight, "output_layer.weight", copy=True)

    def _tie(self, weight: Weight, name: str, copy: bool) -> None:
        parameter = self._module.get_parameter(name)
        count = shards.parts(weight, self._layout)
        # Megatron sets this while it initialises weights, which we skip. Without it the gradient norm is wrong.
        vars(parameter)["tensor_model_parallel"] = weight.split != "whole"
        pieces = shards.pieces(weight, _group(weight).rank() % count, count)
        self.shards.append(Shard(weight, parameter, [piece for piece in pieces if piece.source.name], copy))

    @torch.no_grad()
    def load(self, stored: Stored, beat: Callable[[], None]) -> None:
        """Returns when all ranks have loaded, so that none waits for slow storage in NCCL, which would time out."""
        shapes = stored.shapes()
        for shard in self.shards:
            flat = shard.parameter.zero_().view(-1)
            for piece in shard.pieces:
                name, shape = piece.source.name, piece.source.shape
                if shapes.get(name) != shape:
                    has = f"is {list(shapes[name])}" if name in shapes else "is missing"
                    raise InputError(f"the model's {name} {has}, and config.json implies {list(shape)}; save it again")
                target = region(flat, piece)
                target.copy_(stored.read(name, piece.index).reshape(target.shape))
                beat()
        world.await_others(beat)

    @torch.no_grad()
    def adapt(self, adapter: Adapter, seed: int) -> "Parameters":
        """Freezes the model and attaches an adapter, drawn as peft draws it and alike in every layout."""
        self._module.requires_grad_(False)
        for shard in self.shards:
            name = shards.stage(shard.weight, self._shape, self._layout)[1]
            path, _, own = name.rpartition(".")
            if adapter.targets(shard.weight):
                self._adaptations[name] = Lora(self._module.get_submodule(path), shard.weight, shard.pieces, adapter)
            elif adapter.stack(shard.weight):
                self._adaptations[name] = ExpertsLora(self._module.get_submodule(path), own, shard.weight, adapter)
        weights = [weight for base in self._weights for weight in adapter.weights(base)]
        adapted = Parameters(self._module, self._shape, self._layout, weights)
        for shard in adapted.shards:
            flat = shard.parameter.zero_().view(-1)
            if shard.weight.megatron.endswith(".down"):
                for piece in shard.pieces:
                    generator = torch.Generator().manual_seed(crc32(piece.source.name.encode(), seed))
                    bound = piece.source.shape[-1] ** -0.5
                    whole = torch.empty(shards.matrix(piece.source)).uniform_(-bound, bound, generator=generator)
                    region(flat, piece).copy_(whole[piece.index])
        return adapted

    def stream(self, stacked: bool = False, merged: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Every tensor whole, on every rank, one weight at a time. All ranks must read it to the end.

        With ``stacked``, a layer's experts come as the two tensors of `tp.models.stacks`. With ``merged``, the
        adapter is added.
        """
        for weight, stack in zip(self._weights, self._stacks, strict=True):
            if stacked and stack:  # the ranks' shards, one after the other, are the stack already
                yield stack.name, self._gather(weight, merged).view(stack.shape)
            else:
                yield from self._sources(weight, merged)

    @cached_property
    def _stacks(self) -> list[HFTensor | None]:
        return [stack_of(weight) for weight in self._weights]

    def _sources(self, weight: Weight, merged: bool) -> Iterator[tuple[str, Tensor]]:
        everyones = self._gather(weight, merged)
        key = (weight.layer, weight.megatron)
        if key not in self._places:
            self._places[key] = shards.pieces_by_source(weight, len(everyones))
        for source, pieces in self._places[key].items():
            parts = [region(everyones[number], piece) for number, piece in pieces]
            whole = parts[0] if len(parts) == 1 else torch.cat(parts, int(weight.split == "columns"))
            yield source.name, whole.view(source.shape)

    @torch.no_grad()
    def _gather(self, weight: Weight, merged: bool) -> Tensor:
        """All shards of the weight, as [shards, numbers]."""
        stage, name = shards.stage(weight, self._shape, self._layout)
        count = shards.parts(weight, self._layout)
        if stage == self._stage:
            mine: Tensor = self._module.get_parameter(name).detach()
            if merged and name in self._adaptations:
                mine = self._adaptations[name].merged(mine)
            mine = mine.reshape(-1)
        else:
            size = prod(shards.shard_shape(weight, count))
            dtype = torch.float32 if weight.is_buffer else self._module.config.params_dtype
            mine = torch.empty(size, dtype=dtype, device=torch.cuda.current_device())
        pipeline = parallel_state.get_pipeline_model_parallel_group()
        if pipeline.size() > 1:
            dist.broadcast(mine, group=pipeline, group_src=stage)
        if count == 1:
            return mine[None]
        everyones = mine.new_empty(count * len(mine))
        dist.all_gather_into_tensor(everyones, mine, _group(weight))
        return everyones.view(count, -1)


def _group(weight: Weight) -> Any:
    if weight.split == "experts":
        return parallel_state.get_expert_model_parallel_group()
    return parallel_state.get_tensor_model_parallel_group()

"""LoRA on Megatron's fused and split linear layers. Each Hugging Face module keeps an A and a B of its own."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from tp.data.order import draw
from tp.device.kernels import grouped_linear
from tp.extend.weights import Weight
from tp.models.adapters import Adapter
from tp.models.shards import Piece
from tp.trainer.layers import empty, summed_over_ranks
from tp.trainer.local_experts import LocalExperts, per_expert


class _Dropout:
    """A layer's masks in one update. They are numbered, so a layer that is recomputed gets the same ones again."""

    def __init__(self, share: float, seed: int) -> None:
        self._share, self._seed = share, seed
        self._calls = {False: 0, True: 0}

    def __call__(self, inputs: Tensor) -> Tensor:
        recomputing = ModuleTracker().is_bw
        self._calls[recomputing] += 1
        where = "cpu" if inputs.is_meta else inputs.device  # the meta device has no generator
        generator = torch.Generator(where).manual_seed(draw(self._seed, self._calls[recomputing]))
        kept = torch.empty_like(inputs, dtype=torch.bool).bernoulli_(1 - self._share, generator=generator)
        return inputs * kept / (1 - self._share)


class Adaptation(nn.Module, ABC):
    """An A and a B, as ``down`` and ``up``. It adds to a product's output while it is enabled."""

    enabled = True
    dropout: _Dropout | None = None

    @abstractmethod
    def merged(self, weight: Tensor) -> Tensor:
        """This rank's shard of the weight, with the adapter added. The sum is rounded once."""


class Lora(Adaptation):
    """Attaches itself to a linear layer, as ``lora``."""

    def __init__(self, linear: Any, base: Weight, pieces: list[Piece], adapter: Adapter) -> None:
        super().__init__()
        config = linear.config
        targets = adapter.targets(base)
        outputs, inputs = linear.weight.shape
        self.down = empty(config, len(targets) * adapter.rank, inputs)
        self.up = empty(config, outputs, adapter.rank)
        # [outputs, targets, 1]: the scale where a row belongs to a target, and 0 elsewhere
        self.owner = torch.zeros(outputs, len(targets), 1, device=self.up.device)
        for piece in pieces:
            if piece.source in targets:
                self.owner[piece.start // inputs : piece.stop // inputs, targets.index(piece.source)] = adapter.scale
        # The thin activation crosses ranks where the layer's own input or output does.
        if base.split == "columns":
            summed_over_ranks(self.up, config.sequence_parallel)
            self.cross = (
                tensor_parallel.reduce_scatter_to_sequence_parallel_region
                if config.sequence_parallel
                else tensor_parallel.reduce_from_tensor_model_parallel_region
            )
        else:
            summed_over_ranks(self.down, config.sequence_parallel)
            self.cross = (
                tensor_parallel.gather_from_sequence_parallel_region
                if config.sequence_parallel
                else tensor_parallel.copy_to_tensor_model_parallel_region
            )
        linear.lora = self
        linear.register_forward_hook(self._add)

    def _add(self, _: Any, inputs: tuple[Tensor], outputs: tuple[Tensor, None]) -> tuple[Tensor, None]:
        if not self.enabled:
            return outputs
        read = self.dropout(inputs[0]) if self.dropout else inputs[0]
        return outputs[0] + F.linear(self.cross(F.linear(read, self.down)), self._scaled_up()), None

    def merged(self, weight: Tensor) -> Tensor:
        return weight.addmm(self._scaled_up(), self.down)

    def _scaled_up(self) -> Tensor:
        """[outputs, targets × rank], with zeros where a row belongs to another target."""
        return (self.up[:, None] * self.owner).flatten(1).to(self.up.dtype)


class ExpertsLora(Adaptation):
    """For one of a rank's two stacks of experts. Each expert has its own A and B."""

    def __init__(self, experts: LocalExperts, stack: str, base: Weight, adapter: Adapter) -> None:
        super().__init__()
        weight = experts.get_parameter(stack)
        count, outputs, inputs = (weight.mT if base.transposed else weight).shape
        self.down = per_expert(experts.config, count, adapter.rank, inputs)
        self.up = per_expert(experts.config, count, outputs, adapter.rank)
        self.scale = adapter.scale
        self.transposed = base.transposed
        experts.add_module(f"{stack}_lora", self)

    def forward(self, outputs: Tensor, inputs: Tensor, ends: Tensor) -> Tensor:
        if not self.enabled:
            return outputs
        thin = grouped_linear(self.dropout(inputs) if self.dropout else inputs, self.down, ends)
        return outputs + grouped_linear(thin * self.scale, self.up, ends)

    def merged(self, weight: Tensor) -> Tensor:
        factors = (self.down.mT, self.up.mT) if self.transposed else (self.up, self.down)
        return weight.baddbmm(*factors, alpha=self.scale)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    adapters = [module for module in model.modules() if isinstance(module, Adaptation)]
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True


@contextmanager
def dropping(model: nn.Module, share: float, seed: int, update: int) -> Iterator[None]:
    """Dropout on the adapters' inputs. The TP ranks of a replica draw alike, as they must where they have one input."""
    adapters = {name: module for name, module in model.named_modules() if share and isinstance(module, Adaptation)}
    replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
    place = replica, parallel_state.get_pipeline_model_parallel_rank()
    for name, adapter in adapters.items():
        adapter.dropout = _Dropout(share, draw(seed, update, place, name))
    try:
        yield
    finally:
        for adapter in adapters.values():
            adapter.dropout = None

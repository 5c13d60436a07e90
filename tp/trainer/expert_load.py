"""How a pass's tokens spread over the experts: for the log, and for the load-balancing loss.

That loss is a sum over tokens and experts, of the router's probability times a pressure. An expert's pressure is its
share of the choices, which has no gradient. Neither depends on the layout or on the micro-batches.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from tp.extend.experts import Experts
from tp.extend.family import ModelShape
from tp.trainer.packing import Pack


def own_tokens(values: Tensor) -> Tensor:
    """Of a CP rank's stretch, the part that this TP rank routes. Experts always come with sequence parallelism."""
    ranks = parallel_state.get_tensor_model_parallel_group()
    return values.chunk(ranks.size())[ranks.rank()]


def _is_real(pack: Pack) -> Tensor:
    """[own tokens]: 1, or 0 for filler."""
    places = torch.arange(pack.stretch.start, pack.stretch.stop, device=pack.ids.device)
    return (own_tokens(places) < len(pack.ids) - pack.filler).long()


@dataclass(frozen=True)
class Balancing(ABC):
    coefficient: float

    @abstractmethod
    def pressures(self, block: Experts, chosen: Tensor, pack: Pack) -> tuple[Tensor, Tensor]:
        """A table [rows, experts], and the row of each of this rank's tokens. Filler has a row of zeros."""


@dataclass(frozen=True)
class OverTheStep(Balancing):
    """The Switch Transformer's loss as transformers has it, over all layers together, and for the whole step."""

    counts: Tensor
    """[experts]: the step's choices in all layers, from a pass before this one."""

    def pressures(self, block: Experts, chosen: Tensor, pack: Pack) -> tuple[Tensor, Tensor]:
        counts = self.counts[: block.count].double()
        routed = (counts.sum() / block.active).clamp(min=1)
        pressure = (block.count * counts / routed.square()).float()
        return torch.stack([torch.zeros_like(pressure), pressure]), _is_real(pack)


@dataclass(frozen=True)
class WithinSamples(Balancing):
    """DeepSeek-V3's sequence-wise loss: the sum over the layers, and the mean over the step's samples."""

    samples: int

    def pressures(self, block: Experts, chosen: Tensor, pack: Pack) -> tuple[Tensor, Tensor]:
        """The pack's samples share no tokens, so each begins at position 0. So does the filler."""
        owners = own_tokens(((pack.positions == 0).cumsum(0) - 1)[pack.stretch])
        counts = chosen.new_zeros(len(pack.samples) + 1, block.count)
        real = _is_real(pack)[:, None].expand_as(chosen)
        counts.view(-1).scatter_add_(0, (owners[:, None] * block.count + chosen).flatten(), real.flatten())
        dist.all_reduce(counts, group=parallel_state.get_tensor_and_context_parallel_group())
        lengths = (counts.sum(1, keepdim=True) / block.active).clamp(min=1)
        return block.count / block.active / self.samples * counts / lengths.square(), owners


class ExpertLoad:
    """One rank's counts in one pass. Each layer sees each token on one rank only, so all ranks' counts add up."""

    def __init__(self, shape: ModelShape, device: torch.device, balancing: Balancing | None = None) -> None:
        self.balancing = balancing
        self._experts = {
            number: spec.mlp.count for number, spec in enumerate(shape.layer_specs) if isinstance(spec.mlp, Experts)
        }
        self._counts = torch.zeros(shape.layers, max(self._experts.values()), dtype=torch.long, device=device)
        self._totals = torch.zeros(4, dtype=torch.float64, device=device)
        self._loss, self._routed, self._replayed, self._changed = self._totals.unbind()

    def note(self, layer: int, chosen: Tensor, pack: Pack) -> None:
        real = _is_real(pack)
        self._counts[layer].scatter_add_(0, chosen.flatten().long(), real[:, None].expand_as(chosen).flatten())
        self._routed += real.sum()

    def note_replay(self, recorded: Tensor, own: Tensor) -> None:
        replayed = recorded[:, 0] >= 0
        self._replayed += replayed.sum()
        self._changed += (replayed & (recorded.sort().values != own.sort().values).any(1)).sum()

    def note_loss(self, loss: Tensor) -> None:
        self._loss += loss

    def everyones_counts(self) -> Tensor:
        """[layers, experts]. Every rank calls it."""
        counts = self._counts.clone()
        dist.all_reduce(counts)
        return counts

    def metrics(self, replays: bool) -> dict[str, float]:
        """Every rank calls it."""
        totals = self._totals.clone()
        dist.all_reduce(totals)
        counts = self.everyones_counts()
        layers = [counts[number, :experts] for number, experts in self._experts.items()]
        loss, routed, replayed, changed = totals
        if not float(routed):
            return {}
        metrics = {
            "experts/max_load": torch.stack([layer.max() / layer.float().mean() for layer in layers]).max(),
            "experts/unused": (torch.cat(layers) == 0).float().mean(),
        }
        if self.balancing:
            metrics["experts/balancing_loss"] = loss
        if replays:
            metrics["experts/not_replayed"] = 1 - replayed / routed
            metrics["experts/replay_changed"] = changed / replayed.clamp(min=1)
        return {name: float(value) for name, value in metrics.items()}

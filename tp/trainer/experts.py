"""A mixture of experts whose result does not depend on the order in which a GPU happens to add.

Megatron's own layer adds a token's experts in bfloat16 with atomics, so two passes at equal weights differ. Its
dispatcher also keeps the router's output, and with that the whole graph of a recomputed layer.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.tensor_parallel.mappings import all_to_all
from torch import Tensor, nn

from tp.device.fusion import fused
from tp.device.kernels import HostCounts, permute
from tp.extend.experts import Experts
from tp.trainer.context import LayerContext
from tp.trainer.layers import MLPModule, empty, summed_over_ranks
from tp.trainer.local_experts import LocalClampedExperts, LocalExperts
from tp.trainer.router import BiasedRouter, Router, SigmoidRouter
from tp.trainer.transfer import Transfer


@dataclass(frozen=True)
class _Traffic:
    arriving: Tensor
    """[ranks, local experts]: the copies that each rank sends to each of this rank's experts."""
    by_rank: HostCounts
    """The copies that go to each rank, and those that come from each."""


class MixtureOfExperts(nn.Module):
    """Each token is copied once for each of its experts. The copies travel to the experts' ranks and back."""

    router_class: type[Router] = Router
    experts_class: type[LocalExperts] = LocalExperts

    def __init__(self, config: Any, block: Experts) -> None:
        super().__init__()
        self.ranks = parallel_state.get_expert_model_parallel_group()
        self.count = block.count
        self.router = self.router_class(config, block)
        self.experts = self.experts_class(self.count // self.ranks.size(), config, block)
        self.shared = MLPModule(config, block.shared) if block.shared else None
        self.shared_gate = empty(config, 1, block.hidden) if block.shared_gate else None
        if self.shared_gate is not None:
            summed_over_ranks(self.shared_gate, config.sequence_parallel)

    def forward(self, hidden: Tensor, context: LayerContext) -> Tensor:
        # The shared expert comes first, so that its backward pass does not run while the copies are still kept.
        shared = self._shared_output(hidden, context)
        output = self.mix(hidden, *self.route(hidden, context), context)
        return output if shared is None else output + shared

    def route(self, hidden: Tensor, context: LayerContext) -> tuple[Tensor, Tensor]:
        """Each token's experts' shares in float32, and their numbers: both [tokens, active]."""
        routing: tuple[Tensor, Tensor] = self.router(hidden.squeeze(1), context)
        return routing

    def mix(self, hidden: Tensor, shares: Tensor, chosen: Tensor, context: LayerContext) -> Tensor:
        """The sum of the chosen experts' outputs, by their shares."""
        tokens = hidden.squeeze(1)
        wanted = chosen.flatten()
        # Asked for first, so that the GPU has the sorting and copying to do while the host waits for it.
        traffic = context.once(self, lambda: self._traffic(wanted)) if self.ranks.size() > 1 else None
        order, inverse = _sorting(wanted)
        sources = order // chosen.shape[1]
        places = inverse.view_as(chosen)
        shares = permute(shares.flatten(), order, inverse)
        if traffic:
            outputs = self._on_their_ranks(self._send(_Copy.apply(tokens, sources, places), shares, traffic), traffic)
        else:
            copies = _Copy.apply(tokens, sources, places)
            outputs = self.experts(copies, shares, self._counts(wanted), self.experts.first_product())
        added: Tensor = _Add.apply(outputs, sources, places)
        return added[:, None]

    def _shared_output(self, hidden: Tensor, context: LayerContext) -> Tensor | None:
        if self.shared is None:
            return None
        output: Tensor = self.shared(hidden, context)
        return output if self.shared_gate is None else output * F.linear(hidden, self.shared_gate).sigmoid()

    def _counts(self, wanted: Tensor) -> Tensor:
        """[experts]. `bincount` would wait for the GPU."""
        return wanted.new_zeros(self.count).scatter_add_(0, wanted, torch.ones_like(wanted))

    def _traffic(self, wanted: Tensor) -> _Traffic:
        leaving = self._counts(wanted).view(self.ranks.size(), -1)
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving, group=self.ranks)
        return _Traffic(arriving, HostCounts(torch.stack([leaving.sum(1), arriving.sum(1)]), len(wanted)))

    def _send(self, copies: Tensor, shares: Tensor, traffic: _Traffic) -> Transfer:
        """Both are sorted by all ranks' experts."""
        sent, received = traffic.by_rank.rows
        return Transfer(self.ranks, sent, received, copies, shares)

    def _on_their_ranks(self, transfer: Transfer, traffic: _Traffic) -> Tensor:
        """The experts' outputs for the copies that this rank has sent."""
        sent, received = traffic.by_rank.rows
        arriving = traffic.arriving
        # They arrive sorted by sender, and within that by expert.
        local = torch.arange(arriving.shape[1], device=arriving.device).repeat(len(arriving))
        order, inverse = _sorting(local.repeat_interleave(arriving.flatten(), output_size=sum(received)))
        first = self.experts.first_product()  # so its weight's gradient is computed while the copies' gradients travel
        copies, shares = (permute(arrived, order, inverse) for arrived in transfer.wait())
        outputs = permute(self.experts(copies, shares, arriving.sum(0), first), inverse, order)
        returned: Tensor = all_to_all(self.ranks, outputs, sent, received)
        return returned


class SigmoidMixture(MixtureOfExperts):
    router_class = SigmoidRouter


class ClampedMixture(MixtureOfExperts):
    router_class = BiasedRouter
    experts_class = LocalClampedExperts


def _sorting(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The order that sorts the keys, and the one that undoes that."""
    order = keys.argsort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return order, inverse


class _Copy(torch.autograd.Function):
    """``sources`` [copies] has each copy's token, and ``places`` [tokens, active] each token's copies."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return tokens.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _added(upstream, *ctx.saved_tensors), None, None


class _Add(torch.autograd.Function):
    """The transpose of `_Copy`."""

    @staticmethod
    def forward(ctx: Any, copies: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(sources)
        return _added(copies, places)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream.index_select(0, *ctx.saved_tensors), None, None


@fused
def _added(copies: Tensor, places: Tensor) -> Tensor:
    """In a fixed order and in float32, and rounded once."""
    return copies[places].sum(1, dtype=torch.float32).to(copies.dtype)

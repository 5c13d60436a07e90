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
from tp.device.kernels import HostCounts, float32_linear, grouped_linear, grouped_weight_gradient, permute
from tp.extend.blocks import Experts
from tp.trainer.layers import LayerContext, empty, summed_over_ranks
from tp.trainer.transfer import Transfer


@dataclass(frozen=True)
class _Traffic:
    arriving: Tensor
    """[ranks, local experts]: the copies that each rank sends to each of this rank's experts."""
    by_rank: HostCounts
    """The copies that go to each rank, and those that come from each."""


class MixtureOfExperts(nn.Module):
    """Each token is copied once for each of its experts. The copies travel to the experts' ranks and back."""

    def __init__(self, config: Any, block: Experts) -> None:
        super().__init__()
        self.ranks = parallel_state.get_expert_model_parallel_group()
        self.count = block.count
        self.router = Router(config, block)
        self.experts = LocalExperts(self.count // self.ranks.size(), config, block)

    def forward(self, hidden: Tensor, context: LayerContext) -> Tensor:
        tokens = hidden.squeeze(1)
        shares, chosen = self.router(tokens, context)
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
            outputs = self.experts(copies, shares, self._counts(wanted), _LateLinear(self.experts.fc1))
        added: Tensor = _Add.apply(outputs, sources, places)
        return added[:, None]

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
        first = _LateLinear(self.experts.fc1)  # so its weight's gradient is computed while those of the copies travel
        copies, shares = (permute(arrived, order, inverse) for arrived in transfer.wait())
        outputs = permute(self.experts(copies, shares, arriving.sum(0), first), inverse, order)
        returned: Tensor = all_to_all(self.ranks, outputs, sent, received)
        return returned


class Router(nn.Module):
    def __init__(self, config: Any, block: Experts) -> None:
        super().__init__()
        self.weight = empty(config, block.count, block.hidden)
        self.active = block.active
        self.renormalize = block.renormalize
        summed_over_ranks(self.weight, config.sequence_parallel)

    def forward(self, tokens: Tensor, context: LayerContext) -> tuple[Tensor, Tensor]:
        """Each token's experts' shares in float32, and their numbers: both [tokens, active]."""
        logits = _RouterLogits.apply(tokens, self.weight)
        # A recomputed layer reuses the ranks' counts, so it must choose alike even if its logits are rounded otherwise.
        chosen = context.once(self, lambda: logits.detach().topk(self.active).indices.int()).long()
        return _Shares.apply(logits, chosen, self.renormalize), chosen


class LocalExperts(nn.Module):
    """This rank's experts, as two grouped products."""

    def __init__(self, count: int, config: Any, block: Experts) -> None:
        super().__init__()
        self.fc1 = empty(config, count, 2 * block.ffn, block.hidden)
        self.fc2 = empty(config, count, block.hidden, block.ffn)
        for weight in self.parameters():
            vars(weight)["allreduce"] = False  # Megatron's mark for reducing over the ranks with the same experts

    def forward(self, copies: Tensor, shares: Tensor, counts: Tensor, first: "_LateLinear") -> Tensor:
        """``copies`` [copies, hidden] and ``shares`` [copies] are sorted by expert, and ``counts`` is [experts].

        ``first`` multiplies by `fc1`.
        """
        if not len(copies):  # the weights must still get a gradient, or their reduction never starts
            return copies * shares[:, None].to(copies.dtype) * (first.weights[0, 0, 0] + self.fc2[0, 0, 0])
        ends = counts.cumsum(0, dtype=torch.int32)
        inner = _WeightedSwiGlu.apply(first(copies, ends), shares)
        return grouped_linear(inner, self.fc2, ends)


class _LateLinear:
    """A grouped product. The backward pass computes the weights' gradient only where this object was made."""

    def __init__(self, weights: Tensor) -> None:
        self._factors: list[Tensor] = []
        self.weights = _WeightGradient.apply(weights, self._factors)

    def __call__(self, inputs: Tensor, ends: Tensor) -> Tensor:
        output: Tensor = _InputGradient.apply(inputs, self.weights, ends, self._factors)
        return output


class _InputGradient(torch.autograd.Function):
    """The product. Its backward pass leaves in ``factors`` what `_WeightGradient` needs."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weights: Tensor, ends: Tensor, factors: list[Tensor]) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weights, ends)
        ctx.factors = factors
        return grouped_linear(inputs, weights, ends)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        inputs, weights, ends = ctx.saved_tensors
        if inputs is not None:
            ctx.factors.extend([inputs, upstream, ends])
        return grouped_linear(upstream, weights.mT, ends), None, None, None


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, factors: list[Tensor]) -> Tensor:
        ctx.factors = factors
        ctx.set_materialize_grads(False)
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, None]:
        if not ctx.factors:  # no copies came, so there was no product
            return upstream, None
        gradient = grouped_weight_gradient(*ctx.factors)
        ctx.factors.clear()
        return gradient, None


def _sorting(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The order that sorts the keys, and the one that undoes that."""
    order = keys.argsort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return order, inverse


class _RouterLogits(torch.autograd.Function):
    """In float32, as tp has vLLM compute them. Rounding them would change which experts come first."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, weight)
        return float32_linear(tokens, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        tokens, weight = ctx.saved_tensors
        upstream = upstream.to(weight.dtype)
        return upstream @ weight, upstream.T @ tokens


class _Shares(torch.autograd.Function):
    """The softmax at the chosen experts. Renormalised, that is the softmax of their logits alone."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, chosen: Tensor, renormalize: bool) -> Tensor:
        shares = _shares(logits, chosen, renormalize)
        ctx.save_for_backward(shares, chosen, None if renormalize else logits)
        ctx.count = logits.shape[1]
        return shares

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        shares, chosen, logits = ctx.saved_tensors
        return _shares_gradient(shares, chosen, logits, upstream, ctx.count), None, None


@fused
def _shares(logits: Tensor, chosen: Tensor, renormalize: bool) -> Tensor:
    if renormalize:
        return logits.gather(1, chosen).softmax(-1)
    return logits.softmax(-1).gather(1, chosen)


@fused
def _shares_gradient(shares: Tensor, chosen: Tensor, logits: Tensor | None, upstream: Tensor, count: int) -> Tensor:
    """Renormalised shares come with no ``logits``."""
    weighted = shares * upstream
    total = weighted.sum(-1, keepdim=True)
    zeros = shares.new_zeros(len(shares), count)
    if logits is None:
        return zeros.scatter(1, chosen, weighted - shares * total)
    return zeros.scatter(1, chosen, weighted) - logits.softmax(-1) * total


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


class _WeightedSwiGlu(torch.autograd.Function):
    """SwiGLU times each copy's share. It keeps only its inputs for the backward pass."""

    @staticmethod
    def forward(ctx: Any, both: Tensor, shares: Tensor) -> Tensor:
        ctx.save_for_backward(both, shares)
        return _weighted_swiglu(both, shares)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        both, shares = ctx.saved_tensors
        return _weighted_swiglu_gradients(both, shares, upstream)


@fused
def _weighted_swiglu(both: Tensor, shares: Tensor) -> Tensor:
    gate, up = both.float().chunk(2, -1)
    return (F.silu(gate) * up * shares[:, None]).to(both.dtype)


@fused
def _weighted_swiglu_gradients(both: Tensor, shares: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = both.float().chunk(2, -1)
    activated = F.silu(gate)
    weighted = upstream * shares[:, None]
    for_both = torch.cat([torch.ops.aten.silu_backward(weighted * up, gate), weighted * activated], -1)
    return for_both.to(both.dtype), (upstream * activated * up).sum(-1)

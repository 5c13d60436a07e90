"""A mixture of experts whose result does not depend on the order in which a GPU happens to add.

Megatron's own layer adds a token's experts in bfloat16 with atomics, so two passes at equal weights differ. Its
dispatcher also keeps the router's output, and with that the whole graph of a recomputed layer.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.tensor_parallel.mappings import all_to_all
from torch import Tensor, nn

from tp.device.fusion import fused
from tp.device.kernels import counts_on_host, float32_linear, grouped_linear, permute
from tp.extend.blocks import Experts
from tp.trainer.layers import LayerContext, empty, summed_over_ranks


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
        shares, chosen = self.router(tokens)
        wanted = chosen.flatten()
        counts = wanted.new_zeros(self.count).scatter_add_(0, wanted, torch.ones_like(wanted))
        order, inverse = _sorting(wanted)
        sources = order // chosen.shape[1]
        places = inverse.view_as(chosen)
        compute = self.experts if self.ranks.size() == 1 else self._on_their_ranks
        outputs = compute(_Copy.apply(tokens, sources, places), permute(shares.flatten(), order, inverse), counts)
        added: Tensor = _Add.apply(outputs, sources, places)
        return added[:, None]

    def _on_their_ranks(self, copies: Tensor, shares: Tensor, counts: Tensor) -> Tensor:
        """As `LocalExperts`, for copies that are sorted by all ranks' experts."""
        leaving = counts.view(self.ranks.size(), -1)
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving, group=self.ranks)
        sent, received = counts_on_host(torch.stack([leaving.sum(1), arriving.sum(1)]), len(copies))
        # They arrive sorted by sender, and within that by expert.
        local = torch.arange(arriving.shape[1], device=counts.device).repeat(len(arriving))
        order, inverse = _sorting(local.repeat_interleave(arriving.flatten(), output_size=sum(received)))
        copies = permute(all_to_all(self.ranks, copies, received, sent), order, inverse)
        shares = permute(all_to_all(self.ranks, shares, received, sent), order, inverse)
        outputs = permute(self.experts(copies, shares, arriving.sum(0)), inverse, order)
        returned: Tensor = all_to_all(self.ranks, outputs, sent, received)
        return returned


class Router(nn.Module):
    def __init__(self, config: Any, block: Experts) -> None:
        super().__init__()
        self.weight = empty(config, block.count, block.hidden)
        self.active = block.active
        self.renormalize = block.renormalize
        summed_over_ranks(self.weight, config.sequence_parallel)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts' shares in float32, and their numbers: both [tokens, active]."""
        logits = _RouterLogits.apply(tokens, self.weight)
        shares, chosen = logits.softmax(-1).topk(self.active)
        if self.renormalize:
            shares = shares / shares.sum(-1, keepdim=True)
        return shares, chosen


class LocalExperts(nn.Module):
    """This rank's experts, as two grouped products."""

    def __init__(self, count: int, config: Any, block: Experts) -> None:
        super().__init__()
        self.fc1 = empty(config, count, 2 * block.ffn, block.hidden)
        self.fc2 = empty(config, count, block.hidden, block.ffn)
        for weight in self.parameters():
            vars(weight)["allreduce"] = False  # Megatron's mark for reducing over the ranks with the same experts

    def forward(self, copies: Tensor, shares: Tensor, counts: Tensor) -> Tensor:
        """``copies`` [copies, hidden] and ``shares`` [copies] are sorted by expert, and ``counts`` is [experts]."""
        if not len(copies):  # the weights must still get a gradient, or their reduction never starts
            return copies * shares[:, None].to(copies.dtype) * (self.fc1[0, 0, 0] + self.fc2[0, 0, 0])
        ends = counts.cumsum(0, dtype=torch.int32)
        inner = _WeightedSwiGlu.apply(grouped_linear(copies, self.fc1, ends), shares)
        return grouped_linear(inner, self.fc2, ends)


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

"""Routers: which experts a token takes, and with which shares."""

from typing import Any

import torch
from torch import Tensor, nn

from tp.device.fusion import fused
from tp.device.kernels import float32_linear
from tp.extend.experts import Experts
from tp.models.families.deepseek_v3.blocks import SigmoidExperts
from tp.trainer.context import LayerContext
from tp.trainer.expert_load import own_tokens
from tp.trainer.layers import buffer, empty, summed_over_ranks


class Router(nn.Module):
    """It takes the largest logits, and their softmax."""

    def __init__(self, config: Any, block: Experts) -> None:
        super().__init__()
        self.block = block
        self.weight = empty(config, block.count, block.hidden)
        summed_over_ranks(self.weight, config.sequence_parallel)

    def forward(self, tokens: Tensor, context: LayerContext) -> tuple[Tensor, Tensor]:
        """Each token's experts' shares in float32, and their numbers: both [tokens, active]."""
        logits = self.logits(tokens)
        # A recomputed layer reuses the ranks' counts, so it must choose alike even if its logits are rounded otherwise.
        chosen = context.once(self, lambda: self._settle(logits.detach(), context)).long()
        shares = self.shares(logits, chosen)
        if context.load and context.load.balancing:
            shares = _WithLoss.apply(shares, self._balancing_loss(logits, chosen, context))
        return shares, chosen

    def logits(self, tokens: Tensor) -> Tensor:
        logits: Tensor = _RouterLogits.apply(tokens, self.weight)
        return logits

    def choose(self, logits: Tensor) -> Tensor:
        return logits.topk(self.block.active).indices

    def shares(self, logits: Tensor, chosen: Tensor) -> Tensor:
        shares: Tensor = _Shares.apply(logits, chosen, self.block.renormalize)
        return shares

    def probabilities(self, logits: Tensor) -> Tensor:
        """Of all experts, for the load-balancing loss."""
        return logits.softmax(-1)

    def _settle(self, logits: Tensor, context: LayerContext) -> Tensor:
        """The recorded experts where a token has some, and otherwise the router's own choice."""
        chosen = self.choose(logits).int()
        if context.pack.routes is not None:
            recorded = own_tokens(context.pack.routes)[:, context.layer].int()
            if context.load:
                context.load.note_replay(recorded, chosen)
            chosen = torch.where(recorded[:, :1] < 0, chosen, recorded)
        if context.load:
            context.load.note(context.layer, chosen, context.pack)
        return chosen

    def _balancing_loss(self, logits: Tensor, chosen: Tensor, context: LayerContext) -> Tensor:
        load = context.load
        assert load and load.balancing
        balancing = load.balancing
        table, rows = context.once((self, "pressures"), lambda: balancing.pressures(self.block, chosen, context.pack))
        loss = (self.probabilities(logits) * table[rows]).sum()
        context.once((self, "noted"), lambda: load.note_loss(loss.detach()))
        return loss * balancing.coefficient


class BiasedRouter(Router):
    def __init__(self, config: Any, block: Experts) -> None:
        super().__init__(config, block)
        self.bias = empty(config, block.count)
        summed_over_ranks(self.bias, config.sequence_parallel)

    def logits(self, tokens: Tensor) -> Tensor:
        return super().logits(tokens) + self.bias


class SigmoidRouter(Router):
    block: SigmoidExperts

    def __init__(self, config: Any, block: SigmoidExperts) -> None:
        super().__init__(config, block)
        self.choice_bias = buffer(block.count)

    def choose(self, logits: Tensor) -> Tensor:
        """A group is as good as its best two experts together."""
        block = self.block
        scores = logits.sigmoid() + self.choice_bias
        if block.active_groups < block.groups:
            grouped = scores.unflatten(1, (block.groups, -1))
            merits = grouped.topk(2).values.sum(-1)
            closed = torch.ones_like(merits, dtype=torch.bool).scatter_(1, merits.topk(block.active_groups)[1], False)
            scores = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
        return scores.topk(block.active).indices

    def shares(self, logits: Tensor, chosen: Tensor) -> Tensor:
        shares = logits.gather(1, chosen).sigmoid()
        if self.block.renormalize:
            shares = _normalised(shares)
        return shares * self.block.scale

    def probabilities(self, logits: Tensor) -> Tensor:
        return _normalised(logits.sigmoid())


def _normalised(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


class _WithLoss(torch.autograd.Function):
    """Gives back its first input. The backward pass through it also takes the gradient of a loss."""

    @staticmethod
    def forward(ctx: Any, shares: Tensor, loss: Tensor) -> Tensor:
        return shares.view_as(shares)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        return upstream, upstream.new_ones(())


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

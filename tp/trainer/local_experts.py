"""One rank's experts, as two grouped products over the copies of tokens that have come to them."""

from typing import Any

import torch
from torch import Tensor, nn

from tp.device.kernels import grouped_linear, grouped_weight_gradient
from tp.extend.experts import Experts
from tp.models.families.gpt_oss import ClampedExperts
from tp.trainer.gating import weighted_clamped, weighted_gated
from tp.trainer.layers import empty


def per_expert(config: Any, *shape: int) -> nn.Parameter:
    weight = empty(config, *shape)
    vars(weight)["allreduce"] = False  # Megatron's mark for reducing over the ranks with the same experts
    return weight


class LocalExperts(nn.Module):
    """An adapter attaches itself as ``fc1_lora`` or ``fc2_lora``."""

    def __init__(self, count: int, config: Any, block: Experts) -> None:
        super().__init__()
        self.config = config
        self.block = block
        self.count = count
        self.fc1 = per_expert(config, count, 2 * block.ffn, block.hidden)
        self.fc2 = per_expert(config, count, block.hidden, block.ffn)

    def first_product(self) -> "LateLinear":
        return LateLinear(self._matrices(self.fc1))

    def forward(self, copies: Tensor, shares: Tensor, counts: Tensor, first: "LateLinear") -> Tensor:
        """``copies`` [copies, hidden] and ``shares`` [copies] are sorted by expert, and ``counts`` is [experts]."""
        if not len(copies):  # the weights must still get a gradient, or their reduction never starts
            weights = [first.weights, *(weight for weight in self.parameters() if weight is not self.fc1)]
            return copies * shares[:, None].to(copies.dtype) * sum(weight[(0,) * weight.dim()] for weight in weights)
        return self._compute(copies, shares, counts.cumsum(0, dtype=torch.int32), first)

    def _compute(self, copies: Tensor, shares: Tensor, ends: Tensor, first: "LateLinear") -> Tensor:
        both = self._adapted("fc1", first(copies, ends), copies, ends)
        return self._second_product(weighted_gated(both, shares, self.block.activation), ends)

    def _second_product(self, inner: Tensor, ends: Tensor) -> Tensor:
        return self._adapted("fc2", grouped_linear(inner, self._matrices(self.fc2), ends), inner, ends)

    def _matrices(self, stack: Tensor) -> Tensor:
        """As [experts, outputs, inputs]."""
        return stack

    def _adapted(self, name: str, outputs: Tensor, inputs: Tensor, ends: Tensor) -> Tensor:
        adapter = self._modules.get(f"{name}_lora")
        return adapter(outputs, inputs, ends) if adapter else outputs


class LocalClampedExperts(LocalExperts):
    """gpt-oss's, with the matrices as its files have them. The biases lie flat, so they have no weight decay."""

    block: ClampedExperts

    def __init__(self, count: int, config: Any, block: ClampedExperts) -> None:
        super().__init__(count, config, block)
        self.fc1 = per_expert(config, count, block.hidden, 2 * block.ffn)
        self.fc2 = per_expert(config, count, block.ffn, block.hidden)
        self.fc1_bias = per_expert(config, count * 2 * block.ffn)
        self.fc2_bias = per_expert(config, count * block.hidden)

    def _compute(self, copies: Tensor, shares: Tensor, ends: Tensor, first: "LateLinear") -> Tensor:
        """A product picks each copy's biases. The gradient of an index would be added up in bfloat16."""
        experts = torch.searchsorted(ends, torch.arange(len(copies), device=ends.device), right=True)
        picks = (experts[:, None] == torch.arange(self.count, device=ends.device)).to(copies.dtype)
        both = self._adapted("fc1", first(copies, ends), copies, ends)
        both = both.addmm(picks, self.fc1_bias.view(self.count, -1))
        outputs = self._second_product(weighted_clamped(both, shares, self.block.alpha, self.block.limit), ends)
        return outputs.addmm(picks * shares[:, None].to(picks.dtype), self.fc2_bias.view(self.count, -1))

    def _matrices(self, stack: Tensor) -> Tensor:
        return stack.mT


class LateLinear:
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

"""The variants of RMSNorm that torch has no kernel for. They compute in float32, and keep only their inputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tp.device.fusion import fused
from tp.extend.blocks import Norm


def fused_norm(inputs: Tensor, weight: Tensor, block: Norm, gate: Tensor | None = None) -> Tensor:
    """With a ``gate`` of the inputs' shape, the result is multiplied by its SiLU."""
    # A view would keep all of the tensor that it is a part of, and each layout would be compiled anew.
    output: Tensor = _Norm.apply(inputs.contiguous(), weight, gate, block.zero_centred, block.eps)
    return output


def scaled(heads: Tensor, factors: Tensor, weight: Tensor) -> Tensor:
    """[tokens, heads, dim] times float32 ``factors`` [tokens, 1, 1] and a ``weight`` [heads, dim], rounded once."""
    output: Tensor = _Scaled.apply(heads, factors, weight)
    return output


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, factors: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(heads, factors, weight)
        return _scaled(heads, factors, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads, factors, weight = ctx.saved_tensors
        return _scaled_gradients(heads, factors, weight, upstream)


@fused
def _scaled(heads: Tensor, factors: Tensor, weight: Tensor) -> Tensor:
    return (heads * factors * weight).to(heads.dtype)


@fused
def _scaled_gradients(
    heads: Tensor, factors: Tensor, weight: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    product = upstream.float() * heads
    for_factors = (product * weight).sum((1, 2), keepdim=True)
    return (upstream * factors * weight).to(heads.dtype), for_factors, (product * factors).sum(0).to(weight.dtype)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, gate: Tensor | None, centred: bool, eps: float) -> Tensor:
        ctx.save_for_backward(inputs, weight, gate)
        ctx.options = centred, eps
        return _normalised(inputs, weight, gate, centred, eps)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, gate = ctx.saved_tensors
        centred, eps = ctx.options
        return *_normalised_gradients(inputs, weight, gate, centred, eps, upstream), None, None


def _inverse_rms(inputs: Tensor, eps: float) -> Tensor:
    return (inputs.float().square().mean(-1, keepdim=True) + eps).rsqrt()


def _scale(weight: Tensor, centred: bool) -> Tensor:
    """bfloat16 would lose most of a small weight in 1 + weight."""
    return 1 + weight.float() if centred else weight.float()


@fused
def _normalised(inputs: Tensor, weight: Tensor, gate: Tensor | None, centred: bool, eps: float) -> Tensor:
    output = inputs * _inverse_rms(inputs, eps) * _scale(weight, centred)
    if gate is not None:
        output = output * F.silu(gate.float())
    return output.to(inputs.dtype)


@fused
def _normalised_gradients(
    inputs: Tensor, weight: Tensor, gate: Tensor | None, centred: bool, eps: float, upstream: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    inverse_rms = _inverse_rms(inputs, eps)
    unit = inputs * inverse_rms
    scale = _scale(weight, centred)
    upstream = upstream.float()
    for_gate = None
    if gate is not None:
        for_gate = torch.ops.aten.silu_backward(upstream * unit * scale, gate.float()).to(gate.dtype)
        upstream = upstream * F.silu(gate.float())
    for_weight = (upstream * unit).flatten(0, -2).sum(0)
    for_unit = upstream * scale
    for_inputs = (for_unit - unit * (for_unit * unit).mean(-1, keepdim=True)) * inverse_rms
    return for_inputs.to(inputs.dtype), for_weight.to(weight.dtype), for_gate

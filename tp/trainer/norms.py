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

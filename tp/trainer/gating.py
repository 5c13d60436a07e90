"""What lies between an MLP's two products. It keeps only its inputs for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tp.device.fusion import fused
from tp.extend.blocks import Activation


def gated(both: Tensor, activation: Activation) -> Tensor:
    """``both`` has the gate and then up, in its last axis."""
    output: Tensor = _Gated.apply(both, activation)
    return output


def weighted_gated(both: Tensor, shares: Tensor, activation: Activation) -> Tensor:
    """The same in float32, times each row's share."""
    output: Tensor = _Weighted.apply(both, shares, (_weighted, _weighted_gradients), (activation,))
    return output


def weighted_clamped(both: Tensor, shares: Tensor, alpha: float, limit: float) -> Tensor:
    """gpt-oss's, in which gate and up take turns: (up + 1) · gate · σ(alpha · gate), both within the limit."""
    output: Tensor = _Weighted.apply(both, shares, (_clamped, _clamped_gradients), (alpha, limit))
    return output


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(both)
        ctx.activation = activation
        return _gated(both, activation)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _gated_gradient(ctx.saved_tensors[0], upstream, ctx.activation), None


class _Weighted(torch.autograd.Function):
    """``kernels`` are those of the forward and the backward pass, which both take the ``options`` last."""

    @staticmethod
    def forward(ctx: Any, both: Tensor, shares: Tensor, kernels: tuple[Any, Any], options: tuple[Any, ...]) -> Any:
        ctx.save_for_backward(both, shares)
        forward, ctx.kernel = kernels
        ctx.options = options
        return forward(both, shares, *options)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.kernel(*ctx.saved_tensors, upstream, *ctx.options), None, None


def _activated(gate: Tensor, activation: Activation) -> Tensor:
    return F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")


def _gate_gradient(upstream: Tensor, gate: Tensor, activation: Activation) -> Any:
    if activation == "silu":
        return torch.ops.aten.silu_backward(upstream, gate)
    return torch.ops.aten.gelu_backward(upstream, gate, approximate="tanh")


@fused
def _gated(both: Tensor, activation: Activation) -> Tensor:
    gate, up = both.chunk(2, -1)
    return _activated(gate, activation).mul_(up)


@fused
def _gated_gradient(both: Tensor, upstream: Tensor, activation: Activation) -> Tensor:
    gate, up = both.chunk(2, -1)
    return torch.cat([_gate_gradient(upstream * up, gate, activation), _activated(gate, activation).mul_(upstream)], -1)


@fused
def _weighted(both: Tensor, shares: Tensor, activation: Activation) -> Tensor:
    gate, up = both.float().chunk(2, -1)
    return (_activated(gate, activation) * up * shares[:, None]).to(both.dtype)


@fused
def _weighted_gradients(
    both: Tensor, shares: Tensor, upstream: Tensor, activation: Activation
) -> tuple[Tensor, Tensor]:
    gate, up = both.float().chunk(2, -1)
    activated = _activated(gate, activation)
    weighted = upstream * shares[:, None]
    for_both = torch.cat([_gate_gradient(weighted * up, gate, activation), weighted * activated], -1)
    return for_both.to(both.dtype), (upstream * activated * up).sum(-1)


@fused
def _clamped(both: Tensor, shares: Tensor, alpha: float, limit: float) -> Tensor:
    gate, up = both.float().unflatten(-1, (-1, 2)).unbind(-1)
    gate = gate.clamp(max=limit)
    return (gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1) * shares[:, None]).to(both.dtype)


@fused
def _clamped_gradients(
    both: Tensor, shares: Tensor, upstream: Tensor, alpha: float, limit: float
) -> tuple[Tensor, Tensor]:
    free_gate, free_up = both.float().unflatten(-1, (-1, 2)).unbind(-1)
    gate = free_gate.clamp(max=limit)
    up = free_up.clamp(-limit, limit) + 1
    activated = gate * (alpha * gate).sigmoid()
    weighted = upstream * shares[:, None]
    for_gate = torch.ops.aten.silu_backward(weighted * up, alpha * gate) * (free_gate <= limit)
    for_up = weighted * activated * (free_up.abs() <= limit)
    return torch.stack([for_gate, for_up], -1).flatten(-2).to(both.dtype), (upstream * activated * up).sum(-1)

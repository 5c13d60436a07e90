"""Small operations that each device does in its own way."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tp.device import stand_ins


def to_device(values: Any, device: torch.device) -> Tensor:
    """Copies an array or a tensor from the host. A plain copy would first wait for all that the GPU has queued."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def float32_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """[tokens, inputs] times the transposed weight, with no rounding to bfloat16. Do not differentiate it."""
    if inputs.is_cpu or inputs.dtype == torch.float32:
        return inputs.float() @ weight.float().T
    return torch.mm(inputs, weight.T, out_dtype=torch.float32)


def grouped_linear(inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each run of rows, up to its end, times its own of the transposed ``weights`` [runs, outputs, inputs]."""
    if inputs.is_meta and inputs.dtype != torch.bfloat16:  # which real devices take, and torch's meta kernel refuses
        return inputs @ weights[0].T
    return F.grouped_mm(inputs, weights.mT, offs=ends)


def grouped_weight_gradient(inputs: Tensor, upstream: Tensor, ends: Tensor) -> Tensor:
    """That of `grouped_linear`, by the call that autograd would make."""
    if inputs.is_meta and inputs.dtype != torch.bfloat16:
        return inputs.new_empty(len(ends), upstream.shape[1], inputs.shape[1])
    return F.grouped_mm(upstream.T, inputs, offs=ends)


def rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    if inputs.is_meta:
        return stand_ins.rms_norm(inputs, weight)
    return F.rms_norm(inputs, weight.shape, weight, eps)


def permute(rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """The rows in that order. With the inverse at hand, the backward pass need not add with atomics."""
    permuted: Tensor = _Permute.apply(rows, order, inverse)
    return permuted


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream.index_select(0, *ctx.saved_tensors), None, None


class HostCounts:
    """A matrix of counts on its way to the host. Reading it waits only for what the GPU had queued before."""

    def __init__(self, counts: Tensor, total: int) -> None:
        self._total = total
        self._counts = counts.to("cpu", non_blocking=True) if counts.is_cuda else counts
        self._copied = torch.cuda.current_stream().record_event() if counts.is_cuda else None

    @cached_property
    def rows(self) -> list[list[int]]:
        """With no data, each row shares ``total`` evenly."""
        if self._copied is not None:
            self._copied.synchronize()
        if not self._counts.is_meta:
            return self._counts.tolist()
        self._counts[0, 0].item()  # for the recorder, which counts the waits
        rows, columns = self._counts.shape
        each, rest = divmod(self._total, columns)
        return [[each + (column < rest) for column in range(columns)]] * rows

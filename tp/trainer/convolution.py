"""A causal convolution over each channel, then SiLU. A token reads those before it in its own sample.

So the first tokens of a branch read the last of its trunk, and those of the root where the trunk is short.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tp.device.fusion import fused
from tp.device.kernels import to_device
from tp.device.levels import Levels


@dataclass(frozen=True)
class Taps:
    """Which output reads which input through each column of the weight. -1 is none."""

    sources: Tensor
    """[kernel, outputs]: the input that it reads."""
    readers: Tensor
    """[kernel, inputs]: one output that reads it."""
    forks: Tensor
    """[3, count]: the column, output and input of all other reads, where several runs continue one."""


def taps_of(levels: Levels, kernel: int, device: torch.device) -> Taps:
    """The inputs are in the row's order, and the outputs come level after level."""
    sources = np.empty((kernel, len(levels.order)), np.int64)
    sources[-1] = levels.order
    for column in reversed(range(kernel - 1)):
        later = sources[column + 1]
        sources[column] = np.where(later < 0, -1, levels.previous[later])
    columns, outputs = np.nonzero(sources >= 0)
    inputs = sources[columns, outputs]
    readers = np.full_like(sources, -1)
    readers[columns, inputs] = outputs
    is_fork = readers[columns, inputs] != outputs
    forks = np.stack([columns[is_fork], outputs[is_fork], inputs[is_fork]])
    return Taps(to_device(sources, device), to_device(readers, device), to_device(forks, device))


def convolve(inputs: Tensor, weight: Tensor, taps: Taps) -> Tensor:
    """[tokens, channels] to the same, with a weight [channels, kernel]."""
    output: Tensor = _Convolution.apply(inputs, weight, taps.sources, taps.readers, taps.forks)
    return output


class _Convolution(torch.autograd.Function):
    """It keeps only its inputs. Its backward pass gathers, since scattering would add with atomics, in any order."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, sources: Tensor, readers: Tensor, forks: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight, sources, readers, forks)
        return _activated(inputs, weight, sources)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, sources, readers, forks = ctx.saved_tensors
        for_sums, for_weight = _activated_gradients(inputs, weight, sources, upstream)
        for_inputs = _transposed(for_sums, weight, readers)
        if forks.numel():
            columns, outputs, places = forks
            for_inputs.index_put_((places,), for_sums[outputs] * weight.T[columns], accumulate=True)
        return for_inputs, for_weight, None, None, None


def _tap(values: Tensor, places: Tensor) -> Tensor:
    """The rows at those places in float32, and zeros for -1."""
    return values.index_select(0, places.clamp(min=0)).float().masked_fill_((places < 0)[:, None], 0)


def _sums(values: Tensor, weight: Tensor, places: Tensor) -> Tensor:
    total = _tap(values, places[0]).mul_(weight[:, 0].float().contiguous())
    for column in range(1, weight.shape[1]):
        total.addcmul_(_tap(values, places[column]), weight[:, column].float().contiguous())
    return total


@fused
def _activated(inputs: Tensor, weight: Tensor, sources: Tensor) -> Tensor:
    return F.silu(_sums(inputs, weight, sources)).to(inputs.dtype)


@fused
def _activated_gradients(inputs: Tensor, weight: Tensor, sources: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the sums before SiLU, and of the weight."""
    for_sums = torch.ops.aten.silu_backward(upstream.float(), _sums(inputs, weight, sources))
    columns = [_tap(inputs, sources[column]).mul_(for_sums).sum(0) for column in range(weight.shape[1])]
    return for_sums.to(inputs.dtype), torch.stack(columns, 1).to(weight.dtype)


@fused
def _transposed(for_sums: Tensor, weight: Tensor, readers: Tensor) -> Tensor:
    return _sums(for_sums, weight, readers).to(for_sums.dtype)

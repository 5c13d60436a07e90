"""Products in float32 on a CPU, through oneDNN. torch would take MKL, which makes poor use of AMD's AVX-512."""

import warnings
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LARGE = 128
"""With a shorter side, making oneDNN's kernel for a new shape takes longer than it saves."""


@cache
def prefer_onednn() -> Any:
    """From now on, for every large product in this process. Megatron's layers offer no narrower way in.

    Not without AVX-512: there MKL's large products are a quarter faster than oneDNN's.
    """
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return None
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        library.impl("mm", _product, "CPU")
    return library  # which undoes that when it is freed


class PackedWeights:
    """A product first repacks its weights, which for few tokens takes as long as multiplying. This keeps them."""

    def __init__(self) -> None:
        self._packed: dict[Tensor, Tensor] = {}

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not (_suits(inputs, weight) and inputs.numel()):
            return F.linear(inputs, weight, bias)
        if weight not in self._packed:
            self._packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.data, 32)
        return _linear(inputs, self._packed[weight], bias if bias is None else bias.data)

    def forget(self) -> None:
        """Call it whenever the weights change."""
        self._packed.clear()


def _product(left: Tensor, right: Tensor) -> Tensor:
    fit = left.dim() == right.dim() == 2 and left.shape[1] == len(right) and _suits(left, right)
    dense = fit and left.is_contiguous() and (right.is_contiguous() or right.T.is_contiguous())
    if dense and min(*left.shape, *right.shape) >= _LARGE:
        return _linear(left, right.T, None)
    return torch.mm(left, right, out=left.new_empty(0))  # another overload, so still torch's own


def _suits(*tensors: Tensor) -> bool:
    return torch.backends.mkldnn.is_available() and all(tensor.dtype == torch.float32 for tensor in tensors)


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return product

"""From the forms of `tp.models.quantized` to bfloat16."""

import torch
from torch import Tensor

_E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
"""MXFP4's magnitudes. The fourth bit is the sign."""
_EXPONENT_BIAS = 127


def from_fp8(values: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    """The last block of a row or a column may be a part of one."""
    rows, columns = values.shape[-2:]
    factors = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return (values.float() * factors[..., :rows, :columns]).bfloat16()


def from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """A byte's low four bits come first. It goes expert by expert, since the steps between take many times the room."""
    experts, outputs, groups, packed = blocks.shape
    numbers = torch.cat([_E2M1, -_E2M1])
    pairs = torch.cartesian_prod(numbers, numbers).flip(1)  # what each byte stands for
    matrices = torch.empty(experts, 2 * groups * packed, outputs, dtype=torch.bfloat16)
    for matrix, own, exponents in zip(matrices, blocks, scales, strict=True):
        factors = (exponents.float() - _EXPONENT_BIAS).exp2()
        matrix.copy_((pairs[own.int()] * factors[..., None, None]).flatten(1).T)
    return matrices

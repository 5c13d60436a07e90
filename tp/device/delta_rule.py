"""The gated delta rule over a row of sequences, each of which starts from an empty state.

The inputs are query, key and value [tokens, heads, dim], then log decay and beta [tokens, heads].
"""

import os
from collections.abc import Sequence
from inspect import unwrap
from itertools import accumulate

import torch
from torch import Tensor

from tp.device import stand_ins
from tp.errors import JobError


def delta_rule(lengths: Sequence[int], *inputs: Tensor) -> Tensor:
    if inputs[0].is_meta:
        return stand_ins.delta_rule(*inputs)
    return by_fla(lengths, *inputs) if inputs[0].is_cuda else by_transformers(lengths, *inputs)


def by_fla(lengths: Sequence[int], *inputs: Tensor) -> Tensor:
    # Where it finds an nvcc, fla 0.6.2 would compile a TileLang kernel with it, whatever that nvcc's version.
    os.environ.setdefault("FLA_TILELANG", "0")
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except ImportError:
        raise JobError("linear attention on a GPU needs fla-core; run `pip install 'tp-slurm[gpu]'`") from None
    query, key, value, decay, beta = (tensor[None] for tensor in inputs)
    starts = torch.tensor([0, *accumulate(lengths)], device=query.device)
    output, _ = chunk_gated_delta_rule(
        query, key, value, g=decay, beta=beta, use_qk_l2norm_in_kernel=True, cu_seqlens=starts
    )
    return torch.as_tensor(output[0])


def by_transformers(lengths: Sequence[int], *inputs: Tensor) -> Tensor:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    in_torch = unwrap(torch_chunk_gated_delta_rule)  # the wrapper hands over to fla where that is installed
    outputs = []
    for sequence in zip(*(tensor[None].split(list(lengths), 1) for tensor in inputs), strict=True):
        query, key, value, decay, beta = sequence
        output, _ = in_torch(query, key, value, g=decay, beta=beta, use_qk_l2norm_in_kernel=True)
        outputs.append(output[0])
    return torch.cat(outputs)

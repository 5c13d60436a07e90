"""The gated delta rule over a row of sequences, each of which starts from an empty state."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tp.errors import JobError


def delta_rule(lengths: Sequence[int], *inputs: Tensor) -> Tensor:
    """The inputs are query, key and value [tokens, heads, dim], then log decay and beta [tokens, heads]."""
    if inputs[0].is_cuda:
        try:
            from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        except ImportError:
            raise JobError("linear attention on a GPU needs its kernels; run `pip install fla-core`") from None
        query, key, value, decay, beta = (tensor[None] for tensor in inputs)
        starts = torch.tensor([0, *accumulate(lengths)], device=query.device)
        output, _ = chunk_gated_delta_rule(
            query, key, value, g=decay, beta=beta, use_qk_l2norm_in_kernel=True, cu_seqlens=starts
        )
        return torch.as_tensor(output[0])

    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    outputs = []
    for sequence in zip(*(tensor[None].split(list(lengths), 1) for tensor in inputs), strict=True):
        query, key, value, decay, beta = sequence
        output, _ = torch_chunk_gated_delta_rule(query, key, value, g=decay, beta=beta, use_qk_l2norm_in_kernel=True)
        outputs.append(output[0])
    return torch.cat(outputs)

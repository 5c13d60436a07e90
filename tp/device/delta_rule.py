"""The gated delta rule over a row of trees. Each run of tokens starts from its parent's last state, or from zeros.

The inputs are query, key and value [tokens, heads, dim], then log decay and beta [tokens, heads], level after level.
States are [runs, heads, key dim, value dim], in float32.
"""

import os
from collections.abc import Callable, Sequence
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor

from tp.device import stand_ins
from tp.device.levels import Level
from tp.errors import JobError
from tp.extend.blocks import DELTA_CHUNK

Kernel = Callable[[Level, Sequence[Tensor], Tensor | None, bool], tuple[Tensor, Any]]
"""From a level's inputs and first states to its outputs and, where it has children, its last states."""


def delta_rule(levels: Sequence[Level], *inputs: Tensor, kernel: Kernel | None = None) -> Tensor:
    kernel = kernel or {"cuda": by_fla, "cpu": by_transformers, "meta": by_stand_in}[inputs[0].device.type]
    if len(levels) == 1:  # splitting would cost a copy of each gradient
        return kernel(levels[0], inputs, None, False)[0]
    sizes = [sum(level.lengths) for level in levels]
    outputs = []
    states: Any = None
    for level, *own in zip(levels, *(tensor.split(sizes) for tensor in inputs), strict=True):
        # The gradient of indexing is added up in a fixed order on a GPU. That of index_select takes atomics.
        first = None if level.parents is None else states[level.parents]
        output, states = kernel(level, own, first, level is not levels[-1])
        outputs.append(output)
    return torch.cat(outputs)


def by_fla(level: Level, inputs: Sequence[Tensor], first: Tensor | None, has_children: bool) -> tuple[Tensor, Any]:
    # Where it finds an nvcc, fla 0.6.2 would compile a TileLang kernel with it, whatever that nvcc's version.
    os.environ.setdefault("FLA_TILELANG", "0")
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except ImportError:
        raise JobError("linear attention on a GPU needs fla-core; run `pip install 'tp-slurm[gpu]'`") from None
    output, last = chunk_gated_delta_rule(
        *(tensor[None] for tensor in inputs),
        initial_state=first,
        output_final_state=has_children,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=level.starts,
        chunk_indices=level.chunks,
        chunk_size=DELTA_CHUNK,
    )
    return output.squeeze(0), last


def by_transformers(
    level: Level, inputs: Sequence[Tensor], first: Tensor | None, has_children: bool
) -> tuple[Tensor, Any]:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    in_torch = unwrap(torch_chunk_gated_delta_rule)  # the wrapper hands over to fla where that is installed
    states = [None] * len(level.lengths) if first is None else first.split(1)
    outputs = []
    last = []
    for state, *run in zip(states, *(tensor[None].split(level.lengths, 1) for tensor in inputs), strict=True):
        output, final = in_torch(
            *run,
            chunk_size=min(DELTA_CHUNK, run[0].shape[1]),  # it would pad a short run to a whole chunk
            initial_state=state,
            output_final_state=has_children,
            use_qk_l2norm_in_kernel=True,
        )
        outputs.append(output.squeeze(0))
        last.append(final)
    return torch.cat(outputs), torch.cat(last) if has_children else None


def by_stand_in(level: Level, inputs: Sequence[Tensor], first: Tensor | None, has_children: bool) -> tuple[Tensor, Any]:
    output = stand_ins.delta_rule(inputs, first, len(level.chunks))
    return output, stand_ins.last_states(output, len(level.lengths), inputs[1].shape[-1]) if has_children else None

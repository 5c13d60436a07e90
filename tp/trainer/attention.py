"""Grouped-query attention, with the variants that `Attention` lists."""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.tensor_parallel.mappings import all_gather_last_dim_from_tensor_parallel_region
from torch import Tensor, nn

from tp.device.kernels import rms_norm
from tp.extend.blocks import Attention, Norm
from tp.trainer.context import LayerContext
from tp.trainer.layers import NormModule, by_inputs, by_outputs, empty, summed_over_ranks
from tp.trainer.norms import scaled


class AttentionModule(nn.Module):
    def __init__(self, config: Any, block: Attention) -> None:
        super().__init__()
        self.block = block
        self.ranks = config.tensor_model_parallel_size
        self.query_dim = block.head_dim * (1 + block.gated)
        self.key_value_dim = block.head_dim * (2 - block.values_from_keys)
        width = block.heads * self.query_dim + block.kv_heads * self.key_value_dim
        self.linear_qkv = by_outputs(config, block.hidden, width, bias=block.qkv_bias)
        self.linear_proj = by_inputs(config, block.query_width, block.hidden)
        self.q_norm = _qk_norm(config, block, block.heads)
        self.k_norm = _qk_norm(config, block, block.kv_heads)
        self.sinks = empty(config, block.heads // self.ranks) if block.sinks else None
        if block.output_bias:
            self.output_bias = empty(config, block.hidden)
            summed_over_ranks(self.output_bias, config.sequence_parallel)

    def forward(self, hidden: Tensor, context: LayerContext) -> Any:
        block = self.block
        query, key, value = self._project(hidden)
        if block.gated:
            query, gate = query.chunk(2, -1)
        if block.value_norm_eps is not None:
            value = rms_norm(value, value.new_ones(block.head_dim), block.value_norm_eps)
        query = context.rotate(self.q_norm(query), block.rotary)
        key = context.rotate(self.k_norm(key), block.rotary)
        output = context.attend(query, key, value, block.window, block.scale, self.sinks)
        if block.gated:
            output = output * gate.sigmoid()
        output = self.linear_proj(output.reshape(len(output), 1, -1))[0]
        return output + self.output_bias if block.output_bias else output

    def _project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """This rank's queries, keys and values, each [tokens, heads, dim]."""
        block = self.block
        mixed = self.linear_qkv(hidden)[0].squeeze(1)
        sharers = max(1, self.ranks // block.kv_heads)  # ranks that need the same key-value head
        group, seat = divmod(parallel_state.get_tensor_model_parallel_rank(), sharers)
        if sharers > 1:
            mixed = all_gather_last_dim_from_tensor_parallel_region(mixed).chunk(block.kv_heads, -1)[group]
        queries = block.heads // block.kv_heads * self.query_dim
        sizes = [queries, *[block.head_dim] * (2 - block.values_from_keys)]
        query, *keys_and_values = mixed.unflatten(-1, (-1, sum(sizes))).split(sizes, -1)
        query = query.reshape(len(mixed), -1, self.query_dim)
        if sharers > 1:
            query = query.chunk(sharers, 1)[seat]
        return query, keys_and_values[0], keys_and_values[-1]


def _qk_norm(config: Any, block: Attention, heads: int) -> nn.Module:
    if block.qk_norm is None:
        return nn.Identity()
    if block.qk_norm_spans_heads:
        return _NormOverHeads(config, block.qk_norm, heads)
    return NormModule(config, block.qk_norm, per_head=True)


class _NormOverHeads(nn.Module):
    """RMSNorm over all of a token's heads, of which each TP rank has some. ``norm`` has the size of one head."""

    def __init__(self, config: Any, norm: Norm, heads: int) -> None:
        super().__init__()
        self.norm = norm
        self.heads = heads
        self.weight = empty(config, heads * norm.hidden)
        summed_over_ranks(self.weight, True)

    def forward(self, heads: Tensor) -> Tensor:
        ranks = parallel_state.get_tensor_model_parallel_group()
        heads = heads.contiguous()
        squares = torch.linalg.vector_norm(heads, dim=(1, 2), keepdim=True, dtype=torch.float32).square()
        # Each rank uses the sum for heads of its own, so its gradient is added up too.
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(squares.clone())
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares)
        inverse_rms = (squares / (ranks.size() * heads[0].numel()) + self.norm.eps).rsqrt()
        first = ranks.rank() * self.heads // ranks.size()
        weight = self.weight.view(self.heads, -1)[first : first + heads.shape[1]]
        return scaled(heads, inverse_rms, weight + 1 if self.norm.zero_centred else weight)

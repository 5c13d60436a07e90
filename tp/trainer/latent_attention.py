"""DeepSeek's latent attention. For training, the short vectors are expanded to whole keys and values."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from tp.models.families.deepseek_v3.blocks import LatentAttention
from tp.trainer.context import LayerContext
from tp.trainer.layers import NormModule, by_inputs, by_outputs, empty, summed_over_ranks


class LatentAttentionModule(nn.Module):
    """Every TP rank holds the projections to the short vectors whole, and expands those for its own heads."""

    def __init__(self, config: Any, block: LatentAttention) -> None:
        super().__init__()
        self.block = block
        self.splits_tokens = config.sequence_parallel
        if block.query_rank:
            self.q_down = empty(config, block.query_rank, block.hidden)
            summed_over_ranks(self.q_down, config.sequence_parallel)
            self.q_norm = NormModule(config, block.latent_norm(block.query_rank))
        self.linear_q = by_outputs(config, block.query_rank or block.hidden, block.query_width)
        self.kv_down = empty(config, block.kv_rank + block.rotary.head_dim, block.hidden)
        summed_over_ranks(self.kv_down, config.sequence_parallel)
        self.kv_norm = NormModule(config, block.latent_norm(block.kv_rank))
        self.linear_kv = by_outputs(config, block.kv_rank, block.expanded_width)
        self.linear_proj = by_inputs(config, block.output_width, block.hidden)

    def forward(self, hidden: Tensor, context: LayerContext) -> Any:
        query = self._queries(hidden, context)
        key, value = self._keys_values(hidden, context)
        output = context.attend(query, key, value, scale=self.block.scale)
        return self.linear_proj(output.reshape(len(output), 1, -1))[0]

    def _queries(self, hidden: Tensor, context: LayerContext) -> Tensor:
        block = self.block
        if block.query_rank:
            hidden = self.q_norm(F.linear(hidden, self.q_down))
        heads = self.linear_q(hidden)[0].squeeze(1).unflatten(-1, (-1, block.head_dim))
        plain, rotated = heads.split([block.head_dim - block.rotary.head_dim, block.rotary.head_dim], -1)
        return torch.cat([plain, self._rotate(rotated, context)], -1)

    def _keys_values(self, hidden: Tensor, context: LayerContext) -> tuple[Tensor, Tensor]:
        block = self.block
        latent, rotated = F.linear(hidden, self.kv_down).split([block.kv_rank, block.rotary.head_dim], -1)
        if self.splits_tokens:
            rotated = tensor_parallel.gather_from_sequence_parallel_region(rotated)
        else:
            rotated = tensor_parallel.copy_to_tensor_model_parallel_region(rotated)
        sizes = [block.head_dim - block.rotary.head_dim, block.value_dim]
        expanded = self.linear_kv(self.kv_norm(latent))[0].squeeze(1)
        plain, value = expanded.unflatten(-1, (-1, sum(sizes))).split(sizes, -1)
        rotated = self._rotate(rotated, context).expand(-1, plain.shape[1], -1)
        return torch.cat([plain, rotated], -1), value

    def _rotate(self, heads: Tensor, context: LayerContext) -> Tensor:
        """Queries and keys are reordered alike, which leaves their products as they are."""
        if self.block.interleaved:
            heads = heads.unflatten(-1, (-1, 2)).mT.flatten(-2)
        return context.rotate(heads, self.block.rotary)

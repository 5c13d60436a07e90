"""Gated DeltaNet, over a row whose samples may share their beginnings."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp.device.delta_rule import delta_rule
from tp.device.levels import levels_of
from tp.extend.blocks import LinearAttention
from tp.trainer import context_parallel
from tp.trainer.context import LayerContext
from tp.trainer.convolution import Taps, convolve, taps_of
from tp.trainer.layers import NormModule, by_inputs, by_outputs, empty
from tp.trainer.norms import fused_norm


class LinearAttentionModule(nn.Module):
    """From the convolution to the output's norm, the tokens are in the order of `Levels`."""

    def __init__(self, config: Any, net: LinearAttention) -> None:
        super().__init__()
        self.net = net
        ranks = config.tensor_model_parallel_size
        keys = net.key_heads * net.key_dim
        values = net.value_heads * net.value_dim
        heads = net.value_heads
        self.qkv = [keys // ranks, keys // ranks, values // ranks]
        self.outputs = [sum(self.qkv), values // ranks, heads // ranks, heads // ranks]
        self.in_proj = by_outputs(config, net.hidden, sum(self.outputs) * ranks)
        self.conv = empty(config, sum(self.qkv), net.kernel)
        self.A_log = empty(config, heads // ranks)
        self.dt_bias = empty(config, heads // ranks)
        self.out_norm = NormModule(config, net.output_norm, per_head=True)
        self.out_proj = by_inputs(config, values, net.hidden)

    def forward(self, hidden: Tensor, context: LayerContext) -> Any:
        net = self.net
        levels = context.once(levels_of, lambda: levels_of(context.pack.trees, context.pack.root, hidden.device))
        taps = context.once((taps_of, net.kernel), lambda: taps_of(levels, net.kernel, hidden.device))
        mixed, gate, beta, decay = self.in_proj(hidden)[0].squeeze(1).split(self.outputs, -1)
        query, key, value = self._convolved(mixed, taps)
        repeats = net.value_heads // net.key_heads
        query, key = (part.unflatten(-1, (-1, net.key_dim)).repeat_interleave(repeats, 1) for part in (query, key))
        value, gate = (part.unflatten(-1, (-1, net.value_dim)) for part in (value, gate))
        decay = -self.A_log.float().exp() * F.softplus(decay.float() + self.dt_bias)
        decay, beta = (levels.from_row(context_parallel.by_heads(part)) for part in (decay, beta))
        output = levels.to_row(delta_rule(levels.levels, query, key, value, decay, beta.sigmoid()))
        output = fused_norm(context_parallel.by_tokens(output), self.out_norm.weight, net.output_norm, gate)
        return self.out_proj(output.reshape(len(output), 1, -1))[0]

    def _convolved(self, mixed: Tensor, taps: Taps) -> tuple[Tensor, ...]:
        """The queries, keys and values of this CP rank's heads, for the whole row."""
        ranks = context_parallel.ranks().size()
        weight: Tensor = self.conv
        if ranks > 1:
            mixed = torch.cat([context_parallel.by_heads(part) for part in mixed.split(self.qkv, -1)], -1)
            weight = torch.cat([context_parallel.own_heads(part) for part in weight.split(self.qkv)])
        return convolve(mixed, weight, taps).split([width // ranks for width in self.qkv], -1)

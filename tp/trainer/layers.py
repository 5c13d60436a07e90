"""What tp puts into Megatron's layer spec in place of the stock modules, which cannot take a packed row of trees.

Activations are [tokens, 1, hidden], as Megatron has them. Under sequence parallelism a rank holds its share of the
tokens between layers, and the linear layers gather and scatter them.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.tensor_parallel.mappings import all_gather_last_dim_from_tensor_parallel_region
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tp.device.delta_rule import delta_rule
from tp.device.fusion import fused
from tp.device.kernels import rms_norm
from tp.extend.family import ModelShape
from tp.trainer.packing import Pack


@dataclass(frozen=True)
class LayerContext:
    """What the layers know of a micro-batch. It travels through Megatron's decoder as the attention mask."""

    pack: Pack
    cos: Tensor
    sin: Tensor
    """[tokens, 1, rotated dims / 2], by each token's position."""

    def rotate(self, heads: Tensor) -> Tensor:
        return _rotated(heads, self.cos, self.sin)


@fused
def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    a, b, rest = heads.split([half, half, heads.shape[-1] - 2 * half], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


class RecomputedLayer(TransformerLayer):
    """Megatron's own recomputation passes only tensors, and loses LoRA's gradients behind a frozen embedding."""

    def forward(self, **inputs: Any) -> Any:
        return checkpoint(super().forward, use_reentrant=False, preserve_rng_state=False, **inputs)


class Norm(nn.Module):
    """RMSNorm. The stock one refuses sequence parallelism and zero-centred weights."""

    def __init__(self, config: Any, hidden_size: int, eps: float, per_head: bool = False) -> None:
        super().__init__()
        self.weight = empty(config, hidden_size)
        self.eps, self.centred = eps, config.layernorm_zero_centered_gamma
        summed_over_ranks(self.weight, per_head or config.sequence_parallel)

    def forward(self, x: Tensor) -> Tensor:
        if self.centred:  # bfloat16 would lose most of a small weight in 1 + weight
            return rms_norm(x.float(), 1 + self.weight.float(), self.eps).to(x.dtype)
        return rms_norm(x, self.weight, self.eps)


class SwiGlu(nn.Module):
    """It keeps only its input for the backward pass. The stock one keeps twice that, unless it is compiled."""

    def __init__(self, config: Any) -> None:
        super().__init__()

    def forward(self, both: Tensor) -> Any:
        return _SwiGlu.apply(both)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return _gated(both)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return _gated_gradient(ctx.saved_tensors[0], upstream)


@fused
def _gated(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return F.silu(gate).mul_(up)


@fused
def _gated_gradient(both: Tensor, upstream: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return torch.cat([torch.ops.aten.silu_backward(upstream * up, gate), F.silu(gate).mul_(upstream)], -1)


class Attention(nn.Module):
    def __init__(self, config: Any, model: ModelShape, **_: Any) -> None:
        super().__init__()
        self.model, self.ranks = model, config.tensor_model_parallel_size
        self.query_dim = model.head_dim * (1 + model.gated_attention)
        width = model.heads * self.query_dim + 2 * model.kv_heads * model.head_dim
        self.linear_qkv = by_outputs(config, model.hidden, width, bias=model.qkv_bias)
        self.linear_proj = by_inputs(config, model.heads * model.head_dim, model.hidden)
        self.q_norm, self.k_norm = (
            Norm(config, model.head_dim, model.norm_eps, per_head=True) if model.qk_norm else nn.Identity()
            for _ in "qk"
        )

    def forward(self, hidden: Tensor, attention_mask: LayerContext, **_: Any) -> Any:
        row, model, dim = attention_mask, self.model, self.model.head_dim
        mixed = self.linear_qkv(hidden)[0].squeeze(1)
        sharers = max(1, self.ranks // model.kv_heads)  # ranks that need the same key-value head
        group, seat = divmod(parallel_state.get_tensor_model_parallel_rank(), sharers)
        if sharers > 1:
            mixed = all_gather_last_dim_from_tensor_parallel_region(mixed).chunk(model.kv_heads, -1)[group]
        queries = model.heads // model.kv_heads * self.query_dim
        query, key, value = mixed.unflatten(-1, (-1, queries + 2 * dim)).split([queries, dim, dim], -1)
        query = query.reshape(len(mixed), -1, self.query_dim)
        if sharers > 1:
            query = query.chunk(sharers, 1)[seat]
        if model.gated_attention:
            query, gate = query.chunk(2, -1)
        output = row.pack.attend(row.rotate(self.q_norm(query)), row.rotate(self.k_norm(key)), value)
        if model.gated_attention:
            output = output * gate.sigmoid()
        return self.linear_proj(output.reshape(len(mixed), 1, -1))


class DeltaNet(nn.Module):
    """Linear attention. Its state runs along the row, so every tree must be a plain sequence with no branches."""

    def __init__(self, config: Any, model: ModelShape, **_: Any) -> None:
        super().__init__()
        assert model.delta_net is not None
        self.net = net = model.delta_net
        ranks = config.tensor_model_parallel_size
        keys, values, heads = net.key_heads * net.key_dim, net.value_heads * net.value_dim, net.value_heads
        self.qkv = [keys // ranks, keys // ranks, values // ranks]
        self.outputs = [sum(self.qkv), values // ranks, heads // ranks, heads // ranks]
        self.in_proj = by_outputs(config, model.hidden, sum(self.outputs) * ranks)
        self.conv = empty(config, sum(self.qkv), net.kernel)
        self.A_log, self.dt_bias = empty(config, heads // ranks), empty(config, heads // ranks)
        self.out_norm = Norm(config, net.value_dim, model.norm_eps, per_head=True)
        self.out_norm.centred = False
        self.out_proj = by_inputs(config, values, model.hidden)

    def forward(self, hidden: Tensor, attention_mask: LayerContext, **_: Any) -> Any:
        pack, net = attention_mask.pack, self.net
        mixed, gate, beta, decay = self.in_proj(hidden)[0].squeeze(1).split(self.outputs, -1)
        blended = mixed * self.conv[:, -1].float()
        for back in range(1, net.kernel):  # a causal convolution that stops at the start of each sequence
            earlier = mixed.roll(back, 0) * (pack.positions >= back)[:, None]
            blended = blended + earlier * self.conv[:, -1 - back].float()
        query, key, value = F.silu(blended).to(mixed.dtype).split(self.qkv, -1)
        repeats = net.value_heads // net.key_heads
        query, key = (part.unflatten(-1, (-1, net.key_dim)).repeat_interleave(repeats, 1) for part in (query, key))
        value, gate = (part.unflatten(-1, (-1, net.value_dim)) for part in (value, gate))
        decay = -self.A_log.float().exp() * F.softplus(decay.float() + self.dt_bias)
        output = delta_rule([tree.trunk for tree in pack.trees], query, key, value, decay, beta.sigmoid())
        output = (self.out_norm(output) * F.silu(gate.float())).to(output.dtype)
        return self.out_proj(output.reshape(len(output), 1, -1))


def empty(config: Any, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=torch.cuda.current_device()))


def summed_over_ranks(weight: nn.Parameter, partial: bool) -> None:
    """Marks a weight of which each TP rank has a copy, and sees only some of the tokens or heads."""
    vars(weight)["partial_gradient"] = partial


def by_outputs(config: Any, inputs: int, outputs: int, bias: bool = False) -> Any:
    return ColumnParallelLinear(inputs, outputs, config=config, init_method=None, bias=bias)


def by_inputs(config: Any, inputs: int, outputs: int) -> Any:
    options = {"bias": False, "input_is_parallel": True, "skip_bias_add": True}
    return RowParallelLinear(inputs, outputs, config=config, init_method=None, **options)

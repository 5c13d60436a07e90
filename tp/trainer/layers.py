"""The modules of the shared blocks, and the layer that holds any. Megatron's own cannot take a packed row of trees.

Activations are [tokens, 1, hidden], as Megatron has them. Under sequence parallelism a rank holds its share of the
tokens between layers, and the linear layers gather and scatter them.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.tensor_parallel.mappings import all_gather_last_dim_from_tensor_parallel_region
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tp.device.fusion import fused
from tp.device.kernels import rms_norm
from tp.extend.blocks import MLP, Attention, Norm, Rotary
from tp.extend.family import LayerSpec
from tp.extend.loading import load
from tp.trainer.norms import fused_norm
from tp.trainer.packing import Pack

_T = TypeVar("_T")


@dataclass(frozen=True)
class LayerContext:
    """What the layers know of a micro-batch. It travels through Megatron's decoder as the attention mask."""

    pack: Pack
    angles: Mapping[Rotary, tuple[Tensor, Tensor]]
    """The cosine and the sine, each [tokens, 1, rotated dims / 2]."""
    _made: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Makes it at the first call with that key, for later layers and for recomputation. It must hold no graph."""
        if key not in self._made:
            self._made[key] = make()
        made: _T = self._made[key]
        return made

    @property
    def positions(self) -> Tensor:
        """[tokens]: each token's place in its own sample."""
        return self.pack.positions

    def rotate(self, heads: Tensor, rotary: Rotary) -> Tensor:
        return _rotated(heads, *self.angles[rotary])

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None = None, scale: float | None = None
    ) -> Tensor:
        """Causal attention within each sample. All are [tokens, heads, dim], and keys may have fewer heads."""
        return self.pack.attention(window)(query, key, value, scale)


class DecoderLayer(nn.Module):
    """Megatron's own recomputation passes only tensors, and loses LoRA's gradients behind a frozen embedding."""

    def __init__(self, config: Any, spec: LayerSpec, number: int, recompute: bool, **_: Any) -> None:
        super().__init__()
        self.layer_number = number + 1  # Megatron counts from 1
        self._recompute = recompute
        modules = {slot: load(block.module)(config, block) for slot, block in spec.blocks().items()}
        for slot, module in modules.items():
            self.add_module(slot, module)
        self._branches = [[modules[slot] for slot in slots if slot in modules] for slots in spec.BRANCHES]

    def forward(self, hidden_states: Tensor, attention_mask: LayerContext, **_: Any) -> tuple[Tensor, None]:
        if self._recompute:
            options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
            return checkpoint(self._compute, hidden_states, attention_mask, **options), None
        return self._compute(hidden_states, attention_mask), None

    def _compute(self, hidden: Tensor, context: LayerContext) -> Tensor:
        for branch in self._branches:
            output = hidden
            for module in branch:
                output = module(output, context)
            hidden = hidden + output
        return hidden


@fused
def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    a, b, rest = heads.split([half, half, heads.shape[-1] - 2 * half], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


class NormModule(nn.Module):
    """The stock one refuses sequence parallelism and zero-centred weights."""

    def __init__(self, config: Any, block: Norm, per_head: bool = False, **_: Any) -> None:
        super().__init__()
        self.block = block
        self.weight = empty(config, block.hidden)
        summed_over_ranks(self.weight, per_head or config.sequence_parallel)

    def forward(self, x: Tensor, context: LayerContext | None = None) -> Tensor:
        if self.block.zero_centred:
            return fused_norm(x, self.weight, self.block)
        return rms_norm(x, self.weight, self.block.eps)


class MLPModule(nn.Module):
    """Its SwiGLU keeps only its input for the backward pass. The stock one keeps twice that, unless it is compiled."""

    def __init__(self, config: Any, block: MLP) -> None:
        super().__init__()
        self.linear_fc1 = by_outputs(config, block.hidden, 2 * block.ffn)
        self.linear_fc2 = by_inputs(config, block.ffn, block.hidden)

    def forward(self, hidden: Tensor, context: LayerContext) -> Any:
        return self.linear_fc2(_SwiGlu.apply(self.linear_fc1(hidden)[0]))[0]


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


class AttentionModule(nn.Module):
    def __init__(self, config: Any, block: Attention) -> None:
        super().__init__()
        self.block, self.ranks = block, config.tensor_model_parallel_size
        self.query_dim = block.head_dim * (1 + block.gated)
        width = block.heads * self.query_dim + 2 * block.kv_heads * block.head_dim
        self.linear_qkv = by_outputs(config, block.hidden, width, bias=block.qkv_bias)
        self.linear_proj = by_inputs(config, block.query_width, block.hidden)
        self.q_norm = NormModule(config, block.qk_norm, per_head=True) if block.qk_norm else nn.Identity()
        self.k_norm = NormModule(config, block.qk_norm, per_head=True) if block.qk_norm else nn.Identity()

    def forward(self, hidden: Tensor, context: LayerContext) -> Any:
        block, dim = self.block, self.block.head_dim
        mixed = self.linear_qkv(hidden)[0].squeeze(1)
        sharers = max(1, self.ranks // block.kv_heads)  # ranks that need the same key-value head
        group, seat = divmod(parallel_state.get_tensor_model_parallel_rank(), sharers)
        if sharers > 1:
            mixed = all_gather_last_dim_from_tensor_parallel_region(mixed).chunk(block.kv_heads, -1)[group]
        queries = block.heads // block.kv_heads * self.query_dim
        query, key, value = mixed.unflatten(-1, (-1, queries + 2 * dim)).split([queries, dim, dim], -1)
        query = query.reshape(len(mixed), -1, self.query_dim)
        if sharers > 1:
            query = query.chunk(sharers, 1)[seat]
        if block.gated:
            query, gate = query.chunk(2, -1)
        query = context.rotate(self.q_norm(query), block.rotary)
        key = context.rotate(self.k_norm(key), block.rotary)
        output = context.attend(query, key, value, block.window, block.scale)
        if block.gated:
            output = output * gate.sigmoid()
        return self.linear_proj(output.reshape(len(mixed), 1, -1))[0]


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

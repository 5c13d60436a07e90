"""The layer that holds any blocks, and the simplest modules. Megatron's own cannot take a packed row of trees.

Activations are [tokens, 1, hidden], as Megatron has them. Under sequence parallelism a rank holds its share of the
tokens between layers, and the linear layers gather and scatter them.
"""

from dataclasses import replace
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tp.device.kernels import rms_norm
from tp.extend.blocks import MLP, Norm
from tp.extend.family import LayerSpec
from tp.extend.loading import load
from tp.trainer.context import LayerContext
from tp.trainer.gating import gated
from tp.trainer.norms import fused_norm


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
        self._has_output = spec.output is not None

    def forward(self, hidden_states: Tensor, attention_mask: LayerContext, **_: Any) -> tuple[Tensor, None]:
        context = replace(attention_mask, layer=self.layer_number - 1)
        if self._recompute:
            options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
            return checkpoint(self._compute, hidden_states, context, **options), None
        return self._compute(hidden_states, context), None

    def _compute(self, hidden: Tensor, context: LayerContext) -> Tensor:
        for branch in self._branches:
            output = hidden
            for module in branch:
                output = module(output, context)
            hidden = hidden + output
        return self.get_submodule("output")(hidden, context) if self._has_output else hidden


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
    """Its gating keeps only its input for the backward pass. The stock one keeps twice that, unless it is compiled."""

    def __init__(self, config: Any, block: MLP) -> None:
        super().__init__()
        self.activation = block.activation
        self.linear_fc1 = by_outputs(config, block.hidden, 2 * block.ffn)
        self.linear_fc2 = by_inputs(config, block.ffn, block.hidden)

    def forward(self, hidden: Tensor, context: LayerContext) -> Any:
        return self.linear_fc2(gated(self.linear_fc1(hidden)[0], self.activation))[0]


def empty(config: Any, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=torch.cuda.current_device()))


def buffer(*shape: int) -> nn.Parameter:
    """For a `Weight` that is never trained."""
    return nn.Parameter(torch.empty(shape, device=torch.cuda.current_device()), requires_grad=False)


def summed_over_ranks(weight: nn.Parameter, partial: bool) -> None:
    """Marks a weight of which each TP rank has a copy, and sees only some of the tokens or heads."""
    vars(weight)["partial_gradient"] = partial


def by_outputs(config: Any, inputs: int, outputs: int, bias: bool = False) -> Any:
    return ColumnParallelLinear(inputs, outputs, config=config, init_method=None, bias=bias)


def by_inputs(config: Any, inputs: int, outputs: int) -> Any:
    options = {"bias": False, "input_is_parallel": True, "skip_bias_add": True}
    return RowParallelLinear(inputs, outputs, config=config, init_method=None, **options)

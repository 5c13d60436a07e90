"""The modules of Gemma 4's own blocks, built from those of tp's."""

from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from tp.families import Block
from tp_gemma.blocks import ExpertsBesideMLP, LayerScalar


def _module(config: Any, block: Block) -> Any:
    return resolve_name(block.module)(config, block)


class LayerScalarModule(nn.Module):
    def __init__(self, config: Any, block: LayerScalar) -> None:
        super().__init__()
        self.factor = nn.Parameter(torch.empty(1, device=torch.cuda.current_device()), requires_grad=False)

    def forward(self, hidden: Tensor, context: object) -> Tensor:
        return hidden * self.factor.to(hidden.dtype)


class ExpertsBesideMLPModule(nn.Module):
    def __init__(self, config: Any, block: ExpertsBesideMLP) -> None:
        super().__init__()
        self.dense = _module(config, block.dense)
        self.routed = _module(config, block.routed)
        self.dense_input = _module(config, block.norms["dense_input"])
        self.dense_output = _module(config, block.norms["dense_output"])
        self.routed_input = _module(config, block.norms["routed_input"])
        self.routed_output = _module(config, block.norms["routed_output"])
        self.router_input = _module(config, block.norms["routed_input"])
        scales = torch.empty(block.count, dtype=config.params_dtype, device=torch.cuda.current_device())
        self.expert_scales = nn.Parameter(scales)
        vars(self.expert_scales)["partial_gradient"] = config.sequence_parallel

    def forward(self, hidden: Tensor, context: object) -> Any:
        dense = self.dense_output(self.dense(self.dense_input(hidden), context))
        shares, chosen = self.routed.route(self.router_input(hidden) * hidden.shape[-1] ** -0.5, context)
        shares = shares * self.expert_scales.float()[chosen]
        routed = self.routed.mix(self.routed_input(hidden), shares, chosen, context)
        return dense + self.routed_output(routed)

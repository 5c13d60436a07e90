"""The module of Gemma's MLP, on Megatron's linear layers."""

from typing import Any

import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn

from tp_gemma import GeluMLP


class GeluMLPModule(nn.Module):
    def __init__(self, config: Any, block: GeluMLP) -> None:
        super().__init__()
        options = {"config": config, "init_method": None, "bias": False}
        self.linear_fc1 = ColumnParallelLinear(block.hidden, 2 * block.ffn, **options)
        self.linear_fc2 = RowParallelLinear(
            block.ffn, block.hidden, input_is_parallel=True, skip_bias_add=True, **options
        )

    def forward(self, hidden: Tensor, context: object) -> Tensor:
        gate, up = self.linear_fc1(hidden)[0].chunk(2, -1)
        output: Tensor = self.linear_fc2(F.gelu(gate, approximate="tanh") * up)[0]
        return output

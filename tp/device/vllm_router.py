"""vLLM's router, with logits in float32 as the trainer has them. Importing this module puts it in place.

vLLM 0.32.0 rounds Qwen3-MoE's to bfloat16. That alone gives some tokens in each layer other experts.
"""

from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

from tp.device.kernels import float32_linear


@GateLinear.register_oot
class Float32Router(GateLinear):
    def forward(self, tokens: Tensor) -> Tensor | tuple[Tensor, None]:
        logits = float32_linear(tokens, self.weight)
        if self.bias is not None:
            logits = logits + self.bias
        return (logits, None) if self.return_bias else logits

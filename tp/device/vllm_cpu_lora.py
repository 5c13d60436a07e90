"""LoRA for vLLM 0.32.0 on a CPU.

Its own ops copy an adapter's weights for every token, and give a token that has no adapter (index -1) the last one.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def bgmv_shrink(inputs: Tensor, weights: Tensor, output: Tensor, adapters: Tensor, scale: float = 1.0) -> None:
    for rows, product in _products(inputs.to(output.dtype), weights, adapters):
        output[rows, : product.shape[1]] = scale * product


def bgmv_expand(inputs: Tensor, weights: Tensor, output: Tensor, adapters: Tensor, add_inputs: bool = True) -> None:
    bgmv_expand_slice(inputs, weights, output, adapters, 0, min(weights.shape[-2], output.shape[1]), add_inputs)


def bgmv_expand_slice(
    inputs: Tensor, weights: Tensor, output: Tensor, adapters: Tensor, start: int, size: int, add_inputs: bool = True
) -> None:
    output = output[:, start : start + size]
    if not add_inputs:
        output.zero_()
    for rows, product in _products(inputs.to(output.dtype), weights, adapters):
        output[rows] += product[:, :size]


def _products(inputs: Tensor, weights: Tensor, adapters: Tensor) -> Iterator[tuple[Tensor | slice, Tensor]]:
    """``weights`` is [adapters, 1, outputs, inputs], and ``adapters`` has each token's index into it."""
    present = set(adapters.tolist())
    for adapter in present - {-1}:
        rows = torch.where(adapters == adapter)[0] if len(present) > 1 else slice(None)
        yield rows, inputs[rows] @ weights[adapter].flatten(0, -2).T.to(inputs.dtype)


def keep_cpu_experts() -> None:
    """Under LoRA vLLM takes its Triton experts, on a CPU too. No adapter of tp's reaches the experts."""
    from vllm.model_executor.layers.fused_moe import config, layer

    vars(layer)["FusedMoEConfig"] = lambda **given: config.FusedMoEConfig(**given | {"is_lora_enabled": False})


def install() -> None:
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu

    for module in (lora_ops, punica_cpu):
        vars(module).update({op.__name__: op for op in (bgmv_shrink, bgmv_expand, bgmv_expand_slice)})

"""vLLM 0.32.0's CPU kernels, in plain PyTorch. Its wheel has the CPU platform, and only the CUDA kernels.

The scheduler, prefix cache, models and weight loaders stay vLLM's own. vLLM imports this module for `Worker`.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tp.device.products import PackedWeights
from tp.device.vllm_cpu_attention import (
    cpu_attention_with_kv_cache,
    cpu_attn_reshape_and_cache,
    get_scheduler_metadata,
    mla_decode_kvcache,
)

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def compute_slot_mapping_kernel_impl(
    starts: Tensor, positions: Tensor, block_table: Tensor, slots: Tensor, block_size: int
) -> None:
    request = torch.repeat_interleave(starts.diff().long())
    position = positions[: len(request)]
    slots[: len(request)] = block_table[request, position // block_size].long() * block_size + position % block_size


def fused_gumbel_argmax(logits: Tensor, seeds: Tensor) -> Tensor:
    """Draws from each row's softmax by inverting its cumulative sum, which takes one random number a row."""
    draws = [torch.rand((), generator=torch.Generator().manual_seed(s), dtype=torch.double) for s in seeds.tolist()]
    cumulative = logits.softmax(-1).cumsum(-1, dtype=torch.double)
    drawn = torch.searchsorted(cumulative, torch.stack(draws)[:, None] * cumulative[:, -1:], right=True)
    return drawn[:, 0].clamp_(max=logits.shape[1] - 1)  # NaN would fall past the end, and hide its cause


def greedy_argmax(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


def prepack_moe_weight(weight: Tensor, output: Tensor, _isa: str) -> None:
    output.copy_(weight)


def causal_conv1d_weight_pack(weight: Tensor) -> Tensor:
    """vLLM asks for this where the processor has bfloat16. The weight gets back the shape that it came in."""
    return weight[:, None]


def cpu_fused_moe(
    output: Tensor,
    tokens: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    shares: Tensor,
    chosen: Tensor,
    unweighted: bool,
    activation: str,
    _isa: str,
) -> None:
    if unweighted:
        raise NotImplementedError("on a CPU, tp gives vLLM only experts whose outputs are weighted")
    total = torch.zeros_like(tokens)
    for expert in chosen.unique().tolist():
        rows, choice = (chosen == expert).nonzero(as_tuple=True)
        both = F.linear(tokens[rows], gate_up[expert], None if gate_up_bias is None else gate_up_bias[expert])
        own = F.linear(_gated(both, activation), down[expert], None if down_bias is None else down_bias[expert])
        total.index_add_(0, rows, own * shares[rows, choice, None].to(own.dtype))
    output.copy_(total)


def _gated(both: Tensor, activation: str) -> Tensor:
    if activation == "swigluoai":  # vLLM's own layer, with gpt-oss's constants
        from vllm.model_executor.layers.activation import SwigluOAIAndMul

        clamped: Tensor = SwigluOAIAndMul.forward_native(SimpleNamespace(alpha=1.702, limit=7.0), both)
        return clamped
    gate, up = both.chunk(2, -1)
    return _ACTIVATIONS[activation](gate) * up


def init_cpu_memory_env(*_: Any) -> None:
    """Binding memory to a NUMA node is left to Slurm."""


def _slot_mapping(_count: int, _most: int, starts: Tensor, positions: Tensor, table: Tensor, *rest: Any) -> None:
    _stride, slots, block_size = rest[:3]
    compute_slot_mapping_kernel_impl(starts, positions, table, slots, block_size)


for _op in (
    compute_slot_mapping_kernel_impl,
    cpu_attn_reshape_and_cache,
    cpu_attention_with_kv_cache,
    mla_decode_kvcache,
    fused_gumbel_argmax,
    greedy_argmax,
    prepack_moe_weight,
    causal_conv1d_weight_pack,
    cpu_fused_moe,
    init_cpu_memory_env,
    get_scheduler_metadata,
):
    setattr(torch.ops._C, _op.__name__, _op)

# vLLM looks for the ops while it is imported.
from vllm.model_executor.layers import utils as layer_utils  # noqa: E402
from vllm.model_executor.layers.fused_moe.experts import cpu_moe  # noqa: E402
from vllm.triton_utils.dispatcher import register_kernels  # noqa: E402
from vllm.v1.attention.backend import MultipleOf  # noqa: E402
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend  # noqa: E402
from vllm.v1.worker.cpu_worker import CPUWorker  # noqa: E402

from tp.device import vllm_cpu_lora  # noqa: E402
from tp.device.vllm_cpu_delta import gated_delta_net  # noqa: E402


class Worker(CPUWorker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        self._products = PackedWeights()
        layer_utils.cpu_unquantized_gemm = lambda _layer, *operands: self._products.linear(*operands)
        # Its own kernels need 32. Each sample of a group computes the prompt's last, partial block again.
        setattr(CPUAttentionBackend, "get_supported_kernel_block_sizes", staticmethod(lambda *_: [MultipleOf(8)]))  # noqa: B010
        # For its own kernels it pads each expert, and a reload then fails on the other size.
        for experts in (cpu_moe.CPUUnquantizedExperts, *cpu_moe.CPUUnquantizedExperts.__subclasses__()):
            experts.output_alignment = experts.reduction_alignment = 1
        vllm_cpu_lora.keep_cpu_experts()
        super().load_model(*args, **kwargs)
        self._asleep: dict[str, list[tuple[Any, int]]] = {}
        # The rest goes in last, since starting the platform and building the model put vLLM's own in place.
        # 0.32.0's fallback for this Triton kernel has a stale signature.
        register_kernels({"vllm.v1.worker.block_table.ComputeSlotMappingKernel.kernel": _slot_mapping})
        setattr(torch.ops.vllm, "cpu_gdn_attention_core", gated_delta_net)  # noqa: B010
        vllm_cpu_lora.install()

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        self._products.forget()
        super().reload_weights(*args, **kwargs)

    def sleep(self, level: int = 1) -> None:
        """As on a GPU, this drops the KV cache, and at level 2 the weights too."""
        self._products.forget()
        runner = self.model_runner
        held = {"kv_cache": runner.kv_caches, "weights": runner.get_model().parameters() if level == 2 else ()}
        for tag, tensors in held.items():
            storages = {tensor.untyped_storage() for tensor in tree_leaves(list(tensors))}
            self._asleep[tag] = [(storage, storage.nbytes()) for storage in storages]
            for storage in storages:
                storage.resize_(0)

    def wake_up(self, tags: list[str] | None = None) -> None:
        for tag in tags or list(self._asleep):
            for storage, size in self._asleep.pop(tag, ()):
                storage.resize_(size)

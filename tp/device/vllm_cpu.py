"""vLLM 0.32.0's CPU kernels, in plain PyTorch. Its wheel has the CPU platform, and only the CUDA kernels.

The scheduler, prefix cache, models and weight loaders stay vLLM's own. vLLM imports this module for `Worker`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_slot_mapping_kernel_impl(
    starts: Tensor, positions: Tensor, block_table: Tensor, slots: Tensor, block_size: int
) -> None:
    request = torch.repeat_interleave(starts.diff().long())
    position = positions[: len(request)]
    slots[: len(request)] = block_table[request, position // block_size].long() * block_size + position % block_size


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any
) -> None:
    """The caches are [blocks, kv_heads, block_size, dim]."""
    block, offset = slots // keys.shape[2], slots % keys.shape[2]
    keys[block, :, offset] = key[: len(slots)]
    values[block, :, offset] = value[: len(slots)]


def cpu_attention_with_kv_cache(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    output: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    causal: bool,
    alibi: Tensor | None,
    window: int,
    block_table: Tensor,
    softcap: float,
    _metadata: Any,
    sinks: Tensor | None,
    *_: Any,
) -> None:
    if alibi is not None or softcap or sinks is not None or window > 0 or not causal:
        raise NotImplementedError("on a CPU, tp gives vLLM plain causal attention only")
    new = starts.diff()
    for count in new.unique().tolist():  # one batched call for all requests with that many new tokens
        requests = (new == count).nonzero()[:, 0]
        known = lengths[requests].long()
        longest = int(known.max())
        blocks = block_table[requests, : -(-longest // keys.shape[2])].long()
        places = torch.arange(longest)
        stale = (places >= known[:, None])[:, None, :, None]  # may hold NaN, which a mask would not hide
        key, value = (
            cache[blocks].transpose(1, 2).flatten(2, 3)[:, :, :longest].masked_fill_(stale, 0)
            for cache in (keys, values)
        )
        rows = starts[requests, None].long() + torch.arange(count)
        visible = places <= (known[:, None] - count + torch.arange(count))[:, :, None]
        output[rows] = F.scaled_dot_product_attention(
            query[rows].transpose(1, 2), key, value, visible[:, None], scale=scale, enable_gqa=True
        ).transpose(1, 2)


def fused_gumbel_argmax(logits: Tensor, seeds: Tensor) -> Tensor:
    """Draws from each row's softmax by inverting its cumulative sum, which takes one random number a row."""
    draws = [torch.rand((), generator=torch.Generator().manual_seed(s), dtype=torch.double) for s in seeds.tolist()]
    cumulative = logits.softmax(-1).cumsum(-1, dtype=torch.double)
    return torch.searchsorted(cumulative, torch.stack(draws)[:, None] * cumulative[:, -1:], right=True)[:, 0]


def greedy_argmax(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


def prepack_moe_weight(weight: Tensor, output: Tensor, _isa: str) -> None:
    output.copy_(weight)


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
    if activation != "silu" or unweighted or gate_up_bias is not None or down_bias is not None:
        raise NotImplementedError("on a CPU, tp gives vLLM only SiLU experts with no bias")
    total = torch.zeros_like(tokens)
    for expert in chosen.unique().tolist():
        rows, choice = (chosen == expert).nonzero(as_tuple=True)
        gate, up = F.linear(tokens[rows], gate_up[expert]).chunk(2, -1)
        total.index_add_(0, rows, F.linear(F.silu(gate) * up, down[expert]) * shares[rows, choice, None].to(up.dtype))
    output.copy_(total)


def init_cpu_memory_env(*_: Any) -> None:
    """Binding memory to a NUMA node is left to Slurm."""


def get_scheduler_metadata(*_: Any) -> None:
    """The attention above needs no plan."""


def _slot_mapping(_count: int, _most: int, starts: Tensor, positions: Tensor, table: Tensor, *rest: Any) -> None:
    _stride, slots, block_size = rest[:3]
    compute_slot_mapping_kernel_impl(starts, positions, table, slots, block_size)


for _op in (
    compute_slot_mapping_kernel_impl,
    cpu_attn_reshape_and_cache,
    cpu_attention_with_kv_cache,
    fused_gumbel_argmax,
    greedy_argmax,
    prepack_moe_weight,
    cpu_fused_moe,
    init_cpu_memory_env,
    get_scheduler_metadata,
):
    setattr(torch.ops._C, _op.__name__, _op)

# vLLM looks for the ops while it is imported.
from vllm.triton_utils.dispatcher import register_kernels  # noqa: E402
from vllm.v1.worker.cpu_worker import CPUWorker  # noqa: E402

from tp.device import vllm_cpu_lora  # noqa: E402
from tp.device.vllm_cpu_delta import gated_delta_net  # noqa: E402


class Worker(CPUWorker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """These go in last, since starting the platform and building the model put vLLM's own in place."""
        super().load_model(*args, **kwargs)
        # 0.32.0's fallback for this Triton kernel has a stale signature.
        register_kernels({"vllm.v1.worker.block_table.ComputeSlotMappingKernel.kernel": _slot_mapping})
        setattr(torch.ops.vllm, "cpu_gdn_attention_core", gated_delta_net)  # noqa: B010
        vllm_cpu_lora.install()

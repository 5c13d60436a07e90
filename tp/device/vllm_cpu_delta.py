"""Linear attention for vLLM on a CPU, token by token. vLLM's own needs compiled kernels and bfloat16."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import _resolve_layer_name


def gated_delta_net(mixed: Tensor, beta: Tensor, decay: Tensor, output: Tensor, name: Any) -> None:
    """The convolution and the recurrence, from and to each request's slot in the layer's cache."""
    context = get_forward_context()
    if context.attn_metadata is None:  # a run that only measures memory
        return
    layer = context.no_compile_layers[_resolve_layer_name(name)]
    batch = context.attn_metadata[layer.prefix]
    windows, states = layer.kv_cache
    windows = windows if is_conv_state_dim_first() else windows.transpose(1, 2)
    kernel = layer.conv1d.weight.float()
    decay = (-layer.A_log.float().exp() * F.softplus(decay.float() + layer.dt_bias)).exp()
    for request, (start, stop) in enumerate(pairwise(batch.non_spec_query_start_loc.tolist())):
        slot = int(batch.non_spec_state_indices_tensor[request])
        if batch.has_initial_state is not None and not batch.has_initial_state[request]:
            windows[slot], states[slot] = 0, 0
        inputs = torch.cat([windows[slot].float(), mixed[start:stop].T.float()], 1)
        windows[slot] = inputs[:, stop - start :]
        blended = F.silu(F.conv1d(inputs, kernel, groups=len(kernel))).T
        query, key, value = (part[0] for part in layer.rearrange_mixed_qkv(blended))
        repeats = value.shape[1] // key.shape[1]
        query, key = (_unit(part).repeat_interleave(repeats, 1) for part in (query, key))
        state = states[slot].float()  # [heads, value_dim, key_dim]
        for i, token in enumerate(range(start, stop)):
            state = state * decay[token, :, None, None]
            surprise = value[i, :, :, None] - state @ key[i, :, :, None]
            state = state + surprise * beta[token, :, None, None].sigmoid() * key[i, :, None]
            output[token] = (state @ query[i, :, :, None])[..., 0] * key.shape[-1] ** -0.5
        states[slot] = state


def _unit(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

"""The GPU's kernels, for meta tensors. Each computes nothing, and allocates and keeps what the real one does."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tp.extend.blocks import DELTA_CHUNK

inside_kernel = ContextVar("inside_kernel", default=False)
"""While this is set, a tensor that does not outlive the call would never reach a GPU's memory."""


class _Kernel(torch.autograd.Function):
    """Gives a tensor like its last input, with ``width`` in its last axis, and keeps all inputs for the backward pass.

    It keeps ``kept`` bytes more. Each pass takes its ``scratch`` bytes for as long as it runs.
    """

    @staticmethod
    def forward(
        ctx: Any, width: int, kept: int, scratch: tuple[int, int], keeps_output: bool, *inputs: Tensor
    ) -> Tensor:
        workspace = _bytes(scratch[0])
        last = inputs[-1]
        order = sorted(range(last.dim()), key=last.stride, reverse=True)
        output = torch.empty_permuted((*last.shape[:-1], width), order, dtype=last.dtype, device=last.device)
        ctx.save_for_backward(_bytes(kept), output if keeps_output else None, *inputs)
        ctx.scratch = scratch[1]
        del workspace
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        workspace = _bytes(ctx.scratch)
        gradients = [torch.empty_like(tensor) for tensor in ctx.saved_tensors[2:]]
        del workspace
        return None, None, None, None, *gradients


def _bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="meta")


def _run(
    *inputs: Tensor, kept: int, scratch: tuple[int, int] = (0, 0), keeps_output: bool = False, width: int = 0
) -> Tensor:
    output: Tensor = _Kernel.apply(width or inputs[-1].shape[-1], kept, scratch, keeps_output, *inputs)
    return output


def rms_norm(inputs: Tensor, weight: Tensor) -> Tensor:
    """It keeps one float32 number for each row."""
    return _run(weight, inputs.contiguous(), kept=4 * inputs[..., 0].numel())


def flex_attention(query: Tensor, key: Tensor, value: Tensor, return_aux: Any = None, **_: Any) -> Any:
    """It keeps its output, and a float32 normaliser for each query. The backward pass makes one more of those."""
    normalisers = 4 * query[..., 0].numel()
    options: dict[str, Any] = {"kept": normalisers, "scratch": (0, normalisers), "keeps_output": True}
    output = _run(key, value, query, width=value.shape[-1], **options)
    if return_aux:
        return output, SimpleNamespace(lse=query.new_empty(query.shape[:-1], dtype=torch.float32))
    return output


def delta_rule(inputs: Sequence[Tensor], first_states: Tensor | None, chunks: int) -> Tensor:
    """fla keeps normalised copies of queries and keys, their norms, and a triangular matrix for each chunk.

    A pass also takes a state for each chunk, and transformed keys and values. The backward pass takes those and their
    gradients.
    """
    query, key, value, decay, beta = inputs
    tokens, heads, value_dim = value.shape
    width = value.element_size()
    key_dim = key.shape[-1]
    states = chunks * heads * key_dim * value_dim * width
    forward = states + key.nbytes + 2 * value.nbytes
    backward = 2 * states + 4 * key.nbytes + 3 * value.nbytes
    kept = tokens * heads * (DELTA_CHUNK * width + 8)
    saved = [query.clone(), key.clone(), decay, beta, value.contiguous()]
    if first_states is not None:
        saved.insert(0, first_states)
    return _run(*saved, kept=kept, scratch=(forward, backward))


def last_states(output: Tensor, runs: int, key_dim: int) -> Tensor:
    """The delta rule's second result."""
    states: Tensor = _LastStates.apply(output, runs, key_dim)
    return states


class _LastStates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, runs: int, key_dim: int) -> Tensor:
        _, heads, value_dim = output.shape
        return output.new_empty(runs, heads, key_dim, value_dim, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, None, None]:
        return None, None, None


def as_one_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """What torch.compile makes of a function: only its results take memory."""
    token = inside_kernel.set(True)
    try:
        return function(*arguments)
    finally:
        inside_kernel.reset(token)

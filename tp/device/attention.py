"""Causal attention over a row of trees. A tree is a trunk of tokens, then branches that each see it and themselves.

The row may begin with a root, which all trees see. Queries are [tokens, heads, dim]; keys and values are
[tokens, kv_heads, dim]. Neither kernel builds a mask over all pairs of tokens. With a window, a token sees only that
many of its own sample's tokens, itself included. Sinks [heads] are scores that take part
in the softmax, and have no value.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.utils.rnn import pad_sequence

from tp.device import stand_ins
from tp.device.fusion import compiled
from tp.device.kernels import to_device
from tp.plan.memory import ROW_MULTIPLE

_Keys = tuple[Tensor, Tensor]
_BLOCK = ROW_MULTIPLE
_WIDEST_USUAL_HEAD = 256
_FOR_WIDE_HEADS = {"fwd_num_stages": 1, "fwd_num_warps": 8}
"""For Gemma 4's heads of 512, torch 2.13.0's own choice takes 257 KiB of shared memory, and Hopper has 227."""


class Attend(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, sinks: Tensor | None = None
    ) -> Tensor: ...


@dataclass(frozen=True)
class Tree:
    trunk: int
    branches: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return self.trunk + sum(self.branches)

    def pairs(self, root: int, window: int | None = None) -> float:
        """How often one of its tokens attends to another token."""
        shared = causal_pairs(root + self.trunk, window)
        branches = sum(causal_pairs(root + self.trunk + length, window) - shared for length in self.branches)
        return shared - causal_pairs(root, window) + branches


def causal_pairs(length: int, window: int | None) -> float:
    """How often a token attends to another in a plain sequence."""
    seen = min(length, window or length)
    return seen**2 / 2 + (length - seen) * seen


def granularity(device: torch.device) -> int:
    """A row's length is a multiple of this. On a GPU that keeps the kernel on whole blocks."""
    return 1 if device.type == "cpu" else _BLOCK


def attention_over(trees: Sequence[Tree], device: torch.device, root: int = 0, window: int | None = None) -> Attend:
    """Not compiled, FlexAttention would build a dense matrix of scores."""
    if device.type == "cpu":
        return tree_by_tree(trees, root, window)
    kernel = stand_ins.flex_attention if device.type == "meta" else compiled(flex_attention)
    return block_sparse(trees, device, kernel, root, window)


def block_sparse(
    trees: Sequence[Tree], device: torch.device, kernel: Callable[..., Any], root: int = 0, window: int | None = None
) -> Attend:
    """FlexAttention, which has no backward pass on a CPU. Key k is seen by the queries from k up to until[k]."""
    ends = [root + sum(tree.size for tree in trees)]
    lengths = [root]
    at = root
    for tree in trees:
        for length, end in ((tree.trunk, at + tree.size), *((branch, None) for branch in tree.branches)):
            at += length
            ends.append(end or at)
            lengths.append(length)
    until = to_device(torch.tensor(ends, dtype=torch.int32).repeat_interleave(torch.tensor(lengths)), device)
    earliest, latest = until.view(-1, _BLOCK).aminmax(dim=1)
    keys = torch.arange(0, at, _BLOCK, device=device)
    queries = keys[:, None]
    full = (keys < queries) & (queries + _BLOCK <= earliest)
    touched = (keys <= queries) & (queries < latest)

    def in_its_sample(_batch: Tensor, _head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (q < until[k])

    def in_its_window(_batch: Tensor, _head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (q < until[k]) & (positions[q] < leaves_window[k])

    if window:
        positions = to_device(_positions(trees, root), device)
        leaves_window = positions + window
        first, last = positions.view(-1, _BLOCK).aminmax(dim=1)
        full &= last[:, None] - first < window
        touched &= first[:, None] - last < window
    sees = in_its_window if window else in_its_sample
    mask = BlockMask.from_kv_blocks(*_listed(touched & ~full), *_listed(full), _BLOCK, mask_mod=sees)

    def attend(
        query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, sinks: Tensor | None = None
    ) -> Any:
        heads_first = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        options = _FOR_WIDE_HEADS if query.shape[-1] > _WIDEST_USUAL_HEAD else None
        call = partial(kernel, *heads_first, block_mask=mask, scale=scale, enable_gqa=True, kernel_options=options)
        if sinks is None:
            return call()[0].transpose(0, 1)
        output, auxiliary = call(return_aux=AuxRequest(lse=True))
        left_to_tokens = (auxiliary.lse[0].T - sinks).sigmoid()  # the share of the softmax that the sink leaves
        return output[0].transpose(0, 1) * left_to_tokens[..., None].to(output.dtype)

    return attend


def tree_by_tree(trees: Sequence[Tree], root: int = 0, window: int | None = None) -> Attend:
    """One call for each trunk, and one for each tree's branches as a batch."""
    lengths = [root, *(length for tree in trees for length in (tree.trunk, *tree.branches))]
    masks = cache(partial(_mask, window))  # every layer asks for the same ones

    def attend(
        query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        value_dim = value.shape[-1]
        scale = scale or query.shape[-1] ** -0.5
        inputs, seen = _for_one_kernel(query, key, value, None if sinks is None else sinks / scale)
        after = partial(_after, masks=partial(masks, sinks is not None), scale=scale)
        parts = zip(*(tensor.split(lengths) for tensor in inputs), strict=True)
        outputs, seen = after(seen, [next(parts)]) if root else ([next(parts)[0]], seen)
        for tree in trees:
            trunk, known = after(seen, [next(parts)])
            outputs += trunk + (after(known, [next(parts) for _ in tree.branches])[0] if tree.branches else [])
        return torch.cat(outputs)[..., :value_dim]

    return attend


def _for_one_kernel(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
) -> tuple[list[Tensor], _Keys | None]:
    """torch's kernel has no sinks, and builds all scores where values have another size than keys.

    So all get one size. A query carries its sink as one more number, which only a key before all others reads.
    """
    dim = query.shape[-1]
    if sinks is not None:
        query = torch.cat([query, sinks.to(query.dtype).expand(len(query), -1)[..., None]], -1)
    size = max(query.shape[-1], value.shape[-1])
    inputs = [F.pad(one, (0, size - one.shape[-1])) if one.shape[-1] < size else one for one in (query, key, value)]
    if sinks is None:
        return inputs, None
    no_value = key.new_zeros(1, key.shape[1], 1, size)
    sink_key = no_value.clone()
    sink_key[..., dim] = 1
    return inputs, (sink_key, no_value)


def _after(
    earlier: _Keys | None, runs: list[tuple[Tensor, ...]], masks: Callable[..., Tensor | None], scale: float | None
) -> tuple[list[Tensor], _Keys]:
    """Each run of tokens sees the earlier keys and itself. Padding comes last, so the causal mask hides it too."""
    query, key, value = (
        (pad_sequence(list(part), True) if len(runs) > 1 else part[0][None]).transpose(1, 2)
        for part in zip(*runs, strict=True)
    )
    if earlier:
        key, value = (
            torch.cat([old.expand(len(runs), -1, -1, -1), new], 2)
            for old, new in zip(earlier, (key, value), strict=True)
        )
    mask = masks(query.shape[2], key.shape[2], query.dtype)
    rows = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return [row[: len(run[0])] for row, run in zip(rows.transpose(1, 2).unbind(), runs, strict=True)], (key, value)


def _mask(window: int | None, has_sink: bool, queries: int, keys: int, dtype: torch.dtype) -> Tensor | None:
    """What is added to the scores, or None for the plain causal mask. torch would convert booleans in each call."""
    before = keys - queries
    if not (before or window):
        return None
    seen = torch.ones(queries, keys, dtype=torch.bool).tril(before)
    if window:
        seen = seen.triu(before - window + 1)
    if has_sink:
        seen[:, 0] = True
    return torch.zeros(queries, keys, dtype=dtype).masked_fill_(~seen, -torch.inf)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries, how many blocks of keys are marked, and their numbers first."""
    order = blocks.int().argsort(dim=1, descending=True, stable=True)
    return blocks.sum(1).int()[None, None], order.int()[None, None]


def _positions(trees: Sequence[Tree], root: int) -> Tensor:
    """Each token's place in its own sample."""
    runs = [torch.arange(root)]
    for tree in trees:
        fork = root + tree.trunk
        runs.append(torch.arange(root, fork))
        runs += [torch.arange(fork, fork + length) for length in tree.branches]
    return torch.cat(runs).int()

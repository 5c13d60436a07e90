"""Causal attention over a row of trees. A tree is a trunk of tokens, then branches that each see it and themselves.

Queries are [tokens, heads, dim]; keys and values are [tokens, kv_heads, dim]. Neither kernel builds a mask over all
pairs of tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.utils.rnn import pad_sequence

from tp.device.fusion import compiled

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
_BLOCK = 128


@dataclass(frozen=True)
class Tree:
    trunk: int
    branches: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return self.trunk + sum(self.branches)


def granularity(device: torch.device) -> int:
    """A row's length is a multiple of this. On a GPU that keeps the kernel on whole blocks."""
    return _BLOCK if device.type == "cuda" else 1


def attention_over(trees: Sequence[Tree], device: torch.device) -> Attend:
    """Not compiled, FlexAttention would build a dense matrix of scores."""
    return block_sparse(trees, device, compiled(flex_attention)) if device.type == "cuda" else tree_by_tree(trees)


def block_sparse(trees: Sequence[Tree], device: torch.device, kernel: Callable[..., Any]) -> Attend:
    """FlexAttention, which has no backward pass on a CPU. Key k is seen by the queries from k up to until[k]."""
    ends, lengths, at = [], [], 0
    for tree in trees:
        for length, end in ((tree.trunk, at + tree.size), *((branch, None) for branch in tree.branches)):
            at += length
            ends.append(end or at)
            lengths.append(length)
    until = torch.tensor(ends, dtype=torch.int32).repeat_interleave(torch.tensor(lengths)).to(device)
    earliest, latest = until.view(-1, _BLOCK).aminmax(dim=1)
    keys = torch.arange(0, at, _BLOCK, device=device)
    queries = keys[:, None]
    full = (keys < queries) & (queries + _BLOCK <= earliest)
    partial = (keys <= queries) & (queries < latest) & ~full
    mask = BlockMask.from_kv_blocks(
        *_listed(partial), *_listed(full), _BLOCK, mask_mod=lambda _b, _h, q, k: (k <= q) & (q < until[k])
    )

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        heads_first = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        output: Tensor = kernel(*heads_first, block_mask=mask, enable_gqa=True)
        return output[0].transpose(0, 1)

    return attend


def tree_by_tree(trees: Sequence[Tree]) -> Attend:
    """One call for each trunk, and one for each tree's branches as a batch."""
    lengths = [length for tree in trees for length in (tree.trunk, *tree.branches)]
    masks = [_branch_mask(tree) if tree.branches else None for tree in trees]

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries, keys, values = (iter(tensor.split(lengths)) for tensor in (query, key, value))
        outputs = []
        for tree, mask in zip(trees, masks, strict=True):
            trunk = [next(parts)[None] for parts in (queries, keys, values)]
            outputs.append(_dense(*trunk, is_causal=True)[0])
            if mask is not None:
                q, k, v = (
                    pad_sequence([next(parts) for _ in tree.branches], True) for parts in (queries, keys, values)
                )
                k, v = (
                    torch.cat([old.expand(len(q), -1, -1, -1), new], 1) for old, new in ((trunk[1], k), (trunk[2], v))
                )
                rows = _dense(q, k, v, attn_mask=mask).unbind()
                outputs += [row[:length] for row, length in zip(rows, tree.branches, strict=True)]
        return torch.cat(outputs)

    return attend


def _dense(*tensors: Tensor, **options: Any) -> Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in tensors)
    return F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options).transpose(1, 2)


def _branch_mask(tree: Tree) -> Tensor:
    """Padding follows the real tokens of a branch, so the causal mask hides it too."""
    longest = max(tree.branches)
    return torch.ones(longest, tree.trunk + longest, dtype=torch.bool).tril(tree.trunk)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries, how many blocks of keys are marked, and their numbers first."""
    order = blocks.int().argsort(dim=1, descending=True, stable=True)
    return blocks.sum(1).int()[None, None], order.int()[None, None]

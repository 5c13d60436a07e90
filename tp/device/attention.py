"""Causal attention over a row of trees. A tree is a trunk of tokens, then branches that each see it and themselves.

The row may begin with a root, which all trees see. Queries are [tokens, heads, dim]; keys and values are
[tokens, kv_heads, dim]. Neither kernel builds a mask over all pairs of tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.utils.rnn import pad_sequence

from tp.device import stand_ins
from tp.device.fusion import compiled
from tp.plan.memory import ROW_MULTIPLE

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
_Keys = tuple[Tensor, Tensor]
_BLOCK = ROW_MULTIPLE


@dataclass(frozen=True)
class Tree:
    trunk: int
    branches: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return self.trunk + sum(self.branches)

    def pairs(self, root: int) -> float:
        """How often one of its tokens attends to another token."""
        branches = sum(length * (self.trunk + length / 2) for length in self.branches)
        return root * self.size + self.trunk**2 / 2 + branches


def granularity(device: torch.device) -> int:
    """A row's length is a multiple of this. On a GPU that keeps the kernel on whole blocks."""
    return 1 if device.type == "cpu" else _BLOCK


def attention_over(trees: Sequence[Tree], device: torch.device, root: int = 0) -> Attend:
    """Not compiled, FlexAttention would build a dense matrix of scores."""
    if device.type == "cpu":
        return tree_by_tree(trees, root)
    kernel = stand_ins.flex_attention if device.type == "meta" else compiled(flex_attention)
    return block_sparse(trees, device, kernel, root)


def block_sparse(trees: Sequence[Tree], device: torch.device, kernel: Callable[..., Any], root: int = 0) -> Attend:
    """FlexAttention, which has no backward pass on a CPU. Key k is seen by the queries from k up to until[k]."""
    ends, lengths, at = [root + sum(tree.size for tree in trees)], [root], root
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


def tree_by_tree(trees: Sequence[Tree], root: int = 0) -> Attend:
    """One call for each trunk, and one for each tree's branches as a batch."""
    lengths = [root, *(length for tree in trees for length in (tree.trunk, *tree.branches))]

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        parts = zip(*(tensor.split(lengths) for tensor in (query, key, value)), strict=True)
        outputs, seen = _after(None, [next(parts)]) if root else ([next(parts)[0]], None)
        for tree in trees:
            trunk, known = _after(seen, [next(parts)])
            outputs += trunk + (_after(known, [next(parts) for _ in tree.branches])[0] if tree.branches else [])
        return torch.cat(outputs)

    return attend


def _after(earlier: _Keys | None, runs: list[tuple[Tensor, ...]]) -> tuple[list[Tensor], _Keys]:
    """Each run of tokens sees the earlier keys and itself. Padding comes last, so the causal mask hides it too."""
    query, key, value = (
        (pad_sequence(list(part), True) if len(runs) > 1 else part[0][None]).transpose(1, 2)
        for part in zip(*runs, strict=True)
    )
    mask = None
    if earlier:
        key, value = (
            torch.cat([old.expand(len(runs), -1, -1, -1), new], 2)
            for old, new in zip(earlier, (key, value), strict=True)
        )
        mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(key.shape[2] - query.shape[2])
    rows = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)
    return [row[: len(run[0])] for row, run in zip(rows.transpose(1, 2).unbind(), runs, strict=True)], (key, value)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries, how many blocks of keys are marked, and their numbers first."""
    order = blocks.int().argsort(dim=1, descending=True, stable=True)
    return blocks.sum(1).int()[None, None], order.int()[None, None]

"""vLLM 0.32.0's paged attention on a CPU, in plain PyTorch. The caches are [blocks, kv_heads, block_size, dim]."""

from dataclasses import dataclass
from math import gcd
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class _Batch:
    """The requests that have one number of new tokens."""

    tokens: Tensor
    """[requests × new tokens], as indices into the step's."""
    pages: Tensor
    """[requests, kv_heads, blocks], as indices into `_pages`."""
    mask: Tensor
    """[requests, 1, new tokens × queries for each key, keys], which is added to the scores."""


def get_scheduler_metadata(*_: Any) -> list[_Batch]:
    """vLLM asks once a step. The first layer fills it in for the others."""
    return []


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any
) -> None:
    """A block is cleared when it is begun, since a mask would not hide a NaN in its unused end."""
    block, offset = slots // keys.shape[2], slots % keys.shape[2]
    if len(begun := block[offset == 0]):
        keys.index_fill_(0, begun, 0)
        values.index_fill_(0, begun, 0)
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
    batches: list[_Batch],
    sinks: Tensor | None,
    *_: Any,
) -> None:
    if alibi is not None or softcap or sinks is not None or window > 0 or not causal:
        raise NotImplementedError("on a CPU, tp gives vLLM plain causal attention only")
    heads, dim = keys.shape[1], keys.shape[3]
    if not batches:
        batches += _plan(starts.long(), lengths.long(), block_table, keys, query.shape[1] // heads)
    for batch in batches:
        count, pages = len(batch.pages), batch.pages.view(-1)
        key, value = (_pages(cache).index_select(0, pages).view(count, heads, -1, dim) for cache in (keys, values))
        # The heads that share a key stand as more queries of one head, so the keys are read once.
        asked = query.index_select(0, batch.tokens).view(count, -1, heads, query.shape[1] // heads, dim).transpose(1, 2)
        found = F.scaled_dot_product_attention(asked.flatten(2, 3), key, value, batch.mask, scale=scale)
        output.index_copy_(0, batch.tokens, found.reshape(asked.shape).transpose(1, 2).reshape(-1, *output.shape[1:]))


def _plan(starts: Tensor, lengths: Tensor, block_table: Tensor, keys: Tensor, sharers: int) -> list[_Batch]:
    batches, new, size, unit = [], starts.diff(), keys.shape[2], gcd(*keys.stride()[:2])
    for count in new.unique().tolist():
        requests = (new == count).nonzero()[:, 0]
        known = lengths[requests, None]
        blocks = block_table[requests, : -(-int(known.max()) // size)].long()
        blocks = torch.where(torch.arange(blocks.shape[1]) * size < known, blocks, blocks[:, :1])
        pages = (blocks[:, None] * keys.stride(0) + torch.arange(keys.shape[1])[:, None] * keys.stride(1)) // unit
        places = (known - count + torch.arange(count)).repeat_interleave(sharers, 1)
        hidden = torch.arange(blocks.shape[1] * size) > places[:, None, :, None]
        mask = torch.zeros(hidden.shape, dtype=keys.dtype).masked_fill_(hidden, -torch.inf)
        batches.append(_Batch((starts[requests, None] + torch.arange(count)).view(-1), pages, mask))
    return batches


def _pages(cache: Tensor) -> Tensor:
    """A view with a row for each head of each block, which `index_select` copies whole."""
    unit = gcd(*cache.stride()[:2])
    last = (len(cache) - 1) * cache.stride(0) + (cache.shape[1] - 1) * cache.stride(1)
    return cache.as_strided((last // unit + 1, cache.shape[2] * cache.shape[3]), (unit, 1))

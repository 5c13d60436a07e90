"""vLLM 0.32.0's paged attention on a CPU, in plain PyTorch. The caches are [blocks, kv_heads, block_size, dim]."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from math import gcd
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_TEAM = 8
"""In decoding, so many requests attend as one, to all their blocks under a mask. So a shared prompt is read once."""
_NOWHERE = 1 << 40


@dataclass(frozen=True)
class _Batch:
    """The requests that have one number of new tokens."""

    tokens: Tensor
    """[teams × members × new tokens], as indices into the step's."""
    pages: Tensor
    """[teams, kv_heads, blocks], as indices into `_pages`."""
    mask: Tensor
    """[teams, 1, members × new tokens × queries for each key, keys], which is added to the scores."""


def get_scheduler_metadata(*_: Any) -> dict[int, list[_Batch]]:
    """vLLM asks once a step. The first layer with each window fills it in for the others."""
    return {}


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any
) -> None:
    """A block is cleared when it is begun, since a mask would not hide a NaN in its unused end."""
    dim = keys.shape[3]
    written, cleared, zeros = _destinations(tuple(slots.tolist()), keys.shape, keys.stride(), keys.dtype)
    for cache, new in ((keys, key), (values, value)):
        rows = _rows(cache, dim, dim)
        if len(cleared):
            rows.index_copy_(0, cleared, zeros)
        rows.index_copy_(0, written, new[: len(slots)].reshape(-1, dim))


@lru_cache(maxsize=1)  # every layer of a step asks the same
def _destinations(
    slots: tuple[int, ...], shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The slots' rows of the cache, the rows of the blocks that they begin, and zeros for those."""
    _, heads, size, dim = shape

    def rows(slots: Tensor) -> Tensor:
        first = slots // size * strides[0] + slots % size * strides[2]
        return (first[:, None] + torch.arange(heads) * strides[1]).view(-1) // dim

    given = torch.tensor(slots, dtype=torch.long)
    cleared = rows((given[given % size == 0, None] + torch.arange(size)).view(-1))
    return rows(given), cleared, torch.zeros(len(cleared), dim, dtype=dtype)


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
    batches: dict[int, list[_Batch]],
    sinks: Tensor | None,
    *_: Any,
) -> None:
    if alibi is not None or softcap or not causal:
        raise NotImplementedError("on a CPU, tp gives vLLM only causal attention, with no bias or cap")
    heads = keys.shape[1]
    dim = keys.shape[3]
    if window not in batches:
        batches[window] = _plan(starts.long(), lengths.long(), block_table, keys, query.shape[1] // heads, window)
    for batch in batches[window]:
        count = len(batch.pages)
        pages = batch.pages.view(-1)
        key, value = (_pages(cache).index_select(0, pages).view(count, heads, -1, dim) for cache in (keys, values))
        # The heads that share a key stand as more queries of one head, so the keys are read once.
        asked = query.index_select(0, batch.tokens).view(count, -1, heads, query.shape[1] // heads, dim).transpose(1, 2)
        mask = batch.mask
        if sinks is not None:  # one more key and value of zeros, whose score comes from the mask
            key, value = (F.pad(part, (0, 0, 0, 1)) for part in (key, value))
            scores = sinks.view(heads, 1, -1).expand(asked.shape[:4]).reshape(count, heads, -1, 1)
            mask = torch.cat([mask.expand(-1, heads, -1, -1), scores.to(mask.dtype)], -1)
        found = F.scaled_dot_product_attention(asked.flatten(2, 3), key, value, mask, scale=scale)
        output.index_copy_(0, batch.tokens, found.reshape(asked.shape).transpose(1, 2).reshape(-1, *output.shape[1:]))


def mla_decode_kvcache(
    output: Tensor, query: Tensor, cache: Tensor, scale: float, block_table: Tensor, lengths: Tensor
) -> None:
    """Latent attention for one token of each request. The cache is [blocks, block_size, dim], values first."""
    for request, length in enumerate(lengths.tolist()):
        latent = cache[block_table[request, : -(-length // cache.shape[1])]].flatten(0, 1)[:length]
        output[request] = (query[request] @ latent.T * scale).softmax(-1) @ latent[:, : output.shape[-1]]


def _plan(
    starts: Tensor, lengths: Tensor, block_table: Tensor, keys: Tensor, sharers: int, window: int
) -> list[_Batch]:
    """A ``window`` of -1 is none."""
    batches = []
    new = starts.diff()
    size = keys.shape[2]
    unit = gcd(*keys.stride()[:2])
    counts = (-(-lengths // size)).tolist()
    tables = [row[:count] for row, count in zip(block_table[:, : max(counts)].tolist(), counts, strict=False)]
    if window > 0:
        # vLLM has taken back the blocks before the window. Another takes their place, since they may hold NaN.
        passed = ((lengths - new - window + 1).clamp(min=0) // size).tolist()
        tables = [table[-1:] * count + table[count:] for table, count in zip(tables, passed, strict=True)]
    for count in new.unique().tolist():
        teams = _teams((new == count).nonzero()[:, 0].tolist(), tables, _TEAM if count == 1 else 1)
        blocks, places = _blocks([[tables[request] for request in team] for team in teams])
        pages = (blocks[:, None] * keys.stride(0) + torch.arange(keys.shape[1])[:, None] * keys.stride(1)) // unit
        requests = torch.tensor(teams)[..., None]
        asking = (lengths[requests] - count + torch.arange(count)).repeat_interleave(sharers, 2)
        distance = asking[..., None] - (places[..., None] * size + torch.arange(size)).flatten(2)[:, :, None]
        hidden = (distance < 0) | (distance >= window) if window > 0 else distance < 0
        mask = torch.zeros(hidden.shape, dtype=keys.dtype).masked_fill_(hidden, -torch.inf).flatten(1, 2)[:, None]
        batches.append(_Batch((starts[requests] + torch.arange(count)).view(-1), pages, mask))
    return batches


def _teams(requests: list[int], tables: list[list[int]], most: int) -> list[list[int]]:
    """Those that share blocks come together. The last team is filled up with repeats.

    The blocks' own numbers must decide no order: they differ in a resumed run, whose sums have to be the same.
    """
    met: dict[int, int] = {}
    ordered = sorted(requests, key=lambda request: [met.setdefault(block, len(met)) for block in tables[request]])
    size = min(most, len(ordered))
    ordered += ordered[-1:] * (-len(ordered) % size)
    return [ordered[first : first + size] for first in range(0, len(ordered), size)]


def _blocks(teams: list[list[list[int]]]) -> tuple[Tensor, Tensor]:
    """Each team's blocks, once each, and [teams, members, blocks]: a block's place in a member's sequence."""
    unions = [list(dict.fromkeys(chain(*team))) for team in teams]
    width = max(map(len, unions))
    places = []
    for team, union in zip(teams, unions, strict=True):
        own = [{block: place for place, block in enumerate(table)} for table in team]
        places.append([[at.get(block, _NOWHERE) for block in union] + [_NOWHERE] * (width - len(union)) for at in own])
    return torch.tensor([union + union[:1] * (width - len(union)) for union in unions]), torch.tensor(places)


def _pages(cache: Tensor) -> Tensor:
    """A view with a row for each head of each block, which `index_select` copies whole."""
    return _rows(cache, cache.shape[2] * cache.shape[3], gcd(*cache.stride()[:2]))


def _rows(cache: Tensor, length: int, step: int) -> Tensor:
    """A view of the memory that the cache spans, with a row of ``length`` numbers beginning at every ``step``."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(cache.shape, cache.stride(), strict=True))
    return cache.as_strided(((span - length) // step + 1, length), (step, 1))

"""Context parallelism, as in DeepSpeed-Ulysses. Each CP rank has one stretch of the row's tokens, with all heads.

A block that looks along the row trades that for all tokens of some heads, and trades back afterwards. So attention has
its whole mask, and linear attention its whole recurrence. With one rank, each function gives back its input.
"""

from math import gcd
from typing import Any

from megatron.core import parallel_state
from megatron.core.tensor_parallel.mappings import all_to_all, reduce_from_tensor_model_parallel_region
from torch import Tensor

from tp.trainer.packing import Pack


def ranks() -> Any:
    return parallel_state.get_context_parallel_group()


def by_heads(values: Tensor) -> Tensor:
    """From [own tokens, heads, ...] to [tokens, own heads, ...]."""
    size = ranks().size()
    if size == 1:
        return values
    arrived: Tensor = all_to_all(ranks(), values.unflatten(1, (size, -1)).transpose(0, 1).flatten(0, 1))
    return arrived


def by_tokens(values: Tensor) -> Tensor:
    """The inverse of `by_heads`."""
    size = ranks().size()
    if size == 1:
        return values
    arrived: Tensor = all_to_all(ranks(), values)
    return arrived.unflatten(0, (size, -1)).transpose(0, 1).flatten(1, 2)


def keys_by_heads(keys: Tensor) -> Tensor:
    """As `by_heads`, for keys or values. A head is repeated where its queries go to several ranks."""
    size = ranks().size()
    repeats = size // gcd(keys.shape[1], size)
    if repeats > 1:
        keys = keys[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2)
    return by_heads(keys)


def own_heads(weight: Tensor) -> Tensor:
    """The rows for the heads that `by_heads` gives this rank. Adding up the ranks' gradients joins them again."""
    size = ranks().size()
    return weight if size == 1 else weight.chunk(size)[ranks().rank()]


def at_all_targets(values: Tensor, pack: Pack) -> Tensor:
    """From the head's outputs at this rank's targets to those at all, since a loss may need whole samples.

    Every rank then computes the same loss, and takes the gradient of its own outputs from it.
    """
    if pack.own_targets is None:
        return values
    placed = values.new_zeros(len(pack.targets), *values.shape[1:]).index_copy(0, pack.own_targets, values)
    everyones: Tensor = reduce_from_tensor_model_parallel_region(placed, ranks())
    return everyones

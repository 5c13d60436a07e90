"""A call between ranks, as the meta device records it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Collective:
    group: str
    members: tuple[int, ...]
    operation: str
    """c10d's name for it, such as ``allreduce_`` or ``send``."""
    tensors: tuple[tuple[str, int], ...]
    """The dtype of each, and its number of elements."""
    peer: int | None = None
    """The other end of a send or a receive, or the source of a broadcast."""

"""A row of trees as a recurrent layer computes it: the root, then all trunks, then all branches.

Each of those parts is a run of tokens. A run continues its parent, which is a run of the level before.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tp.device.attention import Tree
from tp.device.kernels import permute, to_device
from tp.extend.blocks import DELTA_CHUNK


@dataclass(frozen=True)
class Level:
    """Runs that do not depend on each other, end to end."""

    lengths: list[int]
    starts: Tensor
    """[runs + 1]: fla's ``cu_seqlens``."""
    chunks: Tensor
    """[chunks, 2]: each chunk's run, and its number in that run. fla would wait for the GPU to work them out."""
    parents: Tensor | None
    """[runs]. The first level has none."""


@dataclass(frozen=True)
class Levels:
    levels: list[Level]
    order: NDArray[np.int64]
    """[tokens]: the row's tokens, level after level."""
    previous: NDArray[np.int64]
    """[tokens]: for each of the row's tokens, the one before it in its own sample, or -1."""
    permutation: tuple[Tensor, Tensor] | None
    """`order` and its inverse on the device, unless it is the row's own."""

    def from_row(self, values: Tensor) -> Tensor:
        return permute(values, *self.permutation) if self.permutation else values

    def to_row(self, values: Tensor) -> Tensor:
        return permute(values, *reversed(self.permutation)) if self.permutation else values


@dataclass(frozen=True)
class _Run:
    start: int
    length: int
    parent: int


def levels_of(trees: Sequence[Tree], root: int, device: torch.device) -> Levels:
    trunks = []
    branches = []
    tokens = root
    for number, tree in enumerate(trees):
        trunks.append(_Run(tokens, tree.trunk, 0))
        tokens += tree.trunk
        for length in tree.branches:
            branches.append(_Run(tokens, length, number))
            tokens += length
    roots = [_Run(0, root, 0)] if root else []
    by_level = [runs for runs in (roots, trunks, branches) if runs]

    previous = np.arange(tokens) - 1
    ends = None
    levels = []
    for runs in by_level:
        for run in runs:
            previous[run.start] = ends[run.parent] - 1 if ends else -1
        levels.append(_level(runs, ends is not None, device))
        ends = [run.start + run.length for run in runs]

    order = np.concatenate([np.arange(run.start, run.start + run.length) for runs in by_level for run in runs])
    permutation = None
    if (np.diff(order) < 0).any():
        permutation = to_device(order, device), to_device(order.argsort(kind="stable"), device)
    return Levels(levels, order, previous, permutation)


def _level(runs: Sequence[_Run], has_parents: bool, device: torch.device) -> Level:
    lengths = [run.length for run in runs]
    chunks = [(i, chunk) for i, length in enumerate(lengths) for chunk in range(-(-length // DELTA_CHUNK))]
    return Level(
        lengths=lengths,
        starts=to_device([0, *accumulate(lengths)], device),
        chunks=to_device(chunks, device),
        parents=to_device([run.parent for run in runs], device) if has_parents else None,
    )

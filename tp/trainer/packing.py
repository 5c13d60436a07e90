"""Lays samples out as rows of tokens with no padding between them, and each shared beginning once."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tp.device.attention import Attend, Tree, attention_over, causal_pairs
from tp.device.kernels import to_device
from tp.trainer.batch import Media, Sample

_LEAST_ROOT = 8  # a shorter one would save less than its masks cost on a CPU


@dataclass(frozen=True)
class PrefixGroup:
    """Samples of one group that go into one micro-batch. The first `shared` tokens are computed once for all."""

    samples: list[Sample]
    places: list[tuple[int, int]]
    """Each sample's group and number in it, on the rank that it came from."""
    shared: int
    branch_tokens: int = 0
    """The memory that a branch takes beside its own tokens, in tokens. Linear attention keeps a state for each."""

    @property
    def size(self) -> int:
        """What it takes of a micro-batch's budget."""
        tokens = self.shared + sum(_inputs(sample) - self.shared for sample in self.samples)
        branches = len(self.samples) if self.shared and len(self.samples) > 1 else 0
        return tokens + branches * self.branch_tokens


@dataclass(frozen=True)
class Pack:
    """One micro-batch on the device."""

    samples: list[Sample]
    ids: Tensor
    positions: Tensor
    """[tokens]: each token's place in its own sample."""
    root: int
    """Tokens that all samples begin with, such as a system prompt."""
    trees: list[Tree]
    filler: int
    """Tokens at the end that belong to no sample."""
    attention: Callable[[int | None], Attend]
    """The kernel for this row, by its window."""
    predictors: Tensor
    """[own targets]: the token before each trained one, as an index into `stretch`."""
    targets: Tensor
    """[targets, 1 + k]: each trained id, and then any candidates."""
    stretch: slice
    """This CP rank's tokens."""
    own_targets: Tensor | None
    """Under context parallelism, the targets whose predictors are among those."""
    routes: Tensor | None
    """[stretch, layers, active], where any sample has routes."""
    media: Media | None = None
    """All the samples' images, as if the row were one sample."""

    def pairs(self, window: int | None) -> float:
        """How often one of its tokens attends to another."""
        return causal_pairs(self.root, window) + sum(tree.pairs(self.root, window) for tree in self.trees)


def cut_group(
    group: Sequence[Sample], number: int, budget: float, share: bool, branch_tokens: int = 0
) -> Iterator[PrefixGroup]:
    """Cuts a group into prefix groups of at most ``budget`` tokens. A longer sample is alone in one."""
    live = [(i, sample) for i, sample in enumerate(group) if sample.targets and not sample.skip]
    share = share and not any(sample.media for sample in group)  # equal ids can stand for different images
    shared = _shared_length([(sample, _inputs(sample)) for _, sample in live]) if share else 0
    if shared < 2 * branch_tokens:  # two samples would take more memory together than apart
        shared = 0
    runs: list[list[tuple[int, Sample]]] = []
    size = budget
    for i, sample in live:
        own = _inputs(sample) - shared + (branch_tokens if shared else 0)
        if not runs or size + own > budget:
            runs.append([])
            size = shared
        runs[-1].append((i, sample))
        size += own
    for run in runs:
        yield PrefixGroup([sample for _, sample in run], [(number, i) for i, _ in run], shared, branch_tokens)


def assign(sizes: Sequence[int], budget: int, replicas: int, least: int) -> list[list[list[int]]]:
    """Shares prefix groups out by their tokens: [replica][micro-batch] lists indices into ``sizes``.

    Every replica gets the same number of micro-batches, at least ``least``, since experts exchange tokens in each.
    """
    order = sorted(range(len(sizes)), key=lambda i: -sizes[i])
    each = max(least, -(-sum(min(size, budget) for size in sizes) // (budget * replicas)))
    while True:
        bins: list[list[int]] = [[] for _ in range(each * replicas)]
        loads = [(0, number) for number in range(len(bins))]
        for i in order:
            load, number = loads[0]
            if load and load + sizes[i] > budget:
                break
            bins[number].append(i)
            heapq.heapreplace(loads, (load + sizes[i], number))
        else:
            break
        each += 1 + each // 16
    shares: list[list[list[int]]] = [[] for _ in range(replicas)]
    for turn, (_, number) in enumerate(sorted(loads, reverse=True)):
        lap, seat = divmod(turn, replicas)
        shares[seat if lap % 2 == 0 else -1 - seat].append(bins[number])  # back and forth, to even the totals
    return shares


class _Row:
    """The tokens of a pack, while it is laid out."""

    def __init__(self) -> None:
        self.length = 0
        self.ids: list[NDArray[Any]] = []
        self.positions: list[NDArray[Any]] = []
        self._routes: list[tuple[int, NDArray[np.int16]]] = []
        """Each with its start in the row."""

    def add(self, sample: Sample, start: int, end: int) -> int:
        """Appends a sample's tokens from start to end. Returns what turns their positions into places in the row."""
        offset = self.length - start
        self.ids.append(np.asarray(sample.ids[start:end], np.int32))
        if sample.routes is not None:
            self._routes.append((self.length, sample.routes[start:end]))
        self.positions.append(np.arange(start, end))
        self.length += end - start
        return offset

    def routes(self) -> NDArray[np.int16] | None:
        if not self._routes:
            return None
        routes = np.full((self.length, *self._routes[0][1].shape[1:]), -1, np.int16)
        for start, own in self._routes:
            routes[start : start + len(own)] = own
        return routes


def pack(contents: Sequence[PrefixGroup], multiple: int, device: torch.device, cp_rank: int = 0, cp: int = 1) -> Pack:
    """Filler at the end rounds the length up to a multiple, and gives an empty micro-batch something to compute."""
    root = _root_length(contents)
    row = _Row()
    if root:
        row.add(contents[0].samples[0], 0, root)
    predictors: list[NDArray[Any]] = []
    targets: list[NDArray[Any]] = []
    trees = []
    pictured: list[tuple[int, int, Media]] = []
    for prefix_group in contents:
        shared = prefix_group.shared if len(prefix_group.samples) > 1 else root
        trunk = row.add(prefix_group.samples[0], root, shared)
        for sample in prefix_group.samples:
            inputs = _inputs(sample)
            branch = row.add(sample, shared, inputs)
            if sample.media:
                pictured.append((branch, inputs, sample.media))
            before_trained = np.flatnonzero(np.asarray(sample.trained)[1:])
            offsets = np.repeat([0, trunk, branch], [root, shared - root, inputs - shared])
            predictors.append(before_trained + offsets[before_trained])
            own = np.asarray(sample.ids)[before_trained + 1, None]
            targets.append(own if sample.candidates is None else np.hstack([own, sample.candidates]))
        branches = tuple(length for sample in prefix_group.samples if (length := _inputs(sample) - shared))
        trees += [Tree(shared - root, branches)] if shared > root else [Tree(length) for length in branches]
    filler = -row.length % multiple if row.length else multiple
    if filler:
        row.add(Sample([0] * filler, ()), 0, filler)
        trees.append(Tree(filler))
    positions = _concatenated(row.positions)
    stretch = slice(cp_rank * row.length // cp, (cp_rank + 1) * row.length // cp)
    places = _concatenated(predictors)
    is_own = (places >= stretch.start) & (places < stretch.stop)
    routes = row.routes()
    return Pack(
        samples=[sample for prefix_group in contents for sample in prefix_group.samples],
        ids=to_device(_concatenated(row.ids), device),
        positions=to_device(positions, device),
        root=root,
        trees=trees,
        filler=filler,
        attention=cache(partial(attention_over, trees, device, root)),
        predictors=to_device(places[is_own] - stretch.start, device),
        targets=to_device(_concatenated(targets or [np.empty((0, 1), np.int64)]), device),
        stretch=stretch,
        own_targets=to_device(np.flatnonzero(is_own), device) if cp > 1 else None,
        routes=None if routes is None else to_device(routes[stretch], device),
        media=_joined(pictured, positions, device) if pictured else None,
    )


def _concatenated(parts: Sequence[NDArray[Any]]) -> NDArray[np.int64]:
    return np.concatenate(parts, dtype=np.int64) if parts else np.empty(0, np.int64)


def _root_length(contents: Sequence[PrefixGroup]) -> int:
    """How many tokens all the prefix groups begin with, where sharing those is worth it."""
    if len(contents) < 2:
        return 0
    length = _shared_length([(group.samples[0], group.shared) for group in contents])
    # Each trunk is a branch off the root, and is paid for by the tokens that it saves.
    return length if length >= max(_LEAST_ROOT, contents[0].branch_tokens) else 0


def _joined(pictured: list[tuple[int, int, Media]], positions: NDArray[np.int64], device: torch.device) -> Media:
    """``pictured`` has the start in the row, and the length there, of each sample with images."""
    places = []
    features = []
    coordinates = torch.from_numpy(positions)[:, None].repeat(1, 3)
    for start, length, media in pictured:
        read = media.places < length
        places.append(start + media.places[read])
        features.append(media.features[:, read])
        if media.coordinates is not None:
            coordinates[start : start + length] = media.coordinates[:length]
    return Media(torch.cat(places).to(device), torch.cat(features, 1).to(device), coordinates.to(device))


def _shared_length(beginnings: Sequence[tuple[Sample, int]]) -> int:
    """How many of so many tokens of each sample can be computed once for all: equal ids, on equal routes."""
    length = common_length([sample.ids[:most] for sample, most in beginnings])
    routes = [sample.routes[:length] for sample, _ in beginnings if sample.routes is not None]
    if not routes:
        return length
    if len(routes) < len(beginnings):
        return 0
    return common_length([one.ravel() for one in routes]) // prod(routes[0].shape[1:])


def common_length(rows: Sequence[Any]) -> int:
    """How many ids they all begin with."""
    if not rows:
        return 0
    length = min(map(len, rows))
    first = np.asarray(rows[0][:length])
    for row in rows[1:]:
        differs = first[:length] != np.asarray(row[:length])
        if differs.any():
            length = int(differs.argmax())
    return length


def _inputs(sample: Sample) -> int:
    """Tokens that the model reads: all before the last trained one."""
    return np.asarray(sample.trained, np.bool_).tobytes().rindex(1)

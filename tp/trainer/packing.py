"""Lays samples out as rows of tokens with no padding between them, and each shared beginning once."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import takewhile

import torch
from torch import Tensor

from tp.device.attention import Attend, Tree, attention_over, causal_pairs
from tp.trainer.batch import Media, Sample

_LEAST_ROOT = 8  # a shorter one would save less than its masks cost on a CPU


@dataclass(frozen=True)
class PrefixGroup:
    """Samples of one group that go into one micro-batch. The first `shared` tokens are computed once for all."""

    samples: list[Sample]
    places: list[tuple[int, int]]
    """Each sample's group and number in it, on the rank that it came from."""
    shared: int

    @property
    def size(self) -> int:
        return self.shared + sum(_inputs(sample) - self.shared for sample in self.samples)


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
    """[targets]: the token before each trained one, as an index into `ids`."""
    targets: Tensor
    media: Media | None = None
    """All the samples' images, as if the row were one sample."""

    def pairs(self, window: int | None) -> float:
        """How often one of its tokens attends to another."""
        return causal_pairs(self.root, window) + sum(tree.pairs(self.root, window) for tree in self.trees)


def cut_group(group: Sequence[Sample], number: int, budget: float, share: bool) -> Iterator[PrefixGroup]:
    """Cuts a group into prefix groups of at most ``budget`` tokens. A longer sample is alone in one."""
    live = [(i, sample) for i, sample in enumerate(group) if sample.targets and not sample.skip]
    share = share and not any(sample.media for sample in group)  # equal ids can stand for different images
    shared = common_length([sample.ids[: _inputs(sample)] for _, sample in live]) if share else 0
    runs: list[list[tuple[int, Sample]]] = []
    size = budget
    for i, sample in live:
        own = _inputs(sample) - shared
        if not runs or size + own > budget:
            runs.append([])
            size = shared
        runs[-1].append((i, sample))
        size += own
    for run in runs:
        yield PrefixGroup([sample for _, sample in run], [(number, i) for i, _ in run], shared)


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


def pack(contents: Sequence[PrefixGroup], multiple: int, device: torch.device) -> Pack:
    """Filler at the end rounds the length up to a multiple, and gives an empty micro-batch something to compute."""
    root = _root_length(contents)
    ids = contents[0].samples[0].ids[:root] if root else []
    positions = list(range(root))
    predictors: list[int] = []
    targets: list[int] = []
    trees = []
    pictured: list[tuple[int, int, Media]] = []
    for prefix_group in contents:
        shared = prefix_group.shared if len(prefix_group.samples) > 1 else root
        trunk = len(ids) - root
        ids += prefix_group.samples[0].ids[root:shared]
        positions += range(root, shared)
        for sample in prefix_group.samples:
            branch = len(ids) - shared
            inputs = _inputs(sample)
            if sample.media:
                pictured.append((branch, inputs, sample.media))
            ids += sample.ids[shared:inputs]
            positions += range(shared, inputs)
            for at in range(inputs):
                if sample.trained[at + 1]:
                    predictors.append(at + (0 if at < root else trunk if at < shared else branch))
                    targets.append(sample.ids[at + 1])
        branches = tuple(length for sample in prefix_group.samples if (length := _inputs(sample) - shared))
        trees += [Tree(shared - root, branches)] if shared > root else [Tree(length) for length in branches]
    filler = -len(ids) % multiple if ids else multiple
    if filler:
        ids += [0] * filler
        positions += range(filler)
        trees.append(Tree(filler))

    def moved(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long).to(device, non_blocking=True)

    samples = [sample for prefix_group in contents for sample in prefix_group.samples]
    attention = cache(partial(attention_over, trees, device, root))
    media = _joined(pictured, positions, device) if pictured else None
    layout = (root, trees, filler, attention)
    return Pack(samples, moved(ids), moved(positions), *layout, moved(predictors), moved(targets), media)


def _root_length(contents: Sequence[PrefixGroup]) -> int:
    """How many tokens all the prefix groups begin with, where sharing those is worth it."""
    if len(contents) < 2:
        return 0
    length = common_length([group.samples[0].ids[: group.shared] for group in contents])
    return length if length >= _LEAST_ROOT else 0


def _joined(pictured: list[tuple[int, int, Media]], positions: list[int], device: torch.device) -> Media:
    """``pictured`` has the start in the row, and the length there, of each sample with images."""
    places = []
    features = []
    coordinates = torch.tensor(positions)[:, None].repeat(1, 3)
    for start, length, media in pictured:
        read = media.places < length
        places.append(start + media.places[read])
        features.append(media.features[:, read])
        if media.coordinates is not None:
            coordinates[start : start + length] = media.coordinates[:length]
    return Media(torch.cat(places).to(device), torch.cat(features, 1).to(device), coordinates.to(device))


def common_length(rows: Sequence[Sequence[int]]) -> int:
    """How many ids they all begin with."""
    return sum(1 for _ in takewhile(lambda ids: len(set(ids)) == 1, zip(*rows, strict=False)))


def _inputs(sample: Sample) -> int:
    """Tokens that the model reads: all before the last trained one."""
    return len(sample.trained) - 1 - sample.trained[::-1].index(True)

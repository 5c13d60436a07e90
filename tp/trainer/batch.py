"""What a method hands to the trainer, and what its loss gets back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tp.device.kernels import to_device
from tp.errors import suggest


@dataclass(frozen=True, eq=False)
class Media:
    """What a vision tower made of a sample's images."""

    places: Tensor
    """[image tokens]: where they are among the sample's ids."""
    features: Tensor
    """[levels, image tokens, hidden]. Level 0 replaces their embeddings, and level n is added after n layers."""
    coordinates: Tensor | None = None
    """[ids, 3]: each token's rotary position in time, height and width, if the model has those."""


@dataclass(frozen=True)
class Sample:
    """One token sequence. Samples that begin alike go in one group, and that beginning is computed once.

    Each sequence may be a list, an ``array.array`` or a numpy array. The trainer does least work on the last two.
    """

    ids: Sequence[int]
    trained: Sequence[int]
    """Which tokens carry loss, as bools or as 0 and 1. The first token has nothing before it, so it never does."""
    extras: Mapping[str, float | Sequence[float]] = field(default_factory=dict)
    """Values for the loss: one for the sample, or one for each trained token, or a row for each trained token."""
    skip: bool = False
    """Its loss is known to be 0, so it counts in the loss normaliser and is not computed."""
    media: Media | None = None
    candidates: NDArray[np.int32] | None = None
    """[trained tokens, k]: other ids whose log-probs the loss needs at each of those places."""
    routes: NDArray[np.int16] | None = None
    """[tokens, layers, active]: the experts that the policy is to use at its first tokens. At -1 it chooses itself."""

    @property
    def targets(self) -> int:
        if isinstance(self.trained, list):  # which numpy would take longer to convert than this takes to add
            return int(sum(self.trained[1:]))
        return int(np.count_nonzero(np.asarray(self.trained)[1:]))


def as_arrays(sample: Sample) -> Sample:
    """A copy whose sequences are numpy arrays, which are sliced and pickled with no work for each token."""
    ids: Any = np.array(sample.ids, np.int32)
    trained: Any = np.array(sample.trained, np.bool_)
    extras = {name: _compact(value) for name, value in sample.extras.items()}
    return replace(sample, ids=ids, trained=trained, extras=extras)


def _compact(extra: Any) -> Any:
    """One number for the whole sample stays as it is."""
    if isinstance(extra, list) or np.ndim(extra):
        return np.array(extra, np.float32)
    return extra


def with_extra(
    groups: Sequence[Sequence[Sample]], name: str, values: Sequence[Sequence[float | Sequence[float]]]
) -> list[list[Sample]]:
    """The groups with one more extra in each sample, such as what `Trainer.logprobs` returned for them."""
    return [
        [replace(sample, extras={**sample.extras, name: value}) for sample, value in zip(*pair, strict=True)]
        for pair in zip(groups, values, strict=True)
    ]


class UnknownStatistic(Exception):
    """Ends a call of a loss. The trainer computes the statistic, and calls the loss again."""

    def __init__(self, values: Tensor, reduce: Callable[[NDArray[np.float64]], float]) -> None:
        self.values = values.detach()
        self.reduce = reduce


class _Samples:
    """Each kind of batch has these fields, in an order of its own."""

    lengths: Tensor
    _samples: list[Sample]


@dataclass(frozen=True, kw_only=True)
class _TrainedTokens(_Samples):
    """The trained tokens of one micro-batch, sample after sample."""

    _computed: Mapping[str, Tensor] = field(default_factory=dict)
    """Extras that were computed from this micro-batch. They hide the samples' own."""
    _statistics: Iterator[float] = field(default_factory=lambda: iter(()))
    """The answers to the calls of `statistic`, as far as they are known."""

    def __getitem__(self, name: str) -> Tensor:
        """[tokens]: one of the samples' extras."""
        if name in self._computed:
            return self._computed[name]
        if name not in self:
            known = [one for one in (*self._computed, *self._samples[0].extras) if one in self]
            raise KeyError(f"the batch has no {name}; {suggest(name, set(known))}")
        parts = []
        for sample in self._samples:
            values = np.asarray(sample.extras[name], np.float32)
            targets = sample.targets
            if values.ndim and len(values) != targets:
                raise ValueError(
                    f"the extra {name!r} has {len(values)} values in a sample with {targets} trained tokens; "
                    "give one for each trained token, or one number for the sample"
                )
            parts.append(values if values.ndim else np.full(targets, values))
        return to_device(np.concatenate(parts), self.lengths.device)

    def __contains__(self, name: str) -> bool:
        return name in self._computed or all(name in sample.extras for sample in self._samples)

    def statistic(self, values: Tensor, function: Callable[..., Any], *arguments: Any) -> float:
        """``function(everyones, *arguments)``, where that numpy array has the values of the whole update."""
        known = next(self._statistics, None)
        if known is None:
            raise UnknownStatistic(values, lambda everyones: function(everyones, *arguments))
        return known

    def sum(self, values: Tensor) -> Tensor:
        """[tokens] to [samples]."""
        return torch.stack([part.sum() for part in values.split([sample.targets for sample in self._samples])])

    def mean(self, values: Tensor) -> Tensor:
        """[tokens] to [samples]."""
        return self.sum(values) / self.lengths

    def spread(self, values: Tensor) -> Tensor:
        """[samples] to [tokens]."""
        return values.repeat_interleave(self.lengths, output_size=sum(sample.targets for sample in self._samples))


@dataclass(frozen=True)
class Batch(_TrainedTokens):
    """What a model with a vocabulary head gives for the trained tokens of one micro-batch."""

    logprobs: Tensor
    """[tokens], in float32, with gradient."""
    entropy: Tensor
    """[tokens], with gradient, which is computed only where the loss depends on it."""
    lengths: Tensor
    """[samples]: how many of the tokens each sample has."""
    _samples: list[Sample]
    candidate_logprobs: Tensor | None = None
    """[tokens, k], with gradient, where the samples have ``candidates``."""

    @property
    def _output(self) -> Tensor:
        return self.logprobs


@dataclass(frozen=True)
class ValueBatch(_TrainedTokens):
    """The same for a model with a scalar head."""

    values: Tensor
    """[tokens], in float32, with gradient: the head's output for all that comes before the token."""
    lengths: Tensor
    _samples: list[Sample]

    @property
    def _output(self) -> Tensor:
        return self.values


@dataclass(frozen=True)
class Loss:
    """A pure function from a batch to losses, and to metrics, each of which is averaged over its entries.

    The function gives one loss for each token, sample or group, as ``per`` says, and the trainer divides their sum
    by the number of those in the whole step. With ``group``, a group is never split between micro-batches.
    """

    function: Callable[[Any], tuple[Tensor, Mapping[str, Tensor]]]
    """It takes a `Batch` or, for a model with a scalar head, a `ValueBatch`."""
    per: Literal["token", "sample", "group"] = "token"

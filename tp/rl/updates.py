"""A rollout's optimizer updates: one for each train batch, in each epoch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from tp.device import world
from tp.device.kernels import to_device
from tp.loop.training import Training
from tp.rl.config import RLConfig
from tp.rl.loss import Losses, sampler_metrics, with_old
from tp.rl.trajectory import Trajectory, by_group
from tp.trainer.batch import Batch, Loss, Sample, with_extra

Samples = list[list[Sample]]


def trained_samples(trajectories: Sequence[Trajectory]) -> Samples:
    groups = by_group(one for one in trajectories if one.trained)
    return [[sample for one in group for sample in one.samples] for group in groups]


def skipping_zero_advantages(groups: Samples) -> Samples:
    """An engine that writes garbage earns equal rewards. So one sample of each engine is computed, and checked."""
    groups = [[replace(one, skip=not np.any(one.extras["advantage"])) for one in group] for group in groups]
    trained = [(group, i) for group in groups for i, sample in enumerate(group) if sample.targets]
    engines: set[Any] = {group[i].extras["rank"] for group, i in trained}
    computed = {group[i].extras["rank"] for group, i in trained if not group[i].skip}
    everyones = world.gather((engines, computed))
    unchecked = engines.difference(*(theirs for _, theirs in everyones))
    ours = unchecked.difference(*(theirs for theirs, _ in everyones[: world.rank()]))
    for group, i in trained:
        if group[i].extras["rank"] in ours:
            ours.remove(group[i].extras["rank"])
            group[i] = replace(group[i], skip=False)
    return groups


@dataclass(frozen=True)
class Updates:
    """Every rank makes the same calls. Each returns the means of its updates' metrics."""

    config: RLConfig
    training: Training
    episodes: int
    """In the rollout, on all ranks."""

    def of_policy(self, groups: Samples, loss: Loss, epochs: int) -> dict[str, float]:
        batches = self._train_batches(groups)
        # The first update is on-policy. Only the later ones need the log-probs from before it.
        on_policy = int(epochs == 1)
        batches[on_policy:] = [self.with_logprobs(batch, "old", "policy") for batch in batches[on_policy:]]
        loop = self.config._loop()
        loss = Loss(partial(_for_policy, loss, loop.curriculum is not None), loss.per)
        update = partial(self.training.agreement.update, self.training.step, loss=loss, oldest=loop.max_age)
        return _each(batches * epochs, update)

    def of_other(self, groups: Samples, loss: Loss, epochs: int, role: str) -> dict[str, float]:
        return _each(self._train_batches(groups) * epochs, partial(self.training.trainer.step, loss=loss, model=role))

    def with_logprobs(self, groups: Samples, name: str, role: str) -> Samples:
        """Unless the method has put them there itself."""
        if not world.anyone(any(name not in sample.extras for group in groups for sample in group)):
            return groups
        logprobs: Any = self.training.trainer.outputs(groups, role, "vocabulary")
        return with_extra(groups, name, logprobs)

    def _train_batches(self, groups: Samples) -> list[Samples]:
        size = self.config.policy.train_global_batch_size or max(1, self.episodes)
        spans = [range(start, start + size) for start in range(0, self.episodes, size)]
        return [[[one for one in group if one.extras["_number"] in span] for group in groups] for span in spans]


def _each(batches: Sequence[Samples], update: Callable[[Samples], dict[str, float]]) -> dict[str, float]:
    results = [update(batch) for batch in batches]
    names = dict.fromkeys(name for result in results for name in result)
    return {name: fmean(result[name] for result in results if name in result) for name in names}


def _for_policy(loss: Loss, is_weighted: bool, batch: Batch) -> Losses:
    batch = with_old(batch)
    losses, metrics = loss.function(batch)
    if is_weighted:
        losses = losses * _prompt_weights(batch, loss.per)
    return losses, {**sampler_metrics(batch), **metrics}


def _prompt_weights(batch: Batch, per: str) -> Tensor:
    if per == "token":
        return batch["_weight"]
    weights: list[Any] = [sample.extras["_weight"] for sample in batch._samples]
    if per == "group":
        weights = list({sample.extras["_group"]: sample.extras["_weight"] for sample in batch._samples}.values())
    return to_device(np.array(weights, np.float32), batch.lengths.device)

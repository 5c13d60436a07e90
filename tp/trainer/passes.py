"""A model's passes over all ranks' samples: one that adds up a loss, and one that gives numbers for each token."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tp.device import world
from tp.errors import InputError
from tp.trainer.balancing import ReplicaBatch
from tp.trainer.batch import Loss, Sample, UnknownStatistic
from tp.trainer.expert_load import Balancing, ExpertLoad, OverTheStep, WithinSamples
from tp.trainer.loaded import LoadedModel, is_reporting_rank
from tp.trainer.logprobs import TopK
from tp.trainer.statistics import UNEVEN_CALLS, resolve_statistics

Groups = Sequence[Sequence[Sample]]
Arrays = list[list[NDArray[np.float32]]]
"""[group][sample], with a row for each trained token. A skipped sample has none."""
Watch = Callable[[Any], None]
_UNKNOWN = " unknown statistics"
"""It goes round with the metrics, which saves a gather."""


def measure(
    model: LoadedModel, groups: Groups, loss: Loss, train: bool, watch: Watch | None, load_balancing: float = 0.0
) -> dict[str, float]:
    """``loss`` and the loss's own metrics. With ``train`` it leaves the gradient, and adds the experts' load.

    A loss that asks for statistics needs a forward pass first. That is found out by trying, and then remembered.
    """
    counts = [[sample.targets for sample in group if sample.targets] for group in groups]
    units = {"token": sum(map(sum, counts)), "sample": sum(map(len, counts)), "group": sum(map(bool, counts))}
    normaliser = max(1, sum(world.gather(units[loss.per])))
    # In the load-balancing loss a token counts once for each sample that has it.
    balancer = replace(model.balancer, share=False) if load_balancing else model.balancer
    replica_batch = balancer.balance(groups, whole_groups=loss.per == "group")
    balancing = _balancing(model, replica_batch, load_balancing, units["sample"]) if load_balancing else None
    shape = model.setup.shape

    def add_up(statistics: list[float]) -> dict[str, float]:
        load = ExpertLoad(shape, model.device, balancing) if train and shape.experts else None
        metrics = _add_up(model, replica_batch, loss, normaliser, statistics, train, watch, load)
        if load:
            metrics |= load.metrics(world.anyone(any(one.routes is not None for group in groups for one in group)))
        return metrics

    if not model.loss_asks_for_statistics:
        metrics = add_up([])
        if _UNKNOWN not in metrics:
            return metrics
    statistics = resolve_statistics(loss.function, _forward(model, replica_batch, lambda batch: batch))
    model.loss_asks_for_statistics = bool(statistics)
    metrics = add_up(statistics)
    if _UNKNOWN in metrics:
        raise InputError(UNEVEN_CALLS)
    return metrics


def _balancing(model: LoadedModel, replica_batch: ReplicaBatch, coefficient: float, samples: int) -> Balancing:
    """``samples`` are this rank's. A loss over the whole step needs a forward pass first, to count the choices."""
    shape = model.setup.shape
    if shape.experts is None:
        raise ValueError("a load-balancing loss needs a model with experts")
    if shape.experts.balances_each_sample:
        return WithinSamples(coefficient, max(1, sum(world.gather(samples))))
    load = ExpertLoad(shape, model.device)
    model.run(replica_batch, lambda batch: batch._output.sum(), train=False, load=load)
    return OverTheStep(coefficient, load.everyones_counts().sum(0))


def per_token(model: LoadedModel, groups: Groups, top_k: TopK | None = None) -> Arrays:
    """The head's output at each trained token. With ``top_k``, each row has the ids and then their log-probs."""
    replica_batch = model.balancer.balance(groups, whole_groups=False)
    if top_k:
        # float32 holds ids up to 2**24 exactly. A whole step's rows would crowd the device.
        computed = _forward(model, replica_batch, lambda found: torch.cat(found, 1).cpu(), top_k)
    else:
        computed = _forward(model, replica_batch, lambda batch: batch._output)
    found = replica_batch.send_back(torch.cat(computed).cpu().numpy() if computed else None)
    nothing = np.empty((0, 2 * top_k.count) if top_k else 0, np.float32)
    return [[found.get((i, j), nothing) for j in range(len(group))] for i, group in enumerate(groups)]


def _forward(
    model: LoadedModel, replica_batch: ReplicaBatch, pick: Callable[[Any], Any], top_k: TopK | None = None
) -> list[Any]:
    """What ``pick`` takes from each micro-batch, on the replica's reporting rank."""
    picked = []

    def keep(output: Any) -> Tensor:
        if is_reporting_rank():
            picked.append(pick(output))
        return (output[1] if top_k else output._output).sum()

    model.run(replica_batch, keep, train=False, top_k=top_k)
    return picked


def _add_up(
    model: LoadedModel,
    replica_batch: ReplicaBatch,
    loss: Loss,
    normaliser: int,
    statistics: list[float],
    train: bool,
    watch: Watch | None,
    load: ExpertLoad | None,
) -> dict[str, float]:
    sums: dict[str, Any] = defaultdict(float)
    entries: dict[str, int] = defaultdict(int)

    def weigh(batch: Any) -> Tensor:
        try:
            losses, metrics = loss.function(replace(batch, _statistics=iter(statistics)))
        except UnknownStatistic:  # the pass goes on, since other ranks wait for it
            losses, metrics = 0 * batch._output, {_UNKNOWN: batch.lengths}
        if watch and _UNKNOWN not in metrics and is_reporting_rank():
            watch(batch)
        total = losses.sum() / normaliser
        for name, values in {**metrics, "loss": total}.items():
            sums[name] += values.detach().double().sum()
            entries[name] += values.numel()
        return total

    model.run(replica_batch, weigh, train, load=load)
    totals = world.totals({name: (float(sums[name]), entries[name]) for name in sums if is_reporting_rank()})
    means = {name: total / count for name, (total, count) in totals.items() if count}
    return means | {"loss": totals["loss"][0] if "loss" in totals else 0.0}  # which is divided already

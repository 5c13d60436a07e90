"""Stops a run whose sampler and trainer disagree, before it trains on those samples.

Both give a log-prob for each sampled token. Rounding explains a small gap between the two. Where the samples come from
older weights, so does what the policy has learned since, which is measured. Anything beyond that is a fault.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tp.device import world
from tp.errors import JobError
from tp.extend.family import ModelShape
from tp.inference.config import GenerationConfig
from tp.trainer.batch import Batch, Loss, Sample
from tp.trainer.passes import Groups
from tp.trainer.trainer import Trainer

_ROUNDING = {torch.float32: 0.01, torch.bfloat16: 0.1}
"""The mean gap that is allowed in a dense model at temperature 1: several times the usual one."""
_JUMP, _LEAST_SHARE = 5, 0.3
"""A run that has shown smaller gaps is held to this many times its largest, but never to less than that share."""
_DRIFT_FACTOR = 3
"""Staleness may explain this many times the measured drift."""
_ONE_SAMPLE_FACTOR, _ONE_SAMPLE_SLACK = 5, 20.0
"""One sample may be this many times further off than the mean, and by this much more in all: single tokens can be."""
_SLACK_TOKENS = 10
UNKNOWN_RANK = -1
_LIMIT_KEY = "policy.generation.max_logprob_gap"


class Tolerance:
    """The mean gap that rounding explains. What the run has shown of that is kept in ``state``, for checkpoints."""

    def __init__(
        self, generation: GenerationConfig, shape: ModelShape, dtype: torch.dtype, state: dict[str, Any]
    ) -> None:
        routing = 2 if shape.experts else 1  # rounding can give a token other experts
        self._most = _ROUNDING[dtype] * routing / min(generation.temperature, 1)
        self._setting, self._state = generation.max_logprob_gap, state
        self._key = f"largest_logprob_gap/{dtype}/{generation.temperature}"  # a resumed run may have changed these

    @property
    def is_given(self) -> bool:
        return self._setting != "auto"

    @property
    def allowed(self) -> float | None:
        if self._setting != "auto":
            return self._setting
        shown: float = self._state.get(self._key, self._most)
        return min(self._most, max(_JUMP * shown, _LEAST_SHARE * self._most))

    def note(self, gap: float) -> None:
        self._state[self._key] = max(gap, self._state.get(self._key, 0.0))


@dataclass(frozen=True)
class Gap:
    """Of one sample's tokens of one age."""

    total: float
    tokens: int
    age: int
    rank: int
    """The first of the engine that sampled it, or `UNKNOWN_RANK`."""


class Agreement:
    """Every rank makes the same calls. It reads the extras ``sampled`` and ``age``, and any ``old`` and ``rank``."""

    def __init__(self, trainer: Trainer, tolerance: Tolerance, *, dropout: bool) -> None:
        self._trainer = trainer
        self._tolerance = tolerance
        self._dropout = dropout
        self._witnesses: dict[int, list[Sample]] = {}
        """For recent steps, a few samples with the trainer's own log-probs from before that step's updates."""
        self._agreed: int | None = None
        """The last step of this attempt that passed."""

    def update(self, step: int, groups: Groups, loss: Loss, *, oldest: int = 0) -> dict[str, float]:
        """`Trainer.step`, with the check between its backward pass and its update.

        ``oldest`` is the greatest age that is to be checked in later steps.
        """
        if self._tolerance.allowed is None:
            return self._trainer.step(groups, loss)
        seen: list[tuple[Batch, Tensor]] = []

        def watch(batch: Batch) -> None:
            ours = batch["old"] if "old" in batch else batch.logprobs.detach()
            seen.append(
                (Batch(ours, batch.entropy.detach(), batch.lengths, batch._samples), (ours - batch["sampled"]).abs())
            )

        check = partial(self._check, step, seen, oldest)
        if self._dropout:  # which the sampler does not have, so the training pass cannot serve
            self._trainer.evaluate(groups, Loss(lambda batch: (batch.logprobs, {}), loss.per), watch=watch)
            check()
            return self._trainer.step(groups, loss)
        return self._trainer.step(groups, loss, watch=watch, before_update=check)

    def _check(self, step: int, seen: Sequence[tuple[Batch, Tensor]], oldest: int) -> None:
        ours = [gap for batch, gaps in seen for gap in _gaps(batch, gaps)]
        by_age: dict[int, list[Gap]] = defaultdict(list)
        for theirs in world.gather(ours):
            for gap in theirs:
                by_age[gap.age].append(gap)
        for age, gaps in sorted(by_age.items()):
            self._judge(step, age, gaps)
        self._agreed = step
        if oldest and step not in self._witnesses:
            self._witnesses = {past: some for past, some in self._witnesses.items() if past > step - oldest}
            self._witnesses[step] = _as_sampled(seen[0][0]) if seen else []

    def _judge(self, step: int, age: int, gaps: Sequence[Gap]) -> None:
        allowed = self._tolerance.allowed
        assert allowed is not None
        if age and not explained(gaps, allowed):
            drift = self._drift(step - age)
            if drift is None:
                return
            allowed += _DRIFT_FACTOR * drift
        if not explained(gaps, allowed):
            raise JobError(self._account(step, age, gaps, allowed))
        if not age:
            self._tolerance.note(_mean(gaps))

    def _drift(self, since: int) -> float | None:
        """How far the trainer's own log-probs have moved since the start of that step. None where that is not known."""
        if since not in self._witnesses:
            return None
        distance = Loss(lambda batch: (batch.logprobs, {"gap": (batch.logprobs - batch["sampled"]).abs()}))
        return self._trainer.evaluate([self._witnesses[since]], distance).get("gap")

    def _account(self, step: int, age: int, gaps: Sequence[Gap], allowed: float) -> str:
        far = [gap for gap in gaps if not explained([gap], allowed)] or gaps
        ranks = sorted({gap.rank for gap in far})
        whose = ""
        if UNKNOWN_RANK not in ranks and len(ranks) < len({gap.rank for gap in gaps}):
            whose = f", all sampled on rank {', '.join(map(str, ranks[:8]))}{' and more' if len(ranks) > 8 else ''}"
        found = (
            f"sampler and trainer disagree in step {step}: the log-probs of {len(far)} of {len(gaps)} samples{whose} "
            f"differ by {_mean(far):.3g} a token"
        )
        staleness = f" and {age} step(s) of staleness" if age else ""
        if self._tolerance.is_given:
            return (
                f"{found}, where the limit from {_LIMIT_KEY}{staleness} is {allowed:.3g}. "
                "The step was not taken. Raise that key, or set it to auto, with `tp job resume RUN -s KEY=VALUE`"
            )
        return (
            f"{found}, where rounding{staleness} can explain {allowed:.3g}. {self._likely_cause()}. "
            "The step was not taken. Run `tp doctor --profile PROFILE`, then `tp job resume RUN`; to accept such a "
            f"gap, raise {_LIMIT_KEY}"
        )

    def _likely_cause(self) -> str:
        if self._agreed is not None:
            return f"They agreed in step {self._agreed}, so a weight update since then or a device has gone wrong"
        if self._trainer.updates:
            return "The run has just resumed, so the checkpoint's weights have not reached vLLM as the trainer has them"
        return "Nothing has been trained yet, so vLLM computes another model than the trainer does"


def explained(gaps: Sequence[Gap], allowed: float) -> bool:
    """One broken engine among many would vanish in the mean, so each sample counts too. NaN is never explained."""
    tokens = sum(gap.tokens for gap in gaps)
    on_average = sum(gap.total for gap in gaps) <= allowed * (tokens + _SLACK_TOKENS)
    return on_average and all(
        gap.total <= _ONE_SAMPLE_FACTOR * allowed * gap.tokens + _ONE_SAMPLE_SLACK for gap in gaps
    )


def _mean(gaps: Sequence[Gap]) -> float:
    return sum(gap.total for gap in gaps) / sum(gap.tokens for gap in gaps)


def _gaps(batch: Batch, gaps: Tensor) -> Iterator[Gap]:
    """``gaps`` has one for each of the batch's tokens."""
    ends = np.cumsum([sample.targets for sample in batch._samples])[:-1]
    for sample, own in zip(batch._samples, np.split(gaps.double().cpu().numpy(), ends), strict=True):
        ages = np.broadcast_to(np.asarray(sample.extras["age"]), own.shape)
        rank = int(np.asarray(sample.extras.get("rank", UNKNOWN_RANK)))
        for age in np.unique(ages):
            of_age = own[ages == age]
            yield Gap(float(of_age.sum()), len(of_age), int(age), rank)


def _as_sampled(batch: Batch) -> list[Sample]:
    """The batch's samples, with its log-probs in place of the sampler's. Learning also changes routes, so they go."""
    parts = batch.logprobs.split([sample.targets for sample in batch._samples])
    return [
        replace(sample, extras={"sampled": part.tolist()}, candidates=None, routes=None)
        for sample, part in zip(batch._samples, parts, strict=True)
    ]

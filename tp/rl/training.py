"""What an RL method's step can ask for: any model's view of its trajectories, and updates."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tp.device import world
from tp.errors import InputError
from tp.extend.family import Head
from tp.loop.training import Training
from tp.rl.bounds import log_weights_out_of_bounds
from tp.rl.config import RLConfig
from tp.rl.loss import Losses, LossFunction, policy_loss, with_computed, with_old
from tp.rl.loss_config import PolicyLossConfig
from tp.rl.trajectory import Trajectory, by_group
from tp.rl.updates import Updates, skipping_zero_advantages, trained_samples
from tp.runs.job import Job
from tp.trainer.batch import Batch, Loss

_C = TypeVar("_C", bound=RLConfig)
_T = TypeVar("_T")
Floats = NDArray[np.float32]


class RLTraining(Generic[_C]):
    """Every rank makes the same calls in the same order, each with its own trajectories, even where it has none."""

    def __init__(self, job: Job[_C], training: Training, function: LossFunction | None, episodes: int) -> None:
        self.config = job.config
        self.step = training.step
        """The step that is being taken, from 1, or the one that is being validated."""
        self.state = training.state
        """The method's own, as JSON values, the same on all ranks. Checkpoints keep it."""
        self._training = training
        self._function = function
        self._updates = Updates(job.config, training, episodes)
        self._policy_losses: set[str] = set()

    def logprobs(self, trajectories: Sequence[Trajectory], model: str = "policy") -> list[Floats]:
        """Each trajectory's, under the ``policy``, its ``reference``, or a model of `RLConfig.models`."""
        return self._outputs(trajectories, model, "vocabulary")

    def values(self, trajectories: Sequence[Trajectory], model: str) -> list[Floats]:
        """A scalar head's output for all that comes before each token."""
        return self._outputs(trajectories, model, "scalar")

    def top_k(self, trajectories: Sequence[Trajectory], k: int, model: str) -> list[tuple[NDArray[np.int32], Floats]]:
        """The model's likeliest ids at each token's place, and their log-probs. Both are [tokens, k]."""
        halves = (np.split(rows, 2, axis=1) for rows in self._outputs(trajectories, model, "vocabulary", k))
        return [(ids.astype(np.int32), logprobs) for ids, logprobs in halves]

    def update_policy(
        self,
        trajectories: Sequence[Trajectory],
        *,
        epochs: int = 1,
        advantage: Callable[[Batch], Tensor] | None = None,
        loss_fn: PolicyLossConfig | None = None,
    ) -> dict[str, float]:
        """Trains by the config's ``loss_fn``, or by the given one, on the extra ``advantage``.

        ``advantage`` computes that from each micro-batch instead, which saves a pass where it needs the old log-probs.
        """
        self._policy_losses.add("loss_fn")
        settings = loss_fn or self.config.loss_fn
        corrected = self.config._is_corrected(settings, self._training.bfloat16)
        settings = settings.model_copy(update={"use_importance_sampling_correction": corrected})
        if advantage is None and any(one.trained and "advantage" not in one.extras for one in trajectories):
            raise InputError("a trajectory has no advantage; set its extras['advantage'] before update_policy")
        samples = trained_samples(trajectories)
        if advantage is None and settings.needs_advantage:
            samples = skipping_zero_advantages(samples)
        if settings.needs_reference:
            samples = self._updates.with_logprobs(samples, "reference", "reference")

        def loss(batch: Batch) -> Losses:
            if advantage:
                batch = with_computed(batch, "advantage", advantage(with_old(batch)))
            return policy_loss(settings, batch, self._function)

        metrics = self._updates.of_policy(samples, Loss(loss, "token" if settings.per_token else "sample"), epochs)
        if world.rank() == 0:
            log_weights_out_of_bounds(self.step, settings, metrics.get("is_oob_ratio", 0))
        return metrics

    def update(
        self, trajectories: Sequence[Trajectory], loss: Loss, *, model: str = "policy", epochs: int = 1
    ) -> dict[str, float]:
        """Trains any model by a loss of the method's own."""
        if model == "policy":
            self._policy_losses.add("own")
            return self._updates.of_policy(trained_samples(trajectories), loss, epochs)
        return self._updates.of_other(trained_samples(trajectories), loss, epochs, model)

    def evaluate(self, trajectories: Sequence[Trajectory], loss: Loss, *, model: str = "policy") -> dict[str, float]:
        """``loss`` and the loss's own metrics, with no update."""
        samples = [[sample for one in group for sample in one.samples] for group in by_group(trajectories)]
        return self._training.trainer.evaluate(samples, loss, model=model)

    def gather(self, items: Sequence[_T]) -> list[_T]:
        """All ranks' items, on every rank."""
        return [item for theirs in world.gather(list(items)) for item in theirs]

    def moments(self, values: Sequence[Any]) -> tuple[float, float]:
        """The mean and the sample variance of all ranks' numbers. Each value is a number, or an array of them."""
        arrays = [np.asarray(one, np.float64) for one in values if np.size(one)]
        parts = self.gather([(one.size, one.mean(), one.var()) for one in arrays])
        count = sum(size for size, _, _ in parts)
        # fsum is exact, so the result is the same however the values are spread over the ranks.
        mean = math.fsum(size * own for size, own, _ in parts) / max(1, count)
        squares = math.fsum(size * (variance + (own - mean) ** 2) for size, own, variance in parts)
        return mean, squares / max(1, count - 1)

    def whiten(self, values: Sequence[Any]) -> list[Any]:
        """The values less their `moments`' mean, over their deviation."""
        mean, variance = self.moments(values)
        deviation = math.sqrt(variance)
        if abs(mean) < 1e-9 * deviation:  # only rounding, and a value of exactly 0 need not be computed
            mean = 0.0
        return [(np.asarray(one, np.float64) - mean) / (deviation + 1e-8) for one in values]

    def _unread_keys(self) -> list[str]:
        """Those of ``loss_fn``, where the step has trained the policy by another loss alone."""
        return self.config.loss_fn._changed_keys() if self._policy_losses == {"own"} else []

    def _outputs(self, trajectories: Sequence[Trajectory], role: str, head: Head, top_k: int = 0) -> list[Floats]:
        if role == "reference" and not self.config.requirements().reference:
            raise InputError("the method reads the reference, and none is loaded; set loss_fn.load_reference to true")
        groups = by_group(trajectories)
        samples = [[sample for one in group for sample in one._bare_samples()] for group in groups]
        found = (rows for group in self._training.trainer.outputs(samples, role, head, top_k) for rows in group)
        joined = {one: np.concatenate([next(found) for _ in one._traces]) for group in groups for one in group}
        return [joined[one] for one in trajectories]

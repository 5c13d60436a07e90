"""The loop of every RL method: it samples and scores each rollout, and hands it to the method's step."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from tp.errors import InputError
from tp.loop.group_stream import GroupStream, Prompt
from tp.loop.training import Training
from tp.rewards.tracebacks import log_traceback
from tp.rl import loss_config
from tp.rl.code import read_function
from tp.rl.config import RLConfig
from tp.rl.groups import as_groups
from tp.rl.kept_samples import KeptSamples
from tp.rl.loss import LossFunction, apart, checked
from tp.rl.prompt_choice import PromptChoice
from tp.rl.report import episode_metrics, report, token_metrics
from tp.rl.reward_models import RewardModels
from tp.rl.rollouts import Rollouts, ScoredGroup, worth_training
from tp.rl.state import saved_copy
from tp.rl.training import RLTraining
from tp.rl.trajectory import Group
from tp.rollout.tasks import Tasks
from tp.runs.job import Job
from tp.runs.log import say

_C = TypeVar("_C", bound=RLConfig)
Step = Callable[[RLTraining[_C], list[Group]], Mapping[str, float]]


def run_rl(job: Job[_C], step: Step[_C], validate: Step[_C] | None = None) -> None:
    """Calls ``step`` with this rank's share of each rollout, and logs what it returns under ``train/``.

    ``validate`` gets a response to each validation prompt, and what it returns is logged under ``val/``.
    """
    config, loop = job.config, job.config._loop()
    function = _loss_function(job)
    choice = PromptChoice(loop.curriculum, job.context, loop.seed) if loop.curriculum else None
    with Tasks(config._tasks(), config.scoring, job.context, partial(log_traceback, job)) as tasks:
        training = Training(job)
        rollouts = Rollouts(job, training.sampler, tasks, RewardModels(job, training.trainer))

        def summarise(groups: list[ScoredGroup], split: str) -> dict[str, float]:
            tasks.check([(group.prompt.example, group.episodes) for group in groups])
            return report(job, training.step, groups, split)

        def keep(groups: list[ScoredGroup], split: str) -> KeptSamples:
            return KeptSamples(job, training.tokenizer, training.step, groups, split)

        def call(method: Step[_C], groups: list[Group], episodes: int) -> dict[str, float]:
            given = RLTraining(job, training, function, episodes)
            metrics = method(given, groups)
            for key in given._unread_keys() if training.step == 1 and job.rank == 0 else ():
                say(f"warning: loss_fn.{key} does nothing, since this method trains by a loss of its own")
            if not isinstance(metrics, Mapping):
                raise InputError(f"the method's step or validation returned {metrics!r:.40}; return a dict of metrics")
            saved_copy(training.state, "training.state")
            return dict(metrics)

        def take_step(stream: GroupStream[ScoredGroup]) -> dict[str, float]:
            batch = stream.next()
            sampled = sorted(batch.groups + batch.rejected, key=lambda group: group.prompt.number)
            groups = sampled = rollouts.with_reward_models(sampled)
            if loop.use_dynamic_sampling:
                groups = worth_training(training.step, sampled, stream.size, config._loop_key())
            metrics = summarise(sampled, "train") | token_metrics(training.step, sampled, groups, batch.discarded)
            weights: dict[int, float] = {}
            if choice:
                weights = choice.observe([(group.prompt, _results(config, group)) for group in sampled])
                metrics |= choice.metrics()
            trained, episodes = as_groups(job, groups, training.step, weights)
            kept = keep(sampled, "train")
            try:
                own = call(step, trained, episodes)
                kept.add_advantages(trained)
            finally:  # the samples of a step that fails are the ones to read
                kept.write()
            return metrics | apart(own, metrics)

        def take_validation(prompts: list[Prompt]) -> dict[str, float]:
            groups = rollouts.with_reward_models(rollouts.validate(prompts, training.step))
            metrics = summarise(groups, "validation")
            keep(groups, "validation").write()
            own = call(validate, *as_groups(job, groups, training.step, {})) if validate else {}
            return metrics | apart(own, metrics)

        training.run_on_groups(
            rollouts.plan(), rollouts.entries, rollouts.scoring(), take_step, take_validation, choice
        )


def _loss_function(job: Job[Any]) -> LossFunction | None:
    settings = job.config.loss_fn
    if settings.function is None:
        return None
    function = read_function(settings.function, loss_config.FOLDER, job.context).load(settings.options)
    return partial(checked, settings.function, function)


def _results(config: RLConfig, group: ScoredGroup) -> list[dict[str, float]]:
    return [episode_metrics(config, group, i, "train") for i in group.rewards]

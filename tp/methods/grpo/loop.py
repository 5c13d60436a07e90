"""GRPO: sample a group of episodes for each prompt, and move towards those that beat their group."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from tp.device import world
from tp.loop.agreement import UNKNOWN_RANK
from tp.loop.group_stream import GroupStream, Prompt
from tp.loop.training import Training
from tp.methods.grpo.bounds import log_weights_out_of_bounds
from tp.methods.grpo.config import GRPOConfig
from tp.methods.grpo.loss import advantages, policy_loss
from tp.methods.grpo.report import report, token_metrics
from tp.methods.grpo.rollouts import Group, Rollouts, places, worth_training
from tp.rewards.scorer import Scorer
from tp.rewards.tracebacks import log_traceback
from tp.rollout.runner import EpisodeRunner
from tp.runs.job import Job
from tp.trainer.batch import Loss, Sample, with_extra

Estimator = Callable[[list[float]], Sequence[float]]


def run(job: Job[GRPOConfig]) -> None:
    run_grpo(job, lambda rewards: advantages(rewards, job.config.grpo))


def run_grpo(job: Job[GRPOConfig], estimator: Estimator) -> None:
    """``estimator`` turns the rewards of one group into an advantage for each."""
    config = job.config
    scorer = Scorer(config.rewards, config.scoring, job.context, partial(log_traceback, job))
    with scorer, EpisodeRunner(config.environment, job.context) as runner:
        training = Training(job)
        rollouts = Rollouts(job, training.sampler, scorer, runner)

        def summarise(groups: list[Group], split: str) -> dict[str, float]:
            runner.check([episode for group in groups for episode in group.episodes])
            return report(job, training.tokenizer, training.step, groups, split)

        def step(stream: GroupStream[Group]) -> dict[str, float]:
            batch = stream.next()
            sampled = sorted(batch.groups + batch.rejected, key=lambda group: group.prompt.number)
            is_dynamic = config.grpo.use_dynamic_sampling
            groups = worth_training(training.step, sampled, stream.size) if is_dynamic else sampled
            metrics = summarise(sampled, "train") | token_metrics(training.step, sampled, groups, batch.discarded)
            metrics |= learn(config, training, groups, estimator)
            if job.rank == 0:
                log_weights_out_of_bounds(training.step, config.loss_fn, metrics.get("is_oob_ratio", 0))
            return metrics

        def validate(prompts: list[Prompt]) -> dict[str, float]:
            return summarise(rollouts.validate(prompts, training.step), "validation")

        training.run_on_groups(rollouts.plan(), rollouts.entries, rollouts.scoring(), step, validate)


def learn(config: GRPOConfig, training: Training, groups: list[Group], estimator: Estimator) -> dict[str, float]:
    """One update, or one for each train batch of the rollout."""
    trainer, size = training.trainer, config.grpo.num_generations_per_prompt
    numbers, count = places(groups)
    batch = config.policy.train_global_batch_size or size * count
    version = training.step - 1
    samples = [_samples(config, group, n * size, version, estimator) for n, group in zip(numbers, groups, strict=True)]
    _compute_one_of_each_engine(samples)
    if config.loss_fn.reference_policy_kl_penalty:
        samples = with_extra(samples, "reference", trainer.logprobs(samples, reference=True))

    def part(start: int) -> list[list[Sample]]:
        return [[one for one in group if one.extras["episode"] in range(start, start + batch)] for group in samples]

    # The first update is on-policy. Only the later ones need the log-probs from before it.
    first, *later = map(part, range(0, size * count, batch))
    later = [with_extra(update, "old", trainer.logprobs(update)) for update in later]
    settings = config.loss(bfloat16=training.bfloat16)
    loss = Loss(partial(policy_loss, settings), "token" if settings.token_level_loss else "sample")
    oldest = config.grpo.max_age
    results = [training.agreement.update(training.step, update, loss, oldest=oldest) for update in (first, *later)]
    names = dict.fromkeys(name for result in results for name in result)
    return {name: fmean(result[name] for result in results if name in result) for name in names}


def _compute_one_of_each_engine(groups: list[list[Sample]]) -> None:
    """An engine that writes garbage earns equal rewards, so all its samples would be skipped and never checked."""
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


def _samples(config: GRPOConfig, group: Group, first: int, version: int, estimator: Estimator) -> list[Sample]:
    """Every sequence of an episode has its advantage. ``first`` numbers the group's first episode in the rollout."""
    samples = []
    estimates = map(float, estimator([*group.rewards.values()]) if group.rewards else ())
    for i, advantage in zip(group.rewards, estimates, strict=True):
        episode = group.episodes[i]
        counted = not (config.grpo.overlong_filtering and episode.truncated)
        skip = advantage == 0 and not config.loss_fn.reference_policy_kl_penalty
        for trace in episode.traces[0]:
            trained = trace.sampled if counted else [False] * len(trace.ids)
            extras: dict[str, Any] = {"advantage": advantage, "episode": first + i, "sampled": trace.logprobs}
            extras["age"] = version - np.asarray(trace.versions)
            extras["rank"] = UNKNOWN_RANK if trace.rank is None else trace.rank
            samples.append(Sample(trace.ids, trained, extras, skip))
    return samples

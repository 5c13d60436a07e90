"""GRPO: sample a group of episodes for each prompt, and move towards those that beat their group."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from statistics import fmean

from tp.loop.training import Training
from tp.methods.grpo.bounds import log_weights_out_of_bounds
from tp.methods.grpo.config import GRPOConfig
from tp.methods.grpo.loss import advantages, policy_loss
from tp.methods.grpo.rollouts import Group, Prompt, Rollouts, places
from tp.rewards.scorer import Scorer
from tp.rewards.tracebacks import log_traceback
from tp.rollout.runner import EnvironmentRunner
from tp.runs.job import Job
from tp.trainer.batch import Loss, Sample, with_extra

Estimator = Callable[[list[float]], Sequence[float]]


def run(job: Job[GRPOConfig]) -> None:
    run_grpo(job, lambda rewards: advantages(rewards, job.config.grpo))


def run_grpo(job: Job[GRPOConfig], estimator: Estimator) -> None:
    """``estimator`` turns the rewards of one group into an advantage for each."""
    config = job.config
    environment = EnvironmentRunner(config.environment, job.context) if config.environment else nullcontext()
    scorer = Scorer(config.rewards, config.scoring, job.context, partial(log_traceback, job))
    with scorer, environment as runner:
        training = Training(job)
        rollouts = Rollouts(job, training, scorer, runner)
        ahead = config.grpo.async_grpo.ahead

        def step(prompts: list[Prompt]) -> dict[str, float]:
            groups, age = rollouts.of_step(prompts)
            sampled = groups
            if config.grpo.use_dynamic_sampling:
                groups, sampled = rollouts.fill(groups)
            metrics = rollouts.report(sampled, "train") | ({"trajectory_age": age} if ahead else {})
            metrics |= learn(config, training, groups, age, estimator)
            if job.rank == 0:
                log_weights_out_of_bounds(training.step, config.loss_fn, metrics.get("is_oob_ratio", 0))
            return metrics

        def validate(prompts: list[Prompt]) -> dict[str, float]:
            return rollouts.report(rollouts.sample(prompts, validation=True), "validation")

        training.run(config.grpo.num_prompts_per_step, training.sampler.prompt, step, validate, ahead=ahead)


def learn(
    config: GRPOConfig, training: Training, groups: list[Group], age: int, estimator: Estimator
) -> dict[str, float]:
    """One update, or one for each train batch of the rollout. The groups were sampled ``age`` steps ago."""
    trainer, size = training.trainer, config.grpo.num_generations_per_prompt
    numbers, count = places(groups)
    batch = config.policy.train_global_batch_size or size * count
    samples = [_samples(config, group, n * size, age, estimator) for n, group in zip(numbers, groups, strict=True)]
    _compute_at_least_one(samples)
    if config.loss_fn.reference_policy_kl_penalty:
        samples = with_extra(samples, "reference", trainer.logprobs(samples, reference=True))

    def part(start: int) -> list[list[Sample]]:
        return [[one for one in group if one.extras["episode"] in range(start, start + batch)] for group in samples]

    # The first update is on-policy. Only the later ones need the log-probs from before it.
    first, *later = map(part, range(0, size * count, batch))
    later = [with_extra(update, "old", trainer.logprobs(update)) for update in later]
    settings = config.loss(bfloat16=training.bfloat16)
    loss = Loss(partial(policy_loss, settings), "token" if settings.token_level_loss else "sample")
    oldest = config.grpo.async_grpo.ahead
    results = [training.agreement.update(training.step, update, loss, oldest=oldest) for update in (first, *later)]
    names = dict.fromkeys(name for result in results for name in result)
    return {name: fmean(result[name] for result in results if name in result) for name in names}


def _compute_at_least_one(groups: list[list[Sample]]) -> None:
    """An engine that writes garbage earns equal rewards, so all its samples would be skipped and never checked."""
    trained = [(group, i) for group in groups for i, sample in enumerate(group) if sample.targets]
    if trained and all(group[i].skip for group, i in trained):
        group, i = trained[0]
        group[i] = replace(group[i], skip=False)


def _samples(config: GRPOConfig, group: Group, first: int, age: int, estimator: Estimator) -> list[Sample]:
    """Every sequence of an episode has its advantage. ``first`` numbers the group's first episode in the rollout."""
    samples = []
    estimates = map(float, estimator([*group.rewards.values()]) if group.rewards else ())
    for i, advantage in zip(group.rewards, estimates, strict=True):
        episode = group.episodes[i]
        counted = not (config.grpo.overlong_filtering and episode.truncated)
        skip = advantage == 0 and not config.loss_fn.reference_policy_kl_penalty
        for trace in episode.traces[0]:
            trained = trace.sampled if counted else [False] * len(trace.ids)
            extras: dict[str, float | list[float]] = {"advantage": advantage, "sampled": trace.logprobs}
            samples.append(Sample(trace.ids, trained, extras | {"episode": first + i, "age": age}, skip))
    return samples

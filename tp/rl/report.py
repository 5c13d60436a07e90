"""What is logged of a rollout."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tp.device import world
from tp.loop.failures import log_failures
from tp.rewards.pass_rates import pass_at, rate_name, sizes_of_k
from tp.rewards.scorer import reward_failures
from tp.rl.config import RLConfig
from tp.rl.rollouts import ScoredGroup
from tp.runs.job import Job
from tp.runs.log import say

_PROMPTS = "prompts"


def report(job: Job[RLConfig], step: int, groups: Sequence[ScoredGroup], split: str) -> dict[str, float]:
    """The means over all ranks: of all groups, and of each task's."""
    values: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        task = group.prompt.example._task
        each = [episode_metrics(job.config, group, i, split) for i in range(len(group.episodes))]
        for name, value in (item for numbers in (*each, _group_metrics(group, split)) for item in numbers.items()):
            values[name].append(value)
            if task:
                values[f"{task}/{name}"].append(value)
    _log_failures(step, groups, split)
    sums = world.totals({name: (sum(some), len(some)) for name, some in values.items()})
    metrics = {name: total if _is_count(name) else total / count for name, (total, count) in sums.items()}
    metrics.pop(_PROMPTS, None)
    if split == "validation" and job.rank == 0:
        _log_unreached_marks(job.config, step, groups, metrics)
    return metrics


def _is_count(name: str) -> bool:
    return name.rpartition("/")[2] == _PROMPTS and not {"env", "reward"} & set(name.split("/"))


def _log_unreached_marks(config: RLConfig, step: int, groups: Sequence[ScoredGroup], metrics: dict[str, float]) -> None:
    """A reward of the user's that never reaches 1 would leave every checkpoint equal."""
    is_guessed = any(group.task.guesses_correctness for group in groups)
    if is_guessed and config._loop().val_accuracy == "correct" and metrics.get("accuracy") == 0 < metrics["reward"]:
        fix = "if less than 1 is correct, set the reward's pass_mark; or rank checkpoints by val/reward"
        say(f"warning: at step {step} no response counts as correct, though some earned a reward; {fix}")


def token_metrics(
    step: int, sampled: Sequence[ScoredGroup], trained: Sequence[ScoredGroup], unused: int
) -> dict[str, float]:
    """The age of the trained tokens, and how many were sampled for nothing. Only the first rank learns it.

    ``unused`` are the tokens from a checkpoint that were of no use.
    """
    episodes = [group.episodes[i] for group in trained for i in group.rewards]
    ages = [step - 1 - np.asarray(trace.versions) for episode in episodes for trace in episode.traces[0]]
    kept = sum(map(len, ages))
    discarded = unused + sum(episode.tokens for group in sampled for episode in group.episodes) - kept
    sums = {"response_tokens": kept, "discarded_tokens": discarded, "token_age": sum(int(age.sum()) for age in ages)}
    greatest = {
        "trajectory_age": max((int(age.max()) for age in ages), default=0),
        "longest_response": max((episode.tokens for episode in episodes), default=0),
    }
    everyones = world.to_first(sums | greatest | {"unused": unused})
    if not everyones:
        return {}
    all_unused = sum(theirs["unused"] for theirs in everyones)
    if all_unused:
        why = "the sampling settings, the batch size, the bound on age or an environment's answers have changed"
        say(f"step {step}: {all_unused:,} saved tokens were sampled anew, as {why}")
    metrics: dict[str, float] = {name: sum(theirs[name] for theirs in everyones) for name in sums}
    metrics["token_age"] /= max(1, metrics["response_tokens"])
    return metrics | {name: max(theirs[name] for theirs in everyones) for name in greatest}


def _log_failures(step: int, groups: Sequence[ScoredGroup], split: str) -> None:
    played = [(episode, score) for group in groups for episode, score in zip(group.episodes, group.scores, strict=True)]
    ended = [score for episode, score in played if episode.end != "error"]
    episodes = [episode.reason if episode.end == "error" else None for episode, _ in played]
    log_failures(step, split, {"episodes failed, and are left out": episodes} | reward_failures(ended))


def episode_metrics(config: RLConfig, group: ScoredGroup, i: int, split: str) -> dict[str, float]:
    episode = group.episodes[i]
    score = group.scores[i]
    numbers = episode.numbers() if group.task.environment else {}
    if episode.end != "error":
        numbers |= {"response_length": episode.tokens, "truncated": episode.truncated}
        numbers |= {"reward_errors": score.error is not None}
    if i not in group.rewards or not group.task.is_scored:
        return numbers
    numbers |= {"reward": group.rewards[i]}
    numbers |= {f"reward/{name}": part for name, part in score.parts.items()}
    if config._loop().val_accuracy == "reward":
        numbers |= {"accuracy": score.total} if split == "validation" else {}
    elif (correct := group.task.is_correct(episode, score)) is not None:
        numbers["accuracy"] = correct
    return numbers


def _group_metrics(group: ScoredGroup, split: str) -> dict[str, float]:
    numbers: dict[str, float] = {_PROMPTS: 1}
    if len(group.episodes) == 1 or not group.task.is_scored:
        return numbers
    if split == "train":
        return numbers | {"all_equal_groups": group.all_equal}
    verdicts = [group.task.is_correct(group.episodes[i], group.scores[i]) for i in group.rewards]
    if verdicts and None not in verdicts:
        for k in sizes_of_k(len(group.episodes))[1:]:
            numbers[rate_name(k)] = pass_at(min(k, len(verdicts)), verdicts.count(True), len(verdicts))
    return numbers

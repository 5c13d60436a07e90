"""What is logged of a rollout."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tp.data.tokens import ChatTokenizer
from tp.device import world
from tp.loop.failures import log_failures
from tp.rewards.scorer import reward_failures
from tp.rl.config import RLConfig
from tp.rl.rollouts import ScoredGroup
from tp.runs.job import Job
from tp.runs.log import say


def report(
    job: Job[RLConfig], tokenizer: ChatTokenizer, step: int, groups: Sequence[ScoredGroup], split: str
) -> dict[str, float]:
    """Keeps the first few episodes, and returns the means over all ranks."""
    values: dict[str, list[float]] = defaultdict(list)
    shown: list[tuple[int, dict[str, object]]] = []
    most = job.config._loop().samples_to_log
    for group in groups:
        for i in range(len(group.episodes)):
            for name, value in episode_metrics(job.config, group, i, split).items():
                values[name].append(value)
            if len(shown) < most:
                shown.append((group.prompt.number, {"split": split, **_texts(job.config, group, i, tokenizer)}))
        if split == "train" and len(group.episodes) > 1 and _is_scored(job.config):
            values["all_equal_groups"].append(group.all_equal)
    everyones = sorted((entry for theirs in world.to_first(shown) for entry in theirs), key=lambda entry: entry[0])
    job.log_samples(step, [sample for _, sample in everyones[:most]])
    _log_failures(step, groups, split)
    return world.means(values)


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


def _is_scored(config: RLConfig) -> bool:
    return bool(config.rewards or config.environment)


def episode_metrics(config: RLConfig, group: ScoredGroup, i: int, split: str) -> dict[str, float]:
    episode = group.episodes[i]
    score = group.scores[i]
    numbers = episode.numbers() if config.environment else {}
    if episode.end != "error":
        numbers |= {"response_length": episode.tokens, "truncated": episode.truncated}
        numbers |= {"reward_errors": score.error is not None}
    if i in group.rewards and _is_scored(config):
        numbers |= {"reward": group.rewards[i]}
        numbers |= {f"reward/{name}": part for name, part in score.parts.items()}
        numbers |= {"accuracy": score.total} if split == "validation" else {}
    return numbers


def _texts(config: RLConfig, group: ScoredGroup, i: int, tokenizer: ChatTokenizer) -> dict[str, object]:
    episode = group.episodes[i]
    texts = episode.transcript()
    if not config.environment:
        texts = {"prompt": tokenizer.decode(group.prompt.tokens), "completion": episode.turns[0].text}
    reward = group.rewards.get(i) if _is_scored(config) else None
    marks = {"answer": group.prompt.example.answer, "reward": reward, "error": group.scores[i].error}
    return texts | marks

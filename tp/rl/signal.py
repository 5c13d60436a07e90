"""Settings under which the samples of a group all earn the same, so that they teach nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tp.config.schema import Finding

if TYPE_CHECKING:
    from tp.rl.config import RLConfig


def _sampling(config: RLConfig) -> Iterator[Finding]:
    generation = config.policy.generation
    greedy = {
        "temperature": generation.temperature <= 0.1,
        "top_p": generation.top_p <= 0.1,
        "top_k": generation.top_k == 1,
    }
    for key in [key for key, is_greedy in greedy.items() if is_greedy and config.needs_rewards]:
        message = "makes the samples of a group alike, so none is better than another; raise it"
        yield Finding(f"policy.generation.{key}", message, warning=True)
    if generation.temperature >= 2:
        yield Finding("policy.generation.temperature", "makes the samples mostly noise; 0.7 to 1.2 is usual", True)


def _stops(config: RLConfig) -> Iterator[Finding]:
    for stop in config.policy.generation.stop_strings or ():
        if stop.strip() in ("<think>", "</think>", "<answer>", "####") or stop.rstrip("{").endswith("boxed"):
            message = f"{stop!r} ends a response before its answer; stop at what follows the answer"
            yield Finding("policy.generation.stop_strings", message, warning=True)


def _weights(config: RLConfig) -> Iterator[Finding]:
    for task in config._tasks().values() if config.needs_rewards else ():
        if task.rewards and not task.environment and not any(reward.weight for reward in task.rewards):
            message = "every weight is 0, so no sample is better than another; raise one"
            yield Finding(f"{task.key}rewards", message, warning=True)


def _overlong(config: RLConfig) -> Iterator[Finding]:
    shaping, policy = config._loop().reward_shaping, config.policy
    if not shaping.enabled:
        return
    key = f"{config._loop_key()}.reward_shaping"
    longest = min(
        policy.generation.max_new_tokens or policy.max_total_sequence_length, policy.max_total_sequence_length
    )
    free = (shaping.max_response_length or longest) - shaping.overlong_buffer_length
    if free < 0:
        message = f"is above the limit of {shaping.max_response_length or longest}, so every response is penalised"
        yield Finding(f"{key}.overlong_buffer_length", f"{message}; lower it", warning=True)
    elif free >= longest:
        message = f"starts the penalty at {free} tokens, and no response has over {longest}; set it to null"
        yield Finding(f"{key}.max_response_length", message, warning=True)


def _lengths(config: RLConfig) -> Iterator[Finding]:
    longest = config.policy.generation.max_new_tokens or config.policy.max_total_sequence_length
    for number, reward in enumerate(config.rewards):
        in_tokens = reward.name == "length" and reward.options.get("unit", "tokens") == "tokens"
        if in_tokens and isinstance(target := reward.options.get("target"), int) and target > longest:
            message = f"no response has over {longest} tokens, so only truncation would count; lower it"
            yield Finding(f"rewards.{number}.options.target", message, warning=True)


def _task_limits(config: RLConfig) -> Iterator[Finding]:
    total = config.policy.max_total_sequence_length
    for task in config._tasks().values():
        if (task.max_new_tokens or 0) > total:
            message = f"is never reached, since policy.max_total_sequence_length ({total}) cuts first; raise that"
            yield Finding(f"{task.key}max_new_tokens", message, warning=True)


SIGNAL_CHECKS = (_sampling, _stops, _weights, _overlong, _lengths, _task_limits)

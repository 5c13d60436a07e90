"""The rows' lengths against the limits."""

from collections.abc import Iterator
from statistics import median_low

from tp.config.schema import Finding
from tp.inspection.tokens import TokenReport
from tp.loop.config import SampledPolicyConfig
from tp.trainer.config import PolicyConfig

_KEY = "policy.max_total_sequence_length"
_MOST_DROPPED = 0.05
_LEAST_ROOM = 8
_LEAST_ROOM_TO_THINK = 512


def dropped_share(lengths: list[int], policy: PolicyConfig) -> float:
    """A prompt must leave room for one token of the response."""
    limit = policy.max_total_sequence_length - isinstance(policy, SampledPolicyConfig)
    return sum(length > limit for length in lengths) / max(1, len(lengths))


def length_findings(report: TokenReport, policy: PolicyConfig, has_environment: bool) -> Iterator[Finding]:
    noun = "prompts" if isinstance(policy, SampledPolicyConfig) else "rows"
    limit = policy.max_total_sequence_length
    for part, lengths in (("training", report.train), ("validation", report.validation)):
        share = dropped_share(lengths, policy)
        tried = f"{len(lengths)} {part} {noun} that were tried"
        if share == 1:
            yield Finding(_KEY, f"all {tried} are too long for {limit} tokens, from {min(lengths)} on; raise it")
            return
        if share > _MOST_DROPPED:
            message = f"{share:.0%} of the {tried} are over {limit} tokens, and would be dropped"
            yield Finding(_KEY, f"{message}; the longest has {max(lengths)}", warning=True)
    if isinstance(policy, SampledPolicyConfig) and report.train and not has_environment:
        yield from _room_findings(report, policy)


def _room_findings(report: TokenReport, policy: SampledPolicyConfig) -> Iterator[Finding]:
    limit, asked = policy.max_total_sequence_length, policy.generation.max_new_tokens
    if asked and asked > limit:  # validation has warned of that
        asked = None
    left = limit - median_low([length for length in report.train if length < limit])
    room = min(left, asked or left)
    key = _KEY if room == left else "policy.generation.max_new_tokens"
    leaves = f"leaves a typical response {room} tokens"
    if room == left and room < (asked / 2 if asked else _LEAST_ROOM):
        yield Finding(key, f"{leaves}{f' of the {asked} of max_new_tokens' if asked else ''}; raise it", warning=True)
    elif report.thinking == "on" and room < _LEAST_ROOM_TO_THINK:
        fix = "raise it, or set enable_thinking to false under policy.tokenizer.chat_template_kwargs"
        yield Finding(key, f"{leaves}, and this model thinks first, so few will reach an answer; {fix}", warning=True)
    elif room < (needed := median_low(report.replies or [0])):
        yield Finding(key, f"{leaves}, and the data's own replies take {needed}; raise it", warning=True)

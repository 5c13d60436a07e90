"""Registers the built-in rewards."""

from tp.extend.hooks import hookimpl
from tp.extend.reward import Reward


@hookimpl
def tp_rewards() -> list[Reward]:
    return [
        Reward(
            name="math",
            summary="1 if the final answer is mathematically equal to the reference",
            function="tp.rewards.maths:math",
        ),
        Reward(
            name="exact_match",
            summary="1 if the text, or a part of it, equals the reference",
            function="tp.rewards.text:exact_match",
            options="tp.rewards.options:ExactMatchOptions",
        ),
        Reward(
            name="format",
            summary="1 if the text matches a regular expression",
            function="tp.rewards.text:format_matches",
            options="tp.rewards.options:FormatOptions",
        ),
        Reward(
            name="length",
            summary="1 up to a target length, falling to 0 at a limit",
            function="tp.rewards.text:length",
            options="tp.rewards.options:LengthOptions",
        ),
        Reward(
            name="judge",
            summary="A language model's grade from 0 to 1, through an OpenAI-compatible endpoint",
            function="tp.rewards.judge:judge",
            options="tp.rewards.options:JudgeOptions",
            timeout_seconds=120,
        ),
        Reward(
            name="code",
            summary="1 if the last code block passes the row's tests, in a sandbox",
            function="tp.rewards.code:code",
            options="tp.sandbox.config:SandboxOptions",
            timeout_seconds=600,
        ),
        Reward(
            name="reward_model",
            summary="The score of a model such as tp/rm trains, computed on the job's own devices",
            function="tp.rewards.model:refuse",
            options="tp.rewards.options:ModelOptions",
        ),
    ]

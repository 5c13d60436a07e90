"""The log's line about the samples that failed in one step."""

from collections import Counter

from tp.config.node import printable
from tp.config.secrets import masked
from tp.runs.log import say

_LONGEST_REASON = 300


def say_failures(step: int, split: str, kind: str, errors: Counter[str], tries: int) -> None:
    """``errors`` are those of all ranks, and ``kind`` is the words for them."""
    if not errors:
        return
    reason = printable(masked(" ".join(errors.most_common(1)[0][0].split())))[:_LONGEST_REASON]
    when = {"train": f"step {step}", "validation": f"the validation at step {step}"}.get(split, split)
    say(f"warning: in {when}, {errors.total()} of {tries} {kind}. The commonest error: {reason}")

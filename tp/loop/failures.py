"""Says in the job's log that some episodes or rewards have failed."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tp.config.node import printable
from tp.config.secrets import masked
from tp.device import world
from tp.runs.log import say

_LONGEST_REASON = 300


def log_failures(step: int, split: str, outcomes: Mapping[str, Sequence[str | None]]) -> None:
    """``outcomes`` has, under the words for one kind of failure, each try's error or None. Every rank calls it."""
    ours = {kind: (len(errors), Counter(filter(None, errors))) for kind, errors in outcomes.items()}
    everyones = world.exchange({0: ours}).values()
    for kind in outcomes:
        tries = sum(theirs[kind][0] for theirs in everyones)
        errors = sum((theirs[kind][1] for theirs in everyones), Counter[str]())
        if errors:
            reason = printable(masked(" ".join(errors.most_common(1)[0][0].split())))[:_LONGEST_REASON]
            when = f"step {step}" if split == "train" else f"the validation at step {step}"
            say(f"warning: in {when}, {errors.total()} of {tries} {kind}. The commonest error: {reason}")

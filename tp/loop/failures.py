"""Says in the job's log that some episodes or rewards have failed."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tp.device import world
from tp.rewards.failures import say_failures


def log_failures(step: int, split: str, outcomes: Mapping[str, Sequence[str | None]]) -> None:
    """``outcomes`` has, under the words for one kind of failure, each try's error or None. Every rank calls it."""
    ours = {kind: (len(errors), Counter(filter(None, errors))) for kind, errors in outcomes.items()}
    everyones = world.to_first(ours)
    for kind in outcomes:
        tries = sum(theirs[kind][0] for theirs in everyones)
        errors = sum((theirs[kind][1] for theirs in everyones), Counter[str]())
        say_failures(step, split, kind, errors, tries)

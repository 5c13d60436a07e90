"""The failures that tp explains in words, without a traceback."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches


class InputError(Exception):
    """Something that the user gave is wrong. The message names the place and the fix. Exit status 2."""


class JobError(Exception):
    """A job, or a check on the node, failed for a known cause. Exit status 1."""


class Interrupted(Exception):
    """A method was asked to stop, has saved what it needs to go on, and is not finished."""


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that this one is a slip of, if any."""
    return next((one for one in get_close_matches(name, list(known), 5, cutoff) if _is_near(name, one)), None)


def _is_near(first: str, second: str) -> bool:
    """Names that share a long ending look alike as wholes. So only the words that differ are compared."""
    ours, theirs = (re.split(r"[\W_]+", name.lower()) for name in (first, second))
    only_ours = "".join(word for word in ours if word not in theirs)
    only_theirs = "".join(word for word in theirs if word not in ours)
    if only_ours in only_theirs or only_theirs in only_ours:
        return True
    return SequenceMatcher(None, only_ours, only_theirs).ratio() >= 0.5


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest known one, or else all of them."""
    choices = sorted(known)
    if close := closest(name, choices):
        return f"did you mean {close}?"
    return f"choose from {', '.join(choices)}" if choices else "there are none"

"""The failures that tp explains in words, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """Something that the user gave is wrong. The message names the place and the fix. Exit status 2."""


class JobError(Exception):
    """A job, or a check on the node, failed for a known cause. Exit status 1."""


class Interrupted(Exception):
    """A method was asked to stop, has saved what it needs to go on, and is not finished."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest known one, or else all of them."""
    choices = sorted(known)
    if close := get_close_matches(name, choices, n=1):
        return f"did you mean {close[0]}?"
    return f"choose from {', '.join(choices)}" if choices else "there are none"

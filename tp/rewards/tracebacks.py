"""Puts a failing reward's first traceback into the job's log, once for all ranks."""

from textwrap import indent
from urllib.parse import quote

from tp.config.secrets import masked
from tp.runs.job import Job
from tp.runs.log import say


def log_traceback(job: Job, reward: str, text: str) -> None:
    if _is_first(job, reward):
        say(f"warning: the reward {reward} failed. Only this first traceback is shown:\n{indent(masked(text), '  | ')}")


def _is_first(job: Job, reward: str) -> bool:
    """The ranks do not meet while they score, and of those that make the same folder only one succeeds."""
    if job.attempt is None:
        return True
    try:
        (job.attempt.dir / f"traceback-shown.{quote(reward, safe='')}").mkdir()
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True

"""A job's log: tp's own lines in it, and what its end says, for when nothing better has been recorded."""

import re
import time
from contextlib import suppress

from tp.runs.run import Run

_CAUSES = {"NODE FAILURE": "NODE_FAIL", "TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "": "CANCELLED"}
_ECHOES = re.compile(r"^srun: .*(tasks? \d|Terminat|launch/)|\*\*\* STEP")


def say(text: str) -> None:
    with suppress(OSError):  # the log may be on a full disk
        print(f"tp: {time.strftime('%Y-%m-%d %H:%M:%S')} {text}", flush=True)


def last_words(run: Run) -> str:
    """The last line, but for srun's remarks on exit codes."""
    lines = [line.strip() for line in _tail(run).splitlines() if line.strip()]
    return ([line for line in lines if not _ECHOES.search(line)] or lines or ["the log is empty"])[-1]


def logged_state(run: Run) -> str | None:
    """The state in which Slurm ended the last attempt, from the note that it writes into the log."""
    attempt = re.split(r"^tp: .* attempt \d+ of ", _tail(run), flags=re.MULTILINE)[-1]
    if note := re.search(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]+?))?(?:,.*)? \*\*\*", attempt):
        return _CAUSES.get(note[1] or "")
    return "OUT_OF_MEMORY" if re.search(r"Detected \d+ oom.kill event", attempt) else None


def _tail(run: Run) -> str:
    try:
        with run.log.open("rb") as file:
            file.seek(max(0, run.log.stat().st_size - (1 << 16)))
            return file.read().decode(errors="replace")
    except OSError:
        return ""

"""A job's log: tp's own lines in it, and what its end says, for when nothing better has been recorded."""

import re
import time
from contextlib import suppress

from tp.runs.run import Run

_CAUSES = {"NODE FAILURE": "NODE_FAIL", "TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "": "CANCELLED"}
# From Slurm 25.05 a plain cancel ends in "DUE to SIGNAL Terminated".
_NOTE = re.compile(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]+?)| DUE to SIGNAL \w+)?(?:,.*)? \*\*\*")
_ECHOES = re.compile(r"^srun: .*(tasks? \d|Terminat|launch/)|\*\*\* STEP")


def say(text: str) -> None:
    with suppress(OSError):  # the log may be on a full disk
        print(f"tp: {time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n", end="", flush=True)  # one write


def last_words(run: Run) -> str:
    """The last line, but for srun's remarks on exit codes."""
    lines = [line.strip() for line in _tail(run).splitlines() if line.strip()]
    return ([line for line in lines if not _ECHOES.search(line)] or lines or ["the log is empty"])[-1]


def logged_state(run: Run) -> str | None:
    """The state in which Slurm ended the last attempt, from the note that it writes into the log."""
    attempt = re.split(r"^tp: .* attempt \d+ of ", _tail(run), flags=re.MULTILINE)[-1]
    if note := _NOTE.search(attempt):
        return _CAUSES.get(note[1] or "")
    return "OUT_OF_MEMORY" if re.search(r"Detected \d+ oom.kill event", attempt) else None


def size(run: Run) -> int:
    try:
        return run.log.stat().st_size
    except OSError:
        return 0


def srun_errors(run: Run, start: int) -> str:
    """Those that were logged from this byte on."""
    return "\n".join(re.findall(r"srun: error: .*", _tail(run, start)))


def _tail(run: Run, start: int = 0) -> str:
    try:
        with run.log.open("rb") as file:
            file.seek(max(start, run.log.stat().st_size - (1 << 16)))
            return file.read(1 << 17).decode(errors="replace")
    except OSError:
        return ""

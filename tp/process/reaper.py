"""Runs a program that starts others, and lets none of them outlive the job.

A process group is not enough, since torchrun and Ray start their workers in groups of their own.
"""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tp.process.children import Child

_PR_SET_CHILD_SUBREAPER = 36
_LINGER = 2
"""Seconds that the program's helpers, such as a tee, have to finish after it."""


@contextmanager
def kept(command: Sequence[str], env: Mapping[str, str], cwd: Path) -> Iterator[Child]:
    """Its ``terminate`` is passed on to the program, and it then lives until all that the program started has ended."""
    reaper = Child([sys.executable, "-P", "-m", __name__, *command], env, orphaned=signal.SIGHUP, cwd=cwd)
    try:
        yield reaper
    finally:
        reaper.send_signal(signal.SIGHUP)
        reaper.wait()


def main(command: Sequence[str]) -> int:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signals: set[int] = set()
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.add(number))
    program = Child(command)
    told = False
    ended: float | None = None
    while signal.SIGHUP not in signals:
        if signal.SIGTERM in signals and not told:
            told = True
            program.signal_group(signal.SIGTERM)
        if not _reap(program):
            break
        if program.returncode is not None:
            ended = ended or time.monotonic()
            # bash dies of SIGTERM at once, while what it started may still be saving.
            if not told and time.monotonic() > ended + _LINGER:
                break
        time.sleep(0.1)
    while _reap(program):
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        time.sleep(0.05)
    return program.returncode if program.returncode >= 0 else 128 - program.returncode


def _reap(program: Child) -> bool:
    """Whether any descendant is left."""
    try:
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            if found[0] == program.pid:
                program.returncode = os.waitstatus_to_exitcode(found[1])
    except ChildProcessError:
        return False
    return True


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

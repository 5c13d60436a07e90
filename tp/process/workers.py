"""Processes that run a user's code apart from the job, so that it can hang or crash without harm."""

import os
import signal
import socket
import sys
from multiprocessing.connection import Connection

from tp.process.children import Child

START_SECONDS = 600
"""Time to import the code, on a file system that a thousand ranks are reading."""
WARNINGS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
"""Slurm sends these to every process, while the job still has a step to finish."""
# A new interpreter: a fork would copy the trainer, and multiprocessing's spawn would import the main module again.
_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from {} import serve; serve(int(sys.argv[1]))"


def spawn(module: str) -> tuple[Child, Connection]:
    """Starts the module's function ``serve``, which hands its argument to `connect`."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = Child(
            [sys.executable, "-u", "-c", _PROGRAM.format(module), str(theirs.fileno()), *map(str, sys.path)],
            orphaned=None,  # it may outlive the thread that starts it, and ends when the connection closes
            pass_fds=[theirs.fileno()],
            stdout=2,  # what the code prints must not mix with a command's JSON
        )
    return process, Connection(ours.detach())


def connect(descriptor: int) -> Connection:
    for number in WARNINGS:
        signal.signal(number, lambda *_: None)
    os.set_inheritable(descriptor, False)
    return Connection(descriptor)

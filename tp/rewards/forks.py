"""Lets a reward fork. The child gets neither the worker's connection, nor its watchdog, nor its deafness to SIGTERM."""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection


class Watchdog:
    """Should the job be killed while the reward hangs, nobody else would end this process.

    faulthandler's thread needs no GIL. But a child that is forked while it runs waits for it for ever, at the next use
    of faulthandler, so it is stopped for each fork.
    """

    def __init__(self) -> None:
        self._deadline: float | None = None
        self._lock = threading.Lock()
        os.register_at_fork(before=self._pause, after_in_parent=self._go_on, after_in_child=self._forget)

    def arm(self, limit: float) -> None:
        with self._lock:
            self._deadline = time.monotonic() + 2 * limit + 10
            self._start()

    def disarm(self) -> None:
        with self._lock:
            self._deadline = None
            faulthandler.cancel_dump_traceback_later()

    def _start(self) -> None:
        if self._deadline is not None:
            faulthandler.dump_traceback_later(max(self._deadline - time.monotonic(), 0.001), exit=True)

    def _pause(self) -> None:
        self._lock.acquire()  # any of the reward's threads may fork
        if self._deadline is not None:
            faulthandler.cancel_dump_traceback_later()

    def _go_on(self) -> None:
        self._start()
        self._lock.release()

    def _forget(self) -> None:
        self._deadline = None
        self._lock.release()


def detach_children(connection: Connection) -> None:
    """A child that held the connection would hide the worker's death, and multiprocessing ends children by SIGTERM."""
    workers_handler = signal.getsignal(signal.SIGTERM)
    forking = threading.local()

    def before() -> None:
        # Python drops a signal that reaches a child before its handlers have run.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def in_child() -> None:
        connection.close()
        if signal.getsignal(signal.SIGTERM) is workers_handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=before, after_in_parent=unblock, after_in_child=in_child)


@contextmanager
def children_end_here() -> Iterator[None]:
    """A child that leaves the reward's function exits as a program would, and does not go on as a second worker."""
    worker = os.getpid()
    try:
        yield
    except BaseException as error:
        if os.getpid() != worker:
            os._exit(_exit_status(error))
        raise
    if os.getpid() != worker:
        os._exit(0)


def _exit_status(error: BaseException) -> int:
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
        return 1
    if error.code is None or isinstance(error.code, int):
        return (error.code or 0) % 256
    print(error.code, file=sys.stderr)
    return 1

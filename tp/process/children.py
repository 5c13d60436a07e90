"""The one way to start, watch and end a child process."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_DIE = 5
"""A process that is stuck in a driver or on a file system outlives SIGKILL, and must not hold up its parent."""


class Child(subprocess.Popen[bytes]):
    """It leads a process group, so that what it starts ends with it. Leaving its ``with`` block ends it."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        *,
        orphaned: signal.Signals | None = signal.SIGKILL,
        **options: Any,
    ) -> None:
        """The child gets the signal ``orphaned`` when the thread that started it dies."""
        if orphaned:
            options["preexec_fn"] = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(orphaned))
        super().__init__(command, env=env, stdin=subprocess.DEVNULL, start_new_session=True, **options)

    def __exit__(self, *_: object) -> None:
        self.end()

    def ended(self, within: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self.wait(within)
        return self.returncode is not None

    def signal_group(self, number: signal.Signals) -> None:
        """Also after the child itself has ended."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def end(self, patience: float = 0) -> None:
        """Gives it that many seconds to end by itself, and then kills what is left of its group."""
        if patience:
            self.ended(within=patience)
        self.signal_group(signal.SIGKILL)
        self.ended(within=_SECONDS_TO_DIE)

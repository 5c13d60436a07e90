"""Child processes that never outlive their parent."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

_PR_SET_PDEATHSIG = 1


def spawn(
    command: Sequence[str], env: Mapping[str, str], *, orphaned: int = signal.SIGKILL, **options: Any
) -> subprocess.Popen[bytes]:
    """Starts a process group. Its leader gets the signal ``orphaned`` (0 for none) when this process dies."""
    prctl = ctypes.CDLL(None).prctl
    return subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(orphaned)),
        **options,
    )


def send(process: subprocess.Popen[bytes], number: int) -> None:
    """Signals the whole group, also after its leader has ended."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def ended(process: subprocess.Popen[bytes], within: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(within)
    return process.returncode is not None

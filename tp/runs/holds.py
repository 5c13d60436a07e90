"""Holds on a run's checkpoints. Neither pruning nor `tp job clean` takes what another job or command needs."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tp.errors import InputError
from tp.runs.files import Record
from tp.runs.run import Run
from tp.runs.status import status

_LONGEST_COMMAND = 24 * 3600
"""Nobody can tell whether a command on another machine is still alive."""


class Hold(Record):
    """``holds/NAME.json``, written by the command that submits the holder, or that reads the checkpoint itself."""

    step: str
    """A number; or ``best`` or ``latest``, for a job that chooses when it starts."""
    time: float
    run: str | None = None
    """The holder's directory, relative to the held run's."""
    host: str | None = None
    pid: int | None = None


def hold_for_job(run_dir: Path, step: str, holder: Run) -> None:
    """It lapses when that job has ended."""
    is_first = not _file(run_dir, holder.id).exists()
    _place(
        run_dir,
        holder.id if is_first else f"{holder.id} {step}",
        Hold(step=step, time=time.time(), run=os.path.relpath(holder.dir, run_dir)),
    )


@contextmanager
def holding(run_dir: Path, step: str) -> Iterator[None]:
    host, pid = socket.gethostname(), os.getpid()
    name = f"{host}.{pid}"
    _place(run_dir, name, Hold(step=step, time=time.time(), host=host, pid=pid))
    try:
        yield
    finally:
        with suppress(OSError):
            _file(run_dir, name).unlink()


def holders(run_dir: Path, step: int | None = None) -> list[str]:
    """Who holds that step or, without one, anything of the run."""
    names = []
    for file in sorted(run_dir.glob("holds/*.json")):
        try:
            hold = Hold.read(file)
        except InputError:
            continue
        if hold and _holds(hold, run_dir, step):
            names.append(file.stem.partition(" ")[0] if hold.run else f"process {hold.pid} on {hold.host}")
    return list(dict.fromkeys(names))


def _holds(hold: Hold, run_dir: Path, step: int | None) -> bool:
    if step is not None and hold.step.isdecimal() and int(hold.step) != step:
        return False
    if hold.run is None:
        is_gone = hold.host == socket.gethostname() and not os.path.exists(f"/proc/{hold.pid}")
        return not is_gone and time.time() < hold.time + _LONGEST_COMMAND
    holder = Run(Path(os.path.normpath(run_dir / hold.run)))
    found = status(holder)
    if not found.active or (holder.home / "init").exists():  # a run with --init-from has its own copy by then
        return False
    # Until it starts, the checkpoint that it will choose is one that is kept anyway.
    return step is None or hold.step.isdecimal() or found.state == "running"


def _place(run_dir: Path, name: str, hold: Hold) -> None:
    with suppress(OSError):  # a colleague's run may be read, and cannot be held
        (run_dir / "holds").mkdir(exist_ok=True)
        hold.write(_file(run_dir, name))


def _file(run_dir: Path, name: str) -> Path:
    return run_dir / "holds" / f"{name}.json"

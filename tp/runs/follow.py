"""Watching a run as it goes, without pressing on Slurm."""

import codecs
import time
from collections.abc import Iterator
from pathlib import Path

from tp.runs.run import Run
from tp.runs.status import Status, status


def watch(run: Run) -> Iterator[Status]:
    """Yields a few times a second, last with the final status. While nothing changes, Slurm is asked less often."""
    seen = None
    due = 0.0
    pause = 1.0
    while True:
        run = Run(run.dir)
        records = (run.record, run.history(), run.stop_request.exists())
        if records != seen or time.monotonic() >= due:
            pause = 1.0 if records != seen else min(pause * 1.5, 15)
            current = status(run)
            seen = records
            due = time.monotonic() + pause
        yield current
        if not current.active:
            return
        time.sleep(0.25)


class Tail:
    """Gives what has been added to a file. It opens the file anew each time, which NFS needs in order to look."""

    def __init__(self, path: Path, last_lines: int | None = None) -> None:
        self._path = path
        self._offset = 0 if last_lines is None else _start_of_last(path, last_lines)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def read(self) -> Iterator[str]:
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            return
        with file:
            file.seek(self._offset)
            while block := file.read(1 << 20):
                self._offset += len(block)
                yield self._decoder.decode(block)


def _start_of_last(path: Path, lines: int) -> int:
    if not path.exists():
        return 0
    with path.open("rb") as file:
        size = path.stat().st_size
        span = 1 << 16
        while True:
            start = file.seek(max(0, size - span))
            parts = file.read(size - start).splitlines(keepends=True)
            if len(parts) > lines or start == 0:
                return size - sum(map(len, parts[max(0, len(parts) - lines) :]))
            span *= 4

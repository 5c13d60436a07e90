"""TensorBoard, through its own writer, which needs neither torch nor TensorFlow."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from tp.extend.logger import LoggedRun


class TensorboardWriter:
    """TensorBoard shows the files of one folder as one run."""

    def __init__(self, run: LoggedRun, *, log_dir: str | None) -> None:
        folder = Path(log_dir).expanduser() / run.name if log_dir else run.dir / "tensorboard"
        first = not any(folder.glob("events.*"))
        self._file = EventFileWriter(str(folder))
        if first:  # its reader takes the first start that it meets for the run's beginning, and drops nothing
            self.rewind(-1)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._add(step, summary=Summary(value=values))

    def rewind(self, step: int) -> None:
        self._add(step + 1, session_log=SessionLog(status=SessionLog.START))

    def close(self, outcome: str) -> None:
        self._file.close()

    def _add(self, step: int, **content: Any) -> None:
        self._file.add_event(Event(wall_time=time.time(), step=step, **content))
        self._file.flush()

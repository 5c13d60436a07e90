"""Loggers beside the job: ``python -m tp.node.logger_process RUN_DIR ATTEMPT LOGGER``.

Each follows metrics.jsonl in a process of its own, so training never waits for one and outlives any. It notes how far
it has got, and goes on from there after its own failure or the job's requeue.
"""

import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from itertools import takewhile
from pathlib import Path
from typing import Any

from tp.config.secrets import masked
from tp.errors import InputError
from tp.process.children import Child
from tp.runs.files import Record, replace
from tp.runs.records import Outcome
from tp.runs.run import Run

_OUTCOME = "outcome"
_POLL, _FIRST_RETRY = 0.5, 30.0


class LoggerProcesses:
    """The supervisor's side."""

    def __init__(self, run: Run, attempt: int) -> None:
        self._run, self._attempt = run, attempt
        self._outcome = run.attempt(attempt).dir / _OUTCOME
        self._processes: dict[str, Child] = {}

    def start(self) -> None:
        run, attempt = self._run, self._attempt
        try:
            section = None if run.record.entry else run.config().values.get("logger")
            if not isinstance(section, dict):
                return
            for key, value in section.items():
                if key.endswith("_enabled") and value:  # or a reference, which the process will resolve
                    name = key.removesuffix("_enabled")
                    command = [sys.executable, "-P", "-m", __name__, str(run.dir), str(attempt), name]
                    self._processes[name] = Child(command)
        except (InputError, OSError) as error:
            _say(f"the loggers did not start, and training goes on without them: {error}")

    def finish(self, outcome: Outcome, deadline: float) -> None:
        """Tells them to send the rest and close, and waits for that until a time on the monotonic clock."""
        for child in self._processes.values():
            with suppress(OSError):
                replace(self._outcome, outcome)
            child.ended(within=max(0, deadline - time.monotonic()))

    def end(self) -> None:
        for name, child in self._processes.items():
            if child.poll() is None:
                _say(f"the logger {name} did not finish in time, and may lack the last steps")
            elif child.returncode:
                _say(f"the logger {name} crashed with status {child.returncode}; `tp job metrics` has every step")
            child.end()


class Sent(Record):
    """``loggers/NAME.json``, written by that logger's process."""

    offset: int = 0
    """Into metrics.jsonl."""


def forward(run: Run, attempt: int, name: str) -> None:
    ending = run.attempt(attempt).dir / _OUTCOME
    pause = _FIRST_RETRY
    while True:
        last_try = ending.exists()
        try:
            if writer := _open(run, name):
                _follow(run, name, writer, ending)
            return
        except (Exception, SystemExit) as error:  # a tool can raise anything
            reason = masked(" ".join(f"{type(error).__name__}: {error}".split()))[:500]
            _say(f"the logger {name} failed, which training does not notice: {reason}")
        if last_try:
            return
        retry = time.monotonic() + pause
        pause = pause * 2
        while time.monotonic() < retry and not ending.exists():
            time.sleep(_POLL)


def _open(run: Run, name: str) -> Any:
    """None where it turns out to be switched off."""
    from tp.extend import registry
    from tp.extend.logger import LoggedRun
    from tp.lab.resolve import resolve_on_node

    resolved = resolve_on_node(run.home / "snapshot", run.launch.inputs, checks=False)
    record = run.record
    section = dict(dict(resolved.config)["logger"])
    if not section[f"{name}_enabled"]:
        return None
    os.environ.update({key: value for key, value in resolved.env.items() if key not in run.launch.exported})
    logged = LoggedRun(
        name=run.id,
        key=sha256(f"{run.id} {record.created}".encode()).hexdigest()[:16],
        dir=run.dir,
        project=record.project,
        experiment=record.experiment,
        sweep=record.sweep,
        config=run.config().values,
    )
    writer = registry.load("loggers", name, registry.components("loggers")[name].writer)
    return writer(logged, **dict(section.get(name, ())))


def _follow(run: Run, name: str, writer: Any, ending: Path) -> None:
    note = run.dir / "loggers" / f"{name}.json"
    note.parent.mkdir(exist_ok=True)
    offset = noted = (Sent.read(note) or Sent()).offset
    while True:
        ended = ending.exists()  # before the reading, so that no last line is missed
        try:
            for line in _lines(run.dir / "metrics.jsonl", offset):
                _send(line, writer)
                offset += len(line)
        finally:
            if offset != noted:
                Sent(offset=(noted := offset)).write(note)
        if ended:
            return writer.close(ending.read_text())
        time.sleep(_POLL)


def _lines(path: Path, offset: int) -> Iterator[bytes]:
    """Opened anew each time, which NFS needs in order to look."""
    if path.exists():
        with path.open("rb") as file:
            file.seek(offset)
            yield from takewhile(lambda line: line.endswith(b"\n"), file)


def _send(line: bytes, writer: Any) -> None:
    try:
        row = dict(json.loads(line))
    except (ValueError, TypeError):
        return  # torn by a kill
    if isinstance(step := row.pop("step", None), int):
        if metrics := {name: value for name, value in row.items() if isinstance(value, int | float)}:
            writer.log(step, metrics)
    elif isinstance(last := row.get("rewind"), int):
        writer.rewind(last)


def _say(text: str) -> None:
    with suppress(OSError):
        print(f"tp: {text}", flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm sends it to every process, while the ranks still save
    forward(Run(Path(sys.argv[1])), int(sys.argv[2]), sys.argv[3])

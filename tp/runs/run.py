"""Where things lie in a run directory."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from tp.errors import InputError
from tp.runs.files import naming, replace
from tp.runs.records import ConfigRecord, Failure, History, Launch, Progress, RunRecord

SWEEPS = "sweeps"
_LOST_PEER = re.compile(
    r"[Cc]onnection (closed|reset) by (remote )?peer|ncclRemoteError|remote process exited|gloo/transport"
)

Flag = Literal["halt", "listening", "interrupted", "pruned", "late", "abort"]
"""``halt``: save and stop. ``listening``: the method looks out for that. ``interrupted``: it has done so.
``pruned``: the halt is a sweep's early stop. ``late``: it is because no more work fits in the time limit.
``abort``: end without saving."""


@dataclass(frozen=True)
class AttemptFolder:
    """How the supervisor and the ranks of one attempt talk. A flag is an empty file, which anyone may raise."""

    dir: Path

    def create(self) -> None:
        self.dir.mkdir(parents=True, exist_ok=True)
        with naming(self.dir / "reserve"):
            (self.dir / "reserve").write_bytes(os.urandom(1 << 16))  # random, since a file system may compress

    def free_reserve(self) -> None:
        """Makes room on a full disk for the record that says so."""
        with suppress(OSError):
            (self.dir / "reserve").unlink()

    def raise_flag(self, flag: Flag) -> None:
        (self.dir / flag).touch()

    def has(self, name: str) -> bool:
        # Listing makes an NFS client ask the server; a stat may answer "missing" from its cache for a minute.
        return name in os.listdir(self.dir)

    def set_deadline(self, moment: float | None) -> None:
        """When the supervisor will end the ranks, in seconds since the epoch."""
        replace(self.dir / "deadline", "" if moment is None else str(moment))

    def deadline(self) -> float | None:
        text = (self.dir / "deadline").read_text() if self.has("deadline") else ""
        return float(text) if text else None

    def failure_path(self, rank: int) -> Path:
        return self.dir / f"failure.{rank}.json"

    def first_failure(self) -> Failure | None:
        """The cause. A lost connection only echoes another rank's end, which may be recorded later."""
        failures = filter(None, map(Failure.read, self.dir.glob("failure.*.json")))
        return min(failures, key=lambda failure: (is_echo(failure), not _is_death(failure), failure.time), default=None)


def is_echo(failure: Failure) -> bool:
    return bool(_LOST_PEER.search(failure.message))


def _is_death(failure: Failure) -> bool:
    """Its peers notice it first, and may fail of it in any way."""
    return failure.message.startswith("killed by ")


@dataclass(frozen=True)
class Run:
    """`record` is read once; make a new `Run` to see a later launch. All else is read at each call."""

    dir: Path

    @property
    def id(self) -> str:
        return self.dir.name

    @cached_property
    def record(self) -> RunRecord:
        if record := RunRecord.read(f"{self.dir}/run.json"):
            return record
        raise InputError(f"{self.dir} has no run.json, so it is not a run; see `tp job ls`")

    def save(self, record: RunRecord) -> None:
        record.write(self.dir / "run.json")
        vars(self)["record"] = record

    @property
    def launch(self) -> Launch:
        return self.record.launches[-1]

    @property
    def home(self) -> Path:
        """The folder with the snapshot and the initial weights, which the runs of a sweep share."""
        return self.dir.parent / SWEEPS / self.record.sweep if self.record.sweep else self.dir

    @property
    def log(self) -> Path:
        return self.dir / "job.log"

    @property
    def stop_request(self) -> Path:
        """Exists once the user has stopped the current launch."""
        return self.dir / f"stop.{len(self.record.launches) - 1}"

    def config(self) -> ConfigRecord:
        return ConfigRecord.read(self.dir / "config.json") or ConfigRecord(values={})

    def history(self) -> History:
        return History.read(f"{self.dir}/history.json") or History()

    def progress(self) -> Progress:
        with suppress(InputError):  # it only sums up the metrics, and the next step writes it anew
            return Progress.read(f"{self.dir}/progress.json") or Progress()
        return Progress()

    def attempt(self, index: int) -> AttemptFolder:
        return AttemptFolder(self.dir / "attempts" / str(index))

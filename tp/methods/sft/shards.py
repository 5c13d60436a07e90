"""Energon's samples as a stream for the trainer. The first rank of each replica reads, and runs the vision tower."""

import pickle
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tp.data.energon.loader import Pass, Shards, Survey
from tp.device import world
from tp.device.clock import Clock
from tp.errors import InputError
from tp.extend.energon import Encoded
from tp.trainer.batch import Sample

FORMAT = 1
_REPORTED = 5


@dataclass
class _Tally:
    rows: int = 0
    long: int = 0
    broken: int = 0
    ended: bool = False


@dataclass(kw_only=True)
class ShardLoader:
    """A row is a sample or a pack of them. No replica starts a pass until all have ended the one before."""

    shards: Shards
    readers: list[int]
    """The rank that reads for each replica."""
    survey: Survey
    to_sample: Callable[[Encoded], Sample]
    clock: Clock
    skip_bad_rows: bool
    passes: int | None = 1
    """None goes on until `limit`."""
    limit: int | None = None
    """Most rows in all."""
    fingerprint: Mapping[str, Any] = field(default_factory=dict)
    """What must stay the same for a saved position to mean the same, by the name that a user knows."""

    def __post_init__(self) -> None:
        self.dropped = self.skipped = self._taken = self._lap = self._reported = 0
        self._live = list(self.readers)  # those with samples left in this pass
        self._pass: Pass | None = None
        self._resumed: Any = None

    def steps(self, size: int) -> int:
        return -(-(self.limit or (self.passes or 1) * self.survey.rows) // size)

    def take(self, count: int) -> list[list[Sample]] | None:
        first = self._taken
        mine = []
        end = min(first + count, self.limit or sys.maxsize)
        while self._taken < end and self._lap != self.passes:
            quota = 0
            if world.rank() in self._live:  # the odd rows go to each replica in turn
                seat = (self._live.index(world.rank()) - self._taken) % len(self._live)
                quota = len(range(seat, end - self._taken, len(self._live)))
            with self.clock.phase("data"):
                rows, tally = self._read(quota)
            mine += rows
            tallies = world.gather(tally)
            self._taken += sum(one.rows for one in tallies)
            self.dropped += sum(one.long for one in tallies)
            self.skipped += sum(one.broken for one in tallies)
            self._live = [rank for rank in self._live if not tallies[rank].ended]
            if not self._taken and (not self._live or self.dropped + self.skipped >= self.survey.rows):
                raise InputError(
                    f"the split {self.shards.split} of {self.shards.path} has no usable sample: {self.skipped} are "
                    f"broken and {self.dropped} too long; repair them, or raise policy.max_total_sequence_length"
                )
            if not self._live:
                self._lap, self._live = self._lap + 1, list(self.readers)
        if not self.shards.training:  # validation takes all its rows at once
            self.close()
        return mine if self._taken > first else None

    def state(self) -> tuple[dict[str, Any], Any]:
        shared = {"pass": self._lap, "taken": self._taken, "dropped": self.dropped, "skipped": self.skipped}
        reading = [self.readers.index(rank) for rank in self._live]
        return {**shared, "reading": reading}, self._pass.state() if self._pass else self._resumed

    def save(self, state: tuple[dict[str, Any], Any], checkpoint: Path) -> Mapping[str, Any]:
        if world.rank() in self.readers:
            self._file(checkpoint).write_bytes(pickle.dumps(state[1]))
        return {"format": FORMAT, "energon": self.fingerprint, **state[0]}

    def restore(self, saved: Mapping[str, Any], checkpoint: Path) -> None:
        if saved.get("format", FORMAT) > FORMAT:
            raise InputError(f"{checkpoint} was written by a newer tp; upgrade tp to resume it")
        before = saved.get("energon")
        changed = [k for k, value in self.fingerprint.items() if before.get(k) != value] if before else ["data.backend"]
        if changed:
            raise InputError(
                f"{' and '.join(changed)} changed since the checkpoint, so the run cannot go on where it was; "
                "restore that, or start a new run with --init-from"
            )
        self._lap = saved["pass"]
        self._taken = saved["taken"]
        self.dropped = saved["dropped"]
        self.skipped = saved["skipped"]
        self._live = [self.readers[replica] for replica in saved["reading"]]
        if world.rank() in self.readers:
            try:
                self._resumed = pickle.loads(self._file(checkpoint).read_bytes())
            except (OSError, EOFError, pickle.UnpicklingError):
                raise InputError(
                    f"{self._file(checkpoint)} is missing or damaged; move {checkpoint.name} out of that folder"
                ) from None

    def close(self) -> None:
        """Ends the workers."""
        if self._pass:
            self._pass.close()
            self._pass = None

    def _read(self, quota: int) -> tuple[list[list[Sample]], _Tally]:
        """Looks at ``quota`` parcels, unless this replica's pass ends first."""
        rows = []
        tally = _Tally()
        for _ in range(quota):
            self._pass = self._pass or Pass(self.shards, self._lap, self._resumed)
            self._resumed = None
            parcel = self._pass.next()
            if parcel is None:
                self.close()
                tally.ended = True
                break
            self.clock.beat()
            if parcel.problem:
                self._skip(f"{parcel.origin}: {parcel.problem}")
                tally.broken += 1
            elif parcel.samples:
                rows.append([self.to_sample(sample) for sample in parcel.samples])
                tally.rows += 1
            else:
                tally.long += 1
        return rows, tally

    def _skip(self, problem: str) -> None:
        if not self.skip_bad_rows:
            raise InputError(f"{problem} (data.skip_bad_rows leaves such samples out)")
        self._reported += 1
        if self._reported <= _REPORTED:
            print(f"skipped {problem}", file=sys.stderr)

    def _file(self, checkpoint: Path) -> Path:
        return checkpoint / f"energon_{self.shards.replica}.pickle"

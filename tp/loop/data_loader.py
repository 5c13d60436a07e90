"""Hands out a data set's rows in order, each to one rank. Its whole state is a position."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from tp.data.example import Example
from tp.data.order import row_at
from tp.data.splits import Rows
from tp.device import world
from tp.errors import InputError

_T = TypeVar("_T")


class DataStream(Protocol[_T]):
    """What a run needs of its data. Every rank makes the same calls."""

    @property
    def dropped(self) -> int: ...

    def steps(self, size: int) -> int:
        """How many batches it holds, at most."""

    def take(self, count: int) -> list[_T] | None:
        """This rank's share of the next ``count`` rows, or of all that are left. None where no rank got any."""

    def state(self) -> Any:
        """Where it is now."""

    def save(self, state: Any, checkpoint: Path) -> Mapping[str, Any]:
        """An earlier `state` as JSON values. What is too large for that goes into the checkpoint's folder."""

    def restore(self, saved: Mapping[str, Any], checkpoint: Path) -> None: ...


@dataclass(frozen=True)
class EncodedRow(Generic[_T]):
    number: int
    """Its place in the whole run, the same on any number of ranks. Derive random draws from it."""
    example: Example
    tokens: _T
    """What the method's ``encode`` made of it."""


class RowChooser(Protocol):
    """Has a loader pass over some rows. Every rank makes the same calls."""

    def choose(self, loader: "DataLoader[Any]", count: int) -> tuple[list[int], int]:
        """The places of the next rows to take, at most ``count``, and the position after them."""

    def state(self) -> Any:
        """As JSON values. Only the first rank's is saved."""

    def restore(self, saved: Any) -> None:
        """``saved`` is None where the run had no chooser."""


@dataclass
class DataLoader(Generic[_T]):
    rows: Rows
    encode: Callable[[Example], _T | None]
    """Gives None for a row that is too long. That row is dropped, and counted."""
    epochs: int = 1
    seed: int | None = None
    """Shuffles each epoch; None keeps the order."""
    position: int = 0
    dropped: int = 0
    accepts_other_rows: bool = False
    """Whether it goes on at a checkpoint's position, though the rows are no longer the same."""
    chooser: RowChooser | None = None
    last_taken: int = 0
    """How many rows all ranks got from the last `take`."""

    @property
    def exhausted(self) -> bool:
        return not self.reaches(self.position)

    def steps(self, size: int) -> int:
        return -(-self.epochs * len(self.rows) // size)

    def take(self, count: int) -> list[EncodedRow[_T]] | None:
        mine = []
        taken = 0
        while taken < count and (numbers := self._advance(count - taken)):
            rows = [
                row
                for number in numbers[(world.rank() - taken) % world.size() :: world.size()]
                if (row := self.read(number))
            ]
            kept = sum(world.gather(len(rows)))
            mine += rows
            taken += kept
            self.dropped += len(numbers) - kept
            if self.dropped == self.position >= len(self.rows):
                raise InputError(
                    f"all {len(self.rows)} rows, from {self.rows[0].origin} on, are longer than the limit; "
                    "raise policy.max_total_sequence_length"
                )
        self.last_taken = taken
        return mine if taken else None

    def _advance(self, count: int) -> Sequence[int]:
        if self.chooser:
            chosen, self.position = self.chooser.choose(self, count)
            return chosen
        numbers = range(self.position, min(self.position + count, self.epochs * len(self.rows)))
        self.position += len(numbers)
        return numbers

    def state(self) -> dict[str, Any]:
        state = {"position": self.position, "dropped": self.dropped, "rows": self.rows.fingerprint, "seed": self.seed}
        return state | {"chooser": self.chooser.state()} if self.chooser else state

    def save(self, state: Mapping[str, Any], checkpoint: Path) -> Mapping[str, Any]:
        return state

    def restore(self, saved: Mapping[str, Any], checkpoint: Path) -> None:
        if saved.get("rows") != self.rows.fingerprint and not self.accepts_other_rows:
            raise InputError(
                "the training data has changed since the checkpoint; restore it, or go on at the same position with "
                "`tp job resume --accept-changes`"
            )
        if saved.get("seed") != self.seed:
            raise InputError(
                "the seed or shuffling has changed since the checkpoint, so the run cannot go on where it was; "
                "restore it, or start a new run with --init-from"
            )
        self.position = saved["position"]
        self.dropped = saved["dropped"]
        if self.chooser:
            self.chooser.restore(saved.get("chooser"))

    def reaches(self, number: int) -> bool:
        """Whether the run has a row at that place."""
        return number < self.epochs * len(self.rows)

    def example(self, number: int) -> Example:
        epoch, index = divmod(number, len(self.rows))
        return self.rows[index if self.seed is None else row_at(index, len(self.rows), seed=self.seed, epoch=epoch)]

    def read(self, number: int) -> EncodedRow[_T] | None:
        example = self.example(number)
        tokens = self.encode(example)
        return None if tokens is None else EncodedRow(number, example, tokens)

"""One checkpoint: the record ``checkpoint.json``, with the size and digest of each file beside it."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from tp.errors import InputError
from tp.runs import digests
from tp.runs.digests import Digest
from tp.runs.files import naming

FORMAT = 1
RECORD = "checkpoint.json"
_OWN_DIGEST = "xxh3_128"
_MOST_NAMED = 3


class Damaged(InputError):
    """A checkpoint is not as it was written."""

    def __init__(self, fault: str) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        return f"{self.fault}; restore that from a backup, or take another step. `tp job verify RUN` checks them all"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path
    metrics: Mapping[str, float] = field(default_factory=dict)
    state: Mapping[str, Any] = field(default_factory=dict)
    """All that is not a tensor, by owner: the trainer's, the data position, and the method's own."""
    files: Mapping[str, Digest] = field(default_factory=dict)
    """By their paths in the folder. tp 0.1.0 recorded none."""

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            record = json.loads((path / RECORD).read_bytes())
            is_of_first_release = record.keys() == {"format", "step", "metrics", "state"}
            stated = record.pop(_OWN_DIGEST, None)
            is_whole = stated == _digest_of(record)
            if record["format"] > FORMAT and (is_whole or stated is None):
                raise InputError(f"{path} was written by a newer tp; upgrade tp to read it")
            if is_whole or is_of_first_release:
                files = {name: Digest(**digest) for name, digest in record.get("files", {}).items()}
                return cls(record["step"], path, record["metrics"], record["state"], files)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            pass
        raise Damaged(f"{path / RECORD} is missing or damaged")

    def write(self) -> None:
        """Only the record, which a reader sees whole or not at all."""
        files = {name: asdict(digest) for name, digest in self.files.items()}
        record = {"format": FORMAT, "step": self.step, "metrics": self.metrics, "state": self.state, "files": files}
        draft = self.path / f".{RECORD}"
        with naming(draft), draft.open("w") as file:
            json.dump(record | {_OWN_DIGEST: _digest_of(record)}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / RECORD)

    def faults(self, rank: int = 0, ranks: int = 1, beat: Callable[[], object] = lambda: None) -> list[str]:
        """It reads this rank's share of the files."""
        largest_first = sorted(self.files.items(), key=lambda item: -item[1].bytes)
        return list(digests.faults(self.path, dict(largest_first[rank::ranks]), beat))

    def size_faults(self) -> list[str]:
        return list(digests.size_faults(self.path, self.files))

    def require_sizes(self) -> None:
        if faults := self.size_faults():
            raise Damaged(in_words(faults))

    def require_sound(self, rank: int = 0, ranks: int = 1, beat: Callable[[], object] = lambda: None) -> None:
        self.require_sizes()
        if faults := self.faults(rank, ranks, beat):
            raise Damaged(in_words(faults))


def in_words(faults: list[str]) -> str:
    more = [f"and {len(faults) - _MOST_NAMED} more files"] if len(faults) > _MOST_NAMED else []
    return ", ".join(faults[:_MOST_NAMED] + more)


def _digest_of(record: Mapping[str, Any]) -> str:
    return xxh3_128_hexdigest(json.dumps(record).encode())

"""A NeMo-RL config in the middle of its translation."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Dropped:
    key: str
    value: Any
    reason: str
    changes_result: bool


@dataclass
class Draft:
    file: Path
    left: dict[str, Any]
    """The values that nothing has dealt with yet, by NeMo-RL's dotted key."""
    given: Mapping[str, Any]
    """All values, as the file has them."""
    kept: dict[str, Any] = field(default_factory=dict)
    """By tp's dotted key."""
    dropped: list[Dropped] = field(default_factory=list)
    moved: dict[str, str] = field(default_factory=dict)
    """NeMo-RL's keys whose meaning tp has under another key."""
    renamed: dict[str, str] = field(default_factory=dict)
    """What NeMo-RL called those keys of `left` that have tp's name by now. The report uses its names."""

    def under(self, prefix: str) -> list[str]:
        return [key for key in self.left if key == prefix or key.startswith(f"{prefix}.")]

    def drop(self, prefix: str, reason: str, changes_result: bool = False) -> None:
        for key in self.under(prefix):
            original = self.renamed.get(key, key)
            self.moved.pop(original, None)
            self.dropped.append(Dropped(original, self.left.pop(key), reason, changes_result))

    def take(self, key: str, becomes: str, absent: Any = None) -> Any:
        """The value of a key that goes into another."""
        if key not in self.left:
            return absent
        original = self.renamed.get(key, key)
        if original != becomes:
            self.moved[original] = becomes
        return self.left.pop(key)

    def rename(self, old: str, new: str) -> None:
        for key in self.under(old):
            target = new + key.removeprefix(old)
            self.left[target] = self.take(key, target)
            self.renamed[target] = self.renamed.get(key, key)

    def find(self, path: str) -> Path | None:
        """NeMo-RL's relative paths start at its checkout, which is some folder above the config."""
        places = (folder / path for folder in (*self.file.absolute().parents, Path.cwd()))
        return next((place for place in places if os.path.exists(place)), None)


def is_number(value: Any) -> bool:
    return type(value) in (int, float)

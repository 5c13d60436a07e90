"""Defaults that have changed. An experiment that is locked to an earlier version of its method keeps the old ones."""

import re
from dataclasses import dataclass
from typing import Any

from tp.config.keys import Declared, declared
from tp.config.schema import Section


@dataclass(frozen=True)
class Change:
    key: Declared
    recipe: str
    version: str
    """The first version of that recipe with the present default."""
    before: Any

    def is_after(self, version: str) -> bool:
        return _numbers(self.version) > _numbers(version)


def changed_in(recipe: str, version: str, field: Any, *, before: Any) -> Any:
    """Marks a `setting` whose default was ``before`` until that version of that recipe."""
    field.json_schema_extra["changed"] = {"recipe": recipe, "version": version, "before": before}
    return field


def changes(schema: type[Section]) -> list[Change]:
    """Oldest first. A plugin's schema has those of the method that it extends."""
    found = [Change(key, **key.changed) for key in declared(schema).values() if key.changed]
    return sorted(found, key=lambda change: _numbers(change.version))


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]

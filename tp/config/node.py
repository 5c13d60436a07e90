"""A YAML value that remembers where it was written, and how layers of them merge."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

Key = tuple[str | int, ...]
OVERRIDE = "_override_"

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_FLOAT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def dotted(key: Sequence[str | int]) -> str:
    return ".".join(map(str, key))


def printable(text: str) -> str:
    """Text for one line of a terminal: control characters are spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@dataclass(frozen=True)
class Place:
    source: Path | str
    """A file, or words such as ``--set``."""
    line: int | None = None

    def __str__(self) -> str:
        source = self.source
        if isinstance(source, Path) and source.is_relative_to(here := Path.cwd()):
            source = source.relative_to(here)
        return printable(f"{source}:{self.line}" if self.line else str(source))


@dataclass(frozen=True)
class Node:
    value: Any
    """A dict or a list of nodes, or a scalar."""
    place: Place
    bare: bool = False
    """The value is unquoted text, whose type is for the schema to say."""
    replaced: Node | None = None
    """What a lower layer had here."""

    @classmethod
    def of(cls, data: Any, place: Place) -> Node:
        if isinstance(data, Node):
            return data
        if isinstance(data, Mapping):
            return cls({str(name): cls.of(item, place) for name, item in data.items()}, place)
        if isinstance(data, list | tuple):
            return cls([cls.of(item, place) for item in data], place)
        return cls(data, place)

    def to_data(self) -> Any:
        """Plain Python values, for where no schema gives the types."""
        if isinstance(self.value, dict):
            return {name: child.to_data() for name, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.to_data() for child in self.value]
        return _guess(self.value) if self.bare else self.value

    def children(self) -> dict[Any, Node]:
        if isinstance(self.value, list):
            return dict(enumerate(self.value))
        return self.value if isinstance(self.value, dict) else {}

    def follow(self, key: Sequence[str | int]) -> list[Node]:
        """This node and those along the key, as far as it leads."""
        trail = [self]
        for part in key:
            index = int(part) if isinstance(trail[-1].value, list) and str(part).isdecimal() else part
            child = trail[-1].children().get(index)
            if child is None:
                break
            trail.append(child)
        return trail

    def get(self, key: Sequence[str | int]) -> Node | None:
        trail = self.follow(key)
        return trail[-1] if len(trail) > len(key) else None

    def place_of(self, key: Sequence[str | int]) -> Place:
        """Where a key is set or, if it is not, where to add it: in this node's own file, or in its entry of a list."""
        trail = self.follow(key)
        if len(trail) > len(key) or not all(isinstance(node.value, dict) for node in trail):
            return trail[-1].place
        return [node.place for node in trail if node.place.source == self.place.source][-1]

    def leaves(self, prefix: Key = ()) -> Iterator[tuple[Key, Node]]:
        """Whatever is not a mapping with keys. A list is one leaf."""
        if isinstance(self.value, dict) and (self.value or not prefix):
            for name, child in self.value.items():
                yield from child.leaves((*prefix, name))
        else:
            yield prefix, self

    def under(self, key: Sequence[str | int]) -> Node:
        """A mapping that holds only this node, at that key."""
        node = self
        for part in reversed(key):
            node = Node({str(part): node}, self.place)
        return node

    def without(self, key: Sequence[str | int]) -> Node:
        if not isinstance(self.value, dict) or key[0] not in self.value:
            return self
        rest = dict(self.value)
        if len(key) == 1:
            del rest[key[0]]
        else:
            rest[key[0]] = rest[key[0]].without(key[1:])
        return replace(self, value=rest)


def _guess(text: str) -> Any:
    """Unlike YAML 1.1, this reads ``2e-5`` as a float, and knows neither octal, base 60 nor dates."""
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if len(text) < 100 and _INTEGER.fullmatch(text):
        return int(text)
    if len(text) < 100 and _FLOAT.fullmatch(text):
        return float(text)
    return _BOOLEANS.get(text.lower(), text)


def merge(lower: Node | None, upper: Node) -> Node:
    """Mappings merge deeply, unless the upper says ``_override_: true``. Anything else replaces what was there."""
    if isinstance(upper.value, list):
        return Node([merge(None, item) for item in upper.value], upper.place, replaced=lower)
    if not isinstance(upper.value, dict):
        return Node(upper.value, upper.place, upper.bare, lower)
    given = dict(upper.value)
    marker = given[OVERRIDE].to_data() if OVERRIDE in given else False
    if isinstance(marker, bool):  # any other value stays, and validation reports it
        given.pop(OVERRIDE, None)
    if lower is None or marker is True:
        return Node({name: merge(None, child) for name, child in given.items()}, upper.place, replaced=lower)
    if isinstance(lower.value, list) and given and given.keys() <= set(map(str, range(len(lower.value)))):
        items = [merge(item, given[str(i)]) if str(i) in given else item for i, item in enumerate(lower.value)]
        return Node(items, upper.place, replaced=lower)  # --set rewards.0.weight=2
    if not isinstance(lower.value, dict):
        return replace(merge(None, upper), replaced=lower)
    merged = {name: merge(lower.value.get(name), child) for name, child in given.items()}
    return Node({**lower.value, **merged}, upper.place, replaced=lower.replaced)

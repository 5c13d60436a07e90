"""The one YAML reader. It keeps positions, leaves scalars untyped, and explains what is wrong with a file."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import yaml

from tp.config.node import Node, Place, printable
from tp.config.problems import explain, refuse
from tp.config.schema import Section
from tp.config.values import typed
from tp.errors import InputError

S = TypeVar("S", bound=Section)

MAX_BYTES = 1_000_000
MAX_DEPTH = 64
MAX_VALUES = 100_000
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}


def load(path: Path, schema: type[S]) -> S:
    """A file that stands alone, such as a profile."""
    return convert(read_yaml(path), schema)


def convert(node: Node, schema: type[S]) -> S:
    data = typed(node, schema)
    section, problems = explain(schema, data, node)
    if section is None:
        raise refuse(problems)
    return section


def read_yaml(path: Path) -> Node:
    """The mapping that a file holds. An empty file holds an empty one."""
    node = _parse_file(_read_bytes(path), path.absolute())
    if node.bare and node.to_data() is None:
        return Node({}, node.place)
    if not isinstance(node.value, dict):
        raise InputError(f"{node.place}: a config is a mapping; write lines of `key: value`, a space after the colon")
    return node


def read_text(path: Path) -> str:
    """A small text file, in whichever Unicode encoding an editor saved it."""
    return _decode(_read_bytes(path), path)


def read_value(text: str, place: Place) -> Node:
    """YAML that was typed on the command line."""
    return _Parser(text, place.source, lines=False).document()


def _read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"{Place(path)}: {'not a file' if path.exists() else 'no such file'}; check the path")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{Place(path)}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{Place(path)}: larger than 1 MB; keep data in a file of its own, and name that here")
    return content


@lru_cache(maxsize=256)
def _parse_file(content: bytes, path: Path) -> Node:
    return _Parser(_decode(content, path), path).document()


def _decode(content: bytes, path: Path) -> str:
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in content[:2]:
        encoding = "utf-16-le" if content[0] else "utf-16-be"
    else:
        encoding = "utf-8"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        place = Place(path, content.count(b"\n", 0, error.start) + 1)
        raise InputError(f"{place}: this is not {encoding.upper()} text; save the file as UTF-8") from None
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff"))


@dataclass(frozen=True)
class _Anchor:
    node: Node
    values: int
    height: int


class _Parser:
    """Builds nodes from the library's events, so that a limit stops a file before the work is done."""

    def __init__(self, text: str, source: Path | str, lines: bool = True) -> None:
        self.text, self.source, self.lines = text, source, lines
        self.events: Iterator[Any] = yaml.parse(text, _LOADER)
        self.anchors: dict[str, _Anchor] = {}
        self.values = self.deepest = 0

    def place(self, line: int) -> Place:
        return Place(self.source, line + 1 if self.lines else None)

    def document(self) -> Node:
        try:
            found = [self.node(next(self.events), 0) for e in self.events if isinstance(e, yaml.DocumentStartEvent)]
        except yaml.MarkedYAMLError as error:
            raise self.syntax_error(error) from None
        except (yaml.YAMLError, UnicodeError):
            odd = yaml.reader.Reader.NON_PRINTABLE.search(self.text)
            place = self.place(self.text.count("\n", 0, odd.start() if odd else 0))
            raise InputError(f"{place}: a control character {printable(odd[0]) if odd else ''}; remove it") from None
        found = [node for node in found if node.value != "" or not node.bare]
        if len(found) > 1:
            raise InputError(f"{found[1].place}: a second YAML document; remove the --- above it")
        return found[0] if found else Node("", self.place(0), bare=True)

    def node(self, event: Any, depth: int) -> Node:
        place, before, deepest = self.place(event.start_mark.line), self.values, self.deepest
        if isinstance(event, yaml.AliasEvent):
            if (anchor := self.anchors.get(event.anchor or "")) is None:
                raise InputError(f"{place}: *{event.anchor} names no finished &anchor above it; quote it if it is text")
            self.count(anchor.values, depth + anchor.height, place)
            return anchor.node
        if event.tag not in (None, "!", *_TAGS):
            raise InputError(f"{place}: the tag {printable(event.tag)} is not supported; remove it, or quote the text")
        self.deepest = 0
        if isinstance(event, yaml.ScalarEvent):
            self.count(1 + len(event.value) // 100, depth, place)
            node = Node(event.value, place, bare=not event.tag.endswith(("str", "!")) if event.tag else not event.style)
        else:
            self.count(1, depth + 1, place)
            items = self.items(depth + 1)
            node = Node(list(items) if isinstance(event, yaml.SequenceStartEvent) else self.mapping(items), place)
        if event.anchor:
            self.anchors[event.anchor] = _Anchor(node, self.values - before, self.deepest - depth)
        self.deepest = max(self.deepest, deepest)
        return node

    def items(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield self.node(event, depth)

    def mapping(self, items: Iterator[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        inherited: dict[str, Node] = {}
        for key in items:
            value = next(items)
            if not isinstance(key.value, str):
                raise InputError(f"{key.place}: a key must be text; put quotes around a value that starts with {{")
            if key.value == "<<" and key.bare:
                for parent in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(parent.value, dict):
                        raise InputError(f"{key.place}: << takes the *alias of a mapping")
                    inherited = {**parent.value, **inherited}
            elif key.value in own:
                first = f", first on line {own[key.value].place.line}" if self.lines else ""
                raise InputError(f"{key.place}: duplicate key {printable(key.value)}{first}; keep one")
            elif key.bare and key.value.startswith(("\xa0", "\u3000")):
                raise InputError(f"{key.place}: indented with non-breaking spaces; use ordinary spaces")
            else:
                own[key.value] = replace(value, place=key.place)
        return {**inherited, **own}

    def count(self, values: int, depth: int, place: Place) -> None:
        self.values += values
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise InputError(f"{place}: nesting deeper than {MAX_DEPTH} levels; flatten it")
        if self.values > MAX_VALUES:
            raise InputError(f"{place}: more than {MAX_VALUES:,} values once aliases are expanded; use fewer")

    def syntax_error(self, error: yaml.MarkedYAMLError) -> InputError:
        # An unclosed quote or bracket is noticed far below the line that opened it.
        unclosed = any(word in (error.context or "") for word in ("quoted", "flow", "simple key"))
        mark = error.context_mark if unclosed and error.context_mark else error.problem_mark
        number = mark.line if mark else 0
        line = "".join(self.text.split("\n")[number : number + 1])
        if "nesting" in str(error.problem):  # libyaml looks ahead, and has a limit of its own
            cause = f"nesting deeper than {MAX_DEPTH} levels; flatten it"
        elif re.match(r"[ -]*\t", line) or "'\\t'" in str(error.problem):
            cause = "a tab in the indentation; YAML takes only spaces"
        elif "\xa0" in line:
            cause = "a non-breaking space; use ordinary spaces"
        elif line.startswith(("<<<<<<<", "=======", ">>>>>>>")):
            cause = "a git conflict marker; finish the merge"
        elif line.startswith("```"):
            cause = "a Markdown code fence; remove the lines with ```"
        elif "${" in line:
            cause = f"invalid YAML ({error.problem}); inside {{ }} or [ ], put quotes around ${{...}}"
        else:
            cause = f"invalid YAML ({error.problem}); check the indentation, and quote text that holds : # [ {{ or %"
        return InputError(f"{self.place(number)}: {cause}")

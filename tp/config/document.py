"""YAML text as `Node`s, which keep their line and leave scalars untyped, so that ``010`` stays as it was written."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from yaml._yaml import CParser
from yaml.composer import Composer
from yaml.resolver import BaseResolver

from tp.config.node import Node, Place, printable
from tp.errors import InputError

MAX_DEPTH = 64
MAX_VALUES = 100_000
_TOO_DEEP = f"nesting deeper than {MAX_DEPTH} levels; flatten it"
_UNTAGGED = "?"
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}


class _Refused(Exception):
    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause


class _Loader(Composer, CParser, BaseResolver):
    """libyaml's parser under PyYAML's Python composer, which can be stopped before a deep file fills the stack."""

    def __init__(self, text: str) -> None:
        CParser.__init__(self, text)
        Composer.__init__(self)
        BaseResolver.__init__(self)
        self._depth = 0

    def resolve(self, kind: type, value: Any, implicit: Any) -> str:
        return _UNTAGGED

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        line, name = event.start_mark.line, event.anchor
        if self._depth > MAX_DEPTH:
            raise _Refused(line, _TOO_DEEP)
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(name, None)  # YAML allows a name to be given again, and PyYAML does not
        elif name not in self.anchors or self.anchors[name].end_mark is None:
            cause = f"*{name} names no finished &anchor above it; quote it if it is text"
            raise _Refused(line, cause)
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.ScalarEvent) and event.tag == "!":
            node.tag = self.DEFAULT_SCALAR_TAG
        return node


class Document:
    def __init__(self, text: str, source: Path | str, lines: bool = True) -> None:
        """Without ``lines``, as for a command's argument, a place has no line number."""
        self.text = text
        self.source = source
        self.lines = lines
        self.values = 0

    def read(self) -> Node:
        try:
            documents = yaml.compose_all(self.text, _Loader)  # type: ignore[arg-type]  # it lists only its own loaders
            found = [self.convert(node, 0) for node in documents]
        except _Refused as error:
            raise InputError(f"{self.place(error.line)}: {error.cause}") from None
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

    def place(self, line: int) -> Place:
        return Place(self.source, line + 1 if self.lines else None)

    def convert(self, node: yaml.Node, depth: int) -> Node:
        """It expands aliases, so the limits count what those add."""
        place = self.place(node.start_mark.line)
        if node.tag != _UNTAGGED and node.tag not in _TAGS:
            raise InputError(f"{place}: the tag {printable(node.tag)} is not supported; remove it, or quote the text")
        if isinstance(node, yaml.ScalarNode):
            self.count(1 + len(node.value) // 100, depth, place)
            bare = not node.style if node.tag == _UNTAGGED else not node.tag.endswith("str")
            return Node(node.value, place, bare=bare)
        self.count(1, depth + 1, place)
        if isinstance(node, yaml.SequenceNode):
            return Node([self.convert(item, depth + 1) for item in node.value], place)
        pairs = [(self.convert(key, depth + 1), self.convert(value, depth + 1)) for key, value in node.value]
        return Node(self.mapping(pairs), place)

    def mapping(self, pairs: list[tuple[Node, Node]]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        inherited: dict[str, Node] = {}
        for key, value in pairs:
            if not isinstance(key.value, str):
                raise InputError(f"{key.place}: a key must be text; put quotes around a value that starts with {{")
            if key.value == "<<" and key.bare:
                parents = value.value if isinstance(value.value, list) else [value]
                for parent in parents:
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
        if depth > MAX_DEPTH:
            raise InputError(f"{place}: {_TOO_DEEP}")
        if self.values > MAX_VALUES:
            raise InputError(f"{place}: more than {MAX_VALUES:,} values once aliases are expanded; use fewer")

    def syntax_error(self, error: yaml.MarkedYAMLError) -> InputError:
        # An unclosed quote or bracket is noticed far below the line that opened it.
        unclosed = any(word in (error.context or "") for word in ("quoted", "flow", "simple key"))
        mark = error.context_mark if unclosed and error.context_mark else error.problem_mark
        number = mark.line if mark else 0
        lines = dict(enumerate(self.text.split("\n")))
        line = lines.get(number, "")
        line_above = lines.get(number - 1, "")
        if "nesting" in str(error.problem):  # libyaml looks ahead, and has a limit of its own
            cause = _TOO_DEEP
        elif re.match(r"[ -]*\t", line) or "'\\t'" in str(error.problem):
            cause = "a tab in the indentation; YAML takes only spaces"
        elif re.match(r"[ -]*[\w.-]+:\xa0", line_above):  # it joins a key to its value, which is noticed a line later
            return InputError(f"{self.place(number - 1)}: a non-breaking space; use ordinary spaces")
        elif "\xa0" in line:
            cause = "a non-breaking space; use ordinary spaces"
        elif "escape character" in str(error.problem):
            cause = "in double quotes a backslash starts an escape; put LaTeX or a Windows path in single quotes"
        elif line.startswith(("<<<<<<<", "=======", ">>>>>>>")):
            cause = "a git conflict marker; finish the merge"
        elif line.startswith("```"):
            cause = "a Markdown code fence; remove the lines with ```"
        elif "${" in line:
            cause = f"invalid YAML ({error.problem}); inside {{ }} or [ ], put quotes around ${{...}}"
        else:
            cause = f"invalid YAML ({error.problem}); check the indentation, and quote text that holds : # [ {{ or %"
        return InputError(f"{self.place(number)}: {cause}")

"""Rows of JSON: one a line, in one list, or one after another. None of these is held in memory whole."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from tp.data.rows import MOST_CHARACTERS, TOO_LONG, Row
from tp.data.text import read_lines
from tp.errors import InputError

_CHUNK = 1 << 16
_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ROW_A_LINE = re.compile(r"\{.*(\},?|[^\s,\[])[ \t]*\n\s*\ufeff?\{|\{.*\}[ \t]*\n\s*[^\s,\]}]|\[.*\][ \t]*\n\s*\[")
_LONG_ROW = re.compile(r"\{.{30000}")
# {"version": 1, "data": [ … ]}
_WRAPPER = re.compile(
    r'\{\s*("[^"]*"\s*:\s*("[^"]*"|[\w.+-]+)\s*,\s*)*"(data|rows|items|records|examples|instances|train)"\s*:\s*(?=\[)'
)
_WRAPPER_END = re.compile(r'(\s*,\s*"[^"]*"\s*:\s*("[^"]*"|[\w.+-]+))*\s*\}')


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        [(twice, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {twice!r} stands twice; keep one")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def read_json(path: Path, text: TextIO) -> Iterator[Row]:
    stream = _Stream(path, text)
    stream.peek()
    wrapped = ".jsonl" not in path.suffixes and _WRAPPER.match(stream.buffer, stream.at)
    # Line by line where the file allows it, since then a broken row does not take the rest with it.
    if _ROW_A_LINE.match(stream.buffer, stream.at) or (not wrapped and _LONG_ROW.match(stream.buffer, stream.at)):
        yield from _lines(path, text)
    elif wrapped:
        stream.advance(wrapped.end())
        yield from stream.items()
        stream.peek()
        stream.fill()
        end = _WRAPPER_END.match(stream.buffer, stream.at)
        if not end or stream.buffer[end.end() :].strip():
            raise stream.error(f"more follows the list {wrapped[3]!r}; save the rows alone, as a list or one a line")
    else:
        while start := stream.peek():
            yield from stream.items() if start == "[" else [stream.row()]


def _lines(path: Path, text: TextIO) -> Iterator[Row]:
    name = str(path)
    for number, raw in enumerate(read_lines(path, text), 1):
        # Joining files leaves byte order marks in the middle, and DOS ends a file with Ctrl-Z.
        if line := raw.strip().strip("\ufeff\x1a"):
            origin = f"{name}:{number}"
            try:
                yield _row(origin, _DECODER.decode(line.removesuffix(",")), line)
            except (ValueError, RecursionError) as error:
                yield Row(origin, {}, _explain(error))


def _row(origin: str, value: Any, source: str) -> Row:
    if isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value):
        value = {"messages": value}
    if not isinstance(value, dict):
        return Row(origin, {}, 'is not a JSON object; write a row as {"prompt": …}')
    if "\\u" in source and _SURROGATE.search(source):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            return Row(origin, {}, f"has half of a character, {error.object[error.start]!a}; remove it")
    return Row(origin, value)


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        return f"is not valid JSON: {error.msg.removesuffix(' at')}, near {near!r}"
    return "is nested too deeply" if isinstance(error, RecursionError) else str(error)


class _Stream:
    """Feeds the standard decoder one value at a time, and keeps count of lines."""

    def __init__(self, path: Path, text: TextIO) -> None:
        self.path = path
        self.text = text
        self.buffer = ""
        self.at = 0
        self.line = 1

    def fill(self) -> bool:
        pending = len(self.buffer) - self.at
        if pending >= MOST_CHARACTERS:
            raise self.error(TOO_LONG)
        more = self.text.read(max(_CHUNK, min(pending, MOST_CHARACTERS - pending)))
        self.buffer = self.buffer[self.at :] + more
        self.at = 0
        return bool(more)

    def advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while True:
            self.advance(_SPACE.match(self.buffer, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.buffer) or not self.fill():
                return self.buffer[self.at : self.at + 1].strip("\x1a")

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.path}:{self.line}: {problem}")

    def row(self, label: str = "") -> Row:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.at)
                break
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or len(self.buffer) - error.pos < 16
                line = self.line + self.buffer.count("\n", self.at, error.pos)
                if not (cut and self.fill()):
                    raise InputError(f"{self.path}:{line}{label}: {_explain(error)}") from None
            except (ValueError, RecursionError) as error:
                raise self.error(_explain(error)) from None
        row = _row(f"{self.path}:{self.line}{label}", value, self.buffer[self.at : end])
        self.advance(end)
        return row

    def items(self) -> Iterator[Row]:
        self.advance(self.at + 1)
        for number in count(1):
            if not self.peek():
                raise self.error("the file ends before its list is closed; it may have been cut short")
            if self.peek() == "]":
                return self.advance(self.at + 1)
            yield self.row(f" (row {number})")
            if self.peek() == ",":
                self.advance(self.at + 1)
            elif self.peek() not in ("]", ""):
                raise self.error(f"is not valid JSON: a comma is missing after row {number}")

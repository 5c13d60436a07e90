"""Resolves ``${...}``. What is not one of the few known forms stays as it was typed.

OmegaConf is not used for this: it rejects a prompt that holds ``${x^2}$``, and reads ``${HOME:-/tmp}`` as a resolver.
"""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

from tp.config.keys import value_at
from tp.config.node import Key, Node, Place, dotted

DATA_FOLDERS = ("GSM8K_DATA_DIR", "ALPACA_DATA_DIR", "QA_RL_DATA_DIR")

_BRACES = re.compile(r"\$\{|\}")
_KEY = re.compile(r"(\.*)([A-Za-z_][\w-]*(?:\.[\w-]+|\[\d+\])*)")
_ENVIRONMENT = re.compile(r"oc\.env:\s*(\w+)\s*(?:,(.*))?", re.DOTALL)
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "mul": operator.mul,
    "add": operator.add,
    "sub": operator.sub,
    "div": operator.truediv,
    "max": max,
}
_MAX_LENGTH = 1_000_000
_MAX_STEPS = 64


class Unresolved(Exception):
    """A reference of a known form that has no value."""


class Unset(Unresolved):
    def __init__(self, variable: str, has_default: bool) -> None:
        super().__init__(f"{variable} is not set; export it, or set it in the profile's env")
        self.needed_data = variable in DATA_FOLDERS and not has_default


def holding_references(data: Any, key: Key = ()) -> Iterator[Key]:
    if isinstance(data, str) and "${" in data:
        yield key
    elif isinstance(data, dict | list):
        for part, item in data.items() if isinstance(data, dict) else enumerate(data):
            yield from holding_references(item, (*key, part))


class References:
    def __init__(self, data: dict[str, Any], environment: Mapping[str, str], complete: bool = True) -> None:
        """``complete`` says that this is the job's environment, so that a variable's default may stand in for it."""
        self._data, self._environment, self._complete = data, environment, complete
        self._known: dict[Key, Any] = {}
        self._trail: list[Key] = []

    def value(self, key: Key) -> Any:
        """What stands at the key, with all references in it resolved."""
        if key in self._trail or len(self._trail) > _MAX_STEPS:
            raise Unresolved(f"references form a cycle: {' -> '.join(map(dotted, (*self._trail, key)))}; break it")
        if key not in self._known:
            self._trail.append(key)
            try:
                self._known[key] = self._evaluate(key)
            finally:
                self._trail.pop()
            if len(str(self._known[key])) > _MAX_LENGTH:
                del self._known[key]
                raise Unresolved("its references expand to more than 1 MB; use fewer")
        return self._known[key]

    def _evaluate(self, key: Key) -> Any:
        value = value_at(self._data, key)
        if isinstance(value, dict):
            return {name: self.value((*key, name)) for name in value}
        if isinstance(value, list):
            return [self.value((*key, index)) for index in range(len(value))]
        return self._text(value, key) if isinstance(value, str) else value

    def _text(self, text: str, key: Key) -> Any:
        """A text that is one reference takes that value's type."""
        parts: list[Any] = []
        depth = start = done = 0
        for brace in _BRACES.finditer(text):
            if brace[0] == "${":
                start, depth = (start if depth else brace.start()), depth + 1
                if depth > _MAX_STEPS:
                    return text
            elif depth and not (depth := depth - 1):
                parts += [text[done:start], self._reference(text[start : brace.end()], key)]
                done = brace.end()
        if len(parts) == 2 and not parts[0] and done == len(text):
            return parts[1]
        return "".join(map(str, parts)) + text[done:]

    def _reference(self, written: str, key: Key) -> Any:
        body = written[2:-1].strip()
        if match := _ENVIRONMENT.fullmatch(f"oc.env:{body}" if body in DATA_FOLDERS else body):
            name, default = match.groups()
            if name in self._environment:
                return self._environment[name]
            if default is None or not self._complete:
                raise Unset(name, default is not None)
            return None if default.strip() == "null" else self._text(default.strip().strip("'\""), key)
        if match := _KEY.fullmatch(body):
            start = key[: -len(match[1])] if match[1] else ()
            target = (*start, *re.findall(r"[\w-]+", match[2]))
            return written if value_at(self._data, target, ...) is ... else self.value(target)
        name, _, arguments = body.partition(":")
        if name in _ARITHMETIC:
            numbers = [_number(self._text(part, key)) for part in _split(arguments)]
            if len(numbers) > 1 and all(type(number) in (int, float) for number in numbers):
                try:
                    result = reduce(_ARITHMETIC[name], numbers)
                    return int(result) if float(result).is_integer() else result
                except ArithmeticError as error:
                    raise Unresolved(f"{written} fails with {error}; change it") from None
        return written


def _number(value: Any) -> Any:
    return Node(value, Place(""), bare=True).to_data() if isinstance(value, str) else value


def _split(arguments: str) -> list[str]:
    """At the commas that are in no inner reference."""
    parts: list[str] = []
    for piece in arguments.split(","):
        if parts and parts[-1].count("${") > parts[-1].count("}"):
            parts[-1] += f",{piece}"
        else:
            parts.append(piece)
    return [part.strip() for part in parts]

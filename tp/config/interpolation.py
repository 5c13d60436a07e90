"""Resolves ``${...}`` with OmegaConf. Import it only for a config that has references, since that takes a while.

OmegaConf would refuse ``${x^2}$`` in a prompt, and take ``${HOME:-/tmp}`` for a resolver. So each ``${`` that is not a
key or one of tp's resolvers is escaped first, and stays as it was typed.
"""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any

from omegaconf import OmegaConf, __version__
from omegaconf.errors import OmegaConfBaseException

from tp.config.keys import value_at
from tp.config.node import Key, Node, Place, dotted
from tp.config.references import DATA_FOLDERS, Unresolved, Unset

_BRACES = re.compile(r"\$?\{|\}")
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
_MAX_DEPTH = 64
_environment: ContextVar[tuple[Mapping[str, str], bool]] = ContextVar("environment")


class References:
    def __init__(self, data: dict[str, Any], environment: Mapping[str, str], complete: bool = True) -> None:
        """``complete`` says that this is the job's environment, so that a variable's default may stand in for it."""
        self._data = data
        self._environment = environment
        self._complete = complete
        self._needs: dict[Key, list[Key]] = defaultdict(list)
        """The keys that each text refers to."""
        self._config = OmegaConf.create(self._translate(data, ()))
        self._known: dict[Key, Any] = {}

    def value(self, key: Key, trail: tuple[Key, ...] = ()) -> Any:
        """What stands at the key, with all references in it resolved."""
        key = _with_indices(self._data, key)
        if key in trail or len(trail) > _MAX_DEPTH:
            raise Unresolved(f"references form a cycle: {' -> '.join(map(dotted, (*trail, key)))}; break it")
        if key not in self._known:
            self._known[key] = self._resolve(key, (*trail, key))
        return self._known[key]

    def _resolve(self, key: Key, trail: tuple[Key, ...]) -> Any:
        written = value_at(self._data, key)
        if isinstance(written, dict):
            return _limited({name: self.value((*key, name), trail) for name in written})
        if isinstance(written, list):
            return _limited([self.value((*key, index), trail) for index in range(len(written))])
        if not (isinstance(written, str) and "${" in written):
            return written
        # OmegaConf keeps no result and has no limit, so what a text needs is resolved first, and stored.
        for needed in self._needs[key]:
            self.value(needed, trail)
        parent = reduce(operator.getitem, key[:-1], self._config)
        _environment.set((self._environment, self._complete))
        try:
            value = parent[key[-1]]
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
        except OmegaConfBaseException as error:
            raise _cause(error) from None
        parent[key[-1]] = _literal(_limited(value))
        return value

    def _translate(self, data: Any, key: Key) -> Any:
        if isinstance(data, dict):
            return {name: self._translate(item, (*key, name)) for name, item in data.items()}
        if isinstance(data, list):
            return [self._translate(item, (*key, index)) for index, item in enumerate(data)]
        if isinstance(data, str) and "${" in data:
            return self._text(data, key) or _literal(data)
        return _literal(data)

    def _text(self, text: str, key: Key, *, argument: bool = False) -> str | None:
        """The text in OmegaConf's grammar, or None where it holds no reference of a known form."""
        translated, done = "", 0
        for start, end in _outermost(text):
            if reference := self._reference(text[start + 2 : end - 1].strip(), key):
                if (start, end) == (0, len(text)):
                    return reference  # and so it takes that value's type
                translated += _escape(text[done:start], quoted=argument, last=False) + reference
                done = end
        if not done:
            return None
        translated += _escape(text[done:], quoted=argument, last=True)
        return f"'{translated}'" if argument else translated

    def _reference(self, body: str, key: Key) -> str | None:
        if match := _ENVIRONMENT.fullmatch(f"oc.env:{body}" if body in DATA_FOLDERS else body):
            return self._variable(match[1], match[2], key)
        if match := _KEY.fullmatch(body):
            start = key[: -len(match[1])] if match[1] else ()
            path = re.findall(r"[\w-]+", match[2])
            if value_at(self._data, (*start, *path), ...) is ...:
                return None
            self._needs[key].append((*start, *path))
            return f"${{{match[1] if start else ''}{'.'.join(path)}}}"
        name, _, arguments = body.partition(":")
        if name in _ARITHMETIC:
            operands = [self._operand(part, key) for part in _split(arguments)]
            if len(operands) > 1 and None not in operands:
                return f"${{tp.{name}:{','.join(map(str, operands))}}}"
        return None

    def _variable(self, name: str, default: str | None, key: Key) -> str:
        if default is None:
            return f"${{tp.env:'{name}'}}"
        # OmegaConf resolves a default even where it is not used.
        if default.strip() == "null" or name in self._environment or not self._complete:
            return f"${{tp.env:'{name}',null}}"
        default = default.strip().strip("'\"")
        argument = self._text(default, key, argument=True) or f"'{_escape(default, quoted=True, last=True)}'"
        return f"${{tp.env:'{name}',{argument}}}"

    def _operand(self, text: str, key: Key) -> str | None:
        return f"'{text}'" if _is_number(_number(text)) else self._text(text, key, argument=True)


def _outermost(text: str) -> Iterator[tuple[int, int]]:
    """Where each ``${...}`` that is in no other starts and ends."""
    depth = start = 0
    for brace in _BRACES.finditer(text):
        if brace[0] == "${":
            if depth == 0:
                start = brace.start()
            depth += 1
            if depth > _MAX_DEPTH:
                return
        elif brace[0] == "{":
            # A default may hold \boxed{}. Elsewhere a lone brace is text, which must not swallow later references.
            if depth > 0 and text.startswith("${oc.env:", start):
                depth += 1
        elif depth > 0:
            depth -= 1
            if depth == 0:
                yield start, brace.end()


def _split(arguments: str) -> list[str]:
    """At the commas that are in no inner reference."""
    parts: list[str] = []
    for piece in arguments.split(","):
        if parts and parts[-1].count("${") > parts[-1].count("}"):
            parts[-1] += f",{piece}"
        else:
            parts.append(piece)
    return [part.strip() for part in parts]


def _escape(text: str, *, quoted: bool, last: bool) -> str:
    """Backslashes are special only before ``${`` and before a quote that may close the text."""
    text = re.sub(r"(\\*)(\$\{|')" if quoted else r"(\\*)(\$\{)", r"\1\1\\\2", text)
    return re.sub(r"(\\+)\Z", r"\1\1", text) if quoted or not last else text


def _literal(value: Any) -> Any:
    """Data that OmegaConf will give back as it is."""
    if isinstance(value, dict):
        return {name: _literal(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return _escape(value, quoted=False, last=True) if isinstance(value, str) else value


def _with_indices(data: Any, key: Key) -> Key:
    """A reference writes a list's index as text."""
    parts: list[str | int] = []
    for part in key:
        parts.append(int(part) if isinstance(value_at(data, parts), list) else part)
    return tuple(parts)


def _limited(value: Any) -> Any:
    if len(str(value)) > _MAX_LENGTH:
        raise Unresolved("its references expand to more than 1 MB; use fewer")
    return value


def _cause(error: BaseException) -> Unresolved:
    """OmegaConf wraps what a resolver raises."""
    inner: BaseException | None = error
    while inner and not isinstance(inner, Unresolved):
        inner = inner.__context__
    return inner if isinstance(inner, Unresolved) else Unresolved(f"{str(error).splitlines()[0]}; change it")


def _number(value: Any) -> Any:
    return Node(value, Place(""), bare=True).to_data() if isinstance(value, str) else value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _calculate(name: str, *operands: Any) -> int | float:
    numbers = [_number(operand) for operand in operands]
    if not all(map(_is_number, numbers)):
        raise Unresolved(f"{name} takes numbers, and one of its references gives something else; change it")
    try:
        result: float = reduce(_ARITHMETIC[name], numbers)
        return int(result) if float(result).is_integer() else result
    except ArithmeticError as error:
        raise Unresolved(f"{name} fails with {error}; change it") from None


def _read_variable(name: str, *default: Any) -> Any:
    """As ``oc.env``, but in the job's environment, which on the login node is not this process's."""
    environment, complete = _environment.get()
    if name in environment:
        return environment[name]
    if not default or not complete:
        raise Unset(name, has_default=bool(default))
    return default[0]


# The function has a new name from 2.4 on, and verl's Hydra needs an older OmegaConf.
_register = OmegaConf.register_new_resolver if __version__.startswith("2.3") else OmegaConf.register_resolver
# Under names of their own, since another framework may register its own in the same process.
_register("tp.env", _read_variable, replace=True)
for _name in _ARITHMETIC:
    _register(f"tp.{_name}", partial(_calculate, _name), replace=True)

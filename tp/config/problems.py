"""Puts what is wrong with a config into words: the file and line, the value, and the fix."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from tp.config.keys import Declared, aliases, annotation_at, declared, section_of, type_name, value_at
from tp.config.node import OVERRIDE, Key, Node, Place, dotted, printable
from tp.errors import InputError, closest

S = TypeVar("S", bound=BaseModel)

_MOST = 100
_KINDS = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "list": "a list, such as [a, b]",
    "tuple": "a list, such as [a, b]",
    "dict": "a mapping of keys to values",
    "model": "a mapping of keys to values",
}
_BOUNDS = ("greater_than", "less_than")


@dataclass(frozen=True)
class Problem:
    place: Place
    key: Key
    message: str
    warning: bool = False
    missing: bool = False
    """The key is required, and nothing sets it."""
    meant: Key = ()
    """For an unknown key, the one that was probably meant."""

    def __str__(self) -> str:
        level = "warning: " if self.warning else ""
        return f"{self.place}: {level}{printable(self.message)}"


def refuse(problems: Iterable[Problem]) -> InputError:
    """One error with a line for each problem, in the order of the files."""
    ordered = sorted(problems, key=lambda p: (p.warning, str(p.place.source), p.place.line or 0))
    lines = list(dict.fromkeys(map(str, ordered)))
    if len(lines) > _MOST:
        lines = [*lines[:_MOST], f"and {len(lines) - _MOST} more"]
    return InputError("\n".join(lines))


def show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."


def explain(schema: type[S], data: Any, node: Node) -> tuple[S | None, list[Problem]]:
    """The validated section, or else what is wrong with the data that was read from this node."""
    try:
        return schema.model_validate(data), []
    except ValidationError as error:
        details = [(_key(detail, data), detail) for detail in error.errors()[: 5 * _MOST]]
    # A value fails once for each member of a union. The member of the right shape has the most to say.
    parents = {key[:end] for key, _ in details for end in range(len(key))}
    chosen: dict[Key, ErrorDetails] = {}
    for key, detail in sorted(details, key=lambda item: item[1]["type"].endswith("_type")):
        if key not in parents or not detail["type"].endswith("_type"):
            chosen.setdefault(key, detail)
    return None, [_problem(key, detail, schema, data, node) for key, detail in chosen.items()]


def _key(detail: ErrorDetails, data: Any) -> Key:
    """pydantic's location without the names of union members that it puts in."""
    key: Key = ()
    for part in detail["loc"]:
        if value_at(data, (*key, part), ...) is not ...:
            key = (*key, part)
    absent = detail["type"] == "missing" and isinstance(value_at(data, key), dict)
    return (*key, detail["loc"][-1]) if absent else key


def _problem(key: Key, detail: ErrorDetails, schema: type[BaseModel], data: Any, root: Node) -> Problem:
    node = root.follow(key)[-1]
    name = dotted(key)
    kind = detail["type"]
    if kind == "extra_forbidden" and key[-1:] != (OVERRIDE,):
        # Under a misspelt section, the full names give better suggestions than the section's name alone.
        leaf, _ = next(node.leaves(key))
        hint, meant = _nearest(key, leaf, schema, data)
        return Problem(node.place, key, f"unknown key {dotted(leaf)}; {hint}", meant=meant)
    if kind == "missing" and not isinstance(node.value, list):
        return Problem(root.place_of(key), key, f"{name} is required; set it", missing=True)
    # A reference is shown as written: what it stands for may be a secret.
    written = isinstance(node.value, str) and "${" in node.value
    value = show(node.value if written else value_at(data, key))
    annotation = annotation_at(schema, key, data)
    wanted = _KINDS.get(kind.partition("_")[0]) if kind.endswith(("_type", "_parsing", "_float", "_number")) else None
    if key[-1:] == (OVERRIDE,):
        message = f"{name} must be true or false, not {value}"
    elif kind == "literal_error":
        allowed = [word for word in type_name(annotation).split(" | ") if word != "any"]
        close = closest(str(value_at(data, key)), allowed)
        message = f"{name} can't be {value}; {f'did you mean {close}? ' if close else ''}choose from "
        message += ", ".join(allowed) or detail["ctx"]["expected"]
    elif kind.startswith(_BOUNDS):
        parent = section_of(annotation_at(schema, key[:-1], data), value_at(data, key[:-1]))
        field = parent.model_fields.get(str(key[-1])) if parent else None
        bounds = field and Declared(key, field).range
        message = f"{name} is out of range at {value}; use a value {bounds or detail['msg'].partition('should be ')[2]}"
    elif kind == "string_unicode":
        message = f"{name} is not valid text: {value}; type it again in a UTF-8 terminal"
    elif wanted:
        if "auto" in type_name(annotation).split(" | "):
            wanted += " or auto"
        message = f"{name} must be {wanted}, not {value}"
        if value in ('"None"', '"none"'):
            message += "; did you mean null?"
        section = section_of(annotation)
        if section and "enabled" in section.model_fields:
            message += f"; did you mean {name}.enabled?"
        if kind == "list_type" and isinstance(node.value, dict) and any(map(str.isdecimal, node.value)):
            message += "; an index counts from 0 and names an entry that is there, so to add one give the whole list"
    elif kind in ("value_error", "assertion_error"):
        cause = str(detail["ctx"]["error"])
        message = f"{name}: {cause}" if key else cause
    elif kind in ("missing", "too_long") and type_name(annotation).startswith("["):
        message = f"{name} must be {type_name(annotation)}, not {value}"
    else:
        message = f"{name} can't be {value}: {detail['msg'][:1].lower()}{detail['msg'][1:]}"
    return Problem(root.place_of(key), key, message)


def _nearest(key: Key, leaf: Key, schema: type[BaseModel], data: Any) -> tuple[str, Key]:
    """What to do about an unknown key, and the key that it most likely stands for."""
    name = dotted(key)
    last = str(key[-1])
    parent = key[:-1]
    known = {other: other for other in declared(schema)} | aliases(schema)
    if "." in last and name in known:
        return "in a file, write each part of a dotted name as a level of its own", tuple(known[name].split("."))
    section = section_of(annotation_at(schema, parent, data), value_at(data, parent))
    near = {field: dotted((*parent, field)) for field in (section.model_fields if section else ())}
    siblings = list(near)
    near |= {a.rpartition(".")[2]: to for a, to in aliases(schema).items() if a.rpartition(".")[0] == dotted(parent)}
    far = {other.rpartition(".")[2]: to for other, to in reversed(known.items()) if ".N." not in other}
    initials = {"".join(word[:1] for word in last.split("_"))} & far.keys() if "_" in last else set()
    candidates = [
        near.get(closest(last.lower(), near, 0.8) or ""),
        known.get(closest(dotted(leaf), known, 0.9) or ""),
        *(to for word, to in known.items() if word.endswith(f".{dotted(leaf)}")),
        far.get(closest(str(leaf[-1]), far, 0.85) or ""),
        *(far[word] for word in initials),  # learning_rate
        near.get(closest(last.lower(), near) or ""),
    ]
    guesses = [guess for guess in candidates if guess]
    if guesses:
        return f"did you mean {guesses[0]}?", tuple(int(p) if p.isdecimal() else p for p in guesses[0].split("."))
    fix = f"remove it, or choose from {', '.join(siblings)}" if siblings else "remove it"
    return fix, ()

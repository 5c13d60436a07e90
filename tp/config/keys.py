"""What a schema declares, in the form that the resolver, the catalogue and the importer need."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from tp.config.node import Key, dotted
from tp.config.schema import Section

_WORDS = {bool: "bool", int: "int", float: "float", str: "text", NoneType: "null", Any: "any"}
_BOUNDS = {
    "ge": "≥ {}",
    "gt": "> {}",
    "le": "≤ {}",
    "lt": "< {}",
    "min_length": "length ≥ {}",
    "max_length": "length ≤ {}",
}


def choices(annotation: Any) -> list[Any]:
    """The members of a union, without their constraints."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return choices(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [choice for member in get_args(annotation) for choice in choices(member)]
    return [annotation]


def _sections(annotation: Any) -> list[type[BaseModel]]:
    return [c for c in choices(annotation) if isinstance(c, type) and issubclass(c, BaseModel)]


def section_of(annotation: Any, given: Mapping[str, Any] | None = None) -> type[BaseModel] | None:
    """The section that a mapping is read as. Its values choose in a tagged union, and among a section's variants."""
    sections = _sections(annotation)
    if not sections:
        return None
    scalars = {name: value for name, value in (given or {}).items() if isinstance(value, str)}

    def tags(section: type[BaseModel]) -> int:
        fields = section.model_fields
        return sum(value in get_args(fields[name].annotation) for name, value in scalars.items() if name in fields)

    section = max(sections, key=tags) if len(sections) > 1 else sections[0]
    return section.variant(scalars) if scalars and issubclass(section, Section) else section


def item_of(annotation: Any, index: str | int) -> Any:
    """The type of one entry in a list, a tuple or a dict."""
    for choice in choices(annotation):
        origin = get_origin(choice)
        members = get_args(choice)
        if not members or not isinstance(origin, type):
            continue
        if issubclass(origin, Mapping):
            return members[1]
        if str(index).isdecimal():
            return members[min(int(index), len(members) - 1) if members[-1] is not Ellipsis else 0]
    return Any


def annotation_at(schema: Any, key: Sequence[str | int], data: Any = None) -> Any:
    """The declared type at a key; `Any` where nothing is declared. The data chooses among variants."""
    for part in key:
        if not str(part).isdecimal() and (section := section_of(schema, data if isinstance(data, dict) else None)):
            field = section.model_fields.get(str(part))
            schema = field.annotation if field else Any
        else:
            schema = item_of(schema, part)
        data = value_at(data, [part])
    return schema


def has_key(schema: Any, key: Sequence[str | int], data: Any) -> bool:
    """Whether a config with this data has the key. It lacks those of another variant, and of a section that is null."""
    for part in key:
        section = section_of(schema, data) if isinstance(data, dict) else None
        if section is None or part not in section.model_fields:
            return False
        field = section.model_fields[str(part)]
        schema = field.annotation
        data = data.get(part, {} if isinstance(field.default, BaseModel) else None)
    return True


def value_at(data: Any, key: Sequence[str | int], missing: Any = None) -> Any:
    for part in key:
        if isinstance(data, dict) and part in data:
            data = data[part]
        elif isinstance(data, list) and str(part).isdecimal() and int(part) < len(data):
            data = data[int(part)]
        else:
            return missing
    return data


def takes_text(annotation: Any) -> bool:
    return any(choice in (str, Any) for choice in choices(annotation))


def type_name(annotation: Any) -> str:
    return " | ".join(dict.fromkeys(map(_type_name, choices(annotation))))


def _type_name(choice: Any) -> str:
    origin = get_origin(choice) or choice
    members = get_args(choice)
    if origin is Literal:
        return " | ".join(map(str, members))
    if origin is dict or _sections(choice):
        return "mapping"
    if origin is tuple and members and members[-1] is not Ellipsis:
        return f"[{', '.join(map(type_name, members))}]"
    if origin in (list, tuple):
        return f"list of {type_name(members[0])}" if members else "list"
    return _WORDS.get(choice) or getattr(choice, "__name__", "any").lower()


def default_of(field: FieldInfo) -> Any:
    return to_jsonable_python(field.get_default(call_default_factory=True, validated_data={}), fallback=str)


@dataclass(frozen=True)
class Declared:
    """One key of a schema. The keys of a list's entries have ``N`` for the index."""

    key: Key
    field: FieldInfo

    @property
    def name(self) -> str:
        return dotted(self.key)

    @property
    def also(self) -> list[str]:
        return list(self._extra.get("also", ()))

    @property
    def often(self) -> bool:
        return bool(self._extra.get("often"))

    @property
    def changed(self) -> dict[str, Any] | None:
        return self._extra.get("changed")

    @property
    def range(self) -> str:
        limits = [*self.field.metadata, *_nested_limits(self.field.annotation)]
        bounds = [form.format(getattr(x, name)) for name, form in _BOUNDS.items() for x in limits if hasattr(x, name)]
        return ", ".join("not empty" if bound == "length ≥ 1" else bound for bound in dict.fromkeys(bounds))

    @property
    def _extra(self) -> dict[str, Any]:
        return self.field.json_schema_extra if isinstance(self.field.json_schema_extra, dict) else {}


def _nested_limits(annotation: Any) -> Iterator[Any]:
    for member in get_args(annotation):
        yield from member.metadata if isinstance(member, FieldInfo) else _nested_limits(member)


@cache
def declared(schema: type[BaseModel]) -> dict[str, Declared]:
    """Every key that takes a value, by its dotted name, in the schema's order. In a union, the first member wins."""
    keys: dict[str, Declared] = {}
    for key in _walk(schema, (), ()):
        keys.setdefault(key.name, key)
    return keys


def _walk(schema: type[BaseModel], prefix: Key, parents: tuple[type, ...]) -> Iterator[Declared]:
    if schema in parents:
        return
    for name, field in schema.model_fields.items():
        key = (*prefix, name)
        sections = _sections(field.annotation)
        entries = _sections(item_of(field.annotation, 0))
        if entries or not sections:
            yield Declared(key, field)
        if not sections:
            key = (*key, "N")
            sections = entries
        for section in sections:
            yield from _walk(section, key, (*parents, schema))


@cache
def aliases(schema: type[BaseModel]) -> dict[str, str]:
    """Each other name, and the key that it stands for."""
    return {other: name for name, key in declared(schema).items() for other in key.also}
